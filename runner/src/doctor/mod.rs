//! What works on this machine. A transport is tried by reading a tiny image through it.

mod containerd;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use lazuli_client::Client;
use lazuli_client::mount::{self, Options};
use lazuli_engine::cache::{self, at};
use lazuli_engine::{OpenRequest, Prefetch, describe};
use lazuli_protocol::Transport;
use lazuli_registry::Reference;
use serde::Serialize;

pub use self::containerd::examine as containerd;

const CONTENT: &str = "It works.";
const REMEDIES: [(Transport, &str); 3] = [
    (
        Transport::Fscache,
        "It needs root, Linux 6.1 to 7.1 built with CONFIG_EROFS_FS_ONDEMAND and \
         CONFIG_CACHEFILES_ONDEMAND, `modprobe cachefiles`, and no cachefilesd. erofs does without.",
    ),
    (
        Transport::Erofs,
        "It needs root, Linux 5.16 or later, and `modprobe -a erofs fuse loop`. \
         A container needs CAP_SYS_ADMIN and /dev/fuse.",
    ),
    (
        Transport::Fuse,
        "It needs `modprobe fuse` and access to /dev/fuse; users other than root need the fuse3 package.",
    ),
];

/// One line of `lazuli doctor`.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub subject: String,
    pub works: bool,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Finding {
    fn new(subject: impl std::fmt::Display, outcome: Result<String, String>, remedy: &str) -> Self {
        let works = outcome.is_ok();
        let (Ok(detail) | Err(detail)) = outcome;
        Self {
            subject: subject.to_string(),
            works,
            detail,
            remedy: (!works).then(|| remedy.into()),
        }
    }
}

/// A folder in the cache for the tiny image. It is the same each time, so the cache does not grow.
pub struct ProbeFolder {
    /// What the image is to be made of.
    pub files: PathBuf,
    /// The name that it is to have.
    pub image: String,
    cache: PathBuf,
    target: PathBuf,
    _lock: File,
}

impl ProbeFolder {
    /// Makes the folder, and locks it against another `doctor`.
    pub fn new(cache: &Path) -> Result<Self, cache::Error> {
        cache::open_own_folder(cache)?;
        let folder = std::path::absolute(cache.join("doctor")).map_err(at(cache))?;
        let lock = cache::open_own_folder(&folder)?;
        let files = folder.join("files");
        let target = folder.join("mount");
        let prepare = || {
            lock.lock()?;
            [&files, &target].into_iter().try_for_each(fs::create_dir_all)?;
            let is_there = fs::read_to_string(files.join("file")).is_ok_and(|text| text == CONTENT);
            if is_there { Ok(()) } else { fs::write(files.join("file"), CONTENT) }
        };
        prepare().map_err(at(&folder))?;
        let image = format!("oci:{}/image:probe", folder.display());
        Ok(Self { files, image, cache: cache.into(), target, _lock: lock })
    }

    /// Tries each transport, in the order in which `auto` takes them.
    pub fn try_transports(&self, image: &Reference) -> Vec<Finding> {
        let finding = |(transport, remedy)| {
            let outcome = self.try_transport(image, transport).map_err(|error| describe(&*error));
            Finding::new(transport, outcome, remedy)
        };
        REMEDIES.map(finding).into()
    }

    fn try_transport(
        &self,
        image: &Reference,
        transport: Transport,
    ) -> Result<String, Box<dyn std::error::Error>> {
        let reference = image.clone();
        let registry = Default::default();
        let request = OpenRequest {
            reference,
            registry,
            platform: None,
            prefetch: Prefetch::None,
            follow_referrers: false,
            companions: None,
            identity: Default::default(),
        };
        let mut image = Client::connect(&self.cache)?.open(request, transport)?;
        // A complete blob would be read without the daemon, and so prove less.
        image.info.blobs.iter_mut().for_each(|blob| blob.complete = None);
        let mount =
            mount::mount(&mut image, &self.target, Options { transport, ..Options::default() })?;
        let read = fs::read_to_string(self.target.join("file"));
        mount::unmount(&self.target, &self.cache)?;
        match read? == CONTENT {
            true => Ok(mount.reason.split_once("; ").map_or("", |(_, how)| how).into()),
            false => Err(io::Error::other("it read wrong bytes").into()),
        }
    }
}

/// Looks for the programs that `run` starts.
pub fn programs() -> Vec<Finding> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let finding = |(subject, program, remedy)| {
        let found = std::env::split_paths(&path)
            .map(|folder| folder.join(program))
            .find(|file| file.is_file());
        let outcome =
            found.map(|file| file.display().to_string()).ok_or(format!("{program} is not on PATH"));
        Finding::new(subject, outcome, remedy)
    };
    let qemu = "qemu-system-x86_64";
    [
        ("run", "runc", "Install the runc package."),
        ("run --vm", qemu, "Install the qemu-system-x86 package."),
    ]
    .map(finding)
    .into()
}
