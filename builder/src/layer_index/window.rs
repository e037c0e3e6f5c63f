//! Makes a window small, by zeroing the bytes that nothing refers to before it is compressed.
//!
//! To find the others, the segment's head is inflated twice, after two made-up windows. Those differ
//! at every offset, and together spell it. So an output byte that differs was copied from a window,
//! directly or not, and says from where.

use std::io;
use std::sync::LazyLock;

use lazuli_rafs::inflate::{Inflater, WINDOW_SIZE};

use super::Segment;

const LEVEL: i32 = 3;

/// An offset has 15 bits. The sixteenth is the opposite of the eighth, so that its two bytes differ.
static PROBES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let low = (0..WINDOW_SIZE).map(|offset| offset as u8);
    let high = (0..WINDOW_SIZE).map(|offset| (offset >> 8) as u8 | !(offset as u8) & 0x80);
    [low.collect(), high.collect()]
});

/// The segment's window as the index stores it. That is nothing if it needs only zeros.
pub fn encode(segment: &Segment) -> io::Result<Vec<u8>> {
    if segment.window.is_empty() {
        return Ok(Vec::new());
    }
    let mut whole = vec![0; WINDOW_SIZE];
    whole[WINDOW_SIZE - segment.window.len()..].copy_from_slice(&segment.window);
    let window = sparse(segment, &whole)?.unwrap_or(whole);
    if window.iter().all(|&byte| byte == 0) {
        return Ok(Vec::new());
    }
    zstd::bulk::compress(&window, LEVEL)
}

/// `None` if the head is too short to tell.
fn sparse(segment: &Segment, whole: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let [low, high] = &*PROBES;
    let Some((low, high)) = inflate_head(segment, low)?.zip(inflate_head(segment, high)?) else {
        return Ok(None);
    };
    let mut window = vec![0; WINDOW_SIZE];
    for (&low, &high) in low.iter().zip(&high).filter(|(low, high)| low != high) {
        let offset = usize::from(high & 0x7F) << 8 | usize::from(low);
        window[offset] = whole[offset];
    }
    Ok(Some(window))
}

/// The output that is near enough to refer to `window`. It ends early if the gzip member does.
fn inflate_head(segment: &Segment, window: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let mut inflater = Inflater::resume(segment.byte, segment.bits, window)?;
    let mut input = &segment.head[..];
    let mut output = vec![0; WINDOW_SIZE];
    let mut size = 0;
    while size < WINDOW_SIZE {
        let step = inflater.inflate(input, &mut output[size..])?;
        input = &input[step.read..];
        size += step.written;
        if step.ended {
            break;
        }
        if input.is_empty() && step.read + step.written == 0 {
            return Ok(None);
        }
    }
    output.truncate(size);
    Ok(Some(output))
}
