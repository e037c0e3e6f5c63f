//! The images that `lazuli pull` keeps, until `lazuli cache rm` lets go of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use lazuli_registry::Reference;
use lazuli_registry::oci::Digest;
use serde::{Deserialize, Serialize};

use super::{Backing, Cache, Error, MetadataKind, Pin, at, disk_usage, sealed};

const VERSION: u32 = 1;

/// The record of one pull. A later pull of the same name, platform and store replaces it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PulledImage {
    version: u32,
    pub name: Reference,
    pub platform: String,
    pub store: Backing,
    /// The digest of its manifest.
    pub digest: Digest,
    /// The companion of an ordinary image, by digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub companion: Option<Reference>,
    /// Its files, relative to the cache's folder, and what each takes once it is whole.
    files: BTreeMap<PathBuf, u64>,
}

/// A record, and the pins on its files.
pub(super) type Kept = (PulledImage, Vec<Pin>);

impl PulledImage {
    fn key(&self) -> String {
        format!("{} {} {:?}", self.name, self.platform, self.store)
    }

    /// Whether `name` is the one that it was pulled by, or names its digest in its repository.
    pub fn is_named(&self, name: &Reference) -> bool {
        *name == self.name || *name == self.name.with_digest(self.digest.clone())
    }

    /// What it takes in the cache.
    pub fn bytes(&self) -> u64 {
        self.files.values().sum()
    }
}

impl Cache {
    pub(super) fn read_pulled_images(&self) -> Vec<Kept> {
        let parse = |stored: bytes::Bytes| serde_json::from_slice::<PulledImage>(&stored).ok();
        let images = self.list(MetadataKind::Pulled).into_iter().filter_map(parse);
        images.filter(|image| image.version == VERSION).map(|image| self.pinned(image)).collect()
    }

    fn pinned(&self, image: PulledImage) -> Kept {
        let pins = self.files_of_pulled(&image).iter().map(|file| self.pin(file)).collect();
        (image, pins)
    }

    /// Describes a pull. `files` are paths in this cache, each with the size that it will have.
    pub(crate) fn describe_pull(
        &self,
        (name, platform): (Reference, String),
        store: Backing,
        digest: Digest,
        companion: Option<Reference>,
        files: impl IntoIterator<Item = (PathBuf, u64)>,
    ) -> PulledImage {
        let relative = |path: &Path| path.strip_prefix(&self.root).unwrap_or(path).to_owned();
        let files = files.into_iter().map(|(path, size)| (relative(&path), size)).collect();
        PulledImage { version: VERSION, name, platform, store, digest, companion, files }
    }

    pub fn files_of_pulled(&self, image: &PulledImage) -> Vec<PathBuf> {
        image.files.keys().map(|file| self.root.join(file)).collect()
    }

    /// What the image's files take on the disk. The kernel's cannot be measured one by one.
    pub fn cached_bytes_of(&self, image: &PulledImage) -> u64 {
        let size = |(file, &whole): (&PathBuf, &u64)| match (image.store, self.root.join(file)) {
            (Backing::Kernel, record) if record.exists() => whole,
            (_, path) => disk_usage(&path),
        };
        image.files.iter().map(size).sum()
    }

    pub fn pulled_images(&self) -> Vec<PulledImage> {
        self.pulled.lock().iter().map(|(image, _)| image.clone()).collect()
    }

    /// Fails unless the limit leaves room for `image` beside the other pulled ones.
    pub(crate) fn check_can_keep(&self, image: &PulledImage) -> Result<(), Error> {
        self.check_fits(&self.pulled.lock(), image)
    }

    fn check_fits(&self, kept: &[Kept], image: &PulledImage) -> Result<(), Error> {
        let others = kept.iter().map(|(other, _)| other).filter(|other| other.key() != image.key());
        let mut files: BTreeMap<&PathBuf, u64> = BTreeMap::new();
        for (path, &size) in others.chain([image]).flat_map(|image| &image.files) {
            let largest = files.entry(path).or_default();
            *largest = size.max(*largest);
        }
        let together: u64 = files.values().sum();
        let limit = self.budget.limit();
        if together > limit {
            let bytes = image.bytes();
            return Err(Error::PastLimit { bytes, others: together - bytes, limit });
        }
        Ok(())
    }

    /// Keeps an image whose files are whole and durable.
    pub(crate) fn keep_pulled(&self, image: PulledImage) -> Result<(), Error> {
        let mut kept = self.pulled.lock();
        self.check_fits(&kept, &image)?;
        let path = self.path(MetadataKind::Pulled, &image.key());
        let write = |writer: &mut sealed::Writer| writer.write_all(&serde_json::to_vec(&image)?);
        sealed::write(&path, true, write).map_err(at(&path))?;
        kept.retain(|(other, _)| other.key() != image.key());
        kept.push(self.pinned(image));
        Ok(())
    }

    /// Stops keeping the pulled images of this name, and returns their files.
    pub fn release_pulled(&self, name: &Reference) -> Result<Vec<PathBuf>, Error> {
        let mut kept = self.pulled.lock();
        let released = Vec::from_iter(kept.extract_if(.., |(image, _)| image.is_named(name)));
        if released.is_empty() {
            return Err(Error::NotPulled(name.to_string()));
        }
        for (image, _) in &released {
            self.remove(MetadataKind::Pulled, &image.key());
        }
        Ok(released.iter().flat_map(|(image, _)| self.files_of_pulled(image)).collect())
    }
}
