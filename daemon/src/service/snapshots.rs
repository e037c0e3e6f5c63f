//! The daemon as the snapshotter's host.

use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lazuli_engine::cache::{self, Cache, CacheEntry, create_private_folder};
use lazuli_engine::{OpenRequest, Session};
use lazuli_protocol::listener;
use lazuli_registry::Reference;
use lazuli_snapshotter::{Host, LazyImage, Snapshotter};

use super::Daemon;
use crate::keeper::Kept;

/// The keeper holds each listening socket under this prefix and its path.
const SOCKETS: &str = "socket:";
/// The keeper has a note on each folder of mounts under this prefix and its path.
const MOUNT_FOLDERS: &str = "site:";

fn kept_name(prefix: &str, path: &Path) -> String {
    format!("{prefix}{}", path.display())
}

impl Daemon {
    /// Returns once the snapshotter listens, if one is configured. Needs a runtime's context.
    pub(super) fn start_snapshotter(self: &Arc<Self>) -> lazuli_snapshotter::Result<()> {
        let config = &self.launch.config;
        let settings = &config.snapshotter;
        self.close_sockets_but(&[&settings.socket, &settings.image_service]);
        if let Some(started) =
            Snapshotter::start(self.clone(), settings, config.registry.options())?
        {
            _ = self.snapshotter.set(started);
        }
        Ok(())
    }

    /// Closes the snapshotter's sockets, but for those that are `wanted` and still in their places.
    pub(super) fn close_sockets_but(&self, wanted: &[&Option<PathBuf>]) {
        for (path, _) in self.keeper.list(SOCKETS) {
            let path = PathBuf::from(path);
            if !wanted.contains(&&Some(path.clone())) || !path.exists() {
                self.keeper.forget(&kept_name(SOCKETS, &path));
            }
        }
    }

    /// Makes the snapshotter mount every image anew when it is next asked for, since one is dead.
    pub(super) fn distrust_snapshotters_mounts(&self) {
        for (folder, _) in self.keeper.list(MOUNT_FOLDERS) {
            self.forget_mounts(folder.as_ref());
        }
        if let Some(snapshotter) = self.snapshotter.get() {
            snapshotter.remount_on_next_use();
        }
    }
}

impl Host for Daemon {
    fn cache(&self) -> &Cache {
        &self.engine.cache
    }

    fn cache_folder(&self) -> &Path {
        &self.folder
    }

    fn cache_entries(&self) -> Result<Vec<CacheEntry>, cache::Error> {
        self.fscache.with_device(|device| self.engine.cache.entries(device))
    }

    fn evict(&self, is_chosen: &(dyn Fn(&CacheEntry) -> bool + Sync)) -> Result<(), cache::Error> {
        self.mounts.forget_gone();
        self.fscache
            .with_device(|device| self.engine.cache.evict_where(device, is_chosen))
            .map(drop)
    }

    fn session_of(&self, image: &Reference) -> Option<Arc<Session>> {
        self.mounts.sessions().into_iter().rfind(|session| session.reference == *image)
    }

    fn pin_request(&self, request: &OpenRequest) -> lazuli_engine::Result<OpenRequest> {
        tokio::runtime::Handle::current().block_on(self.engine.pin_request(request))
    }

    fn listen(&self, path: &Path) -> io::Result<UnixListener> {
        let name = kept_name(SOCKETS, path);
        let bind = || {
            if let Some(folder) = path.parent() {
                create_private_folder(folder).map_err(io::Error::other)?;
            }
            let kept = Kept::new([Arc::new(listener::bind(path)?.into())], ());
            self.keeper.keep(&name, kept.clone());
            io::Result::Ok(kept)
        };
        let ([listener], ()) = self.keeper.get(&name).map_or_else(bind, Ok)?.open()?;
        Ok(listener.try_clone()?.into())
    }

    fn keep_mounts(&self, folder: &Path, image: Option<&LazyImage>) {
        self.keeper.keep(&kept_name(MOUNT_FOLDERS, folder), Kept::new([], image));
    }

    fn kept_mounts(&self, folder: &Path) -> Option<Option<LazyImage>> {
        let ([], image) = self.keeper.get(&kept_name(MOUNT_FOLDERS, folder))?.open().ok()?;
        Some(image)
    }

    fn forget_mounts(&self, folder: &Path) {
        self.keeper.forget(&kept_name(MOUNT_FOLDERS, folder));
    }
}
