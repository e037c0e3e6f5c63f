//! Writes a start-up pack from the pages that a start touched.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;

use lazuli_rafs::Trace;
use lazuli_rafs::codec::Digester;
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::pack::{FrameRecord, Run};

/// Large enough to compress well, and small enough to arrive within a few milliseconds.
const FRAME_SIZE: usize = 1 << 20;
/// A pack is made once and downloaded by every node, and all levels decode at the same speed.
const LEVEL: i32 = 19;
/// Neighbouring pages within an aligned stretch of this many are stored together.
const STRETCH_PAGES: u32 = 256;
const FRAMES_PER_THREAD: usize = 4;

/// The order in which a pack holds touched pages: that of first touch, but with neighbours joined.
///
/// Each run costs a node one request from its kernel, and joined pages compress better.
pub fn arrange(touched: Vec<Run>) -> Vec<Run> {
    // Pieces that cross no stretch, each with its place in time.
    let mut pieces: Vec<(u32, Range<u32>, usize)> = Vec::new();
    for run in Trace::first_touches(touched) {
        let mut rest = run.page_range();
        while !rest.is_empty() {
            let end = rest.end.min((rest.start | (STRETCH_PAGES - 1)).saturating_add(1));
            pieces.push((run.nid.get(), rest.start..end, pieces.len()));
            rest.start = end;
        }
    }
    pieces.sort_by_key(|(nid, pages, _)| (*nid, pages.start));
    pieces.dedup_by(|(nid, pages, time), (last_nid, last, last_time)| {
        let joins = nid == last_nid && pages.start == last.end && pages.start % STRETCH_PAGES != 0;
        if joins {
            (last.end, *last_time) = (pages.end, *time.min(last_time));
        }
        joins
    });
    pieces.sort_by_key(|(.., time)| *time);
    Trace::first_touches(pieces.into_iter().map(|(nid, pages, _)| Run::new(nid.into(), pages)))
}

/// A pack's frames, before its index is known.
pub struct Frames {
    pub runs: Vec<Run>,
    pub(crate) records: Vec<FrameRecord>,
    /// An unnamed temporary file, at its start.
    pub(crate) stored: File,
}

impl Frames {
    /// `read` gets a nid and an offset, and fills a buffer up to the file's end. `progress` gets the bytes that are done.
    pub fn compress(
        runs: Vec<Run>,
        read: impl Fn(u64, u64, &mut [u8]) -> io::Result<()>,
        progress: impl Fn(u64),
    ) -> io::Result<Self> {
        let batch_size =
            FRAME_SIZE * FRAMES_PER_THREAD * std::thread::available_parallelism()?.get();
        let mut frames =
            Self { runs: Vec::new(), records: Vec::new(), stored: tempfile::tempfile()? };
        let mut batch = Vec::with_capacity(batch_size);
        for run in &runs {
            let mut left = run.bytes();
            while !left.is_empty() {
                let start = batch.len();
                let len = (left.end - left.start) as usize;
                batch.resize(batch_size.min(start + len), 0);
                read(run.nid.get().into(), left.start, &mut batch[start..])?;
                left.start += (batch.len() - start) as u64;
                if batch.len() == batch_size {
                    frames.append(&batch)?;
                    progress(batch.len() as u64);
                    batch.clear();
                }
            }
        }
        frames.append(&batch)?;
        frames.stored.rewind()?;
        Ok(Self { runs, ..frames })
    }

    fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        let shares = batch.chunks(FRAME_SIZE * FRAMES_PER_THREAD);
        let encode_all = |share: &[u8]| share.chunks(FRAME_SIZE).map(encode).collect::<Vec<_>>();
        for encoded in crate::in_parallel(shares, encode_all).into_iter().flatten() {
            let (record, stored) = encoded?;
            self.records.push(record);
            self.stored.write_all(&stored)?;
        }
        Ok(())
    }
}

fn encode(pages: &[u8]) -> io::Result<(FrameRecord, Vec<u8>)> {
    // The slow level is not spent on what the fastest hardly shrinks, such as model weights.
    let quick = zstd::bulk::compress(pages, 1)?;
    let stored = match quick.len() * 100 / pages.len() {
        ..85 => zstd::bulk::compress(pages, LEVEL)?,
        85..99 => quick,
        _ => pages.to_vec(),
    };
    let record = FrameRecord {
        stored_size: (stored.len() as u32).into(),
        pages: ((pages.len() as u64 / BLOCK_SIZE) as u32).into(),
        digest: Digester::Blake3.digest(pages),
    };
    Ok((record, stored))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_joined_at_their_first_touch_within_a_stretch() {
        let runs = |list: &[(u64, Range<u32>)]| {
            list.iter().map(|(nid, pages)| Run::new(*nid, pages.clone())).collect::<Vec<_>>()
        };
        let touched =
            runs(&[(2, 5..6), (1, 255..256), (2, 9..10), (2, 4..6), (1, 256..258), (2, 6..7)]);
        assert_eq!(arrange(touched), runs(&[(2, 4..7), (1, 255..256), (2, 9..10), (1, 256..258)]));
    }
}
