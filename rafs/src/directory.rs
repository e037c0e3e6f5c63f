//! Listing and searching one directory.

use std::cmp::Ordering;

use crate::layout::{self, BLOCK_SIZE, Dirent, slice_at, struct_at};
use crate::{Inode, Kind, Result};

#[derive(Debug, Clone, Copy)]
pub struct DirEntry<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub kind: Kind,
    /// Pass this to [`Inode::entries_from`] to go on after this entry.
    pub next: u64,
}

impl DirEntry<'_> {
    /// Whether it is `.` or `..`.
    pub fn is_dot(&self) -> bool {
        matches!(self.name, b"." | b"..")
    }
}

/// A directory's block, and the entries at its start.
type Block<'a> = (&'a [u8], &'a [Dirent]);

impl<'a> Inode<'a> {
    /// Every entry in byte order of the names, `.` and `..` among them. It ends after an error.
    pub fn entries(&self) -> impl Iterator<Item = Result<DirEntry<'a>>> + use<'a> {
        self.entries_from(0)
    }

    /// A position is a block's offset plus an entry's number in that block.
    pub fn entries_from(
        &self,
        mut position: u64,
    ) -> impl Iterator<Item = Result<DirEntry<'a>>> + use<'a> {
        let directory = *self;
        std::iter::from_fn(move || {
            (position < directory.size).then(|| {
                let entry = directory.dirents(position / BLOCK_SIZE).and_then(|content| {
                    directory.entry_in(content, position / BLOCK_SIZE, position % BLOCK_SIZE)
                });
                position = entry.as_ref().map_or(u64::MAX, |entry| entry.next);
                entry
            })
        })
    }

    /// Finds one name in this directory, by binary search.
    pub fn lookup(&self, name: &[u8]) -> Result<Option<DirEntry<'a>>> {
        let first_name = |block| self.name_in(self.dirents(block)?, 0);
        let block = match layout::blocks(self.size) {
            1 => Some(0),
            count => last_not_after(name, count, first_name)?,
        };
        let Some(block) = block else { return Ok(None) };
        let content = self.dirents(block)?;
        let found =
            last_not_after(name, content.1.len() as u64, |index| self.name_in(content, index))?;
        let entry = found.map(|index| self.entry_in(content, block, index)).transpose()?;
        Ok(entry.filter(|entry| entry.name == name))
    }

    fn dirents(&self, block: u64) -> Result<Block<'a>> {
        if self.kind != Kind::Directory {
            return Err(self.bad("is not a directory"));
        }
        let bytes = self.block(block)?;
        let first: &Dirent = struct_at(bytes, 0, "a directory entry")?;
        let size = usize::from(first.name_offset.get());
        // The kernel would round up, and list an entry that was never checked.
        if !size.is_multiple_of(size_of::<Dirent>()) {
            return Err(self.bad("has a damaged directory entry"));
        }
        let count = size / size_of::<Dirent>();
        Ok((bytes, slice_at(bytes, 0, count as u64, "a directory entry")?))
    }

    #[inline]
    fn name_in(&self, (bytes, dirents): Block<'a>, index: u64) -> Result<&'a [u8]> {
        let offset = |index: u64| Some(usize::from(dirents.get(index as usize)?.name_offset.get()));
        let name = offset(index).and_then(|start| match offset(index + 1) {
            Some(end) => bytes.get(start..end),
            None => bytes.get(start..)?.split(|&byte| byte == 0).next(),
        });
        name.ok_or_else(|| self.bad("has a damaged directory entry"))
    }

    fn entry_in(&self, content: Block<'a>, block: u64, index: u64) -> Result<DirEntry<'a>> {
        let name = self.name_in(content, index)?;
        let dirent = &content.1[index as usize];
        let kind = Kind::ALL.get(usize::from(dirent.file_type).wrapping_sub(1));
        let kind = kind.filter(|_| dirent.reserved == 0);
        let kind = *kind.ok_or_else(|| self.bad("has a damaged directory entry"))?;
        let is_last = index + 1 == content.1.len() as u64;
        let next = if is_last { (block + 1) * BLOCK_SIZE } else { block * BLOCK_SIZE + index + 1 };
        Ok(DirEntry { name, nid: dirent.nid.get(), kind, next })
    }
}

/// Binary search for the last of `count` sorted names that is not after `name`.
#[inline]
fn last_not_after<'a>(
    name: &[u8],
    count: u64,
    name_at: impl Fn(u64) -> Result<&'a [u8]>,
) -> Result<Option<u64>> {
    let mut low = 0;
    let mut high = count;
    while low < high {
        let middle = low.midpoint(high);
        let found = name_at(middle)?;
        // Most names differ in their first byte, which spares the call that compares the rest.
        match found.first().cmp(&name.first()).then_with(|| found.cmp(name)) {
            Ordering::Equal => return Ok(Some(middle)),
            Ordering::Less => low = middle + 1,
            Ordering::Greater => high = middle,
        }
    }
    Ok(low.checked_sub(1))
}
