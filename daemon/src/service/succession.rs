//! Handing a running daemon over to another binary or process.
//!
//! To the kernel this is a crash: the keeper holds all that matters, and the successor answers what
//! was in flight. If the successor fails before it serves, the keeper brings the old version back.

use std::convert::Infallible;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use lazuli_engine::cache::Cache;
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::runtime::Handle;

use super::launch::Launch;
use super::{Daemon, Error};
use crate::keeper::Keeper;
use lazuli_protocol::program::daemon_command;

/// A binary prints this if it could take over.
const CAN_TAKE_OVER: &str = "lazuli can take over\n";
const UPGRADE_CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const NO_RESTORE: &str = "fscache mounts outlive their daemon only from Linux 6.8 on";

impl Daemon {
    /// Turns this process into `binary`, and returns only if that fails. Needs a runtime's context.
    pub(super) fn upgrade(&self, binary: &Path) -> Error {
        let become_it = || {
            Handle::current().block_on(self.ask_whether_it_can_take_over(binary))?;
            self.prepare_to_leave()?;
            tracing::info!("upgrading to {}", binary.display());
            become_binary(&self.keeper, &self.folder, binary)
        };
        let Err(error) = become_it();
        Error::Upgrade(binary.into(), error)
    }

    /// Exits in favour of the process `pid`, and returns only if that fails.
    pub(super) fn hand_over(&self, pid: u32, socket: OwnedFd) -> Error {
        if self.launch.is_in_foreground() {
            return Error::Busy(self.folder.clone());
        }
        tracing::info!("handing over to process {pid}");
        let leave = || self.keeper.hand_over(pid, socket, || std::process::exit(0));
        Error::Start(self.folder.clone(), self.prepare_to_leave().err().unwrap_or_else(leave))
    }

    fn prepare_to_leave(&self) -> io::Result<()> {
        if self.fscache.would_lose_mounts() {
            return Err(io::Error::other(NO_RESTORE));
        }
        // What is not synced is only fetched again.
        _ = self.engine.cache.flush();
        self.quarantine.note_orderly_exit();
        Ok(())
    }

    async fn ask_whether_it_can_take_over(&self, binary: &Path) -> io::Result<()> {
        let launch = lazuli_engine::sys::memory_file()?;
        std::os::unix::fs::FileExt::write_all_at(&launch, &serde_json::to_vec(&self.launch)?, 0)?;
        let mut command =
            tokio::process::Command::from(daemon_command(binary, &self.folder, "--rehearse"));
        command.stdin(launch).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let output =
            tokio::time::timeout(UPGRADE_CHECK_TIMEOUT, command.spawn()?.wait_with_output());
        let output = output.await.map_err(|_| io::Error::other("it does not answer"))??;
        let complaint = String::from_utf8_lossy(&output.stderr);
        match complaint.lines().next() {
            _ if output.stdout == CAN_TAKE_OVER.as_bytes() => Ok(()),
            Some(line) => Err(io::Error::other(line.trim_start_matches("lazuli: ").to_owned())),
            None => {
                Err(io::Error::other(format!("it is no Lazuli, or crashed ({})", output.status)))
            }
        }
    }
}

/// Executes `binary` as the next daemon. The pid stays, so a supervisor sees no change.
pub(super) fn become_binary(
    keeper: &Arc<Keeper>,
    cache: &Path,
    binary: &Path,
) -> io::Result<Infallible> {
    let (ours, keepers) = UnixStream::pair()?;
    let mut command = daemon_command(binary, cache, "--resume");
    command.stdin(OwnedFd::from(ours));
    Err(keeper.hand_over(std::process::id(), keepers, || command.exec()))
}

/// Says whether this binary could take over. It reads the running daemon's [`Launch`], and changes
/// nothing.
pub(super) fn check_upgrade(cache: &Path) -> io::Result<()> {
    serde_json::from_reader::<_, Launch>(io::stdin().lock())?.check()?;
    Cache::check_version(cache).map_err(io::Error::other)?;
    io::stdout().write_all(CAN_TAKE_OVER.as_bytes())
}

/// Waits for the children that this process had as the earlier binary.
pub(super) fn adopt_children() -> io::Result<()> {
    let listed = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    for pid in listed.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        std::thread::Builder::new().spawn(move || waitpid(Some(pid), WaitOptions::empty()))?;
    }
    Ok(())
}
