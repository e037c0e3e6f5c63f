//! Gives each chunk of an indexed layer its frame.

use lazuli_rafs::codec::Compressor;
use lazuli_rafs::layer_index::{INDEX_START, Location};
use lazuli_rafs::zran::MAX_FRAME_SIZE;

use super::Plan;
use crate::blob::Chunk;
use crate::error::Fault;

/// Only a layer that is padded on purpose, with empty blocks or skippable frames, is like this.
const PADDED: Fault = Fault::NotIndexable("it is mostly padding");

/// A blob's frames.
#[derive(Debug, Default)]
pub struct Located<'a> {
    /// One for each chunk, in the blob's order.
    pub locations: Vec<Location>,
    /// Those that the frames use, in their order.
    pub windows: Vec<&'a [u8]>,
}

/// The stored offsets of the chunks `in_layer` are those in the tar, and of the `converted` ones
/// those in the index.
pub fn locate<'a>(
    in_layer: &[Chunk],
    converted: &[Chunk],
    plan: &'a Plan,
) -> Result<Located<'a>, Fault> {
    let mut located = match plan.compressor {
        Some(compressor) => after_checkpoints(in_layer, compressor, plan)?,
        None => {
            let locations = in_layer.iter().map(|chunk| alone(chunk, 0)).collect();
            Located { locations, windows: Vec::new() }
        }
    };
    located.locations.extend(converted.iter().map(|chunk| alone(chunk, INDEX_START)));
    Ok(located)
}

/// A chunk that is a frame by itself, and whose stored offset counts from `origin`.
fn alone(chunk: &Chunk, origin: u64) -> Location {
    let is_raw = chunk.stored_size == chunk.size;
    Location {
        compressor: if is_raw { Compressor::None } else { Compressor::Zstd } as u8,
        frame_offset: origin + chunk.stored_offset,
        stored_size: chunk.stored_size,
        decoded_size: chunk.size,
        ..Location::default()
    }
}

/// A frame goes from a checkpoint to the end of the last chunk that starts before the next one.
fn after_checkpoints<'a>(
    chunks: &[Chunk],
    compressor: Compressor,
    plan: &'a Plan,
) -> Result<Located<'a>, Fault> {
    let checkpoint_of = |chunk: &Chunk| {
        plan.checkpoints.partition_point(|point| point.position.decoded <= chunk.stored_offset) - 1
    };
    let bounded = |size: u64| u32::try_from(size).ok().filter(|&size| size <= MAX_FRAME_SIZE);
    let mut located = Located::default();
    let mut window_offset = 0;
    for members in chunks.chunk_by(|a, b| checkpoint_of(a) == checkpoint_of(b)) {
        let checkpoint = &plan.checkpoints[checkpoint_of(&members[0])];
        let start = checkpoint.position;
        let last = &members[members.len() - 1];
        let last_end = last.stored_offset + u64::from(last.size);
        let mark = plan.marks[plan.marks.partition_point(|mark| mark.decoded < last_end)];
        // An inflater can stop anywhere, but zstd decodes whole frames.
        let end = if compressor == Compressor::Gzip { last_end } else { mark.decoded };
        let frame_offset = start.stored - u64::from(checkpoint.bits > 0);
        let frame = Location {
            compressor: compressor as u8,
            bits: checkpoint.bits,
            window_offset: if checkpoint.window.is_empty() { 0 } else { window_offset },
            window_size: checkpoint.window.len() as u16,
            frame_offset,
            stored_size: bounded(mark.stored - frame_offset).ok_or(PADDED)?,
            decoded_size: bounded(end - start.decoded).ok_or(PADDED)?,
            offset_in_frame: 0,
        };
        located.locations.extend(members.iter().map(|chunk| Location {
            offset_in_frame: (chunk.stored_offset - start.decoded) as u32,
            ..frame
        }));
        located.windows.push(&checkpoint.window);
        window_offset += checkpoint.window.len() as u32;
    }
    Ok(located)
}
