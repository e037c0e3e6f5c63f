//! Requests that can be sent again, and responses that time out.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;
use url::{Position, Url};

use crate::error::one_line;
use crate::{Error, Lane, Result};

const MAX_ERROR_SIZE: u64 = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

// Neither type implements Debug: URLs may be signed, and bodies may hold tokens.
#[derive(Clone)]
pub(super) struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub lane: Lane,
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: Bytes::new(), lane: Lane::Demand }
    }

    /// Sets a header to text of this crate's making.
    pub fn header(mut self, name: HeaderName, value: &str) -> Self {
        self.headers.insert(name, value.parse().expect("our header values are printable"));
        self
    }

    pub fn content(mut self, media_type: HeaderValue, body: Bytes) -> Self {
        self.headers.insert(header::CONTENT_TYPE, media_type);
        Self { body, ..self }
    }
}

pub(super) struct Response {
    /// Who answered, after any redirects.
    pub url: Url,
    pub redirected: bool,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Incoming,
    /// How long the body may stay silent.
    pub stall: Duration,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn content_length(&self) -> Option<u64> {
        self.header("content-length")?.parse().ok()
    }

    pub fn location(&self) -> Result<Url> {
        let url = self.header("location").and_then(|location| self.url.join(location).ok());
        match url.as_ref().map(|url| (self.url.scheme(), url.scheme(), url)) {
            Some(("https", "http", _)) => {
                Err(self.violation("it pointed from HTTPS to plain HTTP"))
            }
            Some((_, "http" | "https", url)) => Ok(url.clone()),
            _ => Err(self.violation(format!("its {} has no usable Location", self.status))),
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        let text = self.header("retry-after")?;
        let wait = text.parse().map(Duration::from_secs).ok().or_else(|| {
            httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()
        })?;
        Some(wait.min(MAX_RETRY_AFTER))
    }

    pub fn violation(&self, problem: impl Into<String>) -> Error {
        Error::Protocol { host: authority(&self.url), problem: problem.into() }
    }

    pub fn cut_short(&self) -> Error {
        Error::Interrupted { host: authority(&self.url), source: "the answer ended early".into() }
    }

    /// The next piece of the body, never empty.
    pub async fn piece(&mut self) -> Result<Option<Bytes>> {
        loop {
            let frame = tokio::time::timeout(self.stall, self.body.frame()).await;
            let host = || authority(&self.url);
            let Some(frame) = frame.map_err(|_| Error::Timeout { host: host() })? else {
                return Ok(None);
            };
            let frame =
                frame.map_err(|error| Error::Interrupted { host: host(), source: error.into() })?;
            if let Some(piece) = frame.into_data().ok().filter(|piece| !piece.is_empty()) {
                return Ok(Some(piece));
            }
        }
    }

    pub async fn bytes(&mut self, limit: u64) -> Result<Bytes> {
        let mut all = Vec::new();
        while let Some(piece) = self.piece().await? {
            all.extend_from_slice(&piece);
            if all.len() as u64 > limit {
                let what = format!("the answer of {}", authority(&self.url));
                return Err(Error::TooLarge { what, limit });
            }
        }
        Ok(all.into())
    }

    /// Reads a short body to its end, which frees the connection for the next request.
    pub async fn drain(&mut self) {
        _ = self.bytes(MAX_ERROR_SIZE).await;
    }

    pub async fn discard(mut self) {
        self.drain().await;
    }

    /// The server's explanation of a failure.
    pub async fn reason(mut self) -> String {
        let body = self.bytes(MAX_ERROR_SIZE).await.unwrap_or_default();
        // Blob stores echo a URL's signature in their error pages.
        let text = if self.redirected { String::new() } else { one_line(&explanation(&body)) };
        match self.status.canonical_reason() {
            _ if !text.is_empty() => text,
            standard => standard.unwrap_or("no reason given").to_lowercase(),
        }
    }

    /// Turns any status but 2xx into an error about `what`.
    pub async fn success(self, what: impl FnOnce() -> String) -> Result<Self> {
        let status = self.status;
        let host = authority(&self.url);
        let wait = self.retry_after();
        if status.is_success() {
            return Ok(self);
        }
        let reason = self.reason().await;
        Err(match status.as_u16() {
            401 | 403 => Error::Denied { host, reason },
            404 => Error::NotFound { what: what(), reason },
            408 | 429 | 500 | 502.. => Error::Unavailable { host, status, reason, wait },
            _ => Error::Refused { what: what(), status, reason },
        })
    }
}

/// Words from the protocol's error list, from a token service's JSON, or from plain text.
fn explanation(body: &[u8]) -> String {
    let Ok(json) = serde_json::from_slice::<Value>(body) else {
        let text = String::from_utf8_lossy(body);
        return if text.trim_start().starts_with('<') { String::new() } else { text.into() };
    };
    let errors = json["errors"].as_array().map_or(std::slice::from_ref(&json), Vec::as_slice);
    let sentences = errors.iter().map(|error| {
        let keys = ["message", "detail", "details", "error_description"];
        let words: Vec<_> = keys.iter().filter_map(|key| error[key].as_str()).collect();
        if words.is_empty() {
            error["code"].as_str().unwrap_or("").into()
        } else {
            words.join(": ")
        }
    });
    sentences.collect::<Vec<String>>().join("; ")
}

/// `HOST[:PORT]`, the only part of a URL that is safe to show.
pub(super) fn authority(url: &Url) -> String {
    url[Position::BeforeHost..Position::AfterPort].to_owned()
}
