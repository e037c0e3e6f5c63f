//! An earlier image, whose chunks a new one uses instead of storing them again.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use lazuli_rafs::codec::{Compressor, Digest, Digester};
use lazuli_rafs::layout::{BlobEntry, blob_feature};
use lazuli_rafs::{Bootstrap, ChunkTable};

use crate::blob::Chunk;
use crate::{limits, listing};

/// Leaves the other half of an image's blobs to its own layers.
const MAX_BLOBS: usize = limits::BLOBS.most as usize / 2;

#[derive(Debug, Default)]
pub struct Base {
    pub(crate) blobs: Vec<BlobEntry>,
    /// Each with its blob's position in `blobs`.
    pub(crate) chunks: Vec<(u8, Chunk)>,
    positions: HashMap<Digest, u32>,
}

impl Base {
    /// Takes the largest of the image's blobs that have the form of Lazuli's own.
    pub fn new(bootstrap: &Bootstrap, tables: &[ChunkTable]) -> Self {
        let blobs = bootstrap.blobs().iter().zip(tables).filter(|(blob, _)| {
            (blob.compressor, blob.digester) == (Compressor::Zstd, Digester::Blake3)
                && blob.context().is_none()
                && !blob.is_layer()
                && blob.entry.features.get() & blob_feature::INLINED_CHUNK_DIGEST != 0
        });
        let mut blobs: Vec<_> = blobs.collect();
        blobs.sort_by_key(|(blob, _)| Reverse(blob.blocks));
        let mut base = Self::default();
        for ((blob, table), position) in blobs.into_iter().take(MAX_BLOBS).zip(0..) {
            base.blobs.push(blob.entry);
            for chunk in table.chunks() {
                let size = chunk.size;
                let stored_size = chunk.frame.stored_size;
                // The chunk table that we write tells raw from compressed by the sizes.
                if (size == stored_size) != (chunk.frame.compressor == Compressor::None) {
                    continue;
                }
                base.positions.entry(chunk.digest).or_insert(base.chunks.len() as u32);
                let digest = chunk.digest;
                let index = chunk.index;
                let block = chunk.page;
                let stored_offset = chunk.frame.offset;
                let chunk = Chunk { digest, index, size, stored_size, stored_offset, block };
                base.chunks.push((position, chunk));
            }
        }
        base
    }

    /// Whether it shares this blob, but does not know all of its chunks.
    pub fn lacks_part_of(&self, blob_id: &str) -> bool {
        let Some(position) = self.blobs.iter().position(|blob| blob.id == blob_id.as_bytes())
        else {
            return false;
        };
        let known = self.chunks.iter().filter(|(blob, _)| usize::from(*blob) == position).count();
        known < self.blobs[position].chunk_count.get() as usize
    }

    /// Learns from a [`crate::Part::listing`] the chunks of files that a higher layer replaced, which
    /// a bootstrap leaves out. A rebuilt layer has them again.
    pub fn add_listing(&mut self, listing: &[u8]) {
        let Some((_, content)) = listing::read(listing, |_, _| Some(())) else { return };
        let Some(blob) = content.blob else { return };
        let is_its = |entry: &BlobEntry| entry.id == blob.entry.id;
        let Some(position) = self.blobs.iter().position(is_its) else { return };
        for chunk in content.chunks {
            if let Entry::Vacant(unknown) = self.positions.entry(chunk.digest) {
                unknown.insert(self.chunks.len() as u32);
                self.chunks.push((position as u8, chunk));
            }
        }
    }

    /// How many of an image's blobs it may take.
    pub fn blob_count(&self) -> usize {
        self.blobs.len()
    }

    pub(crate) fn find(&self, digest: &Digest) -> Option<u32> {
        self.positions.get(digest).copied()
    }
}
