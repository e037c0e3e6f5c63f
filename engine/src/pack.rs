//! An image's start-up pack: a second, faster source for the pages that a start touches.
//!
//! Its pages are parts of chunks and cannot be checked against chunk digests. So they stay in a
//! store of their own, which only images that carry this pack read.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lazuli_rafs::layout::blocks;
use lazuli_rafs::pack::{Index, IndexLocation};
use lazuli_rafs::ranges::push_joined;
use lazuli_rafs::{Bootstrap, Extent, Kind, check_limit};
use lazuli_registry::oci::Descriptor;
use tokio::task::spawn_blocking;

use super::blob::{Blob, Span, prefetch};
use super::source::Source;
use super::{Error, Result};
use crate::cache::{Backing, Cache, Shelf};
use crate::priority::Priority;

/// Readers stop waiting for a pack of which nothing has arrived for this long.
const PATIENCE: Duration = Duration::from_secs(3);

/// A run of twelve bytes can name a file of a million scattered chunks.
const MAX_PLACEMENTS: u64 = 1 << 21;
/// A long run is placed this many bytes at a time, since its extents are listed in memory.
const PLACEMENT_STEP: u64 = 64 << 20;

/// What is known of a pack before the bootstrap is.
pub struct PackFile {
    pub index: Index,
    pub stored_size: u64,
    pub frames: Arc<Blob>,
}

pub struct Pack {
    pub file: PackFile,
    /// For each of the image's blobs, in ascending order and without overlap.
    placements: Vec<Vec<Placement>>,
}

#[derive(Debug, Clone)]
struct Placement {
    pages: Range<u32>,
    pack_page: u32,
}

pub(crate) fn malformed(problem: &str) -> Error {
    Error::Pack(lazuli_rafs::Error::Malformed(problem.into()))
}

impl PackFile {
    pub async fn open(
        cache: &Cache,
        source: &Arc<Source>,
        layer: &Descriptor,
        annotation: &str,
        bootstrap_layer: &Descriptor,
    ) -> Result<Self> {
        let location: IndexLocation = annotation.parse().map_err(Error::Pack)?;
        // Only an index with the digest that the key spells is stored under that key.
        let key = location.to_string();
        let cached = cache.get(Shelf::Documents, &key);
        let is_new = cached.is_none();
        let stored = match cached {
            Some(stored) => stored,
            None => source.fetch(layer.digest(), 0..location.stored_size.into()).await?,
        };
        let decode = {
            let stored = stored.clone();
            let location = location.clone();
            move || Index::decode(&stored, &location)
        };
        let index = spawn_blocking(decode).await?.map_err(Error::Pack)?;
        if is_new {
            cache.put(Shelf::Documents, &key, &stored)?;
        }
        if hex::encode(index.bootstrap_layer) != bootstrap_layer.digest().digest() {
            return Err(malformed("it was recorded for another bootstrap"));
        }
        let table = Arc::new(index.chunk_table(&location).map_err(Error::Pack)?);
        // The index says all that the store holds, so it is the name.
        let (name, pages) = (format!("pack{}", hex::encode(location.digest)), index.pages() as u32);
        let store = cache.store(Backing::Own, &name, pages, &table)?;
        let frames = Blob::new(store, source, layer.digest().clone(), pages, table);
        let frames = Arc::new(Blob { is_pack: true, ..frames });
        Ok(Self { index, stored_size: layer.size(), frames })
    }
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
    pub fn new(file: PackFile, bootstrap: &Bootstrap) -> Result<Self> {
        let mut placements = vec![Vec::new(); bootstrap.blobs().len()];
        let mut pack_page = 0;
        let mut count = 0;
        for run in &file.index.runs {
            let inode = bootstrap.inode(run.nid.get().into()).map_err(Error::Pack)?;
            if inode.kind != Kind::File || run.bytes().end > blocks(inode.size).saturating_mul(4096)
            {
                return Err(malformed("it holds pages that the image lacks"));
            }
            for start in run.bytes().step_by(PLACEMENT_STEP as usize) {
                let end = run.bytes().end.min(start + PLACEMENT_STEP);
                for extent in inode.extents(start..end).map_err(Error::Pack)? {
                    count += 1;
                    check_limit("the number of its extents", count, MAX_PLACEMENTS)
                        .map_err(Error::Pack)?;
                    placements[extent.blob].push(Placement { pages: extent.pages(), pack_page });
                    pack_page += extent.pages().len() as u32;
                }
            }
        }
        // Files that share a chunk put its pages in the pack twice.
        for of_blob in &mut placements {
            of_blob.sort_by_key(|placement| placement.pages.start);
            let mut covered = 0;
            of_blob.retain_mut(|placement| {
                let overlap = covered.clamp(placement.pages.start, placement.pages.end)
                    - placement.pages.start;
                placement.pages.start += overlap;
                placement.pack_page += overlap;
                covered = covered.max(placement.pages.end);
                !placement.pages.is_empty()
            });
        }
        Ok(Self { file, placements })
    }

    /// Where in the pack a page of one of the image's blobs is.
    pub fn find(&self, blob: usize, page: u32) -> Option<u32> {
        let placement = self.placements_from(blob, page).first()?;
        Some(placement.pack_page + page.checked_sub(placement.pages.start)?)
    }

    /// Waits while the frame with this page is on its way, and returns whether it came.
    pub async fn wait_for(&self, blob: usize, page: u32) -> bool {
        let frames = &self.file.frames;
        let Some(page) = self.find(blob, page) else { return false };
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

    pub fn holds(&self, extent: &Extent) -> bool {
        let pages = extent.pages();
        let mut covered = pages.start;
        for placement in self.placements_from(extent.blob, pages.start) {
            if covered >= pages.end || placement.pages.start > covered {
                break;
            }
            covered = placement.pages.end;
        }
        covered >= pages.end
    }

    fn placements_from(&self, blob: usize, page: u32) -> &[Placement] {
        let placements = &self.placements[blob];
        &placements[placements.partition_point(|placement| placement.pages.end <= page)..]
    }

    /// The frames that hold a page which `blobs` lack.
    pub fn useful_frames(&self, blobs: &[Arc<Blob>]) -> Vec<Span> {
        let frames = &self.file.frames;
        let mut useful = vec![false; frames.table.chunks().len()];
        for (blob, placements) in blobs.iter().zip(&self.placements) {
            for placement in placements
                .iter()
                .filter(|placement| !blob.store.ready().contains(placement.pages.clone()))
            {
                let pages = placement.pack_page..placement.pack_page + placement.pages.len() as u32;
                useful[frames.table.covering(&pages)].fill(true);
            }
        }
        let mut runs = Vec::new();
        for position in (0..useful.len()).filter(|&position| useful[position]) {
            push_joined(&mut runs, position..position + 1);
        }
        runs.into_iter().map(|positions| (frames.clone(), positions)).collect()
    }
}
