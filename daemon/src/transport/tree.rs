//! The `fuse` transport's filesystem: the image's tree.

use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, FsOptions, OpenOptions, ROOT_ID, stat64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, GetxattrReply, ListxattrReply,
};
use lazuli_rafs::Inode;
use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use rustix::io::Errno;

use super::channel::{FOREVER, SessionFilesystem, entry};
use lazuli_engine::{FailureLog, Read, Session};

/// A filesystem of the session's files.
#[derive(Clone)]
pub struct Tree {
    pub session: Arc<Session>,
    pub failures: Arc<FailureLog>,
}

fn attr(inode: &Inode<'_>) -> Attr {
    let time = inode.mtime.cast_unsigned();
    let nanos = inode.mtime_nanos;
    Attr {
        ino: inode.nid,
        size: inode.size,
        blocks: blocks(inode.size) * (BLOCK_SIZE / 512),
        atime: time,
        mtime: time,
        ctime: time,
        atimensec: nanos,
        mtimensec: nanos,
        ctimensec: nanos,
        mode: inode.mode,
        nlink: inode.nlink,
        uid: inode.uid,
        gid: inode.gid,
        rdev: inode.rdev(),
        blksize: BLOCK_SIZE as u32,
        flags: 0,
    }
}

impl Tree {
    /// Logs the cause, since a reader only gets EIO.
    fn failed(&self) -> impl Fn(lazuli_rafs::Error) -> io::Error {
        |error| {
            self.failures.report(&error);
            Errno::IO.into()
        }
    }

    /// Turns a node into a nid, or back. They are the same, except that FUSE's root has a fixed
    /// number.
    fn swap_root(&self, number: u64) -> u64 {
        match self.session.image.bootstrap.root_nid() {
            root if number == root => ROOT_ID,
            root if number == ROOT_ID => root,
            _ => number,
        }
    }

    fn inode(&self, node: u64) -> io::Result<Inode<'_>> {
        self.session.image.bootstrap.inode(self.swap_root(node)).map_err(self.failed())
    }

    fn entry(&self, nid: u64) -> io::Result<Entry> {
        let node = self.swap_root(nid);
        Ok(entry(node, attr(&self.inode(node)?)))
    }

    /// Passes entries to `add` until it says that the reply is full.
    fn list(
        &self,
        node: u64,
        offset: u64,
        mut add: impl FnMut(DirEntry<'_>) -> io::Result<usize>,
    ) -> io::Result<()> {
        for found in self.inode(node)?.entries_from(offset) {
            let found = found.map_err(self.failed())?;
            if add(DirEntry {
                ino: found.nid,
                offset: found.next,
                type_: found.kind.mode() >> 12,
                name: found.name,
            })? == 0
            {
                break;
            }
        }
        Ok(())
    }
}

/// Answers with the bytes if they fit. A caller with no room asks for their size.
fn fitting<T>(
    bytes: Vec<u8>,
    room: u32,
    count: fn(u32) -> T,
    value: fn(Vec<u8>) -> T,
) -> io::Result<T> {
    match room as usize {
        0 => Ok(count(bytes.len() as u32)),
        room if room < bytes.len() => Err(Errno::RANGE.into()),
        _ => Ok(value(bytes)),
    }
}

impl SessionFilesystem for Tree {
    fn session(&self) -> &Arc<Session> {
        &self.session
    }

    fn to_read(&self, node: u64, offset: u64, size: u32) -> Read {
        Read::File { nid: self.swap_root(node), bytes: offset..offset.saturating_add(size.into()) }
    }
}

impl FileSystem for Tree {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        Ok(FsOptions::ASYNC_READ
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::DO_READDIRPLUS
            | FsOptions::READDIRPLUS_AUTO
            | FsOptions::CACHE_SYMLINKS
            | FsOptions::POSIX_ACL)
    }

    fn lookup(&self, _: &Context, parent: u64, name: &CStr) -> io::Result<Entry> {
        match self.inode(parent)?.lookup(name.to_bytes()).map_err(self.failed())? {
            Some(found) => self.entry(found.nid),
            None => Ok(entry(0, Attr::default())),
        }
    }

    fn getattr(&self, _: &Context, node: u64, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        Ok((attr(&self.inode(node)?).into(), FOREVER))
    }

    fn readlink(&self, _: &Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(self.inode(node)?.symlink_target().map_err(self.failed())?.to_vec())
    }

    /// This answer makes the kernel stop asking, and keep a file's pages between opens.
    fn open(
        &self,
        _: &Context,
        _: u64,
        _: u32,
        _: u32,
    ) -> io::Result<(Option<u64>, OpenOptions, Option<u32>)> {
        Err(Errno::NOSYS.into())
    }

    fn opendir(&self, _: &Context, _: u64, _: u32) -> io::Result<(Option<u64>, OpenOptions)> {
        Err(Errno::NOSYS.into())
    }

    fn readdir(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry<'_>) -> io::Result<usize>,
    ) -> io::Result<()> {
        self.list(node, offset, add)
    }

    fn readdirplus(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry<'_>, Entry) -> io::Result<usize>,
    ) -> io::Result<()> {
        self.list(node, offset, |found| add(found, self.entry(found.ino)?))
    }

    fn getxattr(
        &self,
        _: &Context,
        node: u64,
        name: &CStr,
        room: u32,
    ) -> io::Result<GetxattrReply> {
        let xattrs = self.inode(node)?.xattrs().map_err(self.failed())?;
        let found =
            xattrs.iter().find(|xattr| xattr.is_named(name.to_bytes())).ok_or(Errno::NODATA)?;
        fitting(found.value.to_vec(), room, GetxattrReply::Count, GetxattrReply::Value)
    }

    fn listxattr(&self, caller: &Context, node: u64, room: u32) -> io::Result<ListxattrReply> {
        let names = self
            .inode(node)?
            .xattrs()
            .map_err(self.failed())?
            .into_iter()
            .map(|xattr| xattr.name());
        // Other filesystems hide these names too, since only root may read them.
        let visible = names.filter(|name| caller.uid == 0 || !name.starts_with(b"trusted."));
        fitting(
            visible.flat_map(|name| name.into_iter().chain([0])).collect(),
            room,
            ListxattrReply::Count,
            ListxattrReply::Names,
        )
    }
}
