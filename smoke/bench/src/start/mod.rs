//! The start benchmark: every contender in turn, round after round.

mod containerd;
pub mod lazuli;
pub mod nydus;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use lazuli_smoke::link::{Link, Stats};
use rustix::mount::{UnmountFlags, unmount};
use serde::Serialize;

use crate::Plan;
use crate::catalog::{Case, Contender, Format, Network, name};
use crate::process::{Running, Usage, proc_number};
use crate::rig::{self, Rig};
use crate::subject::{self, Subject};

/// One start, up to the moment that it printed `ready`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    pub seconds: f64,
    pub traffic: Stats,
    pub daemon: Option<Usage>,
}

/// All starts of one contender on one case and link.
#[derive(Debug, Serialize)]
pub struct Cell {
    pub case: Case,
    pub link: Network,
    pub contender: Contender,
    pub source_bytes: u64,
    pub profile_bytes: Option<u64>,
    pub samples: Vec<Sample>,
    pub failure: Option<String>,
}

/// What a contender is given for one start.
struct Trial<'a> {
    rig: &'a Rig,
    contender: Contender,
    command: &'a [String],
    link: &'a Link,
    /// Empty, and removed afterwards.
    work: &'a Path,
}

impl Trial<'_> {
    fn image(&self) -> String {
        subject::reference(self.link.address(), subject::tag(self.contender))
    }

    /// Runs the container on a peer's mount, and ends the measurement that began at `started`.
    fn run_on(&self, root: &Path, started: Instant, daemon: &Running) -> Result<Sample> {
        let mut container = self.rig.container(root, self.work, self.command);
        let container = Running::until_ready(&mut container, self.work)?;
        let (seconds, traffic) = (started.elapsed().as_secs_f64(), self.link.take_stats());
        let daemon = Some(Usage::of(daemon.pid())?);
        container.finish()?;
        Ok(Sample { seconds, traffic, daemon })
    }
}

/// A new folder, which is unmounted when dropped.
pub struct MountPoint(pub PathBuf);

impl MountPoint {
    pub fn new(work: &Path) -> Result<Self> {
        fs::create_dir(work.join("mount"))?;
        Ok(Self(work.join("mount")))
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

pub fn prepare(rig: &Rig, plan: &Plan) -> Result<()> {
    for (case, contenders) in line_up(rig, plan)? {
        let mut subject = Subject::new(rig, &case.image())?;
        contenders.into_iter().try_for_each(|contender| subject.prepare(contender))?;
    }
    Ok(())
}

pub fn measure(rig: &Rig, plan: &Plan) -> Result<Vec<Cell>> {
    let mut all = Vec::new();
    for (case, contenders) in line_up(rig, plan)? {
        let mut subject = Subject::new(rig, &case.image())?;
        let mut cells = Vec::new();
        for &link in &plan.links {
            for &contender in &contenders {
                let mut cell = Cell {
                    case,
                    link,
                    contender,
                    source_bytes: subject.source_bytes,
                    profile_bytes: None,
                    samples: Vec::new(),
                    failure: None,
                };
                attempt(&mut cell, |cell| {
                    subject.prepare(contender)?;
                    if contender.has_profile() {
                        cell.profile_bytes = Some(subject.profile_bytes(contender.format())?);
                    }
                    Ok(())
                });
                cells.push(cell);
            }
        }
        for _ in 0..plan.rounds.count {
            for cell in &mut cells {
                let seconds = cell.samples.iter().map(|sample| sample.seconds);
                if cell.failure.is_none() && plan.rounds.allow_another(cell.contender, seconds) {
                    attempt(cell, |cell| add_sample(&mut subject, cell));
                }
            }
        }
        all.append(&mut cells);
    }
    Ok(all)
}

/// The cases with their contenders, once the images that are to be redone have been forgotten.
fn line_up(rig: &Rig, plan: &Plan) -> Result<Vec<(Case, Vec<Contender>)>> {
    let cases = if plan.images.is_empty() { Case::value_variants() } else { &plan.images };
    let wanted = |case: &Case| match &plan.contenders[..] {
        [] => case.usual_contenders(),
        chosen => chosen.to_vec(),
    };
    let mut available = Contender::value_variants().to_vec();
    available.retain(|c| cases.iter().any(|case| wanted(case).contains(c)) && c.is_available());
    let mut line_up = Vec::new();
    for case in cases {
        for &contender in &plan.redo {
            Subject::new(rig, &case.image())?.forget(contender)?;
        }
        line_up.push((*case, wanted(case).into_iter().filter(|c| available.contains(c)).collect()));
    }
    Ok(line_up)
}

/// One contender's failure should not cost the others' results.
fn attempt(cell: &mut Cell, step: impl FnOnce(&mut Cell) -> Result<()>) {
    if let Err(error) = step(cell) {
        eprintln!("{} failed on {}: {error:#}", name(&cell.contender), name(&cell.case));
        cell.failure = Some(format!("{error:#}"));
    }
}

fn add_sample(subject: &mut Subject, cell: &mut Cell) -> Result<()> {
    let (rig, contender, format) = (subject.rig, cell.contender, cell.contender.format());
    let (work_dir, command) = (rig.work_dir()?, &cell.case.command(&subject.command));
    let work = work_dir.path();
    rig.sync()?;
    let sample = if format == Format::Tree {
        start_hot(subject, command, work)?
    } else {
        let link = &Link::start(subject.registry(format)?, cell.link.profile())?;
        rig::load(&subject.dir(format))?;
        let trial = Trial { rig, contender, command, link, work };
        match format {
            Format::Lazuli => lazuli::start(&trial)?,
            Format::Companion => lazuli::start_with_companion(&trial, &subject.dir(format))?,
            Format::Oci => containerd::start(&trial, &subject.config)?,
            _ => nydus::start(&trial)?,
        }
    };
    let Stats { requests, bytes, .. } = sample.traffic;
    eprintln!(
        "{:14} {:10} {:13} {:8.3} s {requests:6} requests {:8.1} MB",
        name(&cell.case),
        name(&cell.link),
        name(&contender),
        sample.seconds,
        bytes as f64 / 1e6
    );
    cell.samples.push(sample);
    Ok(())
}

/// A start that had to read the disk was not hot, and only serves to warm the next.
pub fn start_hot(subject: &Subject, command: &[String], work: &Path) -> Result<Sample> {
    const ATTEMPTS: usize = 4;
    const STRAY_BYTES: f64 = 256e3;
    let disk_reads = || proc_number("/proc/self/io", "read_bytes:");
    fs::write(work.join("config.json"), &subject.config)?;
    let mut seconds = f64::INFINITY;
    for _ in 0..ATTEMPTS {
        let (before, started) = (disk_reads()?, Instant::now());
        let mut container = subject.rig.container(&subject.tree(), work, command);
        let container = Running::until_ready(&mut container, work)?;
        seconds = started.elapsed().as_secs_f64();
        container.finish()?;
        if disk_reads()? - before < STRAY_BYTES {
            break;
        }
    }
    Ok(Sample { seconds, traffic: Stats::default(), daemon: None })
}
