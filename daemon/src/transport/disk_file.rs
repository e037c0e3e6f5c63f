//! A FUSE filesystem whose root is one file: the flat disk, for VMMs that read only files.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, FsOptions, ROOT_ID, stat64};
use fuse_backend_rs::api::filesystem::{Context, FileSystem};
use lazuli_protocol::Access;

use super::channel::{DIRECT_OPEN, DIRECT_READS, FOREVER, Opened, SessionFilesystem};
use lazuli_engine::disk::Layout;
use lazuli_engine::{Read, Session};

/// A filesystem whose root is the session's flat disk.
#[derive(Clone)]
pub struct DiskFile {
    session: Arc<Session>,
    layout: Arc<Layout>,
    access: Access,
}

impl DiskFile {
    /// Fails if the image's blobs cannot lie on one disk.
    pub fn new(session: Arc<Session>, access: Access) -> io::Result<Self> {
        let layout = Layout::of(&session.image.bootstrap).map_err(io::Error::other)?;
        Ok(Self { session, layout: layout.into(), access })
    }
}

impl SessionFilesystem for DiskFile {
    fn session(&self) -> &Arc<Session> {
        &self.session
    }

    fn to_read(&self, _: u64, offset: u64, size: u32) -> Read {
        let cut = |offset: u64| offset.min(self.layout.size());
        Read::Disk(self.layout.clone(), cut(offset)..cut(offset.saturating_add(size.into())))
    }
}

impl FileSystem for DiskFile {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        Ok(DIRECT_READS)
    }

    fn getattr(&self, _: &Context, _: u64, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        let Access { uid, gid, mode } = self.access;
        let size = self.layout.size();
        let mode = libc::S_IFREG | (mode & 0o444);
        let blocks = size / 512;
        let attr = Attr { ino: ROOT_ID, mode, uid, gid, size, blocks, nlink: 1, ..Attr::default() };
        Ok((attr.into(), FOREVER))
    }

    fn open(&self, _: &Context, _: u64, _: u32, _: u32) -> io::Result<Opened> {
        Ok(DIRECT_OPEN)
    }
}
