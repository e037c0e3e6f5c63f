//! An engine in this process, and its cache.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lazuli_engine::cache::{self, Backing, Cache, Limit};
use lazuli_engine::disk::wire::Purpose;
use lazuli_engine::{
    CompanionPrefix, Engine, Holder, OpenRequest, Prefetch, Progress, Runtimes, Session, Summary,
};
use lazuli_rafs::Trace;

use crate::{Error, Image, RegistryOptions, Result};

/// How a [`Store`] fetches and caches. The default suits most programs.
#[derive(Debug, Clone)]
pub struct Options {
    /// The cache folder; by default `lazuli-reader` in the XDG cache folder. Stores that are open
    /// at the same time each take a numbered folder in it.
    pub cache: PathBuf,
    /// The size of each of those folders; by default a tenth of the disk.
    pub limit: Limit,
    /// Credentials, certificates and mirrors; by default those that `docker` would use.
    pub registry: RegistryOptions,
    /// Which image of an index to take, such as `linux/arm64`; by default this machine's.
    pub platform: Option<String>,
    /// What to fetch before it is read; by default nothing.
    pub prefetch: Prefetch,
    /// `HOST/PATH`, under which ordinary images have their companions; by default nowhere.
    /// Whoever can push there decides what is read.
    pub companions: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache: cache::users_caches().unwrap_or("/var/cache".into()).join("lazuli-reader"),
            limit: Limit::Percent(10),
            registry: RegistryOptions::from_env(),
            platform: None,
            prefetch: Prefetch::None,
            companions: None,
        }
    }
}

/// Opens images, which share its cache and its connections. It lasts until its last image is dropped.
pub struct Store {
    shared: Arc<Shared>,
    options: Options,
}

struct Shared {
    engine: Engine,
    /// Present until the end.
    runtimes: Option<Runtimes>,
    _folder: File,
}

impl Store {
    /// Starts the engine's threads.
    pub fn open(options: Options) -> Result<Self> {
        let (folder, cache) = claim(&options.cache).map_err(lazuli_engine::Error::from)?;
        cache.set_limit(options.limit);
        let runtimes = Runtimes::new()?;
        let engine = Engine::new(cache, &runtimes);
        let cache = engine.cache.clone();
        std::thread::Builder::new().name("evictor".into()).spawn(move || {
            while cache.budget.wait() {
                _ = cache.trim(None);
            }
        })?;
        let shared = Arc::new(Shared { engine, runtimes: Some(runtimes), _folder: folder });
        Ok(Self { shared, options })
    }

    /// Opens `HOST/REPO:TAG`, `HOST/REPO@DIGEST`, `oci:DIR[:TAG]` or `oci-archive:FILE`.
    pub fn image(&self, name: &str) -> Result<Image> {
        let reference = name.parse().map_err(|error| Error::Name(Box::new(error)))?;
        let Options { registry, platform, prefetch, companions, .. } = self.options.clone();
        let prefix = companions.map(|prefix| prefix.parse::<CompanionPrefix>()).transpose();
        let prefix = prefix.map_err(lazuli_engine::Error::from)?;
        Image::over(self.hold(&OpenRequest {
            reference,
            registry,
            platform,
            prefetch,
            follow_referrers: false,
            companions: prefix.map(Into::into),
            identity: Default::default(),
        })?)
    }

    /// Opens an image for more than its files.
    pub fn hold(&self, request: &OpenRequest) -> Result<Box<dyn Holder>> {
        let shared = self.shared.clone();
        let mut notices = Vec::new();
        let opening = shared.engine.open(request, Backing::Own, &mut notices);
        let session = Arc::new(shared.runtimes().main.block_on(opening)?);
        Ok(Box::new(Held { summary: session.summary(notices), session, shared }))
    }
}

/// Takes the first numbered folder that no other store uses.
fn claim(parent: &Path) -> std::result::Result<(File, Cache), cache::Error> {
    let mut number = 0;
    loop {
        let path = parent.join(number.to_string());
        let folder = cache::open_own_folder(&path)?;
        match folder.try_lock() {
            Ok(()) => return Ok((folder, Cache::open(&path)?)),
            Err(TryLockError::WouldBlock) => number += 1,
            Err(TryLockError::Error(error)) => return Err(cache::Error::Io(path, error)),
        }
    }
}

impl Shared {
    fn runtimes(&self) -> &Runtimes {
        self.runtimes.as_ref().expect("only `drop` takes them")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.runtimes.take().into_iter().for_each(Runtimes::shut_down);
        self.engine.cache.budget.end();
        // What is lost is fetched again.
        _ = self.engine.cache.flush();
    }
}

struct Held {
    summary: Summary,
    session: Arc<Session>,
    shared: Arc<Shared>,
}

impl Holder for Held {
    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn pack_contents(&mut self) -> io::Result<Trace> {
        self.session.pack_contents().map_err(io::Error::other)
    }

    fn pull(&mut self, report: &mut dyn FnMut(Progress)) -> io::Result<Progress> {
        let pulling = self.session.pull(|progress| {
            report(progress);
            true
        });
        self.shared.runtimes().main.block_on(pulling).map_err(io::Error::other)
    }

    fn link(&mut self, purpose: Purpose) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let _context = self.shared.runtimes().main.enter();
        lazuli_engine::disk::serve(self.session.clone(), purpose, theirs, Box::new(()))?;
        Ok(ours)
    }
}
