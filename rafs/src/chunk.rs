//! Where a blob's chunks are stored, and how to get checked bytes from them.

use std::ops::Range;

use crate::codec::{Compressor, Digest, Digester};
use crate::context::Context;
use crate::error::require;
use crate::layer_index::{self, Checkpoint};
use crate::layout::{self, BLOCK_SIZE, CHUNK_COMPRESSED, ChunkRecord};
use crate::memory::{MappedVec, Memory};
use crate::{Blob, Bootstrap, Error, Result, zran};

/// The least that can be fetched and decoded: one chunk, or several. Frames in a layer may overlap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame {
    pub offset: u64,
    pub stored_size: u32,
    pub decoded_size: u32,
    pub compressor: Compressor,
    pub checkpoint: Checkpoint,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chunk {
    /// Its first page in the uncompressed blob.
    pub page: u32,
    pub size: u32,
    /// Its number in the blob, counting chunks that this image does not use.
    pub index: u32,
    pub frame: Frame,
    pub offset_in_frame: u32,
    pub digest: Digest,
}

/// The chunks of one blob that an image uses, in ascending order and without overlap.
#[derive(Debug)]
pub struct ChunkTable {
    pub(crate) chunks: MappedVec<Chunk>,
    pub digester: Digester,
    pub(crate) form: Form,
}

/// Where a blob's frames lie.
#[derive(Debug)]
pub(crate) enum Form {
    /// In the blob itself.
    Converted,
    /// In a gzip layer, whose windows are all in this table.
    Zran(Context),
    /// In a layer or in its index, as [`layer_index`] describes.
    LayerIndex,
}

impl Frame {
    /// Its bytes in the blob as a registry stores that.
    pub fn stored(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.stored_size)
    }

    fn is_sound(&self, in_layer: bool) -> bool {
        let (most_stored, most_decoded) = match in_layer {
            true => (zran::MAX_FRAME_SIZE.into(), zran::MAX_FRAME_SIZE),
            // Compressors add far less than this to data that does not shrink.
            false => (u64::from(self.decoded_size) * 2 + 1024, layout::MAX_CHUNK_SIZE),
        };
        self.offset < 1 << 48
            && (1..=most_stored).contains(&self.stored_size.into())
            && self.decoded_size <= most_decoded
    }
}

impl Chunk {
    /// Its pages in the uncompressed blob.
    pub fn pages(&self) -> Range<u32> {
        self.page..self.page + layout::blocks(self.size.into()) as u32
    }
}

impl ChunkTable {
    pub(crate) fn new(chunks: MappedVec<Chunk>, digester: Digester) -> Self {
        Self { chunks, digester, form: Form::Converted }
    }

    /// The chunks in the order of their pages.
    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// The chunk whose first page this is.
    pub fn starting_at(&self, page: u32) -> Option<&Chunk> {
        let position = self.chunks.binary_search_by_key(&page, |chunk| chunk.page).ok()?;
        self.chunks.get(position)
    }

    /// The positions in [`Self::chunks`] of those that hold any of `pages`.
    pub fn covering(&self, pages: &Range<u32>) -> Range<usize> {
        let start = self.chunks.partition_point(|chunk| chunk.pages().end <= pages.start);
        start..start + self.chunks[start..].partition_point(|chunk| chunk.page < pages.end)
    }

    /// The content of `chunk`'s frame: `stored` itself, or a part of `scratch`.
    ///
    /// `stored` holds the bytes of [`Frame::window`], if any, and then those of [`Frame::stored`].
    pub fn decode<'a>(
        &self,
        chunk: &Chunk,
        stored: &'a [u8],
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let size = chunk.frame.decoded_size as usize;
        if chunk.frame.compressor == Compressor::None && stored.len() == size {
            return Ok(stored);
        }
        if scratch.len() < size {
            scratch.resize(size, 0);
        }
        self.decode_into(chunk, stored, &mut scratch[..size])?;
        Ok(&scratch[..size])
    }

    /// Decodes `chunk`'s frame into `decoded`, which has the frame's decoded size.
    /// `stored` is as for [`Self::decode`].
    pub fn decode_into(&self, chunk: &Chunk, stored: &[u8], decoded: &mut [u8]) -> Result<()> {
        let frame = &chunk.frame;
        match &self.form {
            Form::Zran(context) => context
                .checkpoint(chunk)?
                .decode(stored, decoded)
                .map_err(|error| Error::Decompress(error.to_string())),
            Form::LayerIndex if frame.compressor == Compressor::Gzip => {
                frame.checkpoint.decode(stored, decoded)
            }
            _ => frame.compressor.decompress(stored, decoded),
        }
    }

    /// Cuts `chunk` out of its decoded frame, and checks it against its digest.
    pub fn verified<'a>(&self, chunk: &Chunk, frame: &'a [u8]) -> Result<&'a [u8]> {
        let data = layout::slice_at(
            frame,
            chunk.offset_in_frame.into(),
            chunk.size.into(),
            "a chunk of a batch",
        )?;
        self.digester.verify(data, &chunk.digest)?;
        Ok(data)
    }

    /// Orders the chunks by page, and checks that they do not overlap.
    fn sort(&mut self, blob: &Blob) -> Result<()> {
        self.chunks.sort_unstable_by_key(|chunk| chunk.page);
        for pair in self.chunks.windows(2) {
            require!(
                pair[0].pages().end <= pair[1].page,
                "chunk {} of blob {} is misplaced",
                pair[1].index,
                blob.id
            );
        }
        if blob.context().is_none() {
            self.check_frames(&blob.id)?;
        }
        Ok(())
    }

    pub(crate) fn check_frames(&self, blob_id: &str) -> Result<()> {
        let in_layer = !matches!(self.form, Form::Converted);
        let follows = |a: &Frame, b: &Frame| match in_layer {
            true => a.offset <= b.offset && a.stored().end <= b.stored().end,
            false => a == b || a.stored().end <= b.offset,
        };
        require!(
            self.chunks.iter().all(|chunk| chunk.frame.is_sound(in_layer))
                && self.chunks.is_sorted_by(|a, b| follows(&a.frame, &b.frame)),
            "the chunks of blob {blob_id} overlap or have impossible sizes"
        );
        let windows = self.chunks.iter().filter_map(|chunk| chunk.frame.window());
        require!(
            windows.is_sorted_by(|a, b| a == b || a.end <= b.start),
            "the windows of blob {blob_id} overlap"
        );
        Ok(())
    }
}

impl Bootstrap {
    /// One table for each blob. One with a [`Blob::context`] needs [`ChunkTable::locate_frames`] next.
    pub fn chunk_tables(&self) -> Result<Vec<ChunkTable>> {
        self.chunk_tables_in(Memory::anonymous)
    }

    /// As [`Self::chunk_tables`], with each table in as many bytes as it asks of `allocate`.
    /// So the caller can keep a large one in a file.
    pub fn chunk_tables_in<E: From<Error>>(
        &self,
        allocate: impl Fn(usize) -> std::result::Result<Memory, E>,
    ) -> std::result::Result<Vec<ChunkTable>, E> {
        let blobs = self.blobs();
        let records = self.chunk_records()?;
        let mut counts = vec![0; blobs.len()];
        for record in records {
            let count = counts.get_mut(record.blob_index.get() as usize);
            *count
                .ok_or_else(|| Error::Malformed("a chunk names a blob that it lacks".into()))? += 1;
        }
        let mut tables = Vec::new();
        for (blob, count) in blobs.iter().zip(counts) {
            let chunks = MappedVec::new(allocate(count * size_of::<Chunk>())?);
            let form = if blob.has_layer_index() { Form::LayerIndex } else { Form::Converted };
            tables.push(ChunkTable { chunks, digester: blob.digester, form });
        }
        for record in records {
            let blob = record.blob_index.get() as usize;
            tables[blob].chunks.push(self.chunk(&blobs[blob], record)?);
        }
        for (blob, table) in blobs.iter().zip(&mut tables) {
            table.sort(blob)?;
        }
        Ok(tables)
    }

    fn chunk(&self, blob: &Blob, record: &ChunkRecord) -> Result<Chunk> {
        let offset = record.uncompressed_offset.get();
        let size = record.uncompressed_size.get();
        let page = offset / BLOCK_SIZE;
        require!(
            offset.is_multiple_of(BLOCK_SIZE)
                && (1..=self.chunk_size()).contains(&size)
                && page + layout::blocks(size.into()) <= blob.blocks.into(),
            "chunk {} of blob {} is misplaced",
            record.index,
            blob.id
        );
        let (frame, offset_in_frame) = if blob.has_layer_index() {
            layer_index::locate(record)?
        } else {
            let is_compressed = record.flags.get() & CHUNK_COMPRESSED != 0;
            let frame = Frame {
                offset: record.compressed_offset.get(),
                stored_size: record.compressed_size.get(),
                decoded_size: size,
                compressor: if is_compressed { blob.compressor } else { Compressor::None },
                checkpoint: Checkpoint::default(),
            };
            (frame, 0)
        };
        let index = record.index.get();
        Ok(Chunk { page: page as u32, size, index, frame, offset_in_frame, digest: record.digest })
    }
}
