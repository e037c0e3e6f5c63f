//! Which repository each of an image's blobs comes from.

use std::collections::HashSet;
use std::ops::Range;

use futures_util::future::BoxFuture;
use lazuli_registry::oci::{Descriptor, Digest};
use lazuli_registry::{BlobSource, Body, Lane, Repository};

use crate::RafsManifest;

/// An image's own repository, and its companion's if it has one.
#[derive(Debug, Clone)]
pub struct ImageSource {
    image: Repository,
    /// With the digests of the image's own config and layers. All other blobs are the companion's.
    companion: Option<(Repository, HashSet<Digest>)>,
}

impl From<Repository> for ImageSource {
    fn from(image: Repository) -> Self {
        Self { image, companion: None }
    }
}

impl ImageSource {
    pub(crate) fn with_companion(
        image: Repository,
        companion: Repository,
        manifest: &RafsManifest,
    ) -> Self {
        let own = manifest.own_layers().iter().chain([manifest.config()]);
        let own = own.map(|blob| blob.digest().clone()).collect();
        Self { image, companion: Some((companion, own)) }
    }

    /// Streams a whole blob, as [`Repository::blob`] does.
    pub async fn blob(&self, blob: &Descriptor) -> lazuli_registry::Result<Body> {
        self.holder_of(blob.digest()).blob(blob).await
    }

    fn holder_of(&self, blob: &Digest) -> &Repository {
        match &self.companion {
            Some((companion, own)) if !own.contains(blob) => companion,
            _ => &self.image,
        }
    }
}

impl BlobSource for ImageSource {
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        lane: Lane,
    ) -> BoxFuture<'a, lazuli_registry::Result<Body>> {
        BlobSource::range(self.holder_of(digest), digest, range, lane)
    }

    fn forget(&self, digest: &Digest) {
        self.holder_of(digest).forget(digest);
    }
}
