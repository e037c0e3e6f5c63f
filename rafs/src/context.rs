//! A blob's context table, which alone says where chunks in batches or in gzip layers are stored.
//!
//! It is read as a range, which no digest covers. A false one can only make chunks fail their own.

use bytes::Bytes;

use crate::chunk::Form;
use crate::codec::Compressor;
use crate::error::require;
use crate::layout::{
    BatchRecord, ContextEntryV2, ContextHeader, ZranRecord, context_flag, slice_at, struct_at,
};
use crate::zran::Checkpoint;
use crate::{Blob, Chunk, ChunkTable, Error, Frame, Result};

/// A decoded context table: an entry for each chunk, then a record for each group of chunks that
/// share a frame, and then, for a gzip layer, the groups' windows.
#[derive(Debug)]
pub(crate) struct Context {
    bytes: Bytes,
    entry_count: u32,
    group_count: u32,
}

impl ChunkTable {
    /// Fills in the frames from `stored`, the bytes at [`Blob::context`].
    ///
    /// `memory` has [`Blob::context_size`] bytes. The table of a gzip layer keeps it.
    pub fn locate_frames(
        &mut self,
        blob: &Blob,
        stored: &[u8],
        mut memory: impl AsRef<[u8]> + AsMut<[u8]> + Send + 'static,
    ) -> Result<()> {
        let table_size = blob.entry.context_compressed_size.get();
        let header: &ContextHeader = struct_at(stored, table_size, "the context header")?;
        Compressor::from_code(blob.entry.context_compressor.get())?
            .decompress(&stored[..table_size as usize], memory.as_mut())?;
        let context = Context {
            bytes: Bytes::from_owner(memory),
            entry_count: blob.entry.chunk_count.get(),
            group_count: header.group_count.get(),
        };
        for chunk in self.chunks.iter_mut() {
            context.locate(blob, chunk)?;
        }
        if blob.is_layer() {
            self.form = Form::Zran(context);
        }
        self.check_frames(&blob.id)
    }
}

impl Context {
    /// Where an inflater starts in order to decode this chunk of a gzip layer.
    pub fn checkpoint(&self, chunk: &Chunk) -> Result<Checkpoint<'_>> {
        let (record, window) = self.gzip_group(self.entry(chunk)?)?;
        Ok(Checkpoint { byte: record.byte, bits: record.bits, window })
    }

    fn locate(&self, blob: &Blob, chunk: &mut Chunk) -> Result<()> {
        let entry = self.entry(chunk)?;
        let uncompressed = entry.uncompressed.get();
        require!(
            uncompressed as u32 == chunk.page
                && (uncompressed >> 32) as u32 & 0xFF_FFFF == chunk.size - 1,
            "the context table of blob {} disagrees with the bootstrap",
            blob.id
        );
        if blob.is_layer() {
            let (record, _) = self.gzip_group(entry)?;
            chunk.offset_in_frame = entry.group_offset.get();
            chunk.frame = Frame {
                offset: record.stored_offset.get(),
                stored_size: record.stored_size.get(),
                decoded_size: record.decoded_size.get(),
                compressor: Compressor::Gzip,
                checkpoint: Default::default(),
            };
            return Ok(());
        }
        let flags = (uncompressed >> 56) as u8;
        let mut stored_size = (entry.compressed.get() >> 40) as u32;
        let mut decoded_size = chunk.size;
        let mut is_compressed = flags & context_flag::COMPRESSED != 0;
        if flags & context_flag::BATCHED != 0 {
            let offset = u64::from(entry.group_index.get()) * size_of::<BatchRecord>() as u64;
            let batch: &BatchRecord =
                struct_at(&self.bytes, self.groups_offset() + offset, "a batch")?;
            stored_size = batch.compressed_size.get();
            decoded_size = batch.decoded_size.get();
            is_compressed = stored_size != decoded_size;
            chunk.offset_in_frame = entry.group_offset.get();
        }
        chunk.frame = Frame {
            offset: entry.compressed.get() & 0xFF_FFFF_FFFF,
            stored_size,
            decoded_size,
            compressor: if is_compressed { blob.compressor } else { Compressor::None },
            checkpoint: Default::default(),
        };
        Ok(())
    }

    fn entry(&self, chunk: &Chunk) -> Result<&ContextEntryV2> {
        let entries = slice_at(&self.bytes, 0, self.entry_count.into(), "the context table")?;
        entries.get(chunk.index as usize).ok_or(Error::OutOfBounds("a context entry"))
    }

    fn groups_offset(&self) -> u64 {
        u64::from(self.entry_count) * size_of::<ContextEntryV2>() as u64
    }

    /// The record and the window of the entry's group.
    fn gzip_group(&self, entry: &ContextEntryV2) -> Result<(&ZranRecord, &[u8])> {
        let records: &[ZranRecord] =
            slice_at(&self.bytes, self.groups_offset(), self.group_count.into(), "the gzip index")?;
        let record = records.get(entry.group_index.get() as usize);
        let record = record.ok_or(Error::OutOfBounds("a gzip checkpoint"))?;
        let windows_offset = self.groups_offset() + size_of_val(records) as u64;
        let offset = windows_offset.saturating_add(record.window_offset.get());
        let size = record.window_size.get().into();
        Ok((record, slice_at(&self.bytes, offset, size, "a gzip window")?))
    }
}
