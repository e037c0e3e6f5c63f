//! Opening images: once for all who ask together, and again after a bad answer.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use lazuli_image::{CompanionFinder, Companions, PARALLEL_RANGES, RafsManifest};
use lazuli_registry::oci::{Digest, Platform};
use lazuli_registry::{
    BlobSource, Client, Lane, Options, Reference, Repository, format_platform, host_platform,
    parse_platform,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::cache::{Backing, Cache, MetadataKind, PulledImage};
use crate::fetch::fetcher::Fetcher;
use crate::fetch::retry::{Failure, NextStep, Patience, Retries};
use crate::fetch::scheduler::Scheduler;
use crate::load::ImageLoader;
use crate::pack::DecodedFrames;
use crate::runtimes::Workers;
use crate::{Error, Identity, Image, Prefetch, Result, Runtimes, Session, SessionHandle, describe};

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
    /// Lets a companion make an ordinary image lazy.
    #[serde(default)]
    pub companions: Option<Companions>,
}

impl OpenRequest {
    /// Asks for what this request gave once, since tags may move: the manifest with this digest,
    /// and the companion, if it had one.
    pub fn pinned(&self, manifest: Digest, companion: Option<&Reference>) -> Self {
        let pin = |(companions, companion): (Companions, &Reference)| Companions {
            pinned: companion.digest().cloned(),
            ..companions
        };
        let companions = self.companions.clone().zip(companion).map(pin);
        Self { reference: self.reference.with_digest(manifest), companions, ..self.clone() }
    }

    /// Whether the image was pulled as this request would open it. A companion counts only under
    /// the request's own prefix, which says whom the asker trusts.
    fn is_met_by(&self, pulled: &PulledImage, platform: &str) -> bool {
        let is_trusted = |companion: &Reference| {
            let Some(Companions { prefix, pinned }) = &self.companions else { return false };
            let expected = prefix.companion_of(&pulled.name, &pulled.digest);
            expected.is_ok_and(|expected| expected.repository() == companion.repository())
                && pinned.as_ref().is_none_or(|pinned| companion.digest() == Some(pinned))
        };
        pulled.name == self.reference
            && pulled.platform == platform
            && pulled.companion.as_ref().is_none_or(is_trusted)
    }

    pub(crate) fn platform(&self) -> Result<Platform> {
        Ok(self.platform.as_deref().map(parse_platform).transpose()?.unwrap_or_else(host_platform))
    }
}

/// Held while its image loads, so that mounts which start together load it once.
type ImageSlot = Arc<tokio::sync::Mutex<Weak<Image>>>;

/// The references are those of the manifest and of its companion, by digest.
type ImageKey = (Reference, Option<Reference>, Options, Backing, Identity);

pub struct Engine {
    pub cache: Arc<Cache>,
    workers: Workers,
    decoded_frames: Arc<DecodedFrames>,
    clients: Mutex<HashMap<Options, Client>>,
    scheduler: Arc<Scheduler>,
    images: Mutex<HashMap<ImageKey, ImageSlot>>,
}

impl Engine {
    /// An engine on its usual threads.
    pub fn new(cache: Cache, runtimes: &Runtimes) -> Self {
        Self::on_workers(cache, runtimes.workers())
    }

    /// An engine whose clock is that of the runtime that calls it and of `workers`.
    pub fn on_workers(cache: Cache, workers: Workers) -> Self {
        let cache = Arc::new(cache);
        workers.idle.spawn(sync_regularly(cache.clone()));
        Self {
            cache,
            workers,
            decoded_frames: Arc::default(),
            clients: Mutex::default(),
            scheduler: Scheduler::new(),
            images: Mutex::default(),
        }
    }

    /// `notices` gets what the user should know although the image opened.
    pub async fn open(
        &self,
        request: &OpenRequest,
        backing: Backing,
        notices: &mut Vec<String>,
    ) -> Result<Session> {
        let error = match self.open_by_name(request, backing, notices).await {
            Err(
                error @ (Error::Registry(_) | Error::Open(lazuli_image::Error::Companion { .. })),
            ) => error,
            other => return other,
        };
        // A pulled image needs no registry, so it outlasts its tag and its companion's.
        let platform = format_platform(&request.platform()?);
        let is_it = |pulled: &PulledImage| request.is_met_by(pulled, &platform);
        let Some(pulled) = self.cache.pulled_images().into_iter().find(is_it) else {
            return Err(error);
        };
        let by_digest = request.pinned(pulled.digest, pulled.companion.as_ref());
        let mut session = self.open_by_name(&by_digest, backing, notices).await?;
        notices.push(format!("using {} as it was pulled: {}", pulled.name, describe(&error)));
        session.reference = pulled.name;
        Ok(session)
    }

    async fn open_by_name(
        &self,
        request: &OpenRequest,
        backing: Backing,
        notices: &mut Vec<String>,
    ) -> Result<Session> {
        // One for all attempts, since it knows which mirrors have lied.
        let options = &request.registry;
        let client = self.client(options);
        let repository = client.open(&request.reference)?;
        let finder = request.companions.clone().map(|wanted| CompanionFinder::new(wanted, client));
        let mut retries = Retries::new(Patience::Deadline(options.deadline()));
        loop {
            notices.clear();
            let attempt =
                self.try_open(request, repository.clone(), finder.as_ref(), backing, notices);
            let error = match attempt.await {
                Ok(session) => return Ok(session),
                Err(error) => error,
            };
            // A name or a password that is wrong is reported at once.
            let is_worth_it = match Failure::of(&error) {
                Failure::WrongAnswer => retries.judge(&error) != NextStep::GiveUp,
                _ => error.is_full() && self.cache.budget.make_room().await,
            };
            if !is_worth_it {
                return Err(error);
            }
        }
    }

    /// Continues the session of a process that is gone. A failure is logged, since nobody asked.
    /// Like the session's reads, it waits through an outage unless it has a deadline.
    pub async fn reopen(&self, handle: &SessionHandle, backing: Backing) -> Option<Arc<Session>> {
        let may_wait = handle.request.registry.deadline.is_none();
        let opened = loop {
            let opened = self.open(&handle.request, backing, &mut Vec::new()).await;
            let judge = |error| Retries::new(Patience::Endless).judge(error);
            match opened.as_ref().map_err(judge) {
                Err(NextStep::HoldBack(pause)) if may_wait => tokio::time::sleep(pause).await,
                _ => break opened,
            }
        };
        let name = &handle.request.reference;
        let failed =
            |error: &Error| tracing::error!("cannot serve {name} again: {}", describe(error));
        let mut session = opened.inspect_err(failed).ok()?;
        session.handle.id = handle.id;
        Some(session.into())
    }

    async fn try_open(
        &self,
        request: &OpenRequest,
        repository: Repository,
        finder: Option<&CompanionFinder>,
        backing: Backing,
        notices: &mut Vec<String>,
    ) -> Result<Session> {
        let manifest = self.resolve(request, &repository, finder, notices).await?;
        let source = match finder {
            Some(finder) => finder.source(repository, &manifest)?,
            None => repository.into(),
        };
        self.open_from(request, manifest, Arc::new(source), backing, notices).await
    }

    /// Looks up the tags of the image and of its companion, and opens nothing. The request that it
    /// returns names both by digest, and has no companions if the image is a converted one.
    pub async fn pin_request(&self, request: &OpenRequest) -> Result<OpenRequest> {
        let client = self.client(&request.registry);
        let repository = client.open(&request.reference)?;
        let finder = request.companions.clone().map(|wanted| CompanionFinder::new(wanted, client));
        let manifest = self.resolve(request, &repository, finder.as_ref(), &mut Vec::new()).await?;
        let companion = manifest.companion().map(|companion| &companion.reference);
        Ok(request.pinned(manifest.digest().clone(), companion))
    }

    /// Finds the manifest, and meanwhile makes the link ready for a start.
    async fn resolve(
        &self,
        request: &OpenRequest,
        repository: &Repository,
        finder: Option<&CompanionFinder>,
        notices: &mut Vec<String>,
    ) -> Result<RafsManifest> {
        let platform = request.platform()?;

        let is_cold_start = request.prefetch != Prefetch::None && !self.has_seen(repository);
        let warming = is_cold_start.then(|| {
            self.scheduler.expect_start(&registry_of(&request.reference));
            tokio::spawn(warm(repository.clone()))
        });
        let manifest = lazuli_image::resolve(
            &*self.cache,
            repository,
            &platform,
            request.follow_referrers,
            finder,
            notices,
        )
        .await?;
        tracing::debug!("resolved {}", request.reference);
        if let Some(warming) = warming {
            _ = tokio::time::timeout(WARM_GRACE, warming).await;
        }
        Ok(manifest)
    }

    /// Opens an image whose manifest is known, and whose blobs come from `source`.
    pub async fn open_from(
        &self,
        request: &OpenRequest,
        manifest: RafsManifest,
        source: Arc<dyn BlobSource>,
        backing: Backing,
        notices: &mut Vec<String>,
    ) -> Result<Session> {
        let pinned = request.reference.with_digest(manifest.digest().clone());
        let bootstrap_key = manifest.bootstrap_layer().digest().as_ref();
        let companion = manifest.companion().map(|companion| companion.reference.clone());
        // A companion that has only gained a pack keeps what was cached under its origin.
        let origin = match &companion {
            Some(companion) => {
                format!("{pinned} with {bootstrap_key} of {}", companion.repository())
            }
            None => pinned.to_string(),
        };
        let registry = request.registry.clone();
        let slot = self.slot((pinned, companion, registry, backing, request.identity));
        let pin = self.cache.pin(&self.cache.path(MetadataKind::Bootstraps, bootstrap_key));
        let mut slot = slot.lock().await;
        let mut background = JoinSet::new();
        let image = match slot.upgrade() {
            Some(image) => {
                self.stop_lingering(&image);
                if Arc::strong_count(&image) == 1 {
                    image.fetcher.requests.store(0, Relaxed);
                    image.fetcher.bytes.store(0, Relaxed);
                }
                image
            }
            None => {
                let loader = ImageLoader {
                    cache: &self.cache,
                    decoded_frames: &self.decoded_frames,
                    backing,
                    fetcher: self.fetcher(request, source),
                    origin,
                    identity: request.identity,
                    prefetch: request.prefetch,
                };
                Arc::new(loader.load(manifest, &mut background, notices).await?)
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
        match backing {
            Backing::Own => session.start_prefetch(background),
            // Prefetching waits for the mount, whose reads come in on tasks that must not block.
            Backing::Kernel => session.image.index_files().await,
        }
        Ok(session)
    }

    fn client(&self, options: &Options) -> Client {
        let new = || Client::with_spool_space(options.clone(), self.cache.spool_space());
        self.clients.lock().entry(options.clone()).or_insert_with(new).clone()
    }

    /// An image that is opened again, as after a restart, needs no new connections at once.
    fn has_seen(&self, repository: &Repository) -> bool {
        let manifest = repository.reference().digest();
        self.cache.path(MetadataKind::Tags, &repository.reference().to_string()).exists()
            || manifest.is_some_and(|digest| {
                self.cache.path(MetadataKind::Documents, digest.as_ref()).exists()
            })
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

    fn fetcher(&self, request: &OpenRequest, source: Arc<dyn BlobSource>) -> Arc<Fetcher> {
        let share = self.scheduler.share(&registry_of(&request.reference));
        Fetcher::new(request, source, share, self.workers.clone(), self.cache.budget.clone()).into()
    }
}

fn registry_of(image: &Reference) -> String {
    image.to_string().split('/').next().unwrap_or_default().to_owned()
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
    let demand = repository.warm(Lane::Demand, PARALLEL_RANGES as usize + 1);
    tokio::join!(demand, repository.warm(Lane::Background, WARM_BACKGROUND_CONNECTIONS));
}
