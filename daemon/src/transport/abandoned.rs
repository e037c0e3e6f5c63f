//! Finds the reads that nobody waits for any more.
//!
//! A read may wait through an outage of any length, and three waits in the kernel cannot be killed:
//!
//! - FUSE waits for a synchronous request that the daemon has taken. It sends an interrupt only for
//!   the first signal, which need not be fatal, so the interrupt says nothing of use.
//! - The last unmount of an EROFS waits for every page that is being read, read-ahead included.
//! - A reader waits for a place in a loop device's queue, which 128 waiting reads fill.
//!
//! They end when the daemon fails a read: the killed thread's own, all of the unmounted EROFS, or
//! any that is only read-ahead. That cannot hurt a living process: one that waits for a page which
//! another asked for asks again itself, and gets an error only if its own request fails.
//!
//! Nothing here runs until a read has waited for a second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::threads::BlockedThreads;
use crate::service::Mounts;

const INTERVAL: Duration = Duration::from_secs(1);
/// A scan that reads the table of a dying namespace may be left with that namespace's unmounts.
/// The next scan then finds it blocked, and so frees it.
const SCAN_TIMEOUT: Duration = Duration::from_secs(10);

/// All waiting reads share one scan of /proc in each interval.
pub struct AbandonedReads {
    mounts: Arc<Mounts>,
    latest: Mutex<Option<(Instant, Arc<BlockedThreads>)>>,
}

/// Who asked for a read.
#[derive(Debug, Clone, Copy)]
pub struct Requester {
    /// Behind a loop device this is a worker of the kernel's, and not the reader.
    pub thread: u32,
    /// The id of the session, if an EROFS may be what reads it.
    pub erofs_session: Option<u64>,
    /// Whether no process would see the read fail.
    pub is_read_ahead: bool,
}

impl AbandonedReads {
    /// `mounts` says which device each session's mount has.
    pub fn new(mounts: Arc<Mounts>) -> Arc<Self> {
        Arc::new(Self { mounts, latest: Mutex::default() })
    }

    /// Returns once the read serves nobody, and blocks a process that wants to end.
    pub async fn wait(&self, requester: Requester) {
        loop {
            sleep(INTERVAL).await;
            let threads = self.scan().await;
            if self.should_give_up(requester, &threads) {
                return;
            }
        }
    }

    fn should_give_up(&self, requester: Requester, threads: &BlockedThreads) -> bool {
        if threads.killed.contains(&requester.thread) {
            return true;
        }
        let Some(session) = requester.erofs_session else { return false };
        if threads.living.contains(&requester.thread) {
            return false;
        }
        if threads.is_killed_behind_full_queue && requester.is_read_ahead {
            return true;
        }
        // The kernel does not say which EROFS is being unmounted, but it is in no table any more.
        let Some(mounted) = &threads.mounted_during_unmount else { return false };
        self.mounts.device_of(session).is_some_and(|device| !mounted.contains(&device))
    }

    async fn scan(&self) -> Arc<BlockedThreads> {
        let mut latest = self.latest.lock().await;
        if let Some((time, threads)) = &*latest
            && time.elapsed() < INTERVAL
        {
            return threads.clone();
        }
        let scanned = timeout(SCAN_TIMEOUT, spawn_blocking(BlockedThreads::scan)).await;
        let threads = Arc::new(scanned.ok().and_then(Result::ok).unwrap_or_default());
        *latest = Some((Instant::now(), threads.clone()));
        threads
    }
}
