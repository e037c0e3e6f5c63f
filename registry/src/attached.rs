//! What a repository holds beside the image that its reference names: other tags, and referrers.

use serde_json::{Value, json};

use crate::document::{parse_bounded_json, parse_json};
use crate::oci::{Descriptor, Digest, MediaType};
use crate::remote::Remote;
use crate::{Document, Error, Repository, Result};

impl Repository {
    /// What another tag of this repository names. Layouts and archives are not searched.
    pub async fn find_tag(&self, tag: &str) -> Result<Option<Document>> {
        let Some(remote) = self.backend.as_registry() else { return Ok(None) };
        let reference = format!("{}:{tag}", self.reference().repository()).parse()?;
        match remote.resolve(&reference).await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    /// Stores a manifest under another tag of this repository.
    pub async fn put_other_tag(&self, tag: &str, document: &Document) -> Result<()> {
        self.registry()?.put_manifest(tag, document).await
    }

    /// The manifests that say they are about `subject`. Anyone who may push here can add one.
    pub async fn referrers(&self, subject: &Digest) -> Result<Vec<Descriptor>> {
        let Some(remote) = self.backend.as_registry() else { return Ok(Vec::new()) };
        let pages = match remote.referrers(subject).await? {
            Some(pages) => pages,
            None => Vec::from_iter(self.find_tag(&fallback_tag(subject)).await?),
        };
        let mut referrers = Vec::new();
        for page in &pages {
            let entries = entries(page)?.into_iter();
            referrers.extend(entries.filter_map(|entry| serde_json::from_value(entry).ok()));
        }
        Ok(referrers)
    }

    /// Stores a manifest that has a subject. A registry without the referrers API gets the list that
    /// the specification keeps under a tag, in which it replaces those of the same `artifact_type`.
    pub async fn put_referrer(
        &self,
        document: &Document,
        artifact_type: &str,
        subject: &Digest,
    ) -> Result<()> {
        self.put_manifest(document).await?;
        if self.registry()?.referrers(subject).await?.is_some() {
            return Ok(());
        }
        let tag = fallback_tag(subject);
        let old = self.find_tag(&tag).await?;
        if old.as_ref().is_some_and(|old| *old.descriptor.media_type() != MediaType::ImageIndex) {
            return Err(Error::unusable(format!("the tag {tag}"), "it is not a list of referrers"));
        }
        let mut entries = old.as_ref().map(entries).transpose()?.unwrap_or_default();
        entries.retain(|entry| entry["artifactType"] != artifact_type);
        let mut entry = json!(document.descriptor);
        entry["artifactType"] = artifact_type.into();
        let manifest: Value = parse_json("the referrer", &document.bytes)?;
        if let Some(annotations) = manifest.get("annotations") {
            entry["annotations"] = annotations.clone();
        }
        entries.push(entry);
        let index =
            json!({ "schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": entries });
        self.put_other_tag(&tag, &Document::from_json(MediaType::ImageIndex, &index)?).await
    }

    fn registry(&self) -> Result<&Remote> {
        let registry = self.backend.as_registry();
        registry.ok_or_else(|| Error::unusable(self.reference(), "it is not in a registry"))
    }
}

/// `sha256-HEX`, which cosign's tags start with too.
pub fn fallback_tag(subject: &Digest) -> String {
    format!("{}-{}", subject.algorithm(), subject.digest())
}

fn entries(page: &Document) -> Result<Vec<Value>> {
    let mut index: Value = parse_bounded_json("the list of referrers", &page.bytes)?;
    let entries = index.get_mut("manifests").and_then(Value::as_array_mut);
    Ok(entries.map(std::mem::take).unwrap_or_default())
}
