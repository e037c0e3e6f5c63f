//! Gets the parts of an image's metadata from its source or from the storage, within its budget.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use lazuli_registry::oci::Digest;
use lazuli_registry::{BlobSource, Hasher, Lane};

use crate::budget::Budget;
use crate::{Category, Result, Storage};

/// A large download is split over this many connections, because each one's rate is limited.
pub const PARALLEL_RANGES: u64 = 3;
const MIN_RANGE: u64 = 512 << 10;

/// What all steps of opening one image share.
pub struct Fetcher<'a> {
    pub source: &'a dyn BlobSource,
    storage: Arc<dyn Storage>,
    pub budget: Arc<Budget>,
}

impl<'a> Fetcher<'a> {
    /// Starts one attempt to open an image, with a fresh budget.
    pub fn new(source: &'a dyn BlobSource, storage: Arc<dyn Storage>) -> Self {
        Self { source, budget: Arc::new(Budget::new(storage.clone())), storage }
    }

    /// Runs work that takes time or touches the disk, away from the threads that serve reads.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Storage, &Budget) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let storage = self.storage.clone();
        let budget = self.budget.clone();
        tokio::task::spawn_blocking(move || work(&*storage, &budget)).await?
    }

    /// What the storage has under a key.
    pub async fn stored(&self, category: Category, key: &str) -> Result<Option<Bytes>> {
        let key = key.to_owned();
        self.blocking(move |storage, _| Ok(storage.get(category, &key))).await
    }

    /// Fetches a range of a blob, unchecked, into memory that the budget gives.
    pub async fn download(&self, digest: &Digest, range: Range<u64>) -> Result<Bytes> {
        let size = range.end - range.start;
        let mut memory = self.blocking(move |_, budget| budget.allocate(size)).await?;
        let step = size.div_ceil(PARALLEL_RANGES).max(MIN_RANGE) as usize;
        let parts = range.step_by(step).zip(memory.as_mut().chunks_mut(step));
        try_join_all(parts.map(|(start, part)| self.download_into(digest, start, part))).await?;
        Ok(Bytes::from_owner(memory))
    }

    async fn download_into(&self, digest: &Digest, start: u64, buffer: &mut [u8]) -> Result<()> {
        let range = start..start + buffer.len() as u64;
        let mut body = self.source.range(digest, range, Lane::Demand).await?;
        let mut filled = 0;
        while let Some(piece) = body.next().await.transpose()? {
            buffer[filled..][..piece.len()].copy_from_slice(&piece);
            filled += piece.len();
        }
        Ok(())
    }
}

/// Fails unless `bytes` have this digest.
pub fn verify(bytes: &[u8], digest: &Digest) -> Result<()> {
    let mut hasher = Hasher::default();
    hasher.update(bytes);
    Ok(hasher.verify(digest)?)
}
