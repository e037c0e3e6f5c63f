//! Where credentials come from, and Docker's config.json with its credential helpers.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::providers;
use crate::document::parse_json;
use crate::error::one_line;
use crate::local::{Extent, unblock};
use crate::reference::{DOCKER_HUB, canonical_host};
use crate::{Error, Options, Result};

const MAX_CONFIG_SIZE: u64 = 16 << 20;
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);
/// The name under which `docker login` files Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

// No type in this file implements Debug, so that none can reach a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Credential {
    Password { user: String, password: String },
    IdentityToken(String),
}

/// By `HOST/REPO`: each serves only the repository that it came with.
pub type PullSecrets = BTreeMap<String, Vec<Credential>>;

impl Credential {
    /// From `USER:PASSWORD` in base64.
    pub fn decode(encoded: &str) -> Option<Self> {
        // `echo user:password | base64` adds a newline inside and wraps long lines outside.
        let encoded: String = encoded.split_whitespace().collect();
        let decoded = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?;
        let decoded = String::from_utf8(decoded).ok()?;
        let (user, password) = decoded.trim_end_matches(['\r', '\n']).split_once(':')?;
        Some(Self::Password { user: user.into(), password: password.into() })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, Entry>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// Every credential for `repository`, which is `HOST/REPO`. A source's failure counts only if there is none.
pub(super) async fn find_all(
    options: &Options,
    host: &str,
    repository: &str,
) -> Result<Vec<Credential>> {
    let mut results = vec![find(options, host).await.map(Vec::from_iter)];
    if let Some(place) = &options.credential_providers {
        results.push(providers::find(place, repository).await);
    }
    let path = options.pull_secrets.clone();
    let secrets =
        unblock(move || path.map_or(Ok(None), |path| read_secrets::<PullSecrets>(&path))).await?;
    let mut found = secrets.and_then(|mut secrets| secrets.remove(repository)).unwrap_or_default();
    found.extend(results.iter().flatten().flatten().cloned());
    match results.into_iter().find_map(Result::err) {
        Some(error) if found.is_empty() => Err(error),
        _ => Ok(found),
    }
}

/// The credential for `host`: from its helper, else the default store, else the file itself.
async fn find(options: &Options, host: &str) -> Result<Option<Credential>> {
    let Some(path) = options.docker_config.clone() else { return Ok(None) };
    let (path, config) = unblock(move || {
        let path = if path.is_dir() { path.join("config.json") } else { path };
        read_secrets::<Config>(&path).map(|config| (path, config))
    })
    .await?;
    let Some(config) = config else { return Ok(None) };
    let helper = lookup(config.cred_helpers, host).or(config.creds_store);
    if let Some(helper) = helper.as_deref().map(str::trim).filter(|helper| !helper.is_empty())
        && let Some(credential) = ask_helper(helper, host).await?
    {
        return Ok(Some(credential));
    }
    lookup(config.auths, host).map_or(Ok(None), |entry| entry.credential(&path, host))
}

fn read_secrets<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(file) = Extent::open(path)? else { return Ok(None) };
    let bytes = file.read_all(MAX_CONFIG_SIZE)?;
    if bytes.trim_ascii().is_empty() {
        return Ok(None);
    }
    parse_secrets(&path.display().to_string(), &bytes).map(Some)
}

/// serde's messages quote the offending value, so only its position is passed on.
pub(super) fn parse_secrets<T: DeserializeOwned>(from: &str, bytes: &[u8]) -> Result<T> {
    parse_json(from, bytes).map_err(|error| match error {
        Error::Json { what, source } => {
            let line = source.line();
            let column = source.column();
            failure(&what, format!("unexpected JSON at line {line}, column {column}"))
        }
        other => other,
    })
}

pub(super) fn failure(from: &str, problem: impl Into<String>) -> Error {
    Error::Credentials { from: from.into(), problem: problem.into() }
}

/// Keys may be bare hosts or URLs. An exact match wins.
fn lookup<T>(map: Option<BTreeMap<String, T>>, host: &str) -> Option<T> {
    let mut map = map?;
    let names_host = |key: &str| {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest).trim();
        key.split('/').next().and_then(canonical_host).is_some_and(|name| name == host)
    };
    map.remove(host)
        .or_else(|| map.into_iter().find(|(key, _)| names_host(key)).map(|found| found.1))
}

impl Entry {
    fn credential(self, path: &Path, host: &str) -> Result<Option<Credential>> {
        if let Some(token) = self.identitytoken.filter(|token| !token.is_empty()) {
            return Ok(Some(Credential::IdentityToken(token)));
        }
        let Some(encoded) = self.auth.filter(|encoded| !encoded.trim().is_empty()) else {
            let pair = self.username.zip(self.password);
            return Ok(pair.map(|(user, password)| Credential::Password { user, password }));
        };
        Credential::decode(&encoded).map(Some).ok_or_else(|| {
            let problem = format!("the \"auth\" of {host} is not USER:PASSWORD in base64");
            failure(&path.display().to_string(), problem)
        })
    }
}

pub(super) async fn run_program(mut command: Command, input: &str) -> io::Result<Output> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn()?;
    if let Some(mut pipe) = child.stdin.take() {
        // A program that has no use for its input may be gone already.
        _ = pipe.write_all(input.as_bytes()).await;
    }
    let output = tokio::time::timeout(HELPER_TIMEOUT, child.wait_with_output()).await;
    output.map_err(|_| io::Error::other("it did not answer in time"))?
}

/// What a program that failed has said.
pub(super) fn complaint(program: &str, output: &Output) -> Error {
    let printed = String::from_utf8_lossy(&output.stdout);
    // Helpers report errors on standard output, but JSON there may be a credential.
    let printed = if printed.contains('{') { "" } else { &printed };
    let words = format!("{} {printed} {}", output.status, String::from_utf8_lossy(&output.stderr));
    failure(program, one_line(&words))
}

async fn ask_helper(helper: &str, host: &str) -> Result<Option<Credential>> {
    let program = format!("docker-credential-{helper}");
    if helper.contains('/') {
        return Err(failure(&program, "a helper is named without a path"));
    }
    let server = if host == DOCKER_HUB { DOCKER_HUB_KEY } else { host };
    let mut command = Command::new(&program);
    command.arg("get");
    let output = run_program(command, server).await.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            failure(&program, "Docker's config.json names it, but it is not in PATH")
        }
        _ => failure(&program, error.to_string()),
    })?;
    if !output.status.success() {
        let has_none = String::from_utf8_lossy(&output.stdout).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(complaint(&program, &output)) };
    }
    let HelperAnswer { username, secret } = parse_secrets(&program, &output.stdout)?;
    Ok(match &*username {
        _ if secret.is_empty() => None,
        "<token>" => Some(Credential::IdentityToken(secret)),
        _ => Some(Credential::Password { user: username, password: secret }),
    })
}
