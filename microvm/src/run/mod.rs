//! Runs a command from an image in QEMU. The guest gets the image and a scratch disk, and its first
//! process is this very program.

pub mod init;
mod initramfs;
mod port;
mod qemu;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;

use lazuli_client::OpenImage;
use lazuli_runner::{CaughtSignals, ENDING, Settings};

use self::port::{Job, Kind, Port};
pub use self::qemu::Machine;
use crate::{blk, scratch};

const SCRATCH_SIZE: u64 = 16 << 30;

/// Why a microVM cannot be run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--vm works only on x86-64 hosts; use `lazuli blk` with a VMM of your choice")]
    Architecture,
    #[error("cannot use {}", .0.display())]
    File(PathBuf, #[source] io::Error),
    #[error("cannot prepare the guest")]
    Prepare(#[from] io::Error),
    #[error("cannot run qemu-system-x86_64 (Debian and Ubuntu: apt install qemu-system-x86)")]
    Qemu(#[source] io::Error),
    #[error("the value of ${0} is not UTF-8, so it cannot be passed to the guest")]
    Environment(String),
    #[error("the guest failed: {0}")]
    Guest(String),
    #[error(transparent)]
    Scratch(#[from] scratch::Error),
    #[error(transparent)]
    Blk(#[from] blk::Error),
    #[error(transparent)]
    Service(#[from] lazuli_client::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

enum Event {
    Message(Kind, Vec<u8>),
    Signal(i32),
    GuestLeft,
}

fn unusable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::File(path.into(), error)
}

/// Passes on standard input, output and signals, and returns the exit code as a shell gives it.
/// Threads that wait for input stay behind.
pub fn run(
    mut image: OpenImage,
    cache: &Path,
    machine: &Machine,
    settings: &Settings,
    warn: fn(blk::Error),
) -> Result<u8> {
    if !cfg!(target_arch = "x86_64") {
        return Err(Error::Architecture);
    }
    let job = Job::new(&mut image, settings)?;
    let scratch = match &machine.scratch {
        Some(path) => File::options().read(true).write(true).open(path).map_err(unusable(path))?,
        None => {
            let file = tempfile::tempfile_in(cache).map_err(unusable(cache))?;
            scratch::write(&file, SCRATCH_SIZE, None).map(|()| file)?
        }
    };
    let server = blk::Server::new(image, "a microVM's root".into())?;
    let (disk, guests_disk) = UnixStream::pair()?;
    let (port, guests_port) = UnixStream::pair()?;
    let mut signals = CaughtSignals::new()?;
    let guest = machine.start(&scratch, guests_disk, guests_port)?;

    // Output waits in the guest while our reader is slow.
    let (events, received) = mpsc::sync_channel(16);
    let port = Arc::new(Port::new(port.into()));
    let sender = events.clone();
    thread::spawn(move || {
        signals.0.forever().try_for_each(|signal| sender.send(Event::Signal(signal)))
    });
    let sender = events.clone();
    let listening = port.clone();
    thread::spawn(move || {
        while let Ok((kind, bytes)) = listening.receive() {
            _ = sender.send(Event::Message(kind, bytes));
        }
        sender.send(Event::GuestLeft)
    });
    let serving = thread::spawn(move || {
        server.serve(disk, warn).inspect_err(|_| _ = events.send(Event::GuestLeft))
    });

    let outcome = follow(&port, &job, &received);
    drop(received);
    let last_words = guest.stop();
    match outcome? {
        Some(code) => Ok(code),
        None => {
            serving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Err(Error::Guest(last_words))
        }
    }
}

/// Relays messages until the exit code comes. Gives `None` if the guest ends without one.
fn follow(port: &Arc<Port>, job: &Job, events: &mpsc::Receiver<Event>) -> Result<Option<u8>> {
    let mut is_started = false;
    let (credit, credits) = mpsc::sync_channel(1);
    let mut credits = Some(credits);
    for event in events {
        match event {
            Event::Message(Kind::Hello, _) => {
                _ = port.send(Kind::Job, &serde_json::to_vec(job).map_err(io::Error::from)?);
            }
            Event::Message(Kind::WantsInput, _) => {
                is_started = true;
                if let Some(credits) = credits.take() {
                    let port = port.clone();
                    thread::spawn(move || pass_input(&port, &credits));
                }
                _ = credit.try_send(());
            }
            Event::Message(kind @ (Kind::Output | Kind::Errors), bytes) => {
                let written = match kind {
                    Kind::Output => {
                        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
                    }
                    _ => io::stderr().write_all(&bytes),
                };
                if written.is_err() {
                    _ = port.send(Kind::Close, &[kind as u8]);
                }
            }
            Event::Message(Kind::Exit, code) => return Ok(code.first().copied()),
            Event::Message(Kind::Failure, why) => {
                return Err(Error::Guest(String::from_utf8_lossy(&why).into_owned()));
            }
            Event::Message(..) | Event::GuestLeft => break,
            Event::Signal(signal) if is_started => _ = port.send(Kind::Signal, &[signal as u8]),
            Event::Signal(signal) if ENDING.contains(&signal) => {
                return Ok(Some(128 + signal as u8));
            }
            Event::Signal(_) => {}
        }
    }
    Ok(None)
}

/// Sends one message for each that the guest wants, so that input which nobody reads blocks no
/// signal.
fn pass_input(port: &Port, credits: &mpsc::Receiver<()>) {
    let mut buffer = vec![0; port::CHUNK_SIZE];
    for () in credits {
        let len = io::stdin().read(&mut buffer).unwrap_or(0);
        if port.send(Kind::Input, &buffer[..len]).is_err() || len == 0 {
            return;
        }
    }
}
