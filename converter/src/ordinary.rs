//! Lists the ordinary images under a name, for the commands that work on their companions.

use lazuli_registry::oci::{Digest, Platform};
use lazuli_registry::{Document, Repository, platform_matches};
use serde_json::Value;

use crate::index::chosen_leaves;
use crate::source::{self, SourceImage};
use crate::{Error, NotAnImage, Skipped};

#[derive(Debug)]
pub struct Ordinary {
    pub document: Document,
    pub image: SourceImage,
}

/// The manifests at or beneath a name, but for those of unwanted platforms.
#[derive(Debug, Default)]
pub struct Listed {
    pub ordinary: Vec<Ordinary>,
    /// The RAFS images, each with its platform if an index names that.
    pub converted: Vec<(Digest, Option<Platform>)>,
    pub skipped: Vec<Skipped>,
}

/// Takes the images for `platforms`, or all if that is empty. Fails if there is none.
pub async fn list(
    repository: &Repository,
    root: &Document,
    platforms: &[Platform],
) -> Result<Listed, Error> {
    let mut offered = Vec::new();
    let mut wants = |platform: Platform| {
        let matches = |wanted| platform_matches(wanted, &platform);
        let wants = platforms.is_empty() || platforms.iter().any(matches);
        offered.push(platform);
        wants
    };
    let choose = |entry: &Value| named_platform(entry).is_none_or(&mut wants);
    let mut listed = Listed::default();
    let mut first_reason = None;
    for (entry, document) in chosen_leaves(repository, root, choose).await? {
        // A node takes the type from the content too, which the digest covers.
        let document = Document::from_content(document.bytes)?;
        let digest = document.descriptor.digest().clone();
        let named = named_platform(&entry);
        match SourceImage::read(repository, &document).await {
            Ok(image) if named.is_none() && !wants(image.platform.clone()) => {}
            Ok(mut image) => {
                // An index may name a variant that the config leaves out.
                image.platform = named.unwrap_or(image.platform);
                listed.ordinary.push(Ordinary { document, image });
            }
            Err(Error::NotAnImage(NotAnImage::Converted)) => listed.converted.push((digest, named)),
            Err(Error::NotAnImage(reason)) => {
                listed
                    .skipped
                    .push(Skipped { digest: digest.to_string(), reason: reason.to_string() });
                first_reason.get_or_insert(reason);
            }
            Err(error) => return Err(error),
        }
    }
    if listed.converted.iter().all(|(_, platform)| platform.is_some()) {
        source::require_platforms(platforms, &offered)?;
    }
    if listed.ordinary.is_empty() && listed.converted.is_empty() {
        return Err(Error::NoImage(first_reason.unwrap_or(NotAnImage::Empty)));
    }
    Ok(listed)
}

/// The platform in an entry of an index, whatever its system.
fn named_platform(entry: &Value) -> Option<Platform> {
    serde_json::from_value(entry["platform"].clone()).ok()
}
