//! The commands that make start-up packs: optimize and trace.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::DecimalBytes;
use lazuli_client::OpenImage;
use lazuli_client::mount;
use lazuli_converter::{Frames, add_pack, add_pack_to_companion};
use lazuli_engine::Prefetch;
use lazuli_rafs::Trace;
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_registry::{Client, Reference};
use lazuli_runner::{Outcome, Settings, Until};

use crate::args::{ImageArgs, ReportArgs};
use crate::progress::Progress;

const MAX_TRACE_SIZE: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Optimize {
    /// Use what `lazuli trace` wrote instead of running the image; may be repeated
    #[arg(long = "trace", value_name = "FILE", conflicts_with_all = ["Until", "Settings"])]
    traces: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    image: ImageArgs,
    /// The name of the optimized image [default: add the pack to the image's companion]
    dst: Option<Reference>,
    #[command(
        flatten,
        next_help_heading = "When to stop recording [default: when the command exits]"
    )]
    until: Until,
    #[command(flatten, next_help_heading = "Container options")]
    settings: Settings,
}

impl Optimize {
    pub fn run(mut self) -> Result<()> {
        // A recording is a mount, but nobody wants a pipeline to wait through an outage.
        let deadline = self.image.registry.options()?.deadline();
        self.image.registry.deadline = Some(deadline.as_secs());
        let client = Client::new(self.image.registry.options()?);
        let source = client.open(&self.image.image)?;
        let named = self.dst.as_ref().map(|name| client.create(name)).transpose()?;
        let mut image = self.image.open(if self.traces.is_empty() {
            Prefetch::Auto
        } else {
            Prefetch::None
        })?;
        let companion = image.info.companion.as_ref().and_then(Reference::digest).cloned();
        let name = &self.image.image;
        let destination = match (named, &companion) {
            (Some(named), None) => named,
            (None, Some(_)) => {
                let prefix = self.image.companions.required_prefix()?;
                client.create(&prefix.companion_of(name, &image.info.digest.parse()?)?)?
            }
            (None, None) => bail!("{name} is a RAFS image, so name the optimized image after it"),
            (Some(_), Some(_)) => {
                bail!(
                    "{name} is an ordinary image, whose pack goes to its companion; leave out DST"
                )
            }
        };
        let recorded = self.traces.is_empty().then(|| self.record(&mut image)).transpose()?;
        let image = lazuli_reader::Image::over(Box::new(image))?;
        let bootstrap = image.bootstrap();
        let mut runs = recorded.map_or(Ok(Vec::new()), |trace| trace.to_runs(bootstrap))?;
        for path in &self.traces {
            let read = || anyhow::Ok(read_trace(path)?.to_runs(bootstrap)?);
            runs.extend(
                read().with_context(|| format!("cannot use the trace {}", path.display()))?,
            );
        }
        let runs = lazuli_converter::arrange(runs);
        ensure!(!runs.is_empty(), "the trace names no page of {}", self.image.image);

        let bar = Progress::new("packing");
        bar.expect(runs.iter().map(|run| u64::from(run.pages.get()) * BLOCK_SIZE).sum());
        for run in &runs {
            image.entry(run.nid.get().into())?.prefetch(run.bytes());
        }
        let read = |nid, offset, buffer: &mut [u8]| {
            image.entry(nid).map_err(std::io::Error::other)?.read_at(buffer, offset).map(drop)
        };
        let frames = Frames::compress(runs, read, |bytes| bar.advance(bytes))
            .context("cannot make the pack")?;
        let digest = image.digest();
        let report = tokio::runtime::Runtime::new()?.block_on(async {
            match &companion {
                Some(recorded) => add_pack_to_companion(&destination, recorded, frames).await,
                None => add_pack(&source, &digest, frames, &destination).await,
            }
        })?;
        drop(bar);
        let stored = DecimalBytes(report.pack.size);
        let bytes = DecimalBytes(report.pages * BLOCK_SIZE);
        self.report.print(&report, |out| {
            let name = destination.reference();
            writeln!(out, "{name} ({}) has a pack of {stored} for {bytes}", report.digest)
        })
    }

    fn record(&self, image: &mut OpenImage) -> Result<Trace> {
        // Standard output is the report's, so the container's goes to standard error.
        let stdout = std::io::stdout().as_fd().try_clone_to_owned()?;
        rustix::stdio::dup2_stdout(std::io::stderr())?;
        let options = mount::Options { record: true, ..mount::Options::default() };
        let outcome = lazuli_runner::run_image(
            image,
            &self.image.cache.folder,
            options,
            &self.settings,
            &self.until,
        );
        rustix::stdio::dup2_stdout(stdout)?;
        match outcome? {
            Outcome::Exited(code @ 1..) => {
                bail!("the command failed with exit code {code}, so no pack was made")
            }
            Outcome::Exited(0) | Outcome::Stopped => Ok(image.trace(false)?),
        }
    }
}

fn read_trace(path: &Path) -> Result<Trace> {
    let text =
        std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MAX_TRACE_SIZE))?;
    ensure!(
        (text.len() as u64) < MAX_TRACE_SIZE,
        "it is larger than the limit of {MAX_TRACE_SIZE} bytes"
    );
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    image: ImageArgs,
    /// Where to write the trace
    file: PathBuf,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let trace = self.image.open(Prefetch::None)?.trace(true)?;
        ensure!(
            !trace.runs.is_empty(),
            "nothing of {} was read through this cache; run it first",
            self.image.image
        );
        std::fs::write(&self.file, serde_json::to_vec(&trace)?)
            .with_context(|| format!("cannot write {}", self.file.display()))
    }
}
