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

use tokio::sync::Notify;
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

/// The accounts of all images, and what is known of their registries.
#[derive(Debug, Default)]
pub struct Ledger {
    /// By the name of the registry.
    pub meters: BTreeMap<Arc<str>, Meter>,
    pub accounts: BTreeMap<u64, Account>,
    last_id: u64,
    pub expected_start: Option<ExpectedStart>,
}

/// An image that is being opened, and will soon ask for much.
#[derive(Debug, Clone, Copy)]
pub struct ExpectedStart {
    /// Accounts with a lower id make room for it.
    pub id: u64,
    pub until: Instant,
}

/// One image's use of the link.
#[derive(Debug)]
pub struct Account {
    pub id: u64,
    registry: Arc<str>,
    pub queue: BTreeMap<QueueKey, Arc<Notify>>,
    /// By id.
    pub transfers: BTreeMap<u64, Pending>,
    /// The weighted bytes that it had asked for lately, as of `charged_at`.
    usage: f64,
    charged_at: Instant,
    /// Set from a failure that may pass until the next byte arrives. Nothing is sent before it.
    pub retry_at: Option<Instant>,
}

pub type QueueKey = (Priority, i64);

#[derive(Debug)]
pub struct Pending {
    pub priority: Priority,
    pub bytes: u64,
    pub began: Instant,
}

#[derive(Debug, Default, Clone, Copy)]
struct Load {
    requests: usize,
    bytes: u64,
}

impl Account {
    /// Counts a request against the image, unless it is fill.
    pub fn charge(&mut self, priority: Priority, bytes: u64, now: Instant) {
        if priority < Priority::Fill {
            let weight = if priority.is_bulk() { BULK_WEIGHT } else { 1 };
            self.usage = self.usage_at(now) + (bytes * weight) as f64;
            self.charged_at = now;
        }
    }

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

    pub fn wake_head(&self) {
        if let Some((_, turn)) = self.queue.first_key_value() {
            turn.notify_one();
        }
    }

    pub fn is_held_back(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|time| now < time)
    }
}

/// What the busy images of a link add up to at one moment.
#[derive(Default)]
pub struct Totals {
    weight: f64,
    /// These leave out overdue transfers.
    urgent: Load,
    fill: Load,
}

impl Ledger {
    /// Returns the id of the new account.
    pub fn open_account(&mut self, registry: &Arc<str>) -> u64 {
        self.meter_mut(registry);
        let id = self.new_id();
        let account = Account {
            id,
            registry: registry.clone(),
            queue: BTreeMap::new(),
            transfers: BTreeMap::new(),
            usage: 0.0,
            charged_at: Instant::now(),
            retry_at: None,
        };
        self.accounts.insert(id, account);
        id
    }

    pub fn meter_of(&self, account: &Account) -> &Meter {
        &self.meters[&account.registry]
    }

    pub fn meter_mut(&mut self, registry: &Arc<str>) -> &mut Meter {
        self.meters.entry(registry.clone()).or_insert_with(|| Meter::new(Instant::now()))
    }

    /// What all images of a registry have on their way.
    pub fn pending_from(&self, registry: &str) -> impl Iterator<Item = &Pending> {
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

    pub fn totals(&self, now: Instant) -> Totals {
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
    pub fn admit(&self, account: &Account, totals: &Totals, now: Instant) -> Option<u64> {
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

    pub fn wake_admitted(&self) {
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

    pub fn account(&mut self, id: u64) -> &mut Account {
        self.accounts.get_mut(&id).expect("an account lasts as long as its share")
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
