//! Guesses what an image without a pack will read next.
//!
//! A miss costs a round trip, in which the link could have carried megabytes. So a guess pays
//! even when most of it is wrong.

mod budget;
mod elf;
mod entrypoint;
mod linker;
mod nearby;
mod opening;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lazuli_rafs::{Inode, Kind};
use lazuli_usage::Usage;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

pub use self::budget::PredictionBudget;
use self::linker::Linker;
use self::nearby::Nearby;
use super::image::Image;
use crate::blob::{Span, stored_size};
use crate::fetch::meter::Meter;
use crate::fetch::prefetch::prefetch;
use crate::fetch::priority::Priority;
use crate::file_index::FileRead;
use crate::read_ahead::{ReadAhead, ReadAheadPolicy};

/// Guesses beyond this many wait so long that they no longer help.
const MAX_TASKS: usize = 4096;

/// Files that would have to shrink more than this are not looked at chunk by chunk.
pub(super) const MAX_COMPRESSION: u64 = 16;

/// Shorter runs are mostly the kernel's own read-around.
const MIN_RUN: u64 = 384 << 10;
/// How much is fetched ahead for each byte that a run has read.
const GROWTH: u64 = 8;
/// The most to stay ahead, in windows of the link. Compressed data needs several to fill one.
const MAX_WINDOWS_AHEAD: u64 = 8;

const SLOW_LOOKUP: Duration = Duration::from_micros(100);

pub struct Predictor {
    image: Arc<Image>,
    linker: Arc<Linker>,
    state: Mutex<State>,
}

struct State {
    nearby: Nearby,
    /// By nid.
    large: HashMap<u64, LargeFile>,
    tasks: JoinSet<()>,
}

/// What is known of the reads of one large file of data.
#[derive(Default)]
struct LargeFile {
    read_ahead: ReadAhead,
    misses: u64,
}

impl LargeFile {
    fn observe(
        &mut self,
        image: &Image,
        read: &FileRead,
        missed: bool,
        meter: &Meter,
    ) -> Option<(Vec<Span>, Priority)> {
        let nid = read.file.nid;
        let policy = ReadAheadPolicy {
            min_run: MIN_RUN,
            growth: GROWTH,
            distance: 0..meter.window() * MAX_WINDOWS_AHEAD,
        };
        if let Some(ahead) = self.read_ahead.observe(&read.bytes, read.file.size, &policy) {
            return Some((image.missing_spans(nid, [ahead]), Priority::ReadAhead));
        }
        self.misses += u64::from(missed);
        // Once scattered misses have cost a third of what the whole file would, more are likely to come.
        let affordable = self.misses * meter.round_trip_bytes() * 3;
        let may_fit = missed && self.misses > 1 && read.file.size / MAX_COMPRESSION <= affordable;
        let rest = may_fit
            .then(|| image.missing_spans(nid, [read.bytes.end..u64::MAX, 0..read.bytes.start]))?;
        (stored_size(&rest) <= affordable).then_some((rest, Priority::Nearby))
    }
}

impl Predictor {
    pub fn new(image: Arc<Image>) -> Self {
        let state =
            State { nearby: Nearby::new(&image), large: HashMap::new(), tasks: JoinSet::new() };
        Self { linker: Linker::new(image.clone()), image, state: Mutex::new(state) }
    }

    /// Fetches what most starts read, before this one has read anything.
    pub fn expect_start(&self) {
        let image = self.image.clone();
        let budget = &self.image.prediction;
        let tasks = &mut self.state.lock().tasks;
        tasks.spawn(budget.meter(self.linker.clone().load_entrypoint()));
        tasks.spawn(budget.meter(async move { opening::fetch(&image).await }));
    }

    /// Takes a read, and fetches what it suggests.
    pub fn observe(&self, read: &FileRead, missed: bool) {
        self.image.prediction.spend(|| self.guess_from(read, missed));
    }

    fn guess_from(&self, read: &FileRead, missed: bool) {
        let image = &self.image;
        let share = &self.image.fetcher.share;
        let meter = &share.measure(Meter::clone);
        let State { nearby, large, tasks } = &mut *self.state.lock();
        while tasks.try_join_next().is_some() {}
        if tasks.len() >= MAX_TASKS {
            return;
        }

        if matches!(read.file.usage, Usage::Library | Usage::Program)
            && let Some(work) = self.linker.observe(read)
        {
            tasks.spawn(image.prediction.meter(work));
        }
        if self.linker.foresees(read) {
            return;
        }
        // What a library needs is the loader's to say. Its long runs end with its tables.
        let is_data = read.file.is_large() && !self.linker.has_loaded(read.file.nid);
        let ahead = is_data
            .then(|| large.entry(read.file.nid).or_default().observe(image, read, missed, meter))
            .flatten();
        let (spans, priority) = ahead.unwrap_or_else(|| {
            (nearby.observe(image, read, missed, meter.round_trip_bytes()), Priority::Nearby)
        });
        if !spans.is_empty() {
            tasks.spawn(guess(image, spans, priority));
        }
    }
}

/// A guess that fails costs nothing: a reader who wants those chunks fetches them itself.
fn guess(image: &Image, spans: Vec<Span>, priority: Priority) -> impl Future<Output = ()> + use<> {
    let queued = image.prediction.queue(spans.len()).filter(|_| !spans.is_empty());
    let fetching = queued.map(|queued| (prefetch(&image.fetcher.share, spans, priority), queued));
    async move {
        if let Some((fetching, _queued)) = fetching {
            _ = fetching.await;
        }
    }
}

/// The regular file at `path`. Links can make a lookup slow, so other tasks may run after one that was.
async fn look_up<'a>(image: &'a Image, path: &[u8]) -> Option<Inode<'a>> {
    let began = Instant::now();
    let found = image.bootstrap.resolve(path, true).ok();
    if began.elapsed() > SLOW_LOOKUP {
        tokio::task::yield_now().await;
    }
    tokio::task::coop::consume_budget().await;
    found.filter(|inode| inode.kind == Kind::File)
}
