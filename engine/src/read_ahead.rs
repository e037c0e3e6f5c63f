//! Reads ahead of a reader that goes through a file in order.

use std::ops::Range;

/// Requests may overtake each other by this much, and still be one run.
const SLACK: u64 = 256 << 10;

/// When to read ahead, and how far.
#[derive(Debug, Clone)]
pub struct ReadAheadPolicy {
    /// A shorter run is not taken for a sequential read.
    pub min_run: u64,
    /// How much is fetched ahead for each byte that the run has read.
    pub growth: u64,
    /// The least and the most to stay ahead.
    pub distance: Range<u64>,
}

/// What is known of the reads of one file.
#[derive(Debug, Default)]
pub struct ReadAhead {
    run: Range<u64>,
    requested: u64,
}

impl ReadAhead {
    /// While the file is being read in order, gives what to fetch next, which may be nothing yet.
    pub fn observe(
        &mut self,
        bytes: &Range<u64>,
        file_size: u64,
        policy: &ReadAheadPolicy,
    ) -> Option<Range<u64>> {
        if self.run.is_empty() || bytes.start.abs_diff(self.run.end) > SLACK {
            *self = Self { run: bytes.start..bytes.start, requested: 0 };
        }
        self.run.end = self.run.end.max(bytes.end);
        let length = self.run.end - self.run.start;
        if length < policy.min_run {
            return None;
        }
        let distance =
            length.saturating_mul(policy.growth).clamp(policy.distance.start, policy.distance.end);
        let start = self.requested.max(self.run.end);
        let end = file_size.min(self.run.end.saturating_add(distance));
        // Asking in large steps keeps the requests large.
        if end <= start || (end - start < distance / 4 && end < file_size) {
            return Some(start..start);
        }
        self.requested = end;
        Some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 128 << 10;
    const POLICY: ReadAheadPolicy =
        ReadAheadPolicy { min_run: 3 * STEP, growth: 8, distance: 0..8 << 20 };

    fn read(read_ahead: &mut ReadAhead, step: u64) -> Option<Range<u64>> {
        read_ahead.observe(&(step * STEP..(step + 1) * STEP), 1000 * STEP, &POLICY)
    }

    #[test]
    fn a_run_is_fetched_ahead_once_and_to_the_end() {
        let mut read_ahead = ReadAhead::default();
        let mut fetched = POLICY.min_run;
        for step in 0..1000 {
            if let Some(ahead) = read(&mut read_ahead, step).filter(|ahead| !ahead.is_empty()) {
                assert_eq!(ahead.start, fetched);
                fetched = ahead.end;
            }
            assert!(fetched >= (step + 1) * STEP);
        }
        assert_eq!(fetched, 1000 * STEP);
    }

    #[test]
    fn jumps_are_no_run() {
        let mut read_ahead = ReadAhead::default();
        assert!((0..100).all(|step| read(&mut read_ahead, step * 37 % 1000).is_none()));
    }
}
