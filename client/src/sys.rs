//! System calls that have no safe wrapper, which are all of this crate's `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Starts a child that exits at once. Its new user namespace lasts until it is waited for.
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
    let fd = mount.as_raw_fd();
    let path = c"".as_ptr();
    let size = size_of_val(&change);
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

/// Binds a free loop device to `backing`, with the `LO_FLAGS_*` of `flags`.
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
