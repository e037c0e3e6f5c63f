//! kubelet's credential provider plugins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;
use wildmatch::WildMatch;

use super::credentials::{Credential, complaint, failure, parse_secrets, run_program};
use crate::local::{Extent, unblock};
use crate::{Error, Result};

const MAX_CONFIG_SIZE: u64 = 1 << 20;

/// What kubelet is given as `--image-credential-provider-config` and `-bin-dir`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CredentialProviders {
    /// A file, or a folder of them.
    pub config: PathBuf,
    pub bin_dir: PathBuf,
}

#[derive(Deserialize)]
struct Config {
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Provider {
    name: String,
    match_images: Vec<String>,
    api_version: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

#[derive(Deserialize)]
struct Answer {
    auth: Option<BTreeMap<String, Login>>,
}

#[derive(Deserialize)]
struct Login {
    username: String,
    password: String,
}

/// Asks each provider that matches `repository`, which is `HOST/REPO`. As in kubelet, one that fails
/// does not stop the others; its failure is returned if none of them has a login.
pub(super) async fn find(place: &CredentialProviders, repository: &str) -> Result<Vec<Credential>> {
    let config = place.config.clone();
    let mut found = Vec::new();
    let mut failure = None;
    for provider in unblock(move || read_all(&config)).await? {
        if provider.match_images.iter().any(|pattern| matches(pattern, repository)) {
            match ask(place, provider, repository).await {
                Ok(credential) => found.extend(credential),
                Err(error) => failure = Some(error),
            }
        }
    }
    failure.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

async fn ask(
    place: &CredentialProviders,
    provider: Provider,
    repository: &str,
) -> Result<Option<Credential>> {
    let program = place.bin_dir.join(&provider.name);
    let name = program.display().to_string();
    if provider.name.contains('/') {
        return Err(failure(&name, "a provider is named without a path"));
    }
    let mut command = Command::new(program);
    command.args(provider.args.unwrap_or_default());
    command.envs(provider.env.into_iter().flatten().map(|v| (v.name, v.value)));
    let request = json!({
        "apiVersion": provider.api_version, "kind": "CredentialProviderRequest", "image": repository,
    });
    let output = run_program(command, &format!("{request}\n")).await;
    let output = output.map_err(|error| failure(&name, error.to_string()))?;
    if !output.status.success() {
        return Err(complaint(&name, &output));
    }
    // As in kubelet, the key that sorts last is the most specific.
    let mut logins = parse_secrets::<Answer>(&name, &output.stdout)?.auth.into_iter().flatten();
    let login = logins.rfind(|(pattern, _)| matches(pattern, repository));
    Ok(login
        .map(|(_, Login { username, password })| Credential::Password { user: username, password }))
}

fn read_all(path: &Path) -> Result<Vec<Provider>> {
    if !path.is_dir() {
        return read(path);
    }
    let listing = std::fs::read_dir(path).map_err(Error::io("list", path))?;
    let mut files: Vec<PathBuf> = listing.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|e| e == "json" || e == "yaml" || e == "yml"));
    files.sort();
    let lists = files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>()?;
    Ok(lists.into_iter().flatten().collect())
}

fn read(path: &Path) -> Result<Vec<Provider>> {
    let name = path.display().to_string();
    let file = Extent::open(path)?.ok_or_else(|| failure(&name, "there is no such file"))?;
    let bytes = file.read_all(MAX_CONFIG_SIZE)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    // The parser's own words may quote a variable's value.
    let config: Config = serde_yaml_ng::from_slice(text).map_err(|error| {
        let line = error.location().map_or(1, |place| place.line());
        failure(&name, format!("line {line} does not fit a CredentialProviderConfig"))
    })?;
    Ok(config.providers)
}

/// kubelet's rule: a `*` stays within one label of the host, ports are equal, and the path is a prefix.
fn matches(pattern: &str, repository: &str) -> bool {
    fn split(name: &str) -> (Vec<&str>, &str, &str) {
        let (authority, path) = name.split_once('/').unwrap_or((name, ""));
        let (host, port) = authority.rsplit_once(':').unwrap_or((authority, ""));
        (host.split('.').collect(), port, path)
    }
    let pattern = pattern.split_once("://").map_or(pattern, |(_, rest)| rest).trim();
    let (globs, wanted_port, prefix) = split(pattern);
    let (labels, port, path) = split(repository);
    globs.len() == labels.len()
        && globs.iter().zip(labels).all(|(glob, label)| WildMatch::new(glob).matches(label))
        && wanted_port == port
        && path.starts_with(prefix)
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_match_as_in_kubelet() {
        for (pattern, repository, expected) in [
            ("*.dkr.ecr.*.example", "12.dkr.ecr.eu-west-1.example/app", true),
            ("*.example", "a.b.example/app", false),
            ("app*.example", "app1.example/app", true),
            ("r.example:8080/team", "r.example:8080/team/app", true),
            ("r.example:8080/team", "r.example:8080/other", false),
            ("r.example", "r.example:8080/app", false),
            ("r.example", "r.example.evil/app", false),
        ] {
            assert_eq!(super::matches(pattern, repository), expected, "{pattern} {repository}");
        }
    }
}
