//! The `doctor` command.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use lazuli_registry::{Client, Reference};
use lazuli_runner::doctor::{self, Finding};

use crate::args::{CacheArgs, ReportArgs};
use crate::progress::printable;

#[derive(clap::Args)]
pub struct Doctor {
    /// containerd's configuration
    #[arg(long, value_name = "FILE", default_value = "/etc/containerd/config.toml")]
    containerd: PathBuf,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let probe = doctor::ProbeFolder::new(&self.cache.folder)?;
        let image: Reference = probe.image.parse()?;
        let destination = Client::new(Default::default()).create(&image)?;
        let options = Default::default();
        let building = lazuli_converter::build(&probe.files, &destination, &options, &drop);
        tokio::runtime::Runtime::new()?.block_on(building)?;
        let transports = probe.try_transports(&image);
        let programs = doctor::programs();
        let containerd = doctor::containerd(&self.containerd);
        let report = serde_json::json!({ "transports": transports, "programs": programs, "containerd": containerd });
        self.report.print(&report, |out| {
            for Finding { subject, works, detail, remedy } in
                transports.iter().chain(&programs).chain(&containerd)
            {
                writeln!(
                    out,
                    "{:3} {subject:12} {}",
                    if *works { "yes" } else { "no" },
                    printable(detail)
                )?;
                remedy
                    .iter()
                    .try_for_each(|remedy| writeln!(out, "{:16} {}", "", printable(remedy)))?;
            }
            Ok(())
        })?;
        ensure!(transports.iter().any(|finding| finding.works), "no transport works here");
        Ok(())
    }
}
