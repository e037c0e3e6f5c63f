//! All of this crate's `unsafe`, and what differs between Linux and macOS.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use memmap2::{Mmap, MmapRaw};

pub use self::os::*;

/// Maps a file of the cache that is only ever replaced, never changed in place.
pub fn map_immutable(file: &File) -> io::Result<Bytes> {
    // SAFETY: only the cache's owner can open the file, and Lazuli does not write to it again.
    Ok(Bytes::from_owner(unsafe { Mmap::map(file) }?))
}

/// Tells this boot of the machine from all others. Only Linux has it.
pub(crate) fn boot_id() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
}

/// A file of the cache that is still being filled.
pub struct Filling(MmapRaw);

impl Filling {
    pub fn map(file: &File) -> io::Result<Self> {
        memmap2::MmapOptions::new().map_raw_read_only(file).map(Self)
    }

    /// Only for bytes that are stored, and so no longer change.
    pub fn copy_to(&self, offset: usize, buffer: &mut [u8]) {
        assert!(offset.checked_add(buffer.len()).is_some_and(|end| end <= self.0.len()));
        // SAFETY: the source lies inside the mapping, and no reference points into that.
        unsafe { self.0.as_ptr().add(offset).copy_to(buffer.as_mut_ptr(), buffer.len()) }
    }
}

/// A file in memory that processes share as words.
pub struct SharedWords(MmapRaw);

impl SharedWords {
    /// The first `count` of them.
    pub fn map(file: impl memmap2::MmapAsRawDesc, count: usize) -> io::Result<Self> {
        memmap2::MmapOptions::new().len(count * size_of::<u64>()).map_raw(file).map(Self)
    }
}

impl std::ops::Deref for SharedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        let count = self.0.len() / size_of::<u64>();
        // SAFETY: the mapping is writable and page-aligned, and any bits make a valid word.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), count) }
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::fs::File;
    use std::io;
    use std::os::fd::{AsFd, AsRawFd};
    use std::path::{Path, PathBuf};

    use rustix::fs::{AtFlags, CWD, MemfdFlags, StatxFlags};
    use rustix::net::{RecvFlags, SendFlags};
    use rustix::thread::{UnshareFlags, unshare_unsafe};

    pub(crate) const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
    pub(crate) const RECEIVE_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

    /// A short name for an open file.
    pub fn path_of(fd: impl AsFd) -> PathBuf {
        format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
    }

    /// A file that needs no room on a disk.
    pub fn memory_file() -> io::Result<File> {
        Ok(rustix::fs::memfd_create("lazuli", MemfdFlags::CLOEXEC)?.into())
    }

    /// Tells a file from a later one at its path. Asks no FUSE server, which might be this process.
    pub(crate) fn identity(path: &Path) -> io::Result<String> {
        let wanted = StatxFlags::INO | StatxFlags::BTIME;
        let file = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, wanted)?;
        Ok(format!("{}-{}-{}", file.stx_ino, file.stx_btime.tv_sec, file.stx_btime.tv_nsec))
    }

    pub(crate) fn sync_filesystem(folder: &Path) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(folder)?)?)
    }

    pub(crate) fn lower_threads_priority() {
        _ = rustix::process::nice(19);
    }

    /// Runs `action` on a thread that may change its working directory without affecting others.
    /// A sandbox may forbid that, but then it has no cachefiles either, which alone needs it.
    pub(crate) fn with_own_working_directory<T: Send>(
        action: impl FnOnce() -> T + Send,
    ) -> io::Result<T> {
        let run = || {
            // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
            _ = unsafe { unshare_unsafe(UnshareFlags::FS) };
            action()
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, run)?;
            Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

#[cfg(target_os = "macos")]
mod os {
    use std::ffi::OsString;
    use std::io;
    use std::os::fd::AsFd;
    use std::os::unix::ffi::OsStringExt;
    use std::os::unix::fs::MetadataExt;
    use std::path::{Path, PathBuf};

    use rustix::net::{RecvFlags, SendFlags};
    pub use tempfile::tempfile as memory_file;

    pub(crate) const SEND_FLAGS: SendFlags = SendFlags::empty();
    pub(crate) const RECEIVE_FLAGS: RecvFlags = RecvFlags::empty();

    pub fn path_of(fd: impl AsFd) -> PathBuf {
        OsString::from_vec(rustix::fs::getpath(fd).unwrap_or_default().into_bytes()).into()
    }

    pub(crate) fn identity(path: &Path) -> io::Result<String> {
        let file = path.metadata()?;
        let age = file.created()?.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
        Ok(format!("{}-{}", file.ino(), age.as_nanos()))
    }

    pub(crate) fn sync_filesystem(_: &Path) -> io::Result<()> {
        rustix::fs::sync();
        Ok(())
    }

    /// `nice` would lower the whole process here.
    pub(crate) fn lower_threads_priority() {}

    pub(crate) fn with_own_working_directory<T>(action: impl FnOnce() -> T) -> io::Result<T> {
        Ok(action())
    }
}
