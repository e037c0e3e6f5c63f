//! The commands that need Linux.

mod cache;
mod daemon;
mod doctor;
mod layers_job;
mod optimize;
mod serve;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use lazuli_client::mount::jobs;
use lazuli_client::{Client, OpenImage};
use lazuli_engine::Prefetch;
use lazuli_microvm::{blk, run};
use lazuli_protocol::{Transport, job};

use crate::args::ImageArgs;
use crate::progress::show_notices;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record a start, and add a start-up pack to an image
    Optimize(Box<optimize::Optimize>),
    /// Write what this node's starts of an image read, for `optimize --trace`
    Trace(optimize::Export),
    /// Mount an image read-only
    Mount(serve::Mount),
    /// Unmount an image
    Umount(serve::Umount),
    /// Run a container from an image
    Run(Box<serve::Run>),
    /// Serve an image to microVMs as a vhost-user-blk disk
    Blk(vm::Blk),
    /// Fetch a whole image and keep it, so that it needs no registry
    Pull(serve::Pull),
    /// Show the daemon and its mounts
    Status(serve::Status),
    /// List, prune or verify the cache, or remove a pulled image
    #[command(subcommand)]
    Cache(cache::Cache),
    /// Run the daemon in the foreground
    Daemon(daemon::Daemon),
    /// Hand the running daemon over to this binary, with no failed read
    Upgrade(daemon::Upgrade),
    /// Say which transports work here, and what to change
    Doctor(doctor::Doctor),
    #[command(name = job::COMMAND, hide = true)]
    MountJob,
    #[command(name = job::LAYERS_COMMAND, hide = true)]
    LayersJob,
    #[command(name = blk::WORKER, hide = true)]
    Worker,
    #[command(name = run::init::COMMAND, hide = true)]
    Init,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let done = match self {
            Self::Run(run) => return run.run(),
            Self::Optimize(optimize) => optimize.run(),
            Self::Trace(export) => export.run(),
            Self::Mount(mount) => mount.run(),
            Self::Umount(umount) => umount.run(),
            Self::Blk(blk) => blk.run(),
            Self::Pull(pull) => pull.run(),
            Self::Status(status) => status.run(),
            Self::Cache(cache) => cache.run(),
            Self::Daemon(daemon) => daemon.run(),
            Self::Upgrade(upgrade) => upgrade.run(),
            Self::Doctor(doctor) => doctor.run(),
            Self::MountJob => Ok(jobs::work()?),
            Self::LayersJob => layers_job::work(),
            Self::Worker => Ok(blk::worker::work()?),
            Self::Init => Ok(run::init::init()?),
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}

impl ImageArgs {
    /// In Lazuli's own store.
    pub fn open(&self, prefetch: Prefetch) -> Result<OpenImage> {
        self.open_for(prefetch, Transport::Fuse)
    }

    fn open_for(&self, prefetch: Prefetch, transport: Transport) -> Result<OpenImage> {
        let image =
            Client::connect(&self.cache.folder)?.open(self.request(prefetch)?, transport)?;
        show_notices(&image.info.notices);
        Ok(image)
    }
}
