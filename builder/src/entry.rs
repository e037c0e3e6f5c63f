//! What a layer says about one path, whichever kind of source it came from.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Fault};
use crate::limits;

/// A tar stream or a folder, read once from start to end.
pub trait Source {
    fn next_entry(&mut self) -> Result<Option<Entry>, Error>;

    /// Fills `buffer` with the next bytes of the file that `next_entry` last returned.
    fn read_content(&mut self, buffer: &mut [u8]) -> Result<(), Fault>;

    /// As [`Self::read_content`], for one chunk of a file that has a [`Self::content_offset`].
    /// Returns whether a reader could get the chunk from the source itself.
    fn read_chunk_in_place(&mut self, chunk: &mut [u8]) -> Result<bool, Fault> {
        self.read_content(chunk).map(|()| false)
    }

    /// How many of that file's next bytes are known to be zeros, because they lie in a hole.
    fn hole_ahead(&self) -> u64 {
        0
    }

    /// Passes over `length` bytes of the hole ahead.
    fn skip_hole(&mut self, length: u64) {
        debug_assert_eq!(length, 0, "this source knows of no holes");
    }

    /// Where that file starts in the tar, if it lies there in one piece. Ask before reading it.
    fn content_offset(&self) -> Option<u64> {
        None
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// As [`clean_path`] returns it.
    pub path: Box<[u8]>,
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    File {
        size: u64,
    },
    Symlink(Box<[u8]>),
    /// A device, FIFO or socket; the mode says which.
    Special {
        device: u32,
    },
    HardLink(Box<[u8]>),
    /// Hides this name, in the entry's directory, of the layers below.
    Whiteout(Box<[u8]>),
    /// Hides all that the layers below have in the entry's directory.
    Opaque,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Attributes {
    /// As in `st_mode`, with the file type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nanos: u32,
    /// In the form in which they follow an inode.
    pub xattrs: Box<[u8]>,
}

impl Entry {
    pub fn new(path: Box<[u8]>, kind: Kind, attributes: Attributes) -> Result<Self, Fault> {
        if path.is_empty() && !matches!(kind, Kind::Directory) {
            return Err(Fault::Root);
        }
        Ok(Self { path, kind, attributes })
    }

    /// The bytes of names and xattrs that this entry keeps in memory.
    pub fn metadata_bytes(&self) -> u64 {
        let target = match &self.kind {
            Kind::Symlink(name) | Kind::HardLink(name) | Kind::Whiteout(name) => name.len(),
            _ => 0,
        };
        (self.path.len() + target + self.attributes.xattrs.len()) as u64
    }
}

impl Kind {
    /// How many bytes of content go into the blob.
    pub fn file_size(&self) -> u64 {
        if let Self::File { size } = self { *size } else { 0 }
    }

    pub fn symlink(target: Vec<u8>) -> Result<Self, Fault> {
        limits::PATH_BYTES.check(target.len() as u64)?;
        if target.is_empty() || target.contains(&0) {
            return Err(Fault::Field("link target"));
        }
        Ok(Self::Symlink(target.into()))
    }
}

/// The names in a path, without empty ones and `.`.
pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Makes a path relative to the root, which is the empty path and its own parent.
pub fn clean_path(path: &[u8]) -> Result<Box<[u8]>, Fault> {
    limits::PATH_BYTES.check(path.len() as u64)?;
    if path.contains(&0) {
        return Err(Fault::Field("path"));
    }
    let mut names = Vec::new();
    for name in components(path) {
        match name {
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names.join(&b'/').into())
}

/// Splits a clean path into its directory and its last name.
pub fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

/// The kernel's 32-bit form of a device number.
pub fn device_number(major: u32, minor: u32) -> Result<u32, Fault> {
    if major >= 1 << 12 || minor >= 1 << 20 {
        return Err(Fault::Field("device number"));
    }
    Ok(lazuli_rafs::layout::device_number(major, minor))
}
