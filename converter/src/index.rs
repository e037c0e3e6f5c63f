//! Walks the source's manifest or index, and converts every image that is wanted.

use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lazuli_registry::oci::{MediaType, Platform};
use lazuli_registry::{DOCKER_INDEX, Document, Repository, platform_matches};
use serde_json::Value;

use crate::beside::Pair;
use crate::image::point_at;
use crate::source::{self, SourceImage};
use crate::{Error, ImageReport, Job, NotAnImage, Progress, Skipped, Stale};

const MAX_NESTING: usize = 8;
const MAX_MANIFESTS: usize = 1024;
const TOO_MANY_MANIFESTS: Error =
    Error::Limit { most: MAX_MANIFESTS, what: "entries in its indexes" };
const DOCKER_REFERENCE_TYPE: &str = "vnd.docker.reference.type";
const DOCKER_REFERENCE_DIGEST: &str = "vnd.docker.reference.digest";

pub struct Walk<'a> {
    job: Job<'a>,
    source: &'a Repository,
    /// Every Linux platform that has turned up, wanted or not.
    offered: Vec<Platform>,
    manifests: usize,
    pub images: Vec<ImageReport>,
    pub pairs: Vec<Pair>,
    pub skipped: Vec<Skipped>,
    pub stale: Vec<Stale>,
}

impl<'a> Walk<'a> {
    pub fn new(job: Job<'a>, source: &'a Repository) -> Self {
        Self {
            job,
            source,
            offered: Vec::new(),
            manifests: 0,
            images: Vec::new(),
            pairs: Vec::new(),
            skipped: Vec::new(),
            stale: Vec::new(),
        }
    }

    /// Stores all that the returned document refers to, but not the document itself.
    pub async fn convert_root(&mut self, root: &Document) -> Result<Document, Error> {
        let converted = self.convert(root, 0, true).await?;
        source::require_platforms(&self.job.options.platforms, &self.offered)?;
        converted.ok_or(NotAnImage::Empty.into())
    }

    /// `None` if it holds only unwanted platforms. An image's own platform counts only if
    /// `unlabelled`, that is, if no index entry has named one.
    fn convert<'b>(
        &'b mut self,
        document: &'b Document,
        depth: usize,
        unlabelled: bool,
    ) -> BoxFuture<'b, Result<Option<Document>, Error>> {
        let convert = async move {
            if is_index(document.descriptor.media_type()) {
                return self.convert_index(document, depth).await;
            }
            let started = Instant::now();
            let image = SourceImage::read(self.source, document).await?;
            if unlabelled && !self.wants(image.platform.clone()) {
                return Ok(None);
            }
            (self.job.progress)(Progress::Expected(image.size()));
            let platform = image.platform.clone();
            let base = self.job.base(&platform).await?;
            let built = self.job.build_layers(self.source, &image.layers, base.as_ref()).await?;
            let (converted, report) =
                self.job.assemble(self.source, image, built, base.as_ref(), started).await?;
            self.images.push(report);
            let original = document.descriptor.clone();
            self.pairs.push(Pair { original, platform, converted: converted.clone() });
            Ok(Some(converted))
        };
        convert.boxed()
    }

    fn wants(&mut self, platform: Platform) -> bool {
        let wanted = &self.job.options.platforms;
        let wants = wanted.is_empty() || wanted.iter().any(|one| platform_matches(one, &platform));
        self.offered.push(platform);
        wants
    }

    async fn convert_index(
        &mut self,
        document: &Document,
        depth: usize,
    ) -> Result<Option<Document>, Error> {
        let mut index = source::parse_object("index", &document.bytes)?;
        let entries: Vec<Value> = source::field("list of manifests", index.get("manifests"))?;
        self.manifests += entries.len();
        if self.manifests > MAX_MANIFESTS {
            return Err(TOO_MANY_MANIFESTS);
        }
        if depth >= MAX_NESTING {
            return Err(Error::Limit { most: MAX_NESTING, what: "nested indexes" });
        }
        let mut kept = Vec::new();
        let mut first_reason = None;
        let mut unwanted = false;
        for entry in entries {
            match self.convert_entry(&entry, depth).await {
                Ok(Some(converted)) => {
                    self.job.destination.put_manifest(&converted).await?;
                    kept.push(point_at(Some(&entry), &converted.descriptor));
                }
                Ok(None) => unwanted = true,
                Err(Error::NotAnImage(reason)) => {
                    let digest = entry["digest"].as_str().unwrap_or_default().to_owned();
                    self.skipped.push(Skipped { digest, reason: reason.to_string() });
                    first_reason.get_or_insert(reason);
                }
                Err(error) => return Err(error),
            }
        }
        if kept.is_empty() {
            return if unwanted {
                Ok(None)
            } else {
                Err(first_reason.unwrap_or(NotAnImage::Empty).into())
            };
        }
        let media_type = match self.job.options.oci {
            true => MediaType::ImageIndex,
            false => document.descriptor.media_type().clone(),
        };
        index.remove("subject");
        index.insert("mediaType".into(), media_type.to_string().into());
        index.insert("manifests".into(), kept.into());
        Ok(Some(Document::from_json(media_type, &index)?))
    }

    async fn convert_entry(
        &mut self,
        entry: &Value,
        depth: usize,
    ) -> Result<Option<Document>, Error> {
        if !source::is_manifest_or_index(entry) {
            return Err(NotAnImage::Artifact(source::media_type(entry).into()).into());
        }
        if entry["annotations"][DOCKER_REFERENCE_TYPE] == "attestation-manifest" {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            self.stale.push(Stale {
                kind: "BuildKit attestation".into(),
                digest: text(&entry["digest"]),
                subject: text(&entry["annotations"][DOCKER_REFERENCE_DIGEST]),
            });
            return Err(NotAnImage::Attestation.into());
        }
        let platform = entry["platform"].as_object().map(source::platform).transpose()?;
        let unlabelled = platform.is_none();
        if platform.is_some_and(|platform| !self.wants(platform)) {
            return Ok(None);
        }
        let document = self.source.manifest(&source::descriptor(entry)?).await?;
        self.convert(&document, depth + 1, unlabelled).await
    }
}

/// Every manifest at or beneath `root`.
pub async fn leaves(repository: &Repository, root: &Document) -> Result<Vec<Document>, Error> {
    let all = chosen_leaves(repository, root, |_| true).await?;
    Ok(all.into_iter().map(|(_, document)| document).collect())
}

/// The manifests at or beneath `root` whose entries `choose` takes, each after its entry.
/// The root's entry is null.
pub async fn chosen_leaves(
    repository: &Repository,
    root: &Document,
    mut choose: impl FnMut(&Value) -> bool,
) -> Result<Vec<(Value, Document)>, Error> {
    let mut pending = vec![(Value::Null, root.clone())];
    let mut found = Vec::new();
    let mut count = 0;
    while let Some((entry, document)) = pending.pop() {
        if !is_index(document.descriptor.media_type()) {
            found.push((entry, document));
            continue;
        }
        let index = source::parse_object("index", &document.bytes)?;
        let entries: Vec<Value> = source::field("list of manifests", index.get("manifests"))?;
        count += entries.len();
        if count > MAX_MANIFESTS {
            return Err(TOO_MANY_MANIFESTS);
        }
        let chosen = entries.into_iter().filter(source::is_manifest_or_index).filter(&mut choose);
        for entry in Vec::from_iter(chosen).into_iter().rev() {
            let document = repository.manifest(&source::descriptor(&entry)?).await?;
            pending.push((entry, document));
        }
    }
    Ok(found)
}

pub fn is_index(media_type: &MediaType) -> bool {
    [MediaType::ImageIndex, DOCKER_INDEX.into()].contains(media_type)
}
