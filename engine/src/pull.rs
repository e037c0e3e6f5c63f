//! Fetching a whole image, and keeping it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lazuli_registry::format_platform;

use crate::blob::Blob;
use crate::cache::{PulledImage, disk_usage};
use crate::fetch::demand::demand;
use crate::fetch::prefetch::prefetch;
use crate::fetch::priority::Priority;
use crate::fetch::retry::{Failure, Patience};
use crate::{Error, Progress, Result, Session};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// Chunks that the cache refuses stay in memory, so only so many are demanded at a time.
const CHUNKS_PER_DEMAND: usize = 64;
/// A blob's records take at most this part of its size.
const RECORDS_PART: u64 = 100;

impl Session {
    /// Fetches every chunk, and makes the image durable. `report` may end it by returning `false`.
    pub async fn pull(&self, mut report: impl FnMut(Progress) -> bool) -> Result<Progress> {
        let fetched = || self.image.fetcher.bytes.load(Relaxed);
        let before = fetched();
        let mut pulling = std::pin::pin!(self.fetch_all());
        loop {
            let outcome = tokio::time::timeout(PROGRESS_INTERVAL, &mut pulling).await.ok();
            let (cached_bytes, bytes) = self.image.cached_bytes();
            let fetched_bytes = fetched().saturating_sub(before);
            let progress = Progress { cached_bytes, bytes, fetched_bytes, done: outcome.is_some() };
            match outcome {
                Some(outcome) => return outcome.map(|()| progress),
                None if report(progress) => {}
                None => return Err(Error::Stopping),
            }
        }
    }

    /// Pulls the image and keeps it from eviction. Fails at once if the cache's limit is too low.
    pub async fn pull_and_keep(&self, report: impl FnMut(Progress) -> bool) -> Result<Progress> {
        let record = self.describe_pull()?;
        self.cache.check_can_keep(&record)?;
        let progress = self.pull(report).await?;
        let cache = self.cache.clone();
        tokio::task::spawn_blocking(move || cache.keep_pulled(record)).await??;
        Ok(progress)
    }

    fn describe_pull(&self) -> Result<PulledImage> {
        let image = &self.image;
        let blobs = image.blobs.iter().map(|blob| {
            let (_, size) = blob.cached_bytes();
            (blob.store.path().to_owned(), size + size / RECORDS_PART)
        });
        let metadata = image.metadata_files().into_iter().map(|path| {
            let size = disk_usage(&path);
            (path, size)
        });
        let name = (self.reference.clone(), format_platform(&self.handle.request.platform()?));
        let digest = image.manifest.descriptor.digest().clone();
        let files = blobs.chain(metadata);
        Ok(self.cache.describe_pull(name, image.backing, digest, image.companion.clone(), files))
    }

    async fn fetch_all(&self) -> Result<()> {
        let image = &self.image;
        image.attached().await?;
        for blob in &image.blobs {
            blob.store.replace_if_cut();
        }
        let everything = image.blobs.iter().map(Blob::whole).collect();
        match prefetch(&image.fetcher.share, everything, Priority::Pull).await {
            Err(error) if Failure::of(&error) != Failure::WrongAnswer => return Err(error),
            _ => {}
        }
        // What is left is on its way for others, or was damaged in transit.
        let patience = Patience::Deadline(image.fetcher.deadline);
        for (blob, positions) in image.blobs.iter().map(Blob::whole) {
            for start in positions.clone().step_by(CHUNKS_PER_DEMAND) {
                let some = start..positions.end.min(start + CHUNKS_PER_DEMAND);
                if !demand(&blob, some, patience).await?.is_empty() {
                    return Err(Error::NoRoom);
                }
            }
        }
        let cache = self.cache.clone();
        tokio::task::spawn_blocking(move || cache.flush()).await??;
        let (cached, all) = image.cached_bytes();
        if cached == all { Ok(()) } else { Err(Error::NotStored) }
    }
}
