//! Connection pools: one exchange with one server.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, header};
use http_body_util::combinators::UnsyncBoxBody;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::OnceCell;
use url::Position;

use super::endpoints::Trust;
use super::message::{Request, Response, authority};
use super::proxy::Connector;
use super::tls;
use crate::local::unblock;
use crate::{Error, Options, Result};

const READ_BUFFER_SIZE: usize = 256 << 10;
const IDLE_LIFETIME: Duration = Duration::from_secs(90);
const USER_AGENT: &str = concat!("lazuli/", env!("CARGO_PKG_VERSION"));

pub(super) type Payload = UnsyncBoxBody<Bytes, Infallible>;
/// One pool per lane.
type Pools<C> = [Client<C, Payload>; 2];

#[derive(Debug)]
pub(super) struct Transport {
    pub options: Options,
    pub deadline: Duration,
    trust: Trust,
    tcp: Connector,
    plain: Pools<Connector>,
    /// Made on first use, because loading the system's roots takes milliseconds.
    secure: OnceCell<Pools<HttpsConnector<Connector>>>,
}

impl Transport {
    pub fn new(options: Options, trust: Trust) -> Self {
        let deadline = options.deadline();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(IDLE_LIFETIME / 3));
        tcp.set_connect_timeout(Some(deadline / 6));
        let tcp = Connector::new(tcp, &options.proxies);
        Self { options, deadline, trust, plain: pools(&tcp), tcp, secure: OnceCell::new() }
    }

    /// How long a server may stay silent. Three such tries fit in the deadline.
    pub fn stall(&self) -> Duration {
        self.deadline / 3
    }

    /// Sends `request` with `payload` as its body, and waits for the head of the answer.
    pub async fn exchange(
        &self,
        request: &Request,
        authorization: Option<&HeaderValue>,
        payload: Payload,
    ) -> Result<Response> {
        let Request { url, lane, .. } = request;
        let host = || authority(url);
        let target = &url[Position::BeforeHost..Position::AfterQuery];
        let mut message = http::Request::new(payload);
        *message.method_mut() = request.method.clone();
        *message.uri_mut() = format!("{}://{target}", url.scheme())
            .parse()
            .map_err(|_| Error::Protocol { host: host(), problem: "a URL is malformed".into() })?;
        let for_proxy = self.tcp.proxy_authorization(message.uri());
        let headers = message.headers_mut();
        headers.clone_from(&request.headers);
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        headers.extend(authorization.map(|value| (header::AUTHORIZATION, value.clone())));

        headers.extend(for_proxy.map(|value| (header::PROXY_AUTHORIZATION, value)));

        let pending = match url.scheme() {
            "https" => self.secure().await?[*lane as usize].request(message),
            _ => self.plain[*lane as usize].request(message),
        };
        let (head, body) = pending.await.map_err(|error| classify(host(), &error))?.into_parts();
        Ok(Response {
            url: url.clone(),
            redirected: false,
            status: head.status,
            headers: head.headers,
            body,
            stall: self.stall(),
        })
    }

    async fn secure(&self) -> Result<&Pools<HttpsConnector<Connector>>> {
        let build = || async {
            let options = self.options.clone();
            let trust = self.trust.clone();
            let config = unblock(move || tls::client_config(&options, &trust)).await?;
            Ok(pools(&HttpsConnector::from((self.tcp.clone(), Arc::new(config)))))
        };
        self.secure.get_or_try_init(build).await
    }
}

fn pools<C: Connect + Clone>(connector: &C) -> Pools<C> {
    std::array::from_fn(|_| {
        Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_LIFETIME)
            .http1_max_buf_size(READ_BUFFER_SIZE)
            .build(connector.clone())
    })
}

/// Keeps the innermost cause, since hyper's wrappers around it tell a user nothing.
fn classify(host: String, error: &legacy::Error) -> Error {
    let mut cause: &(dyn std::error::Error + 'static) = error;
    loop {
        // An io::Error's `source` skips the error that it wraps.
        let wrapped = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        let Some(inner) = wrapped.map(|inner| inner as _).or(cause.source()) else { break };
        cause = inner;
    }
    let source = cause.to_string().into();
    match cause.downcast_ref::<rustls::Error>() {
        _ if !error.is_connect() => Error::Interrupted { host, source },
        Some(cause) => Error::Tls { host, remedy: tls::remedy(cause), source },
        None => Error::Connect { host, source },
    }
}
