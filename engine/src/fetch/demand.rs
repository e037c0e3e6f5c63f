//! Gets chunks for a reader that waits.
//!
//! The reader asks for what nobody is fetching, and waits for the rest. A flight that takes too
//! long is overtaken, so a reader depends only on its own image's registry.

use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

use crate::blob::Blob;
use crate::fetch::flights::Flight;
use crate::fetch::lease::{Lease, UncachedChunks};
use crate::fetch::meter::Meter;
use crate::fetch::priority::Priority;
use crate::fetch::retry::{NextStep, Patience, Retries};
use crate::{Error, Result};

struct Reader<'a> {
    blob: &'a Arc<Blob>,
    positions: Range<usize>,
    /// From then on it waits only for its own image's other readers.
    overtakes_at: Instant,
    uncached: UncachedChunks,
}

/// Makes these chunks ready, or returns those for which the cache has no room.
pub async fn demand(
    blob: &Arc<Blob>,
    positions: Range<usize>,
    patience: Patience,
) -> Result<UncachedChunks> {
    let overtakes_at = Instant::now() + blob.fetcher.share.measure(Meter::patience);
    let reading = Reader { blob, positions, overtakes_at, uncached: Vec::new() }.read(patience);
    let Patience::Deadline(deadline) = patience else { return reading.await };
    // The registry client names the cause at the deadline, so this only ends a wait in the queue.
    let silence = blob.fetcher.silence(deadline + deadline / 8);
    tokio::select! {
        biased;
        outcome = reading => outcome,
        () = silence => Err(Error::Unavailable(blob.digest.to_string())),
    }
}

impl Reader<'_> {
    async fn read(mut self, patience: Patience) -> Result<UncachedChunks> {
        let mut retries = Retries::new(patience);
        while let Some(missing) = self.first_missing() {
            self.positions.start = missing;
            let Err(error) = self.try_once().await else { continue };
            if self.first_missing().is_none() {
                break;
            }
            match retries.judge(&error) {
                NextStep::Pause(pause) => tokio::time::sleep(pause).await,
                NextStep::HoldBack(pause) => self.blob.fetcher.hold_back(pause, &error),
                NextStep::GiveUp => {
                    self.blob.distrust_frames(&error);
                    return Err(error);
                }
            }
        }
        Ok(self.uncached)
    }

    fn is_missing(&self, position: usize) -> bool {
        !self.blob.has(position) && self.uncached.iter().all(|(other, _)| *other != position)
    }

    fn first_missing(&self) -> Option<usize> {
        self.positions.clone().find(|&position| self.is_missing(position))
    }

    /// A guess may lie deep in a large range, so the reader asks for itself and takes what comes
    /// first. A stream fills the link, so it is waited for unless it is slow.
    fn worth_waiting_for(&self) -> impl Fn(&Flight) -> bool + use<> {
        let image = self.blob.fetcher.id;
        let is_early = Instant::now() < self.overtakes_at;
        let is_trusted = self.blob.trusted_flights();
        move |flight| match flight.priority {
            Some(Priority::Demand) if flight.image == image => true,
            Some(priority) => priority < Priority::Likely && is_early && is_trusted(flight),
            None => false,
        }
    }

    /// Requests what is missing and not on its way, and waits until all of it has come or failed.
    async fn try_once(&mut self) -> Result<()> {
        let mut requests = FuturesUnordered::new();
        let mut wanted = self.positions.clone();
        while self.blob.lacks(wanted.clone(), self.worth_waiting_for()) {
            let place = self.blob.fetcher.share.enqueue(Priority::Demand);
            let size = place.turn().await;
            let worth_waiting_for = self.worth_waiting_for();
            let lease =
                Lease::take(self.blob, &mut wanted, Priority::Demand, size, worth_waiting_for);
            // Each is a task of its own, because a request that is dropped costs its connection.
            requests.extend(lease.map(|lease| tokio::spawn(lease.fetch())));
        }
        let mut outcome = Ok(());
        while let Some(missing) = self.first_missing() {
            let arrival = self.blob.arrival(missing, self.worth_waiting_for());
            if self.blob.has(missing) {
                continue;
            }
            if arrival.is_none() && requests.is_empty() {
                break;
            }
            let is_early = Instant::now() < self.overtakes_at;
            tokio::select! {
                biased;
                Some(answer) = requests.next() => match answer? {
                    Ok(uncached) => self.uncached.extend(uncached),
                    Err(error) => {
                        self.blob.log_if_corrupt(&error);
                        outcome = Err(error);
                    }
                },
                Some(_) = async { Some(arrival?.await) } => {}
                () = tokio::time::sleep_until(self.overtakes_at), if is_early => {}
            }
            // Somebody else's request for the same chunk must not hide this one's failure.
            if outcome.is_err() && requests.is_empty() {
                break;
            }
        }
        outcome
    }
}
