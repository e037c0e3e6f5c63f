//! A snapshotter for containerd. Plain layers are folders of an overlay, and a lazy image is one mount beneath them.
//!
//! A call changes records and returns. Unmounting and deleting are left to `sweep`.

pub mod api;
mod calls;
mod error;
mod filter;
pub mod grpc;
mod image_service;
mod images;
mod layers;
mod overlay;
mod store;
mod sweep;
mod usage;
mod vault;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use lazuli_registry::Options;
use parking_lot::Mutex;

use self::error::at;
pub use self::error::{Error, Result};
use self::images::Sites;
pub(crate) use self::images::{forget_kept_mounts, forget_mounts};
pub(crate) use self::store::VERSION as FORMAT;
use self::store::{LazyImage, Store};
use self::vault::Vault;
use crate::config::{self, Config};
use crate::service::Daemon;
use lazuli_engine::cache::{Pin, create_private_folder};

/// Folders in the root: each snapshot's own files, lazy images' mounts, and layers with shifted owners.
const SNAPSHOTS: &str = "snapshots";
const IMAGES: &str = "images";
const MAPPED: &str = "mapped";
const HEALTH_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Snapshotter {
    daemon: Arc<Daemon>,
    root: PathBuf,
    settings: config::Snapshotter,
    registry: Options,
    store: Mutex<Store>,
    sites: Sites,
    vault: Vault,
    /// A pulled image's metadata is never evicted.
    pins: Mutex<HashMap<u64, Vec<Pin>>>,
    /// Takes the cache files of images that were removed, or none just to ask for a sweep.
    sweeper: mpsc::Sender<Vec<PathBuf>>,
    _keeps_daemon: tokio::sync::watch::Receiver<()>,
}

/// Returns once the socket listens, if one is configured. Needs a runtime's context.
pub(crate) fn start(daemon: &Arc<Daemon>, config: &Config) -> Result<Option<Arc<Snapshotter>>> {
    let (settings, cache, keeper) = (config.snapshotter.clone(), &daemon.folder, &daemon.keeper);
    grpc::close_others(keeper, &[&settings.socket, &settings.image_service]);
    let Some(socket) = &config.snapshotter.socket else { return Ok(None) };
    let root = create_root(&settings.root.clone().unwrap_or(cache.join("snapshotter")))?;
    let store = Store::open(&root.join("snapshots.redb"))?;
    let pin = |record: &store::Record| Some((record.id, record.image()?.pin(&daemon.engine.cache)));
    let listener = grpc::listen(keeper, socket)?;
    let vault = Vault::open(socket, settings.image_service.is_some())?;
    let (sweeper, requests) = mpsc::channel();
    let snapshotter = Arc::new(Snapshotter {
        daemon: daemon.clone(),
        registry: Options { pull_secrets: Some(vault.path.clone()), ..config.registry.options() },
        pins: Mutex::new(store.records.values().filter_map(pin).collect()),
        store: Mutex::new(store),
        sites: images::adopt_sites(keeper, &root),
        vault,
        root,
        settings,
        sweeper,
        _keeps_daemon: daemon.users.subscribe(),
    });
    let sweeping = snapshotter.clone();
    let sweeper = std::thread::Builder::new().name("sweeper".into());
    sweeper.spawn(move || sweep::run(&sweeping, &requests)).map_err(at(cache))?;
    if let Some(socket) = &snapshotter.settings.image_service {
        grpc::serve(grpc::listen(keeper, socket)?, snapshotter.clone(), image_service::answer);
    }
    grpc::serve(listener, snapshotter.clone(), grpc::answer);
    tracing::info!(socket = %socket.display(), root = %snapshotter.root.display(), "the snapshotter listens");
    Ok(Some(snapshotter))
}

/// So that containerd gets an error, and does not wait for a snapshotter that could not start.
pub(crate) fn close_sockets(keeper: &crate::keeper::Keeper) {
    grpc::close_others(keeper, &[]);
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
    pub fn images(&self) -> Vec<LazyImage> {
        self.store.lock().images().cloned().collect()
    }

    pub fn lacks_secret(&self, image: &LazyImage) -> bool {
        image.had_secret && !self.vault.covers(&image.reference)
    }

    pub fn count(&self) -> u64 {
        self.store.lock().records.len() as u64
    }

    /// Why containerd's calls would fail, if they would.
    pub fn ailment(&self) -> Option<String> {
        let store = self.store.try_lock_for(HEALTH_PATIENCE);
        store.map_or(Some("the snapshot database does not answer".into()), |s| s.failure.clone())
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
