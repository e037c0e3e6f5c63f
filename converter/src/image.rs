//! Makes one image's bootstrap layer, config and manifest, once its blobs are stored.

use std::io;
use std::time::Instant;

use flate2::Compression;
use flate2::write::GzEncoder;
use lazuli_image::Tree;
use lazuli_rafs::oci::{
    BOOTSTRAP_ANNOTATION, BOOTSTRAP_PATH, FS_VERSION_ANNOTATION, MANIFEST_ARTIFACT_TYPE,
    SOURCE_DIGEST_ANNOTATION, with_bootstrap,
};
use lazuli_registry::oci::{Descriptor, Digest, MediaType};
use lazuli_registry::{DOCKER_MANIFEST, Document, Repository, format_platform};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::base::BaseImage;
use crate::blocking;
use crate::layers::Built;
use crate::pipe::Hashing;
use crate::source::{self, DOCKER_CONFIG, Object, SourceImage, SourceLayer};
use crate::{BlobReport, Error, ImageReport, Job, Publish};

const DOCKER_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
const FS_VERSION: &str = "6";

/// The layer that holds a valid bootstrap.
pub struct BootstrapLayer {
    pub gzip: Vec<u8>,
    diff_id: Digest,
    /// The ids of the blobs that its files use.
    used: Vec<String>,
}

impl BootstrapLayer {
    /// Merges the parts that were made of `layers`.
    pub async fn of(built: Built, layers: &[SourceLayer]) -> Result<Self, Error> {
        let layers = layers.to_vec();
        blocking(move || {
            let bootstrap = built.bootstrap(&layers)?;
            // Records and bases are input too, so what was made of them is checked.
            let bootstrap = Tree::from_bytes(bootstrap).map_err(Error::Merged)?.bootstrap;
            let used = bootstrap.blobs().iter().map(|blob| blob.id.clone()).collect();
            let (gzip, diff_id) = pack(bootstrap.bytes()).map_err(Error::Pack)?;
            drop(bootstrap);
            // An image that no node would open is not written.
            with_bootstrap(&gzip, |_| ()).map_err(Error::BootstrapLayer)?;
            Ok(Self { gzip, diff_id, used })
        })
        .await
    }
}

impl Job<'_> {
    /// Stores the bootstrap layer and the config, and returns the manifest.
    pub(crate) async fn assemble(
        self,
        repository: &Repository,
        source: SourceImage,
        built: Built,
        base: Option<&BaseImage<'_>>,
        started: Instant,
    ) -> Result<(Document, ImageReport), Error> {
        let source_size = source.size();
        let SourceImage { descriptor, mut manifest, mut config, platform, layers } = source;
        let source_digest = descriptor.as_ref().map(|source| source.digest().clone());
        let is_docker = descriptor
            .as_ref()
            .is_some_and(|source| *source.media_type() == DOCKER_MANIFEST.into());
        let may_be_docker = !self.options.oci && self.options.publish == Publish::Alone;
        let [manifest_type, config_type, layer_type] = match is_docker && may_be_docker {
            true => [DOCKER_MANIFEST, DOCKER_CONFIG, DOCKER_LAYER].map(MediaType::from),
            false => [MediaType::ImageManifest, MediaType::ImageConfig, MediaType::ImageLayerGzip],
        };

        let mut blobs = self.own_blobs(&built, &layers);
        let layer_reports = built.layer_reports(&layers);
        let BootstrapLayer { gzip, diff_id, used } = BootstrapLayer::of(built, &layers).await?;
        self.borrow(&mut blobs, used, (repository, &layers), base).await?;

        blobs.update_history(&mut config);
        let diff_ids = blobs.all().map(|blob| blob["digest"].clone()).chain([json!(diff_id)]);
        set(&mut config, "rootfs", "type", "layers".into());
        set(&mut config, "rootfs", "diff_ids", diff_ids.collect());
        let config = Document::from_json(config_type.clone(), &config)?;
        let (bootstrap, config) = tokio::try_join!(
            self.put_blob(layer_type, gzip.into()),
            self.put_blob(config_type, config.bytes)
        )?;

        let mut last = point_at(None, &bootstrap);
        last["annotations"] =
            json!({ BOOTSTRAP_ANNOTATION: "true", FS_VERSION_ANNOTATION: FS_VERSION });
        manifest.remove("subject");
        if let Some(source) = descriptor.filter(|_| self.options.publish == Publish::Referrer) {
            manifest.insert("subject".into(), point_at(None, &source));
            manifest.insert("artifactType".into(), MANIFEST_ARTIFACT_TYPE.into());
        }
        manifest.insert("schemaVersion".into(), 2.into());
        manifest.insert("mediaType".into(), json!(manifest_type));
        manifest.insert("config".into(), point_at(manifest.get("config"), &config));
        manifest.insert("layers".into(), blobs.all().cloned().chain([last]).collect());
        set(&mut manifest, "annotations", FS_VERSION_ANNOTATION, FS_VERSION.into());
        if let Some(digest) = &source_digest {
            set(&mut manifest, "annotations", SOURCE_DIGEST_ANNOTATION, json!(digest));
        }
        let document = Document::from_json(manifest_type, &manifest)?;
        let blobs = blobs.all().map(|blob| Ok((&source::descriptor(blob)?).into()));
        let blobs = blobs.collect::<Result<Vec<BlobReport>, Error>>()?;
        let report = ImageReport {
            platform: format_platform(&platform),
            source_digest,
            source_size,
            layers: layer_reports,
            digest: document.descriptor.digest().clone(),
            size: blobs.iter().map(|blob| blob.size).sum::<u64>() + bootstrap.size(),
            blobs,
            bootstrap: (&bootstrap).into(),
            seconds: started.elapsed().as_secs_f64(),
        };
        Ok((document, report))
    }
}

/// A descriptor of `target`, with those fields of `old` that do not describe the old bytes.
pub fn point_at(old: Option<&Value>, target: &Descriptor) -> Value {
    let mut descriptor = old.and_then(Value::as_object).cloned().unwrap_or_default();
    descriptor.retain(|key, _| key != "data" && key != "urls");
    descriptor.insert("mediaType".into(), json!(target.media_type()));
    descriptor.insert("digest".into(), json!(target.digest()));
    descriptor.insert("size".into(), target.size().into());
    descriptor.into()
}

/// Sets `object[outer][inner]`, whatever `outer` held before.
pub fn set(object: &mut Object, outer: &str, inner: &str, value: Value) {
    let outer = object.entry(outer).or_insert(Value::Null);
    if !outer.is_object() {
        *outer = json!({});
    }
    outer[inner] = value;
}

/// Returns the gzip layer that holds `bootstrap`, and its diff ID.
fn pack(bootstrap: &[u8]) -> io::Result<(Vec<u8>, Digest)> {
    let gzip = GzEncoder::new(Vec::new(), Compression::default());
    let mut tar = tar::Builder::new(Hashing::new(gzip));
    for (path, entry_type, mode, content) in [
        ("image", EntryType::Directory, 0o755, &[][..]),
        (BOOTSTRAP_PATH, EntryType::Regular, 0o444, bootstrap),
    ] {
        let mut header = Header::new_gnu();
        header.set_entry_type(entry_type);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, path, content)?;
    }
    let (gzip, diff_id) = tar.into_inner()?.finish();
    Ok((gzip.finish()?, diff_id))
}
