//! From an image's name to its RAFS manifest, with or without the registry.

use lazuli_rafs::oci::{MANIFEST_ARTIFACT_TYPE, OS_FEATURE};
use lazuli_registry::oci::{Descriptor, ImageIndex, Platform};
use lazuli_registry::{Document, Manifest, Repository, format_platform, platform_matches};

use crate::{
    Category, CompanionFinder, Error, RafsManifest, Result, Storage, documents, names, referrer,
};

/// Finds the RAFS manifest that the repository's reference means on `platform`.
///
/// `follow_referrers` lets a RAFS referrer stand in for an ordinary image, and `companions` finds
/// the companion of one that has no such referrer. `notices` gets what the user should know
/// although a manifest was found.
pub async fn resolve(
    storage: &dyn Storage,
    repository: &Repository,
    platform: &Platform,
    follow_referrers: bool,
    companions: Option<&CompanionFinder>,
    notices: &mut Vec<String>,
) -> Result<RafsManifest> {
    let reference = repository.reference();
    let (mut document, freshness) = names::look_up(storage, repository, notices).await?;
    if let Manifest::Index(index) = document.parse()? {
        let no_platform = || Error::NoPlatform(reference.clone().into(), format_platform(platform));
        let chosen = choose(&index, platform).ok_or_else(no_platform)?;
        document = match documents::get_manifest(storage, chosen.digest()) {
            Some(document) => document,
            None => Document::from_content(repository.manifest(chosen).await?.bytes)?,
        };
    }
    let mut manifest = RafsManifest::parse(&document)?;
    if manifest.is_none() && follow_referrers && !companions.is_some_and(CompanionFinder::is_pinned)
    {
        manifest = follow(storage, repository, &document).await?;
    }
    if let Some(finder) = companions.filter(|_| manifest.is_none() && !repository.is_local()) {
        let digest = document.descriptor.digest();
        let found = finder.find_for_asker(storage, repository, digest, freshness, notices).await?;
        manifest = Some(RafsManifest::with_companion(&document, found)?);
    }
    let manifest = manifest.ok_or_else(|| Error::NotConverted(reference.clone().into()))?;
    documents::put(storage, manifest.digest(), &manifest.document.bytes)?;
    Ok(manifest)
}

/// The RAFS referrer of an ordinary manifest, if it has one or had one when last asked.
async fn follow(
    storage: &dyn Storage,
    repository: &Repository,
    ordinary: &Document,
) -> Result<Option<RafsManifest>> {
    let subject = ordinary.descriptor.digest();
    documents::put(storage, subject, &ordinary.bytes)?;
    let key = format!("referrer of {}", repository.reference().with_digest(subject.clone()));
    let found = match referrer::find(repository, subject).await {
        Err(error) if error.is_unreachable() => {
            let last_answer = documents::get_answer(storage, Category::Document, &key);
            return RafsManifest::parse(&last_answer.ok_or(error)?);
        }
        other => other?,
    };
    if let Some(found) = &found {
        documents::put_answer(storage, Category::Document, &key, &found.document)?;
    }
    Ok(found)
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
