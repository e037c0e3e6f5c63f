//! The node's memory of what each image's starts read.

use std::ops::Range;
use std::time::Duration;

use lazuli_rafs::Trace;
use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use lazuli_rafs::pack::Run;
use lazuli_rafs::ranges::push_adjacent;
use tokio::time::Instant;
use zerocopy::{FromBytes, IntoBytes};

use super::image::Image;
use crate::cache::{Cache, MetadataKind};
use crate::file_index::FileRead;

/// A trace keeps at most this many runs.
const MAX_RUNS: usize = 1 << 18;
/// What is read later than this after the first read is no part of a start.
const START_TIME: Duration = Duration::from_secs(600);

/// Notes the pages that one session's start reads, in order.
#[derive(Debug, Default)]
pub struct Recorder {
    first_read: Option<Instant>,
    /// Pages of the file with this nid.
    runs: Vec<(u64, Range<u32>)>,
}

impl Recorder {
    pub fn record(&mut self, reads: &[FileRead]) {
        let first_read = self.first_read.get_or_insert_with(Instant::now);
        if self.runs.len() >= MAX_RUNS || first_read.elapsed() > START_TIME {
            return;
        }
        for FileRead { file, bytes } in reads {
            let pages = (bytes.start / BLOCK_SIZE) as u32..blocks(bytes.end) as u32;
            push_adjacent(&mut self.runs, file.nid, pages);
        }
    }

    pub fn runs(&self) -> Vec<Run> {
        self.runs.iter().map(|(nid, pages)| Run::new(*nid, pages.clone())).collect()
    }
}

/// What earlier sessions of an image read.
pub fn load(cache: &Cache, image: &Image) -> Vec<Run> {
    let stored = cache.get(MetadataKind::Traces, &image.trace_key()).unwrap_or_default();
    <[Run]>::ref_from_bytes(&stored).map(<[Run]>::to_vec).unwrap_or_default()
}

/// Adds what a session has read to the image's trace.
pub fn extend(cache: &Cache, image: &Image, runs: Vec<Run>) {
    if runs.is_empty() {
        return;
    }
    let earlier = load(cache, image);
    let mut all = Trace::first_touches(earlier.iter().copied().chain(runs));
    all.truncate(MAX_RUNS);
    if all != earlier
        && let Err(error) = cache.put(MetadataKind::Traces, &image.trace_key(), all.as_bytes())
    {
        tracing::warn!("cannot keep the trace: {}", crate::describe(&error));
    }
}
