//! The windows that one request's frames of an indexed gzip layer need, fetched in one range.
//!
//! They are not cached: a frame's chunks are all kept, so its window is needed once.

use std::ops::Range;

use bytes::Bytes;
use lazuli_rafs::Frame;

use crate::Result;
use crate::blob::Blob;
use crate::fetch::priority::Priority;
use crate::fetch::scheduler::Transfer;

/// No frame is decoded before all windows have come, and they are held until the request ends.
const MAX_SIZE: u64 = 512 << 10;

/// Where the windows of some neighbouring frames lie, if they have any.
pub struct WindowRange(Option<Range<u64>>);

/// The bytes of a [`WindowRange`].
#[derive(Default)]
pub struct Windows {
    start: u64,
    bytes: Bytes,
}

impl WindowRange {
    /// The window of a request's first frame.
    pub fn of(frame: &Frame) -> Self {
        Self(frame.window())
    }

    /// Adds the next frame's window, unless the range would grow too long.
    pub fn try_add(&mut self, frame: &Frame) -> bool {
        let Some(window) = frame.window() else { return true };
        let start = self.0.as_ref().map_or(window.start, |range| range.start);
        let fits = window.end - start <= MAX_SIZE;
        if fits {
            self.0 = Some(start..window.end);
        }
        fits
    }

    /// How many bytes it takes on the link.
    pub fn size(&self) -> u64 {
        self.0.as_ref().map_or(0, |range| range.end - range.start)
    }
}

impl Windows {
    /// Fetches `range` from the blob's index, as a part of `transfer`. An empty one takes no request.
    pub async fn fetch(
        blob: &Blob,
        range: &WindowRange,
        priority: Priority,
        transfer: &Transfer,
    ) -> Result<Self> {
        let (Some(index), Some(range)) = (&blob.index, &range.0) else {
            return Ok(Self::default());
        };
        let stored = index.windows_offset + range.start..index.windows_offset + range.end;
        let download = blob.fetcher.download(&index.digest, stored.clone(), priority, transfer);
        Ok(Self { start: range.start, bytes: download.await?.take(stored).await? })
    }

    /// Puts a frame's window before its `stored` bytes, as its decoder expects.
    pub fn prepend(&self, frame: &Frame, stored: Bytes) -> Bytes {
        let Some(window) = frame.window() else { return stored };
        let window = (window.start - self.start) as usize..(window.end - self.start) as usize;
        [&self.bytes[window], &stored].concat().into()
    }
}
