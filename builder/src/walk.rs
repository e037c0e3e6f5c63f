//! Walks a folder of the host, for `build` and for scratch disks.
//!
//! The folder may change meanwhile. No symlink inside it is followed, and a file is read only if it
//! still is the one that was listed.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{Dev, FileType, Mode, OFlags, RawMode, major, minor};
use rustix::io::Errno;

use crate::Fault;

/// The kernel's bound on an xattr's value and on a list of names.
const MAX_XATTR_SIZE: usize = 1 << 16;

/// Yields the folder itself and all beneath it: parents first, and in the order of the names.
/// An error comes with the path that it is about.
#[derive(Debug)]
pub struct Walk {
    root: PathBuf,
    /// Paths below the root that are still to come, last first.
    pending: Vec<PathBuf>,
}

/// Anything that has a name in the folder.
#[derive(Debug)]
pub struct HostFile {
    /// From the walk's root, for which it is empty.
    pub relative_path: PathBuf,
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl Walk {
    /// `root` itself may be a symlink to a folder.
    pub fn new(root: &Path) -> Self {
        // The trailing slash makes the kernel follow it.
        Self { root: root.join(""), pending: vec![PathBuf::new()] }
    }

    fn visit(&mut self, relative_path: PathBuf, path: &Path) -> io::Result<HostFile> {
        let metadata = fs::symlink_metadata(path)?;
        if metadata.is_dir() {
            let children = fs::read_dir(path)?.map(|child| Ok(child?.file_name()));
            let mut names = children.collect::<io::Result<Vec<_>>>()?;
            names.sort_unstable();
            self.pending.extend(names.iter().rev().map(|name| relative_path.join(name)));
        }
        Ok(HostFile { relative_path, path: path.into(), metadata })
    }
}

impl Iterator for Walk {
    type Item = Result<HostFile, (PathBuf, io::Error)>;

    fn next(&mut self) -> Option<Self::Item> {
        let relative_path = self.pending.pop()?;
        let path = self.root.join(&relative_path);
        Some(self.visit(relative_path, &path).map_err(|error| (path, error)))
    }
}

/// What all names of one file have in common: its device and its inode.
pub fn file_id(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl HostFile {
    /// A symlink is a symlink here, whatever it names.
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.metadata.mode() as RawMode)
    }

    /// Whether the file has other names, inside the folder or not.
    pub fn is_hard_linked(&self) -> bool {
        self.metadata.nlink() > 1 && !self.metadata.is_dir()
    }

    /// The major and minor number of a device.
    pub fn device(&self) -> (u32, u32) {
        let device = self.metadata.rdev() as Dev;
        (major(device), minor(device))
    }

    /// Opens the very regular file that was listed, and not a link or FIFO that has replaced it.
    pub fn open(&self) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&self.path, flags, Mode::empty())?);
        let now = file.metadata()?;
        if file_id(&now) != file_id(&self.metadata) || now.len() != self.metadata.len() {
            return Err(io::Error::other(Fault::Changed));
        }
        Ok(file)
    }

    /// The names and values of all its xattrs.
    pub fn xattrs(&self) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut names = Vec::with_capacity(MAX_XATTR_SIZE);
        match rustix::fs::llistxattr(&self.path, spare_capacity(&mut names)) {
            Err(Errno::NOTSUP) => return Ok(Vec::new()),
            listed => listed?,
        };
        let mut xattrs = Vec::new();
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let mut value = Vec::with_capacity(MAX_XATTR_SIZE);
            rustix::fs::lgetxattr(&self.path, name, spare_capacity(&mut value))?;
            value.shrink_to_fit();
            xattrs.push((name.to_vec(), value));
        }
        Ok(xattrs)
    }
}
