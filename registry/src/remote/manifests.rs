//! Fetching and storing manifests.

use bytes::Bytes;
use http::{Method, header};

use super::Remote;
use crate::digest::{check_digest, check_size};
use crate::oci::{Descriptor, Digest, DigestAlgorithm, MediaType};
use crate::{
    DOCKER_INDEX, DOCKER_MANIFEST, Document, Error, MAX_MANIFEST_SIZE, Reference, Result, sha256,
};

impl Remote {
    pub async fn resolve(&self, reference: &Reference) -> Result<Document> {
        let digest = reference.digest().map(Digest::as_ref);
        let name = digest.or(reference.tag()).expect("a registry's references have one of them");
        let what = reference.to_string();
        let fetch = self.host.retry().few_tries().run(|| self.get_manifest(name, &what));
        // The caller may have an earlier answer to fall back on, so a silent registry gets less time.
        let bytes = tokio::time::timeout(self.host.transport.deadline / 2, fetch).await;
        Document::from_content(bytes.map_err(|_| Error::Timeout { host: self.host.name.clone() })??)
    }

    pub async fn manifest(&self, descriptor: &Descriptor) -> Result<Bytes> {
        let digest = descriptor.digest();
        let what = self.describe(digest);
        let bytes = self.host.retry().run(|| self.get_manifest(digest.as_ref(), &what)).await?;
        check_digest(digest, sha256(&bytes))?;
        check_size(digest, descriptor.size(), bytes.len() as u64)?;
        Ok(bytes)
    }

    pub(super) async fn get_own_manifest(&self, name: &str, what: &str) -> Result<Bytes> {
        let image = MediaType::ImageManifest;
        let index = MediaType::ImageIndex;
        let request = self.request(Method::GET, &format!("manifests/{name}")).header(
            header::ACCEPT,
            &format!("{image}, {index}, {DOCKER_MANIFEST}, {DOCKER_INDEX}"),
        );
        let mut response = self.send(&request).await?.success(|| what.into()).await?;
        if response.header("content-type").is_some_and(|kind| kind.ends_with("v1+prettyjws")) {
            return Err(Error::unusable(what, "it has Docker's retired schema 1; push it anew"));
        }
        let bytes = response.bytes(MAX_MANIFEST_SIZE).await?;
        let announced = response.header("docker-content-digest").and_then(|text| text.parse().ok());
        let claimed = name.parse().ok().or(announced);
        if let Some(claimed) =
            claimed.filter(|d: &Digest| *d.algorithm() == DigestAlgorithm::Sha256)
        {
            check_digest(&claimed, sha256(&bytes))?;
        }
        Ok(bytes)
    }

    /// Stores a manifest under a tag or a digest.
    pub async fn put_manifest(&self, name: &str, document: &Document) -> Result<()> {
        let what = format!("the manifest {name} of {}/{}", self.host.name, self.name);
        let media_type = document.descriptor.media_type().to_string().parse();
        let media_type = media_type.map_err(|_| Error::unusable(&what, "its type is malformed"))?;
        let request = self
            .request(Method::PUT, &format!("manifests/{name}"))
            .content(media_type, document.bytes.clone());
        self.host.retry().few_tries().run(|| self.submit(&request, &what)).await.map(drop)
    }
}
