//! What the cache holds, and the removal of what nothing uses.
//!
//! Files are unlinked whole. A hole in one that the kernel reads directly would read as zeros.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use lazuli_rafs::layout::BLOCK_SIZE;
use serde::{Deserialize, Serialize};

use super::kernel::{Device, read_record};
use super::{BLOBS, Backing, Cache, Error, MetadataKind, at, children, sparse};

/// The unit of `st_blocks`.
pub const SECTOR_SIZE: u64 = 512;

/// One file of the cache, with the records that belong to it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CacheEntry {
    pub store: Backing,
    /// A blob's digest. Missing for a bootstrap.
    pub blob: Option<String>,
    /// What it takes on the disk.
    pub bytes: u64,
    pub in_use: bool,
    /// The images that are mounted or pulled, and use it.
    pub images: Vec<String>,
    /// The path by which images know it.
    #[serde(skip)]
    pub name: PathBuf,
    #[serde(skip)]
    pub(super) class: Class,
    #[serde(skip)]
    path: PathBuf,
    #[serde(skip)]
    last_used: (i64, i64),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Class {
    /// A blob, a pack or a bootstrap.
    #[default]
    Content,
    /// A manifest, a config, a tag or a trace. Only the evictor deals with them one by one.
    Document,
}

/// The bytes that a file takes on its disk, or 0 if it is gone.
pub fn disk_usage(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.blocks() * SECTOR_SIZE)
}

/// Marks a file as used now, which reading does not do on most file systems.
pub(crate) fn touch(path: &Path) {
    let now = FileTimes::new().set_accessed(SystemTime::now());
    _ = File::open(path).and_then(|file| file.set_times(now));
}

impl CacheEntry {
    fn new(store: Backing, name: &Path, in_use: bool) -> Self {
        let last_used = name.metadata().map_or((0, 0), |file| {
            (file.atime(), file.atime_nsec()).max((file.mtime(), file.mtime_nsec()))
        });
        Self {
            store,
            blob: None,
            bytes: disk_usage(name),
            in_use,
            images: Vec::new(),
            name: name.into(),
            class: Class::Content,
            path: name.into(),
            last_used,
        }
    }

    /// A store's name begins with its blob's id.
    fn of_blob(store: Backing, name: &Path, in_use: bool) -> Self {
        let id = name.file_name().and_then(|name| name.to_str()?.split('-').next());
        Self { blob: id.map(|id| format!("sha256:{id}")), ..Self::new(store, name, in_use) }
    }
}

impl Cache {
    /// The blobs, packs and bootstraps, least recently used first. `device` must be given while it is bound.
    pub fn entries(&self, device: Option<&Device>) -> Result<Vec<CacheEntry>, Error> {
        self.close_lingering_images();
        let mut entries = self.all_entries(device)?;
        entries.retain(|entry| entry.class == Class::Content);
        Ok(entries)
    }

    /// The bytes that [`Self::entries`] does not list.
    pub fn unlisted_bytes(&self) -> u64 {
        self.documents().map(|entry| entry.bytes).sum::<u64>() + self.fixed_bytes()
    }

    /// Removes the entries that nothing uses, least recently used first and until `is_enough`.
    pub fn evict(
        &self,
        device: Option<&Device>,
        is_enough: impl Fn() -> bool + Sync,
    ) -> Result<Vec<CacheEntry>, Error> {
        self.evict_where(device, |entry| entry.class == Class::Content && !is_enough())
    }

    /// Removes the unused files that `choose` picks, and returns the blobs and bootstraps among them.
    pub fn evict_where(
        &self,
        device: Option<&Device>,
        choose: impl FnMut(&CacheEntry) -> bool + Send,
    ) -> Result<Vec<CacheEntry>, Error> {
        self.close_lingering_images();
        let unused = self.all_entries(device)?.into_iter().filter(|entry| !entry.in_use);
        let mut removed = self.remove_entries(unused.filter(choose), device)?;
        removed.retain(|entry| entry.class == Class::Content);
        Ok(removed)
    }

    pub(super) fn all_entries(&self, device: Option<&Device>) -> Result<Vec<CacheEntry>, Error> {
        crate::sys::with_own_working_directory(|| self.scan(device)).map_err(at(&self.root))
    }

    /// What cannot be evicted: the logs, the lists of mounts and pulled images, and unnamed files.
    pub(super) fn fixed_bytes(&self) -> u64 {
        let lists =
            [MetadataKind::Mounts, MetadataKind::Pulled].map(|kind| self.root.join(kind.folder()));
        let logs = children(&self.root).filter(|path| is_auxiliary(path));
        let files = logs.chain(lists.iter().flat_map(|folder| children(folder)));
        files.map(|path| disk_usage(&path)).sum::<u64>() + self.budget.unnamed_bytes()
    }

    fn scan(&self, device: Option<&Device>) -> Vec<CacheEntry> {
        super::holds::release(&self.root);
        let mut entries =
            Vec::from_iter(self.files_of(MetadataKind::Bootstraps).chain(self.documents()));
        for path in children(&self.root.join(BLOBS)).filter(|path| !is_auxiliary(path)) {
            let mut entry = CacheEntry::of_blob(Backing::Own, &path, self.pins.is_in_use(&path));
            entry.bytes +=
                sparse::records_of(&path).iter().map(|path| disk_usage(path)).sum::<u64>();
            entries.push(entry);
        }
        entries.extend(self.kernel_entries(device));
        entries.sort_by_key(|entry| (entry.in_use, entry.last_used));
        entries
    }

    fn files_of(&self, kind: MetadataKind) -> impl Iterator<Item = CacheEntry> {
        let files = children(&self.root.join(kind.folder())).filter(|path| !is_auxiliary(path));
        files.map(|path| CacheEntry::new(Backing::Own, &path, self.pins.is_in_use(&path)))
    }

    fn documents(&self) -> impl Iterator<Item = CacheEntry> {
        let kinds = [MetadataKind::Documents, MetadataKind::Tags, MetadataKind::Traces];
        let files = kinds.into_iter().flat_map(|kind| self.files_of(kind));
        files.map(|entry| CacheEntry { class: Class::Document, ..entry })
    }

    fn kernel_entries(&self, device: Option<&Device>) -> Vec<CacheEntry> {
        let mut records: HashMap<String, PathBuf> = self.kernel_records().collect();
        let mut entries = Vec::new();
        for (key, path) in self.kernel.files() {
            let is_mounted = device.is_some_and(|device| device.is_in_use(&path));
            entries.push(match records.remove(&key) {
                Some(record) => {
                    let in_use = is_mounted || self.pins.is_in_use(&record);
                    let entry = CacheEntry::of_blob(Backing::Kernel, &record, in_use);
                    CacheEntry { bytes: entry.bytes + disk_usage(&path), path, ..entry }
                }
                None => CacheEntry::new(Backing::Kernel, &path, is_mounted),
            });
        }
        // The kernel's file has no name until its first mount ends.
        let stores = self.stores.lock();
        for record in records.values().filter(|record| self.pins.is_in_use(record)) {
            let pages = stores.get(record).map_or(0, |store| store.medium.ready().count());
            let entry = CacheEntry::of_blob(Backing::Kernel, record, true);
            entries.push(CacheEntry { bytes: pages * BLOCK_SIZE, ..entry });
        }
        entries
    }

    /// The keys of the kernel's blobs, each with its record.
    fn kernel_records(&self) -> impl Iterator<Item = (String, PathBuf)> {
        children(&self.kernel.claims()).filter_map(|path| Some((read_record(&path)?.0, path)))
    }

    /// Returns those that were removed. One that has come into use since the scan stays.
    pub(super) fn remove_entries(
        &self,
        entries: impl IntoIterator<Item = CacheEntry> + Send,
        device: Option<&Device>,
    ) -> Result<Vec<CacheEntry>, Error> {
        let remove = || {
            let mut removed = Vec::new();
            for entry in entries {
                match self.remove_entry(&entry, device) {
                    Ok(()) => {
                        self.budget.refund(entry.bytes);
                        removed.push(entry);
                    }
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(Error::Io(entry.path, error)),
                }
            }
            self.remove_orphaned_records();
            Ok(removed)
        };
        crate::sys::with_own_working_directory(remove).map_err(at(&self.root))?
    }

    fn remove_entry(&self, entry: &CacheEntry, device: Option<&Device>) -> io::Result<()> {
        match (entry.store, device) {
            (Backing::Own, _) => self.remove_unless_in_use(&entry.path, sparse::remove),
            (Backing::Kernel, Some(device)) => device.cull(&entry.path),
            (Backing::Kernel, None) => fs::remove_file(&entry.path),
        }
    }

    fn remove_orphaned_records(&self) {
        let keys: HashSet<String> = self.kernel.files().map(|(key, _)| key).collect();
        for (_, record) in self.kernel_records().filter(|(key, _)| !keys.contains(key)) {
            _ = self.remove_unless_in_use(&record, |path| fs::remove_file(path));
        }
    }

    fn remove_unless_in_use(
        &self,
        path: &Path,
        remove: fn(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        // A flush would write the state of a file that is gone.
        let _flushing = self.flushing.lock();
        let mut stores = self.stores.lock();
        // Unlinking a large file that is still open is quick, so the locks are free again before
        // its blocks are.
        let open = File::open(path);
        self.pins.unless_in_use(path, || remove(path))?;
        let closed = stores.remove(path);
        drop(stores);
        drop((open, closed));
        Ok(())
    }
}

/// Whether this is a record of another file, a log, or a file that is being written.
fn is_auxiliary(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'.'))
}
