//! The commands that serve images: mount, umount, run, pull and status.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use indicatif::DecimalBytes;
use lazuli_client::idmap::Namespace;
use lazuli_client::mount;
use lazuli_client::{Client, OpenImage};
use lazuli_engine::Prefetch;
use lazuli_protocol::{Transport, idmap};
use lazuli_runner::{Outcome, Settings, Until};

use crate::args::{CacheArgs, ImageArgs, ReportArgs};
use crate::progress::Progress;

#[derive(clap::Args)]
#[group(skip)]
struct Serving {
    /// What to fetch before it is read
    #[arg(long, value_enum, default_value_t)]
    prefetch: Prefetch,
    #[command(flatten)]
    options: mount::Options,
}

impl Serving {
    fn open(&self, image: &ImageArgs) -> Result<OpenImage> {
        image.open_for(self.prefetch, self.options.wanted())
    }
}

#[derive(clap::Args)]
pub struct Mount {
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    image: ImageArgs,
    /// An existing folder
    dir: PathBuf,
    /// Honour the image's setuid bits and file capabilities, for every user who can reach the mount
    #[arg(long)]
    suid: bool,
    #[command(flatten, next_help_heading = "Owner options")]
    ids: idmap::Arguments,
}

impl Mount {
    pub fn run(self) -> Result<()> {
        let namespace = self.ids.idmap().map(|idmap| Namespace::new(&idmap)).transpose()?;
        let setuid = if self.suid { mount::Setuid::Honoured } else { mount::Setuid::Ignored };
        let options = mount::Options { setuid, ..self.serving.options };
        let mount = mount::mount(&mut self.serving.open(&self.image)?, &self.dir, options)?;
        Ok(namespace.map_or(Ok(()), |namespace| namespace.replace(&mount.path))?)
    }
}

#[derive(clap::Args)]
pub struct Umount {
    /// Where the image is mounted
    dir: PathBuf,
    #[command(flatten)]
    cache: CacheArgs,
}

impl Umount {
    pub fn run(self) -> Result<()> {
        Ok(mount::unmount(&self.dir, &self.cache.folder)?)
    }
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    image: ImageArgs,
    #[command(flatten, next_help_heading = "Container options")]
    settings: Settings,
    #[command(flatten, next_help_heading = "MicroVM options")]
    vm: super::vm::Vm,
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        if self.vm.vm {
            return self.vm.run(&self.image, self.serving.prefetch, &self.settings);
        }
        let mut image = self.serving.open(&self.image)?;
        Ok(
            match lazuli_runner::run_image(
                &mut image,
                &self.image.cache.folder,
                self.serving.options,
                &self.settings,
                &Until::default(),
            )? {
                Outcome::Exited(code) => code.into(),
                Outcome::Stopped => ExitCode::SUCCESS,
            },
        )
    }
}

#[derive(clap::Args)]
pub struct Pull {
    /// The transport that will serve the image; fscache has a store of its own
    #[arg(long, value_enum, default_value_t)]
    transport: Transport,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    image: ImageArgs,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let mut image = self.image.open_for(Prefetch::None, self.transport)?;
        let bar = Progress::new("pulling");
        let pulled =
            image.pull_and_keep(&mut |progress| bar.set(progress.cached_bytes, progress.bytes))?;
        drop(bar);
        let name = &self.image.image;
        let digest = &image.info.digest;
        let seconds = start.elapsed().as_secs_f64();
        let report = serde_json::json!({
            "image": name, "digest": digest, "bytes": pulled.bytes, "fetched_bytes": pulled.fetched_bytes, "seconds": seconds,
        });
        let fetched = DecimalBytes(pulled.fetched_bytes);
        let bytes = DecimalBytes(pulled.bytes);
        self.report.print(&report, |out| {
            writeln!(out, "{name} is cached ({bytes}); fetched {fetched} in {seconds:.1} s")
        })
    }
}

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

impl Status {
    pub fn run(self) -> Result<()> {
        let status = Client::connect(&self.cache.folder)?.status()?;
        self.report.print(&status, |out| {
            writeln!(
                out,
                "daemon {} serves {}; mounts: {}",
                status.pid,
                self.cache.folder.display(),
                status.mounts.len()
            )?;
            super::cache::print_images(out, &status)?;
            for image in &status.set_aside {
                writeln!(out, "\n{image}")?;
            }
            for entry in &status.mounts {
                let mount = &entry.mount;
                let place = if mount.private {
                    "a container's root".into()
                } else {
                    mount.path.display().to_string()
                };
                writeln!(out, "\n{place}\n  image      {} ({})", entry.image, entry.digest)?;
                writeln!(out, "  transport  {} ({})", mount.transport, mount.reason)?;
                let Some(traffic) = &entry.traffic else {
                    writeln!(out, "  traffic    none: the daemon takes no part in this mount")?;
                    continue;
                };
                writeln!(
                    out,
                    "  cached     {} of {}",
                    DecimalBytes(traffic.counters.cached_bytes),
                    DecimalBytes(traffic.bytes)
                )?;
                writeln!(
                    out,
                    "  fetched    {} in {} requests",
                    DecimalBytes(traffic.counters.fetched_bytes),
                    traffic.counters.requests
                )?;
                writeln!(
                    out,
                    "  reads      {}, of which {} waited {} ms in all",
                    traffic.counters.reads, traffic.counters.misses, traffic.counters.waited_ms
                )?;
            }
            Ok(())
        })
    }
}
