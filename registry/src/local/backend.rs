//! A layout or an archive as the storage behind a repository.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;

use super::{Extent, Local, Staged};
use crate::backend::Backend;
use crate::digest::check_size;
use crate::oci::{Descriptor, Digest};
use crate::upload::BlobSink;
use crate::{BlobSource, Body, Document, Lane, Reference, Result, Upload};

fn body(extent: Extent) -> Body {
    let len = extent.len();
    let next = |mut extent: Extent| async { Some((extent.next().await, extent)) };
    Body::from_stream(len, stream::unfold(extent, next))
}

impl BlobSource for Arc<Local> {
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        _: Lane,
    ) -> BoxFuture<'a, Result<Body>> {
        Box::pin(async { self.find(digest).await?.slice(digest, range).map(body) })
    }

    /// Every read goes to the file, so nothing was kept.
    fn forget(&self, _: &Digest) {}
}

impl Backend for Arc<Local> {
    fn resolve<'a>(&'a self, reference: &'a Reference) -> BoxFuture<'a, Result<Document>> {
        let pinned = reference.digest().cloned();
        Box::pin(self.run(move |local| local.resolve(pinned.as_ref())))
    }

    fn blob<'a>(&'a self, descriptor: &'a Descriptor) -> BoxFuture<'a, Result<Body>> {
        Box::pin(async {
            let extent = self.find(descriptor.digest()).await?;
            check_size(descriptor.digest(), descriptor.size(), extent.len())?;
            Ok(body(extent))
        })
    }

    fn probe_blob<'a>(&'a self, digest: &'a Digest) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { self.find(digest).await.map(drop) })
    }

    fn put_blob<'a>(&'a self, digest: &'a Digest, bytes: Bytes) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.put(digest, bytes))
    }

    fn upload(&self) -> BoxFuture<'_, Result<Upload>> {
        Box::pin(async {
            let staged = self.run(Local::stage).await?;
            Ok(Upload::new(LocalUpload { local: self.clone(), staged }))
        })
    }

    fn put_manifest<'a>(&'a self, document: &'a Document) -> BoxFuture<'a, Result<()>> {
        self.put_blob(document.descriptor.digest(), document.bytes.clone())
    }

    fn put_tag<'a>(
        &'a self,
        _: &'a Reference,
        document: &'a Document,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            self.put_manifest(document).await?;
            let descriptor = document.descriptor.clone();
            self.run(move |local| local.tag(&descriptor)).await
        })
    }
}

#[derive(Debug)]
struct LocalUpload {
    local: Arc<Local>,
    staged: Staged,
}

impl BlobSink for LocalUpload {
    fn write(&mut self, bytes: Bytes) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.staged.append(bytes))
    }

    fn finish(self: Box<Self>, digest: &Digest) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.local.commit(self.staged, digest).await })
    }
}
