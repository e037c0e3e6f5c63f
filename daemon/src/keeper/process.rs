//! The keeper's own life: it follows the daemon's table, and gives it to the next daemon.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use lazuli_engine::socket;
use rustix::process::{Pid, Signal, kill_process};

use super::table::{self, Message};
use lazuli_protocol::program::{OWN, daemon_command};

/// After this many daemons in a row that fail at once, readers get errors rather than wait.
const MAX_QUICK_FAILURES: usize = 10;
const QUICK: Duration = Duration::from_secs(1);
const FAILURE_PAUSE: Duration = Duration::from_millis(100);
/// A successor dismisses this keeper once it serves. One that is silent for this long is killed.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs as the keeper until a daemon dismisses it. Standard input is the socket to the daemon.
pub fn keep(cache: &Path) -> io::Result<()> {
    _ = rustix::process::setsid();
    let mut socket = table::take_standard_input()?;
    // A daemon could not continue from half a table.
    let Ok((mut table, ..)) = table::receive_all(&socket) else { return Ok(()) };
    let mut child = None::<(Child, Instant)>;
    let mut quick_failures = 0;
    let mut successor = None;
    let mut on_trial = None;
    loop {
        match table::receive_changes(&socket, &mut table) {
            Ok(Message::Leave) => return Ok(()),
            Ok(Message::Successor(pid)) => {
                successor = socket::receive_fd(&socket).ok().map(|next| (next, pid));
            }
            Ok(mark) => _ = socket::send(&socket, &mark),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                _ = on_trial.take().map(|pid| kill_process(pid, Signal::KILL));
            }
            Err(_) => {
                let to_successor = successor.is_some();
                socket = match successor.take() {
                    Some((next, pid)) => {
                        on_trial = Pid::from_raw(pid.cast_signed());
                        let next = UnixStream::from(next);
                        next.set_read_timeout(Some(SUCCESSOR_TIMEOUT)).map(|()| next)?
                    }
                    None => {
                        if let Some((mut child, started)) = child.take() {
                            let failed = child.wait()?.signal() != Some(libc::SIGKILL);
                            let is_quick = failed && started.elapsed() < QUICK;
                            quick_failures = if is_quick { quick_failures + 1 } else { 0 };
                        }
                        if quick_failures == MAX_QUICK_FAILURES {
                            return Err(io::Error::other("it fails again at each restart"));
                        }
                        std::thread::sleep(FAILURE_PAUSE * quick_failures as u32);
                        tracing::warn!("the daemon is gone; starting another");
                        let (next, daemon) = spawn(cache, "--resume")?;
                        child = Some((daemon, Instant::now()));
                        next
                    }
                };
                table::send_all(&socket, &table);
                table::send_complete(&socket, to_successor);
            }
        }
    }
}

/// Starts a daemon or a keeper, with a socket to it.
pub(super) fn spawn(cache: &Path, role: &str) -> io::Result<(UnixStream, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = daemon_command(OWN, cache, role);
    Ok((ours, command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?))
}
