//! Reading a run of a blob, across as many requests as it takes.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;

use super::Remote;
use super::message::Response;
use super::spool::Spool;
use crate::digest::check_size;
use crate::oci::Digest;
use crate::{Error, Lane, Result};

pub(crate) struct Download {
    remote: Arc<Remote>,
    digest: Digest,
    /// What the reader has not been given yet.
    range: Range<u64>,
    /// The blob's size, if all of it was asked for.
    size: Option<u64>,
    lane: Lane,
    source: Option<Source>,
}

enum Source {
    Response(Box<Response>),
    Spool(Arc<Spool>),
}

impl Download {
    pub async fn whole(remote: &Arc<Remote>, digest: &Digest, size: u64) -> Result<Self> {
        Self { size: Some(size), ..Self::new(remote, digest, 0..size, Lane::Demand) }.start().await
    }

    pub async fn part(
        remote: &Arc<Remote>,
        digest: &Digest,
        range: Range<u64>,
        lane: Lane,
    ) -> Result<Self> {
        Self::new(remote, digest, range, lane).start().await
    }

    fn new(remote: &Arc<Remote>, digest: &Digest, range: Range<u64>, lane: Lane) -> Self {
        Self {
            remote: remote.clone(),
            digest: digest.clone(),
            range,
            size: None,
            lane,
            source: None,
        }
    }

    async fn start(mut self) -> Result<Self> {
        let host = self.remote.host.clone();
        let mut retry = host.retry().lane(self.lane);
        while self.remaining() > 0 && self.source.is_none() {
            match retry.limit(self.request()).await {
                Ok(source) => self.source = Some(source),
                Err(error) => retry.pause(error).await?,
            }
        }
        Ok(self)
    }

    pub fn remaining(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The next piece, of which there must be one. Each piece starts the deadline anew.
    pub async fn next(&mut self) -> Result<Bytes> {
        let host = self.remote.host.clone();
        let mut retry = host.retry().lane(self.lane);
        loop {
            let outcome = match self.read().await {
                Ok(Some(piece)) => return Ok(piece),
                // Boxed, so that the common path does not carry a request's state around.
                Ok(None) => Box::pin(retry.limit(self.request())).await,
                Err(error) => {
                    self.remote.avoid_mirror(&self.digest);
                    Err(error)
                }
            };
            self.source = None;
            match outcome {
                Ok(source) => self.source = Some(source),
                Err(error) => retry.pause(error).await?,
            }
        }
    }

    /// A piece from the open source, if one is open.
    async fn read(&mut self) -> Result<Option<Bytes>> {
        let remaining = self.remaining();
        let piece = match &mut self.source {
            None => return Ok(None),
            Some(Source::Spool(spool)) => spool.read(&self.digest, self.range.clone()).await?,
            Some(Source::Response(response)) => {
                let piece = response.piece().await?.ok_or_else(|| response.cut_short())?;
                if piece.len() as u64 > remaining {
                    return Err(response.violation(format!("it sent too much of {}", self.digest)));
                }
                piece
            }
        };
        self.range.start += piece.len() as u64;
        if self.remaining() == 0
            && let Some(Source::Response(response)) = self.source.take()
            && response.content_length().is_none()
        {
            // A chunked answer frees its connection only once its end marker is read.
            tokio::spawn(response.discard());
        }
        Ok(Some(piece))
    }

    fn request(&self) -> impl Future<Output = Result<Source>> + use<> {
        let Self { remote, digest, range, size, lane, .. } = self;
        open(remote.clone(), digest.clone(), range.clone(), *size, *lane)
    }
}

async fn open(
    remote: Arc<Remote>,
    digest: Digest,
    range: Range<u64>,
    size: Option<u64>,
    lane: Lane,
) -> Result<Source> {
    if let Some(spool) = remote.spools.lock().get(&digest).filter(|spool| !spool.has_failed()) {
        return Ok(Source::Spool(spool.clone()));
    }
    let span = format!("{}-{}", range.start, range.end - 1);
    let whole = size.is_some() && range.start == 0;
    let header = (!whole).then(|| format!("bytes={span}"));
    let response = remote.get_blob(&digest, header.as_deref(), lane).await?;

    let (sent, total) = match response.status {
        StatusCode::OK => (None, response.content_length()),
        StatusCode::PARTIAL_CONTENT => {
            let (sent, total) = content_range(&response).unwrap_or_default();
            (Some(sent), total.parse().ok())
        }
        other => return Err(response.violation(format!("it answered a read with {other}"))),
    };
    match (size, total) {
        (Some(size), Some(total)) => check_size(&digest, size, total)?,
        (None, Some(size)) if size < range.end => {
            return Err(Error::OutOfRange { digest, end: range.end, size });
        }
        _ => {}
    }
    match sent {
        Some(sent) if sent != span => {
            Err(response.violation(format!("it sent bytes {sent:?} of {digest}, not {span}")))
        }
        None if !whole => {
            let mut spools = remote.spools.lock();
            let spool = match spools.get(&digest).filter(|spool| !spool.has_failed()) {
                Some(spool) => spool.clone(),
                None => Arc::new(Spool::start(response, &*remote.host.spool_space)?),
            };
            spools.insert(digest, spool.clone());
            Ok(Source::Spool(spool))
        }
        _ => Ok(Source::Response(Box::new(response))),
    }
}

/// Splits `bytes 0-9/100` into `0-9` and `100`.
fn content_range(response: &Response) -> Option<(&str, &str)> {
    response.header("content-range")?.strip_prefix("bytes ")?.split_once('/')
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Download({}, {:?})", self.digest, self.range)
    }
}
