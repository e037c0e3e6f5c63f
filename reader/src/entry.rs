//! A file, folder, link or device in an image.

use std::ffi::OsStr;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use lazuli_engine::{ReadAhead, ReadAheadPolicy};
use lazuli_rafs::{Inode, Kind};

use crate::{Image, Result};

/// How far a [`Content`] fetches ahead: sixteen times what it has read in a row, within these bounds.
const READ_AHEAD: ReadAheadPolicy =
    ReadAheadPolicy { min_run: 0, growth: 16, distance: 1 << 20..64 << 20 };

/// One inode of an [`Image`].
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub(crate) image: &'a Image,
    pub(crate) inode: Inode<'a>,
}

/// What `stat` would say of an [`Entry`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Equal for the names of one hard-linked file.
    pub inode: u64,
    /// Its type.
    pub kind: Kind,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// How many names it has.
    pub links: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// In bytes.
    pub size: u64,
    /// In seconds since 1970.
    pub mtime: i64,
}

impl<'a> Entry<'a> {
    /// Its metadata.
    pub fn stat(&self) -> Stat {
        let Inode { nid, kind, mode, nlink, uid, gid, size, mtime, .. } = self.inode;
        Stat { inode: nid, kind, mode: mode & 0o7777, links: nlink, uid, gid, size, mtime }
    }

    /// Where a symbolic link points.
    pub fn target(&self) -> Result<&'a Path> {
        Ok(OsStr::from_bytes(self.inode.symlink_target()?).as_ref())
    }

    /// The names and values of its extended attributes.
    pub fn xattrs(&self) -> Result<Vec<(Vec<u8>, &'a [u8])>> {
        Ok(self.inode.xattrs()?.into_iter().map(|xattr| (xattr.name(), xattr.value)).collect())
    }

    /// A folder's entries in byte order of their names, without `.` and `..`.
    pub fn list(&self) -> Result<impl Iterator<Item = Result<(&'a OsStr, Self)>> + use<'a>> {
        self.require(Kind::Directory, io::ErrorKind::NotADirectory)?;
        let image = self.image;
        let entries =
            self.inode.entries().filter(|entry| !entry.as_ref().is_ok_and(|e| e.is_dot()));
        Ok(entries.map(move |entry| {
            let entry = entry?;
            Ok((OsStr::from_bytes(entry.name), image.entry(entry.nid)?))
        }))
    }

    /// Calls `visit` for all that lies below a folder, parents first, with paths such as `/a/b`.
    pub fn walk(&self, mut visit: impl FnMut(&Path, Self) -> Result<()>) -> Result<()> {
        self.require(Kind::Directory, io::ErrorKind::NotADirectory)?;
        self.inode
            .walk(|path, &inode| visit(OsStr::from_bytes(path).as_ref(), Self { inode, ..*self }))
    }

    /// Fills `buffer` from `offset` in a regular file, and returns less only at the file's end.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.require(Kind::File, io::ErrorKind::InvalidInput)?;
        let wanted = offset..offset.saturating_add(buffer.len() as u64);
        let mut filled = 0;
        for extent in self.inode.extents(wanted).map_err(io::Error::other)? {
            self.image.read(&extent, &mut buffer[filled..][..extent.size()])?;
            filled += extent.size();
        }
        Ok(filled)
    }

    /// Starts to fetch these bytes of a regular file, and returns at once.
    pub fn prefetch(&self, bytes: Range<u64>) {
        self.inode.extents(bytes).iter().flatten().for_each(|extent| self.image.hint(extent));
    }

    /// A regular file as a stream, which fetches ahead of its reader.
    pub fn content(&self) -> Content<'a> {
        Content { file: *self, position: 0, read_ahead: ReadAhead::default() }
    }

    fn require(&self, kind: Kind, error: io::ErrorKind) -> io::Result<()> {
        match self.inode.kind {
            found if found == kind => Ok(()),
            found => Err(io::Error::new(error, format!("it is a {found:?}, not a {kind:?}"))),
        }
    }
}

/// What [`Entry::content`] returns.
pub struct Content<'a> {
    file: Entry<'a>,
    position: u64,
    read_ahead: ReadAhead,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.position..self.position.saturating_add(buffer.len() as u64);
        if let Some(ahead) = self.read_ahead.observe(&wanted, self.file.inode.size, &READ_AHEAD) {
            self.file.prefetch(ahead);
        }
        let len = self.file.read_at(buffer, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Content<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.file.inode.size.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
