//! Pull secrets. Logins read them from a file in memory, which also lets them outlive the daemon.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use lazuli_registry::{Credential, PullSecrets, Reference};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::{Error, Result};

/// The number is the format's version.
const SUFFIX: &str = "secrets-1";
/// The one before the newest is kept, since two pods may pull with different ones.
const KEPT_PER_REPOSITORY: usize = 2;

/// The file of pull secrets, which is rewritten at each change.
pub struct SecretsFile {
    pub path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each repository's newest secret is first.
    kept: PullSecrets,
    /// These belong to pulls that are under way.
    offered: Vec<(String, Credential)>,
    written: PullSecrets,
}

/// A credential that is on offer until this is dropped.
pub struct OfferedSecret<'a> {
    secrets_file: &'a SecretsFile,
    secret: (String, Credential),
}

impl SecretsFile {
    /// The file lies beside `socket`. If secrets will be collected, that must not be on a disk.
    pub fn open(socket: &Path, collects: bool) -> Result<Self> {
        let is_in_memory = rustix::fs::statfs(socket)
            .is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord);
        if collects && !is_in_memory {
            let problem = "pull secrets are kept beside the snapshotter's socket, so put it on a tmpfs such as /run";
            return Err(Error::Invalid(problem.into()));
        }
        let path = socket.with_added_extension(SUFFIX);
        let kept: PullSecrets =
            serde_json::from_slice(&std::fs::read(&path).unwrap_or_default()).unwrap_or_default();
        Ok(Self {
            path,
            state: Mutex::new(State { written: kept.clone(), kept, offered: Vec::new() }),
        })
    }

    /// Lets logins to the image's repository try `credential` during one pull.
    pub fn offer(&self, image: &Reference, credential: Credential) -> OfferedSecret<'_> {
        let secret = (image.repository(), credential);
        self.change(|state| state.offered.push(secret.clone()));
        OfferedSecret { secrets_file: self, secret }
    }

    /// Forgets the secrets of all repositories but those that `wanted` lists.
    pub fn retain(&self, wanted: impl FnOnce() -> HashSet<String>) {
        self.change(|state| {
            let wanted = wanted();
            state.kept.retain(|repository, _| wanted.contains(repository));
        });
    }

    /// Whether there is a secret for the image's repository.
    pub fn covers(&self, image: &Reference) -> bool {
        self.state.lock().written.contains_key(&image.repository())
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let mut all = state.kept.clone();
        for (repository, credential) in &state.offered {
            let list = all.entry(repository.clone()).or_default();
            list.extend((!list.contains(credential)).then(|| credential.clone()));
        }
        if all != state.written {
            match self.write(&all) {
                Ok(()) => state.written = all,
                Err(error) => tracing::error!("cannot write {}: {error}", self.path.display()),
            }
        }
    }

    fn write(&self, secrets: &PullSecrets) -> io::Result<()> {
        let file = NamedTempFile::new_in(self.path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        std::fs::write(&file, serde_json::to_vec(secrets)?)?;
        Ok(file.persist(&self.path).map(drop)?)
    }
}

impl OfferedSecret<'_> {
    /// Keeps the secret. It is called only after a pull has succeeded, so a wrong secret displaces
    /// none.
    pub fn keep(&self) {
        let (repository, credential) = self.secret.clone();
        self.secrets_file.change(|state| {
            let list = state.kept.entry(repository).or_default();
            list.retain(|known| *known != credential);
            list.insert(0, credential);
            list.truncate(KEPT_PER_REPOSITORY);
        });
    }
}

impl Drop for OfferedSecret<'_> {
    fn drop(&mut self) {
        self.secrets_file.change(|state| {
            _ = state.offered.extract_if(.., |offered| *offered == self.secret).next();
        });
    }
}
