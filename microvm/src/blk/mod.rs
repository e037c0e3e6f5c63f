//! A vhost-user-blk server for an image's flat disk.
//!
//! This process accepts VMMs and talks to the daemon. Each VMM gets a confined [`worker`] process,
//! which alone sees the guest's memory. It reads cached pages itself, and asks the daemon for the rest.

mod confine;
mod device;
mod inflight;
pub mod request;
mod ring;
mod upstream;
pub mod worker;

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use lazuli_client::OpenImage;
use lazuli_engine::disk::wire::Purpose;
use lazuli_engine::socket;
use lazuli_protocol::Mount;
use lazuli_protocol::Transport;
use lazuli_protocol::listener::bind;
use lazuli_protocol::program::own_command;
use lazuli_runner::{CaughtSignals, ENDING};
use parking_lot::Mutex;

/// The hidden subcommand that runs [`worker::work`].
pub const WORKER: &str = "blk-worker";
const MAX_COMPLAINT_SIZE: u64 = 1024;

/// Why a disk cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {}", .0.display())]
    Listen(PathBuf, #[source] io::Error),
    #[error("cannot run the process that serves the disk")]
    Spawn(#[source] io::Error),
    #[error("the process that serves the disk ended with {0}: {1}")]
    Worker(ExitStatus, String),
    #[error(transparent)]
    Service(#[from] lazuli_client::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Holds an image open, and opens it again if the daemon is replaced.
pub struct Server {
    image: Mutex<OpenImage>,
    listing: Mount,
}

impl Server {
    /// Serves `image`, which `lazuli status` then lists under `place`.
    pub fn new(image: OpenImage, place: PathBuf) -> Result<Self> {
        let listing = Mount {
            path: place,
            transport: Transport::Blk,
            reason: "a guest mounts the flat disk".into(),
            device: format!("blk:{}", std::process::id()),
            private: false,
        };
        let server = Self { image: image.into(), listing };
        // An image that makes no disk is refused before a VMM waits for it.
        Ok(server.disk_socket().map(|_| server)?)
    }

    fn disk_socket(&self) -> lazuli_client::Result<UnixStream> {
        self.image.lock().retry_after_restart(|image| {
            let disk_socket = image.new_disk_socket(Purpose::Disk)?;
            image.mounted(self.listing.clone()).map(|()| disk_socket)
        })
    }

    /// Serves one VMM until it has left. `warn` hears why the guest gets read errors.
    pub fn serve(&self, vmm: UnixStream, warn: impl Fn(Error)) -> Result<()> {
        let (mut control, theirs) = UnixStream::pair().map_err(Error::Spawn)?;
        let mut command = own_command();
        command.arg(WORKER).env_clear().process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut worker = command.spawn().map_err(Error::Spawn)?;
        drop(command);

        // If any of this fails the worker is gone, and its status says why.
        let mut said = socket::send_fd(&control, vmm);
        while said.and_then(|()| control.read_exact(&mut [0])).is_ok() {
            said = match self.disk_socket() {
                Ok(disk_socket) => socket::send_fd(&control, disk_socket),
                Err(error) => {
                    warn(error.into());
                    control.write_all(&[0])
                }
            };
        }
        drop(control);
        let pipe = worker.stderr.take().map(|pipe| pipe.take(MAX_COMPLAINT_SIZE));
        let complaint = pipe.and_then(|pipe| io::read_to_string(pipe).ok()).unwrap_or_default();
        match worker.wait().map_err(Error::Spawn)? {
            status if status.success() => Ok(()),
            status => Err(Error::Worker(status, complaint.trim().into())),
        }
    }

    /// Serves every VMM that connects to `path`, until a signal. Workers end with this process.
    pub fn listen(self, path: &Path, warn: fn(Error)) -> Result<()> {
        let failed = |error| Error::Listen(path.into(), error);
        let server = Arc::new(self);
        let mut signals = CaughtSignals::new().map_err(failed)?;
        let listener = bind(path).map_err(failed)?;
        let name = path.to_owned();
        thread::spawn(move || {
            for vmm in listener.incoming() {
                let server = server.clone();
                let serve = |vmm| move || server.serve(vmm, warn).unwrap_or_else(warn);
                if let Err(error) = vmm.and_then(|vmm| thread::Builder::new().spawn(serve(vmm))) {
                    warn(Error::Listen(name.clone(), error));
                    thread::sleep(Duration::from_millis(100));
                }
            }
        });
        signals.0.forever().find(|signal| ENDING.contains(signal));
        fs::remove_file(path).map_err(failed)
    }
}
