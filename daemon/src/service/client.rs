//! Reaches the daemon of a cache folder, and starts it if there is none.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use lazuli_engine::cache::open_own_folder;
use lazuli_engine::socket;
use lazuli_registry::Reference;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;

use super::protocol::{self, Entry, Hello, Listing, Request, Status, Verdict};
use super::{Error, Result, socket_in};
use crate::program::{OWN, daemon_command, is_same_file};

/// A daemon may exit or die at any step, and then the next one is asked.
pub(super) const ATTEMPTS: usize = 20;
/// How long a restart may take.
const GREETING_PATIENCE: Duration = Duration::from_secs(90);
const MAX_LOG_SIZE: u64 = 16 << 20;

pub struct Client {
    socket: UnixStream,
    hello: Hello,
    pub(super) cache: PathBuf,
}

impl Client {
    pub fn connect(cache: &Path) -> Result<Self> {
        let folder = open_own_folder(cache)?;
        for _ in 0..ATTEMPTS {
            match Self::greet(cache, &folder)? {
                Some(client) if client.hello.version == protocol::VERSION => return Ok(client),
                Some(client) => return Err(Error::Version(client.hello.pid)),
                None => start_daemon(cache)?,
            }
        }
        Err(Error::Start(cache.into(), io::Error::other("it exits at once; see daemon.log there")))
    }

    /// Starts no daemon.
    pub fn connect_if_running(cache: &Path) -> Option<Self> {
        let client = Self::greet(cache, &File::open(cache).ok()?).ok()?;
        client.filter(|client| client.hello.version == protocol::VERSION)
    }

    /// Takes a daemon of any version.
    fn greet(cache: &Path, folder: &File) -> Result<Option<Self>> {
        let Ok(socket) = UnixStream::connect(socket_in(folder)) else { return Ok(None) };
        socket.set_read_timeout(Some(GREETING_PATIENCE))?;
        match socket::receive(&socket) {
            Ok(hello) => {
                socket.set_read_timeout(None)?;
                Ok(Some(Self { socket, hello, cache: cache.into() }))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::Start(cache.into(), io::Error::other("the one there does not answer")))
            }
            Err(_) => Ok(None),
        }
    }

    /// Whether the daemon has died or was upgraded.
    pub(super) fn is_lost(&self) -> bool {
        let mut polled = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    pub(super) fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        socket::receive::<std::result::Result<T, String>>(&self.socket)?.map_err(Error::Refused)
    }

    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        socket::send(&self.socket, request)?;
        self.answer()
    }

    pub(super) fn ask_with(&self, request: &Request, descriptor: impl AsFd) -> Result<()> {
        socket::send(&self.socket, request)?;
        socket::send_fd(&self.socket, descriptor)?;
        self.answer()
    }

    /// For a request that depends on no earlier one.
    pub(super) fn insist<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        for _ in 1..ATTEMPTS {
            match self.ask(request) {
                Err(Error::Connection(_)) => *self = Self::connect(&self.cache)?,
                other => return other,
            }
        }
        self.ask(request)
    }

    pub fn status(&mut self) -> Result<Status> {
        self.insist(&Request::Status)
    }

    pub fn unmounted(&self, path: PathBuf) -> Result<()> {
        self.ask(&Request::Unmounted(path))
    }

    pub fn list_cache(&mut self) -> Result<Listing> {
        self.insist(&Request::ListCache)
    }

    /// Removes what no mount uses, and returns it.
    pub fn prune_cache(&mut self) -> Result<Vec<Entry>> {
        self.insist(&Request::PruneCache)
    }

    /// Stops keeping a pulled image, and returns what was removed with it.
    pub fn remove_pulled(&mut self, image: &Reference) -> Result<Vec<Entry>> {
        self.insist(&Request::RemovePulled(image.clone()))
    }

    /// Forgets what is damaged.
    pub fn verify_cache(&mut self) -> Result<Verdict> {
        self.insist(&Request::VerifyCache)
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
            let running = format!("/proc/{}/exe", new.hello.pid);
            new.hello.pid == old.hello.pid && is_same_file(running.as_ref(), binary)
        };
        let new = Self::greet(cache, &folder)?.filter(is_upgraded);
        let failure = || io::Error::other("it failed as it started; see the daemon's log");
        new.map(|new| Some(new.hello.pid)).ok_or_else(|| Error::Upgrade(binary.into(), failure()))
    }

    /// Returns a socket to the keeper of the daemon that runs, if one does and it gives way.
    pub(super) fn ask_to_hand_over(cache: &Path) -> Result<Option<UnixStream>> {
        let Some(old) = Self::greet(cache, &open_own_folder(cache)?)? else { return Ok(None) };
        let (ours, theirs) = UnixStream::pair()?;
        match old.ask_with(&Request::HandOver(std::process::id()), theirs) {
            Ok(()) | Err(Error::Connection(_)) => Ok(Some(ours)),
            Err(refusal) => Err(refusal),
        }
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

/// The daemon's side of [`start_daemon`]: says what went wrong, if anything, and lets go of the caller.
pub(super) fn answer_starter(complaint: Option<&Error>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    // The caller may be gone.
    _ = stdout
        .write_all(
            complaint.map(|error| lazuli_engine::describe(error)).unwrap_or_default().as_bytes(),
        )
        .and_then(|()| stdout.flush());
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
