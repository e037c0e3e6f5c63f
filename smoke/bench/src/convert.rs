//! The conversion benchmark: from one loopback registry to another, empty one.

mod variants;

pub use self::variants::generated;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use lazuli_smoke::registry::Registry;
use serde::Serialize;

use self::variants::Original;
use crate::Rounds;
use crate::catalog::{Contender, Format, name};
use crate::companion::Companions;
use crate::process::{Running, Usage};
use crate::rig::{self, Rig};
use crate::subject::{self, PLAIN, Subject, reference};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    pub seconds: f64,
    pub converter: Usage,
    pub output_bytes: u64,
}

/// All conversions of one image by one contender.
#[derive(Debug, Serialize)]
pub struct Cell {
    pub image: String,
    pub contender: Contender,
    pub source_bytes: u64,
    pub samples: Vec<Sample>,
}

/// A later version of an image, converted after it. Its sizes are the new layer's and the upload's.
struct Change {
    source: String,
    uses_base: bool,
    cell: Cell,
}

impl Change {
    fn new(
        image: &str,
        what: &str,
        (source, source_bytes): (String, u64),
        uses_base: bool,
    ) -> Self {
        let (image, contender) = (format!("{image}: {what}"), Contender::Lazuli);
        Self {
            source,
            uses_base,
            cell: Cell { image, contender, source_bytes, samples: Vec::new() },
        }
    }
}

pub fn measure(
    rig: &Rig,
    images: &[String],
    contenders: &[Contender],
    rounds: Rounds,
) -> Result<Vec<Cell>> {
    let mut contenders = match contenders {
        [] => vec![Contender::Lazuli, Contender::Nydus2, Contender::Nydus3],
        chosen => chosen.to_vec(),
    };
    contenders.retain(|contender| contender.is_available());
    let mut all = Vec::new();
    for image in images {
        let work = rig.work_dir()?;
        if let Some((source, source_bytes)) = variants::generated(image, work.path()) {
            let once = |_| {
                let storage = rig.work_dir()?;
                let registry = Registry::start(storage.path())?;
                upload(rig, &[&source, &reference(registry.address(), PLAIN)], storage.path())
            };
            let samples = (0..rounds.count).map(once).collect::<Result<_>>()?;
            all.push(Cell {
                image: image.clone(),
                contender: Contender::Lazuli,
                source_bytes,
                samples,
            });
            continue;
        }
        let original = lazuli_smoke::lab::image(image).and_then(|_| Original::open(image))?;
        let (rebuilt, share) = original.rebuilt(&work.path().join("2"))?;
        let mut changes = [
            Change::new(
                image,
                "a small layer added",
                original.extended(&work.path().join("1")),
                false,
            ),
            Change::new(
                image,
                &format!("1% of a layer's files, {share:.1}% of its bytes, --base"),
                rebuilt,
                true,
            ),
        ];
        let mut subject = Subject::new(rig, image)?;
        subject.prepare(Contender::Containerd)?;
        let source_bytes = subject.source_bytes;
        let cell = |&contender| Cell {
            image: image.clone(),
            contender,
            source_bytes,
            samples: Vec::new(),
        };
        let mut cells: Vec<_> = contenders.iter().map(cell).collect();
        for _ in 0..rounds.count {
            for cell in &mut cells {
                if rounds.allow_another(cell.contender, cell.samples.iter().map(|s| s.seconds)) {
                    let sample = convert(&mut subject, cell.contender.format(), &mut changes)?;
                    eprintln!("{image:14} {:13} {:8.3} s", name(&cell.contender), sample.seconds);
                    cell.samples.push(sample);
                }
            }
        }
        all.append(&mut cells);
        all.extend(
            changes.into_iter().map(|change| change.cell).filter(|cell| !cell.samples.is_empty()),
        );
    }
    Ok(all)
}

fn convert(subject: &mut Subject, format: Format, changes: &mut [Change]) -> Result<Sample> {
    let work = subject.rig.work_dir()?;
    let dir = &work.path().join("registry");
    let registry = Registry::start(dir)?;
    let companions = Companions { dir, registry: registry.address(), prefix: PLAIN };
    let source_host = subject.registry(Format::Oci)?;
    let source = reference(source_host, PLAIN);
    let target = reference(registry.address(), PLAIN);
    let scratch = work.path().join("scratch");
    let mut command = match format {
        Format::Companion => companions.command(subject.rig, "index", source_host)?,
        _ => subject::converter(subject.rig, format, &source, &target, &scratch)?,
    };
    subject.rig.sync()?;
    rig::load(&subject.dir(Format::Oci))?;

    let (seconds, converter) = time(&mut command, work.path())?;
    let output_bytes = match format {
        Format::Companion => companions.bytes()?,
        _ => subject::layer_bytes(&format!("docker://{target}"))?,
    };
    for change in changes.iter_mut().filter(|_| format == Format::Lazuli) {
        let changed = reference(registry.address(), "changed");
        let base = if change.uses_base { &["--base", &target][..] } else { &[] };
        let arguments = [&[&*change.source, &changed], base].concat();
        change.cell.samples.push(upload(subject.rig, &arguments, work.path())?);
    }
    Ok(Sample { seconds, converter, output_bytes })
}

/// Runs `lazuli convert`, and takes what it uploads for its output.
fn upload(rig: &Rig, arguments: &[&str], work: &Path) -> Result<Sample> {
    let (logs, mut command) = (tempfile::tempdir_in(work)?, rig.lazuli());
    command.args(["convert", "--json"]).args(arguments);
    let (seconds, converter) = time(&mut command, logs.path())?;
    let log = fs::read_to_string(fs::read_dir(&logs)?.next().context("there is no log")??.path())?;
    let report: serde_json::Value = serde_json::from_str(&log[log.find('{').unwrap_or(0)..])?;
    let output_bytes = report["uploaded"].as_u64().context("the report has no upload size")?;
    Ok(Sample { seconds, converter, output_bytes })
}

fn time(command: &mut Command, logs: &Path) -> Result<(f64, Usage)> {
    // A child starts with its parent's peak RSS, which making a source has raised.
    fs::write("/proc/self/clear_refs", "5")?;
    let started = Instant::now();
    let usage = Running::start(command, logs)?.finish()?;
    Ok((started.elapsed().as_secs_f64(), usage))
}
