//! Reads ahead of a reader that goes through a file in order.

use std::ops::Range;

use crate::file_index::FileRead;

/// Shorter runs are mostly the kernel's own read-around.
const MIN_RUN: u64 = 384 << 10;
/// The kernel's requests may overtake each other by this much.
const SLACK: u64 = 256 << 10;
/// How much is fetched ahead for each byte that the run has read.
const GROWTH: u64 = 8;
/// The most to stay ahead, in windows of the link. Compressed data needs several to fill one.
const MAX_WINDOWS_AHEAD: u64 = 8;

#[derive(Debug, Default)]
pub struct Sequential {
    run: Range<u64>,
    requested: u64,
}

impl Sequential {
    /// While the file is being read in order, gives what to fetch next, which may be nothing yet.
    pub fn observe(&mut self, read: &FileRead, window: u64) -> Option<Range<u64>> {
        let bytes = &read.bytes;
        if self.run.is_empty() || bytes.start.abs_diff(self.run.end) > SLACK {
            *self = Self { run: bytes.start..bytes.start, requested: 0 };
        }
        self.run.end = self.run.end.max(bytes.end);
        let length = self.run.end - self.run.start;
        if length < MIN_RUN {
            return None;
        }
        let distance = (length * GROWTH).min(window * MAX_WINDOWS_AHEAD);
        let (start, end) =
            (self.requested.max(self.run.end), read.file.size.min(self.run.end + distance));
        // Asking in large steps keeps the requests large.
        if end <= start || (end - start < distance / 4 && end < read.file.size) {
            return Some(start..start);
        }
        self.requested = end;
        Some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use lazuli_usage::Usage;

    use super::*;
    use crate::file_index::File;

    const STEP: u64 = 128 << 10;

    fn read(start: u64) -> FileRead {
        FileRead {
            file: File { nid: 1, size: 1000 * STEP, usage: Usage::Data, blob: 0 },
            bytes: start * STEP..(start + 1) * STEP,
        }
    }

    #[test]
    fn a_run_is_fetched_ahead_once_and_to_the_end() {
        let (mut sequential, mut fetched) = (Sequential::default(), MIN_RUN);
        for step in 0..1000 {
            if let Some(ahead) =
                sequential.observe(&read(step), 1 << 20).filter(|ahead| !ahead.is_empty())
            {
                assert_eq!(ahead.start, fetched);
                fetched = ahead.end;
            }
            assert!(fetched >= (step + 1) * STEP);
        }
        assert_eq!(fetched, 1000 * STEP);
    }

    #[test]
    fn jumps_are_no_run() {
        let mut sequential = Sequential::default();
        assert!(
            (0..100).all(|step| sequential.observe(&read(step * 37 % 1000), 1 << 20).is_none())
        );
    }
}
