//! Registries in memory, each behind a modelled link, whose repositories misbehave on request.
//!
//! A repository stands for the registry client too. So where that would retry until its deadline,
//! this waits as long, and then reports what the client would.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;
use http::StatusCode;
use lazuli_image::RafsManifest;
use lazuli_registry::oci::Digest;
use lazuli_registry::{BlobSource, Body, Error, Lane, Options, Reference, Result};
use lazuli_smoke::link::Profile;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::SimImage;

const PIECE_SIZE: usize = 64 << 10;
/// The clock's step, which a pacer may catch up.
const TICK: Duration = Duration::from_millis(1);

/// What to do to one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The connection is refused until the client's deadline.
    Down,
    /// The answer goes silent after its first piece, until the client's deadline.
    Stall,
    /// Each piece comes just before the client would give up.
    Trickle,
    /// The answer breaks off after its first piece.
    Break,
    Denied,
    Throttled,
    /// One bit of the answer is flipped.
    Corrupt,
    Gone,
}

/// A registry and the link to it, which its requests share piece by piece, as TCP does.
pub struct SimRegistry {
    host: String,
    profile: Profile,
    free_at: Arc<Mutex<Instant>>,
}

type Faults = Box<dyn FnMut() -> Option<Fault> + Send>;

/// One image in a registry.
pub struct SimRepository {
    pub name: Reference,
    pub(crate) manifest: RafsManifest,
    registry: Arc<SimRegistry>,
    blobs: HashMap<Digest, Bytes>,
    faults: Mutex<Faults>,
    pub requests: AtomicU64,
    ranges: Mutex<Vec<(Digest, Range<u64>)>>,
}

impl SimRegistry {
    pub fn new(host: &str, profile: Profile) -> Arc<Self> {
        Arc::new(Self { host: host.into(), profile, free_at: Mutex::new(Instant::now()).into() })
    }

    /// Another registry behind the same link.
    pub fn neighbour(&self, host: &str) -> Arc<Self> {
        Arc::new(Self { host: host.into(), profile: self.profile, free_at: self.free_at.clone() })
    }

    pub fn push(self: &Arc<Self>, name: &str, image: &SimImage) -> Arc<SimRepository> {
        let (manifest, blobs) = image.publish();
        Arc::new(SimRepository {
            name: format!("{}/{name}:1", self.host).parse().unwrap(),
            manifest,
            registry: self.clone(),
            blobs,
            faults: Mutex::new(Box::new(|| None)),
            requests: AtomicU64::new(0),
            ranges: Mutex::default(),
        })
    }

    /// Returns when the link has carried `bytes` more.
    async fn carry(&self, bytes: usize) {
        let now = Instant::now();
        let time = |rate: f64| Duration::from_secs_f64(bytes as f64 / rate);
        let on_link = {
            let mut free_at = self.free_at.lock();
            *free_at = (now - TICK).max(*free_at) + time(self.profile.total_rate);
            *free_at
        };
        sleep_until(on_link.max(now - TICK + time(self.profile.connection_rate))).await;
    }
}

impl SimRepository {
    /// Lets `choose` decide the fate of every request from now on.
    pub fn set_faults(&self, choose: impl FnMut() -> Option<Fault> + Send + 'static) {
        *self.faults.lock() = Box::new(choose);
    }

    /// The ranges of a blob that have been asked for.
    pub fn ranges_of(&self, blob: &Digest) -> Vec<Range<u64>> {
        let ranges = self.ranges.lock();
        ranges.iter().filter(|(digest, _)| digest == blob).map(|(_, range)| range.clone()).collect()
    }

    async fn answer(&self, digest: &Digest, range: Range<u64>) -> Result<Body> {
        self.requests.fetch_add(1, Relaxed);
        self.ranges.lock().push((digest.clone(), range.clone()));
        let fault = self.faults.lock()();
        let host = self.registry.host.clone();
        let deadline = Options::default().deadline();
        sleep(self.registry.profile.delay).await;
        let blob = match (fault, self.blobs.get(digest)) {
            (Some(Fault::Down), _) => {
                sleep(deadline).await;
                return Err(Error::Connect { host, source: "connection refused".into() });
            }
            (Some(Fault::Denied), _) => {
                return Err(Error::Denied { host, reason: "expired".into() });
            }
            (Some(Fault::Throttled), _) => {
                let status = StatusCode::TOO_MANY_REQUESTS;
                let wait = Some(deadline * 2);
                return Err(Error::Unavailable { host, status, reason: "slow down".into(), wait });
            }
            (Some(Fault::Gone), _) | (_, None) => {
                return Err(Error::NotFound { what: digest.to_string(), reason: "gone".into() });
            }
            (_, Some(blob)) => blob,
        };
        let mut bytes = blob.slice(range.start as usize..range.end as usize);
        if fault == Some(Fault::Corrupt) {
            let mut damaged = bytes.to_vec();
            damaged[bytes.len() / 2] ^= 1;
            bytes = damaged.into();
        }
        let len = bytes.len();
        let registry = self.registry.clone();
        let next = move |mut rest: Bytes| {
            let registry = registry.clone();
            async move {
                let host = registry.host.clone();
                match fault.filter(|_| rest.len() < len) {
                    Some(Fault::Trickle) => sleep(deadline / 4).await,
                    Some(Fault::Stall) => {
                        sleep(deadline).await;
                        return Some((Err(Error::Timeout { host }), rest));
                    }
                    Some(Fault::Break) => {
                        return Some((
                            Err(Error::Interrupted { host, source: "reset".into() }),
                            rest,
                        ));
                    }
                    _ => {}
                }
                let piece = rest.split_to(rest.len().min(PIECE_SIZE).min(len.div_ceil(2)));
                registry.carry(piece.len()).await;
                Some((Ok(piece), rest))
            }
        };
        Ok(Body::from_stream(len as u64, stream::unfold(bytes, next)))
    }
}

impl BlobSource for SimRepository {
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        _: Lane,
    ) -> BoxFuture<'a, Result<Body>> {
        Box::pin(self.answer(digest, range))
    }

    fn forget(&self, _: &Digest) {}
}
