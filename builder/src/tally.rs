//! Adds up what entries count for against the limits of a whole image.

use crate::entry::Entry;
use crate::error::Fault;
use crate::limits;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    entries: u64,
    metadata_bytes: u64,
    pub chunks: u64,
}

impl Tally {
    pub fn of(entry: &Entry, chunk_size: u32) -> Self {
        let chunks = entry.kind.file_size().div_ceil(chunk_size.into());
        Self { entries: 1, metadata_bytes: entry.metadata_bytes(), chunks }
    }

    pub fn add(&mut self, other: Self) {
        self.entries += other.entries;
        self.metadata_bytes += other.metadata_bytes;
        // A listing can give its files any size.
        self.chunks = self.chunks.saturating_add(other.chunks);
    }

    pub fn check(self) -> Result<(), Fault> {
        limits::ENTRIES.check(self.entries)?;
        limits::METADATA_BYTES.check(self.metadata_bytes)?;
        limits::CHUNKS.check(self.chunks)
    }
}
