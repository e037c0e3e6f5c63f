//! What keeps a file in the cache. A file is in use while anything pins it.
//!
//! Open images, mounts, containerd's snapshots and pulled images all hold [`Pin`]s. A file outside
//! the cache, which outlives the daemon, pins with a hard link instead: see [`super::holds`].

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::CacheBudget;

#[derive(Debug)]
pub struct Pins {
    counts: Mutex<HashMap<PathBuf, usize>>,
    budget: Arc<CacheBudget>,
}

/// Keeps one of the cache's files from being removed, until it is dropped.
#[derive(Debug)]
pub struct Pin {
    pins: Arc<Pins>,
    path: PathBuf,
}

impl Pins {
    pub fn new(budget: Arc<CacheBudget>) -> Arc<Self> {
        Arc::new(Self { counts: Mutex::default(), budget })
    }

    /// The file need not exist yet.
    pub fn pin(self: &Arc<Self>, path: &Path) -> Pin {
        *self.counts.lock().entry(path.into()).or_default() += 1;
        Pin { pins: self.clone(), path: path.into() }
    }

    /// Runs `action` unless the file is in use. Nothing can pin it meanwhile.
    pub fn unless_in_use(
        &self,
        path: &Path,
        action: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let counts = self.counts.lock();
        if counts.contains_key(path) || path.metadata().is_ok_and(|file| file.nlink() > 1) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        action()
    }

    pub fn is_in_use(&self, path: &Path) -> bool {
        self.unless_in_use(path, || Ok(())).is_err()
    }
}

impl Pin {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut counts = self.pins.counts.lock();
        match counts.get_mut(&self.path) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = counts.remove(&self.path),
        }
        drop(counts);
        // Mounts may take the cache past its limit, so it shrinks when they end.
        self.pins.budget.evict_if_past_limit();
    }
}
