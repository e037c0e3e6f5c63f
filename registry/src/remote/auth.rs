//! Answering Basic and Bearer challenges.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Method, header};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::{Url, form_urlencoded};

use super::credentials::{self, Credential};
use super::host::Host;
use super::message::{Request, Response};
use crate::{Error, Result};

const MAX_TOKEN_SIZE: u64 = 1 << 20;
/// The protocol's default lifetime, and a bound on what a service may claim, in seconds.
const DEFAULT_LIFETIME: u64 = 60;
const MAX_LIFETIME: u64 = 24 * 60 * 60;

#[derive(Clone)]
pub enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String>, scope: Option<String> },
}

impl Challenge {
    pub(super) fn of(response: &Response) -> Option<Self> {
        let headers = response.headers.get_all(header::WWW_AUTHENTICATE).iter();
        Self::best(headers.filter_map(|value| value.to_str().ok()), &response.url)
    }

    /// The best challenge that we can answer, in the `WWW-Authenticate` headers of `url`'s response.
    pub fn best<'a>(headers: impl Iterator<Item = &'a str>, url: &Url) -> Option<Self> {
        let offers =
            headers.flat_map(|text| http_auth::ChallengeParser::new(text).map_while(Result::ok));
        let understood = offers.filter_map(|offer| {
            let parameter = |name: &str| {
                let found = offer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
                found.map(|(_, value)| value.to_unescaped())
            };
            match &*offer.scheme.to_ascii_lowercase() {
                "basic" => Some(Self::Basic),
                "bearer" => Some(Self::Bearer {
                    realm: url
                        .join(&parameter("realm")?)
                        .ok()
                        .filter(|realm| matches!(realm.scheme(), "http" | "https"))?,
                    service: parameter("service"),
                    scope: parameter("scope"),
                }),
                _ => None,
            }
        });
        understood.min_by_key(|challenge| matches!(challenge, Self::Basic))
    }
}

/// What to send as `Authorization`.
#[derive(Clone, Default)]
pub(super) struct Grant {
    pub header: Option<HeaderValue>,
    /// Counts logins, so that many requests refused together cause only one.
    generation: u64,
}

/// The login for one repository. Its lock is held while logging in, and others wait for the result.
pub(super) struct Authorizer(Mutex<State>);

#[derive(Default)]
struct State {
    /// `HOST/REPO`.
    repository: String,
    /// Which of several credentials is in use. A refusal moves on to the next.
    chosen: Option<Credential>,
    scopes: BTreeSet<String>,
    challenge: Option<Challenge>,
    grant: Grant,
    expiry: Option<Instant>,
}

impl Authorizer {
    pub fn new(repository: String, scope: &str) -> Self {
        Self(Mutex::new(State { repository, scopes: [scope.into()].into(), ..State::default() }))
    }

    pub async fn current(&self, host: &Host) -> Grant {
        let mut state = self.0.lock().await;
        if state.expiry.take_if(|expiry| *expiry <= Instant::now()).is_some() {
            // The old token may still work. If not, its refusal leads to a login that reports why.
            _ = Box::pin(state.log_in(host, false)).await;
        }
        state.grant.clone()
    }

    /// Replaces a refused grant. False if there is nothing new to try.
    pub async fn renew(
        &self,
        host: &Host,
        refused: &Grant,
        challenge: Option<Challenge>,
    ) -> Result<bool> {
        let mut state = self.0.lock().await;
        if state.grant.generation == refused.generation {
            state.challenge = challenge.or(state.challenge.take());
            Box::pin(state.log_in(host, refused.header.is_some())).await?;
        }
        Ok(state.grant.header != refused.header)
    }

    /// Makes the next token cover one more scope.
    pub async fn widen(&self, scope: String) {
        let mut state = self.0.lock().await;
        if state.scopes.insert(scope) {
            state.expiry = Some(Instant::now());
        }
    }
}

impl State {
    /// Reads the credentials anew each time, since they may have been rotated.
    async fn log_in(&mut self, host: &Host, was_refused: bool) -> Result<()> {
        let Some(challenge) = self.challenge.clone() else { return Ok(()) };
        let all =
            credentials::find_all(&host.transport.options, &host.name, &self.repository).await?;
        let known = all.iter().position(|credential| self.chosen.as_ref() == Some(credential));
        let mut choice = known.map_or(0, |at| at + usize::from(was_refused));
        let mut untried = all.len();
        loop {
            let credential = choice.checked_rem(all.len()).map(|index| &all[index]);
            self.chosen = credential.cloned();
            match self.log_in_with(host, &challenge, credential).await {
                Err(Error::Denied { .. }) if untried > 1 => untried -= 1,
                outcome => return outcome,
            }
            choice += 1;
        }
    }

    async fn log_in_with(
        &mut self,
        host: &Host,
        challenge: &Challenge,
        credential: Option<&Credential>,
    ) -> Result<()> {
        (self.grant.header, self.expiry) = match challenge {
            Challenge::Basic => (credential.and_then(basic), None),
            Challenge::Bearer { realm, service, scope } => {
                let mut scopes: BTreeSet<&str> = self.scopes.iter().map(String::as_str).collect();
                scopes.extend(scope.iter().flat_map(|scope| scope.split_whitespace()));
                let request = token_request(realm, service.as_deref(), scopes, credential);
                let (header, lifetime) = fetch_token(host, &request, credential).await?;
                (Some(header), Some(Instant::now() + lifetime * 9 / 10))
            }
        };
        self.grant.generation += 1;
        Ok(())
    }
}

fn token_request(
    realm: &Url,
    service: Option<&str>,
    scopes: BTreeSet<&str>,
    credential: Option<&Credential>,
) -> Request {
    let service = service.map(|service| ("service", service));
    let Some(Credential::IdentityToken(token)) = credential else {
        let mut url = realm.clone();
        let scopes = scopes.into_iter().map(|scope| ("scope", scope));
        url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes);
        return Request::new(Method::GET, url);
    };
    let form = form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("grant_type", "refresh_token"), ("client_id", "lazuli")])
        .extend_pairs(service)
        .append_pair("scope", &Vec::from_iter(scopes).join(" "))
        .append_pair("refresh_token", token)
        .finish();
    let media_type = HeaderValue::from_static("application/x-www-form-urlencoded");
    Request::new(Method::POST, realm.clone()).content(media_type, form.into())
}

async fn fetch_token(
    host: &Host,
    request: &Request,
    credential: Option<&Credential>,
) -> Result<(HeaderValue, Duration)> {
    #[derive(Default, Deserialize)]
    struct Answer {
        token: Option<String>,
        access_token: Option<String>,
        expires_in: Option<serde_json::Value>,
    }

    if credential.is_some() && !host.may_log_in_at(&request.url) {
        let problem = "it asks for credentials over plain HTTP".into();
        return Err(Error::Protocol { host: host.name.clone(), problem });
    }
    let password = credential.and_then(basic);
    let password_for =
        |url: &Url| password.as_ref().filter(|_| url.origin() == request.url.origin());
    let response = host.follow(request, password_for).await?;
    let mut response = response.success(String::new).await.map_err(|error| match error {
        Error::Denied { reason, .. }
        | Error::Refused { reason, .. }
        | Error::NotFound { reason, .. } => Error::Denied { host: host.name.clone(), reason },
        other => other,
    })?;
    let answer: Answer =
        serde_json::from_slice(&response.bytes(MAX_TOKEN_SIZE).await?).unwrap_or_default();
    let token = answer.token.filter(|token| !token.is_empty()).or(answer.access_token);
    let header = token.and_then(|token| secret_header(format!("Bearer {token}")));
    let header = header.ok_or_else(|| Error::Credentials {
        from: format!("the token service of {}", host.name),
        problem: "it sent no token".into(),
    })?;
    let lifetime =
        answer.expires_in.and_then(|seconds| seconds.as_u64()).filter(|&seconds| seconds > 0);
    Ok((header, Duration::from_secs(lifetime.unwrap_or(DEFAULT_LIFETIME).min(MAX_LIFETIME))))
}

fn basic(credential: &Credential) -> Option<HeaderValue> {
    let Credential::Password { user, password } = credential else { return None };
    secret_header(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

fn secret_header(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}
