//! One image's way to its bytes, and the account of what it costs the node.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use futures_util::stream;
use lazuli_registry::oci::Digest;
use lazuli_registry::{BlobSource, Body, Lane};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cache::CacheBudget;
use crate::fetch::priority::Priority;
use crate::fetch::retry::Failure;
use crate::fetch::scheduler::{Share, Transfer};
use crate::runtimes::{Decoders, Workers};
use crate::{Error, OpenRequest, Result};

/// An image whose requests fail says so in the log at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

static LAST_ID: AtomicU64 = AtomicU64::new(0);

/// Everything that an image uses of the node goes through its fetcher, and is counted for it as a
/// whole: the link, the decoding threads, the cache and the log.
pub struct Fetcher {
    /// Tells this image's flights from those of others.
    pub(crate) id: u64,
    name: String,
    source: Arc<dyn BlobSource>,
    pub(crate) share: Arc<Share>,
    pub(crate) decoders: Decoders,
    pub(crate) budget: Arc<CacheBudget>,
    /// How long the engine's own reads wait without progress.
    pub(crate) deadline: Duration,
    /// How many requests were sent.
    pub requests: AtomicU64,
    /// How many bytes have arrived.
    pub bytes: AtomicU64,
    /// What the image holds in the cache.
    pub(crate) cached_bytes: AtomicU64,
    last_arrival: Mutex<Instant>,
    last_warning: Mutex<Option<Instant>>,
}

/// The answer to one range request, read in ascending parts.
pub(crate) struct Download<'a> {
    fetcher: &'a Fetcher,
    digest: &'a Digest,
    transfer: &'a Transfer,
    body: Body,
    /// Received and not yet taken. It starts at `position` in the blob.
    piece: Bytes,
    position: u64,
}

impl Fetcher {
    pub(crate) fn new(
        request: &OpenRequest,
        source: Arc<dyn BlobSource>,
        share: Arc<Share>,
        workers: Workers,
        budget: Arc<CacheBudget>,
    ) -> Self {
        Self {
            id: LAST_ID.fetch_add(1, Relaxed),
            name: request.reference.to_string(),
            source,
            share,
            decoders: Decoders::new(workers),
            budget,
            deadline: request.registry.deadline(),
            requests: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
            cached_bytes: AtomicU64::new(0),
            last_arrival: Mutex::new(Instant::now()),
            last_warning: Mutex::default(),
        }
    }

    pub(crate) async fn download<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        priority: Priority,
        transfer: &'a Transfer,
    ) -> Result<Download<'a>> {
        let position = range.start;
        let body = self.request(digest, range, priority, transfer).await?;
        Ok(Download { fetcher: self, digest, transfer, body, piece: Bytes::new(), position })
    }

    async fn request(
        &self,
        digest: &Digest,
        range: Range<u64>,
        priority: Priority,
        transfer: &Transfer,
    ) -> lazuli_registry::Result<Body> {
        let lane = if priority == Priority::Demand { Lane::Demand } else { Lane::Background };
        self.requests.fetch_add(1, Relaxed);
        let body = self.source.range(digest, range, lane).await;
        match &body {
            Ok(_) => transfer.answered(),
            Err(error) if Failure::of_request(error) == Failure::WrongAnswer => self.forget(digest),
            Err(_) => {}
        }
        body
    }

    /// Waits for the link to admit a range that a reader or a mount waits for.
    async fn begin_demand(&self, range: &Range<u64>) -> Transfer {
        let place = self.share.enqueue(Priority::Demand);
        place.turn().await;
        self.share.begin(Priority::Demand, range.end - range.start)
    }

    /// Has the next request for a blob start afresh, because its bytes were wrong.
    pub(crate) fn forget(&self, digest: &Digest) {
        self.source.forget(digest);
    }

    fn count_arrival(&self, transfer: &Transfer, piece: &Bytes) {
        transfer.received(piece.len() as u64);
        self.bytes.fetch_add(piece.len() as u64, Relaxed);
        *self.last_arrival.lock() = Instant::now();
    }

    /// Pauses the image's requests during an outage, and tells the operator why its readers wait.
    pub(crate) fn hold_back(&self, pause: Duration, cause: &Error) {
        self.share.hold_back(pause);
        self.warn(|| format!("its readers are waiting: {}", crate::describe(cause)));
    }

    /// Logs a warning about the image, unless it has had one lately.
    pub(crate) fn warn(&self, message: impl FnOnce() -> String) {
        let mut last_warning = self.last_warning.lock();
        if last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *last_warning = Some(Instant::now());
            tracing::warn!("{}: {}", self.name, message());
        }
    }

    /// Returns once nothing of the image has arrived for `duration`, counted from this call on.
    pub(crate) async fn silence(&self, duration: Duration) {
        let mut since = Instant::now();
        while since.elapsed() < duration {
            tokio::time::sleep_until(since + duration).await;
            since = since.max(*self.last_arrival.lock());
        }
    }
}

/// A source for opening its image. Each range is one that a mount waits for, and is counted as such.
pub(crate) struct Demands(pub Arc<Fetcher>);

impl BlobSource for Demands {
    fn range<'a>(
        &'a self,
        digest: &'a Digest,
        range: Range<u64>,
        _: Lane,
    ) -> BoxFuture<'a, lazuli_registry::Result<Body>> {
        Box::pin(async move {
            let transfer = self.0.begin_demand(&range).await;
            let body = self.0.request(digest, range, Priority::Demand, &transfer).await?;
            let len = body.remaining();
            let next = |(source, mut body, transfer): (Arc<Fetcher>, Body, Transfer)| async {
                let piece = body.next().await?;
                if let Ok(piece) = &piece {
                    source.count_arrival(&transfer, piece);
                }
                Some((piece, (source, body, transfer)))
            };
            Ok(Body::from_stream(len, stream::unfold((self.0.clone(), body, transfer), next)))
        })
    }

    fn forget(&self, digest: &Digest) {
        self.0.forget(digest);
    }
}

impl Download<'_> {
    /// Whether the bytes before `offset` have arrived.
    pub fn has_reached(&self, offset: u64) -> bool {
        self.position + self.piece.len() as u64 >= offset
    }

    /// The bytes of `range`, which must not start before the last one's end.
    pub async fn take(&mut self, range: Range<u64>) -> Result<Bytes> {
        let len = (range.end - range.start) as usize;
        let mut joined = Vec::new();
        while self.position < range.end {
            if self.piece.is_empty() {
                self.receive().await?;
            }
            let skipped =
                (range.start.saturating_sub(self.position) as usize).min(self.piece.len());
            self.piece.advance(skipped);
            let part = self.piece.split_to((len - joined.len()).min(self.piece.len()));
            self.position += (skipped + part.len()) as u64;
            if part.len() == len {
                return Ok(part);
            }
            joined.reserve_exact(len - joined.len());
            joined.extend_from_slice(&part);
        }
        Ok(joined.into())
    }

    async fn receive(&mut self) -> Result<()> {
        let ended = || Error::Unavailable(self.digest.to_string());
        self.piece = self.body.next().await.ok_or_else(ended)??;
        self.fetcher.count_arrival(self.transfer, &self.piece);
        Ok(())
    }
}
