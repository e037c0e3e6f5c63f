//! All of this crate's `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::FdFlags;
use rustix::process::Signal;
use vm_memory::VolatileSlice;

/// One `preadv2` into guest memory.
pub fn read_into(
    file: &File,
    offset: u64,
    buffers: &[VolatileSlice],
    flags: i32,
) -> io::Result<usize> {
    let vector = |buffer: &VolatileSlice| libc::iovec {
        iov_base: buffer.ptr_guard_mut().as_ptr().cast(),
        iov_len: buffer.len(),
    };
    let vectors: Vec<_> = buffers.iter().map(vector).collect();
    let count = vectors.len() as i32;
    let offset = offset.cast_signed();
    // SAFETY: each vector describes mapped memory that `buffers` borrows, and no reference points into it.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), vectors.as_ptr(), count, offset, flags) };
    read.try_into().map_err(|_| io::Error::last_os_error())
}

/// Starts a process that inherits `descriptors` and dies with the calling thread.
pub fn spawn_with(mut command: Command, descriptors: &[BorrowedFd]) -> io::Result<Child> {
    let numbers: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let parent = rustix::process::getpid();
    let prepare = move || {
        for &number in &numbers {
            // SAFETY: the caller's borrow keeps it open until the command has been started.
            rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::empty())?;
        }
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let is_orphan = rustix::process::getppid() != Some(parent);
        if is_orphan { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    };
    // SAFETY: `prepare` only makes system calls: it takes no lock and allocates nothing.
    unsafe { command.pre_exec(prepare) }.spawn()
}
