//! What predicting one image may cost. The image's author decides how much there is to predict.
//!
//! Prediction that has used up its processor time pauses, and guesses beyond a queue's worth are
//! dropped. Either only makes that image's start slower.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::ready;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// In the long run an image's prediction gets this part of one processor.
const PART_OF_PROCESSOR: u32 = 10;
/// It may work this long ahead of that rate, which is more than a real start needs.
const BURST: Duration = Duration::from_secs(2);
const MAX_QUEUED_SPANS: usize = 1 << 18;

#[derive(Debug)]
pub struct PredictionBudget {
    /// When the work done so far will have been earned.
    earned_at: Mutex<Instant>,
    queued_spans: AtomicUsize,
}

/// Counts a guess's spans until it is dropped.
pub struct QueuedSpans {
    budget: Arc<PredictionBudget>,
    count: usize,
}

impl Default for PredictionBudget {
    fn default() -> Self {
        Self { earned_at: Mutex::new(Instant::now()), queued_spans: AtomicUsize::new(0) }
    }
}

impl PredictionBudget {
    /// How long prediction has to pause.
    fn pause(&self) -> Duration {
        let ahead = self.earned_at.lock().saturating_duration_since(Instant::now());
        ahead.saturating_sub(BURST * PART_OF_PROCESSOR)
    }

    fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = work();
        let mut earned_at = self.earned_at.lock();
        *earned_at = began.max(*earned_at) + began.elapsed() * PART_OF_PROCESSOR;
        result
    }

    /// Does `work` at once, or not at all.
    pub fn spend(&self, work: impl FnOnce()) {
        if self.pause().is_zero() {
            self.charge(work);
        }
    }

    /// Runs `work` within the budget. It must yield between its slow steps.
    pub fn meter<F: Future<Output = ()>>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = ()> + use<F> {
        let budget = self.clone();
        async move {
            let mut work = pin!(work);
            let mut resting = pin!(sleep(Duration::ZERO));
            poll_fn(|context| {
                while let pause = budget.pause()
                    && !pause.is_zero()
                {
                    resting.as_mut().reset(Instant::now() + pause);
                    ready!(resting.as_mut().poll(context));
                }
                budget.charge(|| work.as_mut().poll(context))
            })
            .await;
        }
    }

    /// Gives `None` if too many spans are queued already.
    pub fn queue(self: &Arc<Self>, count: usize) -> Option<QueuedSpans> {
        let before = self.queued_spans.fetch_add(count, Relaxed);
        let queued = QueuedSpans { budget: self.clone(), count };
        (before + count <= MAX_QUEUED_SPANS).then_some(queued)
    }
}

impl Drop for QueuedSpans {
    fn drop(&mut self) {
        self.budget.queued_spans.fetch_sub(self.count, Relaxed);
    }
}
