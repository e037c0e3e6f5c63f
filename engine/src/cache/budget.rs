//! Keeps the cache within its limit, and out of the disk's reserve.
//!
//! Writers count their bytes here. Near the limit they wake the evictor, a thread that calls
//! [`Cache::trim`], and nearer still they wait for its pass. What is in use may exceed the limit,
//! because a reader matters more. The reserve is firm: past it, chunks are not cached.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::disk::Disk;
use super::inventory::{Class, touch};
use super::kernel::Device;
use super::{Cache, CacheEntry, Error, Limit};

/// These are in percent of the limit. The rest is for writes that are under way.
const EVICT_TO: u64 = 80;
const WAKE_AT: u64 = 90;
const WAIT_AT: u64 = 95;
/// Manifests, configs, tags and traces are small and hard to do without, so they are evicted
/// last unless they take more than this many percent.
const DOCUMENTS_SHARE: u64 = 5;
/// If what is in use exceeds the limit, a pass is due after this part of it, or this many bytes.
const PART_BETWEEN_PASSES: u64 = 40;
const MIN_BETWEEN_PASSES: u64 = 256 << 10;
/// A writer goes on without the evictor after this long.
const MAX_WAIT_FOR_PASS: Duration = Duration::from_secs(5);
/// A disk that is still full this soon after a pass has nothing left to evict.
const PAUSE_WHEN_FULL: Duration = Duration::from_secs(1);

/// The cache's size against its limit.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct CacheUsage {
    pub limit: u64,
    /// As last measured, plus what was written since.
    pub bytes: u64,
    pub evicted_bytes: u64,
}

#[derive(Debug)]
pub struct CacheBudget {
    folder: PathBuf,
    /// Missing while there is no evictor.
    state: Mutex<Option<State>>,
    pass_is_due: Condvar,
    passes: watch::Sender<u64>,
    /// The bytes in files without a name, which a scan of the folder does not find.
    unnamed_bytes: AtomicU64,
    /// The sum of all [`Reservation`]s.
    unwritten_bytes: Arc<AtomicU64>,
}

/// Room on the disk for bytes that it does not show as used yet. Drop it once they are written.
#[derive(Debug, Default)]
pub struct Reservation {
    unwritten_bytes: Arc<AtomicU64>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.unwritten_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[derive(Debug, Default)]
struct State {
    usage: CacheUsage,
    wake_at: u64,
    wait_at: u64,
    is_due: bool,
    /// Whether a pin was dropped since the last pass began.
    was_unpinned: bool,
    found_full: Option<Instant>,
}

fn percent(of: u64, share: u64) -> u64 {
    of / 100 * share
}

impl CacheBudget {
    pub(super) fn new(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            state: Mutex::default(),
            pass_is_due: Condvar::new(),
            passes: watch::Sender::new(0),
            unnamed_bytes: AtomicU64::new(0),
            unwritten_bytes: Arc::default(),
        }
    }

    /// Asks for room for `bytes` more of an image that has `held` bytes cached, and counts them.
    pub(crate) async fn reserve(&self, bytes: u64, held: u64) -> Option<Reservation> {
        let mut reservation = self.find_room(bytes, held);
        if reservation.is_none() && self.make_room().await {
            reservation = self.find_room(bytes, held);
        }
        if reservation.is_some() {
            self.spend_in_turn(bytes).await;
        }
        reservation
    }

    /// An image that alone exceeds the limit stops a second reserve early, which leaves the
    /// other images some room.
    fn find_room(&self, bytes: u64, held: u64) -> Option<Reservation> {
        let unwritten = self.unwritten_bytes.fetch_add(bytes, Relaxed) + bytes;
        let reservation = Reservation { unwritten_bytes: self.unwritten_bytes.clone(), bytes };
        let disk = Disk::of(&self.folder);
        let for_others = if held > self.limit() { disk.reserve() } else { 0 };
        (disk.room() > unwritten + for_others).then_some(reservation)
    }

    /// Counts bytes that are about to be written, after the evictor's pass if they are near the limit.
    pub(crate) async fn spend_in_turn(&self, bytes: u64) {
        let is_near = |state: &State| state.usage.bytes + bytes > state.wait_at;
        if self.state.lock().as_ref().is_some_and(is_near) {
            self.wait_for_pass().await;
        }
        self.spend(bytes);
    }

    /// Counts bytes without waiting.
    pub(super) fn spend(&self, bytes: u64) {
        if let Some(state) = &mut *self.state.lock() {
            state.usage.bytes += bytes;
            if state.usage.bytes > state.wake_at {
                self.wake_evictor(state);
            }
        }
    }

    pub(super) fn refund(&self, bytes: u64) {
        if let Some(State { usage, .. }) = &mut *self.state.lock() {
            usage.bytes = usage.bytes.saturating_sub(bytes);
        }
    }

    /// Counts more bytes of an unnamed file that has `held` already, if there is room for them.
    pub(super) fn reserve_unnamed(&self, bytes: u64, held: u64) -> bool {
        let fits = self.find_room(bytes, held).is_some();
        if fits {
            self.unnamed_bytes.fetch_add(bytes, Relaxed);
            self.spend(bytes);
        }
        fits
    }

    pub(super) fn refund_unnamed(&self, bytes: u64) {
        self.unnamed_bytes.fetch_sub(bytes, Relaxed);
        self.refund(bytes);
    }

    pub(super) fn unnamed_bytes(&self) -> u64 {
        self.unnamed_bytes.load(Relaxed)
    }

    /// Follows a write that found the disk full. Returns whether another try is worth it.
    pub(crate) async fn make_room(&self) -> bool {
        {
            let mut guard = self.state.lock();
            let Some(state) = &mut *guard else { return false };
            let was_full = state.found_full.is_some_and(|time| time.elapsed() < PAUSE_WHEN_FULL);
            if was_full && !state.is_due {
                return false;
            }
            state.found_full = Some(Instant::now());
        }
        self.wait_for_pass().await;
        true
    }

    async fn wait_for_pass(&self) {
        let mut passes = self.passes.subscribe();
        match &mut *self.state.lock() {
            Some(state) => self.wake_evictor(state),
            None => return,
        }
        _ = tokio::time::timeout(MAX_WAIT_FOR_PASS, passes.changed()).await;
    }

    fn wake_evictor(&self, state: &mut State) {
        state.is_due = true;
        self.pass_is_due.notify_all();
    }

    pub(super) fn evict_if_past_limit(&self) {
        if let Some(state) = &mut *self.state.lock()
            && state.usage.bytes > state.usage.limit
        {
            state.was_unpinned = true;
            self.wake_evictor(state);
        }
    }

    /// How many more bytes background work may store. It stops where eviction would begin.
    pub(crate) fn room(&self) -> u64 {
        let below_limit = percent(self.limit(), WAKE_AT).saturating_sub(self.usage().bytes);
        below_limit.min(Disk::of(&self.folder).room())
    }

    /// The limit in bytes. A cache without an evictor has none.
    pub(crate) fn limit(&self) -> u64 {
        self.state.lock().as_ref().map_or(u64::MAX, |state| state.usage.limit)
    }

    pub fn usage(&self) -> CacheUsage {
        self.state.lock().as_ref().map(|state| state.usage).unwrap_or_default()
    }

    /// Returns once the cache has been measured, so that [`Self::usage`] is true.
    pub async fn measured(&self) {
        let mut passes = self.passes.subscribe();
        _ = tokio::time::timeout(MAX_WAIT_FOR_PASS, passes.wait_for(|&count| count > 0)).await;
    }

    /// Returns `true` when the next [`Cache::trim`] is due, and `false` after [`Self::end`].
    pub fn wait(&self) -> bool {
        let is_idle = |state: &mut Option<State>| state.as_ref().is_some_and(|state| !state.is_due);
        let mut state = self.state.lock();
        self.pass_is_due.wait_while(&mut state, is_idle);
        state.is_some()
    }

    /// Whether [`Self::wait`] would return at once, for an evictor that has no thread to block.
    pub fn is_pass_due(&self) -> bool {
        self.state.lock().as_ref().is_some_and(|state| state.is_due)
    }

    /// Dismisses the evictor.
    pub fn end(&self) {
        *self.state.lock() = None;
        self.pass_is_due.notify_all();
    }
}

impl Cache {
    /// From this call on, some thread must call [`Self::trim`] whenever [`CacheBudget::wait`] returns.
    pub fn set_limit(&self, limit: Limit) {
        let limit = match limit {
            Limit::Bytes(bytes) => bytes,
            Limit::Percent(share) => percent(Disk::of(&self.root).size, share.into()),
        };
        let usage = CacheUsage { limit, ..CacheUsage::default() };
        *self.budget.state.lock() = Some(State { usage, is_due: true, ..State::default() });
    }

    /// Measures the cache, and evicts if it is near its limit or the disk's reserve.
    pub fn trim(&self, device: Option<&Device>) -> Result<(), Error> {
        let budget = &self.budget;
        self.close_lingering_images();
        let (before, has_found_full) = match &mut *budget.state.lock() {
            Some(state) => {
                state.was_unpinned = false;
                (state.usage, state.found_full.is_some())
            }
            None => return Ok(()),
        };
        let entries = self.all_entries(device).unwrap_or_default();
        for entry in entries.iter().filter(|entry| entry.in_use) {
            touch(&entry.name);
        }
        let measured = total_bytes(&entries) + self.fixed_bytes();
        if let Some(State { usage, .. }) = &mut *budget.state.lock() {
            usage.bytes = measured + usage.bytes.saturating_sub(before.bytes);
        }

        let limit = before.limit.min(measured.saturating_add(Disk::of(&self.root).room()));
        // A daemon that has written nothing yet makes no room for other programs.
        let is_first = *budget.passes.borrow() == 0 && !has_found_full;
        let target =
            if is_first { percent(before.limit, WAKE_AT) } else { percent(limit, EVICT_TO) };
        let excess = measured.saturating_sub(target);
        let victims = choose_victims(entries, excess, percent(before.limit, DOCUMENTS_SHARE));
        let removed = self.remove_entries(victims, device);

        if let Some(state) = &mut *budget.state.lock() {
            state.usage.evicted_bytes += removed.as_deref().map_or(0, total_bytes);
            let step = (limit / PART_BETWEEN_PASSES).max(MIN_BETWEEN_PASSES);
            state.wake_at = percent(limit, WAKE_AT).max(state.usage.bytes + step);
            state.wait_at = percent(limit, WAIT_AT).max(state.wake_at);
            state.is_due = state.was_unpinned;
        }
        budget.passes.send_modify(|count| *count += 1);
        removed.map(drop)
    }
}

fn total_bytes(entries: &[CacheEntry]) -> u64 {
    entries.iter().map(|entry| entry.bytes).sum()
}

/// Picks unused entries of `excess` bytes from a list that has the least recently used first.
fn choose_victims(entries: Vec<CacheEntry>, mut excess: u64, spared_bytes: u64) -> Vec<CacheEntry> {
    let mut unused = Vec::from_iter(entries.into_iter().filter(|entry| !entry.in_use));
    let is_document = |entry: &&CacheEntry| entry.class == Class::Document;
    let mut document_bytes: u64 = unused.iter().filter(is_document).map(|entry| entry.bytes).sum();
    let is_spared = |entry: &mut CacheEntry| {
        let is_within_share = document_bytes <= spared_bytes;
        if entry.class == Class::Document {
            document_bytes -= entry.bytes;
        }
        entry.class == Class::Document && is_within_share
    };
    let spared = Vec::from_iter(unused.extract_if(.., is_spared));
    let is_needed = |entry: &CacheEntry| {
        let is_needed = excess > 0;
        excess = excess.saturating_sub(entry.bytes);
        is_needed
    };
    unused.into_iter().chain(spared).take_while(is_needed).collect()
}
