//! Files that end in the BLAKE3 of their content, so that one cut short by a power loss is never believed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::Path;

use bytes::Bytes;

use super::disk::Disk;
use crate::sys;

const UNFINISHED_PREFIX: &str = ".unfinished";
/// A file up to this size may use the disk's reserve, so that images open on a nearly full disk.
const MAX_IN_RESERVE: u64 = 32 << 20;

pub struct Writer {
    file: tempfile::NamedTempFile,
    hasher: blake3::Hasher,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let size = bytes.len() as u64;
        if self.hasher.count() + size > MAX_IN_RESERVE && Disk::of(self.file.path()).room() < size {
            return Err(io::ErrorKind::StorageFull.into());
        }
        if bytes.iter().all(|&byte| byte == 0) {
            // A hole reads the same and takes no room, and the seal ends the file after it.
            self.file.seek_relative(size.cast_signed())?;
        } else {
            self.file.as_file().write_all(bytes)?;
        }
        self.hasher.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Replaces `path` atomically, and returns the new content.
pub fn write(
    path: &Path,
    durable: bool,
    fill: impl FnOnce(&mut Writer) -> io::Result<()>,
) -> io::Result<Bytes> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED_PREFIX, folder)?;
    let mut writer = Writer { file, hasher: blake3::Hasher::new() };
    fill(&mut writer)?;
    writer.file.write_all(writer.hasher.finalize().as_bytes())?;
    if durable {
        writer.file.as_file().sync_data()?;
    }
    let file = writer.file.persist(path)?;
    if durable {
        File::open(folder)?.sync_all()?;
    }
    Ok(sys::map_immutable(&file)?.slice(..writer.hasher.count() as usize))
}

/// A file that is missing, damaged or unreadable gives `None`.
pub fn read(path: &Path) -> Option<Bytes> {
    try_read(path).ok()?
}

/// Gives `None` only if the file is missing or damaged.
pub fn try_read(path: &Path) -> io::Result<Option<Bytes>> {
    let mut content = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => sys::map_immutable(&file?)?,
    };
    let Some(size) = content.len().checked_sub(blake3::OUT_LEN) else { return Ok(None) };
    let seal = content.split_off(size);
    Ok((blake3::hash(&content) == *seal).then_some(content))
}

/// Removes what a killed writer left.
pub fn remove_unfinished(folder: &Path) {
    let is_unfinished =
        |name: &OsStr| name.as_encoded_bytes().starts_with(UNFINISHED_PREFIX.as_bytes());
    for path in super::children(folder).filter(|path| path.file_name().is_some_and(is_unfinished)) {
        _ = fs::remove_file(path);
    }
}
