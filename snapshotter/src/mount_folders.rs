//! The snapshotter's own mounts: one for each lazy image in use, and one set for each snapshot with shifted owners.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lazuli_engine::cache::children;
use lazuli_engine::{Companions, Identity, OpenRequest};
use lazuli_protocol::idmap::IdMap;
use lazuli_protocol::job::{Form, Job};
use lazuli_registry::Reference;
use parking_lot::Mutex;

use super::api::Kind;
use super::database::{LazyImage, Record, SnapshotDatabase};
use super::{Error, Host, IMAGES, MAPPED, Result, Snapshotter};

/// An image is mounted during its pull, so that its pack is on its way before a container asks.
/// If none does within this time it is unmounted, before the fill of the rest would begin.
const GRACE: Duration = Duration::from_secs(3);

/// The key is the folder's path. A folder's lock is held while it is mounted or unmounted.
pub type MountFolders = Mutex<HashMap<PathBuf, Arc<Mutex<MountFolder>>>>;

/// The state of one folder in which a child job has mounted something.
#[derive(Default)]
pub struct MountFolder {
    /// This is set while the folder is mounted.
    last_wanted: Option<Instant>,
    image: Option<LazyImage>,
}

/// Keeps the mounts that outlived an earlier daemon. Others are made anew when they are asked for.
pub fn adopt(host: &dyn Host, root: &Path) -> MountFolders {
    let mut mount_folders = HashMap::new();
    for folder in [IMAGES, MAPPED].into_iter().flat_map(|name| children(&root.join(name))) {
        match host.kept_mounts(&folder) {
            Some(image) => {
                let state = MountFolder { last_wanted: Some(Instant::now()), image };
                mount_folders.insert(folder, Arc::new(Mutex::new(state)));
            }
            None => clear(&folder),
        }
    }
    Mutex::new(mount_folders)
}

fn clear(folder: &Path) {
    if let Err(error) = Job::Clear.run(folder) {
        tracing::error!("cannot unmount {}: {error}", folder.display());
    }
}

impl Snapshotter {
    /// Makes every image be mounted anew when it is next asked for.
    pub fn remount_on_next_use(&self) {
        // A folder that is locked is being mounted or unmounted right now.
        for mut state in self.mount_folders.lock().values().filter_map(|state| state.try_lock()) {
            state.image = None;
        }
    }

    fn state_of(&self, folder: &Path) -> Arc<Mutex<MountFolder>> {
        self.mount_folders.lock().entry(folder.into()).or_default().clone()
    }

    fn is_for_kata(&self, plugin: &str) -> bool {
        self.settings.kata_plugins.iter().any(|name| name == plugin)
    }

    pub(super) fn image_folder(
        &self,
        plugin: &str,
        reference: &Reference,
        companions: Option<&Companions>,
    ) -> PathBuf {
        let mut name = format!("{} {reference}", self.is_for_kata(plugin));
        if let Some(Companions { prefix, pinned: Some(digest) }) = companions {
            name += &format!(" with {prefix} {digest}");
        }
        self.root.join(IMAGES).join(&blake3::hash(name.as_bytes()).to_hex()[..32])
    }

    /// Begins to mount the image. A failure is left for the bootstrap's layer to report.
    pub(super) fn mount_image_early(self: &Arc<Self>, plugin: &str, reference: Reference) {
        if !self.state_of(&self.image_folder(plugin, &reference, None)).is_locked() {
            let snapshotter = self.clone();
            let plugin = plugin.to_owned();
            tokio::task::spawn_blocking(move || {
                snapshotter.mount_image(&plugin, &reference, None).is_ok()
            });
        }
    }

    pub(super) fn mount_image(
        &self,
        plugin: &str,
        reference: &Reference,
        companions: Option<&Companions>,
    ) -> Result<LazyImage> {
        let folder = self.image_folder(plugin, reference, companions);
        let state = self.state_of(&folder);
        let mut state = state.lock();
        let image = match state.image.clone() {
            Some(image) => image,
            None => self
                .open_image(plugin, reference, companions, &folder)
                .inspect(|image| self.host.keep_mounts(&folder, Some(image)))
                .map_err(|error| Error::Mount(reference.to_string(), error))?,
        };
        *state = MountFolder { last_wanted: Some(Instant::now()), image: Some(image.clone()) };
        self.sweep_soon();
        Ok(LazyImage { had_secret: self.secrets_file.covers(reference), ..image })
    }

    pub(super) fn open_request(
        &self,
        reference: &Reference,
        companions: Option<&Companions>,
    ) -> OpenRequest {
        // A companion is trusted as a whole, so the diff IDs need not cover its pack.
        let identity = companions.map_or(Identity::ChainId, |_| Identity::ManifestDigest);
        OpenRequest {
            reference: reference.clone(),
            registry: self.registry.clone(),
            platform: None,
            prefetch: self.settings.prefetch,
            follow_referrers: false,
            companions: companions.cloned(),
            identity,
        }
    }

    fn open_image(
        &self,
        plugin: &str,
        reference: &Reference,
        companions: Option<&Companions>,
        folder: &Path,
    ) -> io::Result<LazyImage> {
        let request = self.open_request(reference, companions);
        let form =
            if self.is_for_kata(plugin) { Form::Disk } else { Form::Tree(self.settings.transport) };
        let _open =
            Job::Image { cache: self.host.cache_folder().into(), request: request.into(), form }
                .run(folder)?;
        let session = self.host.session_of(reference);
        let image = &session.ok_or(io::Error::other("it was unmounted at once"))?.image;
        let root = image.bootstrap.root().map_err(io::Error::other)?;
        Ok(LazyImage {
            name: reference.to_string(),
            reference: reference.clone(),
            companions: companions.cloned(),
            bootstrap: image.bootstrap_path.clone(),
            files: image.cache_files(),
            metadata: image.metadata_files(),
            root_owner: (root.uid, root.gid),
            had_secret: false,
        })
    }

    fn mapped_folder(&self, record: &Record) -> PathBuf {
        self.root.join(MAPPED).join(record.id.to_string())
    }

    /// Returns where each of `sources` shows with shifted owners.
    pub(super) fn map(
        &self,
        record: &Record,
        sources: Vec<PathBuf>,
        idmap: IdMap,
    ) -> Result<Vec<PathBuf>> {
        let folder = self.mapped_folder(record);
        let targets = (0..sources.len()).map(|index| folder.join(index.to_string())).collect();
        let state = self.state_of(&folder);
        let mut state = state.lock();
        if state.last_wanted.is_none() {
            let mapped = Job::Map { sources, idmap }.run(&folder);
            mapped
                .map_err(|error| Error::Mount(format!("the layers of {:?}", record.name), error))?;
            self.host.keep_mounts(&folder, None);
        }
        state.last_wanted = Some(Instant::now());
        Ok(targets)
    }

    /// Lists the mount folders that open snapshots stand on.
    fn mount_folders_in_use(&self, database: &SnapshotDatabase) -> Vec<PathBuf> {
        let open = database.records.values().filter(|record| record.kind != Kind::Committed);
        let mount_folders = |record: &Record| {
            let image = database.lineage(Some(record.id)).find_map(Record::image);
            let image = image.map(|image| {
                self.image_folder(&record.plugin, &image.reference, image.companions.as_ref())
            });
            image.into_iter().chain([self.mapped_folder(record)])
        };
        open.flat_map(mount_folders).collect()
    }

    /// Unmounts what no snapshot uses, and returns whether some of that is left for later.
    pub(super) fn unmount_unused(&self) -> bool {
        let in_use = self.mount_folders_in_use(&self.database.lock());
        let mut is_pending = false;
        let mount_folders = self.mount_folders.lock().clone();
        for (folder, state) in
            mount_folders.into_iter().filter(|(folder, _)| !in_use.contains(folder))
        {
            let Some(mut state) = state.try_lock() else { continue };
            match state.last_wanted {
                None => {}
                Some(wanted) if wanted.elapsed() < GRACE => is_pending = true,
                Some(_) if self.mount_folders_in_use(&self.database.lock()).contains(&folder) => {}
                Some(_) => {
                    *state = MountFolder::default();
                    self.host.forget_mounts(&folder);
                    clear(&folder);
                }
            }
        }
        let is_needed = |state: &Arc<Mutex<MountFolder>>| {
            Arc::strong_count(state) > 1 || state.lock().last_wanted.is_some()
        };
        self.mount_folders.lock().retain(|_, state| is_needed(state));
        is_pending
    }
}
