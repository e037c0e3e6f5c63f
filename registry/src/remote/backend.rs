//! A registry as the storage behind a repository.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;

use super::Remote;
use super::download::Download;
use super::push::Session;
use crate::backend::Backend;
use crate::oci::{Descriptor, Digest};
use crate::upload::BlobSink;
use crate::{BlobSource, Body, Document, Lane, Reference, Result, Upload};

fn body(download: Download) -> Body {
    let len = download.remaining();
    let next = |mut download: Download| async { Some((download.next().await, download)) };
    Body::from_stream(len, stream::unfold(download, next))
}

impl BlobSource for Arc<Remote> {
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        lane: Lane,
    ) -> BoxFuture<'a, Result<Body>> {
        Box::pin(async move { Download::part(self, digest, range, lane).await.map(body) })
    }

    fn forget(&self, digest: &Digest) {
        Remote::forget(self, digest);
    }
}

impl Backend for Arc<Remote> {
    fn resolve<'a>(&'a self, reference: &'a Reference) -> BoxFuture<'a, Result<Document>> {
        Box::pin(Remote::resolve(self, reference))
    }

    fn blob<'a>(&'a self, descriptor: &'a Descriptor) -> BoxFuture<'a, Result<Body>> {
        Box::pin(async {
            Download::whole(self, descriptor.digest(), descriptor.size()).await.map(body)
        })
    }

    fn probe_blob<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, Result<()>> {
        Box::pin(Remote::probe_blob(self, digest))
    }

    fn put_blob<'a>(&'a self, digest: &'a Digest, bytes: Bytes) -> BoxFuture<'a, Result<()>> {
        Box::pin(Remote::put_blob(self, digest, bytes))
    }

    fn upload(&self) -> BoxFuture<'_, Result<Upload>> {
        Box::pin(async { Session::start(self).await.map(Upload::new) })
    }

    fn put_manifest<'a>(&'a self, document: &'a Document) -> BoxFuture<'a, Result<()>> {
        Box::pin(Remote::put_manifest(self, document.descriptor.digest().as_ref(), document))
    }

    fn put_tag<'a>(
        &'a self,
        reference: &'a Reference,
        document: &'a Document,
    ) -> BoxFuture<'a, Result<()>> {
        let name = reference.tag().unwrap_or(document.descriptor.digest().as_ref());
        Box::pin(Remote::put_manifest(self, name, document))
    }

    fn as_registry(&self) -> Option<&Remote> {
        Some(self)
    }
}

impl BlobSink for Session {
    fn write(&mut self, bytes: Bytes) -> BoxFuture<'_, Result<()>> {
        Box::pin(Session::write(self, bytes))
    }

    fn finish(self: Box<Self>, digest: &Digest) -> BoxFuture<'_, Result<()>> {
        Box::pin(Session::finish(*self, digest))
    }
}
