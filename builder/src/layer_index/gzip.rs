//! Inflates a gzip layer, and reports its segments and marks.

use std::io::{self, BufRead, Read};

use lazuli_rafs::codec::Compressor;
use lazuli_rafs::inflate::WINDOW_SIZE;

use super::{Event, Events, MAX_REACH, Segment};
use crate::gzip_stream::GzipStream;

/// There is a mark at least after each this many stored bytes, so a frame can end inside a block.
const MARK_INTERVAL: u64 = 32 << 10;
/// No real encoder takes this many bytes for one window's worth of data.
const MAX_HEAD_SIZE: usize = 4 * WINDOW_SIZE;

/// Reads as the layer's tar.
pub struct GzipScanner<R> {
    stream: GzipStream<R>,
    events: Events,
    /// The one that is being read. The first starts after the gzip header.
    segment: Option<Segment>,
    next_mark: u64,
    /// Where the last mark lies in the tar.
    marked: u64,
}

impl<R: BufRead> GzipScanner<R> {
    /// Starts at the layer's first byte.
    pub fn new(layer: R, events: Events) -> io::Result<Self> {
        events.send(Event::Compressed(Compressor::Gzip));
        let stream = GzipStream::new(layer)?;
        Ok(Self { stream, events, segment: None, next_mark: MARK_INTERVAL, marked: 0 })
    }

    fn mark(&mut self) {
        let position = self.stream.position;
        if position.decoded > self.marked {
            self.marked = position.decoded;
            self.events.send(Event::Mark(position));
        }
    }

    fn end_segment(&mut self) {
        self.mark();
        if let Some(segment) = self.segment.take() {
            let end = self.stream.position.decoded;
            self.events.send(Event::Segment(Segment { end, ..segment }));
        }
    }

    /// How much of the tar the current segment has given.
    fn segment_size(&self) -> Option<u64> {
        self.segment.as_ref().map(|segment| self.stream.position.decoded - segment.start.decoded)
    }

    /// A segment is no shorter than a window, so it holds all that refers to its own.
    fn note_block(&mut self, bits: u8) -> io::Result<()> {
        if self.segment_size().is_none_or(|size| size >= WINDOW_SIZE as u64) {
            self.end_segment();
            self.segment = Some(Segment {
                start: self.stream.position,
                bits,
                byte: self.stream.last_byte,
                window: self.stream.window()?,
                ..Segment::default()
            });
        }
        Ok(())
    }

    fn note_output(&self, written: u64) {
        let excess = self.segment_size().unwrap_or(0).saturating_sub(MAX_REACH).min(written);
        if excess > 0 {
            let end = self.stream.position.decoded;
            self.events.send(Event::OutOfReach(end - excess..end));
        }
    }
}

impl<R: BufRead> Read for GzipScanner<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() {
            let max_input = (self.next_mark - self.stream.position.stored) as usize;
            let is_in_head = self.segment_size().is_some_and(|size| size < WINDOW_SIZE as u64);
            let segment = self.segment.as_mut().filter(|_| is_in_head);
            let keep_head = |input: &[u8]| {
                if let Some(Segment { head, .. }) = segment {
                    head.extend_from_slice(&input[..input.len().min(MAX_HEAD_SIZE - head.len())]);
                }
            };
            let Some(step) = self.stream.step(max_input, buffer, keep_head)? else {
                self.end_segment();
                break;
            };
            self.note_output(step.written as u64);
            if let Some(bits) = step.boundary {
                self.note_block(bits)?;
            }
            if step.written > 0 {
                return Ok(step.written);
            }
            // Only an inflater that has run dry stands where it would with any other buffers.
            if max_input == 0 {
                self.mark();
                self.next_mark += MARK_INTERVAL;
            }
        }
        Ok(0)
    }
}
