//! The image that `--base` names, as one platform's conversion uses it.

use std::sync::Arc;

use lazuli_builder::Base;
use lazuli_rafs::oci::ORIGIN_ANNOTATION;
use lazuli_registry::oci::{Descriptor, Platform};
use lazuli_registry::{Repository, format_platform};

use crate::converted::Converted;
use crate::records::{MAX_LISTING_SIZE, Origin};
use crate::{Error, Job};

#[derive(Debug)]
pub struct BaseImage<'a> {
    pub repository: &'a Repository,
    pub image: &'a Converted,
    pub chunks: Arc<Base>,
    /// Equal for two bases only if `chunks` is.
    pub identity: String,
}

fn origin_of(blob: &serde_json::Value) -> Option<Origin> {
    Origin::parse(blob["annotations"][ORIGIN_ANNOTATION].as_str()?)
}

impl BaseImage<'_> {
    /// The listing of the base's blob that was made of these very layers, if there is one.
    pub fn listing(&self, fingerprint: &str) -> Option<Descriptor> {
        let mut origins = self.image.blobs.iter().filter_map(origin_of);
        Some(origins.find(|origin| origin.fingerprint == fingerprint)?.listing)
    }
}

impl<'a> Job<'a> {
    pub(crate) async fn base(self, platform: &Platform) -> Result<Option<BaseImage<'a>>, Error> {
        let Some(repository) = &self.options.base else { return Ok(None) };
        let Some(image) = self.bases.iter().find(|image| image.is_for(platform)) else {
            self.notice(format!("the base has no image for {}", format_platform(platform)));
            return Ok(None);
        };
        let tree = image.open(&repository.clone().into()).await.map_err(Error::in_base)?.tree;
        let chunk_size = tree.bootstrap.chunk_size();
        if chunk_size != self.options.builder.chunk_size {
            return Err(Error::BaseChunkSize(chunk_size >> 10));
        }
        let mut chunks = Base::new(&tree.bootstrap, &tree.tables);
        let mut identity = image.rafs.bootstrap_layer().digest().to_string();
        for blob in tree.bootstrap.blobs() {
            let origin = image
                .layer(&blob.id)
                .and_then(origin_of)
                .filter(|_| chunks.lacks_part_of(&blob.id));
            // Only a registry keeps listings, and only while it keeps their records.
            if let Some(Origin { listing, .. }) = origin
                && let Ok(bytes) = repository.read_blob(&listing, MAX_LISTING_SIZE).await
            {
                chunks.add_listing(&bytes);
                identity += listing.digest().as_ref();
            }
        }
        if chunks.blob_count() == 0 {
            self.notice("the base has no blob of zstd chunks with BLAKE3 digests to share".into());
        }
        Ok(Some(BaseImage { repository, image, chunks: chunks.into(), identity }))
    }
}
