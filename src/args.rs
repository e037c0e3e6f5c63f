//! Arguments that several commands share.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use lazuli_engine::{CompanionPrefix, Holder, OpenRequest, Prefetch};
use lazuli_registry::{Options, Reference};

#[derive(clap::Args)]
#[command(next_help_heading = "Registry options")]
pub struct RegistryArgs {
    /// Docker's config.json with credentials [default: the one that docker uses]
    #[arg(long, value_name = "FILE")]
    authfile: Option<PathBuf>,
    /// Allow plain HTTP to registries that are not on loopback
    #[arg(long)]
    plain_http: bool,
    /// Accept any TLS certificate
    #[arg(long)]
    insecure_tls: bool,
    /// Trust the certificates in this PEM file too
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Use the mirrors and certificates of containerd's hosts.toml files in this folder
    #[arg(long, value_name = "DIR", env = "LAZULI_HOSTS_DIR")]
    hosts_dir: Option<PathBuf>,
    /// Fail once the registry has sent nothing for this long [default: 30, but a mount's reads wait]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86400))]
    pub deadline: Option<u64>,
}

impl RegistryArgs {
    /// Paths are absolute, because the daemon has another working directory.
    pub fn options(&self) -> Result<Options> {
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        let usual = Options::from_env();
        Ok(Options {
            docker_config: absolute(&self.authfile)?.or(usual.docker_config),
            plain_http: self.plain_http,
            insecure_tls: self.insecure_tls,
            ca_file: absolute(&self.ca_file)?,
            deadline: self.deadline.map(std::time::Duration::from_secs),
            hosts_dir: absolute(&self.hosts_dir)?,
            ..usual
        })
    }
}

#[derive(clap::Args)]
pub struct CacheArgs {
    /// The cache folder
    #[arg(long = "cache", value_name = "DIR", env = "LAZULI_CACHE")]
    #[arg(default_value_os_t = lazuli_engine::cache::default_folder())]
    pub folder: PathBuf,
}

#[derive(clap::Args)]
pub struct CompanionArgs {
    /// Where ordinary images have their companions, as HOST/PATH; all who can push there are trusted
    #[arg(long, value_name = "PREFIX", env = "LAZULI_COMPANIONS")]
    companions: Option<String>,
}

impl CompanionArgs {
    /// An empty prefix is none, so that a flag can undo the variable.
    pub fn prefix(&self) -> Result<Option<CompanionPrefix>> {
        let given = self.companions.as_deref().filter(|prefix| !prefix.is_empty());
        Ok(given.map(str::parse).transpose()?)
    }

    /// For a command that writes a companion.
    pub fn required_prefix(&self) -> Result<CompanionPrefix> {
        self.prefix()?.context("say where companions go, with --companions or LAZULI_COMPANIONS")
    }
}

/// A converted image, or one with a companion.
#[derive(clap::Args)]
pub struct ImageArgs {
    /// A RAFS v6 image, or an ordinary one that has a companion
    pub image: Reference,
    /// Take this platform from an index [default: this machine's]
    #[arg(long, value_name = "OS/ARCH")]
    platform: Option<String>,
    /// Serve an ordinary image from its RAFS referrer, which its signature does not cover
    #[arg(long, env = "LAZULI_FOLLOW_REFERRERS")]
    follow_referrers: bool,
    #[command(flatten)]
    pub companions: CompanionArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub registry: RegistryArgs,
}

impl ImageArgs {
    /// Through the daemon, whose cache all commands share.
    #[cfg(target_os = "linux")]
    pub fn hold(&self) -> Result<Box<dyn Holder>> {
        Ok(Box::new(self.open(Prefetch::None)?))
    }

    /// There is no daemon here.
    #[cfg(not(target_os = "linux"))]
    pub fn hold(&self) -> Result<Box<dyn Holder>> {
        let options =
            lazuli_reader::Options { cache: self.cache.folder.clone(), ..Default::default() };
        let image = lazuli_reader::Store::open(options)?.hold(&self.request(Prefetch::None)?)?;
        crate::progress::show_notices(&image.summary().notices);
        Ok(image)
    }

    pub fn request(&self, prefetch: Prefetch) -> Result<OpenRequest> {
        let reference = self.image.clone();
        let platform = self.platform.clone();
        Ok(OpenRequest {
            reference,
            registry: self.registry.options()?,
            platform,
            prefetch,
            follow_referrers: self.follow_referrers,
            identity: Default::default(),
            companions: self.companions.prefix()?.map(Into::into),
        })
    }
}

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Report in JSON
    #[arg(long)]
    pub json: bool,
}

impl ReportArgs {
    /// Prints `value` as JSON, or else what `describe` writes.
    pub fn print(
        &self,
        value: &impl serde::Serialize,
        describe: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut out = std::io::BufWriter::new(std::io::stdout().lock());
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(value)?)?;
        } else {
            describe(&mut out)?;
        }
        Ok(out.flush()?)
    }
}
