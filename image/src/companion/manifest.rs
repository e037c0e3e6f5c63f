//! A companion's manifest.
//!
//! It is an OCI artifact. Its annotations give its version, the manifest that it belongs to, and
//! the diff IDs that its maker checked. Its layers are the indexes and converted layers, then a
//! seal and a pack if it has them, and last the bootstrap. It lists none of the image's blobs.

use lazuli_registry::oci::{Descriptor, Digest, ImageManifest, MediaType};
use lazuli_registry::{Document, Manifest, Reference};
use serde_json::{Value, json};

use super::CompanionProblem;
use crate::Result;
use crate::identity::diff_ids;

const VERSION: u32 = 1;
const ARTIFACT_TYPE: &str = "application/vnd.lazuli.companion";
const BOOTSTRAP_TYPE: &str = "application/vnd.lazuli.bootstrap.v1.tar+gzip";
const VERSION_ANNOTATION: &str = "lazuli.companion.version";
const MANIFEST_ANNOTATION: &str = "lazuli.companion.manifest";
const DIFF_IDS_ANNOTATION: &str = "lazuli.companion.diff-ids";

/// A companion that belongs to the manifest for which it was looked up.
#[derive(Debug, Clone)]
pub struct Companion {
    /// Its repository and its digest.
    pub reference: Reference,
    pub document: Document,
    /// The last one is the bootstrap's.
    pub layers: Vec<Descriptor>,
    /// Those that the image's layers were found to have, lowest first.
    pub diff_ids: Vec<Digest>,
}

/// The manifest of a companion for `image`, whose layers the caller found to have `diff_ids`.
/// `config` describes the empty JSON object.
pub fn companion_manifest(
    image: &Digest,
    diff_ids: &[&str],
    config: &Descriptor,
    mut layers: Vec<Descriptor>,
    mut bootstrap: Descriptor,
) -> Result<Document> {
    bootstrap.set_media_type(BOOTSTRAP_TYPE.into());
    layers.push(bootstrap);
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MediaType::ImageManifest,
        "artifactType": ARTIFACT_TYPE,
        "config": config,
        "layers": layers,
        "annotations": {
            VERSION_ANNOTATION: VERSION.to_string(),
            MANIFEST_ANNOTATION: image,
            DIFF_IDS_ANNOTATION: diff_ids.join(","),
        },
    });
    Ok(Document::from_json(MediaType::ImageManifest, &manifest)?)
}

impl Companion {
    /// Fails unless `document`, which was found at `name`, is a companion of the manifest `image`.
    pub fn parse(name: &Reference, document: Document, image: &Digest) -> Result<Self> {
        let malformed = |reason| CompanionProblem::malformed(reason).at(name);
        // Nothing else is read first, since a newer version may have any other form.
        match version(&document) {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => {
                return Err(CompanionProblem::NewerVersion(newer).at(name));
            }
            _ => return Err(malformed("it has no companion's version")),
        }
        let Ok(Manifest::Image(parsed)) = document.parse() else {
            return Err(malformed("it is no valid OCI manifest"));
        };
        let owner = annotation(&parsed, MANIFEST_ANNOTATION);
        let owner = owner.ok_or_else(|| malformed("it names no image"))?;
        if owner != image.as_ref() {
            let shown = owner.chars().take(image.as_ref().len()).collect();
            return Err(CompanionProblem::OtherManifest(shown).at(name));
        }
        let diff_ids = annotation(&parsed, DIFF_IDS_ANNOTATION)
            .and_then(|list| list.split_terminator(',').map(|id| id.parse().ok()).collect())
            .ok_or_else(|| malformed("it has no valid list of diff IDs"))?;
        let layers = parsed.layers().clone();
        if layers.last().is_none_or(|last| *last.media_type() != BOOTSTRAP_TYPE.into()) {
            return Err(malformed("its last layer is no bootstrap"));
        }
        let reference = name.with_digest(document.descriptor.digest().clone());
        Ok(Self { reference, document, layers, diff_ids })
    }

    /// The digest of its manifest, which covers all of it.
    pub fn digest(&self) -> &Digest {
        self.document.descriptor.digest()
    }

    /// Fails unless it vouches for exactly the diff IDs that the image's config lists.
    pub fn check_diff_ids(&self, config: &[u8]) -> Result<()> {
        if diff_ids(config)? == self.diff_ids {
            return Ok(());
        }
        let reason = "it vouches for other diff IDs than the image's";
        Err(CompanionProblem::malformed(reason).at(&self.reference))
    }
}

fn version(document: &Document) -> Option<u32> {
    let manifest: Value = lazuli_registry::parse_bounded_json("manifest", &document.bytes).ok()?;
    manifest["annotations"][VERSION_ANNOTATION].as_str()?.parse().ok()
}

fn annotation<'a>(manifest: &'a ImageManifest, key: &str) -> Option<&'a str> {
    manifest.annotations().as_ref()?.get(key).map(String::as_str)
}
