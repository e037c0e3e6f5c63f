//! What becomes of each layer of an image that containerd pulls.
//!
//! containerd files a layer under a chain id that the image itself claims, and checks the claim only
//! by unpacking. So a bootstrap is left to containerd to unpack, and must be the one that is mounted.
//! The engine trusts a pack by the config's diff IDs, so those must make up the snapshot's chain id.

use std::fs;
use std::sync::Arc;

use lazuli_rafs::oci::{BLOB_ANNOTATION, BOOTSTRAP_ANNOTATION, BOOTSTRAP_PATH, PACK_ANNOTATION};
use lazuli_registry::{Reference, sha256};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::api::{KeyRequest, Labels};
use super::database::{Content, LazyImage, Record};
use super::{Error, Result, Snapshotter, at};
use lazuli_engine::cache::{children, sealed};

pub const CHAIN_ID: &str = "containerd.io/snapshot.ref";
const IMAGE: &str = "containerd.io/snapshot/cri.image-ref";
const MANIFEST: &str = "containerd.io/snapshot/cri.manifest-digest";
const LAYER: &str = "containerd.io/snapshot/cri.layer-digest";

/// Whether the key is that of a layer. Labels cannot tell, because a pod's annotations become its
/// containers' labels.
/// A key is `NAMESPACE/NUMBER/NAME`.
pub fn is_being_unpacked(key: &str) -> bool {
    key.splitn(3, '/').last().is_some_and(|name| name.starts_with("extract-"))
}

/// The chain id under which containerd files the snapshot.
pub fn chain_id(record: &Record) -> &str {
    let from_name = || record.name.rsplit('/').next().unwrap_or_default();
    record.labels.get(CHAIN_ID).map_or_else(from_name, String::as_str)
}

/// The image's name, and the reference to its manifest.
pub fn source(labels: &Labels) -> Result<(String, Reference)> {
    let (name, digest) = labels.get(IMAGE).zip(labels.get(MANIFEST)).ok_or(Error::NoLabels)?;
    // An image can bring such labels itself, and must not get to name a file of the host.
    let image = name.parse().ok().filter(|image: &Reference| !image.is_local());
    let pinned = image.zip(digest.parse().ok()).map(|(image, digest)| image.with_digest(digest));
    let malformed = || Error::Invalid(format!("{name:?} at {digest:?} is no image in a registry"));
    Ok((name.clone(), pinned.ok_or_else(malformed)?))
}

impl Snapshotter {
    pub(super) fn content_of_layer(self: &Arc<Self>, request: &KeyRequest) -> Result<Content> {
        let KeyRequest { snapshotter: plugin, key, parent, labels } = request;
        let has = |label: &str| labels.contains_key(label);
        let is_lazy = has(BOOTSTRAP_ANNOTATION) || has(BLOB_ANNOTATION) || has(PACK_ANNOTATION);
        if !is_lazy || !is_being_unpacked(key) {
            return Ok(Content::Files);
        }
        let (name, reference) = source(labels)?;
        let chain = labels.get(CHAIN_ID).ok_or(Error::NoLabels)?;
        if has(BOOTSTRAP_ANNOTATION) {
            let image = LazyImage { name, ..self.mount_image(plugin, &reference, None)? };
            // containerd does not ask about layers that it has already, so they were not checked.
            if self.mounted_chain_ids(&reference).last() != Some(chain) {
                return Err(Error::FalseClaim(image.name));
            }
            tracing::info!(image = image.name, "pulled lazily");
            return Ok(Content::Lazy(image.into()));
        }
        let layer = labels.get(LAYER).ok_or(Error::NoLabels)?;
        // A blob is its own diff ID.
        let expected = match self.database.lock().get(plugin, parent) {
            _ if parent.is_empty() => layer.clone(),
            Ok(parent) => sha256(format!("{} {layer}", chain_id(parent)).as_bytes()).to_string(),
            Err(_) => return Err(Error::NoParent(parent.clone())),
        };
        if *chain != expected {
            return Err(Error::FalseClaim(name));
        }
        self.mount_image_early(plugin, reference);
        Ok(Content::Skipped(name))
    }

    /// The chain ids that the config of a mounted image gives, as the engine reads it.
    pub(super) fn mounted_chain_ids(&self, reference: &Reference) -> Vec<String> {
        let session = self.host.session_of(reference);
        session.map(|session| lazuli_engine::chain_ids(&session.image.config)).unwrap_or_default()
    }

    /// Compares what containerd unpacked and checked with the cache's copy, which then is the only one.
    pub(super) fn accept_bootstrap(&self, record: &Record, image: &LazyImage) -> Result<()> {
        let files = self.files(record.id);
        let unpacked = || {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK;
            let inside = ResolveFlags::NO_SYMLINKS;
            let folder = fs::File::open(&files).ok()?;
            let open = |flags| {
                rustix::fs::openat2(
                    &folder,
                    BOOTSTRAP_PATH,
                    flags | OFlags::CLOEXEC,
                    Mode::empty(),
                    inside,
                )
            };
            // Opening a device node may have effects of its own.
            fs::File::from(open(OFlags::PATH).ok()?)
                .metadata()
                .ok()
                .filter(fs::Metadata::is_file)?;
            lazuli_engine::sys::map_immutable(&open(flags).ok()?.into()).ok()
        };
        if unpacked().is_none_or(|bytes| Some(bytes) != sealed::read(&image.bootstrap)) {
            return Err(Error::FalseClaim(image.name.clone()));
        }
        let remove = |path: std::path::PathBuf| {
            fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path))
        };
        children(&files).try_for_each(remove).map_err(at(&files))
    }
}
