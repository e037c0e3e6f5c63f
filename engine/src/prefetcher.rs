//! An image's background work: its pack, predictions, and the fill of the rest.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::image::Image;
use super::predict::Predictor;
use crate::blob::Blob;
use crate::cache::CacheBudget;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::prefetch::prefetch;
use crate::fetch::priority::Priority;
use crate::file_index::FileRead;

/// A start that has needed nothing for this long is taken to be over.
const QUIET_BEFORE_FILL: Duration = Duration::from_secs(3);
/// No two starts touch quite the same pages, so this many misses outside a pack start no guessing.
const FEW_STRAYS: u64 = 6;
/// This many mean that the pack is for another command.
const MANY_STRAYS: u64 = 24;
const MAX_FILL_BACKOFF: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Prefetch {
    /// The pack and predictions, then the rest when the link is idle and the cache has room
    #[default]
    Auto,
    /// The pack and predictions, and the rest right behind them
    All,
    /// Only what is read
    None,
}

/// Dropping it cancels the work.
pub struct Prefetcher {
    predictor: Predictor,
    /// Misses outside the pack, if there is one.
    strays: Option<AtomicU64>,
    tasks: Mutex<JoinSet<()>>,
}

impl Prefetcher {
    /// The image's prefetcher. A new one takes over `started`, which holds the pack's stream if it has begun.
    pub fn of(image: &Arc<Image>, policy: Prefetch, mut started: JoinSet<()>) -> Arc<Self> {
        let mut shared = image.prefetcher.lock();
        let prefetcher = shared.upgrade().unwrap_or_else(|| {
            let predictor = Predictor::new(image.clone());
            if started.is_empty() {
                started.spawn(image.pack.fetch(image));
            }
            let strays = image.pack.blob().map(|_| AtomicU64::default());
            if strays.is_none() {
                predictor.expect_start();
            }
            started.spawn(fill(image.clone()));
            Arc::new(Self { predictor, strays, tasks: Mutex::new(started) })
        });
        if policy == Prefetch::All {
            let everything = prefetch(
                &image.fetcher.share,
                image.blobs.iter().map(Blob::whole).collect(),
                Priority::Pull,
            );
            prefetcher.tasks.lock().spawn(async { _ = everything.await });
        }
        *shared = Arc::downgrade(&prefetcher);
        prefetcher
    }

    /// Takes reads that the pack, if any, does not hold.
    pub fn observe(&self, read: &FileRead, missed: bool) {
        if let Some(strays) = &self.strays {
            let earlier = strays.fetch_add(missed.into(), Relaxed);
            if earlier < FEW_STRAYS {
                return;
            }
            if missed && earlier == MANY_STRAYS {
                self.predictor.expect_start();
            }
        }
        self.predictor.observe(read, missed);
    }
}

/// Fetches the rest of the image while nothing else uses the link, and drops its requests when something does.
async fn fill(image: Arc<Image>) {
    let Fetcher { share, budget, .. } = &*image.fetcher;
    let mut backoff = Duration::from_secs(1);
    loop {
        tokio::time::sleep(backoff).await;
        let disturbed = share.quiet(QUIET_BEFORE_FILL).await;
        let (cached, all) = image.cached_bytes();
        if cached == all {
            return;
        }
        if all - cached <= budget.room() {
            tokio::select! {
                biased;
                () = disturbed => continue,
                () = out_of_room(budget) => {}
                result = prefetch(share, image.blobs.iter().map(Blob::whole).collect(), Priority::Fill) => {
                    if let Err(error) = result {
                        tracing::warn!("background fill pauses: {}", crate::describe(&error));
                    }
                }
            }
        }
        backoff = (backoff * 2).min(MAX_FILL_BACKOFF);
    }
}

async fn out_of_room(budget: &CacheBudget) {
    while budget.room() > 0 {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
