//! Chooses a layer's checkpoints and marks among those that its scanner reports.
//!
//! A checkpoint is the start of a segment in which a chunk starts, so little is decoded in vain.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver};

use lazuli_rafs::codec::Compressor;

use super::{Event, Events, Segment, window};
use crate::gzip_stream::Position;
use crate::limits;

/// After a checkpoint, the layer goes on for this many times its window's size before the next.
/// So the windows add that fraction to a layer, and are denser where they are small.
const SPAN_PER_WINDOW_BYTE: u64 = 64;
/// Making a window takes time, however small it turns out.
const MIN_STORED_SPAN: u64 = 128 << 10;
/// Data that shrinks very much gets checkpoints sooner, since decoding it takes longer than fetching.
const MAX_DECODED_SPAN: u64 = 2 << 20;

/// Where frames start.
#[derive(Debug)]
pub struct Checkpoint {
    pub position: Position,
    pub bits: u8,
    /// As it is stored.
    pub window: Vec<u8>,
}

/// All that is needed to find a layer's chunks in it.
#[derive(Debug, Default)]
pub struct Plan {
    /// `None` for a plain tar.
    pub compressor: Option<Compressor>,
    pub checkpoints: Vec<Checkpoint>,
    /// For each chunk, the first mark at or after its end.
    pub marks: Vec<Position>,
}

/// Follows the tar's parser, and settles each event once all chunks before it are known.
#[derive(Debug)]
pub struct Planner {
    events: Receiver<Event>,
    segments: VecDeque<Segment>,
    marks: VecDeque<Position>,
    out_of_reach: Vec<Range<u64>>,
    /// Of the chunks that have no checkpoint yet.
    starts: VecDeque<u64>,
    /// Of the chunks that have no mark yet.
    ends: VecDeque<u64>,
    span_per_window_byte: u64,
    window_bytes: u64,
    plan: Plan,
}

impl Planner {
    /// A planner for a layer of this size, and the way to it for the layer's scanner.
    pub fn new(layer_size: u64) -> (Self, Events) {
        let (sender, events) = mpsc::channel();
        let affordable = layer_size / (limits::GZIP_INDEX_BYTES.most / 2);
        let planner = Self {
            events,
            segments: VecDeque::new(),
            marks: VecDeque::new(),
            out_of_reach: Vec::new(),
            starts: VecDeque::new(),
            ends: VecDeque::new(),
            span_per_window_byte: SPAN_PER_WINDOW_BYTE.max(affordable),
            window_bytes: 0,
            plan: Plan::default(),
        };
        (planner, Events(sender))
    }

    /// Notes a chunk's place in the tar. Call it before the chunk is read.
    pub fn expect_chunk(&mut self, chunk: &Range<u64>) {
        self.receive();
        if self.plan.compressor.is_some() {
            self.starts.push_back(chunk.start);
            self.ends.push_back(chunk.end);
        }
    }

    /// Whether a chunk that has just been read can stay in the layer.
    pub fn can_reach(&mut self, chunk: &Range<u64>) -> bool {
        self.receive();
        let next = self.out_of_reach.partition_point(|range| range.end <= chunk.start);
        self.out_of_reach.get(next).is_none_or(|range| range.start >= chunk.end)
    }

    /// Settles what lies in the first `parsed` bytes of the tar.
    pub fn settle(&mut self, parsed: u64) -> io::Result<()> {
        self.receive();
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.decoded <= parsed) {
            let count = self.ends.partition_point(|&end| end <= mark.decoded);
            if self.ends.drain(..count).next().is_some() {
                self.plan.marks.push(mark);
            }
        }
        while let Some(segment) = self.segments.pop_front_if(|segment| segment.end <= parsed) {
            let count = self.starts.partition_point(|&start| start < segment.end);
            let last_start = self.starts.drain(..count).next_back();
            if last_start.is_some_and(|start| start >= segment.start.decoded)
                && self.is_due(&segment)
            {
                self.add_checkpoint(&segment)?;
            }
        }
        Ok(())
    }

    /// Settles the rest. The whole layer must have been read.
    pub fn finish(mut self) -> io::Result<Plan> {
        self.settle(u64::MAX)?;
        Ok(self.plan)
    }

    fn receive(&mut self) {
        for event in self.events.try_iter() {
            match event {
                Event::Compressed(compressor) => self.plan.compressor = Some(compressor),
                Event::Segment(segment) => self.segments.push_back(segment),
                Event::Mark(mark) => self.marks.push_back(mark),
                Event::OutOfReach(range) => match self.out_of_reach.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => self.out_of_reach.push(range),
                },
            }
        }
    }

    fn is_due(&self, segment: &Segment) -> bool {
        let Some(last) = self.plan.checkpoints.last() else { return true };
        let span = (last.window.len() as u64 * self.span_per_window_byte).max(MIN_STORED_SPAN);
        // The start of a zstd frame or of a gzip member costs nothing.
        segment.window.is_empty()
            || segment.start.stored - last.position.stored >= span
            || segment.end - last.position.decoded > MAX_DECODED_SPAN
    }

    fn add_checkpoint(&mut self, segment: &Segment) -> io::Result<()> {
        let mut window = window::encode(segment)?;
        window.shrink_to_fit();
        self.window_bytes += window.len() as u64;
        limits::GZIP_INDEX_BYTES.check(self.window_bytes).map_err(io::Error::other)?;
        let checkpoint = Checkpoint { position: segment.start, bits: segment.bits, window };
        self.plan.checkpoints.push(checkpoint);
        Ok(())
    }
}
