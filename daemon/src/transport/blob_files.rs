//! The `erofs` transport's FUSE filesystem: a folder of uncompressed blobs.

use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, FsOptions, ROOT_ID, stat64};
use fuse_backend_rs::api::filesystem::{Context, Entry, FileSystem};
use lazuli_rafs::Extent;
use lazuli_rafs::layout::BLOCK_SIZE;
use rustix::io::Errno;

use super::channel::{DIRECT_OPEN, DIRECT_READS, FOREVER, Opened, SessionFilesystem, entry};
use lazuli_engine::{Read, Session};

const FIRST_BLOB_NODE: u64 = ROOT_ID + 1;

/// A folder with one file for each of the session's blobs, named by its index.
#[derive(Clone)]
pub struct BlobFiles(pub Arc<Session>);

fn blob_of(node: u64) -> usize {
    node.wrapping_sub(FIRST_BLOB_NODE) as usize
}

impl BlobFiles {
    fn attr(&self, node: u64) -> io::Result<Attr> {
        let (mode, size) = match node {
            ROOT_ID => (libc::S_IFDIR | 0o500, 0),
            _ => (
                libc::S_IFREG | 0o400,
                self.0.image.blobs.get(blob_of(node)).ok_or(Errno::NOENT)?.pages.into(),
            ),
        };
        Ok(Attr { ino: node, mode, size: size * BLOCK_SIZE, nlink: 1, ..Attr::default() })
    }
}

impl SessionFilesystem for BlobFiles {
    fn session(&self) -> &Arc<Session> {
        &self.0
    }

    fn to_read(&self, node: u64, offset: u64, size: u32) -> Read {
        Read::Blob(Extent {
            blob: blob_of(node),
            bytes: offset..offset.saturating_add(size.into()),
        })
    }
}

impl FileSystem for BlobFiles {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        Ok(DIRECT_READS)
    }

    fn lookup(&self, _: &Context, _: u64, name: &CStr) -> io::Result<Entry> {
        let index: u8 =
            name.to_str().ok().and_then(|name| name.parse().ok()).ok_or(Errno::NOENT)?;
        let node = FIRST_BLOB_NODE + u64::from(index);
        Ok(entry(node, self.attr(node)?))
    }

    fn getattr(&self, _: &Context, node: u64, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        Ok((self.attr(node)?.into(), FOREVER))
    }

    fn open(&self, _: &Context, _: u64, _: u32, _: u32) -> io::Result<Opened> {
        Ok(DIRECT_OPEN)
    }
}
