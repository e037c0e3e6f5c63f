//! The cache folder: blob data that images share, and the metadata to mount them without a registry.

mod budget;
mod claims;
mod disk;
pub mod holds;
mod inventory;
mod journal;
pub mod kernel;
mod limit;
mod pages;
mod pins;
mod pulled;
pub mod sealed;
mod sparse;
mod storage;
mod store;
mod unnamed;
mod verify;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use indicatif::DecimalBytes;
use lazuli_rafs::ChunkTable;
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use self::budget::Reservation;
pub use self::budget::{CacheBudget, CacheUsage};
pub(crate) use self::inventory::touch;
pub use self::inventory::{CacheEntry, SECTOR_SIZE, disk_usage};
pub use self::limit::Limit;
pub use self::pages::PageSet;
pub use self::pins::Pin;
pub use self::pulled::PulledImage;
use self::store::SharedStore;
pub use self::store::{Backing, BlobStore, DataFile, Medium};
pub use self::unnamed::UnnamedFileQuota;
pub use self::verify::{Damage, Verdict};

const VERSION: u32 = 1;
const BLOBS: &str = "blobs";
const KERNEL: &str = "fscache";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {} in the cache", .0.display())]
    Io(PathBuf, #[source] io::Error),
    #[error("{} belongs to another user; choose a --cache of your own", .0.display())]
    NotOwner(PathBuf),
    #[error("the cache {} has format {found:?} and this Lazuli reads format {ours}; upgrade, or use another --cache", .path.display(), ours = VERSION)]
    Version { path: PathBuf, found: String },
    #[error(
        "the image cannot stay in the cache: it takes {}, other pulled images take {}, and the limit \
         is {}; raise the limit, or make room with `lazuli cache rm`",
        DecimalBytes(*.bytes), DecimalBytes(*.others), DecimalBytes(*.limit)
    )]
    PastLimit { bytes: u64, others: u64, limit: u64 },
    #[error("{0} was not pulled; `lazuli status` lists the images that were")]
    NotPulled(String),
}

impl Error {
    pub fn is_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io(_, error) if matches!(error.kind(), StorageFull | QuotaExceeded))
    }
}

/// Names the file that an I/O error is about.
pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Error + '_ {
    move |error| Error::Io(path.into(), error)
}

/// A folder that cannot be read has none.
pub fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The kinds of small file that the cache keeps, each in a folder of its own.
#[derive(Debug, Clone, Copy)]
pub enum MetadataKind {
    /// Manifests, configs and indexes, by digest.
    Documents,
    /// Unpacked bootstraps, by their layer's digest.
    Bootstraps,
    /// The last answer for each name.
    Tags,
    Traces,
    Mounts,
    Pulled,
}

impl MetadataKind {
    const ALL: [Self; 6] =
        [Self::Documents, Self::Bootstraps, Self::Tags, Self::Traces, Self::Mounts, Self::Pulled];

    fn folder(self) -> &'static str {
        match self {
            Self::Documents => "documents",
            Self::Bootstraps => "bootstraps",
            Self::Tags => "tags",
            Self::Traces => "traces",
            Self::Mounts => "mounts",
            Self::Pulled => "pulled",
        }
    }
}

type Lingering = (Instant, Arc<dyn std::any::Any + Send + Sync>);

#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
    pub kernel: kernel::Folder,
    pub budget: Arc<CacheBudget>,
    recent: Arc<kernel::Recent>,
    stores: Mutex<HashMap<PathBuf, Arc<SharedStore>>>,
    pins: Arc<pins::Pins>,
    pulled: Mutex<Vec<pulled::Kept>>,
    /// Images that nobody uses but that stay open, newest last. They give way to any eviction.
    pub(crate) lingering: Mutex<Vec<Lingering>>,
    unsynced: Mutex<Vec<PathBuf>>,
    /// Held during a flush, so that one which finds nothing to do still waits for the one before.
    flushing: Mutex<()>,
}

/// The XDG cache folder.
pub fn users_caches() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    xdg.filter(|path| path.is_absolute()).or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// /var/lib/lazuli for root, and the XDG cache folder for others.
pub fn default_folder() -> PathBuf {
    match users_caches() {
        Some(base) if !rustix::process::geteuid().is_root() => base.join("lazuli"),
        _ => "/var/lib/lazuli".into(),
    }
}

/// Creates a folder, and its parents, that other users cannot enter.
pub fn create_private_folder(path: &Path) -> Result<(), Error> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Creates the folder if need be. Another user's is refused: they could change what is read from it.
pub fn open_own_folder(path: &Path) -> Result<File, Error> {
    create_private_folder(path)?;
    let folder = File::open(path).map_err(at(path))?;
    if folder.metadata().map_err(at(path))?.uid() != rustix::process::geteuid().as_raw() {
        return Err(Error::NotOwner(path.into()));
    }
    Ok(folder)
}

impl Cache {
    /// Marks a new folder with this format, and refuses one of another.
    pub fn check_version(root: &Path) -> Result<(), Error> {
        let path = root.join("version");
        // A power cut may leave zeros in place of the text.
        match fs::read_to_string(&path).unwrap_or_default().trim().trim_matches('\0') {
            "" => fs::write(&path, format!("{VERSION}\n")).map_err(at(&path)),
            found if found.parse() == Ok(VERSION) => Ok(()),
            found => Err(Error::Version { path: root.into(), found: found.into() }),
        }
    }

    /// The caller must be the folder's only user.
    pub fn open(root: &Path) -> Result<Self, Error> {
        Self::check_version(root)?;
        for folder in MetadataKind::ALL.map(MetadataKind::folder).into_iter().chain([BLOBS]) {
            create_private_folder(&root.join(folder))?;
            sealed::remove_unfinished(&root.join(folder));
        }
        let budget = Arc::new(CacheBudget::new(root));
        let cache = Self {
            root: root.into(),
            kernel: kernel::Folder(root.join(KERNEL)),
            pins: pins::Pins::new(budget.clone()),
            budget,
            recent: Arc::default(),
            stores: Mutex::default(),
            pulled: Mutex::default(),
            lingering: Mutex::default(),
            unsynced: Mutex::default(),
            flushing: Mutex::default(),
        };
        *cache.pulled.lock() = cache.read_pulled_images();
        Ok(cache)
    }

    /// Keeps one of the cache's files from being removed. It need not exist yet.
    pub fn pin(&self, path: &Path) -> Pin {
        self.pins.pin(path)
    }

    fn close_lingering_images(&self) {
        let closing = std::mem::take(&mut *self.lingering.lock());
        drop(closing);
    }

    /// The cache in which a file has this [`Self::path`].
    pub fn folder_of(file: &Path) -> PathBuf {
        file.ancestors().nth(2).unwrap_or(file).into()
    }

    /// Any text may be a key.
    pub fn path(&self, kind: MetadataKind, key: &str) -> PathBuf {
        self.root.join(kind.folder()).join(&blake3::hash(key.as_bytes()).to_hex()[..40])
    }

    /// A file that is missing or damaged gives `None`.
    pub fn get(&self, kind: MetadataKind, key: &str) -> Option<Bytes> {
        sealed::read(&self.path(kind, key))
    }

    pub fn list(&self, kind: MetadataKind) -> Vec<Bytes> {
        children(&self.root.join(kind.folder())).filter_map(|path| sealed::read(&path)).collect()
    }

    /// The file is durable after the next [`Self::flush`].
    pub fn put(&self, kind: MetadataKind, key: &str, content: &[u8]) -> Result<(), Error> {
        self.put_with(kind, key, |writer| io::Write::write_all(writer, content)).map(drop)
    }

    pub fn put_with(
        &self,
        kind: MetadataKind,
        key: &str,
        fill: impl FnOnce(&mut sealed::Writer) -> io::Result<()>,
    ) -> Result<Bytes, Error> {
        let path = self.path(kind, key);
        let content = sealed::write(&path, false, fill).map_err(at(&path))?;
        self.budget.spend(content.len() as u64);
        self.unsynced.lock().push(path);
        Ok(content)
    }

    pub fn remove(&self, kind: MetadataKind, key: &str) {
        _ = fs::remove_file(self.path(kind, key));
    }

    /// The store for a blob of `pages` pages, of which an image uses the chunks in `table`.
    ///
    /// A range cannot be checked against a blob's id. So images share a store only while they agree
    /// on the digest of every chunk, and one that disagrees gets a store named after its own digests.
    pub fn store(
        &self,
        backing: Backing,
        id: &str,
        pages: u32,
        table: &Arc<ChunkTable>,
    ) -> Result<Arc<BlobStore>, Error> {
        let folder = match backing {
            Backing::Own => self.root.join(BLOBS),
            Backing::Kernel => self.kernel.claims(),
        };
        let suffix = format!("-{}", claims::fingerprint(table));
        let mut name = format!("{id}-{pages}");
        // An image that once disagreed keeps its store, even after the other one's is gone.
        if folder.join(format!("{name}{suffix}")).exists() {
            name += &suffix;
        }
        loop {
            let store = self.open_store(backing, &folder.join(&name), pages)?;
            if store.admit(table).map_err(at(store.path()))? {
                touch(store.path());
                return Ok(store.into());
            }
            name += &suffix;
        }
    }

    fn open_store(&self, backing: Backing, path: &Path, pages: u32) -> Result<BlobStore, Error> {
        let mut stores = self.stores.lock();
        let pin = self.pin(path);
        let open = || {
            let medium: Box<dyn Medium> = match backing {
                Backing::Own => Box::new(sparse::SparseFile::open(path, pages)?),
                Backing::Kernel => {
                    Box::new(kernel::KernelStore::open(path, pages, self.recent.clone())?)
                }
            };
            Ok(Arc::new(SharedStore { medium, flights: Default::default() }))
        };
        let shared = stores.get(path).cloned().map_or_else(open, Ok).map_err(at(path))?;
        stores.insert(path.into(), shared.clone());
        Ok(BlobStore { path: path.into(), shared, _pin: pin })
    }

    /// Makes everything stored so far durable or the kernel's, and closes the stores that nothing uses.
    pub fn flush(&self) -> Result<(), Error> {
        let _flushing = self.flushing.lock();
        let stores = self.stores.lock().clone();
        let sync =
            |(path, store): (PathBuf, Arc<SharedStore>)| store.medium.sync().map_err(at(&path));
        let mut results = Vec::from_iter(stores.into_iter().map(sync));
        self.stores
            .lock()
            .retain(|_, store| Arc::strong_count(store) > 1 || store.medium.is_dirty());

        self.recent.trim();
        results.push(self.sync_metadata());
        results.into_iter().collect()
    }

    /// Makes what was [put](Self::put) so far durable.
    pub fn sync_metadata(&self) -> Result<(), Error> {
        let files = std::mem::take(&mut *self.unsynced.lock());
        let folders: HashSet<&Path> = files.iter().filter_map(|path| path.parent()).collect();
        let paths = Vec::from_iter(files.iter().map(PathBuf::as_path).chain(folders));
        // A file that is gone was removed on purpose.
        let results = paths
            .iter()
            .filter_map(|path| Some(File::open(path).ok()?.sync_all().map_err(at(path))));
        Vec::from_iter(results).into_iter().collect()
    }

    pub fn free_percent(&self) -> u64 {
        let disk = disk::Disk::of(&self.root);
        disk.free * 100 / disk.size.max(1)
    }
}
