//! The child process that makes and removes the snapshotter's mounts.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use lazuli_protocol::Transport;
use lazuli_protocol::job::{DISK, Form, Job, TREE};
use rustix::mount::{MountFlags, UnmountFlags};

use super::{Options, attach, lazy_disk, loop_device, warm_pack};
use crate::idmap::Namespace;
use crate::{Client, OpenImage};

type Failure = Box<dyn std::error::Error>;

fn perform(job: Job, folder: &Path) -> Result<Option<OpenImage>, Failure> {
    clear(folder)?;
    let create = |path: PathBuf| fs::create_dir_all(&path).map(|()| path);
    match job {
        Job::Clear => Ok(None),
        Job::Map { sources, idmap } => {
            let namespace = Namespace::new(&idmap)?;
            for (index, source) in sources.iter().enumerate() {
                namespace.bind(source, &create(folder.join(index.to_string()))?)?;
            }
            Ok(None)
        }
        Job::Image { cache, request, form } => {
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

/// Kata finds the disk by the source of this mount.
fn mount_disk(disk: &Path, tree: &Path) -> io::Result<()> {
    let device = loop_device::attach(&fs::File::open(disk)?)?;
    let name = fs::read_link(lazuli_engine::sys::path_of(&device))?;
    let flags = MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOSUID;
    Ok(rustix::mount::mount(name, tree, "erofs", flags, None)?)
}

/// Removes the folder and its mounts, and descends into none. Containers keep what they have
/// mounted.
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

/// Does one job as the child. It answers as soon as the mount is usable, and warms it afterwards.
pub fn work() -> io::Result<()> {
    let mut input = io::stdin().lines();
    let (job, folder): (Job, PathBuf) =
        serde_json::from_str(&input.next().transpose()?.unwrap_or_default())?;
    let is_tree = matches!(job, Job::Image { form: Form::Tree(_), .. });
    let outcome = perform(job, &folder).inspect_err(|_| _ = clear(&folder));
    let answer = outcome.as_ref().map(drop).map_err(|error| lazuli_engine::describe(&**error));
    writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?)?;
    if let (Ok(Some(image)), true) = (&outcome, is_tree) {
        warm_pack(image, &folder.join(TREE), Options::default());
    }
    input.for_each(drop);
    Ok(())
}
