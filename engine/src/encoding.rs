//! The form in which a blob's store holds its chunks.

use std::cell::RefCell;
use std::io;
use std::ops::Range;

use lazuli_rafs::Chunk;

use crate::blob::Blob;
use crate::{Error, Result};

thread_local! {
    static DECODED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Takes a chunk's position, and the checked bytes that its store is to hold.
pub type KeepChunk<'a> = dyn FnMut(usize, &[u8]) -> Result<()> + 'a;

/// Turns frames from the registry into what a store holds, and that into the blob's bytes.
pub trait Encoding: Send + Sync {
    /// Checks the frame with the chunks at `positions`, and gives `keep` those that are right.
    fn check(
        &self,
        blob: &Blob,
        positions: Range<usize>,
        frame: &[u8],
        keep: &mut KeepChunk<'_>,
    ) -> Result<()>;

    /// How many bytes of the store a chunk takes.
    fn size_in_cache(&self, chunk: &Chunk) -> u32;

    /// Reads ready bytes of the blob.
    fn read_exact_at(&self, blob: &Blob, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

/// The store is the uncompressed blob, which a kernel can read directly.
pub struct Decompressed;

impl Encoding for Decompressed {
    fn check(
        &self,
        blob: &Blob,
        positions: Range<usize>,
        frame: &[u8],
        keep: &mut KeepChunk<'_>,
    ) -> Result<()> {
        let chunks = blob.table.chunks();
        DECODED.with_borrow_mut(|scratch| {
            let first = &chunks[positions.start];
            let decoded = blob.table.decode(first, frame, scratch).map_err(corrupt(blob, first))?;
            let mut outcome = Ok(());
            for position in positions {
                let chunk = &chunks[position];
                let checked = blob.table.verified(chunk, decoded).map_err(corrupt(blob, chunk));
                outcome = outcome.and(checked.and_then(|data| keep(position, data)));
            }
            outcome
        })
    }

    fn size_in_cache(&self, chunk: &Chunk) -> u32 {
        chunk.size
    }

    fn read_exact_at(&self, blob: &Blob, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        blob.store.read_exact_at(buffer, offset)
    }
}

/// Names the chunk that a fault is about.
pub fn corrupt(blob: &Blob, chunk: &Chunk) -> impl FnOnce(lazuli_rafs::Error) -> Error {
    |source| Error::Corrupt { blob: blob.digest.to_string(), chunk: chunk.index, source }
}
