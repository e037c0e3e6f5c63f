//! Estimates a link's round trip and rate, and from them how much to ask for at a time.

use std::time::Duration;

use tokio::time::Instant;

/// Requests in flight cover this many round trips: one to be sent, two to arrive, one to find more rate.
const WINDOW_ROUND_TRIPS: f64 = 4.0;
/// A server limits each connection, so a window is spread over this many ranges.
const RANGES_PER_WINDOW: u64 = 4;
/// A lower rate is taken for a server that trickles, which must not set what is overdue.
const MIN_BYTES_PER_SECOND: f64 = 1e6;

#[derive(Debug, Clone)]
pub struct Meter {
    round_trip: Option<Duration>,
    bytes_per_second: f64,
    sample: Sample,
}

#[derive(Debug, Clone)]
struct Sample {
    start: Instant,
    bytes: u64,
    /// Whether enough was asked for throughout, so that a low rate is the link's doing.
    saturated: bool,
}

impl Sample {
    fn new(start: Instant) -> Self {
        Self { start, bytes: 0, saturated: true }
    }
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self { round_trip: None, bytes_per_second: 100e6, sample: Sample::new(now) }
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or(Duration::from_millis(30))
    }

    /// The bytes that the link could carry while one request is on its way.
    pub fn round_trip_bytes(&self) -> u64 {
        (self.bytes_per_second * self.round_trip().max(Duration::from_millis(5)).as_secs_f64())
            as u64
    }

    /// How many bytes may be asked for and not yet received.
    pub fn window(&self) -> u64 {
        ((self.round_trip_bytes() as f64 * WINDOW_ROUND_TRIPS) as u64).clamp(512 << 10, 96 << 20)
    }

    pub fn range_size(&self) -> u64 {
        self.window() / RANGES_PER_WINDOW
    }

    /// How long a reader waits for a request that is not its own, before it asks for itself.
    pub fn patience(&self) -> Duration {
        (self.round_trip() * 10).max(Duration::from_millis(500))
    }

    /// After this long, a transfer has had the time for several whole windows.
    pub fn overdue_after(&self) -> Duration {
        let window_time = self.window() as f64 / self.bytes_per_second.max(MIN_BYTES_PER_SECOND);
        self.patience().max(Duration::from_secs_f64(window_time * 4.0))
    }

    /// Follows a faster answer at once, and slower ones reluctantly: they mostly waited in a queue.
    pub fn answered(&mut self, after: Duration) {
        let known = self.round_trip.unwrap_or(after).min(after);
        self.round_trip = Some(known + (after - known).min(known) / 64);
    }

    /// The link had nothing to do until `now`.
    pub fn resume(&mut self, now: Instant) {
        self.sample = Sample { saturated: false, ..Sample::new(now) };
    }

    pub fn received(&mut self, bytes: u64, still_pending: u64, now: Instant) {
        self.sample.bytes += bytes;
        self.sample.saturated &= still_pending >= self.window() / 2;
        let elapsed = now - self.sample.start;
        if elapsed < (self.round_trip() * 2).max(Duration::from_millis(20)) {
            return;
        }
        let rate = self.sample.bytes as f64 / elapsed.as_secs_f64();
        if rate > self.bytes_per_second {
            self.bytes_per_second = rate;
        } else if self.sample.saturated {
            self.bytes_per_second = self.bytes_per_second.midpoint(rate);
        }
        self.sample = Sample::new(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after a second of receiving at `rate`.
    fn settled(rate: u64, round_trip_ms: u64, pending: u64) -> u64 {
        let start = Instant::now();
        let mut meter = Meter::new(start);
        meter.answered(Duration::from_millis(round_trip_ms));
        for ms in 1..=4000 {
            meter.received(rate / 1000, pending, start + Duration::from_millis(ms));
        }
        meter.round_trip_bytes()
    }

    #[test]
    fn the_estimate_follows_fast_and_slow_links() {
        assert!(settled(1_000_000_000, 10, u64::MAX).abs_diff(10_000_000) < 10_000);
        assert!(settled(1_000_000, 100, u64::MAX).abs_diff(100_000) < 1_000);
    }

    #[test]
    fn asking_for_little_does_not_lower_the_estimate() {
        assert_eq!(settled(1_000_000, 100, 0), settled(100_000_000, 100, 0));
    }
}
