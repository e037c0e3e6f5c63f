//! One registry: its scheme, its redirects and its requests to slow down.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use url::Url;

use super::auth::Authorizer;
use super::endpoints::Endpoint;
use super::message::{Request, Response, authority};
use super::retry::Retry;
use super::spool::SpoolSpace;
use super::tls::PLAIN_HTTP_REMEDY;
use super::transport::Transport;
use crate::reference::{DOCKER_HUB, DOCKER_HUB_API};
use crate::{Error, Lane, Options, Result};

const MAX_REDIRECTS: usize = 10;
/// The pause after a 429 that names none.
const DEFAULT_HOLD: Duration = Duration::from_secs(1);
/// The slowest upload that is not taken for a dead one, in bytes per second.
const SLOWEST_UPLOAD: u64 = 32 << 10;

/// A registry, where it is reached, and whether that is a mirror.
type HostKey = (String, Endpoint, bool);

/// The registries that a client has used.
pub(crate) struct Hosts {
    transport: Arc<Transport>,
    spool_space: Arc<dyn SpoolSpace>,
    known: Mutex<HashMap<HostKey, Arc<Host>>>,
}

impl Hosts {
    pub fn new(options: Options, spool_space: Arc<dyn SpoolSpace>) -> Self {
        let transport = Arc::new(Transport::new(options, Default::default()));
        Self { transport, spool_space, known: Mutex::default() }
    }

    pub(super) fn options(&self) -> &Options {
        &self.transport.options
    }

    pub(super) fn get(&self, registry: &str, endpoint: Endpoint, is_mirror: bool) -> Arc<Host> {
        let new = |key: &HostKey| Arc::new(Host::new(self, key.clone()));
        let key = (registry.into(), endpoint, is_mirror);
        self.known.lock().entry(key).or_insert_with_key(new).clone()
    }
}

impl fmt::Debug for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.known.lock().values()).finish()
    }
}

pub(crate) struct Host {
    pub(super) name: String,
    pub(super) transport: Arc<Transport>,
    pub(super) spool_space: Arc<dyn SpoolSpace>,
    pub(super) endpoint: Endpoint,
    /// The registry that a mirror stands in for.
    mirrored: Option<String>,
    plain: Url,
    secure: Url,
    /// Unset while a registry that may speak either has not answered yet.
    uses_tls: OnceLock<bool>,
    background_resumes: Mutex<Instant>,
    authorizers: Mutex<HashMap<String, Arc<Authorizer>>>,
}

impl Host {
    fn new(hosts: &Hosts, (registry, endpoint, is_mirror): HostKey) -> Self {
        let address = if registry == DOCKER_HUB { DOCKER_HUB_API } else { &registry };
        let [plain, secure] = ["http", "https"].map(|scheme| {
            let by_name = || Url::parse(&format!("{scheme}://{address}/v2/")).ok();
            endpoint.url.clone().or_else(by_name).expect("references hold valid hosts")
        });
        let may_be_plain = registry != DOCKER_HUB && allows_plain_http(hosts.options(), &plain);
        let uses_tls = match &endpoint.url {
            Some(url) => (url.scheme() == "https").into(),
            None if may_be_plain => OnceLock::new(),
            None => true.into(),
        };
        let transport = match &endpoint.trust {
            trust if *trust == Default::default() => hosts.transport.clone(),
            trust => Arc::new(Transport::new(hosts.options().clone(), trust.clone())),
        };
        let is_proxy =
            is_mirror || endpoint.url.as_ref().is_some_and(|url| authority(url) != address);
        Self {
            // A mirror logs in under its own name, so the registry's credentials never reach it.
            name: if is_mirror { authority(&plain) } else { registry.clone() },
            transport,
            spool_space: hosts.spool_space.clone(),
            endpoint,
            mirrored: is_proxy.then_some(registry),
            plain,
            secure,
            uses_tls,
            background_resumes: Mutex::new(Instant::now()),
            authorizers: Mutex::default(),
        }
    }

    pub(super) fn authorizer(&self, name: &str, scope: String) -> Arc<Authorizer> {
        let new = |scope: &String| Authorizer::new(format!("{}/{name}", self.name), scope).into();
        self.authorizers.lock().entry(scope).or_insert_with_key(new).clone()
    }

    fn base(&self) -> &Url {
        if self.uses_tls.get() == Some(&true) { &self.secure } else { &self.plain }
    }

    /// The URL of a path below `/v2/`.
    pub(super) fn url(&self, path: &str) -> Url {
        let mut url = self.base().clone();
        url.set_path(&format!("{}{path}", self.base().path()));
        if let Some(registry) = &self.mirrored {
            url.query_pairs_mut().append_pair("ns", registry);
        }
        url
    }

    pub(super) fn is_origin_of(&self, url: &Url) -> bool {
        url.origin() == self.base().origin()
    }

    /// Whether a password may be sent to this token service.
    pub(super) fn may_log_in_at(&self, realm: &Url) -> bool {
        realm.scheme() == "https"
            || self.base().scheme() == "http"
                && (self.is_origin_of(realm) || allows_plain_http(&self.transport.options, realm))
    }

    pub(super) fn retry(&self) -> Retry<'_> {
        Retry::new(self)
    }

    /// Holds background requests back for as long as the registry has asked.
    pub(super) async fn wait_for_turn(&self, lane: Lane) {
        loop {
            let resumes = *self.background_resumes.lock();
            if lane == Lane::Demand || resumes <= Instant::now() {
                return;
            }
            sleep_until(resumes).await;
        }
    }

    /// Sends a request and follows its redirects. Only the registry gets `authorization`.
    pub(super) async fn send(
        &self,
        request: &Request,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response> {
        self.follow(request, |url| authorization.filter(|_| self.is_origin_of(url))).await
    }

    pub(super) async fn follow<'a>(
        &self,
        request: &Request,
        authorization_for: impl Fn(&Url) -> Option<&'a HeaderValue>,
    ) -> Result<Response> {
        let mut request = request.clone();
        if self.uses_tls.get() == Some(&true) && request.url.origin() == self.plain.origin() {
            request.url = self.with_tls(&request.url);
        }
        let mut response = match self.uses_tls.get() {
            None => self.discover_scheme(&request).await?,
            Some(_) => self.exchange(&request, authorization_for(&request.url)).await?,
        };
        let mut redirects = 0;
        // HEAD asks whether a blob exists, and a redirect says so. Signed URLs may refuse HEAD.
        while response.status.is_redirection() && request.method != Method::HEAD {
            redirects += 1;
            if redirects > MAX_REDIRECTS {
                return Err(response.violation("it redirects in a loop"));
            }
            request.url = response.location()?;
            let carries_secret = request.method == Method::POST && !request.body.is_empty();
            if carries_secret && request.url.origin() != response.url.origin() {
                return Err(response.violation("it redirected a login to another server"));
            }
            response.discard().await;
            response = self.exchange(&request, authorization_for(&request.url)).await?;
            response.redirected = true;
        }
        Ok(response)
    }

    fn with_tls(&self, url: &Url) -> Url {
        let mut secure = self.secure.clone();
        secure.set_path(url.path());
        secure.set_query(url.query());
        secure
    }

    /// Tries plain HTTP, then TLS: a TLS server answers plain text with a 400 or hangs up.
    async fn discover_scheme(&self, request: &Request) -> Result<Response> {
        let plain = self.exchange(request, None).await;
        let may_want_tls = match &plain {
            Ok(response) => response.status == StatusCode::BAD_REQUEST,
            Err(Error::Connect { .. }) => self.plain.port().is_none(),
            Err(error) => matches!(error, Error::Interrupted { .. }),
        };
        if may_want_tls {
            let secure = Request { url: self.with_tls(&request.url), ..request.clone() };
            return match self.exchange(&secure, None).await {
                Err(Error::Tls { remedy: PLAIN_HTTP_REMEDY, .. }) => plain,
                Err(error) if error.is_unreachable() && plain.is_err() => plain,
                outcome => outcome.inspect(|_| _ = self.uses_tls.set(true)),
            };
        }
        plain.inspect(|response| {
            let target = response.location().ok().filter(|_| response.status.is_redirection());
            _ = self.uses_tls.set(target.is_some_and(|url| url.origin() == self.secure.origin()));
        })
    }

    async fn exchange(
        &self,
        request: &Request,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response> {
        let mut request = request.clone();
        if self.is_origin_of(&request.url) {
            request.headers.extend(self.endpoint.headers.iter().cloned());
        }
        let size = request.body.len() as u64;
        let mut patience = self.transport.stall();
        if matches!(request.method, Method::POST | Method::PUT) {
            request.headers.insert(header::CONTENT_LENGTH, size.into());
        }
        if request.method == Method::PUT {
            // A registry may hash or copy a whole blob before it answers.
            patience = self.transport.deadline * 20 + Duration::from_secs(size / SLOWEST_UPLOAD);
        }
        let payload = Full::new(request.body.clone()).boxed_unsync();
        let pending = timeout(patience, self.transport.exchange(&request, authorization, payload));
        let response =
            pending.await.map_err(|_| Error::Timeout { host: authority(&request.url) })??;
        if response.status == StatusCode::TOO_MANY_REQUESTS {
            let until = Instant::now() + response.retry_after().unwrap_or(DEFAULT_HOLD);
            let mut resumes = self.background_resumes.lock();
            *resumes = until.max(*resumes);
        }
        Ok(response)
    }
}

fn allows_plain_http(options: &Options, url: &Url) -> bool {
    options.plain_http || url.host().is_some_and(|host| is_loopback(&host))
}

pub(super) fn is_loopback(host: &url::Host<impl AsRef<str>>) -> bool {
    match host {
        url::Host::Domain(name) => name.as_ref() == "localhost",
        url::Host::Ipv4(address) => address.is_loopback(),
        url::Host::Ipv6(address) => address.is_loopback(),
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Host({})", self.name)
    }
}
