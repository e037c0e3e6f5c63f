//! Publishes an image with a start-up pack. Only the pack, its seal, the config and the manifests are new.
//! An ordinary image stays as it is, and its companion gets the pack.

use std::io::Read;

use lazuli_image::MAX_CONFIG_SIZE;
use lazuli_rafs::oci::{BLOB_MEDIA_TYPE, MANIFEST_ARTIFACT_TYPE, PACK_ANNOTATION, SEAL_ANNOTATION};
use lazuli_rafs::pack::{Index, IndexLocation, seal};
use lazuli_registry::oci::{Descriptor, Digest};
use lazuli_registry::{Document, Hasher, Manifest, Repository};
use serde::Serialize;
use serde_json::{Value, json};

use crate::beside::copy;
use crate::image::point_at;
use crate::manifest::blob_layer;
use crate::pack::Frames;
use crate::source::{Object, descriptor, parse_object};
use crate::{BlobReport, Error};

const UPLOAD_STEP: u64 = 1 << 20;
const CREATED_BY: &str = "lazuli optimize";

#[derive(Clone, Debug, Serialize)]
pub struct PackReport {
    /// Of the manifest or index that the destination now names.
    pub digest: Digest,
    pub pack: BlobReport,
    pub pages: u64,
    pub runs: usize,
}

/// Copies `source` to `destination`, with `frames` as the pack of its manifest `recorded`.
pub async fn add_pack(
    source: &Repository,
    recorded: &str,
    frames: Frames,
    destination: &Repository,
) -> Result<PackReport, Error> {
    let is_recorded = |descriptor: &Descriptor| descriptor.digest().as_ref() == recorded;
    let top = source.resolve().await?;
    let (document, report) = match top.parse()? {
        Manifest::Image(_) if is_recorded(&top.descriptor) => {
            with_pack(source, &top, frames, destination).await?
        }
        Manifest::Image(_) => return Err(Error::TagMoved),
        Manifest::Index(index) => {
            let entry =
                index.manifests().iter().find(|entry| is_recorded(entry)).ok_or(Error::TagMoved)?;
            let (manifest, report) =
                with_pack(source, &source.manifest(entry).await?, frames, destination).await?;
            destination.put_manifest(&manifest).await?;
            for other in index.manifests().iter().filter(|entry| !is_recorded(entry)) {
                copy(source, other, destination).await?;
            }
            let mut index = parse_object("index", &top.bytes)?;
            for entry in list(&mut index, &["manifests"])
                .into_iter()
                .flatten()
                .filter(|entry| entry["digest"] == recorded)
            {
                *entry = point_at(Some(entry), &manifest.descriptor);
            }
            (Document::from_json(top.descriptor.media_type().clone(), &index)?, report)
        }
    };
    let subject = parse_object("manifest", &document.bytes)?.remove("subject");
    if let Some(subject) = subject.filter(|_| !destination.reference().is_local()) {
        let subject = descriptor(&subject)?;
        destination.put_referrer(&document, MANIFEST_ARTIFACT_TYPE, subject.digest()).await?;
    }
    destination.put_tag(&document).await?;
    Ok(PackReport { digest: document.descriptor.digest().clone(), ..report })
}

/// Makes `frames` the pack of the companion whose tag `companion` was opened by.
/// `recorded` is the digest that the companion had when the frames were read.
pub async fn add_pack_to_companion(
    companion: &Repository,
    recorded: &Digest,
    frames: Frames,
) -> Result<PackReport, Error> {
    let old = companion.resolve().await?;
    if old.descriptor.digest() != recorded {
        return Err(Error::CompanionChanged);
    }
    let mut manifest = parse_object("manifest", &old.bytes)?;
    let layers = list(&mut manifest, &["layers"]).ok_or(Error::CompanionChanged)?;
    let bootstrap = layers.pop().ok_or(Error::CompanionChanged)?;
    let (added, report) = upload(frames, descriptor(&bootstrap)?.digest(), companion).await?;
    layers.retain(|layer| !is_pack_or_seal(layer));
    layers.extend(added);
    layers.push(bootstrap);
    let document = Document::from_json(old.descriptor.media_type().clone(), &manifest)?;
    companion.put_tag(&document).await?;
    Ok(PackReport { digest: document.descriptor.digest().clone(), ..report })
}

fn is_pack_or_seal(layer: &Value) -> bool {
    [PACK_ANNOTATION, SEAL_ANNOTATION].iter().any(|key| layer["annotations"][key].is_string())
}

fn list<'a>(object: &'a mut Object, path: &[&str]) -> Option<&'a mut Vec<Value>> {
    path[1..]
        .iter()
        .try_fold(object.get_mut(path[0])?, |value, key| value.get_mut(key))?
        .as_array_mut()
}

/// The seal and the pack are the layers before the bootstrap's. Nydus takes them for blobs that no
/// file uses.
async fn with_pack(
    source: &Repository,
    old: &Document,
    frames: Frames,
    destination: &Repository,
) -> Result<(Document, PackReport), Error> {
    let mut manifest = parse_object("manifest", &old.bytes)?;
    let old_config = descriptor(manifest.get("config").unwrap_or(&Value::Null))?;
    let mut config =
        parse_object("config", &source.read_blob(&old_config, MAX_CONFIG_SIZE).await?)?;
    let mut no_layers = Vec::new();
    let mut no_diff_ids = Vec::new();
    let layers = list(&mut manifest, &["layers"]).unwrap_or(&mut no_layers);
    let diff_ids = list(&mut config, &["rootfs", "diff_ids"]).unwrap_or(&mut no_diff_ids);
    if layers.is_empty() || layers.len() != diff_ids.len() {
        return Err(Error::LayerCount { layers: layers.len(), diff_ids: diff_ids.len() });
    }
    while let Some(position) = layers.iter().position(is_pack_or_seal) {
        layers.remove(position);
        diff_ids.remove(position);
    }
    let kept = layers.iter().map(descriptor).collect::<Result<Vec<_>, _>>()?;
    for layer in &kept {
        destination.copy_blob(layer, source).await?;
    }

    let bootstrap = kept.last().ok_or(Error::TagMoved)?.digest();
    let (added, report) = upload(frames, bootstrap, destination).await?;
    for layer in added {
        diff_ids.insert(diff_ids.len() - 1, layer["digest"].clone());
        layers.insert(layers.len() - 1, layer);
    }
    if let Some(history) = list(&mut config, &["history"]) {
        history.retain(|step| step["created_by"] != CREATED_BY);
        for comment in ["seal of the start-up pack", "start-up pack"] {
            let step = json!({ "created_by": CREATED_BY, "comment": comment });
            history.insert(history.len().saturating_sub(1), step);
        }
    }

    let config = Document::from_json(old_config.media_type().clone(), &config)?;
    let config = destination.put_blob(old_config.media_type().clone(), config.bytes).await?;
    manifest.insert("config".into(), point_at(manifest.get("config"), &config));
    Ok((Document::from_json(old.descriptor.media_type().clone(), &manifest)?, report))
}

/// Stores the seal and the pack, and returns their descriptors in that order.
async fn upload(
    frames: Frames,
    bootstrap: &Digest,
    destination: &Repository,
) -> Result<([Value; 2], PackReport), Error> {
    let bootstrap_layer = hex::FromHex::from_hex(bootstrap.digest())
        .map_err(|error| Error::Frames(std::io::Error::other(error)))?;
    let index = Index { bootstrap_layer, frames: frames.records, runs: frames.runs };
    let (mut piece, location) = index.encode().map_err(Error::Frames)?;
    let annotation = location.to_string();
    // A pack that every node would ignore is not written.
    annotation
        .parse::<IndexLocation>()
        .map_err(|error| Error::Frames(std::io::Error::other(error)))?;
    let mut upload = destination.upload().await?;
    let mut hasher = Hasher::default();
    let mut size = 0;
    while !piece.is_empty() {
        hasher.update(&piece);
        size += piece.len() as u64;
        upload.write(std::mem::take(&mut piece).into()).await?;
        (&frames.stored).take(UPLOAD_STEP).read_to_end(&mut piece).map_err(Error::Frames)?;
    }
    let digest = hasher.finish();
    upload.finish(&digest).await?;
    let mut layer = blob_layer(&Descriptor::new(BLOB_MEDIA_TYPE.into(), size, digest.clone()));
    let stored_seal =
        destination.put_blob(BLOB_MEDIA_TYPE.into(), seal(&annotation).into()).await?;
    let mut seal_layer = blob_layer(&stored_seal);
    seal_layer["annotations"][SEAL_ANNOTATION] = "true".into();
    layer["annotations"][PACK_ANNOTATION] = annotation.into();
    let pack = BlobReport { digest: digest.clone(), size };
    Ok((
        [seal_layer, layer],
        PackReport { digest, pack, pages: index.pages(), runs: index.runs.len() },
    ))
}
