//! Lazuli's own form of a blob whose chunks stay in an ordinary layer.
//!
//! The bootstrap's chunk records say where every frame is, so opening an image reads nothing else.
//! A second blob, the *index*, holds in this order:
//!
//! | Section | Content |
//! |---|---|
//! | Chunks | Those that cannot be read from the layer, stored as in a converted blob. |
//! | Windows | For frames of a gzip layer, the 32 KiB of tar before each, as one zstd frame. |
//! | Footer | [`MAGIC`] and the layer's SHA-256. |
//!
//! The index is read in ranges, which no digest covers. False ones can only make chunks fail their own.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32};

use crate::codec::Compressor;
use crate::error::require;
use crate::inflate::WINDOW_SIZE;
use crate::layout::{ChunkRecord, LayerChunkRecord};
use crate::{Error, Frame, Result, zran};

/// In [`crate::layout::BlobEntry::index_version`].
pub const VERSION: u32 = 1;
/// Starts the footer, and ends with [`VERSION`].
pub const MAGIC: &[u8] = b"lazuli layer index 1\n";
/// A frame's offsets count through the layer, and from this one on through the index. So a blob's
/// frames have one order, and those in the index are never the neighbours of those in the layer.
pub const INDEX_START: u64 = 1 << 47;

/// What an inflater needs at the start of a frame in a gzip layer. Other frames have the default.
///
/// Its fields are unaligned, so that it fits in a [`Frame`]'s padding.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Checkpoint {
    window_offset: U32,
    window_size: U16,
    bits: u8,
}

/// Where a chunk is: what a [`LayerChunkRecord`] has in place of a converted chunk's fields.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Location {
    /// The code of the frame's [`Compressor`].
    pub compressor: u8,
    /// The frame starts with this many top bits of its first byte, or with all of them if it is 0.
    pub bits: u8,
    /// Counted from the first window.
    pub window_offset: u32,
    /// A window of zeros is not stored.
    pub window_size: u16,
    pub frame_offset: u64,
    pub stored_size: u32,
    pub decoded_size: u32,
    pub offset_in_frame: u32,
}

impl Location {
    /// Turns a converted chunk's record into that of a chunk at this location.
    pub fn write_to(&self, record: &mut ChunkRecord) {
        let record: &mut LayerChunkRecord = zerocopy::transmute_mut!(record);
        record.compressor = self.compressor;
        record.bits = self.bits;
        record.window_offset = self.window_offset.into();
        record.window_size = self.window_size.into();
        record.frame_offset = self.frame_offset.into();
        record.stored_size = self.stored_size.into();
        record.decoded_size = self.decoded_size.into();
        record.offset_in_frame = self.offset_in_frame.into();
    }
}

/// The frame that a record of an indexed blob names, and its chunk's offset in that.
pub(crate) fn locate(record: &ChunkRecord) -> Result<(Frame, u32)> {
    let record: &LayerChunkRecord = zerocopy::transmute_ref!(record);
    let frame = Frame {
        offset: record.frame_offset.get(),
        stored_size: record.stored_size.get(),
        decoded_size: record.decoded_size.get(),
        compressor: Compressor::from_code(record.compressor.into())?,
        checkpoint: Checkpoint {
            window_offset: record.window_offset,
            window_size: record.window_size,
            bits: record.bits,
        },
    };
    require!(
        record.bits < 8
            && (frame.compressor == Compressor::Gzip || frame.checkpoint == Checkpoint::default()),
        "chunk {} has an impossible checkpoint",
        record.index
    );
    Ok((frame, record.offset_in_frame.get()))
}

impl Frame {
    /// Its window's bytes, counted from the index's first window, if it needs any.
    pub fn window(&self) -> Option<Range<u64>> {
        let start = u64::from(self.checkpoint.window_offset.get());
        let size = u64::from(self.checkpoint.window_size.get());
        (size > 0).then_some(start..start + size)
    }
}

/// The bytes of the index that a range of [`Frame::stored`] means, unless it lies in the layer.
pub fn in_index(stored: &Range<u64>) -> Option<Range<u64>> {
    Some(stored.start.checked_sub(INDEX_START)?..stored.end - INDEX_START)
}

impl Checkpoint {
    /// Fills `decoded` from the stored window, which is followed by the frame's own bytes.
    pub(crate) fn decode(&self, stored: &[u8], decoded: &mut [u8]) -> Result<()> {
        let (stored_window, stored) = stored
            .split_at_checked(self.window_size.get().into())
            .ok_or(Error::OutOfBounds("a gzip window"))?;
        let mut window = vec![0; WINDOW_SIZE];
        if !stored_window.is_empty() {
            Compressor::Zstd.decompress(stored_window, &mut window)?;
        }
        let (byte, stored) = match stored {
            [byte, rest @ ..] if self.bits > 0 => (*byte, rest),
            _ => (0, stored),
        };
        zran::Checkpoint { byte, bits: self.bits, window: &window }
            .decode(stored, decoded)
            .map_err(|error| Error::Decompress(error.to_string()))
    }
}
