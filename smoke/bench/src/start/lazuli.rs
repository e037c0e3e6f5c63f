//! Lazuli, through its command line. The start of its daemon counts.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{Sample, Trial};
use crate::catalog::Contender;
use crate::companion::Companions;
use crate::process::{Running, Usage, output};
use crate::rig::Rig;
use crate::subject::{OPTIMIZED, PLAIN, reference, tag};

const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

pub(super) fn start(trial: &Trial) -> Result<Sample> {
    let mut run = trial.rig.lazuli();
    run.args(["run", &trial.image()]);
    time(trial, run)
}

/// The image and its companion come over the same link, from the registry whose folder is `dir`.
pub(super) fn start_with_companion(trial: &Trial, dir: &Path) -> Result<Sample> {
    let registry = trial.link.address();
    let companions = Companions { dir, registry, prefix: tag(trial.contender) };
    time(trial, companions.command(trial.rig, "run", registry)?)
}

fn time(trial: &Trial, mut run: Command) -> Result<Sample> {
    let cache = trial.work.join("cache");
    run.arg("--cache").arg(&cache);
    if trial.contender == Contender::LazuliNone {
        run.args(["--prefetch", "none"]);
    }
    let started = Instant::now();
    let container = Running::until_ready(run.arg("--").args(trial.command), trial.work)?;
    let (seconds, traffic) = (started.elapsed().as_secs_f64(), trial.link.take_stats());
    let (pid, daemon) = find_daemon(trial.rig, &cache)?.context("the daemon has gone already")?;
    let usage = Usage::of(pid);
    let finished = container.finish();
    stop(&daemon)?;
    finished?;
    Ok(Sample { seconds, traffic, daemon: Some(usage?) })
}

pub fn optimize(rig: &Rig, registry: SocketAddr, work: &Path) -> Result<()> {
    let images = [PLAIN, OPTIMIZED].map(|tag| reference(registry, tag));
    make_pack(rig, rig.lazuli().arg("optimize").args(images), work)
}

/// Runs a `lazuli optimize` command with a cache in `work`.
pub fn make_pack(rig: &Rig, optimize: &mut Command, work: &Path) -> Result<()> {
    let cache = work.join("cache");
    output(optimize.arg("--cache").arg(&cache))?;
    // By now the daemon may have left by itself.
    find_daemon(rig, &cache).ok().flatten().map_or(Ok(()), |(_, daemon)| stop(&daemon))
}

fn find_daemon(rig: &Rig, cache: &Path) -> Result<Option<(u32, OwnedFd)>> {
    let status = output(rig.lazuli().args(["status", "--json", "--cache"]).arg(cache))?;
    let status: serde_json::Value = serde_json::from_slice(&status)?;
    Ok(status["pid"].as_u64().and_then(|pid| {
        let handle = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        Some((pid as u32, handle))
    }))
}

/// Its background fetches must not run into the next measurement.
fn stop(daemon: &OwnedFd) -> Result<()> {
    _ = pidfd_send_signal(daemon, Signal::TERM);
    let ended = poll(&mut [PollFd::new(daemon, PollFlags::IN)], Some(&EXIT_TIMEOUT))?;
    ensure!(ended > 0, "the daemon did not exit");
    Ok(())
}
