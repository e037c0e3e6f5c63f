//! An engine with a real cache folder, on one thread whose clock jumps whenever all tasks wait.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lazuli_engine::cache::{Backing, Cache, Limit};
use lazuli_engine::{Engine, OpenRequest, Prefetch, Read, Session, Uncached, Workers};
use lazuli_registry::Options;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;

use crate::SimRepository;

const EVICTOR_INTERVAL: Duration = Duration::from_millis(50);

/// Runs `scenario` in simulated time. Its end is like a kill: nothing that it started runs on.
pub fn simulate<T>(scenario: impl Future<Output = T>) -> T {
    Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(scenario)
}

pub struct SimNode {
    pub engine: Engine,
    _evictor: JoinSet<()>,
}

/// An open image, read as a transport reads it.
#[derive(Clone)]
pub struct Mount(pub Arc<Session>);

impl SimNode {
    /// Must be called inside [`simulate`].
    pub fn start(folder: &Path, limit: Limit) -> Arc<Self> {
        let workers = Workers { decode: Handle::current(), idle: Handle::current() };
        let engine = Engine::on_workers(Cache::open(folder).unwrap(), workers);
        let cache = engine.cache.clone();
        cache.set_limit(limit);
        let mut evictor = JoinSet::new();
        evictor.spawn(async move {
            loop {
                if cache.budget.is_pass_due() {
                    cache.trim(None).unwrap();
                }
                tokio::time::sleep(EVICTOR_INTERVAL).await;
            }
        });
        Arc::new(Self { engine, _evictor: evictor })
    }

    /// Opens an image with the default settings.
    pub async fn mount(&self, image: &Arc<SimRepository>) -> lazuli_engine::Result<Mount> {
        self.mount_with(image, Prefetch::Auto, None).await
    }

    pub async fn mount_with(
        &self,
        image: &Arc<SimRepository>,
        prefetch: Prefetch,
        deadline: Option<Duration>,
    ) -> lazuli_engine::Result<Mount> {
        let request = OpenRequest {
            reference: image.name.clone(),
            registry: Options { deadline, ..Options::default() },
            platform: None,
            prefetch,
            follow_referrers: false,
            companions: None,
            identity: Default::default(),
        };
        let manifest = image.manifest.clone();
        let mut notices = Vec::new();
        let opening =
            self.engine.open_from(&request, manifest, image.clone(), Backing::Own, &mut notices);
        Ok(Mount(opening.await?.into()))
    }
}

impl Mount {
    /// A range of the file at `path`, cut at its end.
    pub async fn read(&self, path: &str, bytes: Range<u64>) -> io::Result<Vec<u8>> {
        let image = &self.0.image;
        let nid = image.bootstrap.resolve(path.as_bytes(), true).map_err(io::Error::other)?.nid;
        let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
        let read = Read::File { nid, bytes };
        let uncached = match self.0.begin(&read).map_err(io::Error::other)? {
            Some(fetching) => fetching.await.map_err(io::Error::other)?,
            None => Uncached::default(),
        };
        let len = read.copy(image, &uncached, &mut buffer)?;
        buffer.truncate(len);
        Ok(buffer)
    }
}
