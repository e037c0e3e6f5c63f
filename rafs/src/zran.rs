//! Decodes from the middle of a gzip layer, for images that are only an index of their source.

use std::io;

use crate::inflate::Inflater;

/// The most that one frame may decode to, and the most that it may take in the layer.
pub const MAX_FRAME_SIZE: u32 = 64 << 20;
const GZIP_TRAILER_SIZE: usize = 8;

/// What an inflater knows at the start of a frame.
#[derive(Debug, Clone)]
pub(crate) struct Checkpoint<'a> {
    pub byte: u8,
    pub bits: u8,
    pub window: &'a [u8],
}

impl Checkpoint<'_> {
    /// Fills `decoded`. `stored` may go on for longer, and through several gzip members.
    pub fn decode(&self, mut stored: &[u8], mut decoded: &mut [u8]) -> io::Result<()> {
        let mut inflater = Inflater::resume(self.byte, self.bits, self.window)?;
        // Only the first member is read as a raw stream, which leaves its trailer behind.
        let mut trailer = GZIP_TRAILER_SIZE;
        let mut was_idle = false;
        while !decoded.is_empty() {
            let step = inflater.inflate(stored, decoded)?;
            (stored, decoded) = (&stored[step.read..], &mut decoded[step.written..]);
            if step.ended {
                stored = stored.get(std::mem::take(&mut trailer)..).unwrap_or_default();
                inflater.next_member()?;
            }
            // The end of a block may take a call that moves no whole byte.
            let is_idle = step.read + step.written == 0 && !step.ended;
            if std::mem::replace(&mut was_idle, is_idle) && is_idle {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}
