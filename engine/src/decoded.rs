//! The few frames of packs that were read last.
//!
//! A pack is cached as it came, compressed. Its pages go to the kernel's cache once, in order, so
//! writing them out decoded would only take three times the memory while a start waits.

use std::io;

use lazuli_image::FrameCache;
use lazuli_rafs::codec::Digest;
use lazuli_rafs::{Chunk, ChunkTable};

/// About one for each range of a pack that is on its way.
const FRAMES: usize = 8;

/// All images share it, so a frame is known by its digest and its size, and is checked as it enters.
pub struct Decoded(FrameCache<(Digest, u32)>);

impl Default for Decoded {
    fn default() -> Self {
        Self(FrameCache::new(FRAMES))
    }
}

fn decode(
    table: &ChunkTable,
    frame: &Chunk,
    stored: &[u8],
    decoded: &mut Vec<u8>,
) -> lazuli_rafs::Result<()> {
    decoded.resize(frame.size as usize, 0);
    table.decode_into(frame, stored, decoded)?;
    table.verified(frame, decoded).map(drop)
}

impl Decoded {
    /// Checks a frame that has just arrived, and keeps it for the readers who wait for it.
    pub fn check(
        &self,
        table: &ChunkTable,
        frame: &Chunk,
        stored: &[u8],
    ) -> lazuli_rafs::Result<()> {
        self.0.insert(&(frame.digest, frame.size), |decoded| decode(table, frame, stored, decoded))
    }

    /// Copies from `offset` in a frame. `load` gives the frame as stored, if it has to be decoded again.
    pub fn copy(
        &self,
        table: &ChunkTable,
        frame: &Chunk,
        offset: usize,
        buffer: &mut [u8],
        load: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<()> {
        self.0.read(
            &(frame.digest, frame.size),
            |decoded| decode(table, frame, &load()?, decoded).map_err(io::Error::other),
            |decoded| buffer.copy_from_slice(&decoded[offset..][..buffer.len()]),
        )
    }
}
