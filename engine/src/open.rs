//! Opening images: once for all who ask together, and again after a bad answer.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use lazuli_registry::{
    Client, Lane, Options, Reference, Repository, host_platform, parse_platform,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::cache::{Backing, Cache, Shelf};
use crate::link::Link;
use crate::load::{BOOTSTRAP_RANGES, Loader};
use crate::source::Source;
use crate::{
    Error, Identity, Image, Prefetch, Result, Runtimes, Session, Ticket, blob, decoded, describe,
    resolve,
};

/// Connections that are opened for background work while the manifest is on its way.
const WARM_BACKGROUND_CONNECTIONS: usize = 8;
/// They are ready about when the manifest is, and a new one would cost a round trip more.
const WARM_GRACE: Duration = Duration::from_millis(5);

/// A power loss costs at most what was fetched in this time.
const SYNC_INTERVAL: Duration = Duration::from_secs(15);
/// The images that were opened last stay open for a while, so that mounting one again costs nothing.
const LINGERING_IMAGES: usize = 4;
const LINGER: Duration = Duration::from_secs(600);

/// Which image to open, and how.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenRequest {
    pub reference: Reference,
    pub registry: Options,
    /// The host's, unless given.
    pub platform: Option<String>,
    pub prefetch: Prefetch,
    /// Lets a RAFS referrer stand in for an ordinary image, though no signature on that covers it.
    pub follow_referrers: bool,
    #[serde(default)]
    pub identity: Identity,
}

/// Held while its image loads, so that mounts which start together load it once.
type ImageSlot = Arc<tokio::sync::Mutex<Weak<Image>>>;

type ImageKey = (Reference, Options, Backing, Identity);

pub struct Engine {
    pub cache: Arc<Cache>,
    idle: Handle,
    decoded: Arc<decoded::Decoded>,
    clients: Mutex<HashMap<Options, Client>>,
    /// By registry.
    links: Mutex<HashMap<String, Arc<Link>>>,
    images: Mutex<HashMap<ImageKey, ImageSlot>>,
}

impl Engine {
    pub fn new(cache: Cache, runtimes: &Runtimes) -> Self {
        let (cache, idle) = (Arc::new(cache), runtimes.idle.handle().clone());
        idle.spawn(sync_regularly(cache.clone()));
        let (decoded, clients, links, images) = Default::default();
        Self { cache, idle, decoded, clients, links, images }
    }

    /// `notices` gets what the user should know although the image opened.
    pub async fn open(
        &self,
        request: &OpenRequest,
        backing: Backing,
        notices: &mut Vec<String>,
    ) -> Result<Session> {
        // One for all attempts, since it knows which mirrors have lied.
        let options = &request.registry;
        let client = self
            .clients
            .lock()
            .entry(options.clone())
            .or_insert_with(|| Client::new(options.clone()))
            .clone();
        let repository = client.open(&request.reference)?;
        let mut attempts = 1..blob::ATTEMPTS;
        loop {
            notices.clear();
            let error = match self.try_open(request, repository.clone(), backing, notices).await {
                Err(error) if attempts.next().is_some() => error,
                other => return other,
            };
            let budget = self.cache.budget.clone();
            let may_pass = match error.is_full() {
                true => tokio::task::spawn_blocking(move || budget.make_room()).await?,
                false => error.is_bad_answer() && !error.is_refusal(),
            };
            if !may_pass {
                return Err(error);
            }
        }
    }

    /// Continues the session of a process that is gone. A failure is logged, since nobody asked.
    pub async fn reopen(&self, ticket: &Ticket, backing: Backing) -> Option<Arc<Session>> {
        let opened = self.open(&ticket.request, backing, &mut Vec::new()).await;
        let name = &ticket.request.reference;
        let failed =
            |error: &Error| tracing::error!("cannot serve {name} again: {}", describe(error));
        let mut session = opened.inspect_err(failed).ok()?;
        session.ticket.id = ticket.id;
        Some(session.into())
    }

    async fn try_open(
        &self,
        request: &OpenRequest,
        repository: Repository,
        backing: Backing,
        notices: &mut Vec<String>,
    ) -> Result<Session> {
        let platform = request
            .platform
            .as_deref()
            .map(parse_platform)
            .transpose()?
            .unwrap_or_else(host_platform);
        let options = &request.registry;

        let prefetches = request.prefetch != Prefetch::None;
        let warming = (prefetches && !resolve::is_known(&self.cache, &repository))
            .then(|| tokio::spawn(warm(repository.clone())));
        let resolved = resolve::resolve(
            &self.cache,
            &repository,
            &platform,
            request.follow_referrers,
            notices,
        )
        .await?;
        tracing::debug!("resolved {}", request.reference);
        if let Some(warming) = warming {
            _ = tokio::time::timeout(WARM_GRACE, warming).await;
        }

        let slot = self.slot((
            request.reference.with_digest(resolved.document.descriptor.digest().clone()),
            options.clone(),
            backing,
            request.identity,
        ));
        let bootstrap_key = resolved.bootstrap_layer.digest().as_ref();
        let pin = self.cache.pin(&self.cache.path(Shelf::Bootstraps, bootstrap_key));
        let mut slot = slot.lock().await;
        let mut background = JoinSet::new();
        let image = match slot.upgrade() {
            Some(image) => {
                self.stop_lingering(&image);
                if Arc::strong_count(&image) == 1 {
                    image.source.requests.store(0, Relaxed);
                    image.source.bytes.store(0, Relaxed);
                }
                image
            }
            None => {
                let source = self.source(repository);
                let loader = Loader::new(&self.cache, backing, source, resolved, request);
                let streams_pack = prefetches && backing == Backing::Own;
                let mut image =
                    loader.load(streams_pack.then_some(&mut background), notices).await?;
                if let Some(pack) = image.pack.take_if(|_| backing == Backing::Kernel) {
                    image.listed = pack.file.index.runs;
                }
                Arc::new(image)
            }
        };
        *slot = Arc::downgrade(&image);
        // One that lacks its pack gets another chance.
        if notices.is_empty() {
            let mut lingering = self.cache.lingering.lock();
            lingering.push((Instant::now(), image.clone()));
            let excess = lingering.len().saturating_sub(LINGERING_IMAGES);
            lingering.drain(..excess);
        }
        let session = Session::new(request, image, self.cache.clone(), pin);
        // In the kernel's store that has to wait for the mount.
        if backing == Backing::Own {
            session.start_prefetch(background);
        }
        Ok(session)
    }

    fn stop_lingering(&self, image: &Arc<Image>) {
        let is_other = |other: &Arc<_>| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(image));
        self.cache.lingering.lock().retain(|(_, other)| is_other(other));
    }

    fn slot(&self, key: ImageKey) -> ImageSlot {
        let mut images = self.images.lock();
        images.retain(|_, slot| {
            Arc::strong_count(slot) > 1
                || slot.try_lock().is_ok_and(|image| image.strong_count() > 0)
        });
        images.entry(key).or_default().clone()
    }

    fn source(&self, repository: Repository) -> Arc<Source> {
        let registry =
            repository.reference().to_string().split('/').next().unwrap_or_default().to_owned();
        let link =
            self.links.lock().entry(registry).or_insert_with(|| Arc::new(Link::new())).clone();
        let (requests, bytes) = Default::default();
        Arc::new(Source {
            repository,
            link,
            idle: self.idle.clone(),
            decoded: self.decoded.clone(),
            requests,
            bytes,
        })
    }
}

async fn sync_regularly(cache: Arc<Cache>) {
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        cache.lingering.lock().retain(|(since, _)| since.elapsed() < LINGER);
        let cache = cache.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || cache.flush()).await {
            tracing::error!("{}", describe(&error));
        }
    }
}

/// Opens the connections that bootstrap, config and pack need next.
async fn warm(repository: Repository) {
    let demand = repository.warm(Lane::Demand, BOOTSTRAP_RANGES as usize + 1);
    tokio::join!(demand, repository.warm(Lane::Background, WARM_BACKGROUND_CONNECTIONS));
}
