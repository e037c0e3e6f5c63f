//! How much of its disk the cache may still take.

use std::path::Path;

/// The cache leaves this part of its disk free, or [`MAX_RESERVE`] if that is less.
const RESERVED_PART: u64 = 20;
const MAX_RESERVE: u64 = 10 << 30;

/// A file system's size and free space in bytes. One that cannot be asked has neither.
#[derive(Debug, Clone, Copy, Default)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

impl Disk {
    pub fn of(path: &Path) -> Self {
        rustix::fs::statvfs(path).map_or(Self::default(), |disk| Self {
            size: disk.f_blocks * disk.f_frsize,
            free: disk.f_bavail * disk.f_frsize,
        })
    }

    pub fn reserve(self) -> u64 {
        (self.size / RESERVED_PART).min(MAX_RESERVE)
    }

    /// The free bytes outside the reserve.
    pub fn room(self) -> u64 {
        self.free.saturating_sub(self.reserve())
    }
}
