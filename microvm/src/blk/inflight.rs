//! The in-flight region: memory that the VMM keeps for us, which says what a killed server had taken
//! from a queue and not yet answered. Answers go out of order, so the queue itself cannot say.
//!
//! It is laid out as vhost-user specifies for split queues. Each answer is a batch of one, and
//! reads need no order, so the links and counters stay zero.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::VhostUserInflight;
use vm_memory::{AtomicAccess, Bytes, FileOffset, MmapRegion, VolatileMemory};

const VERSION: u16 = 1;
/// A queue's header has this size, and so has each descriptor's state behind it.
const ENTRY_SIZE: usize = 16;
const VERSION_AT: usize = 8;
const SIZE_AT: usize = 10;
const LAST_HEAD_AT: usize = 12;
const USED_AT: usize = 14;

/// One queue's part of the region.
#[derive(Clone)]
pub struct Inflight {
    region: Arc<MmapRegion>,
    start: usize,
    pub queue_size: u16,
}

fn stride(shape: &VhostUserInflight) -> usize {
    ((usize::from(shape.queue_size) + 1) * ENTRY_SIZE).next_multiple_of(64)
}

fn flag_at(head: u16) -> usize {
    (usize::from(head) + 1) * ENTRY_SIZE
}

/// Makes an empty region.
pub fn create(shape: &VhostUserInflight) -> io::Result<(VhostUserInflight, File)> {
    let file = File::from(memfd_create("in flight", MemfdFlags::CLOEXEC)?);
    let size = (stride(shape) * usize::from(shape.num_queues)) as u64;
    file.set_len(size)?;
    Ok((VhostUserInflight::new(size, 0, shape.num_queues, shape.queue_size), file))
}

/// Maps shared memory. Its size is checked, as a touch behind the file's end would kill the
/// process.
pub fn map(file: File, offset: u64, size: u64) -> io::Result<MmapRegion> {
    if offset.saturating_add(size) > rustix::fs::fstat(&file)?.st_size.cast_unsigned() {
        return Err(io::Error::other("shared memory is smaller than the VMM says"));
    }
    MmapRegion::from_file(FileOffset::new(file, offset), size as usize).map_err(io::Error::other)
}

/// Maps a region that the VMM has kept, and returns each queue's part of it.
pub fn adopt(shape: &VhostUserInflight, file: File) -> io::Result<Vec<Inflight>> {
    let queues = usize::from(shape.num_queues);
    let region = Arc::new(map(file, shape.mmap_offset, (stride(shape) * queues) as u64)?);
    let adopt = |queue| {
        let region = region.clone();
        let start = queue * stride(shape);
        let inflight = Inflight { region, start, queue_size: shape.queue_size };
        if inflight.get::<u16>(VERSION_AT) > VERSION {
            return Err(io::Error::other("the in-flight region is from a newer server"));
        }
        inflight.set(SIZE_AT, shape.queue_size);
        inflight.set(VERSION_AT, VERSION);
        Ok(inflight)
    };
    (0..queues).map(adopt).collect()
}

impl Inflight {
    fn get<T: AtomicAccess + Default>(&self, at: usize) -> T {
        self.region.as_volatile_slice().load(self.start + at, Ordering::Acquire).unwrap_or_default()
    }

    fn set<T: AtomicAccess>(&self, at: usize, value: T) {
        _ = self.region.as_volatile_slice().store(value, self.start + at, Ordering::Release);
    }

    /// Notes that the server has taken this head.
    pub fn taken(&self, head: u16) {
        self.set(flag_at(head), 1u8);
    }

    /// Notes which head is about to enter the used ring.
    pub fn answering(&self, head: u16) {
        self.set(LAST_HEAD_AT, head);
    }

    /// Notes that the guest has its answer. `used` is the used ring's index after it.
    pub fn answered(&self, head: u16, used: u16) {
        self.set(flag_at(head), 0u8);
        self.set(USED_AT, used);
    }

    /// The heads that are still to be answered.
    pub fn recover(&self, used: u16) -> Vec<u16> {
        let last: u16 = self.get(LAST_HEAD_AT);
        // The last server died in the middle of an answer that the guest has got.
        if self.get::<u16>(USED_AT) != used && last < self.queue_size {
            self.answered(last, used);
        }
        (0..self.queue_size).filter(|&head| self.get::<u8>(flag_at(head)) != 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_death_at_any_step_of_an_answer_loses_and_repeats_nothing() {
        for steps in 0..4 {
            let (shape, file) = create(&VhostUserInflight::new(0, 0, 2, 8)).unwrap();
            let queues = adopt(&shape, file.try_clone().unwrap()).unwrap();
            [0, 5, 7].into_iter().for_each(|head| queues[1].taken(head));
            if steps >= 1 {
                queues[1].answering(5);
            }
            let used = u16::from(steps >= 2);
            if steps >= 3 {
                queues[1].answered(5, used);
            }
            let queues = adopt(&shape, file).unwrap();
            assert_eq!(queues[0].recover(0), [0u16; 0]);
            assert_eq!(queues[1].recover(used), [&[0, 5, 7][..], &[0, 7]][usize::from(used)]);
        }
    }
}
