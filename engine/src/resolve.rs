//! From an image's name to its RAFS manifest, with or without the registry.

use std::time::Duration;

use lazuli_rafs::oci::{BOOTSTRAP_ANNOTATION, MANIFEST_ARTIFACT_TYPE, OS_FEATURE};
use lazuli_registry::oci::{Descriptor, ImageIndex, ImageManifest, Platform};
use lazuli_registry::{Document, Manifest, Repository, format_platform, platform_matches};

use super::{Error, Result};
use crate::cache::{Cache, Shelf};
use crate::load::documents;

/// How long a registry may take over a tag before its last answer is used.
const TAG_PATIENCE: Duration = Duration::from_secs(5);

pub struct Resolved {
    pub document: Document,
    pub manifest: ImageManifest,
    pub bootstrap_layer: Descriptor,
}

pub fn annotation<'a>(layer: &'a Descriptor, key: &str) -> Option<&'a str> {
    layer.annotations().as_ref()?.get(key).map(String::as_str)
}

pub fn is_known(cache: &Cache, repository: &Repository) -> bool {
    cache.path(Shelf::Tags, &repository.reference().to_string()).exists()
}

pub async fn resolve(
    cache: &Cache,
    repository: &Repository,
    platform: &Platform,
    follow_referrers: bool,
    notices: &mut Vec<String>,
) -> Result<Resolved> {
    let reference = repository.reference();
    let mut document = look_up(cache, repository, notices).await?;
    if let Manifest::Index(index) = document.parse()? {
        let chosen = choose(&index, platform);
        let chosen = chosen.ok_or_else(|| {
            Error::NoPlatform(reference.clone().into(), format_platform(platform))
        })?;
        document = match documents::get_manifest(cache, chosen.digest()) {
            Some(document) => document,
            None => Document::from_content(repository.manifest(chosen).await?.bytes)?,
        };
    }
    if follow_referrers {
        document = follow(cache, repository, document).await?;
    }
    let not_converted = || Error::NotConverted(reference.clone().into());
    let Manifest::Image(manifest) = document.parse()? else { return Err(not_converted()) };
    let last_layer =
        manifest.layers().last().filter(|layer| annotation(layer, BOOTSTRAP_ANNOTATION).is_some());
    let bootstrap_layer = last_layer.ok_or_else(not_converted)?.clone();
    documents::put(cache, document.descriptor.digest(), &document.bytes)?;
    Ok(Resolved { document, manifest, bootstrap_layer })
}

/// Replaces an ordinary manifest with its RAFS referrer, if it has one or had one when last asked.
async fn follow(cache: &Cache, repository: &Repository, document: Document) -> Result<Document> {
    let Manifest::Image(manifest) = document.parse()? else { return Ok(document) };
    if manifest.layers().iter().any(|layer| annotation(layer, BOOTSTRAP_ANNOTATION).is_some()) {
        return Ok(document);
    }
    let subject = document.descriptor.digest();
    documents::put(cache, subject, &document.bytes)?;
    let key = format!("referrer of {}", repository.reference().with_digest(subject.clone()));
    let found = match super::referrer::find(repository, subject).await {
        Err(error) if error.is_unreachable() => {
            Some(documents::get_answer(cache, Shelf::Documents, &key).ok_or(error)?)
        }
        other => other?,
    };
    let Some(found) = found else { return Ok(document) };
    documents::put_answer(cache, Shelf::Documents, &key, &found)?;
    Ok(found)
}

async fn look_up(
    cache: &Cache,
    repository: &Repository,
    notices: &mut Vec<String>,
) -> Result<Document> {
    let reference = repository.reference();
    let name = reference.to_string();
    let last_answer = documents::get_answer(cache, Shelf::Tags, &name);
    let known = match reference.digest() {
        None => last_answer,
        Some(pinned) => last_answer
            .filter(|document| document.descriptor.digest() == pinned)
            .or_else(|| documents::get_manifest(cache, pinned)),
    };
    let document = match known {
        None => repository.resolve().await?,
        Some(known) if reference.digest().is_some() => known,
        Some(known) => match tokio::time::timeout(TAG_PATIENCE, repository.resolve()).await {
            Ok(Ok(document)) => document,
            Ok(Err(error)) if !error.is_unreachable() => return Err(error.into()),
            _ => {
                notices.push(format!(
                    "the registry cannot be reached; using {name} as it was last seen"
                ));
                known
            }
        },
    };
    match documents::put_answer(cache, Shelf::Tags, &name, &document) {
        // A restart opens each image by digest, and must do so on a full disk too.
        Err(error) if error.is_full() && reference.digest().is_some() => Ok(document),
        other => other.map(|()| document),
    }
}

/// Prefers the RAFS manifest where an index has an ordinary one for the platform too.
fn choose<'a>(index: &'a ImageIndex, wanted: &Platform) -> Option<&'a Descriptor> {
    let is_marked = |entry: &Descriptor| {
        let features =
            entry.platform().iter().flat_map(|platform| platform.os_features().iter().flatten());
        entry
            .artifact_type()
            .as_ref()
            .is_some_and(|kind| kind.to_string() == MANIFEST_ARTIFACT_TYPE)
            || features.into_iter().any(|feature| feature == OS_FEATURE)
    };
    let fits = |entry: &&Descriptor| {
        entry.platform().as_ref().is_none_or(|offered| platform_matches(wanted, offered))
    };
    index
        .manifests()
        .iter()
        .filter(fits)
        .min_by_key(|entry| (entry.platform().is_none(), !is_marked(entry)))
}
