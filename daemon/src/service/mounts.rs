//! The daemon's list of mounts. It is kept in the cache, because a mount of a pulled image outlives the daemon.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use lazuli_engine::Session;
use lazuli_engine::cache::{Cache, MetadataKind, Pin};
use lazuli_protocol::mount_table;
use lazuli_protocol::{Counters, Mount, MountStatus, Traffic};

/// The mounts that clients have reported, in the order of their reports.
pub struct Mounts {
    cache: Arc<Cache>,
    entries: Mutex<Vec<ListedMount>>,
    /// The devices of sessions that outlive their place in the list, as under a bind mount.
    unlisted: Mutex<Vec<(u64, Weak<Session>, String)>>,
}

#[derive(Serialize, Deserialize)]
struct StoredMount {
    #[serde(flatten)]
    status: MountStatus,
    /// The cache's files that it uses.
    files: Vec<PathBuf>,
    /// The id of its session, which a restarted daemon continues.
    session: u64,
}

struct ListedMount {
    status: MountStatus,
    session_id: u64,
    session: Weak<Session>,
    /// An earlier daemon served the mount, and this one has yet to open its image.
    is_reopening: bool,
    _pins: Vec<Pin>,
}

impl ListedMount {
    fn new(cache: &Cache, record: StoredMount, session: Weak<Session>) -> Self {
        // The session of a container's own mount lasts as long as the mount, and is pin enough.
        let files = record.files.iter().filter(|_| !record.status.mount.private);
        let pins = files.map(|file| cache.pin(file)).collect();
        let session_id = record.session;
        Self { status: record.status, session_id, session, is_reopening: false, _pins: pins }
    }

    fn is_served(&self) -> bool {
        self.is_reopening || self.session.strong_count() > 0
    }
}

impl Mounts {
    /// Makes an empty list, which [`Self::load`] fills.
    pub fn new(cache: Arc<Cache>) -> Self {
        Self { cache, entries: Mutex::default(), unlisted: Mutex::default() }
    }

    /// Lists the mounts of earlier daemons. Those with the session ids of `reopening` will be served.
    pub fn load(&self, reopening: &HashSet<u64>) {
        let entry = |stored: bytes::Bytes| {
            let record: StoredMount = serde_json::from_slice(&stored).ok()?;
            let is_reopening = reopening.contains(&record.session);
            Some(ListedMount { is_reopening, ..ListedMount::new(&self.cache, record, Weak::new()) })
        };
        self.entries
            .lock()
            .extend(self.cache.list(MetadataKind::Mounts).into_iter().filter_map(entry));
        self.forget_gone();
    }

    /// Says that the session with this id is open again, or cannot be.
    pub fn finish_reopening(&self, id: u64, session: Option<&Arc<Session>>) {
        for entry in self.entries.lock().iter_mut().filter(|entry| entry.session_id == id) {
            entry.session = session.map(Arc::downgrade).unwrap_or_default();
            entry.is_reopening = false;
        }
    }

    /// The `MAJOR:MINOR` of the mount of the session with this id.
    pub fn device_of(&self, id: u64) -> Option<String> {
        if let Some(entry) = self.entries.lock().iter().find(|entry| entry.session_id == id) {
            return Some(entry.status.mount.device.clone());
        }
        let unlisted = self.unlisted.lock();
        unlisted
            .iter()
            .find(|(session_id, ..)| *session_id == id)
            .map(|(.., device)| device.clone())
    }

    /// Lists a new mount, and stores it for later daemons.
    pub fn add(&self, session: &Arc<Session>, mount: Mount) {
        // Device numbers are reused, so one that matches was an earlier mount's.
        self.retain(|known, is_served| {
            known.device != mount.device && (!known.private || is_served)
        });
        let image = &session.image;
        let digest = image.manifest.descriptor.digest().to_string();
        let stores = image.blobs.iter().map(|blob| blob.store.path().into());
        let record = StoredMount {
            status: MountStatus {
                image: session.reference.to_string(),
                digest,
                mount,
                traffic: None,
            },
            files: stores.chain([image.bootstrap_path.clone()]).collect(),
            session: session.handle.id,
        };
        let stored = serde_json::to_vec(&record).unwrap_or_default();
        if let Err(error) =
            self.cache.put(MetadataKind::Mounts, &record.status.mount.device, &stored)
        {
            tracing::warn!("a restart will not list a mount: {}", lazuli_engine::describe(&error));
        }
        self.entries.lock().push(ListedMount::new(&self.cache, record, Arc::downgrade(session)));
    }

    /// Forgets the mount at `path` at once, since its session lingers for a moment after the
    /// unmount.
    pub fn remove(&self, path: &Path) {
        let table = mount_table::read().unwrap_or_default();
        self.retain(|mount, _| mount.path != path || table.iter().any(|entry| entry.is(mount)));
    }

    /// Describes the mounts that still exist.
    pub fn list(&self) -> Vec<MountStatus> {
        self.forget_gone();
        let status = |entry: &ListedMount| MountStatus {
            traffic: entry.session.upgrade().as_deref().map(traffic),
            ..entry.status.clone()
        };
        self.entries.lock().iter().map(status).collect()
    }

    /// The sessions of the mounts that are served, the oldest first.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.entries.lock().iter().filter_map(|entry| entry.session.upgrade()).collect()
    }

    /// Drops the mounts that are neither served nor in the kernel's table.
    pub fn forget_gone(&self) {
        let table = mount_table::read().unwrap_or_default();
        self.retain(|mount, is_served| is_served || table.iter().any(|entry| entry.is(mount)));
    }

    fn retain(&self, keep: impl Fn(&Mount, bool) -> bool) {
        let mut unlisted = self.unlisted.lock();
        for gone in self
            .entries
            .lock()
            .extract_if(.., |entry| !keep(&entry.status.mount, entry.is_served()))
        {
            self.cache.remove(MetadataKind::Mounts, &gone.status.mount.device);
            unlisted.push((gone.session_id, gone.session, gone.status.mount.device));
        }
        unlisted.retain(|(_, session, _)| session.strong_count() > 0);
    }
}

fn traffic(session: &Session) -> Traffic {
    let (cached_bytes, bytes) = session.image.cached_bytes();
    let fetcher = &session.image.fetcher;
    let counters = Counters {
        cached_bytes,
        fetched_bytes: fetcher.bytes.load(Relaxed),
        requests: fetcher.requests.load(Relaxed),
        reads: session.reads.load(Relaxed),
        misses: session.misses.load(Relaxed),
        waited_ms: session.waited_micros.load(Relaxed) / 1000,
    };
    Traffic { bytes, counters }
}
