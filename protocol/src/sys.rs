//! All of this crate's `unsafe`.
#![allow(unsafe_code)]

/// Keeps descriptors that this process inherited from reaching its children.
pub fn close_inherited_on_exec() {
    // SAFETY: this sets a flag on descriptors and closes none. Kernels before 5.11 refuse it, which does no harm.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}
