//! Which pages of a store are on their way, so that each is fetched once however many wait for it.
//!
//! Images share a store but not a registry or a credential. So each flight names its image, and
//! several may cover the same pages: an image need not wait for another's flight.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::fetch::priority::Priority;

/// Pages that one request is yet to deliver.
#[derive(Debug, Clone)]
pub struct Flight {
    id: u64,
    /// The id of the image that fetches them.
    pub image: u64,
    /// Missing for a reservation: pages that are not yet requested, but will be, in order.
    pub priority: Option<Priority>,
    pub pages: Range<u32>,
    pub began: Instant,
}

#[derive(Debug, Default)]
pub struct FlightTable {
    flights: Vec<Flight>,
    last_id: u64,
    /// By the first page of the chunk that they wait for. Dropping a sender wakes its waiter.
    waiters: BTreeMap<u32, Vec<oneshot::Sender<()>>>,
}

#[derive(Debug, Default)]
pub struct Flights(Mutex<FlightTable>);

impl Flights {
    pub fn lock(&self) -> MutexGuard<'_, FlightTable> {
        self.0.lock()
    }
}

impl FlightTable {
    pub fn iter(&self) -> impl Iterator<Item = &Flight> {
        self.flights.iter()
    }

    /// Returns the new flight's id. It takes the place of its image's reservation up to its end.
    pub fn begin(&mut self, image: u64, priority: Option<Priority>, pages: Range<u32>) -> u64 {
        for reserved in &mut self.flights {
            let is_ours = reserved.image == image && reserved.priority.is_none();
            if is_ours && reserved.pages.contains(&pages.start) {
                let skipped = reserved.pages.start..pages.start;
                self.waiters.extract_if(skipped, |_, _| true).for_each(drop);
                reserved.pages.start = pages.end.min(reserved.pages.end);
            }
        }
        self.last_id += 1;
        self.flights.push(Flight {
            id: self.last_id,
            image,
            priority,
            pages,
            began: Instant::now(),
        });
        self.last_id
    }

    /// Resolves when a flight has delivered the chunk at `page`, or has given it up.
    pub fn wait(&mut self, page: u32) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let waiters = self.waiters.entry(page).or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(sender);
        receiver
    }

    /// Says that a flight is done with all pages before `page`, and wakes whoever waits for them.
    pub fn advance(&mut self, id: u64, page: u32) {
        let Some(position) = self.flights.iter().position(|flight| flight.id == id) else { return };
        let pages = &mut self.flights[position].pages;
        let done = pages.start..page.clamp(pages.start, pages.end);
        pages.start = done.end;
        if pages.start == pages.end {
            self.flights.swap_remove(position);
        }
        self.waiters.extract_if(done, |_, _| true).for_each(drop);
    }

    pub fn end(&mut self, id: u64) {
        self.advance(id, u32::MAX);
    }
}
