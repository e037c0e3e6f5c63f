//! Has requests wait for their turn on the link. The [`Ledger`] says when that is.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::fetch::ledger::{Account, ExpectedStart, Ledger, Pending, QueueKey};
use crate::fetch::meter::Meter;
use crate::fetch::priority::Priority;

/// A start needs this many round trips to learn what it will fetch, and to ask for it.
const START_ROUND_TRIPS: u32 = 6;

/// Decides whose request goes next on the link.
#[derive(Debug)]
pub struct Scheduler {
    ledger: Mutex<Ledger>,
    /// When anything more urgent than fill last began or ended.
    last_urgent: watch::Sender<Instant>,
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

impl Scheduler {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { ledger: Mutex::default(), last_urgent: watch::Sender::new(Instant::now()) })
    }

    /// Has the images that use the link now leave room for one that is being opened.
    pub fn expect_start(&self, registry: &str) {
        let mut ledger = self.ledger.lock();
        let id = ledger.new_id();
        let until =
            Instant::now() + ledger.meter_mut(&registry.into()).round_trip() * START_ROUND_TRIPS;
        ledger.expected_start = Some(ExpectedStart { id, until });
    }

    /// Opens an account for one more image.
    pub fn share(self: &Arc<Self>, registry: &str) -> Arc<Share> {
        let registry: Arc<str> = registry.into();
        let id = self.ledger.lock().open_account(&registry);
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
        read(&self.scheduler.ledger.lock().meters[&self.registry])
    }

    /// Takes a place in the image's queue.
    pub fn enqueue(self: &Arc<Self>, priority: Priority) -> QueuePlace {
        let mut ledger = self.scheduler.ledger.lock();
        let number = ledger.new_id().cast_signed();
        // The latest read says most about what is near the next one.
        let key = (priority, if priority == Priority::Nearby { -number } else { number });
        let turn = Arc::new(Notify::new());
        ledger.account(self.id).queue.insert(key, turn.clone());
        QueuePlace { share: self.clone(), key, turn }
    }

    /// Counts a request for `bytes`, which has had its turn.
    pub fn begin(self: &Arc<Self>, priority: Priority, bytes: u64) -> Transfer {
        let now = Instant::now();
        let mut ledger = self.scheduler.ledger.lock();
        if ledger.pending_from(&self.registry).next().is_none() {
            ledger.meter_mut(&self.registry).resume(now);
        }
        let id = ledger.new_id();
        let account = ledger.account(self.id);
        account.transfers.insert(id, Pending { priority, bytes, began: now });
        account.charge(priority, bytes, now);
        self.scheduler.note_use(account, priority);
        Transfer { share: self.clone(), id, began: now }
    }

    /// Holds all of the image's requests back, after a failure that may pass.
    pub fn hold_back(&self, pause: Duration) {
        let mut ledger = self.scheduler.ledger.lock();
        let account = ledger.account(self.id);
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
        self.scheduler.ledger.lock().accounts.remove(&self.id);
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
        let ledger = self.share.scheduler.ledger.lock();
        let account = &ledger.accounts[&self.share.id];
        if account.queue.first_key_value().is_none_or(|(key, _)| *key != self.key) {
            return Err(None);
        }
        let now = Instant::now();
        let retry_at = account.retry_at.filter(|_| account.is_held_back(now));
        let look_again = retry_at.unwrap_or(now + ledger.meter_of(account).overdue_after() / 4);
        ledger.admit(account, &ledger.totals(now), now).ok_or(Some(look_again))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut ledger = self.share.scheduler.ledger.lock();
        let account = ledger.account(self.share.id);
        account.queue.remove(&self.key);
        account.wake_head();
    }
}

impl Transfer {
    /// Says that the head of the answer has arrived.
    pub fn answered(&self) {
        let mut ledger = self.share.scheduler.ledger.lock();
        ledger.meter_mut(&self.share.registry).answered(self.began.elapsed());
    }

    pub fn received(&self, bytes: u64) {
        let now = Instant::now();
        let mut ledger = self.share.scheduler.ledger.lock();
        let account = ledger.account(self.share.id);
        account.retry_at.take_if(|time| *time <= now);
        if let Some(pending) = account.transfers.get_mut(&self.id) {
            pending.bytes = pending.bytes.saturating_sub(bytes);
        }
        let registry = &self.share.registry;
        let pending = ledger.pending_from(registry).map(|pending| pending.bytes).sum();
        ledger.meter_mut(registry).received(bytes, pending, now);
        ledger.wake_admitted();
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let scheduler = &self.share.scheduler;
        let mut ledger = scheduler.ledger.lock();
        let account = ledger.account(self.share.id);
        if let Some(pending) = account.transfers.remove(&self.id) {
            scheduler.note_use(account, pending.priority);
        }
        ledger.wake_admitted();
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
