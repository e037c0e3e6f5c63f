//! The folder that holds one container's specification, changes and runc state.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use oci_spec::runtime::Spec;
use rustix::mount::{MountFlags, mount};
use tempfile::TempDir;

use super::Error;
use lazuli_protocol::idmap::IdMap;

const PREFIX: &str = "lazuli-run-";
const ROOTFS: &str = "rootfs";
/// The root of a user namespace cannot enter the bundle. Each container has its own mount here.
const OPEN_ROOTFS: &str = "/run/lazuli-rootfs";
/// Files of the host's /etc, of which the container gets copies that it may change.
pub const HOST_FILES: [&str; 3] = ["resolv.conf", "hosts", "hostname"];

/// A container's folder, which is removed when this is dropped. Its lock tells [`sweep`] that it is
/// in use.
#[derive(Debug)]
pub struct Bundle {
    dir: TempDir,
    idmap: Option<IdMap>,
    _lock: File,
}

/// Where the overlay goes, seen from the bundle.
pub fn rootfs(idmap: Option<&IdMap>) -> &'static str {
    if idmap.is_some() { OPEN_ROOTFS } else { ROOTFS }
}

impl Bundle {
    /// Makes a folder in `scratch` with all that runc needs but the overlay.
    pub fn create(
        scratch: &Path,
        image_root: &Path,
        spec: &Spec,
        idmap: Option<IdMap>,
    ) -> io::Result<Self> {
        fs::create_dir_all(scratch)?;
        let bundle = Self { idmap, ..Self::create_locked(&scratch.canonicalize()?)? };
        let dir = bundle.path();
        for name in [bundle.rootfs(), "upper", "work", "mapped"] {
            fs::create_dir_all(dir.join(name))?;
        }
        // An overlay's root takes its owner and mode from the upper folder.
        let root = image_root.metadata()?;
        let give = |name: &str, owner| {
            let (uid, gid) = bundle.idmap.as_ref().map_or(owner, |idmap| idmap.on_host(owner));
            chown(dir.join(name), Some(uid), Some(gid))
        };
        give("upper", (root.uid(), root.gid()))?;
        fs::set_permissions(dir.join("upper"), root.permissions())?;
        symlink(image_root, dir.join("lower"))?;
        for name in HOST_FILES {
            let content = match fs::read(Path::new("/etc").join(name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                content => content?,
            };
            fs::write(dir.join(name), content)?;
            fs::set_permissions(dir.join(name), Permissions::from_mode(0o644))?;
            give(name, (0, 0))?;
        }
        fs::write(dir.join("config.json"), serde_json::to_vec(spec)?)?;
        Ok(bundle)
    }

    fn create_locked(scratch: &Path) -> io::Result<Self> {
        // This lock keeps a sweep from seeing the folder before it is locked itself.
        let creating = File::open(scratch)?;
        creating.lock_shared()?;
        let dir = tempfile::Builder::new()
            .prefix(PREFIX)
            .rand_bytes(12)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(scratch)?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Self { dir, idmap: None, _lock: lock })
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Where the overlay goes, seen from the folder.
    pub fn rootfs(&self) -> &'static str {
        rootfs(self.idmap.as_ref())
    }

    /// This file holds the container's PID, as runc sees it, once its command has started.
    pub fn pid_file(&self) -> PathBuf {
        self.path().join("pid")
    }

    /// runc writes its errors to this file.
    pub fn log_file(&self) -> PathBuf {
        self.path().join("log")
    }

    /// Mounts the container's root. It changes the working directory, so that no path needs
    /// escaping.
    pub fn mount_overlay(&self) -> super::Result<()> {
        let failed = |error| Error::Overlay(self.path().into(), error);
        std::env::set_current_dir(self.path()).map_err(failed)?;
        let mut options = c"lowerdir=lower,upperdir=upper,workdir=work,volatile";
        if let Some(idmap) = &self.idmap {
            lazuli_client::idmap::Namespace::new(idmap)?
                .bind(Path::new("lower"), Path::new("mapped"))?;
            options = c"lowerdir=mapped,upperdir=upper,workdir=work,volatile";
        }
        let mounted = mount("overlay", self.rootfs(), "overlay", MountFlags::empty(), options);
        mounted.map_err(|error| failed(error.into()))
    }

    /// The command that runs the container in the foreground.
    pub fn runc_run(&self) -> Command {
        runc(self.path(), &["run", "--pid-file", "pid"])
    }

    /// Removes the cgroups that a killed runc left.
    pub fn delete_container(&self) {
        delete_container(self.path());
    }
}

/// The container is named after its folder.
fn runc(dir: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new("runc");
    command.current_dir(dir).args(["--root", "state", "--log", "log"]).args(arguments);
    // Given systemd's socket, runc would wait for the container to report on it.
    command.args(dir.file_name()).env_remove("NOTIFY_SOCKET").env_remove("LISTEN_FDS");
    command
}

fn delete_container(dir: &Path) {
    let mut delete = runc(dir, &["delete", "--force"]);
    if let Err(error) = delete.stdin(Stdio::null()).output() {
        tracing::warn!("cannot delete the container of {}: {error}", dir.display());
    }
}

/// Removes what killed runs left in `scratch`.
pub fn sweep(scratch: &Path) {
    let swept = abandoned(scratch).and_then(|dirs| {
        dirs.iter().try_for_each(|(dir, _lock)| {
            delete_container(dir);
            fs::remove_dir_all(dir)
        })
    });
    if let Err(error) = swept {
        tracing::warn!("cannot remove old containers from {}: {error}", scratch.display());
    }
}

fn abandoned(scratch: &Path) -> io::Result<Vec<(PathBuf, File)>> {
    let listing = File::open(scratch)?;
    listing.lock()?;
    let mut found = Vec::new();
    for entry in fs::read_dir(scratch)? {
        let dir = entry?.path();
        if dir.file_name().and_then(OsStr::to_str).is_some_and(|name| name.starts_with(PREFIX))
            && let Ok(lock) = File::open(&dir)
            && lock.try_lock().is_ok()
            && dir.exists()
        {
            found.push((dir, lock));
        }
    }
    Ok(found)
}
