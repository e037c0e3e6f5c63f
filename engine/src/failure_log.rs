//! Logs one mount's failed reads at a bounded rate.

use std::time::{Duration, Instant};

use lazuli_registry::Reference;
use parking_lot::Mutex;

use crate::describe;

/// At most this many failures are logged in each [`PERIOD`].
const LINES_PER_PERIOD: u32 = 5;
const PERIOD: Duration = Duration::from_secs(60);

/// A reader gets only EIO, so the cause goes to the log. But a program may retry in a tight loop.
pub struct FailureLog {
    image: Reference,
    period: Mutex<Period>,
}

struct Period {
    start: Instant,
    logged: u32,
    left_out: u64,
}

impl Period {
    fn new() -> Self {
        Self { start: Instant::now(), logged: 0, left_out: 0 }
    }
}

impl FailureLog {
    /// Each line names `image`.
    pub fn new(image: Reference) -> Self {
        Self { image, period: Mutex::new(Period::new()) }
    }

    /// Logs the failure, or counts it if this period has had its lines.
    pub fn report(&self, error: &(dyn std::error::Error + 'static)) {
        let mut period = self.period.lock();
        if period.start.elapsed() >= PERIOD {
            self.report_left_out(&period);
            *period = Period::new();
        }
        if period.logged == LINES_PER_PERIOD {
            period.left_out += 1;
            return;
        }
        period.logged += 1;
        tracing::error!(image = %self.image, "a read failed: {}", describe(error));
    }

    fn report_left_out(&self, period: &Period) {
        if period.left_out > 0 {
            let count = period.left_out;
            tracing::error!(image = %self.image, "{count} more reads failed, and were not logged");
        }
    }
}

impl Drop for FailureLog {
    fn drop(&mut self) {
        self.report_left_out(&self.period.lock());
    }
}
