//! The right to fetch some neighbouring chunks, and the one request that fetches, checks and stores them.
//!
//! Frames of an indexed gzip layer also need their windows, which a second request brings meanwhile.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::{Frame, Overlap, layer_index};

use crate::blob::Blob;
use crate::fetch::fetcher::Download;
use crate::fetch::flights::Flight;
use crate::fetch::priority::Priority;
use crate::fetch::scheduler::Transfer;
use crate::fetch::windows::{WindowRange, Windows};
use crate::{Error, Result};

/// A request reads through this many bytes of chunks that the image does not use, rather than end.
const MAX_GAP: u64 = 128 << 10;
/// Frames may decode to a thousand times their size, so a request is bounded in that size too.
const MAX_DECODED_SIZE: u64 = 128 << 20;
/// Frames that have arrived together are decoded in one job, up to this size.
const MAX_BATCH_SIZE: u64 = 512 << 10;

/// Dropping it wakes whoever waits for a chunk that has not arrived.
pub struct Lease {
    blob: Arc<Blob>,
    flight: u64,
    priority: Priority,
    /// Positions in the blob's chunk table.
    chunks: Range<usize>,
    /// The chunks that a reader waits for, which it gets even if the cache has no room for them.
    awaited: Range<usize>,
    windows: WindowRange,
}

/// Checked chunks that the cache did not take, by their positions.
pub type UncachedChunks = Vec<(usize, Vec<u8>)>;

/// Frames as they are stored, each after its window and with the positions of its chunks.
type Batch = Vec<(Range<usize>, Bytes)>;

/// What it takes to decode a frame. A false table may give one far more stored bytes than decoded ones.
fn work_size(frame: &Frame) -> u64 {
    frame.decoded_size.max(frame.stored_size).into()
}

impl Lease {
    /// Takes the first run of missing chunks off `wanted`, up to about `max_bytes` as stored.
    ///
    /// A chunk is not missing while it is on a flight that `is_worth_waiting_for`.
    pub fn take(
        blob: &Arc<Blob>,
        wanted: &mut Range<usize>,
        priority: Priority,
        max_bytes: u64,
        is_worth_waiting_for: impl Fn(&Flight) -> bool,
    ) -> Option<Self> {
        let chunks = blob.table.chunks();
        let awaited = if priority == Priority::Demand { wanted.clone() } else { 0..0 };
        let mut flights = blob.store.flights().lock();
        let coming = Vec::from_iter(flights.iter().filter(|flight| is_worth_waiting_for(flight)));
        let is_missing = |position: usize| {
            let page = chunks[position].page;
            !blob.has(position) && !coming.iter().any(|flight| flight.pages.contains(&page))
        };
        let mut start = wanted.find(|&position| is_missing(position))?;
        let in_frame_before =
            |position: usize| chunks[position].frame == chunks[position - 1].frame;
        let mut end = start + 1;
        // Any number of chunks may name the same bytes of a frame, so chunks count and not frames.
        let size_of = |position: usize| blob.size_in_cache(position..position + 1);
        let mut written_size = size_of(start);
        // A frame is fetched whole, so all of it is kept.
        while start > 0
            && in_frame_before(start)
            && is_missing(start - 1)
            && written_size < MAX_DECODED_SIZE
        {
            start -= 1;
            written_size += size_of(start);
        }
        let mut decoded_size = work_size(&chunks[start].frame);
        let mut windows = WindowRange::of(&chunks[start].frame);
        while end < chunks.len() && is_missing(end) && written_size < MAX_DECODED_SIZE {
            if !in_frame_before(end) {
                let frame = &chunks[end].frame;
                let reached = chunks[end - 1].frame.stored().end;
                decoded_size += work_size(frame);
                let continues = end < wanted.end
                    && frame.offset.saturating_sub(reached) <= MAX_GAP
                    && reached - chunks[start].frame.offset < max_bytes
                    && decoded_size <= MAX_DECODED_SIZE;
                if !continues || !windows.try_add(frame) {
                    break;
                }
            }
            written_size += size_of(end);
            end += 1;
        }
        wanted.start = end.min(wanted.end);
        let flight = flights.begin(blob.fetcher.id, Some(priority), blob.pages_of(start..end));
        Some(Self { blob: blob.clone(), flight, priority, chunks: start..end, awaited, windows })
    }

    /// Counts against the link's window from this call on. A corrupt chunk does not stop the others.
    pub fn fetch(self) -> impl Future<Output = Result<UncachedChunks>> + Send + 'static {
        let leased = &self.blob.table.chunks()[self.chunks.clone()];
        let range = leased[0].frame.offset..leased[leased.len() - 1].frame.stored().end;
        tracing::debug!(
            "{:?}: fetching {range:?} of {} for page {}",
            self.priority,
            self.blob.digest,
            leased[0].page
        );
        let size = range.end - range.start + self.windows.size();
        let transfer = self.blob.fetcher.share.begin(self.priority, size);
        Arc::new(self).download(range, transfer)
    }

    /// Asks for a range of [`Frame::stored`]. Returns the answer, and the offset that its blob starts at.
    async fn request<'a>(
        &'a self,
        range: Range<u64>,
        transfer: &'a Transfer,
    ) -> Result<(Download<'a>, u64)> {
        let Blob { fetcher, digest, index, .. } = &*self.blob;
        let (digest, range, origin) = match index.as_ref().zip(layer_index::in_index(&range)) {
            Some((index, range)) => (&index.digest, range, layer_index::INDEX_START),
            None => (digest, range, 0),
        };
        Ok((fetcher.download(digest, range, self.priority, transfer).await?, origin))
    }

    async fn download(
        self: Arc<Self>,
        range: Range<u64>,
        transfer: Transfer,
    ) -> Result<UncachedChunks> {
        let Blob { fetcher, digest, table, index, .. } = &*self.blob;
        let windows = Windows::fetch(&self.blob, &self.windows, self.priority, &transfer);
        let ((mut download, origin), windows) =
            tokio::try_join!(biased; self.request(range, &transfer), windows)?;
        let mut frames =
            table.chunks()[self.chunks.clone()].chunk_by(|a, b| a.frame == b.frame).peekable();
        let mut overlap = Overlap::default();
        let mut position = self.chunks.start;
        let mut outcome = Ok(UncachedChunks::new());
        while frames.peek().is_some() {
            let mut batch = Batch::new();
            let mut decoded_size = 0;
            while let Some(members) = frames.next_if(|members| {
                let has_arrived = download.has_reached(members[0].frame.stored().end - origin);
                batch.is_empty() || (has_arrived && decoded_size < MAX_BATCH_SIZE)
            }) {
                let frame = &members[0].frame;
                let missing = overlap.missing(frame);
                let missing = download.take(missing.start - origin..missing.end - origin).await?;
                let stored = windows.prepend(frame, overlap.complete(frame, missing));
                self.blob.received_bytes.fetch_add(stored.len() as u64, Relaxed);
                batch.push((position..position + members.len(), stored));
                position += members.len();
                decoded_size += work_size(frame).max(BLOCK_SIZE);
            }
            match (self.clone().store(batch).await, &mut outcome) {
                (Ok(more), Ok(uncached)) => uncached.extend(more),
                (Ok(_), Err(_)) => {}
                (Err(error @ Error::Corrupt { .. }), _) => outcome = Err(error),
                (Err(error), _) => return Err(error),
            }
        }
        if outcome.is_err() {
            fetcher.forget(digest);
            if let Some(index) = index {
                fetcher.forget(&index.digest);
            }
        }
        outcome
    }

    /// Has a worker decode, check and write the frames, and then wakes their readers.
    async fn store(self: Arc<Self>, batch: Batch) -> Result<UncachedChunks> {
        let blob = self.blob.clone();
        let size = batch.iter().map(|(positions, _)| blob.size_in_cache(positions.clone())).sum();
        let reservation = blob.reserve(size).await;
        let has_room = reservation.is_some();
        if !has_room && self.priority != Priority::Demand {
            return Err(Error::NoRoom);
        }
        blob.fetcher.cached_bytes.fetch_add(if has_room { size } else { 0 }, Relaxed);
        let priority = self.priority;
        let job = move || {
            let blob = &self.blob;
            blob.store.replace_if_cut();
            let mut uncached = UncachedChunks::new();
            let mut outcome = Ok(());
            for (positions, stored) in &batch {
                let mut keep =
                    |position, data: &[u8]| self.keep(position, data, has_room, &mut uncached);
                outcome =
                    outcome.and(blob.encoding.check(blob, positions.clone(), stored, &mut keep));
            }
            blob.store.commit();
            drop(reservation);
            let done =
                batch.last().map_or(0, |(positions, _)| blob.pages_of(positions.clone()).end);
            blob.store.flights().lock().advance(self.flight, done);
            outcome.map(|()| uncached)
        };
        blob.fetcher.decoders.run(priority, job).await?
    }

    /// Writes a checked chunk to the cache, or else sets it aside for its reader.
    fn keep(
        &self,
        position: usize,
        data: &[u8],
        has_room: bool,
        uncached: &mut UncachedChunks,
    ) -> Result<()> {
        let Blob { store, table, .. } = &*self.blob;
        if self.blob.has(position) {
            return Ok(());
        }
        // Nothing is predicted from what the fill brings.
        let write =
            || store.write(&table.chunks()[position], data, self.priority != Priority::Fill);
        match has_room.then(write) {
            Some(Ok(())) => {}
            Some(Err(error)) if self.priority != Priority::Demand => {
                return Err(crate::cache::at(store.path())(error).into());
            }
            _ if self.awaited.contains(&position) => uncached.push((position, data.to_vec())),
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.blob.store.flights().lock().end(self.flight);
    }
}
