//! The snapshotter's mounts and conversions. It runs in the serving process, so a child does each.
//!
//! The child reads one line of JSON with the job, and answers with one line.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Stdio};

use lazuli_engine::OpenRequest;
use lazuli_registry::oci::Digest;
use lazuli_registry::{Options, Reference};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Transport;
use crate::idmap::IdMap;
use crate::program::own_command;

/// The hidden command that calls `lazuli_client::mount::jobs::work`.
pub const COMMAND: &str = "mount-job";
/// The hidden command that calls [`LayersJob::serve`].
pub const LAYERS_COMMAND: &str = "layers-job";
/// Where an image's files are in its folder.
pub const TREE: &str = "fs";
/// Kata accepts a disk under no other name.
pub const DISK: &str = "layer.erofs";

/// What the child is to do. Each job begins by clearing the folder that it is given.
#[derive(Serialize, Deserialize)]
pub enum Job {
    Image {
        cache: PathBuf,
        request: Box<OpenRequest>,
        form: Form,
    },
    /// Shows each source under its index, with shifted owners.
    Map {
        sources: Vec<PathBuf>,
        idmap: IdMap,
    },
    Clear,
}

/// How an image is mounted.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Form {
    Tree(Transport),
    /// A tree whose source is one disk, which a VMM can take.
    Disk,
}

/// The child keeps its image open until this is dropped.
pub struct Done {
    _input: ChildStdin,
}

impl Job {
    /// Has a child do the job in `folder`, and returns once its mounts are usable.
    pub fn run(&self, folder: &Path) -> io::Result<Done> {
        ask_child(COMMAND, &(self, folder)).map(|((), done)| done)
    }
}

/// Converts the lowest layers of an image. That takes memory in proportion to what the image's
/// author chose, so it is kept out of the daemon too.
#[derive(Serialize, Deserialize)]
pub struct LayersJob {
    /// An ordinary manifest, by digest.
    pub source: Reference,
    pub registry: Options,
    /// That of the highest layer to take.
    pub chain_id: String,
    pub destination: Reference,
}

impl LayersJob {
    /// Has a child do the job, and returns the digest of the new manifest.
    pub fn run(&self) -> io::Result<Digest> {
        ask_child(LAYERS_COMMAND, self).map(|(digest, _)| digest)
    }

    /// Takes one job as the child, and answers with the result of `work`.
    pub fn serve(work: impl FnOnce(Self) -> Result<Digest, String>) -> io::Result<()> {
        let mut line = String::new();
        io::stdin().read_line(&mut line)?;
        let job = serde_json::from_str(&line)?;
        // The next daemon starts the job anew, in the same folder.
        std::thread::Builder::new().spawn(|| {
            io::stdin().lines().map_while(Result::ok).for_each(drop);
            std::process::exit(0)
        })?;
        writeln!(io::stdout(), "{}", serde_json::to_string(&work(job))?)
    }
}

fn ask_child<A: DeserializeOwned>(name: &str, job: &impl Serialize) -> io::Result<(A, Done)> {
    let mut command = own_command();
    let mut child = command.arg(name).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let pipes = child.stdin.take().zip(child.stdout.take());
    std::thread::Builder::new().name(name.into()).spawn(move || child.wait())?;
    let (mut input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
    input.write_all(format!("{}\n", serde_json::to_string(job)?).as_bytes())?;
    let answer = BufReader::new(output).lines().next();
    let answer = answer.ok_or_else(|| io::Error::other(format!("the {name} process died")))??;
    let answer = serde_json::from_str::<Result<A, String>>(&answer)?.map_err(io::Error::other)?;
    Ok((answer, Done { _input: input }))
}
