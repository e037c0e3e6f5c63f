//! Decodes a zstd layer, and reports each frame that is short enough as a segment.
//!
//! Skippable frames, in which zstd:chunked keeps its own table, give no output and are passed over.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use lazuli_rafs::codec::Compressor;
use zstd::stream::raw::{Decoder, Operation};

use super::{Event, Events, MAX_REACH, Segment};
use crate::gzip_stream::Position;

/// Reads as the layer's tar.
pub struct ZstdScanner<R> {
    layer: R,
    decoder: Decoder<'static>,
    events: Events,
    position: Position,
    is_in_frame: bool,
    /// A frame's output is held back until it is known whether the frame is too long.
    held: Vec<u8>,
    unread: Range<usize>,
}

impl<R: BufRead> ZstdScanner<R> {
    /// Starts at the layer's first byte.
    pub fn new(layer: R, events: Events) -> io::Result<Self> {
        events.send(Event::Compressed(Compressor::Zstd));
        Ok(Self {
            layer,
            decoder: Decoder::new()?,
            events,
            position: Position::default(),
            is_in_frame: false,
            held: vec![0; MAX_REACH as usize + 1],
            unread: 0..0,
        })
    }

    /// Decodes until a frame ends or `held` is full.
    fn decode(&mut self) -> io::Result<()> {
        let start = self.position;
        let starts_frame = !self.is_in_frame;
        let mut size = 0;
        self.is_in_frame = true;
        while self.is_in_frame && size < self.held.len() {
            let input = self.layer.fill_buf()?;
            let status = self.decoder.run_on_buffers(input, &mut self.held[size..])?;
            self.is_in_frame = status.remaining > 0;
            if self.is_in_frame && input.is_empty() && status.bytes_written == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.layer.consume(status.bytes_read);
            self.position.stored += status.bytes_read as u64;
            size += status.bytes_written;
        }
        self.position.decoded += size as u64;
        self.unread = 0..size;
        let end = self.position.decoded;
        if size == 0 {
            return Ok(());
        }
        if starts_frame && size as u64 <= MAX_REACH {
            self.events.send(Event::Mark(self.position));
            self.events.send(Event::Segment(Segment { start, end, ..Segment::default() }));
        } else {
            self.events.send(Event::OutOfReach(start.decoded..end));
        }
        Ok(())
    }
}

impl<R: BufRead> Read for ZstdScanner<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            if !self.is_in_frame && self.layer.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.decode()?;
        }
        let size = (&self.held[self.unread.clone()]).read(buffer)?;
        self.unread.start += size;
        Ok(size)
    }
}
