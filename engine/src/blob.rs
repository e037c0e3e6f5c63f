//! One blob as an image uses it: its chunks, its store, and which chunks are on their way.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::{Chunk, ChunkTable, LayerIndex};
use lazuli_registry::oci::Digest;
use tokio::sync::oneshot;

use crate::Error;
use crate::cache::{BlobStore, PageSet, Reservation};
use crate::encoding::{Decompressed, Encoding};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::flights::Flight;
use crate::fetch::meter::Meter;

/// Readers stop waiting for a stream of which nothing has arrived for this long.
const STREAM_PATIENCE: Duration = Duration::from_secs(3);

/// Images that share a blob each have one of these, and share only its store.
pub struct Blob {
    pub digest: Digest,
    /// Its uncompressed size.
    pub pages: u32,
    pub table: Arc<ChunkTable>,
    /// The size in the registry of the chunks in `table`.
    pub stored_bytes: u64,
    /// The pages of the chunks in `table`. Other images may have stored more.
    pub used: PageSet,
    pub store: Arc<BlobStore>,
    pub fetcher: Arc<Fetcher>,
    pub(crate) encoding: Box<dyn Encoding>,
    /// How much of it has arrived from the registry.
    pub(crate) received_bytes: AtomicU64,
    /// The cached table of its frames, which no digest covers.
    pub(crate) unchecked_context: Option<PathBuf>,
    /// Present if the blob is an ordinary layer in the form of [`lazuli_rafs::layer_index`].
    pub(crate) index: Option<IndexBlob>,
}

/// The blob that holds a layer's windows, and the chunks that cannot be read from the layer.
pub(crate) struct IndexBlob {
    pub digest: Digest,
    pub windows_offset: u64,
}

impl IndexBlob {
    pub fn new(index: &LayerIndex) -> lazuli_image::Result<Self> {
        let digest = lazuli_image::blob_digest(&index.id)?;
        Ok(Self { digest, windows_offset: index.windows_offset })
    }
}

/// Positions in a blob's chunk table.
pub type Span = (Arc<Blob>, Range<usize>);

/// What these chunks take in the registry.
pub fn stored_size(spans: &[Span]) -> u64 {
    spans
        .iter()
        .map(|(blob, positions)| size_of_frames(&blob.table.chunks()[positions.clone()]))
        .sum()
}

/// Frames in a layer overlap, and what they share is fetched once.
fn size_of_frames(chunks: &[Chunk]) -> u64 {
    let mut size = 0;
    let mut reached = 0;
    for stored in chunks.iter().map(|chunk| chunk.frame.stored()) {
        size += stored.end - stored.start.max(reached);
        reached = stored.end;
    }
    size
}

impl Blob {
    pub(crate) fn new(
        store: Arc<BlobStore>,
        fetcher: &Arc<Fetcher>,
        digest: Digest,
        pages: u32,
        table: Arc<ChunkTable>,
    ) -> Self {
        let used = PageSet::new(pages);
        for chunk in table.chunks() {
            used.insert(chunk.pages());
        }
        let stored_bytes = size_of_frames(table.chunks());
        let cached_pages = used.count() - used.count_outside(store.ready());
        fetcher.cached_bytes.fetch_add(cached_pages * BLOCK_SIZE, Relaxed);
        Self {
            digest,
            pages,
            table,
            stored_bytes,
            used,
            store,
            fetcher: fetcher.clone(),
            encoding: Box::new(Decompressed),
            received_bytes: AtomicU64::new(0),
            unchecked_context: None,
            index: None,
        }
    }

    /// Reads ready bytes.
    pub(crate) fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.encoding.read_exact_at(self, buffer, offset)
    }

    /// Whether the chunk at this position is ready.
    pub fn has(&self, position: usize) -> bool {
        self.store.ready().contains(self.table.chunks()[position].pages())
    }

    /// All of its chunks.
    pub fn whole(self: &Arc<Self>) -> Span {
        (self.clone(), 0..self.table.chunks().len())
    }

    /// How many of the bytes that the image uses are cached, and how many it uses.
    pub fn cached_bytes(&self) -> (u64, u64) {
        let used = self.used.count();
        ((used - self.used.count_outside(self.store.ready())) * BLOCK_SIZE, used * BLOCK_SIZE)
    }

    /// Whether the kernel may read the cache file directly. The daemon may then exit, so it must
    /// have nothing left to evict once the mount ends.
    pub fn is_complete(&self) -> bool {
        let budget = &self.fetcher.budget;
        self.store.has_durable(&self.used)
            && self.fetcher.cached_bytes.load(Relaxed) <= budget.limit()
    }

    /// From the first page of these chunks to their last.
    pub(crate) fn pages_of(&self, positions: Range<usize>) -> Range<u32> {
        let chunks = self.table.chunks();
        chunks[positions.start].page..chunks[positions.end - 1].pages().end
    }

    /// What those of these chunks that are missing will take on the disk.
    pub(crate) fn size_in_cache(&self, positions: Range<usize>) -> u64 {
        let size = |position: usize| {
            let size = self.encoding.size_in_cache(&self.table.chunks()[position]);
            u64::from(size).next_multiple_of(BLOCK_SIZE)
        };
        positions.filter(|&position| !self.has(position)).map(size).sum()
    }

    /// Asks the cache for room.
    pub(crate) async fn reserve(&self, bytes: u64) -> Option<Reservation> {
        let Fetcher { budget, cached_bytes, .. } = &*self.fetcher;
        if self.store.data_file().is_some() {
            return budget.reserve(bytes, cached_bytes.load(Relaxed)).await;
        }
        // The kernel cannot be served without its cache, and keeps a reserve of its own.
        budget.spend_in_turn(bytes).await;
        Some(Reservation::default())
    }

    /// Picks the flights that can be relied on: this image's own, and others' until they are overdue.
    pub(crate) fn trusted_flights(&self) -> impl Fn(&Flight) -> bool + use<> {
        let image = self.fetcher.id;
        let overdue = self.fetcher.share.measure(Meter::overdue_after);
        move |flight| {
            flight.image == image || (flight.priority.is_some() && flight.began.elapsed() < overdue)
        }
    }

    /// Whether any of these chunks is neither ready nor on a flight that `counts`.
    pub(crate) fn lacks(&self, positions: Range<usize>, counts: impl Fn(&Flight) -> bool) -> bool {
        let flights = self.store.flights().lock();
        positions.filter(|&position| !self.has(position)).any(|position| {
            let page = self.table.chunks()[position].page;
            !flights.iter().any(|flight| flight.pages.contains(&page) && counts(flight))
        })
    }

    /// If a missing chunk is on a flight that `counts`, resolves once it has come or was given up.
    pub(crate) fn arrival(
        &self,
        position: usize,
        counts: impl Fn(&Flight) -> bool,
    ) -> Option<oneshot::Receiver<()>> {
        let page = self.table.chunks()[position].page;
        let mut flights = self.store.flights().lock();
        let is_coming = flights.iter().any(|flight| flight.pages.contains(&page) && counts(flight));
        is_coming.then(|| flights.wait(page))
    }

    /// Waits for those of these chunks that the image itself is fetching.
    pub(crate) async fn own_arrivals(&self, positions: Range<usize>) {
        for position in positions.filter(|&position| !self.has(position)) {
            if let Some(arrival) = self.arrival(position, |flight| flight.image == self.fetcher.id)
            {
                _ = arrival.await;
            }
        }
    }

    /// Waits while the chunk with this page is on its way and the blob keeps arriving. Returns
    /// whether it came.
    pub(crate) async fn wait_for_stream(&self, page: u32) -> bool {
        let position = self.table.covering(&(page..page + 1)).start;
        while !self.has(position) {
            let Some(arrival) = self.arrival(position, self.trusted_flights()) else { break };
            let received = self.received_bytes.load(Relaxed);
            let is_late = tokio::time::timeout(STREAM_PATIENCE, arrival).await.is_err();
            if is_late && self.received_bytes.load(Relaxed) == received {
                break;
            }
        }
        self.has(position)
    }

    pub(crate) fn log_if_corrupt(&self, error: &Error) {
        if matches!(error, Error::Corrupt { .. }) {
            self.fetcher.warn(|| crate::describe(error));
        }
    }

    /// Follows a read that has failed for good. The fault may lie in where the chunks were thought to be.
    pub(crate) fn distrust_frames(&self, error: &Error) {
        if let (Error::Corrupt { .. }, Some(path)) = (error, &self.unchecked_context) {
            _ = std::fs::remove_file(path);
        }
    }
}
