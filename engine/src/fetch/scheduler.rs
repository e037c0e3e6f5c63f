//! Shares the node's link among its images, and among each image's requests.
//!
//! A registry's *window* is how many bytes keep the way to it full and its queue short. Each busy
//! image is guaranteed a share of its registry's window, which is larger the less the image has
//! asked for lately. So a start passes a long transfer, and no image stops. What one leaves unused,
//! the others may take. Images of all registries compete, because they use one network card.
//! Within an image, requests go in order of [`Priority`].
//!
//! A transfer that should have ended long ago is *overdue*. It takes no room from other images, so
//! a server that stalls holds up only the image that asked it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::fetch::meter::Meter;
use crate::fetch::priority::Priority;

/// An image has at most this many requests for waiting readers, and as many again for the rest.
const MAX_REQUESTS: usize = 32;
/// A smaller request is not worth its overhead, however small an image's share is.
const MIN_RANGE: u64 = 128 << 10;
/// What an image has asked for counts half as much after this long.
const USAGE_HALF_LIFE: Duration = Duration::from_secs(5);
/// A bulk transfer counts this many times, so that even a large start passes it.
const BULK_WEIGHT: u64 = 8;
/// A start needs this many round trips to learn what it will fetch, and to ask for it.
const START_ROUND_TRIPS: u32 = 6;

/// Decides whose request goes next on the link.
#[derive(Debug)]
pub struct Scheduler {
    state: Mutex<State>,
    /// When anything more urgent than fill last began or ended.
    last_urgent: watch::Sender<Instant>,
}

#[derive(Debug)]
struct State {
    /// By the name of the registry.
    meters: BTreeMap<Arc<str>, Meter>,
    accounts: BTreeMap<u64, Account>,
    last_id: u64,
    expected_start: Option<ExpectedStart>,
}

/// An image that is being opened, and will soon ask for much.
#[derive(Debug, Clone, Copy)]
struct ExpectedStart {
    /// Accounts with a lower id make room for it.
    id: u64,
    until: Instant,
}

/// One image's use of the link.
#[derive(Debug)]
struct Account {
    id: u64,
    registry: Arc<str>,
    queue: BTreeMap<QueueKey, Arc<Notify>>,
    /// By id.
    transfers: BTreeMap<u64, Pending>,
    /// The weighted bytes that it had asked for lately, as of `charged_at`.
    usage: f64,
    charged_at: Instant,
    /// Set from a failure that may pass until the next byte arrives. Nothing is sent before it.
    retry_at: Option<Instant>,
}

type QueueKey = (Priority, i64);

#[derive(Debug)]
struct Pending {
    priority: Priority,
    bytes: u64,
    began: Instant,
}

#[derive(Debug, Default, Clone, Copy)]
struct Load {
    requests: usize,
    bytes: u64,
}

/// One image's access to a link.
#[derive(Debug)]
pub struct Share {
    scheduler: Arc<Scheduler>,
    id: u64,
    registry: Arc<str>,
}

/// A place in an image's queue, which lasts until it is dropped.
pub struct QueuePlace {
    share: Arc<Share>,
    key: QueueKey,
    turn: Arc<Notify>,
}

/// One request's part of the window, which it holds until it is dropped.
pub struct Transfer {
    share: Arc<Share>,
    id: u64,
    began: Instant,
}

impl Account {
    fn load(&self, counts: impl Fn(&Pending) -> bool) -> Load {
        let counted = self.transfers.values().filter(|pending| counts(pending));
        counted.fold(Load::default(), |sum, pending| Load {
            requests: sum.requests + 1,
            bytes: sum.bytes + pending.bytes,
        })
    }

    fn usage_at(&self, now: Instant) -> f64 {
        self.usage * 0.5f64.powf((now - self.charged_at).div_duration_f64(USAGE_HALF_LIFE))
    }

    fn wake_head(&self) {
        if let Some((_, turn)) = self.queue.first_key_value() {
            turn.notify_one();
        }
    }

    fn is_held_back(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|time| now < time)
    }
}

/// What the busy images of a link add up to at one moment.
#[derive(Default)]
struct Totals {
    weight: f64,
    /// These leave out overdue transfers.
    urgent: Load,
    fill: Load,
}

impl State {
    fn meter_of(&self, account: &Account) -> &Meter {
        &self.meters[&account.registry]
    }

    fn meter_mut(&mut self, registry: &Arc<str>) -> &mut Meter {
        self.meters.entry(registry.clone()).or_insert_with(|| Meter::new(Instant::now()))
    }

    /// What all images of a registry have on their way.
    fn pending_from(&self, registry: &str) -> impl Iterator<Item = &Pending> {
        let accounts = self.accounts.values().filter(move |account| *account.registry == *registry);
        accounts.flat_map(|account| account.transfers.values())
    }

    fn is_timely(&self, account: &Account, now: Instant) -> impl Fn(&Pending) -> bool + use<> {
        let overdue = self.meter_of(account).overdue_after();
        move |pending| now - pending.began < overdue
    }

    /// An image's claim on the window, relative to the others'. An idle one has none.
    fn weight(&self, account: &Account, now: Instant) -> f64 {
        let is_timely = self.is_timely(account, now);
        let is_queued =
            account.queue.first_key_value().is_some_and(|(key, _)| key.0 < Priority::Fill);
        let is_receiving =
            |pending: &Pending| pending.priority < Priority::Fill && is_timely(pending);
        if is_queued || account.transfers.values().any(is_receiving) {
            1.0 / (account.usage_at(now) + self.meter_of(account).window() as f64)
        } else {
            0.0
        }
    }

    fn totals(&self, now: Instant) -> Totals {
        let mut totals = Totals::default();
        for account in self.accounts.values() {
            let is_timely = self.is_timely(account, now);
            totals.weight += self.weight(account, now);
            for pending in account.transfers.values().filter(|pending| is_timely(pending)) {
                let is_fill = pending.priority == Priority::Fill;
                let load = if is_fill { &mut totals.fill } else { &mut totals.urgent };
                load.requests += 1;
                load.bytes += pending.bytes;
            }
        }
        totals
    }

    /// How many bytes an image may have on their way, if the others have `of_others`.
    fn allowance(&self, account: &Account, totals: &Totals, of_others: u64, now: Instant) -> u64 {
        let window = self.meter_of(account).window();
        let share_among = |weight: f64| (window as f64 * self.weight(account, now) / weight) as u64;
        let is_awaited = |start: &ExpectedStart| account.id < start.id && now < start.until;
        let allowance = match self.expected_start.filter(is_awaited) {
            // A window takes several round trips to drain, so room is made ahead of need.
            Some(_) => share_among(totals.weight + 1.0 / window as f64),
            None => share_among(totals.weight).max(window.saturating_sub(of_others)),
        };
        allowance.max(1)
    }

    /// How many bytes the request at the head of an image's queue may ask for, if it may go now.
    fn admit(&self, account: &Account, totals: &Totals, now: Instant) -> Option<u64> {
        let (&(priority, _), _) = account.queue.first_key_value()?;
        if account.is_held_back(now) {
            return None;
        }
        let window = self.meter_of(account).window();
        let is_timely = self.is_timely(account, now);
        // Less urgent requests take up no room, so they cannot hold a more urgent one back.
        let own = account.load(|pending| pending.priority <= priority);
        if own.requests >= MAX_REQUESTS {
            return None;
        }
        if priority == Priority::Fill {
            let has_room = totals.urgent.requests == 0 && totals.fill.bytes.max(own.bytes) < window;
            return has_room.then(|| self.meter_of(account).range_size());
        }

        let own_timely =
            account.load(|pending| pending.priority < Priority::Fill && is_timely(pending));
        let of_others = totals.urgent.bytes - own_timely.bytes;
        let allowance = self.allowance(account, totals, of_others, now);
        let has_room = match priority {
            // A reader waits only for other images, and never behind a request that has stalled.
            Priority::Demand => {
                let demanded =
                    account.load(|pending| pending.priority == priority && is_timely(pending));
                of_others == 0 || demanded.bytes < allowance
            }
            // A long shot must not crowd the link when something better comes up.
            Priority::Speculative => own.bytes <= allowance * 2 / 5,
            _ => own.bytes < allowance,
        };
        let range = self.meter_of(account).range_size().min(allowance).max(MIN_RANGE);
        // A guess is smaller, so that the next one may come sooner.
        has_room.then_some(if priority.is_guess() { range / 2 } else { range })
    }

    fn wake_admitted(&self) {
        let mut waiting =
            self.accounts.values().filter(|account| !account.queue.is_empty()).peekable();
        if waiting.peek().is_none() {
            return;
        }
        let now = Instant::now();
        let totals = self.totals(now);
        for account in waiting.filter(|account| self.admit(account, &totals, now).is_some()) {
            account.wake_head();
        }
    }

    fn account(&mut self, id: u64) -> &mut Account {
        self.accounts.get_mut(&id).expect("an account lasts as long as its share")
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Scheduler {
    pub fn new() -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            meters: BTreeMap::new(),
            accounts: BTreeMap::new(),
            last_id: 0,
            expected_start: None,
        };
        Arc::new(Self { state: Mutex::new(state), last_urgent: watch::Sender::new(now) })
    }

    /// Has the images that use the link now leave room for one that is being opened.
    pub fn expect_start(&self, registry: &str) {
        let mut state = self.state.lock();
        let id = state.new_id();
        let until =
            Instant::now() + state.meter_mut(&registry.into()).round_trip() * START_ROUND_TRIPS;
        state.expected_start = Some(ExpectedStart { id, until });
    }

    /// Opens an account for one more image.
    pub fn share(self: &Arc<Self>, registry: &str) -> Arc<Share> {
        let registry: Arc<str> = registry.into();
        let mut state = self.state.lock();
        state.meter_mut(&registry);
        let id = state.new_id();
        let account = Account {
            id,
            registry: registry.clone(),
            queue: BTreeMap::new(),
            transfers: BTreeMap::new(),
            usage: 0.0,
            charged_at: Instant::now(),
            retry_at: None,
        };
        state.accounts.insert(id, account);
        Arc::new(Share { scheduler: self.clone(), id, registry })
    }

    /// An image whose requests only fail does not keep the others from filling.
    fn note_use(&self, account: &Account, priority: Priority) {
        if priority < Priority::Fill && account.retry_at.is_none() {
            self.last_urgent.send_replace(Instant::now());
        }
    }
}

impl Share {
    /// Reads from the estimates for the image's registry.
    pub fn measure<T>(&self, read: impl FnOnce(&Meter) -> T) -> T {
        read(&self.scheduler.state.lock().meters[&self.registry])
    }

    /// Takes a place in the image's queue.
    pub fn enqueue(self: &Arc<Self>, priority: Priority) -> QueuePlace {
        let mut state = self.scheduler.state.lock();
        let number = state.new_id().cast_signed();
        // The latest read says most about what is near the next one.
        let key = (priority, if priority == Priority::Nearby { -number } else { number });
        let turn = Arc::new(Notify::new());
        state.account(self.id).queue.insert(key, turn.clone());
        QueuePlace { share: self.clone(), key, turn }
    }

    /// Counts a request for `bytes`, which has had its turn.
    pub fn begin(self: &Arc<Self>, priority: Priority, bytes: u64) -> Transfer {
        let now = Instant::now();
        let mut state = self.scheduler.state.lock();
        if state.pending_from(&self.registry).next().is_none() {
            state.meter_mut(&self.registry).resume(now);
        }
        let id = state.new_id();
        let account = state.account(self.id);
        account.transfers.insert(id, Pending { priority, bytes, began: now });
        if priority < Priority::Fill {
            let weight = if priority.is_bulk() { BULK_WEIGHT } else { 1 };
            account.usage = account.usage_at(now) + (bytes * weight) as f64;
            account.charged_at = now;
        }
        self.scheduler.note_use(account, priority);
        Transfer { share: self.clone(), id, began: now }
    }

    /// Holds all of the image's requests back, after a failure that may pass.
    pub fn hold_back(&self, pause: Duration) {
        let mut state = self.scheduler.state.lock();
        let account = state.account(self.id);
        account.retry_at = account.retry_at.max(Some(Instant::now() + pause));
    }

    /// Waits until nothing urgent has happened for `pause`. The future that it returns ends when something does.
    pub async fn quiet(&self, pause: Duration) -> impl Future<Output = ()> + use<> {
        let mut last_urgent = self.scheduler.last_urgent.subscribe();
        loop {
            let until = *last_urgent.borrow_and_update() + pause;
            if until <= Instant::now() {
                return async move { _ = last_urgent.changed().await };
            }
            tokio::time::sleep_until(until).await;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.scheduler.state.lock().accounts.remove(&self.id);
    }
}

impl QueuePlace {
    /// Waits until its holder may send a request, and returns how large a one.
    pub async fn turn(&self) -> u64 {
        loop {
            match self.try_turn() {
                Ok(range_size) => return range_size,
                Err(None) => self.turn.notified().await,
                Err(Some(time)) => _ = tokio::time::timeout_at(time, self.turn.notified()).await,
            }
        }
    }

    /// The head of a queue is told when to look again, because time alone may admit it.
    fn try_turn(&self) -> Result<u64, Option<Instant>> {
        let state = self.share.scheduler.state.lock();
        let account = &state.accounts[&self.share.id];
        if account.queue.first_key_value().is_none_or(|(key, _)| *key != self.key) {
            return Err(None);
        }
        let now = Instant::now();
        let retry_at = account.retry_at.filter(|_| account.is_held_back(now));
        let look_again = retry_at.unwrap_or(now + state.meter_of(account).overdue_after() / 4);
        state.admit(account, &state.totals(now), now).ok_or(Some(look_again))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut state = self.share.scheduler.state.lock();
        let account = state.account(self.share.id);
        account.queue.remove(&self.key);
        account.wake_head();
    }
}

impl Transfer {
    /// Says that the head of the answer has arrived.
    pub fn answered(&self) {
        let mut state = self.share.scheduler.state.lock();
        state.meter_mut(&self.share.registry).answered(self.began.elapsed());
    }

    pub fn received(&self, bytes: u64) {
        let now = Instant::now();
        let mut state = self.share.scheduler.state.lock();
        let account = state.account(self.share.id);
        account.retry_at.take_if(|time| *time <= now);
        if let Some(pending) = account.transfers.get_mut(&self.id) {
            pending.bytes = pending.bytes.saturating_sub(bytes);
        }
        let registry = &self.share.registry;
        let pending = state.pending_from(registry).map(|pending| pending.bytes).sum();
        state.meter_mut(registry).received(bytes, pending, now);
        state.wake_admitted();
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let scheduler = &self.share.scheduler;
        let mut state = scheduler.state.lock();
        let account = state.account(self.share.id);
        if let Some(pending) = account.transfers.remove(&self.id) {
            scheduler.note_use(account, pending.priority);
        }
        state.wake_admitted();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_turn(place: &QueuePlace) -> bool {
        place.try_turn().is_ok()
    }

    #[test]
    fn urgent_work_passes_a_window_full_of_guesses() {
        let image = Scheduler::new().share("registry");
        let guesses = image.begin(Priority::Nearby, image.measure(Meter::window));
        let nearby = image.enqueue(Priority::Nearby);
        let startup = image.enqueue(Priority::Startup);
        assert!(has_turn(&startup));
        drop(startup);
        assert!(!has_turn(&nearby));
        drop(guesses);
        assert!(has_turn(&nearby));
    }

    #[test]
    fn fill_waits_for_every_images_readers() {
        let link = Scheduler::new();
        let demand = link.share("registry").begin(Priority::Demand, 1);
        let fill = link.share("other").enqueue(Priority::Fill);
        assert!(!has_turn(&fill));
        drop(demand);
        assert!(has_turn(&fill));
    }

    #[test]
    fn a_bulk_read_makes_room_for_a_start_that_has_asked_for_nothing_yet() {
        let link = Scheduler::new();
        let bulk = link.share("registry");
        let _half_window = bulk.begin(Priority::ReadAhead, bulk.measure(Meter::window) / 2);
        let read_ahead = bulk.enqueue(Priority::ReadAhead);
        assert!(has_turn(&read_ahead));
        link.expect_start("other");
        assert!(!has_turn(&read_ahead));
    }

    #[test]
    fn a_start_passes_a_bulk_read_which_still_goes_on() {
        let link = Scheduler::new();
        let [bulk, start] = [(); 2].map(|()| link.share("registry"));
        let window = bulk.measure(Meter::window);
        let full_window = bulk.begin(Priority::ReadAhead, window);
        let guess = start.enqueue(Priority::Nearby);
        assert!(has_turn(&guess));

        drop(full_window);
        let _guesses = start.begin(Priority::Nearby, window);
        let read_ahead = bulk.enqueue(Priority::ReadAhead);
        let range = read_ahead.try_turn().unwrap();
        assert!(range < window / 4, "{range}");
        let _small_share = bulk.begin(Priority::ReadAhead, range);
        assert!(!has_turn(&read_ahead));
    }
}
