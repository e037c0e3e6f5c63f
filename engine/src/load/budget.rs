//! What one image may take of the node while it is opened, counted for the image as a whole.
//!
//! Every buffer whose size an image chooses comes from here. The first few megabytes are memory,
//! and the rest are unnamed files, which the kernel can page out. Nothing is given back: a budget
//! lasts for one attempt to open.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use lazuli_rafs::check_limit;
use lazuli_rafs::oci::max_unpacked_size;
use memmap2::MmapMut;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::Result;
use crate::cache::at;

/// Enough for the tables of 400,000 chunks.
const MEMORY: u64 = 32 << 20;
/// A full disk must not keep a large image from being opened again after a restart.
const MEMORY_ON_FULL_DISK: u64 = 160 << 20;
const MAX_TOTAL: u64 = 4 << 30;

pub struct Budget {
    /// Where the unnamed files go.
    folder: PathBuf,
    spent: Mutex<Spent>,
}

#[derive(Default)]
struct Spent {
    memory: u64,
    total: u64,
    stored: u64,
    unpacked: u64,
}

impl Budget {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, spent: Mutex::default() }
    }

    /// Counts `stored` bytes that have arrived and will unpack to `unpacked`.
    pub fn count_unpacking(&self, stored: u64, unpacked: u64) -> Result<()> {
        let mut spent = self.spent.lock();
        spent.stored += stored;
        spent.unpacked += unpacked;
        let what = "the unpacked size of its metadata, for so small a download,";
        Ok(check_limit(what, spent.unpacked, max_unpacked_size(spent.stored))?)
    }

    /// Returns `size` zeros. This may wait for the disk.
    pub fn allocate(&self, size: u64) -> Result<MmapMut> {
        let total = {
            let mut spent = self.spent.lock();
            spent.total = spent.total.saturating_add(size);
            spent.total
        };
        check_limit("the size of its metadata", total, MAX_TOTAL)?;
        if !self.take_memory(size, MEMORY) {
            match self.map_file(size).map_err(at(&self.folder)) {
                Err(error) if error.is_full() && self.take_memory(size, MEMORY_ON_FULL_DISK) => {}
                mapped => return Ok(mapped?),
            }
        }
        Ok(MmapMut::map_anon(size as usize).map_err(|_| lazuli_rafs::Error::OutOfMemory)?)
    }

    fn take_memory(&self, size: u64, limit: u64) -> bool {
        let mut spent = self.spent.lock();
        let fits = size == 0 || spent.memory + size <= limit;
        if fits {
            spent.memory += size;
        }
        fits
    }

    #[allow(unsafe_code, reason = "mapping a file")]
    fn map_file(&self, size: u64) -> io::Result<MmapMut> {
        let file = tempfile::tempfile_in(&self.folder)?;
        reserve(&file, size)?;
        // SAFETY: the file has no name, and its only descriptor is closed on return.
        unsafe { MmapMut::map_mut(&file) }
    }
}

/// Gives the file its blocks now, since a mapped write that finds the disk full is a SIGBUS.
fn reserve(mut file: &File, size: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), 0, size) {
        Err(Errno::NOTSUP) => io::copy(&mut io::repeat(0).take(size), &mut file).map(drop),
        other => Ok(other?),
    }
}
