//! One reference image in all the formats that contenders need. Each format has a folder and a
//! registry of its own, so it can be page-cached or made anew without touching the others.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use lazuli_smoke::registry::Registry;
use oci_spec::image::{ImageConfiguration, ImageManifest};

use crate::catalog::{Contender, Format, name};
use crate::companion::Companions;
use crate::process::output;
use crate::rig::Rig;
use crate::start::{lazuli, nydus};

pub const REPOSITORY: &str = "image";
pub const PLAIN: &str = "plain";
pub const OPTIMIZED: &str = "optimized";

pub fn reference(registry: SocketAddr, tag: &str) -> String {
    format!("{registry}/{REPOSITORY}:{tag}")
}

pub fn tag(contender: Contender) -> &'static str {
    if contender.has_profile() { OPTIMIZED } else { PLAIN }
}

/// The size of an image's layers, by its skopeo name.
pub fn layer_bytes(image: &str) -> Result<u64> {
    let manifest =
        output(Command::new("skopeo").args(["inspect", "--raw", "--tls-verify=false", image]))?;
    Ok(ImageManifest::from_reader(&manifest[..])?.layers().iter().map(|layer| layer.size()).sum())
}

/// The command that converts `source` to `format`, with each tool's defaults.
pub fn converter(
    rig: &Rig,
    format: Format,
    source: &str,
    target: &str,
    work: &Path,
) -> Result<Command> {
    let (mut command, options): (_, &[&str]) = match format {
        Format::Lazuli => (rig.lazuli(), &[source, target]),
        Format::Nydus2 => (Command::new("nydusify"), &["--plain-http"]),
        Format::Nydus3 => (Command::new("nydusify3"), &nydus::PLAIN_HTTP),
        Format::Tree | Format::Oci | Format::Companion => {
            bail!("{} is no converted format", name(&format))
        }
    };
    command.arg("convert").args(options);
    if format != Format::Lazuli {
        command.args(["--source", source, "--target", target, "--work-dir"]).arg(work);
    }
    Ok(command)
}

pub struct Subject<'a> {
    pub rig: &'a Rig,
    pub config: Vec<u8>,
    /// The image's own command.
    pub command: Vec<String>,
    pub source_bytes: u64,
    image: String,
    source: String,
    registries: HashMap<Format, Registry>,
}

impl<'a> Subject<'a> {
    pub fn new(rig: &'a Rig, image: &str) -> Result<Self> {
        let source = lazuli_smoke::lab::image(image)?;
        let config =
            output(Command::new("skopeo").args(["inspect", "--config", "--raw", &source]))?;
        let parsed = ImageConfiguration::from_reader(&config[..])?;
        let command = parsed.config().as_ref().and_then(|config| config.cmd().clone());
        Ok(Self {
            rig,
            config,
            command: command.context("the image has no command")?,
            source_bytes: layer_bytes(&source)?,
            image: image.into(),
            source,
            registries: HashMap::new(),
        })
    }

    pub fn dir(&self, format: Format) -> PathBuf {
        self.rig.store.join(&self.image).join(name(&format))
    }

    pub fn tree(&self) -> PathBuf {
        self.dir(Format::Tree).join("rootfs")
    }

    pub fn registry(&mut self, format: Format) -> Result<SocketAddr> {
        let dir = self.dir(format);
        Ok(match self.registries.entry(format) {
            Entry::Occupied(running) => running.get().address(),
            Entry::Vacant(absent) => absent.insert(Registry::start(&dir)?).address(),
        })
    }

    /// How much a profile has added to the image.
    pub fn profile_bytes(&mut self, format: Format) -> Result<u64> {
        let registry = self.registry(format)?;
        let dir = &self.dir(format);
        let size = |tag| match format {
            Format::Companion => Companions { dir, registry, prefix: tag }.bytes(),
            _ => layer_bytes(&format!("docker://{}", reference(registry, tag))),
        };
        Ok(size(OPTIMIZED)?.saturating_sub(size(PLAIN)?))
    }

    /// Forgets a contender's image, and those made from it.
    pub fn forget(&self, contender: Contender) -> Result<()> {
        let dir = self.dir(contender.format());
        match dir.join(tag(contender)) {
            mark if !mark.exists() => {}
            mark if contender.has_profile() => fs::remove_file(mark)?,
            _ => fs::remove_dir_all(dir)?,
        }
        Ok(())
    }

    /// Makes a contender's image, unless an earlier run has.
    pub fn prepare(&mut self, contender: Contender) -> Result<()> {
        let format = contender.format();
        self.once(format, PLAIN, |subject, work| subject.convert(format, work))?;
        if contender.has_profile() {
            self.once(format, OPTIMIZED, |subject, work| {
                let registry = subject.registry(format)?;
                match format {
                    Format::Lazuli => lazuli::optimize(subject.rig, registry, work),
                    Format::Companion => {
                        output(subject.on_companion("index", OPTIMIZED)?.arg("--force"))?;
                        let mut optimize = subject.on_companion("optimize", OPTIMIZED)?;
                        lazuli::make_pack(subject.rig, &mut optimize, work)
                    }
                    _ => nydus::optimize(subject, registry, work),
                }
            })?;
        }
        Ok(())
    }

    fn on_companion(&mut self, verb: &str, prefix: &str) -> Result<Command> {
        let registry = self.registry(Format::Companion)?;
        let dir = &self.dir(Format::Companion);
        Companions { dir, registry, prefix }.command(self.rig, verb, registry)
    }

    /// A file named after the tag marks it as complete.
    fn once(
        &mut self,
        format: Format,
        tag: &str,
        make: impl FnOnce(&mut Self, &Path) -> Result<()>,
    ) -> Result<()> {
        let dir = self.dir(format);
        if dir.join(tag).exists() {
            return Ok(());
        }
        fs::create_dir_all(&dir)?;
        let lock = File::create(dir.with_extension("lock"))?;
        lock.lock()?;
        if !dir.join(tag).exists() {
            eprintln!("preparing {}: {}, {tag}", self.image, name(&format));
            let work = self.rig.work_dir()?;
            make(self, work.path())?;
            File::create(dir.join(tag))?;
        }
        Ok(())
    }

    fn convert(&mut self, format: Format, work: &Path) -> Result<()> {
        match format {
            Format::Tree => {
                let (image, unpacked) = (&self.source["oci:".len()..], work.join("rootfs"));
                output(
                    Command::new("umoci").args(["raw", "unpack", "--image", image]).arg(&unpacked),
                )?;
                _ = fs::remove_dir_all(self.tree());
                fs::rename(unpacked, self.tree())?;
            }
            Format::Oci => {
                let target = format!("docker://{}", reference(self.registry(format)?, PLAIN));
                let options = ["copy", "--insecure-policy", "--dest-tls-verify=false"];
                output(Command::new("skopeo").args(options).args([&self.source, &target]))?;
            }
            Format::Companion => {
                self.prepare(Contender::Containerd)?;
                // The image is only read, so both registries can share its files.
                let image = self.dir(Format::Oci).join("docker");
                output(Command::new("cp").arg("-alf").arg(image).arg(self.dir(format)))?;
                output(&mut self.on_companion("index", PLAIN)?)?;
            }
            _ => {
                self.prepare(Contender::Containerd)?;
                let source = reference(self.registry(Format::Oci)?, PLAIN);
                let target = reference(self.registry(format)?, PLAIN);
                output(&mut converter(self.rig, format, &source, &target, work)?)?;
            }
        }
        Ok(())
    }
}
