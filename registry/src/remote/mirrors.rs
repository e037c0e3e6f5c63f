//! Failover: mirrors in their order, then the origin, then the mirrors that failed lately.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::Remote;
use super::message::Response;
use crate::oci::Digest;
use crate::{Error, Lane, Result};

/// How long a mirror is passed over after it failed.
const REST: Duration = Duration::from_secs(30);
/// A mirror gets this part of a request's deadline to begin its answer.
const SHARE_OF_DEADLINE: u32 = 10;

/// Until when a mirror is passed over: for one blob or manifest, or with no name for all.
#[derive(Default)]
pub(super) struct Rests {
    ends: Mutex<HashMap<Option<String>, Instant>>,
    /// Whether the mirror, when it was last asked, did not say what it has.
    was_unreachable: AtomicBool,
}

impl Rests {
    fn begin(&self, name: Option<&str>) {
        let mut rests = self.ends.lock();
        let now = Instant::now();
        rests.retain(|_, end| *end > now);
        rests.insert(name.map(String::from), now + REST);
    }

    fn is_down(&self) -> bool {
        self.was_unreachable.load(Relaxed)
    }

    fn covers(&self, name: &str) -> bool {
        let rests = self.ends.lock();
        let is_resting = |key| rests.get(&key).is_some_and(|end| *end > Instant::now());
        is_resting(None) || is_resting(Some(name.into()))
    }
}

/// Whether a mirror that failed in this way may have the blob, and serve it later.
fn may_hide_a_blob(error: &Error) -> bool {
    error.is_unreachable()
        || matches!(error, Error::Denied { .. } | Error::Credentials { .. } | Error::Tls { .. })
}

impl Remote {
    /// Sends the next requests for a blob elsewhere, because its bytes were wrong or broke off.
    pub(super) fn avoid_mirror(&self, digest: &Digest) {
        let mut serving = self.mirrors.iter().filter(|mirror| !mirror.host.endpoint.cannot_pull);
        if let Some(mirror) = serving.find(|mirror| !mirror.rests.covers(digest.as_ref())) {
            mirror.rests.begin(Some(digest.as_ref()));
        }
    }

    /// A cold pull-through cache answers a range with the whole blob, which is taken only as a last resort.
    pub(super) async fn get_blob(
        &self,
        digest: &Digest,
        range: Option<&str>,
        lane: Lane,
    ) -> Result<Response> {
        let is_good = |response: &Response| range.is_none() || response.status != StatusCode::OK;
        let name = digest.as_ref();
        let outcome =
            self.fail_over(name, |from| from.get_own_blob(digest, range, lane), is_good).await;
        // A blob is gone only once no mirror that might have it is down.
        match (outcome, self.mirrors.iter().find(|mirror| mirror.rests.is_down())) {
            (Err(error), Some(mirror)) if error.is_not_found() && range.is_some() => {
                Err(Error::Connect { host: mirror.host.name.clone(), source: error.into() })
            }
            (outcome, _) => outcome,
        }
    }

    pub(super) async fn get_manifest(&self, name: &str, what: &str) -> Result<Bytes> {
        self.fail_over(name, |from| from.get_own_manifest(name, what), |_| true).await
    }

    /// `name` is a digest or a tag. If all fail, the error is the origin's.
    async fn fail_over<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        name: &str,
        ask: impl Fn(&'a Self) -> F,
        is_good: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let is_able = |mirror: &&Self| match name.contains(':') {
            true => !mirror.host.endpoint.cannot_pull,
            false => !mirror.host.endpoint.cannot_resolve,
        };
        let (resting, fit): (Vec<_>, Vec<_>) =
            self.mirrors.iter().filter(is_able).partition(|mirror| mirror.rests.covers(name));
        let mut last_resort = None;
        for mirror in fit {
            match mirror.attempt(name, Box::pin(ask(mirror))).await {
                Some(answer) if is_good(&answer) => return Ok(answer),
                Some(answer) => {
                    mirror.rests.begin(Some(name));
                    last_resort = Some(answer);
                }
                None => {}
            }
        }
        let error = match ask(self).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        for mirror in resting {
            if last_resort.is_none() {
                last_resort = mirror.attempt(name, Box::pin(ask(mirror))).await;
            }
        }
        last_resort.ok_or(error)
    }

    async fn attempt<T>(&self, name: &str, asking: impl Future<Output = Result<T>>) -> Option<T> {
        let host = &self.host;
        let answer = timeout(host.transport.deadline / SHARE_OF_DEADLINE, asking).await;
        let answer = answer.unwrap_or_else(|_| Err(Error::Timeout { host: host.name.clone() }));
        self.rests.was_unreachable.store(answer.as_ref().is_err_and(may_hide_a_blob), Relaxed);
        let error = match answer {
            Ok(answer) => return Some(answer),
            Err(error) => error,
        };
        if !error.is_not_found() && !self.rests.covers(name) {
            tracing::warn!(mirror = host.name, "passing over a mirror: {error}");
        }
        self.rests.begin(error.is_not_found().then_some(name));
        None
    }
}
