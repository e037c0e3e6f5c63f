//! Gives ordinary images their companions. An image's own repository is only read.
//!
//! Records of indexed layers are kept in each companion repository and are never taken from
//! another one, since anyone can list the digest of a layer that they may not read.

use std::collections::HashSet;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use lazuli_image::{
    Companion, CompanionFinder, CompanionPrefix, CompanionProblem, RafsManifest, TemporaryStorage,
    companion_manifest,
};
use lazuli_registry::oci::{Descriptor, Digest, MediaType, Platform};
use lazuli_registry::{Client, Document, Reference, Repository, format_platform};
use serde::Serialize;

use crate::image::BootstrapLayer;
use crate::ordinary::{self, Listed, Ordinary};
use crate::records::blob_descriptor;
use crate::source::SourceImage;
use crate::{Error, Job, LayerReport, Options, Progress, Purpose, Skipped, Tally};

const PROBES_AT_ONCE: usize = 8;

/// What [`index`] does.
#[derive(Clone, Debug, Default)]
pub struct IndexOptions {
    pub builder: lazuli_builder::Options,
    /// The platforms to index, or all if empty.
    pub platforms: Vec<Platform>,
    /// Reads every layer again, and replaces a companion that looks current. Its pack is lost.
    pub force: bool,
}

/// What [`index`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Indexed {
    /// Of the manifest or index that the image's name means.
    pub digest: Digest,
    pub images: Vec<IndexedImage>,
    /// The entries of an index that are no images for Linux.
    pub skipped: Vec<Skipped>,
    pub notices: Vec<String>,
    /// Bytes of the image's layers.
    pub downloaded: u64,
    /// Bytes of the blobs, listings and bootstraps that this run made.
    pub uploaded: u64,
    pub seconds: f64,
}

/// One platform's image.
#[derive(Clone, Debug, Serialize)]
pub struct IndexedImage {
    /// `None` for a RAFS image whose platform no index names.
    pub platform: Option<String>,
    /// Of the image's manifest.
    pub digest: Digest,
    pub outcome: IndexOutcome,
    /// `None` for a RAFS image.
    pub companion: Option<CompanionReport>,
    /// The image's layers, if its companion was written.
    pub layers: Vec<LayerReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum IndexOutcome {
    Written,
    /// It had its companion already.
    Current,
    /// It is a RAFS image, which needs none.
    Rafs,
}

#[derive(Clone, Debug, Serialize)]
pub struct CompanionReport {
    /// Its repository and tag.
    pub name: Reference,
    pub digest: Digest,
    /// Of all its blobs.
    pub size: u64,
}

/// Writes a companion under `prefix` for each platform of `image` that lacks a current one.
///
/// A companion's tag is set last, and only once the image's layers have proved to have its diff IDs.
pub async fn index(
    client: &Client,
    image: &Reference,
    prefix: &CompanionPrefix,
    options: &IndexOptions,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Indexed, Error> {
    let started = Instant::now();
    let source = client.open(image)?;
    let root = source.resolve().await?;
    let Listed { ordinary, converted, skipped } =
        ordinary::list(&source, &root, &options.platforms).await?;
    let converted = converted.into_iter().map(|(digest, platform)| IndexedImage {
        platform: platform.as_ref().map(format_platform),
        digest,
        outcome: IndexOutcome::Rafs,
        companion: None,
        layers: Vec::new(),
    });
    let mut images = Vec::from_iter(converted);

    let finder = CompanionFinder::new(prefix.clone().into(), client.clone());
    let tally = &Tally::default();
    let builder = options.builder.clone();
    let job_options = &Options { builder, reread: options.force, ..Options::default() };
    for Ordinary { document, image: original } in ordinary {
        let digest = document.descriptor.digest().clone();
        let name = prefix.companion_of(image, &digest)?;
        let job = Job {
            destination: &client.create(&name)?,
            options: job_options,
            progress,
            tally,
            bases: &[],
            purpose: Purpose::Companion,
        };
        let current = job.current_companion(&finder, image, &digest, &original).await?;
        let (outcome, (companion, layers)) = match current.filter(|_| !options.force) {
            Some(current) => (IndexOutcome::Current, (current, Vec::new())),
            None => {
                (IndexOutcome::Written, job.write_companion(&source, document, &original).await?)
            }
        };
        let size = companion.layers.iter().map(Descriptor::size).fold(0, u64::saturating_add);
        images.push(IndexedImage {
            platform: Some(format_platform(&original.platform)),
            digest,
            outcome,
            companion: Some(CompanionReport { name, digest: companion.digest().clone(), size }),
            layers,
        });
    }
    Ok(Indexed {
        digest: root.descriptor.digest().clone(),
        images,
        skipped,
        notices: tally.notices.lock().clone(),
        downloaded: tally.downloaded(),
        uploaded: tally.uploaded(),
        seconds: started.elapsed().as_secs_f64(),
    })
}

impl Job<'_> {
    /// The companion in the destination, unless it has to be written. One that a newer Lazuli wrote
    /// is an error, so that it is never replaced.
    async fn current_companion(
        self,
        finder: &CompanionFinder,
        image: &Reference,
        manifest: &Digest,
        original: &SourceImage,
    ) -> Result<Option<Companion>, Error> {
        use CompanionProblem::{Damaged, Denied, Missing, OtherManifest};
        let name = self.destination.reference();
        let replace = || {
            self.notice(format!("{name} was damaged, or belonged to another image"));
            Ok(None)
        };
        let companion = match finder.find(&TemporaryStorage, image, manifest, &mut vec![]).await {
            Err(lazuli_image::Error::Companion { problem: Missing(_) | Denied(_), .. }) => {
                return Ok(None);
            }
            Err(lazuli_image::Error::Companion {
                problem: OtherManifest(_) | Damaged(_), ..
            }) => {
                return replace();
            }
            other => other?,
        };
        let vouched = companion.diff_ids.iter().map(Digest::as_ref);
        if !vouched.eq(original.layers.iter().map(|layer| layer.diff_id.as_str())) {
            return replace();
        }
        let probes = stream::iter(0..companion.layers.len())
            .map(|number| self.destination.has_blob(companion.layers[number].digest()));
        let present: Vec<bool> = probes.buffer_unordered(PROBES_AT_ONCE).try_collect().await?;
        if present.contains(&false) { replace() } else { Ok(Some(companion)) }
    }

    async fn write_companion(
        self,
        source: &Repository,
        manifest: Document,
        original: &SourceImage,
    ) -> Result<(Companion, Vec<LayerReport>), Error> {
        (self.progress)(Progress::Expected(original.size()));
        let built = self.build_layers(source, &original.layers, None).await?;
        let reports = built.layer_reports(&original.layers);
        let mut listed = HashSet::new();
        let blobs = built.parts.iter().filter_map(blob_descriptor);
        let blobs = blobs.filter(|blob| listed.insert(blob.digest().clone())).collect();
        let bootstrap = BootstrapLayer::of(built, &original.layers).await?;
        let (bootstrap, config) = tokio::try_join!(
            self.put_blob(MediaType::ImageLayerGzip, bootstrap.gzip.into()),
            self.put_empty_config(),
        )?;

        let digest = manifest.descriptor.digest();
        let diff_ids = Vec::from_iter(original.layers.iter().map(|layer| layer.diff_id.as_str()));
        let document = companion_manifest(digest, &diff_ids, &config, blobs, bootstrap)?;
        // A companion that no node would take is not written.
        let companion = Companion::parse(self.destination.reference(), document, digest)?;
        RafsManifest::with_companion(&manifest, companion.clone())?;
        self.destination.put_tag(&companion.document).await?;
        Ok((companion, reports))
    }
}
