//! What a kind of storage must do to stand behind a [`crate::Repository`].
//!
//! A registry and a folder or tar file are the two kinds. The repository adds what is the same
//! for all of them: limits, and the checks against digests.

use std::fmt::Debug;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::oci::{Descriptor, Digest};
use crate::remote::Remote;
use crate::{BlobSource, Body, Document, Reference, Result, Upload};

pub(crate) trait Backend: BlobSource + Debug {
    /// The manifest or index that the reference names now.
    fn resolve<'a>(&'a self, reference: &'a Reference) -> BoxFuture<'a, Result<Document>>;

    /// A whole blob, which must have the descriptor's size.
    fn blob<'a>(&'a self, descriptor: &'a Descriptor) -> BoxFuture<'a, Result<Body>>;

    /// Fails with [`crate::Error::NotFound`] if the blob is missing.
    fn probe_blob<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, Result<()>>;

    fn put_blob<'a>(&'a self, digest: &'a Digest, bytes: Bytes) -> BoxFuture<'a, Result<()>>;

    fn upload(&self) -> BoxFuture<'_, Result<Upload>>;

    /// Stores a manifest under its digest alone.
    fn put_manifest<'a>(&'a self, document: &'a Document) -> BoxFuture<'a, Result<()>>;

    /// Stores a manifest and points the reference's tag at it.
    fn put_tag<'a>(
        &'a self,
        reference: &'a Reference,
        document: &'a Document,
    ) -> BoxFuture<'a, Result<()>>;

    /// Only a registry has connections, referrers and mounts, and keeps manifests apart from blobs.
    fn as_registry(&self) -> Option<&Remote> {
        None
    }
}
