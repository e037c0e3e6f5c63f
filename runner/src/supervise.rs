//! Starts runc and follows the container until it ends.

use std::fs::{self, File};
use std::io::{self, PipeWriter};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::bundle::Bundle;
use super::signals::{self, CaughtSignals};
use super::{Error, Outcome, Result, Until, output, sys};

const PORT_INTERVAL: Duration = Duration::from_millis(10);
/// runc writes the PID file just after the command starts, which may have printed by then.
const PID_FILE_DELAY: Duration = Duration::from_millis(500);

enum Event {
    Started(Runc),
    Signal(i32),
    LineSeen,
    Ended,
}

struct Runc {
    pid: Pid,
    handle: OwnedFd,
}

/// Runs the bundle's container until it exits, a signal ends it, or `until` is met.
pub fn run(bundle: &Bundle, until: &Until, caught: &mut CaughtSignals) -> Result<Outcome> {
    if let Some(port) = until.port.filter(|&port| is_open(port)) {
        return Err(Error::PortInUse(port));
    }
    let (sender, events) = mpsc::channel();
    let sender = &sender;
    let (status, imposed) = thread::scope(|scope| {
        let mut pipes = None;
        if let Some(line) = &until.line {
            let out = io::pipe().map_err(Error::Runc)?;
            let err = io::pipe().map_err(Error::Runc)?;
            let found = || drop(sender.send(Event::LineSeen));
            scope.spawn(move || output::watch(out.0, io::stdout(), line.as_bytes(), found));
            scope.spawn(move || output::watch(err.0, io::stderr(), line.as_bytes(), found));
            pipes = Some((out.1, err.1));
        }
        let stop_catching = caught.0.handle();
        scope.spawn(|| caught.0.forever().for_each(|s| drop(sender.send(Event::Signal(s)))));
        let host = scope.spawn(|| {
            let status = host_runc(bundle, pipes, sender);
            drop(sender.send(Event::Ended));
            status
        });
        let imposed = follow(bundle, until, &events);
        stop_catching.close();
        let status = host.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok::<_, Error>((status, imposed))
    })?;

    if status.signal().is_some() {
        bundle.delete_container();
    }
    // The line counts even if the command was quicker to exit than we were to read it.
    let seen = events.try_iter().any(|event| matches!(event, Event::LineSeen));
    Ok(imposed.unwrap_or_else(|| if seen { Outcome::Stopped } else { exited(bundle, status) }))
}

/// Runs runc to its end. It needs a thread of its own, which it leaves unfit for anything else.
fn host_runc(
    bundle: &Bundle,
    pipes: Option<(PipeWriter, PipeWriter)>,
    events: &Sender<Event>,
) -> Result<ExitStatus> {
    sys::enter_mount_namespace().map_err(Error::Namespace)?;
    bundle.mount_overlay()?;
    let mut command = bundle.runc_run();
    if let Some((out, err)) = pipes {
        command.stdout(out).stderr(err);
    }
    let mut child = sys::spawn_as_init(&mut command).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::NoRunc,
        _ => Error::Runc(error),
    })?;
    let pid = Pid::from_child(&child);
    let handle = pidfd_open(pid, PidfdFlags::empty()).map_err(|e| Error::Runc(e.into()))?;
    drop(events.send(Event::Started(Runc { pid, handle })));
    let status = child.wait().map_err(Error::Runc)?;
    // The namespace outlives a join of this thread by a moment, and would keep the image busy.
    unmount(bundle.rootfs(), UnmountFlags::DETACH).map_err(|e| Error::Runc(e.into()))?;
    Ok(status)
}

/// Returns once runc has ended, with the outcome if we were the ones to end it.
fn follow(bundle: &Bundle, until: &Until, events: &Receiver<Event>) -> Option<Outcome> {
    let mut early = Vec::new();
    let runc = loop {
        match events.recv().ok()? {
            Event::Started(runc) => break runc,
            Event::Ended => return early.iter().find_map(stopped_by_line),
            event => early.push(event),
        }
    };
    let started = Instant::now();
    let outcome = loop {
        let left = until.time.map_or(Duration::MAX, |time| time.saturating_sub(started.elapsed()));
        let wait = if until.port.is_some() { left.min(PORT_INTERVAL) } else { left };
        match early.pop().or_else(|| events.recv_timeout(wait).ok()) {
            Some(Event::Ended) => return None,
            Some(Event::LineSeen) => break Outcome::Stopped,
            Some(Event::Signal(signal)) if runc.would_drop(bundle, signal) => {
                break Outcome::Exited(128 + signal as u8);
            }
            Some(Event::Signal(signal)) => runc.forward(signal),
            _ if left.is_zero() || until.port.is_some_and(is_open) => break Outcome::Stopped,
            _ => {}
        }
    };
    runc.kill_container(bundle);
    events.iter().find(|event| matches!(event, Event::Ended));
    Some(outcome)
}

fn stopped_by_line(event: &Event) -> Option<Outcome> {
    matches!(event, Event::LineSeen).then_some(Outcome::Stopped)
}

impl Runc {
    /// The /proc folder of the container's first process, once there is one.
    fn container(&self, bundle: &Bundle) -> Option<PathBuf> {
        let asked = Instant::now();
        while !bundle.pid_file().exists() && asked.elapsed() < PID_FILE_DELAY {
            thread::sleep(Duration::from_millis(1));
        }
        let pid: u32 = fs::read_to_string(bundle.pid_file()).ok()?.parse().ok()?;
        Some(format!("/proc/{}/root/proc/{pid}", self.pid.as_raw_nonzero()).into())
    }

    /// Whether a request to end would be lost on the container.
    fn would_drop(&self, bundle: &Bundle, signal: i32) -> bool {
        signals::ENDING.contains(&signal)
            && !self.container(bundle).is_some_and(|first| signals::is_expected(&first, signal))
    }

    fn forward(&self, signal: i32) {
        if let Some(signal) = Signal::from_named_raw(signal) {
            // It fails only if runc has just ended.
            let _ = pidfd_send_signal(&self.handle, signal);
        }
    }

    /// Kills the container, and spares runc if it can. That then passes on the last output and
    /// restores the terminal.
    fn kill_container(&self, bundle: &Bundle) {
        match self.container(bundle).map(File::open) {
            Some(Ok(first)) => _ = pidfd_send_signal(first, Signal::KILL),
            Some(Err(_)) => {}
            None => self.forward(libc::SIGKILL),
        }
    }
}

fn is_open(port: u16) -> bool {
    [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]
        .into_iter()
        .any(|address| TcpStream::connect_timeout(&(address, port).into(), PORT_INTERVAL).is_ok())
}

fn exited(bundle: &Bundle, status: ExitStatus) -> Outcome {
    let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
    if code != 1 || bundle.pid_file().exists() {
        return Outcome::Exited(code as u8);
    }
    let log = fs::read_to_string(bundle.log_file()).unwrap_or_default();
    Outcome::Exited(match log.split_once(" exec: ") {
        Some((_, why)) if why.contains("not found") || why.contains("no such file") => 127,
        Some(_) => 126,
        None => 125,
    })
}
