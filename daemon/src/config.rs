//! The daemon's configuration file. Every key is optional, and an unknown one is an error.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lazuli_engine::cache::Limit;
use lazuli_registry::{CredentialProviders, Options};
use serde::{Deserialize, Serialize};

/// A daemon in the foreground reads this file if it exists.
pub const DEFAULT_PATH: &str = "/etc/lazuli/config.toml";
const MAX_SIZE: u64 = 1 << 20;

/// Why the configuration cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    #[error("{}, line {line}: {problem}", .path.display())]
    Malformed { path: PathBuf, line: usize, problem: String },
    #[error("{} names {}, which is not an absolute path", .0.display(), .1.display())]
    Relative(PathBuf, PathBuf),
}

/// The whole file. Each field is one of its tables.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cache: Cache,
    pub log: Log,
    pub metrics: Metrics,
    pub registry: Registry,
    pub snapshotter: lazuli_snapshotter::Settings,
}

/// Where the cache is, and how large it may grow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    pub folder: Option<PathBuf>,
    pub limit: Limit,
}

/// What the daemon writes to standard error.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: Level,
    pub format: Format,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Where /metrics and /healthz are served, if anywhere.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    pub listen: Option<SocketAddr>,
}

/// How the snapshotter reaches registries. Other commands bring their own flags.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    pub hosts_dir: Option<PathBuf>,
    pub docker_config: Option<PathBuf>,
    pub credential_providers: Option<CredentialProviders>,
    pub deadline_seconds: Option<std::num::NonZeroU16>,
}

impl Config {
    /// Reads and checks the file at `path`.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = || {
            let text = io::read_to_string(std::fs::File::open(path)?.take(MAX_SIZE))?;
            let fits = (text.len() as u64) < MAX_SIZE;
            fits.then_some(text).ok_or(io::Error::other("it is larger than 1 MiB"))
        };
        let text = read().map_err(|error| Error::Read(path.into(), error))?;
        let config: Self = lazuli_registry::read_toml(&text)
            .map_err(|(line, problem)| Error::Malformed { path: path.into(), line, problem })?;
        let relative = config.paths().find(|named| named.is_relative()).cloned();
        relative.map_or(Ok(config), |named| Err(Error::Relative(path.into(), named)))
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let Self { cache, registry, snapshotter, .. } = self;
        let lazuli_snapshotter::Settings { socket, root, image_service, containerd, .. } =
            snapshotter;
        let providers = registry.credential_providers.iter().flat_map(|p| [&p.config, &p.bin_dir]);
        let others = [&cache.folder, &registry.hosts_dir, &registry.docker_config];
        [socket, root, image_service, containerd]
            .into_iter()
            .chain(others)
            .flatten()
            .chain(providers)
    }
}

impl Registry {
    /// The registry client's options, with containerd's usual folders of hosts.
    pub fn options(&self) -> Options {
        let usual = Options::from_env();
        Options {
            docker_config: self.docker_config.clone().or(usual.docker_config),
            hosts_dir: self
                .hosts_dir
                .clone()
                .or(Some("/etc/containerd/certs.d:/etc/docker/certs.d".into())),
            credential_providers: self.credential_providers.clone(),
            deadline: self
                .deadline_seconds
                .map(|seconds| Duration::from_secs(seconds.get().into())),
            ..usual
        }
    }
}
