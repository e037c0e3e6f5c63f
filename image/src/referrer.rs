//! Finds the RAFS image that was published as a referrer of an ordinary one.

use lazuli_rafs::oci::MANIFEST_ARTIFACT_TYPE;
use lazuli_registry::oci::{Descriptor, Digest, MediaType};
use lazuli_registry::{Document, Repository, Result};

use crate::RafsManifest;

const MAX_CANDIDATES: usize = 8;

/// Of several, takes the last that the registry lists, and prefers one with a start-up pack.
pub async fn find(repository: &Repository, subject: &Digest) -> Result<Option<RafsManifest>> {
    // nydusify gives no type, and registries then report that of the config.
    let may_be_rafs = |entry: &&Descriptor| {
        entry.artifact_type().as_ref().is_none_or(|kind| {
            [MediaType::ImageConfig, MANIFEST_ARTIFACT_TYPE.into()].contains(kind)
        })
    };
    let referrers = repository.referrers(subject).await?;
    let mut found = None;
    for entry in referrers.iter().rev().filter(may_be_rafs).take(MAX_CANDIDATES) {
        let document = match repository.manifest(entry).await {
            // A list under a tag outlives what it names.
            Err(error) if error.is_not_found() => continue,
            other => other?,
        };
        let Ok(document) = Document::from_content(document.bytes) else { continue };
        let Ok(Some(manifest)) = RafsManifest::parse(&document) else { continue };
        if manifest.subject() != Some(subject) {
            continue;
        }
        if manifest.pack_layer().is_some() {
            return Ok(Some(manifest));
        }
        found.get_or_insert(manifest);
    }
    Ok(found)
}
