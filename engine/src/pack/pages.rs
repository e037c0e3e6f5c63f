//! A pack whose pages are served in place of the blobs'.
//!
//! Its pages are parts of chunks and cannot be checked against chunk digests. So they stay in a
//! store of their own, which only images that carry this pack read.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use lazuli_image::{PackIndex, Placements};
use lazuli_rafs::Extent;
use lazuli_rafs::pack::Run;
use lazuli_rafs::ranges::push_joined;
use tokio::task::spawn_blocking;

use super::StartupPack;
use super::frames::{Compressed, DecodedFrames};
use crate::blob::{Blob, Span};
use crate::cache::{Backing, Cache, at};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::prefetch::prefetch;
use crate::fetch::priority::Priority;
use crate::{Image, Result};

pub struct PagePack {
    index: Arc<PackIndex>,
    placements: Placements,
    /// The pack as a blob whose chunks are its frames.
    frames: Arc<Blob>,
}

/// Gives a pack's frames their store.
pub fn frames_blob(
    cache: &Cache,
    fetcher: &Arc<Fetcher>,
    decoded: &Arc<DecodedFrames>,
    pack: &PackIndex,
) -> Result<Arc<Blob>> {
    // The index says all that the store holds, so it is the name.
    let name = format!("pack{}", hex::encode(pack.location.digest));
    let pages = pack.index.pages() as u32;
    let store = cache.store(Backing::Own, &name, pages, &pack.frames)?;
    let frames = Blob::new(store, fetcher, pack.layer.digest().clone(), pages, pack.frames.clone());
    Ok(Arc::new(Blob { encoding: Box::new(Compressed(decoded.clone())), ..frames }))
}

/// Tells readers that some frames of a pack will be requested soon.
struct ReservedFrames {
    frames: Arc<Blob>,
    flight: u64,
}

impl Drop for ReservedFrames {
    fn drop(&mut self) {
        self.frames.store.flights().lock().end(self.flight);
    }
}

/// Fetches these frames in order. From this call on, readers of their pages wait for them.
pub fn stream(frames: &Arc<Blob>, spans: Vec<Span>) -> impl Future<Output = ()> + use<> {
    let reservation = spans.first().zip(spans.last()).and_then(|((_, first), (_, last))| {
        let pages = frames.pages_of(Some(first.start..last.end).filter(|all| !all.is_empty())?);
        let flight = frames.store.flights().lock().begin(frames.fetcher.id, None, pages);
        Some(ReservedFrames { frames: frames.clone(), flight })
    });
    let fetching = prefetch(&frames.fetcher.share, spans, Priority::Startup);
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

/// Stores the frames of a pack that was downloaded whole, so that they are not fetched again.
fn store_whole(frames: &Blob, whole: &Bytes) {
    for (position, frame) in frames.table.chunks().iter().enumerate() {
        let range = frame.frame.stored();
        let stored = &whole[range.start as usize..range.end as usize];
        let mut write = |_, data: &[u8]| {
            Ok(frames.store.write(frame, data, true).map_err(at(frames.store.path()))?)
        };
        // A frame that the cache does not take is fetched again.
        _ = frames.encoding.check(frames, position..position + 1, stored, &mut write);
    }
    frames.store.commit();
}

impl StartupPack for PagePack {
    fn fetch(&self, image: &Image) -> BoxFuture<'static, ()> {
        Box::pin(stream(&self.frames, self.useful_frames(&image.blobs)))
    }

    fn blob(&self) -> Option<&Arc<Blob>> {
        Some(&self.frames)
    }

    fn locate(&self, blob: usize, page: u32) -> Option<u32> {
        self.placements.find(blob, page)
    }

    fn holds(&self, extent: &Extent) -> bool {
        self.placements.holds(extent)
    }

    fn runs(&self) -> &[Run] {
        &self.index.index.runs
    }

    fn stored_bytes(&self) -> u64 {
        self.index.layer.size()
    }
}

impl PagePack {
    pub async fn new(opened: lazuli_image::Pack, frames: Arc<Blob>) -> Result<Self> {
        let size = frames.size_in_cache(frames.whole().1);
        if let Some(whole) = opened.downloaded
            && let Some(_reservation) = frames.reserve(size).await
        {
            let frames = frames.clone();
            spawn_blocking(move || store_whole(&frames, &whole)).await?;
        }
        Ok(Self { index: opened.index, placements: opened.placements, frames })
    }

    /// The frames that hold a page which `blobs` lack.
    fn useful_frames(&self, blobs: &[Arc<Blob>]) -> Vec<Span> {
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
