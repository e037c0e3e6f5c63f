//! The context table of a blob whose chunks stay in their gzip layer.

use lazuli_rafs::layout::{ContextEntryV2, ZranRecord, context_flag};
use lazuli_rafs::zran::MAX_FRAME_SIZE;
use zerocopy::{FromZeros, IntoBytes};

use super::Chunk;
use crate::error::Fault;
use crate::gzip_index::GzipIndex;
use crate::limits;

const FLAGS: u64 = ((context_flag::COMPRESSED | context_flag::ZRAN) as u64) << 56;
const MAX_STORED_SIZE: u64 = (1 << 24) - 1;

/// Entries, frames and their windows.
#[derive(Debug)]
pub struct Table {
    pub bytes: Vec<u8>,
    pub frames: u32,
}

/// Takes chunks whose stored offsets are those in the tar, and leaves them with those in the layer.
pub fn table(chunks: &mut [Chunk], index: &GzipIndex) -> Result<Table, Fault> {
    let checkpoint_of = |chunk: &Chunk| {
        index.checkpoints.partition_point(|point| point.position.decoded <= chunk.stored_offset) - 1
    };
    let end_of = |chunk: &Chunk| chunk.stored_offset + u64::from(chunk.size);
    let mut entries = Vec::new();
    let mut records = Vec::new();
    let mut windows = Vec::<u8>::new();
    for members in chunks.chunk_by_mut(|a, b| checkpoint_of(a) == checkpoint_of(b)) {
        let checkpoint = &index.checkpoints[checkpoint_of(&members[0])];
        let start = checkpoint.position;
        let end = end_of(&members[members.len() - 1]);
        let sizes = [index.stored_end(end) - start.stored, end - start.decoded];
        if sizes.iter().any(|&size| size > MAX_FRAME_SIZE.into()) {
            return Err(Fault::NotIndexable("its gzip blocks are too long"));
        }
        for chunk in members {
            let stored = index.stored_end(chunk.stored_offset)..index.stored_end(end_of(chunk));
            let stored_size = (stored.end - stored.start).min(MAX_STORED_SIZE);
            entries.push(ContextEntryV2 {
                uncompressed: (u64::from(chunk.block) | u64::from(chunk.size - 1) << 32 | FLAGS)
                    .into(),
                compressed: (stored.start | stored_size << 40).into(),
                group_offset: ((chunk.stored_offset - start.decoded) as u32).into(),
                group_index: (records.len() as u32).into(),
            });
            (chunk.stored_offset, chunk.stored_size) = (stored.start, stored_size as u32);
        }
        records.push(ZranRecord {
            stored_offset: start.stored.into(),
            decoded_offset: start.decoded.into(),
            window_offset: (windows.len() as u64).into(),
            stored_size: (sizes[0] as u32).into(),
            decoded_size: (sizes[1] as u32).into(),
            window_size: (checkpoint.window.len() as u32).into(),
            byte: checkpoint.byte,
            bits: checkpoint.bits,
            ..FromZeros::new_zeroed()
        });
        windows.extend(&checkpoint.window);
    }
    let bytes = [entries.as_bytes(), records.as_bytes(), &windows].concat();
    limits::GZIP_INDEX_BYTES.check(bytes.len() as u64)?;
    Ok(Table { bytes, frames: records.len() as u32 })
}
