//! An image's start-up pack: a second, faster source for the pages that a start touches.
//!
//! Its pages are parts of chunks and cannot be checked against chunk digests. So they stay in a
//! store of their own, which only images that carry this pack read.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lazuli_image::{PackIndex, Placements};
use lazuli_rafs::pack::Run;
use lazuli_rafs::ranges::push_joined;
use tokio::task::spawn_blocking;

use super::Result;
use super::blob::{Blob, Span, prefetch};
use super::source::Source;
use crate::cache::{Backing, Cache};
use crate::priority::Priority;

/// Readers stop waiting for a pack of which nothing has arrived for this long.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Pack {
    index: Arc<PackIndex>,
    pub placements: Placements,
    /// The pack as a blob whose chunks are its frames.
    pub frames: Arc<Blob>,
}

/// Gives a pack's frames their store.
pub fn frames(cache: &Cache, source: &Arc<Source>, pack: &PackIndex) -> Result<Arc<Blob>> {
    // The index says all that the store holds, so it is the name.
    let name = format!("pack{}", hex::encode(pack.location.digest));
    let pages = pack.index.pages() as u32;
    let store = cache.store(Backing::Own, &name, pages, &pack.frames)?;
    let frames = Blob::new(store, source, pack.layer.digest().clone(), pages, pack.frames.clone());
    Ok(Arc::new(Blob { is_pack: true, ..frames }))
}

/// Tells readers that some frames of a pack will be requested soon.
struct Reservation {
    frames: Arc<Blob>,
    flight: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.frames.store.flights().lock().end(self.flight);
    }
}

/// Fetches these frames in order. From this call on, readers of their pages wait for them.
pub fn stream(frames: &Arc<Blob>, spans: Vec<Span>) -> impl Future<Output = ()> + use<> {
    let reservation = spans.first().zip(spans.last()).and_then(|((_, first), (_, last))| {
        let pages = frames.pages_of(Some(first.start..last.end).filter(|all| !all.is_empty())?);
        let flight = frames.store.flights().lock().begin(frames.source.id, None, pages);
        Some(Reservation { frames: frames.clone(), flight })
    });
    let fetching = prefetch(&frames.source.link, spans, Priority::Startup);
    async move {
        if let Err(error) = fetching.await {
            tracing::warn!(
                "reading chunks in place of the start-up pack: {}",
                crate::describe(&error)
            );
        }
        drop(reservation);
    }
}

impl Pack {
    /// Stores the frames of a pack that was downloaded whole, so that they are not fetched again.
    pub async fn new(opened: lazuli_image::Pack, frames: Arc<Blob>) -> Result<Self> {
        if let Some(whole) = opened.downloaded {
            let frames = frames.clone();
            spawn_blocking(move || {
                for (position, frame) in frames.table.chunks().iter().enumerate() {
                    let range = frame.frame.stored();
                    let stored = whole.slice(range.start as usize..range.end as usize);
                    // A frame that the cache does not take is fetched again.
                    _ = crate::lease::store_frame(&frames, position, &stored);
                }
                frames.store.commit();
            })
            .await?;
        }
        Ok(Self { index: opened.index, placements: opened.placements, frames })
    }

    /// The pages that it holds, in its order.
    pub fn runs(&self) -> &[Run] {
        &self.index.index.runs
    }

    /// The size of its layer.
    pub fn stored_size(&self) -> u64 {
        self.index.layer.size()
    }

    /// Waits while the frame with this page is on its way, and returns whether it came.
    pub async fn wait_for(&self, blob: usize, page: u32) -> bool {
        let frames = &self.frames;
        let Some(page) = self.placements.find(blob, page) else { return false };
        let frame = frames.table.covering(&(page..page + 1)).start;
        while !frames.has(frame) {
            let Some(arrival) = frames.arrival(frame, frames.trusted_flights()) else { break };
            let received = frames.received_bytes.load(Relaxed);
            let is_late = tokio::time::timeout(PATIENCE, arrival).await.is_err();
            if is_late && frames.received_bytes.load(Relaxed) == received {
                break;
            }
        }
        frames.has(frame)
    }

    /// The frames that hold a page which `blobs` lack.
    pub fn useful_frames(&self, blobs: &[Arc<Blob>]) -> Vec<Span> {
        let frames = &self.frames;
        let mut useful = vec![false; frames.table.chunks().len()];
        for (position, blob) in blobs.iter().enumerate() {
            for placement in self.placements.of_blob(position) {
                if !blob.store.ready().contains(placement.pages.clone()) {
                    useful[frames.table.covering(&placement.pack_pages())].fill(true);
                }
            }
        }
        let mut runs = Vec::new();
        for position in (0..useful.len()).filter(|&position| useful[position]) {
            push_joined(&mut runs, position..position + 1);
        }
        runs.into_iter().map(|positions| (frames.clone(), positions)).collect()
    }
}
