//! The snapshotter's mounts. It runs in the serving process, so each is made and removed by a child.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Stdio};

use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use super::{Options, Transport, attach, lazy_disk, loop_device, warm_pack};
use crate::idmap::IdMap;
use crate::own_command;
use crate::service::{Client, OpenImage};
use lazuli_engine::OpenRequest;

/// The hidden command that calls [`work`].
pub const COMMAND: &str = "mount-job";
/// Where an image's files are in its folder.
pub const TREE: &str = "fs";
/// Kata accepts a disk under no other name.
const DISK: &str = "layer.erofs";

type Failure = Box<dyn std::error::Error>;

/// Each begins by clearing the folder that it is given.
#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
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

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Form {
    Tree(Transport),
    /// A tree whose source is one disk, which a VMM can take.
    Disk,
}

/// The child keeps its image open until this is dropped.
pub(crate) struct Done {
    _input: ChildStdin,
}

impl Job {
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

    fn perform(self, folder: &Path) -> Result<Option<OpenImage>, Failure> {
        clear(folder)?;
        let create = |path: PathBuf| fs::create_dir_all(&path).map(|()| path);
        match self {
            Self::Clear => Ok(None),
            Self::Map { sources, idmap } => {
                let namespace = idmap.namespace()?;
                for (index, source) in sources.iter().enumerate() {
                    namespace.bind(source, &create(folder.join(index.to_string()))?)?;
                }
                Ok(None)
            }
            Self::Image { cache, request, form } => {
                let daemon = Client::connect_if_running(&cache).ok_or("the daemon has stopped")?;
                let tree = create(folder.join(TREE))?;
                let Form::Tree(transport) = form else {
                    let image = daemon.open(*request, Transport::Fuse)?;
                    lazy_disk(&image, &folder.join(DISK))?;
                    mount_disk(&folder.join(DISK), &tree)?;
                    return Ok(Some(image));
                };
                let image = daemon.open(*request, transport)?;
                attach(&image, &tree, Options { transport, ..Options::default() }, false)?;
                Ok(Some(image))
            }
        }
    }
}

/// Kata finds the disk by the source of this mount.
fn mount_disk(disk: &Path, tree: &Path) -> io::Result<()> {
    let device = loop_device::attach(&fs::File::open(disk)?)?;
    let (name, flags) = (
        fs::read_link(lazuli_engine::sys::path_of(&device))?,
        MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOSUID,
    );
    Ok(rustix::mount::mount(name, tree, "erofs", flags, None)?)
}

/// Containers keep what they have mounted. Nothing here descends into a mount.
fn clear(folder: &Path) -> io::Result<()> {
    let mut paths = Vec::from_iter(lazuli_engine::cache::children(folder));
    // The disk goes first, so that the daemon gives up on the reads which its EROFS still waits for.
    paths.sort_by_key(|path| !path.ends_with(DISK));
    for path in paths {
        while rustix::mount::unmount(&path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {
        }
        if path.ends_with(DISK) { fs::remove_file(path) } else { fs::remove_dir(path) }?;
    }
    if folder.exists() { fs::remove_dir(folder) } else { Ok(()) }
}

/// The child's life. It answers as soon as the mount is usable, and warms it afterwards.
pub fn work() -> io::Result<()> {
    let mut input = io::stdin().lines();
    let (job, folder): (Job, PathBuf) =
        serde_json::from_str(&input.next().transpose()?.unwrap_or_default())?;
    let is_tree = matches!(job, Job::Image { form: Form::Tree(_), .. });
    let outcome = job.perform(&folder).inspect_err(|_| _ = clear(&folder));
    let answer = outcome.as_ref().map(drop).map_err(|error| lazuli_engine::describe(&**error));
    writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?)?;
    if let (Ok(Some(image)), true) = (&outcome, is_tree) {
        warm_pack(image, &folder.join(TREE), Options::default());
    }
    input.for_each(drop);
    Ok(())
}
