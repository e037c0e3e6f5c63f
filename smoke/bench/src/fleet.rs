//! Many images on one daemon: a start beside a long transfer, twenty starts at once, and the
//! memory that an image of a million files takes.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use lazuli_smoke::lab;
use lazuli_smoke::link::{Link, Profile};
use lazuli_smoke::registry::Registry;

use crate::catalog::Contender;
use crate::node::{at_once, family};
use crate::process::{Running, output, proc_number};
use crate::report::median;
use crate::rig::{self, Rig};
use crate::start::{MountPoint, start_hot};
use crate::subject::{Subject, layer_bytes};

/// How long a neighbour has the link to itself.
const HEAD_START: Duration = Duration::from_secs(1);
const IMAGES: usize = 20;
/// Each of the twenty reads this much of its own, besides Python.
const OWN_BYTES: usize = 16 << 20;
const FILES: &str = "files-1000000";
const SAMPLE_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Neighbours,
    Together,
    Files,
}

#[derive(clap::Args)]
pub struct Plan {
    #[arg(long, value_delimiter = ',', default_value = "neighbours,together,files")]
    parts: Vec<Part>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

/// What the other image does while `python` starts.
#[derive(Clone, Copy, Debug)]
enum Neighbour {
    Idle,
    SequentialRead,
    LargePack,
}

/// An empty cache and its daemon, which is stopped when this is dropped.
struct Cache<'a> {
    rig: &'a Rig,
    work: tempfile::TempDir,
}

impl<'a> Cache<'a> {
    fn new(rig: &'a Rig) -> Result<Self> {
        rig.sync()?;
        Ok(Self { rig, work: rig.work_dir()? })
    }

    fn lazuli(&self, arguments: &[&str]) -> Command {
        let mut command = self.rig.lazuli();
        command.env("LAZULI_CACHE", self.work.path().join("cache")).args(arguments);
        command
    }

    /// Starts the daemon if need be. It stays for the next command.
    fn daemon_pid(&self) -> Result<u32> {
        rig::pid_in_status(&mut self.lazuli(&[]))
    }

    fn mount(&self, image: &str) -> Result<(MountPoint, Command)> {
        let target = MountPoint::new(self.work.path())?;
        let mut mount = self.lazuli(&["mount", image]);
        mount.arg(&target.0);
        Ok((target, mount))
    }

    /// Starts the images at once, and returns the seconds until the last is ready.
    fn start(&self, images: &[String], command: &[String]) -> Result<f64> {
        let started = Instant::now();
        let start = |number: usize| {
            let mut run = self.lazuli(&["run", &images[number], "--"]);
            Running::until_ready(run.args(command), self.work.path())
        };
        let containers = at_once(images.len(), start)?;
        let seconds = started.elapsed().as_secs_f64();
        containers.into_iter().try_for_each(|container| container.finish().map(drop))?;
        Ok(seconds)
    }
}

impl Drop for Cache<'_> {
    fn drop(&mut self) {
        _ = self.daemon_pid().and_then(|pid| rig::stop(pid, &self.work.path().join("cache")));
    }
}

pub fn measure(rig: &Rig, plan: &Plan, out: &Path) -> Result<()> {
    let parts = plan.parts.iter().map(|part| match part {
        Part::Neighbours => neighbours(rig, plan.rounds),
        Part::Together => together(rig, plan.rounds),
        Part::Files => files(rig),
    });
    crate::report::publish_lines(parts, &out.join("fleet.txt"))
}

fn neighbours(rig: &Rig, rounds: u32) -> Result<String> {
    let mut python = Subject::new(rig, "python")?;
    python.prepare(Contender::Hot)?;
    let maker = Cache::new(rig)?;
    let storage = maker.work.path().join("registry");
    let registry = Registry::start(&storage)?;
    for image in ["python", "noise"] {
        let [plain, packed] =
            ["plain", "packed"].map(|tag| format!("{}/{image}:{tag}", registry.address()));
        output(&mut maker.lazuli(&["convert", &lab::image(image)?, &plain]))?;
        output(&mut maker.lazuli(&["optimize", &plain, &packed]))?;
    }
    let hot =
        (0..rounds).map(|_| Ok(start_hot(&python, &python.command, maker.work.path())?.seconds));
    let hot = median(&hot.collect::<Result<Vec<_>>>()?);

    let mut report = format!("python's wait on the reference link; a hot start takes {hot:.2} s\n");
    for tag in ["packed", "plain"] {
        let kinds = [Neighbour::Idle, Neighbour::SequentialRead, Neighbour::LargePack];
        let mut samples = kinds.map(|_| Vec::new());
        for _ in 0..rounds {
            for (neighbour, samples) in kinds.into_iter().zip(&mut samples) {
                rig::load(&storage)?;
                samples.push(start_beside(rig, &registry, tag, &python.command, neighbour)? - hot);
            }
        }
        let [alone, read, pack] = samples.map(|samples| median(&samples));
        report += &format!(
            "  {tag:6}  alone {alone:.2} s; beside a sequential read {read:.2} s, {:.2}x; \
             beside a pack of 1 GB {pack:.2} s, {:.2}x; target: 2x\n",
            read / alone,
            pack / alone
        );
    }
    Ok(report)
}

fn start_beside(
    rig: &Rig,
    registry: &Registry,
    tag: &str,
    command: &[String],
    neighbour: Neighbour,
) -> Result<f64> {
    let link = Link::start(registry.address(), Profile::REFERENCE)?;
    let cache = Cache::new(rig)?;
    let work = cache.work.path();
    let other = if matches!(neighbour, Neighbour::LargePack) { "packed" } else { "plain" };
    let (target, mut mount) = cache.mount(&format!("{}/noise:{other}", link.address()))?;
    let _busy = match neighbour {
        Neighbour::Idle => output(mount.args(["--prefetch", "none"])).map(|_| None)?,
        Neighbour::LargePack => Some(Running::start(&mut mount, work)?),
        Neighbour::SequentialRead => {
            output(&mut mount)?;
            let mut read = Command::new("dd");
            read.arg(format!("if={}/noise", target.0.display())).args(["of=/dev/null", "bs=1M"]);
            Some(Running::start(&mut read, work)?)
        }
    };
    std::thread::sleep(HEAD_START);
    cache.start(&[format!("{}/python:{tag}", link.address())], command)
}

fn together(rig: &Rig, rounds: u32) -> Result<String> {
    let maker = Cache::new(rig)?;
    let registry = family(rig, maker.work.path(), IMAGES, OWN_BYTES)?;
    let mut command = Subject::new(rig, "python")?.command;
    command
        .last_mut()
        .context("python has no command")?
        .insert_str(0, "open('/own', 'rb').read(); ");
    let mut pack_bytes = 0;
    for member in 0..IMAGES {
        let [plain, packed] =
            ["", "-packed"].map(|end| format!("{}/family:{member}{end}", registry.address()));
        output(maker.lazuli(&["optimize", &plain, &packed, "--"]).args(&command))?;
        pack_bytes += layer_bytes(&format!("docker://{packed}"))?
            - layer_bytes(&format!("docker://{plain}"))?;
    }
    let mut cold = Vec::new();
    let mut hot = Vec::new();
    for _ in 0..rounds {
        let link = Link::start(registry.address(), Profile::REFERENCE)?;
        let images = Vec::from_iter(
            (0..IMAGES).map(|member| format!("{}/family:{member}-packed", link.address())),
        );
        let cache = Cache::new(rig)?;
        cold.push(cache.start(&images, &command)?);
    }
    // The same containers on the unpacked files, as the start benchmark's hot contender runs them.
    let mut python = Subject::new(rig, "python")?;
    python.prepare(Contender::Hot)?;
    for _ in 0..rounds {
        let started = Instant::now();
        at_once(IMAGES, |_| start_hot(&python, &python.command, rig.work_dir()?.path()))?;
        hot.push(started.elapsed().as_secs_f64());
    }
    let download = pack_bytes as f64 / Profile::REFERENCE.total_rate;
    let [cold, hot] = [cold, hot].map(|samples| median(&samples));
    Ok(format!(
        "{IMAGES} packed images at once, on the reference link\n  all ready in {cold:.2} s; their packs \
         have {:.0} MB and need {download:.2} s; {IMAGES} hot starts take {hot:.2} s\n  \
         {:.2}x the download, plus the hot starts; target: 1.3x\n",
        pack_bytes as f64 / 1e6,
        (cold - hot) / download
    ))
}

fn files(rig: &Rig) -> Result<String> {
    let cache = Cache::new(rig)?;
    let work = cache.work.path();
    let (source, _) =
        crate::convert::generated(FILES, &work.join("source")).context("no such image")?;
    let registry = Registry::start(&work.join("registry"))?;
    let image = format!("{}/files:1", registry.address());
    output(&mut cache.lazuli(&["convert", &source, &image]))?;

    let (target, mut mount) = cache.mount(&image)?;
    let status = format!("/proc/{}/status", cache.daemon_pid()?);
    let is_done = AtomicBool::new(false);
    let watch = || {
        let mut peak = 0.0_f64;
        while !is_done.load(Relaxed) {
            peak = peak.max(proc_number(&status, "RssAnon:")? + proc_number(&status, "RssShmem:")?);
            std::thread::sleep(SAMPLE_INTERVAL);
        }
        anyhow::Ok(peak * 1024.0)
    };
    let mut use_it = || {
        output(&mut mount)?;
        output(
            Command::new("find")
                .arg(&target.0)
                .args(["-name", "file-*00", "-exec", "cat", "{}", "+"]),
        )?;
        output(&mut cache.lazuli(&["pull", &image, "--transport", "erofs"]))
    };
    let (peak, used) = std::thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let used = use_it();
        is_done.store(true, Relaxed);
        (watcher.join(), used)
    });
    used?;
    Ok(format!(
        "an image of a million files, mounted, walked, read in part and pulled\n  \
         the daemon's peak memory without mapped files {:.0} MB; target: 150 MB; with them {:.0} MB\n",
        peak.ok().context("the watcher failed")?? / 1e6,
        proc_number(&status, "VmHWM:")? * 1024.0 / 1e6
    ))
}
