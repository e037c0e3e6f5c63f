//! The client's side of the transports: making, warming and removing mounts.

pub(crate) mod context;
mod disk;
mod erofs;
mod fscache;
mod fuse;
pub mod jobs;
mod loop_device;
mod warm;

use std::io;
use std::path::{Path, PathBuf};

use rustix::mount::UnmountFlags;

pub use self::context::Setuid;
pub use self::disk::lazy_disk;
pub use self::warm::warm;
use crate::{Client, OpenImage};
use lazuli_engine::Progress;
use lazuli_protocol::{Mount, Transport, View, mount_table};

/// Why an image cannot be mounted or unmounted.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot mount on {}", .0.display())]
    Target(PathBuf, #[source] io::Error),
    #[error("cannot mount with the {0} transport")]
    Transport(Transport, #[source] io::Error),
    #[error("no transport works here ({0})")]
    NoTransport(String),
    #[error(
        "cannot turn off read-ahead to record exact pages, which needs root and a writable /sys"
    )]
    ReadAhead(#[source] io::Error),
    #[error("no image is mounted on {}", .0.display())]
    NotMounted(PathBuf),
    #[error("cannot unmount {}", .0.display())]
    Unmount(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Daemon(#[from] crate::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, Default, clap::Args)]
pub struct Options {
    /// How the kernel gets the image's files
    #[arg(long, value_enum, default_value_t)]
    pub transport: Transport,
    /// Note exactly the pages that are read, for `lazuli trace`; reads are slower
    #[arg(long, conflicts_with = "transport")]
    pub record: bool,
    #[arg(skip)]
    pub setuid: Setuid,
}

impl Options {
    /// The transport to use. Only FUSE says which of the files that share a chunk was read.
    pub fn wanted(self) -> Transport {
        if self.record { Transport::Fuse } else { self.transport }
    }
}

/// Fetches the whole image into the store that it was opened for.
pub(crate) fn pull(
    image: &OpenImage,
    keep: bool,
    report: &mut dyn FnMut(Progress),
) -> Result<Progress> {
    // The kernel's files can be written only while they are mounted.
    let mount =
        image.fscache.is_ok().then(|| fscache::detached(image, Setuid::Ignored)).transpose();
    let _mount = mount.map_err(|error| Error::Transport(Transport::Fscache, error))?;
    Ok(image.fetch_all(keep, report)?)
}

/// Mounts the image. It returns once `target` is usable and the pack's pages have been asked for.
pub fn mount(image: &mut OpenImage, target: &Path, options: Options) -> Result<Mount> {
    let mount = image.retry_after_restart(|image| attach(image, target, options, false))?;
    warm_pack(image, &mount.path, options);
    Ok(mount)
}

/// Mounts a container's own root, in a mount namespace that ends with the caller. It is not warmed.
pub fn mount_privately(image: &mut OpenImage, target: &Path, options: Options) -> Result<Mount> {
    image.retry_after_restart(|image| attach(image, target, options, true))
}

fn warm_pack(image: &OpenImage, root: &Path, options: Options) {
    if let Some(pack) = pack_to_warm(image, options) {
        warm::warm(root, &pack);
    }
}

/// The pages that [`warm`] should ask for, if there are any.
pub fn pack_to_warm(image: &OpenImage, options: Options) -> Option<lazuli_rafs::Trace> {
    image.info.pack.as_ref().filter(|pack| pack.streamed && !options.record)?;
    image.pack().ok()
}

fn attach(image: &OpenImage, target: &Path, options: Options, private: bool) -> Result<Mount> {
    let bad_target = |error| Error::Target(target.into(), error);
    let path = target.canonicalize().map_err(bad_target)?;
    if !path.is_dir() {
        return Err(bad_target(io::ErrorKind::NotADirectory.into()));
    }
    if path.to_str().is_none() {
        return Err(bad_target(io::Error::other("its name is not UTF-8")));
    }
    let (transport, reason) = choose(image, &path, options)?;
    let register = || {
        let device = mount_table::at(&path)
            .map_err(bad_target)?
            .ok_or_else(|| Error::NotMounted(path.clone()))?
            .device;
        if options.record {
            std::fs::write(format!("/sys/class/bdi/{device}/read_ahead_kb"), "0")
                .map_err(Error::ReadAhead)?;
        }
        let mount = Mount { path: path.clone(), transport, reason, device, private };
        image.mounted(mount.clone())?;
        Ok(mount)
    };
    register().inspect_err(|_| withdraw(&path))
}

/// Mounts with the transport that was asked for, or probes each by trying it.
fn choose(image: &OpenImage, target: &Path, options: Options) -> Result<(Transport, String)> {
    let wanted = options.wanted();
    let mut notes = Vec::new();
    for transport in [Transport::Fscache, Transport::Erofs, Transport::Fuse] {
        let mounted = match transport {
            _ if wanted != Transport::Auto && wanted != transport => continue,
            Transport::Fscache => fscache::detached(image, options.setuid)
                .and_then(|mount| context::attach(mount, target))
                .map(|()| "the kernel reads its own cache files"),
            Transport::Erofs => erofs::mount(image, target, options.setuid),
            _ => fuse::mount(image, target, View::Tree, options.setuid)
                .map(|()| "the daemon answers for the whole tree"),
        };
        match mounted {
            Ok(how) => {
                notes.insert(
                    0,
                    format!(
                        "{}; {how}",
                        if wanted == transport { "asked for" } else { "the best that works" }
                    ),
                );
                return Ok((transport, notes.join("; ")));
            }
            // The other transports cannot read an image that was opened in the kernel's store.
            Err(error) if wanted == transport || image.fscache.is_ok() => {
                return Err(Error::Transport(transport, error));
            }
            Err(error) => notes.push(format!("not {transport}: {error}")),
        }
    }
    Err(Error::NoTransport(notes.join("; ")))
}

/// Unmounts an image, even one whose daemon is gone.
pub fn unmount(target: &Path, cache: &Path) -> Result<()> {
    let failed = |error| Error::Unmount(target.into(), error);
    let through_parent = |error| {
        let absolute = std::path::absolute(target)?;
        let (parent, name) = absolute.parent().zip(absolute.file_name()).ok_or(error)?;
        io::Result::Ok(parent.canonicalize()?.join(name))
    };
    let path = target.canonicalize().or_else(through_parent).map_err(failed)?;
    let entry = mount_table::at(&path).map_err(failed)?;
    if !entry.is_some_and(|entry| ["erofs", fuse::FILESYSTEM].contains(&entry.filesystem.as_str()))
    {
        return Err(Error::NotMounted(target.into()));
    }
    detach(&path).map_err(failed)?;
    if let Some(daemon) = Client::connect_if_running(cache) {
        // Without this the daemon finds out by itself, a moment later.
        _ = daemon.unmounted(path);
    }
    Ok(())
}

/// Takes back a mount that nobody was told of, even if something has looked into it already.
fn withdraw(path: &Path) {
    _ = detach(path)
        .or_else(|_| rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW));
}

fn detach(path: &Path) -> io::Result<()> {
    match rustix::process::geteuid().is_root() {
        true => Ok(rustix::mount::unmount(path, UnmountFlags::NOFOLLOW)?),
        false => fuse::unmount_as_user(path),
    }
}
