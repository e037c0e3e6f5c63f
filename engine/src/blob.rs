//! One blob as an image uses it, and the fetching of its chunks ahead of need.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lazuli_rafs::ChunkTable;
use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use lazuli_registry::oci::Digest;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::lease::Lease;
use super::link::Share;
use super::meter::Meter;
use super::source::Source;
use super::{Error, Result};
use crate::cache::{PageSet, Store};
use crate::flights::Flight;
use crate::priority::Priority;

pub struct Blob {
    pub digest: Digest,
    /// Its uncompressed size.
    pub pages: u32,
    pub table: Arc<ChunkTable>,
    /// Of the chunks in `table`, in the registry.
    pub stored_bytes: u64,
    /// The pages of the chunks in `table`. Other images may have stored more.
    pub used: PageSet,
    pub store: Arc<Store>,
    pub source: Arc<Source>,
    /// What has arrived of it from the registry.
    pub(crate) received_bytes: AtomicU64,
    /// Whether it is a pack, whose store holds each frame compressed at the start of its pages.
    pub is_pack: bool,
    /// The cached table of its frames, which no digest covers.
    pub unchecked_context: Option<PathBuf>,
}

/// Positions in a blob's chunk table.
pub type Span = (Arc<Blob>, Range<usize>);

impl Blob {
    pub fn new(
        store: Arc<Store>,
        source: &Arc<Source>,
        digest: Digest,
        pages: u32,
        table: Arc<ChunkTable>,
    ) -> Self {
        let used = PageSet::new(pages);
        for chunk in table.chunks() {
            used.insert(chunk.pages());
        }
        let frames = table.chunks().chunk_by(|a, b| a.frame == b.frame);
        let stored_bytes = frames.map(|members| u64::from(members[0].frame.stored_size)).sum();
        let cached_pages = used.count() - used.count_outside(store.ready());
        source.cached_bytes.fetch_add(cached_pages * BLOCK_SIZE, Relaxed);
        let source = source.clone();
        Self {
            digest,
            pages,
            table,
            stored_bytes,
            used,
            store,
            source,
            received_bytes: AtomicU64::new(0),
            is_pack: false,
            unchecked_context: None,
        }
    }

    /// Reads ready bytes.
    pub fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64) -> std::io::Result<()> {
        if !self.is_pack {
            return self.store.read_exact_at(buffer, offset);
        }
        let pages = (offset / BLOCK_SIZE) as u32..blocks(offset + buffer.len() as u64) as u32;
        for frame in &self.table.chunks()[self.table.covering(&pages)] {
            let start = u64::from(frame.page) * BLOCK_SIZE;
            let inside = (offset - start) as usize;
            let (part, rest) = buffer.split_at_mut(buffer.len().min(frame.size as usize - inside));
            self.source.decoded.copy(&self.table, frame, inside, part, || {
                let mut stored = vec![0; frame.frame.stored_size as usize];
                self.store.read_exact_at(&mut stored, start).map(|()| stored)
            })?;
            (offset, buffer) = (offset + part.len() as u64, rest);
        }
        Ok(())
    }

    pub fn has(&self, position: usize) -> bool {
        self.store.ready().contains(self.table.chunks()[position].pages())
    }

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
        let budget = &self.source.budget;
        self.store.has_durable(&self.used)
            && self.source.cached_bytes.load(Relaxed) <= budget.limit()
    }

    /// From the first page of these chunks to their last.
    pub(crate) fn pages_of(&self, positions: Range<usize>) -> Range<u32> {
        let chunks = self.table.chunks();
        chunks[positions.start].page..chunks[positions.end - 1].pages().end
    }

    /// What those of these chunks that are missing will take on the disk.
    pub(crate) fn size_in_cache(&self, positions: Range<usize>) -> u64 {
        let size = |position: usize| {
            let chunk = &self.table.chunks()[position];
            let size = if self.is_pack { chunk.frame.stored_size } else { chunk.size };
            u64::from(size).next_multiple_of(BLOCK_SIZE)
        };
        positions.filter(|&position| !self.has(position)).map(size).sum()
    }

    /// Asks the cache for room.
    pub(crate) async fn reserve(&self, bytes: u64) -> bool {
        let Source { budget, cached_bytes, .. } = &*self.source;
        if self.store.data_file().is_some() {
            return budget.reserve(bytes, cached_bytes.load(Relaxed)).await;
        }
        // The kernel cannot be served without its cache, and keeps a reserve of its own.
        budget.spend_in_turn(bytes).await;
        true
    }

    /// Picks the flights that can be relied on: this image's own, and others' until they are overdue.
    pub(crate) fn trusted_flights(&self) -> impl Fn(&Flight) -> bool + use<> {
        let image = self.source.id;
        let overdue = self.source.link.measure(Meter::overdue_after);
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
            if let Some(arrival) = self.arrival(position, |flight| flight.image == self.source.id) {
                _ = arrival.await;
            }
        }
    }

    pub(crate) fn log_if_corrupt(&self, error: &Error) {
        if matches!(error, Error::Corrupt { .. }) {
            self.source.warn(|| crate::describe(error));
        }
    }

    /// Follows a read that has failed for good. The fault may lie in where the chunks were thought to be.
    pub(crate) fn distrust_frames(&self, error: &Error) {
        if let (Error::Corrupt { .. }, Some(path)) = (error, &self.unchecked_context) {
            _ = std::fs::remove_file(path);
        }
    }
}

/// Fetches what is missing of `spans`, in their order and as the link admits it, without waiting for
/// chunks that others are fetching. Takes its place in the link's queue at once.
///
/// A corrupt chunk does not stop the others. Any other failure does.
pub fn prefetch(
    link: &Arc<Share>,
    spans: Vec<Span>,
    priority: Priority,
) -> impl Future<Output = Result<()>> + use<> {
    let place = link.enqueue(priority);
    async move {
        let mut requests = JoinSet::new();
        let mut corruption = Ok(());
        let mut finish = |result: Result<()>| match result {
            Err(error @ Error::Corrupt { .. }) => {
                corruption = Err(error);
                Ok(())
            }
            other => other,
        };
        for (blob, mut wanted) in spans {
            while !wanted.is_empty() {
                if !blob.reserve(0).await {
                    return Err(Error::NoRoom);
                }
                let range_size = place.turn().await;
                let is_trusted = blob.trusted_flights();
                // Fill is dropped as soon as anything else needs the link.
                let will_come = |flight: &Flight| {
                    let lasts = flight
                        .priority
                        .is_some_and(|other| other < Priority::Fill || other == priority);
                    lasts && is_trusted(flight)
                };
                if let Some(lease) =
                    Lease::take(&blob, &mut wanted, priority, range_size, will_come)
                {
                    let fetching = lease.fetch();
                    let blob = blob.clone();
                    requests.spawn(async move {
                        fetching.await.map(drop).inspect_err(|error| blob.log_if_corrupt(error))
                    });
                }
                while let Some(result) = requests.try_join_next() {
                    finish(result?)?;
                }
            }
        }
        drop(place);
        while let Some(result) = requests.join_next().await {
            finish(result?)?;
        }
        corruption
    }
}
