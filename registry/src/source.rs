//! The one way to read an image's blobs, wherever they lie.

use std::ops::Range;

use futures_util::future::BoxFuture;

use crate::oci::Digest;
use crate::{Body, Lane, Result};

/// Gives ranges of blobs. It is not trusted: the reader checks what it gets.
pub trait BlobSource: Send + Sync {
    /// Streams exactly these bytes of a blob.
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        lane: Lane,
    ) -> BoxFuture<'a, Result<Body>>;

    /// Drops whatever was kept about a blob, such as a redirect. Call it when bytes proved wrong.
    fn forget(&self, digest: &Digest);
}
