//! The commands that serve microVMs: blk and `run --vm`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use lazuli_engine::Prefetch;
use lazuli_microvm::blk;
use lazuli_microvm::run::{self, Machine};
use lazuli_runner::Settings;

use crate::args::ImageArgs;
use crate::progress::printable;

#[derive(clap::Args)]
pub struct Blk {
    /// Where to listen for VMMs
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// What to fetch before it is read
    #[arg(long, value_enum, default_value_t)]
    prefetch: Prefetch,
    #[command(flatten)]
    image: ImageArgs,
}

#[derive(clap::Args)]
pub struct Vm {
    /// Run in a QEMU microVM, which needs no root
    #[arg(long, requires = "kernel")]
    #[arg(conflicts_with_all = ["transport", "record", "volumes", "devices", "cdi_dirs", "tty", "uidmap", "gidmap"])]
    pub vm: bool,
    #[command(flatten)]
    machine: Machine,
}

fn warn(error: blk::Error) {
    eprintln!("lazuli: {}", printable(&format!("{:#}", anyhow::Error::new(error))));
}

impl Blk {
    pub fn run(self) -> Result<()> {
        let image = self.image.open(self.prefetch)?;
        let place = std::path::absolute(&self.socket)?;
        Ok(blk::Server::new(image, place)?.listen(&self.socket, warn)?)
    }
}

impl Vm {
    pub fn run(
        &self,
        image: &ImageArgs,
        prefetch: Prefetch,
        settings: &Settings,
    ) -> Result<ExitCode> {
        let opened = image.open(prefetch)?;
        let cache = &image.cache.folder;
        Ok(run::run(opened, cache, &self.machine, settings, warn)?.into())
    }
}
