//! containerd's hosts.toml: where a registry is reached, through which mirrors, and whom to trust.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use http::{HeaderName, HeaderValue};
use serde::Deserialize;
use url::Url;

use crate::{Error, Result};

const HOSTS_FILE: &str = "hosts.toml";

/// One server that has a registry's content.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Endpoint {
    /// The API's root, ending in a slash. Without it, the registry's name is its address.
    pub url: Option<Url>,
    pub trust: Trust,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub cannot_pull: bool,
    pub cannot_resolve: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Trust {
    pub authorities: Vec<PathBuf>,
    /// Our certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
}

#[derive(Default)]
pub(super) struct Endpoints {
    pub mirrors: Vec<Endpoint>,
    pub origin: Endpoint,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum List<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> List<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

/// Other keys are containerd's business.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    server: Option<String>,
    host: toml::Table,
    capabilities: Vec<String>,
    ca: Option<List<PathBuf>>,
    client: Option<List<toml::Value>>,
    skip_verify: bool,
    override_path: bool,
    header: BTreeMap<String, List<String>>,
}

/// A failure gives its line and what is wrong there.
pub fn read_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, (usize, String)> {
    toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        (before.split(|&byte| byte == b'\n').count(), error.message().to_owned())
    })
}

/// Looks in the same folders as containerd, in the same order. `hosts_dir` may be a list, as `PATH` is.
pub(super) fn read(hosts_dir: Option<&Path>, registry: &str) -> Result<Endpoints> {
    let with_port = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = with_port.into_iter().chain([registry.into(), "_default".into()]);
    let roots = hosts_dir.into_iter().flat_map(std::env::split_paths);
    let Some(folder) =
        roots.flat_map(|root| names.clone().map(move |name| root.join(name))).find(|f| f.is_dir())
    else {
        return Ok(Endpoints::default());
    };
    let path = folder.join(HOSTS_FILE);
    match fs::read_to_string(&path) {
        Ok(text) if !text.is_empty() => {
            parse(&folder, &text).map_err(|reason| Error::unusable(path.display(), reason))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("read", &path)(error))
        }
        _ => {
            let origin = Endpoint { trust: certificate_files(&folder)?, ..Endpoint::default() };
            Ok(Endpoints { mirrors: Vec::new(), origin })
        }
    }
}

fn parse(folder: &Path, text: &str) -> Result<Endpoints, String> {
    // The parser's own words may quote a header, which may be a secret.
    let mut top: Section =
        read_toml(text).map_err(|(line, _)| format!("line {line} is malformed"))?;
    let mirror = |(address, section): (String, toml::Value)| {
        let section = section.try_into().map_err(|_| "a [host] table has a malformed value")?;
        Section { server: Some(address), ..section }.endpoint(folder)
    };
    let mirrors = std::mem::take(&mut top.host).into_iter().map(mirror);
    Ok(Endpoints { mirrors: mirrors.collect::<Result<_, _>>()?, origin: top.endpoint(folder)? })
}

impl Section {
    fn endpoint(self, folder: &Path) -> Result<Endpoint, String> {
        let lacks = |wanted| {
            let all = &self.capabilities;
            !all.is_empty() && !all.iter().any(|given| given.eq_ignore_ascii_case(wanted))
        };
        let cannot_pull = lacks("pull");
        let cannot_resolve = lacks("resolve");
        let server = self.server.as_deref().map(str::trim).filter(|server| !server.is_empty());
        let url = server.map(|server| api_root(server, self.override_path)).transpose()?;

        let mut headers = Vec::new();
        for (name, values) in self.header {
            for value in values.into_vec() {
                let parsed = name.parse().ok().zip(HeaderValue::try_from(value).ok());
                let (name, mut value) =
                    parsed.ok_or(format!("the header {name:?} is malformed"))?;
                value.set_sensitive(true);
                headers.push((name, value));
            }
        }
        let authorities = self.ca.into_iter().flat_map(List::into_vec).map(|ca| folder.join(ca));
        let identity = self.client.map(|client| identity(folder, client)).transpose()?;
        let trust =
            Trust { authorities: authorities.collect(), identity, skip_verify: self.skip_verify };
        Ok(Endpoint { url, trust, headers, cannot_pull, cannot_resolve })
    }
}

/// `client` is a file that has both parts, or a list of such files or of pairs. The first is used.
fn identity(folder: &Path, client: List<toml::Value>) -> Result<(PathBuf, PathBuf), String> {
    let first = client.into_vec().into_iter().next().and_then(|value| match value {
        toml::Value::Array(list) => list.into_iter().next(),
        file => Some(file),
    });
    let files = first.and_then(|first| first.try_into::<List<String>>().ok()).map(List::into_vec);
    match files.as_deref() {
        Some([certificate, key]) if !key.is_empty() => {
            Ok((folder.join(certificate), folder.join(key)))
        }
        Some([both] | [both, _]) => Ok((folder.join(both), folder.join(both))),
        _ => Err("`client` must be a file, or a list such as [[\"a.cert\", \"a.key\"]]".into()),
    }
}

fn api_root(server: &str, override_path: bool) -> Result<Url, String> {
    let scheme = if server.contains("://") { "" } else { "https://" };
    let url = Url::parse(&format!("{scheme}{server}")).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or("a server's address is not an HTTP or HTTPS URL")?;
    let path = url.path().trim_end_matches('/').to_owned();
    let version = if override_path || path.ends_with("/v2") { "" } else { "/v2" };
    url.set_path(&format!("{path}{version}/"));
    Ok(url)
}

/// Docker's older form: `*.crt` are authorities, and `NAME.cert` with `NAME.key` is our own.
fn certificate_files(folder: &Path) -> Result<Trust> {
    let listing = fs::read_dir(folder).map_err(Error::io("list", folder))?;
    let mut files: Vec<PathBuf> = listing.flatten().map(|entry| entry.path()).collect();
    files.sort();
    let ending_in =
        |end| files.iter().filter(move |file| file.extension().is_some_and(|e| e == end));
    let identity = ending_in("cert").next().map(|certificate| {
        let key = Some(certificate.with_extension("key")).filter(|key| key.exists());
        (certificate.clone(), key.unwrap_or_else(|| certificate.clone()))
    });
    Ok(Trust { authorities: ending_in("crt").cloned().collect(), identity, skip_verify: false })
}
