//! Inflates a gzip layer, and notes the checkpoints of Nydus's zran form.

use std::io::{self, BufRead, Read};

use lazuli_rafs::inflate::WINDOW_SIZE;

use crate::gzip_stream::{GzipStream, Position};
use crate::limits;

/// Each checkpoint costs a node 32 KiB before it can mount, so a larger layer gets no more than
/// this many, unless its frames would then decode to over [`MAX_DECODED_SPAN`].
const CHECKPOINTS: u64 = 1024;
const MIN_STORED_SPAN: u64 = 512 << 10;
const MAX_DECODED_SPAN: u64 = 8 << 20;
/// Marks lie at least this many decoded bytes apart.
const STEP: u64 = 64 << 10;

#[derive(Debug)]
pub struct Checkpoint {
    pub position: Position,
    pub byte: u8,
    pub bits: u8,
    pub window: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct GzipIndex {
    pub checkpoints: Vec<Checkpoint>,
    /// Where frames may end. All lie between blocks, since how far
    /// an inflater reads ahead inside one depends on how its input arrived.
    marks: Vec<Position>,
}

impl GzipIndex {
    /// An offset in the layer up to which it must be read to get `decoded` bytes of the tar.
    pub fn stored_end(&self, decoded: u64) -> u64 {
        let mark = self.marks.partition_point(|mark| mark.decoded < decoded);
        self.marks.get(mark).map_or(0, |mark| mark.stored)
    }
}

/// Reads as the layer's tar.
pub struct Indexer<'a, R> {
    stream: GzipStream<R>,
    index: &'a mut GzipIndex,
    stored_span: u64,
}

impl<'a, R: BufRead> Indexer<'a, R> {
    pub fn new(layer: R, size: u64, index: &'a mut GzipIndex) -> io::Result<Self> {
        Ok(Self {
            stream: GzipStream::new(layer)?,
            index,
            stored_span: (size / CHECKPOINTS).max(MIN_STORED_SPAN),
        })
    }

    fn note_block(&mut self, bits: u8) -> io::Result<()> {
        let position = self.stream.position;
        let byte = self.stream.last_byte;
        if self.index.marks.last().is_none_or(|last| position.decoded - last.decoded >= STEP) {
            self.index.marks.push(position);
        }
        let is_due = self.index.checkpoints.last().is_none_or(|last| {
            position.stored - last.position.stored >= self.stored_span
                || position.decoded - last.position.decoded >= MAX_DECODED_SPAN
        });
        if is_due {
            limits::GZIP_INDEX_BYTES
                .check((self.index.checkpoints.len() * WINDOW_SIZE) as u64)
                .map_err(io::Error::other)?;
            let window = self.stream.window()?;
            self.index.checkpoints.push(Checkpoint { position, byte, bits, window });
        }
        Ok(())
    }
}

impl<R: BufRead> Read for Indexer<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() {
            let Some(step) = self.stream.step(usize::MAX, buffer, |_| ())? else {
                self.index.marks.push(self.stream.position);
                break;
            };
            if let Some(bits) = step.boundary {
                self.note_block(bits)?;
            }
            if step.written > 0 {
                return Ok(step.written);
            }
        }
        Ok(0)
    }
}
