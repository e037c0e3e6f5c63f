//! The programs and folders that all measurements share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::output;

pub struct Rig {
    /// Keeps prepared images between runs.
    pub store: PathBuf,
    work: PathBuf,
    lazuli: PathBuf,
    run_tree: PathBuf,
}

impl Rig {
    /// Also moves this process into a mount namespace of its own, so that no mount survives it.
    pub fn new(lazuli: Option<PathBuf>) -> Result<Self> {
        lazuli_runner::isolate()?;
        let (lab, program) = (lazuli_smoke::lab::dir()?, std::env::current_exe()?);
        let work = lab.join("work");
        fs::create_dir_all(&work)?;
        // Each work folder is named after its process; those of interrupted runs can be large.
        for entry in fs::read_dir(&work)? {
            let entry = entry?;
            let name = entry.file_name().display().to_string();
            if !Path::new("/proc").join(name.split('-').next().unwrap_or_default()).exists() {
                _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(Self {
            store: lab.join("registry"),
            work,
            lazuli: lazuli.unwrap_or_else(|| program.with_file_name("lazuli")),
            run_tree: program.with_file_name("run-tree"),
        })
    }

    pub fn work_dir(&self) -> Result<TempDir> {
        Ok(TempDir::with_prefix_in(format!("{}-", std::process::id()), &self.work)?)
    }

    pub fn lazuli(&self) -> Command {
        Command::new(&self.lazuli)
    }

    /// The container that `lazuli run` would start, on `root` and with `work/config.json`.
    pub fn container(&self, root: &Path, work: &Path, command: &[String]) -> Command {
        let mut run = Command::new(&self.run_tree);
        run.arg(root).arg(work.join("config.json")).arg(work).arg("--").args(command);
        run
    }

    /// Keeps one run's writes from slowing down the next.
    pub fn sync(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.work)?)?)
    }
}

/// Loads every file below `dir` into the page cache.
pub fn load(dir: &Path) -> Result<()> {
    let sink = File::create("/dev/null")?;
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            load(&entry.path())?;
            continue;
        }
        if entry.file_type()?.is_symlink() {
            continue;
        }
        let file = File::open(entry.path())?;
        while rustix::fs::sendfile(&sink, &file, None, 1 << 30)? > 0 {}
    }
    Ok(())
}

/// One of the programs that are built with this one.
pub fn sibling(name: &str) -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?.with_file_name(name)))
}

pub fn lazuli(cache: &Path, arguments: &[&str]) -> Result<Command> {
    let mut command = sibling("lazuli")?;
    command.env("LAZULI_CACHE", cache).args(arguments);
    Ok(command)
}

pub fn daemon_pid(cache: &Path) -> Result<u32> {
    pid_in_status(&mut lazuli(cache, &[])?)
}

/// Asks the binary that `lazuli` runs for its daemon's pid.
pub fn pid_in_status(lazuli: &mut Command) -> Result<u32> {
    let status = output(lazuli.args(["status", "--json"]))?;
    Ok(serde_json::from_value(serde_json::from_slice::<serde_json::Value>(&status)?["pid"].take())?)
}

/// Returns once the daemon has let go of the folder, and so of /dev/cachefiles.
pub fn stop_daemon(cache: &Path) -> Result<()> {
    stop(daemon_pid(cache)?, cache)
}

pub fn stop(daemon: u32, cache: &Path) -> Result<()> {
    output(Command::new("sh").args(["-c", &format!("kill {daemon}")]))?;
    Ok(std::fs::File::open(cache)?.lock()?)
}
