//! The command that gives an ordinary image its companion: index.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::DecimalBytes;
use lazuli_converter::{IndexOptions, IndexOutcome, Indexed};
use lazuli_registry::oci::Platform;
use lazuli_registry::{Client, Reference, parse_platform};
use tokio::runtime::Runtime;

use crate::args::{CompanionArgs, RegistryArgs, ReportArgs};
use crate::progress::{downloads, printable, show_notices};

#[derive(clap::Args)]
pub struct Index {
    /// An ordinary OCI or Docker image in a registry, or an index of several
    image: Reference,
    #[command(flatten)]
    companions: CompanionArgs,
    /// Index only these platforms [default: all]
    #[arg(long, value_name = "OS/ARCH", value_delimiter = ',', value_parser = parse_platform)]
    platform: Vec<Platform>,
    /// Read every layer again and replace the companion, which loses its pack
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    registry: RegistryArgs,
}

impl Index {
    pub fn run(self) -> Result<()> {
        let prefix = self.companions.required_prefix()?;
        let client = Client::new(self.registry.options()?);
        let options =
            IndexOptions { platforms: self.platform, force: self.force, ..IndexOptions::default() };
        let indexed = Runtime::new()?.block_on(async {
            let show = downloads("indexing");
            lazuli_converter::index(&client, &self.image, &prefix, &options, &show).await
        })?;
        show_notices(&indexed.notices);
        self.report.print(&indexed, |out| describe(&indexed, out))
    }
}

fn describe(indexed: &Indexed, out: &mut dyn Write) -> io::Result<()> {
    for image in &indexed.images {
        write!(out, "{}: ", printable(image.platform.as_deref().unwrap_or(image.digest.as_ref())))?;
        let Some(companion) = &image.companion else {
            writeln!(out, "a RAFS image, which needs no companion")?;
            continue;
        };
        let size = DecimalBytes(companion.size);
        if image.outcome == IndexOutcome::Current {
            writeln!(out, "{} ({size}) is current", companion.name)?;
            continue;
        }
        write!(out, "wrote {} ({size})", companion.name)?;
        match image.layers.iter().filter(|layer| layer.reused).count() {
            0 => writeln!(out)?,
            reused => writeln!(out, "; reused {reused} of {} layers", image.layers.len())?,
        }
    }
    for skipped in &indexed.skipped {
        writeln!(out, "Left out {}: {}", printable(&skipped.digest), skipped.reason)?;
    }
    Ok(())
}
