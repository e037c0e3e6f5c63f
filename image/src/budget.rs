//! What one image may take of the node while it is opened, counted for the image as a whole.
//!
//! Every download and every table comes from here, but for a pack's decoded index and placements,
//! whose own limits are low. The first few megabytes are memory, and the rest are unnamed files,
//! which the kernel can page out. Nothing is given back: a budget lasts for one attempt to open.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use lazuli_rafs::oci::max_unpacked_size;
use lazuli_rafs::{Memory, check_limit};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::{Error, Result, Storage};

/// Enough for the tables of 400,000 chunks.
const MEMORY: u64 = 32 << 20;
/// A full disk must not keep a large image from being opened again after a restart.
const MEMORY_ON_FULL_DISK: u64 = 160 << 20;
const MAX_TOTAL: u64 = 4 << 30;

pub struct Budget {
    storage: Arc<dyn Storage>,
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
    /// An unspent budget, whose files go to `storage`.
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self { storage, spent: Mutex::default() }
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
    pub fn allocate(&self, size: u64) -> Result<Memory> {
        let total = {
            let mut spent = self.spent.lock();
            spent.total = spent.total.saturating_add(size);
            spent.total
        };
        check_limit("the size of its metadata", total, MAX_TOTAL)?;
        if !self.take_memory(size, MEMORY) {
            match self.map_file(size).map_err(Error::Storage) {
                Err(error) if error.is_full() && self.take_memory(size, MEMORY_ON_FULL_DISK) => {}
                mapped => return mapped,
            }
        }
        Ok(Memory::anonymous(size as usize)?)
    }

    fn take_memory(&self, size: u64, limit: u64) -> bool {
        let mut spent = self.spent.lock();
        let fits = size == 0 || spent.memory + size <= limit;
        if fits {
            spent.memory += size;
        }
        fits
    }

    fn map_file(&self, size: u64) -> io::Result<Memory> {
        let (file, reservation) = self.storage.unnamed_file(size)?;
        reserve(&file, size)?;
        Memory::of_unnamed_file(file, reservation)
    }
}

/// Gives the file its blocks now, since a mapped write that finds the disk full is a SIGBUS.
fn reserve(mut file: &File, size: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), 0, size) {
        Err(Errno::NOTSUP) => io::copy(&mut io::repeat(0).take(size), &mut file).map(drop),
        other => Ok(other?),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use bytes::Bytes;

    use super::*;
    use crate::{Category, Reservation, TemporaryStorage};

    /// Has room for this many bytes of unnamed files.
    struct Disk(AtomicU64);

    impl Storage for Disk {
        fn get(&self, category: Category, key: &str) -> Option<Bytes> {
            TemporaryStorage.get(category, key)
        }

        fn put(&self, category: Category, key: &str, content: &[u8]) -> io::Result<()> {
            TemporaryStorage.put(category, key, content)
        }

        fn put_bootstrap(&self, key: &str, content: &mut dyn Read) -> io::Result<Bytes> {
            TemporaryStorage.put_bootstrap(key, content)
        }

        fn unnamed_file(&self, size: u64) -> io::Result<(File, Reservation)> {
            let room = self.0.load(Relaxed).checked_sub(size).ok_or(io::ErrorKind::StorageFull)?;
            self.0.store(room, Relaxed);
            TemporaryStorage.unnamed_file(size)
        }
    }

    #[test]
    fn buffers_are_memory_then_files_and_on_a_full_disk_memory_again() {
        let disk = Arc::new(Disk(AtomicU64::new(5000)));
        let budget = Budget::new(disk.clone());
        budget.allocate(MEMORY).unwrap();
        assert_eq!(disk.0.load(Relaxed), 5000);
        assert_eq!(budget.allocate(5000).unwrap().as_ref(), [0; 5000]);
        assert_eq!(disk.0.load(Relaxed), 0);
        budget.allocate(MEMORY_ON_FULL_DISK - MEMORY).unwrap();
        assert!(budget.allocate(1).unwrap_err().is_full());
        let past_limit = budget.allocate(MAX_TOTAL).unwrap_err();
        assert!(lazuli_registry::describe(&past_limit).contains("exceeds the limit"));
    }
}
