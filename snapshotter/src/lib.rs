//! A snapshotter for containerd. Plain layers are folders of an overlay, and a lazy image is one mount beneath them.
//!
//! A call changes records and returns. Unmounting and deleting are left to `sweep`.
//!
//! | Module | Its job |
//! |---|---|
//! | [`grpc`], [`api`], `filter` | containerd's protocol |
//! | `calls`, `layers`, `overlay`, `usage` | What each call does |
//! | `companions`, `lower_layers` | Ordinary images whose layers are skipped |
//! | `database` | The snapshots' records |
//! | `mount_folders` | The mounts beneath containerd's overlays |
//! | `image_service`, `secrets` | kubelet's pull secrets |
//!
//! It runs in the daemon's process, which it knows only as a [`Host`]. So it must touch no mount
//! either, and has a child make each ([`lazuli_protocol::job`]). It trusts containerd, but not the
//! labels that an image or a pod can set. A mount folder's lock is taken before the database's.

pub mod api;
mod calls;
mod companions;
mod database;
mod error;
mod filter;
pub mod grpc;
mod host;
mod image_service;
mod layers;
mod lower_layers;
mod mount_folders;
mod overlay;
mod secrets;
mod settings;
mod sweep;
mod usage;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use lazuli_engine::cache::{Pin, create_private_folder};
use lazuli_registry::Options;
use parking_lot::Mutex;

use self::companions::FallbackCounts;
use self::database::SnapshotDatabase;
pub use self::database::{LazyImage, VERSION as FORMAT};
use self::error::at;
pub use self::error::{Error, Result};
pub use self::host::Host;
use self::lower_layers::Downloads;
use self::mount_folders::MountFolders;
use self::secrets::SecretsFile;
pub use self::settings::Settings;

/// Folders in the root: each snapshot's own files, lazy images' mounts, and layers with shifted owners.
const SNAPSHOTS: &str = "snapshots";
const IMAGES: &str = "images";
const MAPPED: &str = "mapped";
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

/// A running snapshotter. It lasts as long as its process.
pub struct Snapshotter {
    host: Arc<dyn Host>,
    root: PathBuf,
    settings: Settings,
    registry: Options,
    database: Mutex<SnapshotDatabase>,
    mount_folders: MountFolders,
    secrets_file: SecretsFile,
    downloads: Downloads,
    fallbacks: FallbackCounts,
    /// A pulled image's metadata is never evicted.
    pins: Mutex<HashMap<u64, Vec<Pin>>>,
    /// This takes the cache files of images that were removed, or none just to ask for a sweep.
    sweeper: mpsc::Sender<Vec<PathBuf>>,
}

fn create_root(root: &Path) -> Result<PathBuf> {
    for name in [SNAPSHOTS, IMAGES, MAPPED] {
        create_private_folder(&root.join(name))
            .map_err(|e| Error::Invalid(lazuli_engine::describe(&e)))?;
    }
    let root = root.canonicalize().map_err(at(root))?;
    if root.to_str().is_none_or(|text| text.contains([':', ',', '\\', '"'])) {
        let remedy = "choose a snapshotter root in UTF-8 without : , \\ or \"";
        return Err(Error::Invalid(format!(
            "{} cannot be a mount option; {remedy}",
            root.display()
        )));
    }
    Ok(root)
}

impl Snapshotter {
    /// Returns once the socket listens, if `settings` has one. Needs a runtime's context.
    pub fn start(
        host: Arc<dyn Host>,
        settings: &Settings,
        registry: Options,
    ) -> Result<Option<Arc<Self>>> {
        let Some(socket) = &settings.socket else { return Ok(None) };
        let usual_root = host.cache_folder().join("snapshotter");
        let root = create_root(settings.root.as_ref().unwrap_or(&usual_root))?;
        let database = SnapshotDatabase::open(&root.join("snapshots.redb"))?;
        let pin = |record: &database::Record| Some((record.id, record.image()?.pin(host.cache())));
        let pins = database.records.values().filter_map(pin).collect();
        let listener = grpc::listen(&*host, socket)?;
        let secrets_file = SecretsFile::open(socket, settings.image_service.is_some())?;
        let (sweeper, requests) = mpsc::channel();
        let snapshotter = Arc::new(Self {
            registry: Options { pull_secrets: Some(secrets_file.path.clone()), ..registry },
            pins: Mutex::new(pins),
            database: Mutex::new(database),
            mount_folders: mount_folders::adopt(&*host, &root),
            settings: settings.clone(),
            downloads: Downloads::default(),
            fallbacks: FallbackCounts::default(),
            host,
            secrets_file,
            root,
            sweeper,
        });
        let root = &snapshotter.root;
        let sweeping = snapshotter.clone();
        let sweeper = std::thread::Builder::new().name("sweeper".into());
        sweeper.spawn(move || sweep::run(&sweeping, &requests)).map_err(at(root))?;
        if let Some(socket) = &settings.image_service {
            let listener = grpc::listen(&*snapshotter.host, socket)?;
            grpc::serve(listener, snapshotter.clone(), image_service::answer);
        }
        grpc::serve(listener, snapshotter.clone(), grpc::answer);
        tracing::info!(socket = %socket.display(), root = %root.display(), "the snapshotter listens");
        Ok(Some(snapshotter))
    }

    /// The lazy images that containerd has pulled.
    pub fn images(&self) -> Vec<LazyImage> {
        self.database.lock().images().cloned().collect()
    }

    /// Whether the image was pulled with a secret that is gone now.
    pub fn lacks_secret(&self, image: &LazyImage) -> bool {
        image.had_secret && !self.secrets_file.covers(&image.reference)
    }

    /// The number of snapshots.
    pub fn count(&self) -> u64 {
        self.database.lock().records.len() as u64
    }

    /// Why containerd's calls would fail, if they would.
    pub fn health_problem(&self) -> Option<String> {
        let database = self.database.try_lock_for(HEALTH_TIMEOUT);
        database.map_or(Some("the snapshot database does not answer".into()), |s| s.failure.clone())
    }

    fn folder(&self, id: u64) -> PathBuf {
        self.root.join(SNAPSHOTS).join(id.to_string())
    }

    fn files(&self, id: u64) -> PathBuf {
        self.folder(id).join("fs")
    }

    fn sweep_soon(&self) {
        _ = self.sweeper.send(Vec::new());
    }
}
