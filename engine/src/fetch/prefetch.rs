//! Fetches chunks that nobody waits for yet.

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::blob::{Span, stored_size};
use crate::fetch::flights::Flight;
use crate::fetch::lease::Lease;
use crate::fetch::priority::Priority;
use crate::fetch::retry::Failure;
use crate::fetch::scheduler::Share;
use crate::{Error, Result};

/// What a start is known to need is spread over this many connections even if it fits one range.
/// A server limits each connection, and a busy link is shared out by connection too.
const STARTUP_CONNECTIONS: u64 = 4;
const MIN_STARTUP_RANGE: u64 = 512 << 10;

/// Fetches what is missing of `spans`, in their order and as the link admits it, without waiting for
/// chunks that others are fetching. Takes its place in the link's queue at once.
///
/// A wrong answer does not stop the others. Any other failure does.
pub fn prefetch(
    share: &Arc<Share>,
    spans: Vec<Span>,
    priority: Priority,
) -> impl Future<Output = Result<()>> + use<> {
    let place = share.enqueue(priority);
    let max_range = match priority {
        Priority::Startup => (stored_size(&spans) / STARTUP_CONNECTIONS).max(MIN_STARTUP_RANGE),
        _ => u64::MAX,
    };
    async move {
        let mut requests = JoinSet::new();
        let mut wrong_answer = Ok(());
        let mut finish = |result: Result<()>| match result {
            Err(error) if Failure::of(&error) == Failure::WrongAnswer => {
                wrong_answer = Err(error);
                Ok(())
            }
            other => other,
        };
        for (blob, mut wanted) in spans {
            while !wanted.is_empty() {
                if blob.reserve(0).await.is_none() {
                    return Err(Error::NoRoom);
                }
                let range_size = place.turn().await.min(max_range);
                let is_trusted = blob.trusted_flights();
                // Fill is dropped as soon as anything else needs the link.
                let will_come = |flight: &Flight| {
                    let lasts = flight
                        .priority
                        .is_some_and(|other| other < Priority::Fill || other == priority);
                    lasts && is_trusted(flight)
                };
                if let Some(lease) =
                    Lease::take(&blob, &mut wanted, priority, range_size, will_come)
                {
                    let fetching = lease.fetch();
                    let blob = blob.clone();
                    requests.spawn(async move {
                        fetching.await.map(drop).inspect_err(|error| blob.log_if_corrupt(error))
                    });
                }
                while let Some(result) = requests.try_join_next() {
                    finish(result?)?;
                }
            }
        }
        drop(place);
        while let Some(result) = requests.join_next().await {
            finish(result?)?;
        }
        wrong_answer
    }
}
