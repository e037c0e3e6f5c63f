//! The mounts of one domain, and the choice of which of them fetches a blob's bytes.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lazuli_engine::Read;
use lazuli_rafs::Extent;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::served::ServedMount;

/// An image whose registry is silent for this long is joined by the next that has the same bytes.
const HEDGE_DELAY: Duration = Duration::from_secs(1);
/// A read whose image is still being reopened looks for it this often.
const REOPENING_POLL: Duration = Duration::from_millis(10);

/// The list holds no mount open: each lives as long as its client or its bootstrap's object.
#[derive(Default)]
pub struct DomainMounts {
    /// The oldest is first.
    served: Mutex<Vec<Weak<ServedMount>>>,
    /// This many mounts of an earlier daemon are neither served again nor given up yet.
    pub reopening: AtomicUsize,
}

impl DomainMounts {
    /// Adds the mount that `create` makes. That sees the others, and none is added meanwhile.
    pub fn add(
        &self,
        create: impl FnOnce(&[Arc<ServedMount>]) -> Arc<ServedMount>,
    ) -> Arc<ServedMount> {
        let mut served = self.served.lock();
        served.retain(|mount| mount.strong_count() > 0);
        let new = create(&Vec::from_iter(served.iter().filter_map(Weak::upgrade)));
        served.push(Arc::downgrade(&new));
        new
    }

    /// The oldest is first.
    pub fn list(&self) -> Vec<Arc<ServedMount>> {
        self.served.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn is_reopening(&self) -> bool {
        self.reopening.load(Ordering::Acquire) > 0
    }

    /// Returns once `is_found` holds, or no mount is left to be reopened.
    pub async fn wait_for_reopening(&self, is_found: impl Fn() -> bool) {
        while self.is_reopening() && !is_found() {
            sleep(REOPENING_POLL).await;
        }
    }

    /// Returns once these bytes of the blob `key` are stored, or every image that has them has failed.
    ///
    /// The kernel does not say which mount reads, and each image may have another registry.
    pub async fn fetch(&self, key: &str, bytes: &Range<u64>) {
        let mut asked = Vec::new();
        let mut attempts = FuturesUnordered::new();
        loop {
            let was_reopening = self.is_reopening();
            if let Some((mount, extent)) = self.next_to_ask(key, bytes, &asked) {
                asked.push(mount.clone());
                attempts.push(fetch_through(mount, extent));
            }
            if attempts.is_empty() && !was_reopening {
                return;
            }
            let delay = if attempts.is_empty() { REOPENING_POLL } else { HEDGE_DELAY };
            tokio::select! {
                Some(is_stored) = attempts.next() => if is_stored { return },
                () = sleep(delay) => {}
            }
        }
    }

    /// The newest mount is asked first, since it is most likely still starting.
    fn next_to_ask(
        &self,
        key: &str,
        bytes: &Range<u64>,
        asked: &[Weak<ServedMount>],
    ) -> Option<(Weak<ServedMount>, Extent)> {
        let asked = Vec::from_iter(asked.iter().filter_map(Weak::upgrade));
        self.list().iter().rev().find_map(|mount| {
            let image = &mount.session.image;
            let (blob, _) = mount.blob(key)?;
            let extent = Extent { blob, bytes: bytes.clone() };
            let is_new = !asked.iter().any(|other| Arc::ptr_eq(&other.session.image, image));
            let has_bytes = image.blobs[blob].used.contains(extent.pages());
            (is_new && has_bytes).then(|| (Arc::downgrade(mount), extent))
        })
    }
}

/// Returns whether the extent is stored. The wait does not keep an unmounted image open.
async fn fetch_through(mount: Weak<ServedMount>, extent: Extent) -> bool {
    let Some(session) = mount.upgrade().map(|mount| mount.session.clone()) else { return false };
    let fetch = async {
        if let Some(fetching) = session.begin(&Read::Blob(extent))? {
            fetching.await?;
        }
        lazuli_engine::Result::Ok(())
    };
    let unmounted = async {
        while mount.strong_count() > 0 {
            sleep(HEDGE_DELAY).await;
        }
    };
    let fetched = tokio::select! {
        fetched = fetch => fetched,
        () = unmounted => return false,
    };
    if let (Err(error), Some(mount)) = (&fetched, mount.upgrade()) {
        mount.failures.report(error);
    }
    fetched.is_ok()
}
