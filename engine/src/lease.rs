//! The right to fetch some neighbouring chunks, and the one request that fetches, checks and stores them.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use lazuli_rafs::Chunk;

use super::blob::Blob;
use super::{Error, Result};
use crate::cache::Priority;

/// A request reads through this many bytes of chunks that the image does not use, rather than end.
const MAX_GAP: u64 = 128 << 10;

thread_local! {
    static DECODED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Dropping it wakes whoever waits for a chunk that has not landed.
pub struct Lease {
    blob: Arc<Blob>,
    owner: u64,
    priority: Priority,
    /// Positions in the blob's chunk table.
    chunks: Range<usize>,
}

impl Lease {
    /// Takes the first run of missing chunks off `wanted`, up to about `max_bytes` as stored.
    ///
    /// A chunk that is on its way counts as missing only if its priority is `overtakes` or lower.
    pub fn take(
        blob: &Arc<Blob>,
        wanted: &mut Range<usize>,
        priority: Priority,
        overtakes: Priority,
        max_bytes: u64,
    ) -> Option<Self> {
        let chunks = blob.table.chunks();
        let mut flights = blob.store.flights.lock();
        let is_missing = |position: usize| {
            !blob.has(position)
                && flights.priority(chunks[position].page).is_none_or(|flying| flying >= overtakes)
        };
        let mut start = wanted.find(|&position| is_missing(position))?;
        let in_frame_before =
            |position: usize| chunks[position].frame == chunks[position - 1].frame;
        let mut end = start + 1;
        // A batch is fetched whole, so all of it is kept.
        while start > 0 && in_frame_before(start) && is_missing(start - 1) {
            start -= 1;
        }
        let continues = |position: usize| {
            let (frame, reached) =
                (&chunks[position].frame, chunks[position - 1].frame.stored().end);
            position < wanted.end
                && frame.offset.saturating_sub(reached) <= MAX_GAP
                && reached - chunks[start].frame.offset < max_bytes
        };
        while end < chunks.len() && is_missing(end) && (in_frame_before(end) || continues(end)) {
            end += 1;
        }
        wanted.start = end.min(wanted.end);

        let owner = flights.new_owner();
        for chunk in &chunks[start..end] {
            flights.take(chunk.page, owner, priority);
        }
        Some(Self { blob: blob.clone(), owner, priority, chunks: start..end })
    }

    /// Counts against the link's window from this call on. A corrupt chunk does not stop the others.
    pub fn fetch(self) -> impl Future<Output = Result<()>> + Send + 'static {
        let leased = &self.blob.table.chunks()[self.chunks.clone()];
        let range = leased[0].frame.offset..leased[leased.len() - 1].frame.stored().end;
        tracing::debug!(
            "{:?}: fetching {range:?} of {} for page {}",
            self.priority,
            self.blob.digest,
            leased[0].page
        );
        let transfer = self.blob.source.link.begin(self.priority, range.end - range.start);
        async move {
            let (blob, source) = (&self.blob, &self.blob.source);
            let mut download =
                source.download(&blob.digest, range, self.priority, transfer).await?;
            let mut overlap = lazuli_rafs::Overlap::default();
            let (mut position, mut outcome) = (self.chunks.start, Ok(()));
            for members in
                blob.table.chunks()[self.chunks.clone()].chunk_by(|a, b| a.frame == b.frame)
            {
                let frame = &members[0].frame;
                let stored = overlap.complete(frame, download.take(overlap.missing(frame)).await?);
                let positions = position..position + members.len();
                position = positions.end;
                let landed = if self.priority == Priority::Fill {
                    let blob = blob.clone();
                    source
                        .idle
                        .spawn(async move { land(&blob, positions, &stored, Priority::Fill) })
                        .await?
                } else {
                    land(blob, positions, &stored, self.priority)
                };
                match landed {
                    Err(error @ Error::Corrupt { .. }) => outcome = Err(error),
                    other => other?,
                }
            }
            if outcome.is_err() {
                source.repository.forget(&blob.digest);
            }
            outcome
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut flights = self.blob.store.flights.lock();
        for chunk in &self.blob.table.chunks()[self.chunks.clone()] {
            flights.give_up(chunk.page, self.owner);
        }
    }
}

/// Decodes one frame, and stores those of its chunks that match their digests.
pub(crate) fn land(
    blob: &Blob,
    positions: Range<usize>,
    stored: &Bytes,
    priority: Priority,
) -> Result<()> {
    let members = &blob.table.chunks()[positions];
    if blob.is_pack {
        let checked = blob.source.decoded.check(&blob.table, &members[0], stored);
        return keep(blob, &members[0], checked.map(|()| stored.as_ref()), priority);
    }
    DECODED.with_borrow_mut(|scratch| {
        let frame = blob.table.decode(&members[0], stored, scratch);
        let checked = |chunk| frame.clone().and_then(|frame| blob.table.verified(chunk, frame));
        members
            .iter()
            .map(|chunk| keep(blob, chunk, checked(chunk), priority))
            .fold(Ok(()), Result::and)
    })
}

fn keep(
    blob: &Blob,
    chunk: &Chunk,
    checked: lazuli_rafs::Result<&[u8]>,
    priority: Priority,
) -> Result<()> {
    let data = checked.map_err(|source| blob.corrupt(chunk, source))?;
    blob.store.write(chunk.pages(), data, priority)?;
    blob.store.flights.lock().land(chunk.page);
    Ok(())
}
