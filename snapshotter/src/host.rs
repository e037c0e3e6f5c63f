//! What the snapshotter needs of the daemon in whose process it runs.

use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use lazuli_engine::cache::{self, Cache, CacheEntry};
use lazuli_engine::{OpenRequest, Session};
use lazuli_registry::Reference;

use crate::LazyImage;

/// The daemon, as the snapshotter sees it.
pub trait Host: Send + Sync {
    fn cache(&self) -> &Cache;
    fn cache_folder(&self) -> &Path;
    /// Lists both of the cache's stores.
    fn cache_entries(&self) -> Result<Vec<CacheEntry>, cache::Error>;
    /// Removes the chosen entries, unless they are in use.
    fn evict(&self, is_chosen: &(dyn Fn(&CacheEntry) -> bool + Sync)) -> Result<(), cache::Error>;
    /// The session of the newest mount that was asked for under this name.
    fn session_of(&self, image: &Reference) -> Option<Arc<Session>>;
    /// Waits for [`lazuli_engine::Engine::pin_request`].
    fn pin_request(&self, request: &OpenRequest) -> lazuli_engine::Result<OpenRequest>;

    /// Listens on `path`. The socket outlives a restart, so that calls wait and are not refused.
    fn listen(&self, path: &Path) -> io::Result<UnixListener>;

    /// Tells later daemons that the mounts in `folder` are whole. They show `image`, if any.
    fn keep_mounts(&self, folder: &Path, image: Option<&LazyImage>);
    /// What an earlier daemon gave [`Self::keep_mounts`] for this folder, if its mounts are still served.
    fn kept_mounts(&self, folder: &Path) -> Option<Option<LazyImage>>;
    fn forget_mounts(&self, folder: &Path);
}
