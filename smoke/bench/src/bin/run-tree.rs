//! Runs a container from a folder, as `lazuli run` does from a mount. Hot starts, the peers and
//! the container tests go through it, so that all run the very same container.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use lazuli_runner::{Outcome, Settings, Until};
use oci_spec::image::ImageConfiguration;

#[derive(Parser)]
struct Arguments {
    /// The image's files
    root: PathBuf,
    /// The image's configuration, as JSON
    config: PathBuf,
    /// Where the container's changes go
    scratch: PathBuf,
    #[command(flatten)]
    until: Until,
    #[command(flatten)]
    settings: Settings,
}

fn main() -> Result<ExitCode> {
    let Arguments { root, config, scratch, until, settings } = Arguments::parse();
    let config = ImageConfiguration::from_file(config).context("cannot read the configuration")?;
    lazuli_runner::isolate()?;
    Ok(match lazuli_runner::run(&root, &scratch, &config, &settings, &until)? {
        Outcome::Exited(code) => code.into(),
        Outcome::Stopped => ExitCode::SUCCESS,
    })
}
