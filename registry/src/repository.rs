//! One interface to registries, layouts and archives.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::backend::Backend;
use crate::digest::{check_digest, check_limit};
use crate::local::unblock;
use crate::oci::{Descriptor, Digest, MediaType};
use crate::{
    BlobSource, Body, Document, Error, Hasher, MAX_MANIFEST_SIZE, Reference, Result, Upload, sha256,
};

/// Who waits for a request. Each lane has its own connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Demand,
    /// Pauses as a whole when the registry asks for less traffic.
    Background,
}

/// The manifests and blobs at one [`Reference`]. Clones are cheap and share everything.
#[derive(Clone, Debug)]
pub struct Repository {
    reference: Arc<Reference>,
    pub(crate) backend: Arc<dyn Backend>,
}

impl Repository {
    pub(crate) fn new(reference: Reference, backend: Arc<dyn Backend>) -> Self {
        Self { reference: Arc::new(reference), backend }
    }

    /// The name that this was opened by.
    pub fn reference(&self) -> &Reference {
        &self.reference
    }

    /// Whether this is a layout or an archive.
    pub fn is_local(&self) -> bool {
        self.reference.is_local()
    }

    /// Fetches what the reference names now. Gives up early on a registry that is down.
    pub async fn resolve(&self) -> Result<Document> {
        let document = self.backend.resolve(&self.reference).await?;
        if let Some(expected) = self.reference.digest() {
            check_digest(expected, document.descriptor.digest().clone())?;
        }
        Ok(document)
    }

    /// Fetches and verifies a manifest that an index lists.
    pub async fn manifest(&self, descriptor: &Descriptor) -> Result<Document> {
        check_limit(descriptor, MAX_MANIFEST_SIZE)?;
        let bytes = match self.backend.as_registry() {
            Some(registry) => registry.manifest(descriptor).await?,
            None => self.read_blob(descriptor, MAX_MANIFEST_SIZE).await?,
        };
        Ok(Document { descriptor: descriptor.clone(), bytes })
    }

    /// Fetches and verifies a whole blob of at most `limit` bytes.
    pub async fn read_blob(&self, descriptor: &Descriptor, limit: u64) -> Result<Bytes> {
        check_limit(descriptor, limit)?;
        let bytes = self.blob(descriptor).await?.collect().await?;
        check_digest(descriptor.digest(), sha256(&bytes))?;
        Ok(bytes)
    }

    /// Streams a whole blob. Its size is checked; checking its digest is left to the caller.
    pub async fn blob(&self, descriptor: &Descriptor) -> Result<Body> {
        self.backend.blob(descriptor).await
    }

    /// Streams exactly these bytes of a blob, unverified.
    pub async fn range(&self, digest: &Digest, range: Range<u64>, lane: Lane) -> Result<Body> {
        if range.start > range.end {
            return Err(Error::unusable(digest, format!("the range {range:?} runs backwards")));
        }
        self.backend.range(digest, range, lane).await
    }

    /// Drops the redirect and the spooled copy kept for a blob. Call it when bytes proved wrong.
    pub fn forget(&self, digest: &Digest) {
        self.backend.forget(digest);
    }

    /// Opens connections ahead of need. Failures are left for real requests to report.
    pub async fn warm(&self, lane: Lane, connections: usize) {
        if let Some(registry) = self.backend.as_registry() {
            registry.warm(lane, connections).await;
        }
    }

    /// Whether the blob is there.
    pub async fn has_blob(&self, digest: &Digest) -> Result<bool> {
        match self.backend.probe_blob(digest).await {
            Err(error) if error.is_not_found() => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Asks the registry to link a blob from another of its repositories. False if it will not.
    pub async fn mount_blob(&self, descriptor: &Descriptor, from: &Self) -> Result<bool> {
        match (self.backend.as_registry(), from.backend.as_registry()) {
            (Some(to), Some(from)) => to.mount(descriptor.digest(), from).await,
            _ => Ok(false),
        }
    }

    /// Stores a blob, unless it is there already.
    pub async fn put_blob(&self, media_type: MediaType, bytes: Bytes) -> Result<Descriptor> {
        let Document { descriptor, bytes } = unblock(|| Document::new(media_type, bytes)).await;
        if !self.has_blob(descriptor.digest()).await? {
            self.backend.put_blob(descriptor.digest(), bytes).await?;
        }
        Ok(descriptor)
    }

    /// Starts a blob whose digest is not known yet.
    pub async fn upload(&self) -> Result<Upload> {
        self.backend.upload().await
    }

    /// Brings a blob over in the cheapest way: not at all, by a mount, or as a verified stream.
    pub async fn copy_blob(&self, descriptor: &Descriptor, from: &Self) -> Result<()> {
        if self.has_blob(descriptor.digest()).await? || self.mount_blob(descriptor, from).await? {
            return Ok(());
        }
        let mut body = from.blob(descriptor).await?;
        let mut upload = self.upload().await?;
        let mut hasher = Hasher::default();
        while let Some(piece) = body.next().await.transpose()? {
            hasher.update(&piece);
            upload.write(piece).await?;
        }
        hasher.verify(descriptor.digest())?;
        upload.finish(descriptor.digest()).await
    }

    /// Stores a manifest under its digest alone.
    pub async fn put_manifest(&self, document: &Document) -> Result<()> {
        self.backend.put_manifest(document).await
    }

    /// Stores a manifest and points the reference's tag at it, in one step.
    pub async fn put_tag(&self, document: &Document) -> Result<()> {
        let digest = document.descriptor.digest();
        if self.reference.digest().is_some_and(|pinned| pinned != digest) {
            let reason = format!("the new image has the digest {digest}; name a tag instead");
            return Err(Error::unusable(&self.reference, reason));
        }
        self.backend.put_tag(&self.reference, document).await
    }
}

impl BlobSource for Repository {
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        lane: Lane,
    ) -> BoxFuture<'a, Result<Body>> {
        Box::pin(Self::range(self, digest, range, lane))
    }

    fn forget(&self, digest: &Digest) {
        Self::forget(self, digest);
    }
}
