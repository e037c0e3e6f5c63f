//! System calls that have no safe wrapper, which are all of this crate's `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

/// Takes the descriptors that systemd passed. Call it once, before any other is opened.
pub fn adopt_from_systemd(count: usize) -> Vec<OwnedFd> {
    lazuli_protocol::program::close_inherited_on_exec();
    // SAFETY: systemd opened these for this process, which has not used them yet.
    (3..).take(count).map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect()
}

/// Maps a part of a file in memory that one thread of one process uses at a time.
pub fn map_exclusive(file: &OwnedFd, offset: usize, len: usize) -> io::Result<memmap2::MmapMut> {
    // SAFETY: only the folder's one daemon and its keeper have the file, and the keeper never maps it.
    unsafe { memmap2::MmapOptions::new().offset(offset as u64).len(len).map_mut(file) }
}

/// The file and the byte of [`write_on_crash`].
static CRASH_MARK: OnceLock<(OwnedFd, u8)> = OnceLock::new();

/// Writes `mark` at the start of `file` when this process aborts or faults. It then dies as usual.
/// The same signals from another process write nothing.
pub fn write_on_crash(file: OwnedFd, mark: u8) -> io::Result<()> {
    extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a valid `info`, in which a signal from a process has its pid.
        let is_own = unsafe { (*info).si_code > 0 || (*info).si_pid() == libc::getpid() };
        if is_own && let Some((file, mark)) = CRASH_MARK.get() {
            _ = rustix::io::pwrite(file, &[*mark], 0);
        }
        // SAFETY: a handler may call this. The default action is back, and ends the process.
        unsafe { libc::raise(signal) };
    }

    _ = CRASH_MARK.set((file, mark));
    // SAFETY: zeros are an empty mask and no flags.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    action.sa_sigaction = handle as *const () as usize;
    // A thread whose stack has overflowed runs the handler on its other stack.
    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESETHAND;
    for signal in [libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV] {
        // SAFETY: the handler takes no lock and allocates nothing.
        if unsafe { libc::sigaction(signal, &raw const action, std::ptr::null_mut()) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Takes the descriptor that an OPEN of cachefiles names. Call it once for each OPEN.
pub fn adopt_cachefiles_descriptor(number: u32) -> OwnedFd {
    // SAFETY: the kernel made this descriptor for the reader of the message, and nothing else knows it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number.cast_signed()) };
    // A credential helper that inherited it could write to the cache.
    _ = rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC);
    descriptor
}

const CACHEFILES_IOC_READ_COMPLETE: libc::Ioctl = libc::_IOW::<libc::c_int>(0x98, 1);

/// Tells the kernel that the READ with this id is over, whether or not its data is there.
pub fn complete_cachefiles_read(object: &OwnedFd, request: u32) -> io::Result<()> {
    let request = libc::c_ulong::from(request);
    // SAFETY: this request takes its argument by value.
    match unsafe { libc::ioctl(object.as_raw_fd(), CACHEFILES_IOC_READ_COMPLETE, request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
