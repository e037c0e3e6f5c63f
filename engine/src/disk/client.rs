//! What every reader of a disk does on its socket: connecting, matching replies, and asking again.
//!
//! How it waits and where the bytes go is left to each reader. The library blocks a thread for each
//! read, while the vhost-user worker has one thread and reads straight into its guest's memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::Stored;
use super::wire::{HINT, ReadRequest};

/// A read fails once daemons have been dying over it, one right after another, for this long.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// A daemon that has had a read for this long did not die of it.
const STEADY_TIME: Duration = Duration::from_secs(5);
/// This many daemons in a row may die before they have made their offer.
const CONNECT_ATTEMPTS: u8 = 10;

/// Takes a socket from `open` and receives its offer, and tries again if that daemon dies in between.
pub fn connect(
    mut open: impl FnMut() -> io::Result<UnixStream>,
) -> io::Result<(UnixStream, Stored)> {
    let mut attempts = 1..CONNECT_ATTEMPTS;
    loop {
        let socket = open()?;
        match Stored::receive(&socket) {
            Err(_) if attempts.next().is_some() => {}
            received => return Ok((socket, received?)),
        }
    }
}

/// The requests that have no reply yet, each with the `T` that waits for it.
pub struct PendingReads<T> {
    next_id: u32,
    reads: BTreeMap<u32, (ReadRequest, T)>,
}

impl<T> Default for PendingReads<T> {
    fn default() -> Self {
        Self { next_id: 0, reads: BTreeMap::new() }
    }
}

impl<T> PendingReads<T> {
    /// Returns the request to send for these bytes of the disk.
    pub fn add(&mut self, bytes: Range<u64>, waiter: T) -> ReadRequest {
        let id = self.next_id;
        self.next_id = (id + 1) % HINT;
        let request =
            ReadRequest { id, len: (bytes.end - bytes.start) as u32, offset: bytes.start };
        self.reads.insert(id, (request, waiter));
        request
    }

    /// Who waits for the reply with this id.
    pub fn get(&self, id: u32) -> Option<&T> {
        self.reads.get(&id).map(|(_, waiter)| waiter)
    }

    /// Ends the wait for the reply with this id.
    pub fn remove(&mut self, id: u32) -> Option<T> {
        self.reads.remove(&id).map(|(_, waiter)| waiter)
    }

    /// Ends the waits that `is_chosen` picks, and returns them.
    pub fn remove_where(&mut self, mut is_chosen: impl FnMut(&mut T) -> bool) -> Vec<T> {
        let chosen = self.reads.extract_if(.., |_, (_, waiter)| is_chosen(waiter));
        chosen.map(|(_, (_, waiter))| waiter).collect()
    }

    /// Lists each request with its waiter.
    pub fn iter(&self) -> impl Iterator<Item = &(ReadRequest, T)> {
        self.reads.values()
    }

    /// Whether nobody waits.
    pub fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }
}

/// Decides whether a read is asked again after its daemon was lost. Mere waiting never counts.
#[derive(Debug, Clone, Copy)]
pub struct Retries {
    last_asked: Instant,
    losing_since: Instant,
}

impl Retries {
    /// The read is first asked for at `now`.
    pub fn new(now: Instant) -> Self {
        Self { last_asked: now, losing_since: now }
    }

    /// Notes that the daemon was lost at `now`, and returns whether to ask the next one.
    pub fn may_ask_again(&mut self, now: Instant) -> bool {
        if now - self.last_asked >= STEADY_TIME {
            self.losing_since = now;
        }
        self.last_asked = now;
        now - self.losing_since < RECONNECT_TIMEOUT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_deaths_in_quick_succession_end_a_read() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut retries = Retries::new(start);
        assert!((1..10).all(|hours| retries.may_ask_again(after(hours * 3600))));
        let last = (36_000..37_000).find(|&seconds| !retries.may_ask_again(after(seconds)));
        assert_eq!(last, Some(36_060));
    }
}
