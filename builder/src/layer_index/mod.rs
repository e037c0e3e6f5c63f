//! Indexes an ordinary layer in one pass, in the form of [`lazuli_rafs::layer_index`].
//!
//! | Thread | Module | Does |
//! |---|---|---|
//! | The one that decompresses | `gzip`, `zstd` | Reports, as [`Event`]s, where a reader could start and stop. |
//! | The one that parses the tar | `plan`, `window` | Keeps those that chunks need, as densely as their windows' size allows. |
//! | The same, at the end | `frames` | Gives each chunk its frame. |
//!
//! The events depend on the layer alone, and not on how its bytes arrive. So does the index.

mod frames;
mod gzip;
mod plan;
mod window;
mod zstd;

use std::ops::Range;
use std::sync::mpsc::Sender;

use lazuli_rafs::codec::Compressor;

pub use self::frames::{Located, locate};
pub use self::gzip::GzipScanner;
pub use self::plan::{Plan, Planner};
pub use self::zstd::ZstdScanner;
use crate::gzip_stream::Position;

/// A chunk is converted if a reader would have to decode more than this much to reach it.
const MAX_REACH: u64 = 8 << 20;

/// What a scanner has found. Each is sent no later than the bytes of the tar that it ends with.
#[derive(Debug)]
pub enum Event {
    /// The layer is not a plain tar.
    Compressed(Compressor),
    Segment(Segment),
    /// The layer up to here gives the tar up to here.
    Mark(Position),
    /// These bytes of the tar lie too far from any place where a reader could start.
    OutOfReach(Range<u64>),
}

/// A part of the layer at whose start a reader could begin: a zstd frame, or some deflate blocks.
#[derive(Debug, Default)]
pub struct Segment {
    pub start: Position,
    /// Where it ends in the tar.
    pub end: u64,
    /// How many top bits of the byte before `start` belong to it.
    pub bits: u8,
    /// That byte.
    pub byte: u8,
    /// The tar before it, as far as it may refer to that.
    pub window: Vec<u8>,
    /// Its first stored bytes, which are all that can refer to the window.
    pub head: Vec<u8>,
}

/// A scanner's way to the [`Planner`].
#[derive(Debug)]
pub struct Events(Sender<Event>);

impl Events {
    /// Reports an event.
    pub fn send(&self, event: Event) {
        // If nobody listens, the build has already failed for another reason.
        let _ = self.0.send(event);
    }
}
