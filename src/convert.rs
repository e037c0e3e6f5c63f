//! The commands that make images: convert and build.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use indicatif::DecimalBytes;
use lazuli_converter::{Options, Progress as Event, Publish, Report};
use lazuli_registry::oci::Platform;
use lazuli_registry::{Client, Reference, parse_platform};
use tokio::runtime::Runtime;

use crate::args::{RegistryArgs, ReportArgs};
use crate::progress::{Progress, downloads, printable, show_notices};

#[derive(clap::Args)]
pub struct Convert {
    /// An ordinary OCI or Docker image, or an index of several
    #[arg(value_name = "SRC")]
    source: Reference,
    /// Convert only these platforms [default: all]
    #[arg(long, value_name = "OS/ARCH", value_delimiter = ',', value_parser = parse_platform)]
    platform: Vec<Platform>,
    /// Write OCI media types even if the source has Docker's
    #[arg(long)]
    oci: bool,
    /// Store only an index, and read files from the source's gzip layers
    #[arg(long, conflicts_with = "base")]
    index_only: bool,
    /// Make DST an index of the original and the converted images
    #[arg(long, conflicts_with = "referrer")]
    merge: bool,
    /// Make DST the original, and attach the converted images to it as OCI referrers
    #[arg(long)]
    referrer: bool,
    /// Also reuse the layers converted into this repository, and so trust all who can push to it
    #[arg(long, value_name = "REPO")]
    reuse_from: Vec<Reference>,
    /// Convert every layer, and leave no lazuli-* tags for later runs to reuse
    #[arg(long, conflicts_with = "reuse_from")]
    no_reuse: bool,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(clap::Args)]
pub struct Build {
    /// The folder that becomes the image's root
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Label the image with this platform [default: this machine's]
    #[arg(long, value_name = "OS/ARCH", value_parser = parse_platform)]
    platform: Option<Platform>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(clap::Args)]
struct OutputArgs {
    /// Where the new image goes
    #[arg(value_name = "DST")]
    destination: Reference,
    /// Store only the chunks that this converted image lacks
    #[arg(long, value_name = "IMAGE")]
    base: Option<Reference>,
    /// The unit of fetching and deduplication, a power of two from 4 to 16384
    #[arg(long, value_name = "KIB", default_value_t = lazuli_builder::DEFAULT_CHUNK_SIZE >> 10)]
    #[arg(value_parser = clap::value_parser!(u32).range(4..=16384))]
    chunk_size: u32,
    /// How many threads compress [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<u8>>,
    /// A path for stock nydusd to prefetch; repeat it, most urgent first
    #[arg(long, value_name = "PATH", default_value = "/")]
    nydus_prefetch: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    registry: RegistryArgs,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let Self { source, output, .. } = &self;
        output.make(async |client, options| {
            let others = self.reuse_from.iter().map(|repository| client.open(repository));
            let options = Options {
                platforms: self.platform.clone(),
                oci: self.oci,
                index_only: self.index_only,
                publish: match (self.merge, self.referrer) {
                    (true, _) => Publish::Merged,
                    (_, true) => Publish::Referrer,
                    _ => Publish::Alone,
                },
                reuse_from: others.collect::<Result<_, _>>()?,
                no_reuse: self.no_reuse,
                ..options
            };
            let source = client.open(source)?;
            let destination = client.create(&output.destination)?;
            let show = downloads("converting");
            Ok(lazuli_converter::convert(&source, &destination, &options, &show).await?)
        })
    }
}

impl Build {
    pub fn run(self) -> Result<()> {
        let Self { folder, platform, output } = self;
        output.make(async |client, options| {
            let options = Options { platforms: Vec::from_iter(platform), ..options };
            let destination = client.create(&output.destination)?;
            let progress = Progress::new("building");
            let show = |event| {
                if let Event::Uploaded(bytes) = event {
                    progress.advance(bytes);
                }
            };
            Ok(lazuli_converter::build(&folder, &destination, &options, &show).await?)
        })
    }
}

impl OutputArgs {
    fn make(&self, work: impl AsyncFnOnce(Client, Options) -> Result<Report>) -> Result<()> {
        let client = Client::new(self.registry.options()?);
        let mut options = Options::default();
        options.builder.chunk_size = self.chunk_size << 10;
        options.builder.threads = self.threads.map_or(options.builder.threads, Into::into);
        options.builder.prefetch.clone_from(&self.nydus_prefetch);
        options.base = self.base.as_ref().map(|base| client.open(base)).transpose()?;
        let report = Runtime::new()?.block_on(work(client, options))?;
        show_notices(&report.notices);
        self.report.print(&report, |out| self.describe(&report, out))
    }

    fn describe(&self, report: &Report, out: &mut dyn Write) -> io::Result<()> {
        for image in &report.images {
            write!(out, "{}: {}", printable(&image.platform), DecimalBytes(image.size))?;
            if image.source_digest.is_some() {
                write!(out, " from {}", DecimalBytes(image.source_size))?;
            }
            write!(out, ", of which the bootstrap is {}", DecimalBytes(image.bootstrap.size))?;
            match image.layers.iter().filter(|layer| layer.reused).count() {
                0 => writeln!(out)?,
                reused => writeln!(out, "; reused {reused} of {} layers", image.layers.len())?,
            }
        }
        for skipped in &report.skipped {
            writeln!(out, "Left out {}: {}", printable(&skipped.digest), skipped.reason)?;
        }
        for stale in &report.stale {
            let line = format!("{} {} of {}", stale.kind, stale.digest, stale.subject);
            writeln!(out, "Does not apply to the converted image: {}", printable(&line))?;
        }
        let name = &self.destination;
        let uploaded = DecimalBytes(report.uploaded);
        writeln!(
            out,
            "Wrote {name} as {} in {:.1} s ({uploaded} new)",
            report.digest, report.seconds
        )
    }
}
