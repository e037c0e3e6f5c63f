//! The requests that were taken from a FUSE connection and have no answer yet.
//!
//! They lie in a file in memory that the keeper holds, so the next daemon can answer them on any
//! kernel. A request is read straight into its thread's slot, and so is never only in this process.
//! A read that has to wait is noted in a table before the slot takes the next request. An answer
//! that comes twice does no harm: the kernel never reuses a request's number.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use lazuli_engine::sys::{SharedWords, memory_file};
use memmap2::MmapMut;
use parking_lot::Mutex;

/// A connection has at most this many threads, each with a slot.
pub const SLOTS: usize = 4;
/// The table holds twice what the kernel sends in the background. Entry 0 counts those that were
/// ever used.
const ENTRIES: usize = 1 << 17;
const ENTRY_WORDS: usize = 4;
const TABLE_SIZE: usize = ENTRIES * ENTRY_WORDS * size_of::<u64>();

/// The kernel refuses a buffer that the largest write would not fit, which is 256 pages.
pub fn slot_size() -> usize {
    257 * rustix::param::page_size()
}

/// A READ, as the table stores it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    /// The kernel's number for the request, which is never 0.
    pub unique: u64,
    pub node: u64,
    pub offset: u64,
    pub size: u32,
    /// The thread that asked, or 0 if it is not known. It is stored above the size, in one word.
    pub thread: u32,
}

/// A request's place in the table.
#[derive(Debug)]
pub struct JournalEntry(usize);

/// The file holds the table, and then the slots.
pub struct Journal {
    file: Arc<OwnedFd>,
    words: SharedWords,
    free: Mutex<Vec<usize>>,
}

impl Journal {
    /// Makes an empty journal, which takes memory only where it is written.
    pub fn new_file() -> io::Result<File> {
        let file = memory_file()?;
        file.set_len((TABLE_SIZE + SLOTS * slot_size()) as u64).map(|()| file)
    }

    /// Opens a journal, and returns it with the reads that an earlier daemon left waiting.
    pub fn open(file: Arc<OwnedFd>) -> io::Result<(Self, Vec<(Request, JournalEntry)>)> {
        let words = SharedWords::map(&*file, ENTRIES * ENTRY_WORDS)?;
        let mut free = Vec::new();
        let mut waiting = Vec::new();
        for entry in 1..=words[0].load(Acquire) as usize {
            let [unique, node, offset, size] =
                std::array::from_fn(|word| words[entry * ENTRY_WORDS + word].load(Acquire));
            let thread = (size >> 32) as u32;
            let request = Request { unique, node, offset, size: size as u32, thread };
            match unique {
                0 => free.push(entry),
                _ => waiting.push((request, JournalEntry(entry))),
            }
        }
        Ok((Self { file, words, free: Mutex::new(free) }, waiting))
    }

    /// Maps a slot, which only one thread may do. It holds a message if its first field, the
    /// length, is not 0.
    pub fn slot(&self, number: usize) -> io::Result<MmapMut> {
        crate::sys::map_exclusive(&self.file, TABLE_SIZE + number * slot_size(), slot_size())
    }

    /// Enters a request in the table. Gives `None` if that is full.
    pub fn note(&self, request: Request) -> Option<JournalEntry> {
        let unused = || {
            let next = |used: u64| Some(used + 1).filter(|&next| next < ENTRIES as u64);
            self.words[0].fetch_update(Release, Acquire, next).ok().map(|used| used as usize + 1)
        };
        let entry = self.free.lock().pop().or_else(unused)?;
        let thread_and_size = u64::from(request.thread) << 32 | u64::from(request.size);
        let values = [request.unique, request.node, request.offset, thread_and_size];
        // The request's number is written last, since it makes the entry count.
        for (word, value) in
            self.words[entry * ENTRY_WORDS..][..ENTRY_WORDS].iter().zip(values).rev()
        {
            word.store(value, Release);
        }
        Some(JournalEntry(entry))
    }

    /// Tells later daemons that a read has failed. The second word of entry 0 says so.
    pub fn note_failure(&self) {
        self.words[1].store(1, Release);
    }

    /// Whether any daemon has called [`Self::note_failure`].
    pub fn has_had_failure(&self) -> bool {
        self.words[1].load(Acquire) != 0
    }

    /// Frees the place of a request that has its answer.
    pub fn answered(&self, JournalEntry(entry): JournalEntry) {
        self.words[entry * ENTRY_WORDS].store(0, Release);
        self.free.lock().push(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_daemon_finds_what_has_no_answer_and_overwrites_none_of_it() {
        let file = Arc::new(OwnedFd::from(Journal::new_file().unwrap()));
        let open = || Journal::open(file.clone()).unwrap();
        let read =
            |unique| Request { unique, node: unique + 1, offset: unique << 33, size: 7, thread: 5 };
        let waiting = || Vec::from_iter(open().1.into_iter().map(|(request, _)| request));

        let (first, _) = open();
        let [_, answered, _] = [2, 4, 6].map(|unique| first.note(read(unique)).unwrap());
        first.answered(answered);
        first.slot(SLOTS - 1).unwrap()[0] = 9;
        let (second, _) = open();
        assert_eq!(second.slot(SLOTS - 1).unwrap()[0], 9);
        assert_eq!(waiting(), [2, 6].map(read));
        assert_eq!((8..).map_while(|unique| second.note(read(unique))).count(), ENTRIES - 3);
        assert_eq!(waiting()[..4], [2, 8, 6, 9].map(read));
    }
}
