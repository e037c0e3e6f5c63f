//! The slow work that calls leave behind: syncing, unmounting and deleting. No lock is held during any of it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::api::{Kind, Timestamp};
use super::layers::is_being_unpacked;
use super::{Result, SNAPSHOTS, Snapshotter, at};
use lazuli_engine::cache::children;

/// Requests that come within this time share a sweep.
const PAUSE: Duration = Duration::from_millis(500);
/// A file of a removed image that is still in use after this long is left to the evictor.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

const MAX_UNPACKING_SECONDS: i64 = 600;

/// Cache files that should go, and since when.
type Released = HashMap<PathBuf, Instant>;

/// Sweeps whenever asked, and never returns. Each request has cache files that may go.
pub fn run(snapshotter: &Snapshotter, requests: &Receiver<Vec<PathBuf>>) {
    let mut released = Released::new();
    let mut is_pending = true;
    loop {
        let first = if is_pending { None } else { requests.recv().ok() };
        std::thread::sleep(PAUSE);
        let files = first.into_iter().chain(requests.try_iter()).flatten();
        released.extend(files.map(|file| (file, Instant::now())));

        is_pending = snapshotter.unmount_unused();
        snapshotter.delete_released(&mut released);
        is_pending |= !released.is_empty();
        snapshotter.secrets_file.retain(|| snapshotter.database.lock().repositories());
        // containerd starts no container during a commit, so that should find little left to sync.
        let synced = snapshotter.is_unpacking_a_layer().then(|| snapshotter.sync_layers());
        is_pending |= synced.is_some();
        for result in synced.into_iter().chain([snapshotter.delete_folders()]) {
            if let Err(error) = result {
                tracing::error!("{}", lazuli_engine::describe(&error));
            }
        }
    }
}

impl Snapshotter {
    pub(super) fn sync_layers(&self) -> Result<()> {
        File::open(&self.root)
            .and_then(|root| Ok(rustix::fs::syncfs(root)?))
            .map_err(at(&self.root))
    }

    /// Whether containerd is unpacking a plain layer. One that was left behind does not count.
    fn is_unpacking_a_layer(&self) -> bool {
        let since = Timestamp::now().seconds - MAX_UNPACKING_SECONDS;
        self.database.lock().records.values().any(|record| {
            (record.kind, record.image().is_none()) == (Kind::Active, true)
                && is_being_unpacked(&record.name)
                && record.created.seconds > since
        })
    }

    fn delete_folders(&self) -> Result<()> {
        let mut folders = Vec::from_iter(children(&self.root.join(SNAPSHOTS)));
        let database = self.database.lock();
        // A folder is made and recorded under this lock.
        folders.retain(|folder| {
            let id = folder.file_name().and_then(|name| name.to_str()?.parse().ok());
            id.is_some_and(|id| !database.records.contains_key(&id))
        });
        drop(database);
        let delete = |folder: &PathBuf| fs::remove_dir_all(folder).map_err(at(folder));
        Vec::from_iter(folders.iter().map(delete)).into_iter().collect()
    }

    fn delete_released(&self, released: &mut Released) {
        let database = self.database.lock();
        released.retain(|file, since| {
            since.elapsed() < RELEASE_TIMEOUT
                && !database.images().any(|image| image.files.contains(file))
        });
        drop(database);
        if released.is_empty() {
            return;
        }
        if let Err(error) = self.host.evict(&|entry| released.contains_key(&entry.name)) {
            tracing::error!("{}", lazuli_engine::describe(&error));
        }
        released.retain(|file, _| file.exists());
    }
}
