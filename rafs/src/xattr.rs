//! An inode's extended attributes.

use crate::layout::{XATTR_HEADER_SIZE, XATTR_PREFIXES, XattrEntry, slice_at, struct_at};
use crate::{Inode, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Xattr<'a> {
    pub(crate) prefix: &'static [u8],
    pub(crate) suffix: &'a [u8],
    pub value: &'a [u8],
}

impl Xattr<'_> {
    /// The whole name, with its namespace.
    pub fn name(&self) -> Vec<u8> {
        [self.prefix, self.suffix].concat()
    }

    /// Compares the whole name without building it.
    pub fn is_named(&self, name: &[u8]) -> bool {
        name.strip_prefix(self.prefix) == Some(self.suffix)
    }
}

impl<'a> Inode<'a> {
    /// All of its xattrs, in their order on disk.
    pub fn xattrs(&self) -> Result<Vec<Xattr<'a>>> {
        let Some((header, entries)) = self.xattr_bytes.split_at_checked(XATTR_HEADER_SIZE) else {
            return Ok(Vec::new());
        };
        if header != [0; XATTR_HEADER_SIZE] {
            return Err(self.bad("has shared xattrs"));
        }
        let mut xattrs = Vec::new();
        let mut offset = 0;
        while offset < entries.len() as u64 {
            let entry: &XattrEntry = struct_at(entries, offset, "an xattr")?;
            offset += size_of::<XattrEntry>() as u64;
            let len = u64::from(entry.name_len) + u64::from(entry.value_size.get());
            let (suffix, value) =
                slice_at::<u8>(entries, offset, len, "an xattr")?.split_at(entry.name_len.into());
            let known = XATTR_PREFIXES.iter().find(|(index, _)| *index == entry.prefix);
            let (_, prefix) = known.ok_or(self.bad("has an xattr in an unknown namespace"))?;
            xattrs.push(Xattr { prefix, suffix, value });
            offset += len.next_multiple_of(4);
        }
        Ok(xattrs)
    }
}
