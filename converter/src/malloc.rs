//! Makes glibc give large allocations back to the kernel.
//!
//! Left alone, it serves up to 32 MiB at once from each thread's arena, and an arena's peak counts
//! against `RLIMIT_DATA` for ever. Layers take turns on many threads, so their peaks would add up.
#![allow(unsafe_code)]

use std::ffi::c_int;

const M_TRIM_THRESHOLD: c_int = -1;
const M_MMAP_THRESHOLD: c_int = -3;
/// The buffers that data streams through are smaller, and so cost no new page faults.
const LARGE: c_int = 2 << 20;

unsafe extern "C" {
    safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
}

pub fn map_large_allocations() {
    mallopt(M_MMAP_THRESHOLD, LARGE);
    // glibc keeps this ratio itself until one of the two is set.
    mallopt(M_TRIM_THRESHOLD, 2 * LARGE);
}
