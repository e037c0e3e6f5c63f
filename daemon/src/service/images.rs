//! The figures of each image that is mounted or pulled.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use lazuli_engine::cache::{CacheEntry, disk_usage};
use lazuli_protocol::{Counters, ImageStatus, MountStatus};

use super::server::Daemon;

impl Daemon {
    pub(super) fn images(&self, mounts: &[MountStatus]) -> Vec<ImageStatus> {
        let mut images = BTreeMap::new();
        for pulled in self.snapshotter.get().iter().flat_map(|snapshotter| snapshotter.images()) {
            let cached_bytes = pulled.files.iter().map(|file| disk_usage(file)).sum();
            let status = ImageStatus {
                counters: Counters { cached_bytes, ..Counters::default() },
                needs_pull: self.snapshotter.get().is_some_and(|owner| owner.lacks_secret(&pulled)),
                digest: pulled.reference.digest().map(ToString::to_string).unwrap_or_default(),
                image: pulled.name,
                ..ImageStatus::default()
            };
            images.insert(status.digest.clone(), status);
        }
        for pulled in self.engine.cache.pulled_images() {
            let digest = pulled.digest.to_string();
            let cached_bytes = self.engine.cache.cached_bytes_of(&pulled);
            let status = ImageStatus {
                image: pulled.name.to_string(),
                digest: digest.clone(),
                counters: Counters { cached_bytes, ..Counters::default() },
                pulled: true,
                ..ImageStatus::default()
            };
            // An image that was pulled under two names is listed under both.
            let key = if images.contains_key(&digest) { status.image.clone() } else { digest };
            images.insert(key, status);
        }
        for MountStatus { image, digest, traffic, .. } in mounts {
            let image = image.clone();
            let digest = digest.clone();
            let new = ImageStatus { image, digest: digest.clone(), ..ImageStatus::default() };
            let status = images.entry(digest).or_insert(new);
            status.mounts += 1;
            if let Some(traffic) = traffic {
                status.counters.add_mount(&traffic.counters);
            }
        }
        let mut images = Vec::from_iter(images.into_values());
        images.sort_by(|a, b| a.image.cmp(&b.image));
        images
    }

    /// Says of each entry which of those images use it.
    pub(super) fn name_users(&self, mut entries: Vec<CacheEntry>) -> Vec<CacheEntry> {
        let mut users: BTreeMap<String, (String, Vec<PathBuf>)> = BTreeMap::new();
        for session in self.mounts.sessions() {
            let digest = session.image.manifest.descriptor.digest().to_string();
            users.insert(digest, (session.reference.to_string(), session.image.cache_files()));
        }
        for pulled in self.snapshotter.get().iter().flat_map(|snapshotter| snapshotter.images()) {
            let digest = pulled.reference.digest().map(ToString::to_string).unwrap_or_default();
            users.insert(digest, (pulled.name, pulled.files));
        }
        for pulled in self.engine.cache.pulled_images() {
            let files = self.engine.cache.files_of_pulled(&pulled);
            users.insert(
                format!("{} {:?}", pulled.name, pulled.store),
                (pulled.name.to_string(), files),
            );
        }
        for entry in &mut entries {
            let using = users.values().filter(|(_, files)| files.contains(&entry.name));
            let names: BTreeSet<&String> = using.map(|(name, _)| name).collect();
            entry.images = names.into_iter().cloned().collect();
        }
        entries
    }
}
