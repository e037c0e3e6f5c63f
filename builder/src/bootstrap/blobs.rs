//! The three tables that describe an image's blobs: device slots, blob entries and chunk records.

use lazuli_rafs::layout::{
    BLOCK_SIZE, BlobEntry, CHUNK_COMPRESSED, ChunkIndex, ChunkRecord, DeviceSlot, blob_feature,
    blocks,
};
use zerocopy::FromZeros;

use crate::blob::Chunk;
use crate::error::Fault;
use crate::listing::Decoded;
use crate::part::Place;
use crate::tree::{Chunks, Node};
use crate::{Base, limits};

/// In the flat disk each blob starts at a multiple of 512 KiB, as Nydus has it.
const MAPPING_ALIGNMENT: u64 = 128;

#[derive(Debug)]
pub struct BlobTable<'a> {
    pub chunk_size: u32,
    parts: &'a [Decoded],
    base: &'a Base,
    /// The blobs that some file uses, each once, with the chunks in use.
    blobs: Vec<(&'a BlobEntry, Vec<&'a Chunk>)>,
    /// For the base's blobs and then the parts: the position in `blobs` of those in use.
    positions: Vec<u8>,
}

impl<'a> BlobTable<'a> {
    pub fn new<'n>(
        parts: &'a [Decoded],
        base: &'a Base,
        nodes: impl Iterator<Item = &'n Node<'n>>,
        chunk_size: u32,
    ) -> Result<Self, Fault> {
        let mut table = Self { chunk_size, parts, base, blobs: Vec::new(), positions: Vec::new() };
        let mut used = vec![Vec::new(); base.blobs.len() + parts.len()];
        for node in nodes {
            table.chunks(node.chunks).for_each(|(holder, chunk)| used[holder].push(chunk));
        }
        let own = parts.iter().map(|part| part.content.blob.as_ref().map(|blob| &blob.entry));
        for (entry, chunks) in base.blobs.iter().map(Some).chain(own).zip(used) {
            let position = match entry.filter(|_| !chunks.is_empty()) {
                Some(entry) => table.add(entry, chunks)?,
                None => 0,
            };
            table.positions.push(position);
        }
        for (_, chunks) in &mut table.blobs {
            chunks.sort_unstable_by_key(|chunk| chunk.index);
            chunks.dedup_by_key(|chunk| chunk.index);
        }
        Ok(table)
    }

    fn add(&mut self, entry: &'a BlobEntry, chunks: Vec<&'a Chunk>) -> Result<u8, Fault> {
        if let Some(twin) = self.blobs.iter().position(|(other, _)| other.id == entry.id) {
            self.blobs[twin].1.extend(chunks);
            return Ok(twin as u8);
        }
        self.blobs.push((entry, chunks));
        limits::BLOBS.check(self.blobs.len() as u64)?;
        Ok(self.blobs.len() as u8 - 1)
    }

    /// A file's chunks, each with its holder's index in `positions`.
    fn chunks(&self, file: Chunks) -> impl Iterator<Item = (usize, &'a Chunk)> {
        let parts = self.parts;
        let base = self.base;
        file.places.iter().map(move |place| match *place {
            Place::Own(position) => {
                (base.blobs.len() + file.part, &parts[file.part].content.chunks[position as usize])
            }
            Place::Base(position) => {
                let (blob, chunk) = &base.chunks[position as usize];
                (usize::from(*blob), chunk)
            }
        })
    }

    pub fn chunk_indexes(&self, file: Chunks) -> impl Iterator<Item = ChunkIndex> {
        self.chunks(file).map(|(holder, chunk)| {
            ChunkIndex::new(self.positions[holder], chunk.index, chunk.block)
        })
    }

    pub fn entries(&self) -> Vec<BlobEntry> {
        let entries = self.blobs.iter().zip(0..).map(|((entry, _), index)| BlobEntry {
            index: index.into(),
            chunk_size: self.chunk_size.into(),
            ..**entry
        });
        entries.collect()
    }

    pub fn record_count(&self) -> usize {
        self.blobs.iter().map(|(_, chunks)| chunks.len()).sum()
    }

    /// The chunks in use, so that nobody fetches those of deleted files. They stay in blob order,
    /// where their offsets compress well.
    pub fn records(&self) -> impl Iterator<Item = ChunkRecord> {
        self.blobs.iter().zip(0..).flat_map(|((entry, chunks), blob_index): (_, u32)| {
            let in_layer = entry.features.get() & blob_feature::ZRAN != 0;
            let mut own = self.parts.iter().filter_map(|part| part.content.blob.as_ref());
            let blob = own.find(|blob| blob.entry == **entry);
            let locations = blob.map_or(&[][..], |blob| &blob.locations);
            chunks.iter().map(move |chunk| {
                let is_compressed = in_layer || chunk.stored_size != chunk.size;
                let mut record = ChunkRecord {
                    digest: chunk.digest,
                    blob_index: blob_index.into(),
                    flags: if is_compressed { CHUNK_COMPRESSED } else { 0 }.into(),
                    compressed_size: chunk.stored_size.into(),
                    uncompressed_size: chunk.size.into(),
                    compressed_offset: chunk.stored_offset.into(),
                    uncompressed_offset: (u64::from(chunk.block) * BLOCK_SIZE).into(),
                    index: chunk.index.into(),
                    ..FromZeros::new_zeroed()
                };
                if let Some(location) = locations.get(chunk.index as usize) {
                    location.write_to(&mut record);
                }
                record
            })
        })
    }
}

/// Maps the blobs into the flat disk, after a bootstrap of `bootstrap_size` bytes.
pub fn device_slots(entries: &[BlobEntry], bootstrap_size: u64) -> Result<Vec<DeviceSlot>, Fault> {
    let mut end = blocks(bootstrap_size);
    let slots = entries.iter().map(|entry| {
        let start = end.next_multiple_of(MAPPING_ALIGNMENT);
        let length = blocks(entry.uncompressed_size.get());
        end = start + length;
        limits::IMAGE_BLOCKS.check(end)?;
        Ok(DeviceSlot {
            tag: entry.id,
            blocks: (length as u32).into(),
            mapped_block: (start as u32).into(),
            ..FromZeros::new_zeroed()
        })
    });
    slots.collect()
}
