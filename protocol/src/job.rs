//! The snapshotter's mounts. It runs in the serving process, so each is made and removed by a child.
//!
//! The child reads one line of JSON with the job and its folder, and answers with one line.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Stdio};

use lazuli_engine::OpenRequest;
use serde::{Deserialize, Serialize};

use crate::Transport;
use crate::idmap::IdMap;
use crate::program::own_command;

/// The hidden command that calls `lazuli_client::mount::jobs::work`.
pub const COMMAND: &str = "mount-job";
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
        let mut command = own_command();
        let mut child =
            command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        std::thread::Builder::new().name("mount-job".into()).spawn(move || child.wait())?;
        let (mut input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        input.write_all(format!("{}\n", serde_json::to_string(&(self, folder))?).as_bytes())?;
        let answer = BufReader::new(output).lines().next();
        let answer = answer.ok_or(io::Error::other("the mounting process died"))??;
        serde_json::from_str::<Result<(), String>>(&answer)?.map_err(io::Error::other)?;
        Ok(Done { _input: input })
    }
}
