//! The commands that make disk files for microVMs: disk and scratch.

use std::path::PathBuf;

use anyhow::Result;
use lazuli_engine::Prefetch;
use lazuli_microvm::{files, scratch};

use crate::args::ImageArgs;
use crate::progress::Progress;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A mounted file that fills on demand; `lazuli umount` ends it
    Lazy,
    /// A copy of the whole image
    Raw,
    /// A descriptor of the cache's files, which must be attached read-only
    Vmdk,
}

#[derive(clap::Args)]
pub struct Disk {
    /// The kind of file
    #[arg(long, value_enum, default_value = "lazy")]
    format: Format,
    /// What a lazy disk fetches before it is read
    #[arg(long, value_enum, default_value_t)]
    prefetch: Prefetch,
    #[command(flatten)]
    image: ImageArgs,
    /// A new file
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct Scratch {
    /// A new file
    file: PathBuf,
    /// From 16M to 1T, in powers of 1024; only what is written takes space
    #[arg(long, value_parser = |text: &str| parse_size::Config::new().with_binary().parse_size(text.trim()))]
    size: u64,
    /// Lay this folder's files over the image
    #[arg(long, value_name = "DIR")]
    patch: Option<PathBuf>,
}

impl Scratch {
    pub fn run(self) -> Result<()> {
        Ok(scratch::create(&self.file, self.size, self.patch.as_deref())?)
    }
}

impl Disk {
    pub fn run(self) -> Result<()> {
        let Self { format, image, file, .. } = &self;
        if matches!(format, Format::Lazy) {
            return self.mount();
        }
        let mut held = image.hold()?;
        let bar = Progress::new("pulling");
        let report = |pulled: lazuli_engine::Progress| bar.set(pulled.cached_bytes, pulled.bytes);
        Ok(match format {
            Format::Vmdk => files::write_vmdk(&mut *held, file, report),
            _ => files::write_raw(&mut *held, file, report),
        }?)
    }

    #[cfg(target_os = "linux")]
    fn mount(&self) -> Result<()> {
        let mut image = self.image.open(self.prefetch)?;
        Ok(image.retry_after_restart(|image| lazuli_client::mount::lazy_disk(image, &self.file))?)
    }

    #[cfg(not(target_os = "linux"))]
    fn mount(&self) -> Result<()> {
        anyhow::bail!("a lazy disk needs Linux; use --format raw or --format vmdk")
    }
}
