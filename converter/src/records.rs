//! Remembers converted layers in the registry, so that no later run converts them again.
//!
//! A record is a manifest under a tag that is derived from the source layer. It names the blob and
//! the listing of the layer's entries. Nothing can check it without the layer, so records are read
//! only from the destination, whose writers could replace the image anyway, and where the user says.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use lazuli_builder::{Builder, Part};
use lazuli_rafs::oci::BLOB_MEDIA_TYPE;
use lazuli_registry::oci::{Descriptor, MediaType};
use lazuli_registry::{Document, Repository, sha256};
use serde_json::{Value, json};

use crate::blocking;
use crate::pipe::oci_digest;
use crate::{Error, Job, source};

const RECORD_TYPE: &str = "application/vnd.lazuli.layer.v1";
const LISTING_TYPE: &str = "application/vnd.lazuli.listing.v1";
pub const MAX_LISTING_SIZE: u64 = 1 << 30;

/// What a blob was made of, spelled `1:FINGERPRINT:LISTING_SIZE:LISTING_DIGEST`.
#[derive(Clone, Debug)]
pub struct Origin {
    pub fingerprint: String,
    pub listing: Descriptor,
}

impl Origin {
    pub fn parse(text: &str) -> Option<Self> {
        let (fingerprint, listing) = text.strip_prefix("1:")?.split_once(':')?;
        let (size, digest) = listing.split_once(':')?;
        let digest: lazuli_registry::oci::Digest = digest.parse().ok()?;
        let listing = Descriptor::new(LISTING_TYPE.into(), size.parse().ok()?, digest);
        Some(Self { fingerprint: fingerprint.into(), listing })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1:{}:{}:{}", self.fingerprint, self.listing.size(), self.listing.digest())
    }
}

/// A part whose blob is in the destination, with the descriptor of its listing.
#[derive(Debug)]
pub struct Listed {
    pub part: Part,
    pub listing: Descriptor,
}

impl Listed {
    pub fn new(part: Part) -> Self {
        let bytes = part.listing();
        let listing = Descriptor::new(LISTING_TYPE.into(), bytes.len() as u64, sha256(bytes));
        Self { part, listing }
    }
}

pub fn fingerprint(of: &Value) -> String {
    sha256(of.to_string().as_bytes()).digest().into()
}

pub fn blob_descriptor(part: &Part) -> Option<Descriptor> {
    let blob = part.blob()?;
    Some(Descriptor::new(BLOB_MEDIA_TYPE.into(), blob.size, oci_digest(blob.digest)))
}

impl Job<'_> {
    /// Looks in the destination, then in the other repositories, and then at `in_base`.
    /// What is found elsewhere is brought over. A record that does not work only costs time.
    pub(crate) async fn recall(
        self,
        builder: &Arc<Builder>,
        tag: &str,
        in_base: Option<(&Repository, Descriptor)>,
    ) -> Option<Listed> {
        if self.options.no_reuse || self.options.reread {
            return None;
        }
        let own = [(self.destination, None)].into_iter();
        let others = self.options.reuse_from.iter().map(|repository| (repository, None));
        let base = in_base.map(|(repository, listing)| (repository, Some(listing)));
        for (number, (repository, listing)) in own.chain(others).chain(base).enumerate() {
            match self.fetch(builder, repository, tag, listing).await {
                Ok(None) => {}
                Ok(Some(listed)) => {
                    // A base's author is trusted for this run only.
                    if (1..=self.options.reuse_from.len()).contains(&number) {
                        self.record(tag, &listed).await;
                    }
                    return Some(listed);
                }
                Err(error) => self.notice(format!(
                    "cannot reuse {}:{tag}: {}",
                    repository.reference().repository(),
                    lazuli_registry::describe(&error)
                )),
            }
        }
        None
    }

    async fn fetch(
        self,
        builder: &Arc<Builder>,
        repository: &Repository,
        tag: &str,
        listing: Option<Descriptor>,
    ) -> Result<Option<Listed>, Error> {
        let descriptor = match listing {
            Some(listing) if repository.has_blob(listing.digest()).await? => listing,
            Some(_) => return Ok(None),
            None => {
                let Some(record) = repository.find_tag(tag).await? else { return Ok(None) };
                let record = Value::from(source::parse_object("record", &record.bytes)?);
                source::descriptor(&record["layers"][0])?
            }
        };
        let bytes = repository.read_blob(&descriptor, MAX_LISTING_SIZE).await?;
        let builder = builder.clone();
        let part = blocking(move || Ok(builder.load(bytes.into())?)).await?;
        if let Some(blob) = blob_descriptor(&part) {
            self.destination.copy_blob(&blob, repository).await?;
        }
        Ok(Some(Listed { part, listing: descriptor }))
    }

    /// While a blob is uploaded a second time, docker-registry refuses manifests that list it.
    /// So the layers that finish together take turns, and all but the first find it there.
    pub(crate) async fn put_empty_config(self) -> lazuli_registry::Result<Descriptor> {
        let _turn = self.tally.empty_config.lock().await;
        self.put_blob(MediaType::EmptyJSON, Bytes::from_static(b"{}")).await
    }

    pub(crate) async fn record(self, tag: &str, listed: &Listed) {
        if self.options.no_reuse || self.destination.is_local() {
            return;
        }
        let store = async {
            let (config, listing) = tokio::try_join!(
                self.put_empty_config(),
                self.put_blob(LISTING_TYPE.into(), Bytes::copy_from_slice(listed.part.listing())),
            )?;
            let layers: Vec<_> =
                [listing].into_iter().chain(blob_descriptor(&listed.part)).collect();
            let record = json!({
                "schemaVersion": 2,
                "mediaType": MediaType::ImageManifest,
                "artifactType": RECORD_TYPE,
                "config": config,
                "layers": layers,
            });
            let record = Document::from_json(MediaType::ImageManifest, &record)?;
            self.destination.put_other_tag(tag, &record).await
        };
        if let Err(error) = store.await {
            let error = lazuli_registry::describe(&error);
            self.notice(format!("cannot record a layer for later runs to reuse: {error}"));
        }
    }
}
