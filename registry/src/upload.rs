//! Writing a blob whose digest is known only at its end.

use std::fmt::Debug;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::Result;
use crate::oci::Digest;

/// A blob in the making. Dropping it before [`Upload::finish`] stores nothing.
#[derive(Debug)]
pub struct Upload(Box<dyn BlobSink>);

/// A backend's part of an [`Upload`].
pub(crate) trait BlobSink: Debug + Send {
    fn write(&mut self, bytes: Bytes) -> BoxFuture<'_, Result<()>>;
    fn finish(self: Box<Self>, digest: &Digest) -> BoxFuture<'_, Result<()>>;
}

impl Upload {
    pub(crate) fn new(sink: impl BlobSink + 'static) -> Self {
        Self(Box::new(sink))
    }

    /// Appends bytes, waiting while the destination lags. After an error, start anew.
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.0.write(bytes).await
    }

    /// Stores the blob. A registry checks `digest`; a local store takes the caller's word.
    pub async fn finish(self, digest: &Digest) -> Result<()> {
        self.0.finish(digest).await
    }
}
