//! Registries that speak the OCI distribution protocol.
//!
//! Each layer uses only the one below it: `Download` and `Session` move blobs, [`Remote`]
//! authorizes, `Host` picks the scheme and follows redirects, and `Transport` owns the sockets.
//! A mirror is one more [`Remote`], which `mirrors` asks before the origin.

mod auth;
mod backend;
mod credentials;
mod download;
mod endpoints;
mod host;
mod manifests;
mod message;
mod mirrors;
mod providers;
mod proxy;
mod push;
mod referrers;
mod retry;

mod spool;
mod tls;
mod transport;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Method, StatusCode, header};
use parking_lot::Mutex;
use tokio::time::Instant;
use url::Url;

pub(crate) use self::host::Hosts;

pub use self::auth::Challenge;
pub use self::credentials::{Credential, PullSecrets};
pub use self::endpoints::read_toml;
pub use self::providers::CredentialProviders;
pub use self::proxy::Proxies;
pub(crate) use self::spool::TemporaryFolder;
pub use self::spool::{SpoolAllowance, SpoolSpace};

use self::auth::Authorizer;
use self::host::Host;
use self::message::{Request, Response};
use self::spool::Spool;
use crate::client::Access;
use crate::oci::Digest;
use crate::{Error, Lane, Result};

/// How often one request may fetch a new token, or a new signed URL, before a refusal is final.
const MAX_RENEWALS: usize = 3;
/// Signed URLs commonly last from 10 minutes up. Shorter ones are replaced when they fail.
const REDIRECT_LIFETIME: Duration = Duration::from_secs(9 * 60);

/// One repository of one registry.
pub(crate) struct Remote {
    host: Arc<Host>,
    name: String,
    authorizer: Arc<Authorizer>,
    redirects: Mutex<HashMap<Digest, (Url, Instant)>>,
    spools: Mutex<HashMap<Digest, Arc<Spool>>>,
    mirrors: Vec<Remote>,
    rests: mirrors::Rests,
}

impl Remote {
    pub fn open(hosts: &Hosts, registry: &str, name: &str, access: Access) -> Result<Self> {
        let endpoints = endpoints::read(hosts.options().hosts_dir.as_deref(), registry)?;
        let mirrors = endpoints.mirrors.into_iter().filter(|_| access == Access::Read);
        let mirrors =
            mirrors.map(|mirror| Self::new(hosts.get(registry, mirror, true), name, access));
        let origin = Self::new(hosts.get(registry, endpoints.origin, false), name, access);
        Ok(Self { mirrors: mirrors.collect(), ..origin })
    }

    fn new(host: Arc<Host>, name: &str, access: Access) -> Self {
        let actions = if access == Access::Write { "pull,push" } else { "pull" };
        let authorizer = host.authorizer(name, format!("repository:{name}:{actions}"));
        Self {
            host,
            name: name.into(),
            authorizer,
            redirects: Mutex::default(),
            spools: Mutex::default(),
            mirrors: Vec::new(),
            rests: mirrors::Rests::default(),
        }
    }

    pub fn forget(&self, digest: &Digest) {
        self.redirects.lock().remove(digest);
        self.spools.lock().remove(digest);
        self.avoid_mirror(digest);
    }

    pub async fn warm(&self, lane: Lane, connections: usize) {
        self.mirrors.first().unwrap_or(self).warm_own(lane, connections).await;
    }

    /// Connects to where blobs come from: the redirect target if one is known, else the registry.
    async fn warm_own(&self, lane: Lane, connections: usize) {
        let redirected = self.redirects.lock().values().next().map(|(url, _)| url.clone());
        let mut request = match redirected {
            Some(url) => Request::new(Method::GET, url).header(header::RANGE, "bytes=0-0"),
            None => Request::new(Method::GET, self.host.url("")),
        };
        request.lane = lane;
        self.host.wait_for_turn(lane).await;
        join_all((0..connections).map(|_| async {
            if let Ok(response) = self.host.send(&request, None).await {
                response.discard().await;
            }
        }))
        .await;
    }

    fn request(&self, method: Method, path: &str) -> Request {
        Request::new(method, self.host.url(&format!("{}/{path}", self.name)))
    }

    fn describe(&self, digest: &Digest) -> String {
        format!("{}/{}@{digest}", self.host.name, self.name)
    }

    /// Sends a request, logging in as the registry demands.
    async fn send(&self, request: &Request) -> Result<Response> {
        let mut renewals = 0;
        loop {
            let grant = self.authorizer.current(&self.host).await;
            let response = self.host.send(request, grant.header.as_ref()).await?;
            if !matches!(response.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
                return Ok(response);
            }
            // Only the registry may ask for a login. Elsewhere a signed URL has run out.
            let from_registry = self.host.is_origin_of(&response.url);
            let challenge = auth::Challenge::of(&response);
            let reason = response.reason().await;
            renewals += 1;
            if renewals > MAX_RENEWALS
                || from_registry && !self.authorizer.renew(&self.host, &grant, challenge).await?
            {
                return Err(Error::Denied { host: self.host.name.clone(), reason });
            }
        }
    }

    /// Requests a blob, going straight to where the registry last sent us for it.
    async fn get_own_blob(
        &self,
        digest: &Digest,
        range: Option<&str>,
        lane: Lane,
    ) -> Result<Response> {
        let mut request = self.request(Method::GET, &format!("blobs/{digest}"));
        request.lane = lane;
        if let Some(range) = range {
            request = request.header(header::RANGE, range);
        }
        let known = self.redirects.lock().get(digest).cloned();
        if let Some((url, _)) = known.filter(|(_, expiry)| Instant::now() < *expiry) {
            let grant = self.authorizer.current(&self.host).await;
            let direct = Request { url, ..request.clone() };
            let outcome = self.host.send(&direct, grant.header.as_ref()).await;
            match outcome {
                Ok(response) if response.status.is_success() => return Ok(response),
                _ => self.redirects.lock().remove(digest),
            };
            outcome?.discard().await;
        }
        let response = self.send(&request).await?.success(|| self.describe(digest)).await?;
        if response.redirected {
            let target = (response.url.clone(), Instant::now() + REDIRECT_LIFETIME);
            self.redirects.lock().insert(digest.clone(), target);
        }
        Ok(response)
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote({}/{})", self.host.name, self.name)
    }
}
