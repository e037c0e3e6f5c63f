//! Inflates a gzip layer block by block, through all of its members.

use std::io::{self, BufRead};

use lazuli_rafs::inflate::{Inflater, Step};

/// Matching offsets in the layer and in its tar.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub stored: u64,
    pub decoded: u64,
}

pub struct GzipStream<R> {
    layer: R,
    inflater: Inflater,
    pub position: Position,
    /// The byte before `position`.
    pub last_byte: u8,
    between_members: bool,
}

impl<R: BufRead> GzipStream<R> {
    /// Starts at the layer's first gzip header.
    pub fn new(layer: R) -> io::Result<Self> {
        Ok(Self {
            layer,
            inflater: Inflater::gzip()?,
            position: Position::default(),
            last_byte: 0,
            between_members: false,
        })
    }

    /// Inflates until a block ends, `output` is full, or `max_input` bytes are read.
    /// Shows `on_input` the bytes that it has read. Returns `None` at the layer's end.
    pub fn step(
        &mut self,
        max_input: usize,
        output: &mut [u8],
        on_input: impl FnOnce(&[u8]),
    ) -> io::Result<Option<Step>> {
        let input = self.layer.fill_buf()?;
        if input.is_empty() && self.between_members {
            return Ok(None);
        }
        if input.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut step = self.inflater.inflate(&input[..input.len().min(max_input)], output)?;
        let read = &input[..step.read];
        on_input(read);
        self.last_byte = read.last().copied().unwrap_or(self.last_byte);
        self.layer.consume(step.read);
        self.position.stored += step.read as u64;
        self.position.decoded += step.written as u64;
        self.between_members = step.ended;
        if step.ended {
            self.inflater.next_member()?;
            step.boundary = None;
        }
        Ok(Some(step))
    }

    /// The output that the next block may refer to.
    pub fn window(&self) -> io::Result<Vec<u8>> {
        self.inflater.window()
    }
}
