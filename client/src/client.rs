//! Reaches the daemon of a cache folder, and starts it if there is none.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use lazuli_engine::cache::{CacheEntry, Verdict, open_own_folder};
use lazuli_protocol::program::{OWN, daemon_command, is_same_file};
use lazuli_protocol::{Connection, Listing, Request, Status, VERSION};
use lazuli_registry::Reference;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A daemon may exit or die at any step, and then the next one is asked.
pub(super) const ATTEMPTS: usize = 20;
const MAX_LOG_SIZE: u64 = 16 << 20;

/// A connection to the daemon of one cache folder.
pub struct Client {
    pub(super) connection: Connection,
    pub(super) cache: PathBuf,
}

impl Client {
    /// Connects to the folder's daemon, which is started if none runs.
    pub fn connect(cache: &Path) -> Result<Self> {
        let folder = open_own_folder(cache)?;
        for _ in 0..ATTEMPTS {
            match Self::greet(cache, &folder)? {
                Some(client) if client.connection.hello.version == VERSION => return Ok(client),
                Some(client) => return Err(Error::Version(client.connection.hello.pid)),
                None => start_daemon(cache)?,
            }
        }
        Err(Error::Start(cache.into(), io::Error::other("it exits at once; see daemon.log there")))
    }

    /// Connects to the folder's daemon if one of this version runs, and starts none.
    pub fn connect_if_running(cache: &Path) -> Option<Self> {
        let client = Self::greet(cache, &File::open(cache).ok()?).ok()?;
        client.filter(|client| client.connection.hello.version == VERSION)
    }

    /// Connects to a daemon of any version.
    fn greet(cache: &Path, folder: &File) -> Result<Option<Self>> {
        let connection =
            Connection::open(folder).map_err(|error| Error::Start(cache.into(), error))?;
        Ok(connection.map(|connection| Self { connection, cache: cache.into() }))
    }

    pub(super) fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        self.connection.next_answer()?.map_err(Error::Refused)
    }

    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.connection.ask(request)?.map_err(Error::Refused)
    }

    pub(super) fn ask_with(&self, request: &Request, descriptor: impl AsFd) -> Result<()> {
        self.connection.ask_with(request, descriptor)?.map_err(Error::Refused)
    }

    /// Asks the next daemon if this one is lost, so the request must depend on no earlier one.
    pub(super) fn ask_across_restarts<T: DeserializeOwned>(
        &mut self,
        request: &Request,
    ) -> Result<T> {
        for _ in 1..ATTEMPTS {
            match self.ask(request) {
                Err(Error::Connection(_)) => *self = Self::connect(&self.cache)?,
                other => return other,
            }
        }
        self.ask(request)
    }

    /// Describes the daemon, its mounts and its images.
    pub fn status(&mut self) -> Result<Status> {
        self.ask_across_restarts(&Request::Status)
    }

    /// Tells the daemon that the mount at `path` is gone.
    pub fn unmounted(&self, path: PathBuf) -> Result<()> {
        self.ask(&Request::Unmounted(path))
    }

    /// Lists both stores, with the images that use each entry.
    pub fn list_cache(&mut self) -> Result<Listing> {
        self.ask_across_restarts(&Request::ListCache)
    }

    /// Removes what no mount uses, and returns it.
    pub fn prune_cache(&mut self) -> Result<Vec<CacheEntry>> {
        self.ask_across_restarts(&Request::PruneCache)
    }

    /// Stops keeping a pulled image, and returns what was removed with it.
    pub fn remove_pulled(&mut self, image: &Reference) -> Result<Vec<CacheEntry>> {
        self.ask_across_restarts(&Request::RemovePulled(image.clone()))
    }

    /// Checks the cache against its digests, and makes it forget what is damaged.
    pub fn verify_cache(&mut self) -> Result<Verdict> {
        self.ask_across_restarts(&Request::VerifyCache)
    }

    /// Makes the running daemon become `binary`, and returns its pid once it serves again.
    pub fn upgrade(cache: &Path, binary: &Path) -> Result<Option<u32>> {
        let folder = open_own_folder(cache)?;
        let Some(old) = Self::greet(cache, &folder)? else { return Ok(None) };
        match old.ask(&Request::Upgrade(binary.into())) {
            Ok(()) | Err(Error::Connection(_)) => {}
            Err(refusal) => return Err(refusal),
        }
        let is_upgraded = |new: &Self| {
            let running = format!("/proc/{}/exe", new.connection.hello.pid);
            new.connection.hello.pid == old.connection.hello.pid
                && is_same_file(running.as_ref(), binary)
        };
        let new = Self::greet(cache, &folder)?.filter(is_upgraded);
        new.map(|new| Some(new.connection.hello.pid)).ok_or_else(|| Error::Upgrade(binary.into()))
    }
}

/// Returns once the daemon listens, or has found that another one does.
fn start_daemon(cache: &Path) -> Result<()> {
    let start = || {
        let cache = cache.canonicalize()?;
        let log_path = cache.join("daemon.log");
        if log_path.metadata().is_ok_and(|log| log.len() > MAX_LOG_SIZE) {
            std::fs::rename(&log_path, log_path.with_added_extension("old"))?;
        }
        let log = File::options().create(true).append(true).mode(0o600).open(log_path)?;
        let mut daemon = daemon_command(OWN, &cache, "--on-demand")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        let complaint = daemon.stdout.take().map(io::read_to_string).transpose();
        std::thread::spawn(move || daemon.wait());
        complaint
    };
    match start().map_err(|error| Error::Start(cache.into(), error))? {
        Some(complaint) if !complaint.is_empty() => Err(Error::Refused(complaint)),
        _ => Ok(()),
    }
}
