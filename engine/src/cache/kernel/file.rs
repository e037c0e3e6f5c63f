//! One of the kernel's files, written through the descriptor that comes with its OPEN.
//!
//! Each write is direct I/O and waits for the disk. So pages wait in a queue, from which
//! neighbours go in one write, and those that a reader needs go first.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use tokio::sync::watch;

use crate::cache::PageSet;

/// Beyond this, whoever adds to the queue writes some of it.
const MAX_WAITING_PAGES: u32 = 2048;
/// A write takes in no further neighbour once it is this long.
const PAGES_PER_WRITE: u32 = 256;
const EVERYTHING: Range<u32> = 0..u32::MAX;
const PAGE: usize = BLOCK_SIZE as usize;

/// Data as direct I/O needs it: aligned, and padded with zeros.
#[derive(Debug, Clone)]
pub struct Pages {
    first: u32,
    /// With a page to spare: glibc seldom reuses what was allocated aligned, so its heap would grow.
    buffer: Arc<Vec<u8>>,
}

impl Pages {
    pub fn new(first: u32, data: &[u8]) -> Self {
        let mut buffer = vec![0; data.len().next_multiple_of(PAGE) + PAGE];
        let start = buffer.as_ptr().align_offset(PAGE);
        buffer[start..][..data.len()].copy_from_slice(data);
        Self { first, buffer: buffer.into() }
    }

    pub fn range(&self) -> Range<u32> {
        self.first..self.first + blocks(self.bytes().len() as u64) as u32
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.buffer.as_ptr().align_offset(PAGE)..][..self.buffer.len() - PAGE]
    }
}

#[derive(Debug)]
pub struct KernelFile {
    /// The kernel's name for it.
    pub key: String,
    pub pages: u32,
    /// In the file or in the queue. Empty while there is no descriptor.
    pub ready: PageSet,
    descriptor: watch::Sender<Option<Arc<OwnedFd>>>,
    queue: Mutex<Queue>,
    write_ended: Condvar,
}

#[derive(Debug, Default)]
struct Queue {
    /// By first page.
    waiting: BTreeMap<u32, Pages>,
    waiting_pages: u32,
    writing: Vec<Range<u32>>,
    has_writer: bool,
}

impl Queue {
    /// Takes the first of `wanted` that waits, and the neighbours that follow it.
    fn take(&mut self, wanted: &Range<u32>) -> Option<(Range<u32>, Vec<Pages>)> {
        let before = self.waiting.range(..wanted.start).next_back();
        let before = before.filter(|(_, pages)| pages.range().end > wanted.start);
        let (&start, _) = before.or_else(|| self.waiting.range(wanted.clone()).next())?;
        let mut end = start;
        let mut run = Vec::new();
        while end - start < PAGES_PER_WRITE
            && let Some(pages) = self.waiting.remove(&end)
        {
            end = pages.range().end;
            run.push(pages);
        }
        self.waiting_pages -= end - start;
        Some((start..end, run))
    }
}

impl KernelFile {
    pub fn new(key: String, pages: u32) -> Arc<Self> {
        Arc::new(Self {
            key,
            pages,
            ready: PageSet::new(pages),
            descriptor: watch::Sender::default(),
            queue: Mutex::default(),
            write_ended: Condvar::new(),
        })
    }

    /// Learns from the holes what is there.
    pub fn attach(&self, descriptor: Arc<OwnedFd>) -> io::Result<()> {
        let found = PageSet::new(self.pages);
        let mut offset = 0;
        loop {
            let start = match seek(&descriptor, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                other => other?,
            };
            offset = seek(&descriptor, SeekFrom::Hole(start))?;
            found.insert(blocks(start) as u32..self.pages.min((offset / BLOCK_SIZE) as u32));
        }
        self.ready.replace(found.words());
        self.descriptor.send_replace(Some(descriptor));
        Ok(())
    }

    /// Drops what waits, and returns once nothing is being written.
    pub fn detach(&self) {
        let mut queue = self.queue.lock();
        self.descriptor.send_replace(None);
        self.ready.remove(0..self.pages);
        queue.waiting.clear();
        queue.waiting_pages = 0;
        self.write_ended.wait_while(&mut queue, |queue| !queue.writing.is_empty());
    }

    pub async fn attached(&self) {
        _ = self.descriptor.subscribe().wait_for(Option::is_some).await;
    }

    /// Needs a runtime's context. The kernel has the pages after [`Self::settle`].
    pub fn write(self: &Arc<Self>, pages: Pages) -> io::Result<()> {
        let mut queue = self.queue.lock();
        if self.descriptor.borrow().is_none() {
            return Err(io::Error::other("the kernel does not have this file open"));
        }
        let range = pages.range();
        if !self.ready.insert(range.clone()) {
            return Ok(());
        }
        queue.waiting_pages += range.len() as u32;
        queue.waiting.insert(range.start, pages);
        if !std::mem::replace(&mut queue.has_writer, true) {
            let file = self.clone();
            tokio::task::spawn_blocking(move || {
                let mut queue = file.queue.lock();
                while file.write_next(&mut queue, &EVERYTHING) {}
                queue.has_writer = false;
            });
        }
        while queue.waiting_pages > MAX_WAITING_PAGES && self.write_next(&mut queue, &EVERYTHING) {}
        Ok(())
    }

    /// Returns once none of `pages` waits. Those that could not be written are no longer ready.
    pub fn settle(&self, pages: &Range<u32>) {
        let mut queue = self.queue.lock();
        while self.write_next(&mut queue, pages) {}
        self.write_ended.wait_while(&mut queue, |queue| {
            queue.writing.iter().any(|run| run.start < pages.end && pages.start < run.end)
        });
    }

    /// Returns whether any of `wanted` waited.
    fn write_next(&self, queue: &mut MutexGuard<'_, Queue>, wanted: &Range<u32>) -> bool {
        let descriptor = self.descriptor.borrow().clone();
        let Some((descriptor, (range, run))) = descriptor.zip(queue.take(wanted)) else {
            return false;
        };
        queue.writing.push(range.clone());
        if let Err(error) = MutexGuard::unlocked(queue, || write_all(&descriptor, &run)) {
            self.ready.remove(range.clone());
            let hint = if error == Errno::NOBUFS { "; is the disk full?" } else { "" };
            tracing::error!("cannot write to fscache's file {}: {error}{hint}", self.key);
        }
        queue.writing.retain(|other| *other != range);
        self.write_ended.notify_all();
        true
    }
}

fn write_all(descriptor: &OwnedFd, run: &[Pages]) -> Result<(), Errno> {
    let mut offset = u64::from(run[0].first) * BLOCK_SIZE;
    let mut slices: Vec<_> = run.iter().map(|pages| IoSlice::new(pages.bytes())).collect();
    let mut left = &mut slices[..];
    while !left.is_empty() {
        let written = match rustix::io::pwritev(descriptor, left, offset)? {
            0 => return Err(Errno::NOSPC),
            written => written,
        };
        IoSlice::advance_slices(&mut left, written);
        offset += written as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;

    use super::*;

    const CHUNK_PAGES: u32 = 3;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::testing::seeded() })]

        /// An ordinary sparse file stands in for the kernel's.
        #[test]
        fn settled_pages_are_in_the_file_and_are_found_again(chunks in prop::collection::vec(0..40u32, 0..60)) {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let _context = runtime.enter();
            let backing = tempfile::tempfile().unwrap();
            let file = KernelFile::new("key".into(), 40 * CHUNK_PAGES);
            let descriptor = Arc::new(OwnedFd::from(backing.try_clone().unwrap()));
            let pages = |chunk: u32| Pages::new(chunk * CHUNK_PAGES, &[chunk as u8 + 1; 9000]);
            prop_assert!(file.write(pages(0)).is_err());

            file.attach(descriptor.clone()).unwrap();
            chunks.iter().for_each(|&chunk| file.write(pages(chunk)).unwrap());
            for expected in chunks.iter().map(|&chunk| pages(chunk)) {
                file.settle(&(expected.first + 1..expected.first + 2));
                let mut found = vec![0; expected.bytes().len()];
                backing.read_exact_at(&mut found, u64::from(expected.first) * BLOCK_SIZE).unwrap();
                prop_assert!(found == expected.bytes());
            }
            let ready: Vec<u64> = file.ready.words().collect();
            file.detach();
            prop_assert_eq!(file.ready.count(), 0);
            file.attach(descriptor).unwrap();
            prop_assert_eq!(file.ready.words().collect::<Vec<_>>(), ready);
        }
    }
}
