//! Idmapped mounts: the same files and page cache, with owners shifted into a user namespace's range.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use lazuli_protocol::idmap::IdMap;
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, UnmountFlags};
use rustix::process::{WaitOptions, waitpid};

use crate::mount::context::attach;
use crate::sys;

/// Why a mount's owners cannot be shifted.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a user namespace with these ranges, which must not overlap")]
    Namespace(#[source] io::Error),
    #[error(
        "cannot map the owners of the files, which needs root, Linux 5.19 and a transport other than fuse"
    )]
    Mount(#[source] io::Error),
}

/// A user namespace with no process in it, which only lends its ranges to mounts.
pub struct Namespace(File);

impl Namespace {
    /// Makes a namespace with the ranges of `idmap`.
    pub fn new(idmap: &IdMap) -> Result<Self, Error> {
        let child = sys::child_in_user_namespace().map_err(Error::Namespace)?;
        let folder = Path::new("/proc").join(child.as_raw_nonzero().to_string());
        let open = || {
            fs::write(folder.join("uid_map"), idmap.uids.to_string())?;
            fs::write(folder.join("gid_map"), idmap.gids.to_string())?;
            File::open(folder.join("ns/user"))
        };
        let namespace = open().map(Self).map_err(Error::Namespace);
        _ = waitpid(Some(child), WaitOptions::empty());
        namespace
    }

    /// Shows the folder `source` on `target`, read-only, `nosuid` and with its owners shifted.
    pub fn bind(&self, source: &Path, target: &Path) -> Result<(), Error> {
        let copy = self.copy(source, libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID);
        copy.and_then(|copy| attach(copy, target)).map_err(Error::Mount)
    }

    /// Shifts the owners of the mount on `path`. If that fails, it is unmounted.
    pub fn replace(&self, path: &Path) -> Result<(), Error> {
        let copy = self.copy(path, libc::MOUNT_ATTR_RDONLY);
        let detached = rustix::mount::unmount(path, UnmountFlags::DETACH).map_err(io::Error::from);
        copy.and_then(|copy| detached.and_then(|()| attach(copy, path))).map_err(Error::Mount)
    }

    fn copy(&self, source: &Path, attributes: u64) -> io::Result<OwnedFd> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let copy = rustix::mount::open_tree(CWD, source, flags)?;
        sys::map_mount(copy.as_fd(), self.0.as_fd(), attributes).map(|()| copy)
    }
}
