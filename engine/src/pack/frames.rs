//! A pack's frames in the cache.
//!
//! A pack is cached as it came, each frame compressed at the start of its pages. Those go to the
//! kernel's cache once, in order, so writing them out decoded would only take three times the memory
//! while a start waits. The few frames that were read last are kept decoded.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use lazuli_image::FrameCache;
use lazuli_rafs::codec::Digest;
use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use lazuli_rafs::{Chunk, ChunkTable};

use crate::Result;
use crate::blob::Blob;
use crate::encoding::{Encoding, KeepChunk, corrupt};

/// About one for each range of a pack that is on its way.
const FRAMES: usize = 8;

/// All images share it, so a frame is known by its digest and its size, and is checked as it enters.
pub struct DecodedFrames(FrameCache<(Digest, u32)>);

impl Default for DecodedFrames {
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

/// The encoding of a blob whose chunks are a pack's frames.
pub struct Compressed(pub Arc<DecodedFrames>);

impl Encoding for Compressed {
    /// Keeps the decoded frame for the readers who wait for it.
    fn check(
        &self,
        blob: &Blob,
        positions: Range<usize>,
        stored: &[u8],
        keep: &mut KeepChunk<'_>,
    ) -> Result<()> {
        let frame = &blob.table.chunks()[positions.start];
        let fill = |decoded: &mut Vec<u8>| decode(&blob.table, frame, stored, decoded);
        self.0.0.insert(&(frame.digest, frame.size), fill).map_err(corrupt(blob, frame))?;
        keep(positions.start, stored)
    }

    fn size_in_cache(&self, frame: &Chunk) -> u32 {
        frame.frame.stored_size
    }

    fn read_exact_at(&self, blob: &Blob, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        let pages = (offset / BLOCK_SIZE) as u32..blocks(offset + buffer.len() as u64) as u32;
        for frame in &blob.table.chunks()[blob.table.covering(&pages)] {
            let start = u64::from(frame.page) * BLOCK_SIZE;
            let inside = (offset - start) as usize;
            let (part, rest) = buffer.split_at_mut(buffer.len().min(frame.size as usize - inside));
            offset += part.len() as u64;
            let fill = |decoded: &mut Vec<u8>| {
                let mut stored = vec![0; frame.frame.stored_size as usize];
                blob.store.read_exact_at(&mut stored, start)?;
                decode(&blob.table, frame, &stored, decoded).map_err(io::Error::other)
            };
            let copy = |decoded: &[u8]| part.copy_from_slice(&decoded[inside..][..part.len()]);
            self.0.0.read(&(frame.digest, frame.size), fill, copy)?;
            buffer = rest;
        }
        Ok(())
    }
}
