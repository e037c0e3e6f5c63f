//! Finds out whether fscache can work here, and gives the kernel its folder.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lazuli_engine::cache::kernel::{Device, Folder};
use lazuli_engine::cache::{self, at};
use lazuli_engine::sys::path_of;
use lazuli_rafs::layout::BLOCK_SIZE;
use rustix::fs::FsWord;
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, fsconfig_set_string, fsopen};

const PATH: &str = "/dev/cachefiles";
/// The kernel would take some others too, but on one that calls a hole data, readers get zeros.
const EXACT_ABOUT_HOLES: [FsWord; 2] = [libc::EXT4_SUPER_MAGIC as _, libc::XFS_SUPER_MAGIC as _];

/// Why fscache cannot be used here.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("there is no {PATH}, which needs a kernel with CONFIG_CACHEFILES_ONDEMAND")]
    NoDevice,
    #[error("this kernel lacks {0}")]
    Lacks(&'static str),
    #[error("it needs root")]
    NotRoot,
    #[error("another program has {PATH}, which opens once on a machine")]
    Busy,
    #[error("it needs pages of 4 KiB, and this kernel has larger ones")]
    PageSize,
    #[error("{} is not on ext4 or XFS with blocks of 4 KiB; choose another --cache", .0.display())]
    Filesystem(PathBuf),
    #[error("cannot set up {PATH}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// Whether this kernel's EROFS can read through fscache, with shared domains. It mounts nothing.
fn supports_fscache() -> bool {
    let Ok(context) = fsopen("erofs", FsOpenFlags::FSOPEN_CLOEXEC) else { return false };
    // A kernel without the feature may accept the option, and only leave a message about it.
    fsconfig_set_string(&context, "domain_id", "probe").is_ok()
        && rustix::io::read(&context, &mut [0; 256]) == Err(Errno::NODATA)
}

/// Opens the device, if it could serve a cache on the filesystem of `place`.
pub fn open_device(place: &Path) -> Result<File, Unusable> {
    let file = File::options().read(true).write(true).open(PATH);
    let file = file.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Unusable::NoDevice,
        io::ErrorKind::PermissionDenied => Unusable::NotRoot,
        io::ErrorKind::ResourceBusy => Unusable::Busy,
        _ => error.into(),
    })?;
    if !supports_fscache() {
        return Err(Unusable::Lacks("CONFIG_EROFS_FS_ONDEMAND"));
    }
    if rustix::param::page_size() as u64 != BLOCK_SIZE {
        return Err(Unusable::PageSize);
    }
    let existing = place.ancestors().find(|path| path.exists()).unwrap_or(place);
    let filesystem = rustix::fs::statfs(existing).map_err(io::Error::from)?;
    if !EXACT_ABOUT_HOLES.contains(&filesystem.f_type) || filesystem.f_bsize as u64 != BLOCK_SIZE {
        return Err(Unusable::Filesystem(place.into()));
    }
    Ok(file)
}

/// Gives the kernel `folder`, in on-demand mode.
pub fn bind(folder: &Folder) -> Result<Device, Unusable> {
    let device = Device(Arc::new(open_device(&folder.0)?.into()));
    cache::create_private_folder(&folder.0)?;
    let opened = File::open(&folder.0).map_err(at(&folder.0))?;
    folder.begin_use()?;
    // The kernel does not follow a link at the end of this path.
    device.command(&format!("dir {}/.", path_of(&opened).display()))?;
    device.command("tag lazuli")?;
    device.command("bind ondemand")?;
    Ok(device)
}
