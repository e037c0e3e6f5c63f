//! System calls that have no safe wrapper. `container/sys.rs` has the rest of this crate's `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

/// Keeps descriptors that this process inherited from reaching its children.
pub fn close_inherited_on_exec() {
    // SAFETY: this sets a flag on descriptors and closes none. Kernels before 5.11 refuse it, which does no harm.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Takes the descriptors that systemd passed. Call it once, before any other is opened.
pub fn adopt_from_systemd(count: usize) -> Vec<OwnedFd> {
    close_inherited_on_exec();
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

/// A child that has exited at once. Its new user namespace lasts until it is waited for.
pub fn child_in_user_namespace() -> io::Result<rustix::process::Pid> {
    // SAFETY: like fork, this copies the process, and the copy does nothing but exit.
    let pid = unsafe {
        match libc::syscall(libc::SYS_clone, libc::CLONE_NEWUSER | libc::SIGCHLD, 0, 0, 0, 0) {
            0 => libc::_exit(0),
            pid => pid.max(0) as i32,
        }
    };
    rustix::process::Pid::from_raw(pid).ok_or_else(io::Error::last_os_error)
}

/// Shifts a detached mount's owners as `namespace` does, and sets the `MOUNT_ATTR_*` of `attributes`.
pub fn map_mount(
    mount: BorrowedFd<'_>,
    namespace: BorrowedFd<'_>,
    attributes: u64,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP | attributes,
        attr_clr: 0,
        propagation: rustix::mount::MountPropagationFlags::PRIVATE.bits().into(),
        userns_fd: namespace.as_raw_fd() as u64,
    };
    let (fd, path, size) = (mount.as_raw_fd(), c"".as_ptr(), size_of_val(&change));
    // SAFETY: the kernel only reads the path and `change`, whose size it is given.
    match unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            path,
            libc::AT_EMPTY_PATH,
            &raw const change,
            size,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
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

pub fn complete_cachefiles_read(object: &OwnedFd, request: u32) -> io::Result<()> {
    let request = libc::c_ulong::from(request);
    // SAFETY: this request takes its argument by value.
    match unsafe { libc::ioctl(object.as_raw_fd(), CACHEFILES_IOC_READ_COMPLETE, request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;

/// `struct loop_config` of linux/loop.h, with the fields that stay zero joined.
#[repr(C)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}
const _: () = assert!(size_of::<LoopConfig>() == 304);

/// The number of a loop device that was free a moment ago.
pub fn free_loop_device(control: &File) -> io::Result<u32> {
    // SAFETY: this request takes no argument.
    let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) };
    number.try_into().map_err(|_| io::Error::last_os_error())
}

pub fn configure_loop_device(
    device: &File,
    backing: &File,
    block_size: u32,
    flags: u32,
) -> io::Result<()> {
    let fd = backing.as_raw_fd().cast_unsigned();
    let config = LoopConfig { fd, block_size, before_flags: [0; 13], flags, after_flags: [0; 30] };
    // SAFETY: the kernel only reads `config`, which has the layout that this request expects.
    match unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
