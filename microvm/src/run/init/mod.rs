//! The guest's first process: joins the two disks, runs the job, and passes on what it says.

mod system;

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use lazuli_client::mount;
use lazuli_engine::describe;
use oci_spec::runtime::Process;
use rustix::process::{Gid, Pid, Signal, Uid, WaitOptions};

use super::port::{CHUNK_SIZE, Job, Kind, Port};

/// The hidden subcommand that runs [`init`].
pub const COMMAND: &str = "vm-init";
pub(super) const MODULE_PREFIX: &str = "module";

/// Why the guest cannot run its job.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this command is the first process of a guest of `lazuli run --vm`")]
    NotInit,
    #[error(
        "cannot load the kernel module in place {0}; it must match the kernel and follow those it needs"
    )]
    Module(usize, #[source] io::Error),
    #[error("there is no {0}; the kernel needs {1}, built in or from --module")]
    Device(&'static str, &'static str),
    #[error("cannot mount {0}")]
    Mount(&'static str, #[source] io::Error),
    #[error("cannot set up the guest")]
    System(#[from] io::Error),
    #[error("the image's config is malformed")]
    Config(#[from] serde_json::Error),
    #[error(transparent)]
    Container(#[from] lazuli_runner::Error),
}

type Result<T> = std::result::Result<T, Error>;

/// Runs the job. It returns only with an error that the host could not be told; otherwise the host
/// cuts the power.
pub fn init() -> Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(Error::NotInit);
    }
    let port = Arc::new(Port::new(system::open_port()?));
    port.send(Kind::Hello, &[])?;
    match run(&port) {
        Ok(code) => port.send(Kind::Exit, &[code])?,
        Err(error) => port.send(Kind::Failure, describe(&error).as_bytes())?,
    }
    loop {
        thread::park();
    }
}

fn run(port: &Arc<Port>) -> Result<u8> {
    let mut job: Job = serde_json::from_slice(&port.receive()?.1)?;
    let scratch = system::enter_image()?;
    // Otherwise the kernel reads around each page that the command touches, and misses the pack.
    job.pack.take().iter().for_each(|pack| mount::warm(Path::new("/"), pack));
    let config = serde_json::from_str(&job.config)?;
    let process = lazuli_runner::process(Path::new("/"), &config, &job.into_settings())?;
    std::fs::create_dir_all(process.cwd())?;
    let code = match thread::scope(|scope| scope.spawn(|| spawn(&process)).join()) {
        Ok(Ok(child)) => supervise(port, child)?,
        Ok(Err(error)) => {
            let program = process.args().iter().flatten().next().map_or("", String::as_str);
            port.send(
                Kind::Errors,
                format!("lazuli: cannot run {program:?}: {error}\n").as_bytes(),
            )?;
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }
        Err(panic) => std::panic::resume_unwind(panic),
    };
    system::close(&scratch)?;
    Ok(code)
}

/// Starts the command, and leaves the calling thread with the user's identity.
fn spawn(process: &Process) -> io::Result<Child> {
    let user = process.user();
    let groups: Vec<_> =
        user.additional_gids().iter().flatten().map(|&gid| Gid::from_raw(gid)).collect();
    rustix::thread::set_thread_groups(&groups)?;
    rustix::thread::set_thread_gid(Gid::from_raw(user.gid()))?;
    rustix::thread::set_thread_uid(Uid::from_raw(user.uid()))?;
    let mut arguments = process.args().iter().flatten();
    let mut command = Command::new(arguments.next().ok_or(io::ErrorKind::InvalidInput)?);
    let variables = process.env().iter().flatten().filter_map(|text| text.split_once('='));
    command.args(arguments).env_clear().env("HOME", "/").envs(variables).current_dir(process.cwd());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
}

/// Returns the command's exit code, once every process is gone and its output has been passed on.
fn supervise(port: &Arc<Port>, mut child: Child) -> io::Result<u8> {
    let pid = Pid::from_child(&child);
    let closed = Arc::new(AtomicU8::new(0));
    port.send(Kind::WantsInput, &[])?;
    let (input, chunks) = mpsc::channel();
    let asking = port.clone();
    let stdin = child.stdin.take();
    thread::spawn(move || stdin.map(|stdin| feed(&asking, stdin, &chunks)));
    let listening = port.clone();
    let closing = closed.clone();
    thread::spawn(move || {
        while let Ok((kind, bytes)) = listening.receive() {
            match (kind, &bytes[..]) {
                (Kind::Signal, &[signal]) => {
                    let signal = Signal::from_named_raw(signal.into());
                    _ = signal.map(|signal| rustix::process::kill_process(pid, signal));
                }
                (Kind::Close, &[kind]) => _ = closing.fetch_or(1 << kind, Ordering::Relaxed),
                _ => _ = input.send(bytes),
            }
        }
    });
    let pipes = [
        (Kind::Output, child.stdout.take().map(OwnedFd::from)),
        (Kind::Errors, child.stderr.take().map(OwnedFd::from)),
    ];
    thread::scope(|scope| {
        for (kind, pipe) in pipes {
            let is_open = |kind| closed.load(Ordering::Relaxed) & 1 << kind as u8 == 0;
            scope.spawn(move || pipe.map(|pipe| drain(port, kind, pipe.into(), is_open)));
        }
        let mut code = 0;
        while let Ok(Some((ended, status))) = rustix::process::wait(WaitOptions::empty()) {
            if ended == pid {
                code = status
                    .exit_status()
                    .or(status.terminating_signal().map(|s| 128 + s))
                    .unwrap_or(1);
                // The group of process 1 stands for every other process.
                _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
            }
        }
        Ok(code as u8)
    })
}

fn feed(port: &Port, mut stdin: ChildStdin, chunks: &mpsc::Receiver<Vec<u8>>) -> io::Result<()> {
    for chunk in chunks.iter().take_while(|chunk| !chunk.is_empty()) {
        stdin.write_all(&chunk)?;
        port.send(Kind::WantsInput, &[])?;
    }
    Ok(())
}

fn drain(
    port: &Port,
    kind: Kind,
    mut pipe: io::PipeReader,
    is_open: impl Fn(Kind) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_SIZE];
    while let len @ 1.. = pipe.read(&mut buffer)?
        && is_open(kind)
    {
        port.send(kind, &buffer[..len])?;
    }
    Ok(())
}
