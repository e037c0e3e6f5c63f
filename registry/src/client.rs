//! The entry point: settings, and what repositories share.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::local::Local;
use crate::reference::Place;
use crate::remote::{Hosts, Remote, SpoolSpace, TemporaryFolder};
use crate::{CredentialProviders, Proxies, Reference, Repository, Result};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Docker's config.json, or the folder that holds it. Without it, access is anonymous.
    pub docker_config: Option<PathBuf>,
    /// Lets any registry speak plain HTTP, as loopback ones always may.
    pub plain_http: bool,
    /// Accepts any certificate.
    pub insecure_tls: bool,
    /// PEM certificates to trust besides the system's.
    pub ca_file: Option<PathBuf>,
    /// How long a request that makes no progress is retried. The default is 30 seconds.
    /// Without one, the reads of a mount then start over, and so wait through any outage.
    pub deadline: Option<Duration>,
    /// The folder of containerd's hosts.toml files, which name mirrors and certificates.
    pub hosts_dir: Option<PathBuf>,
    pub credential_providers: Option<CredentialProviders>,
    /// A file with [`crate::PullSecrets`] as JSON.
    pub pull_secrets: Option<PathBuf>,
    pub proxies: Proxies,
}

impl Options {
    /// The deadline, or its default.
    pub fn deadline(&self) -> Duration {
        self.deadline.unwrap_or(DEFAULT_DEADLINE)
    }

    /// The defaults, with the credentials and proxies that `docker` would use.
    pub fn from_env() -> Self {
        let folder = match env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()) {
            Some(folder) => Some(PathBuf::from(folder)),
            None => env::home_dir().map(|home| home.join(".docker")),
        };
        let file = folder.and_then(|folder| std::path::absolute(folder.join("config.json")).ok());
        Self { docker_config: file, proxies: Proxies::from_env(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Owns the connection pools and tokens. Clones share them.
#[derive(Clone, Debug)]
pub struct Client {
    hosts: Arc<Hosts>,
}

impl Client {
    pub fn new(options: Options) -> Self {
        Self::with_spool_space(options, Arc::new(TemporaryFolder))
    }

    /// A client that keeps whole blobs in `space` where a registry has no ranges.
    pub fn with_spool_space(options: Options, space: Arc<dyn SpoolSpace>) -> Self {
        Self { hosts: Arc::new(Hosts::new(options, space)) }
    }

    /// Opens a repository for reading. Reads its hosts.toml, and touches nothing else.
    pub fn open(&self, reference: &Reference) -> Result<Repository> {
        self.repository(reference, Access::Read)
    }

    /// Opens a repository for writing. No image changes before [`Repository::put_tag`].
    pub fn create(&self, reference: &Reference) -> Result<Repository> {
        self.repository(reference, Access::Write)
    }

    fn repository(&self, reference: &Reference, access: Access) -> Result<Repository> {
        let backend: Arc<dyn Backend> = match &reference.place {
            Place::Registry { host, name } => {
                Arc::new(Arc::new(Remote::open(&self.hosts, host, name, access)?))
            }
            Place::Local { format, path } => {
                Arc::new(Arc::new(Local::new(*format, path, reference.tag(), access)?))
            }
        };
        Ok(Repository::new(reference.clone(), backend))
    }
}
