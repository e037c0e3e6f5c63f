//! The commands that read a whole converted image: check and export.

use anyhow::{Result, bail};
use indicatif::DecimalBytes;
use lazuli_converter::{Checked, CompanionFinder, Options};
use lazuli_registry::oci::Platform;
use lazuli_registry::{Client, Reference, parse_platform};
use tokio::runtime::Runtime;

use crate::args::{CompanionArgs, RegistryArgs, ReportArgs};
use crate::progress::{downloads, printable, show_notices};

#[derive(clap::Args)]
struct Common {
    /// A RAFS v6 image, or an index with some
    image: Reference,
    /// Take only these platforms [default: all]
    #[arg(long, value_name = "OS/ARCH", value_delimiter = ',', value_parser = parse_platform)]
    platform: Vec<Platform>,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(clap::Args)]
pub struct Check {
    /// Also compare every path with this ordinary image
    #[arg(long, value_name = "SRC")]
    source: Option<Reference>,
    #[command(flatten)]
    companions: CompanionArgs,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    common: Common,
    /// Where the ordinary image goes
    #[arg(value_name = "DST")]
    destination: Reference,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let Common { image, platform, report, registry } = self.common;
        let client = Client::new(registry.options()?);
        let image = client.open(&image)?;
        let source = self.source.map(|source| client.open(&source)).transpose()?;
        let prefix = self.companions.prefix()?;
        let finder = prefix.map(|prefix| CompanionFinder::new(prefix.into(), client));
        let images = Runtime::new()?.block_on(async {
            let show = downloads("checking");
            lazuli_converter::check(&image, source.as_ref(), finder.as_ref(), &platform, &show)
                .await
        })?;
        report.print(&serde_json::json!({ "images": images }), |out| {
            images.iter().try_for_each(|image| out.write_all(describe(image).as_bytes()))
        })?;
        let Some((image, first)) =
            images.iter().find_map(|image| Some((image, image.differences.first()?)))
        else {
            return Ok(());
        };
        let what = if image.companion.is_some() { "companion's tree" } else { "image" };
        bail!("the {what} is not its source: {} {}", first.path, first.problem)
    }
}

fn describe(image: &Checked) -> String {
    let pack = image.pack_pages.map(|pages| format!(", and a pack of {pages} pages"));
    let comparison = match image.differing {
        None => String::new(),
        Some(0) => "; the tree is the source's".into(),
        Some(count) => format!("; differences from the source: {count}"),
    };
    let differences =
        image.differences.iter().map(|one| format!("  {} {}\n", printable(&one.path), one.problem));
    format!(
        "{}: verified {} chunks in {} blobs{}{comparison}\n{}",
        printable(&image.platform),
        image.chunks,
        image.blobs,
        pack.unwrap_or_default(),
        differences.collect::<String>()
    )
}

impl Export {
    pub fn run(self) -> Result<()> {
        let Common { image, platform, report, registry } = self.common;
        let client = Client::new(registry.options()?);
        let image = client.open(&image)?;
        let destination = client.create(&self.destination)?;
        let options = Options { platforms: platform, ..Options::default() };
        let exported = Runtime::new()?.block_on(async {
            lazuli_converter::export(&image, &destination, &options, &downloads("exporting")).await
        })?;
        show_notices(&exported.notices);
        report.print(&exported, |out| {
            for image in &exported.images {
                writeln!(
                    out,
                    "{}: {}",
                    printable(&image.platform),
                    DecimalBytes(image.layer.size)
                )?;
            }
            writeln!(out, "Wrote {} as {}", self.destination, exported.digest)
        })
    }
}
