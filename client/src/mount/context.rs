//! Linux's mount API. It takes options one by one, so no text is ever parsed as a list of them.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::CWD;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};

/// Whether a mount honours setuid bits and file capabilities.
///
/// An overlay above the mount decides that for itself, so containers keep both either way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Setuid {
    /// An image's author cannot give the host's users privileges.
    #[default]
    Ignored,
    Honoured,
}

/// A mount that is being configured.
pub struct Context(OwnedFd);

impl Context {
    /// Begins a read-only mount.
    pub fn new(filesystem: &str) -> io::Result<Self> {
        let context = Self(rustix::mount::fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?);
        context.flag("ro")?;
        Ok(context)
    }

    /// Sets an option that has no value.
    pub fn flag(&self, key: &str) -> io::Result<()> {
        Ok(rustix::mount::fsconfig_set_flag(&self.0, key)?)
    }

    /// Sets an option to `value`.
    pub fn option(&self, key: &str, value: impl rustix::path::Arg) -> io::Result<()> {
        Ok(rustix::mount::fsconfig_set_string(&self.0, key, value)?)
    }

    /// Makes the mount, attached nowhere. An image's device nodes do not open the host's devices
    /// through it.
    pub fn create(self, setuid: Setuid) -> io::Result<OwnedFd> {
        rustix::mount::fsconfig_create(&self.0)?;
        let mut attributes = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NODEV;
        attributes.set(MountAttrFlags::MOUNT_ATTR_NOSUID, setuid == Setuid::Ignored);
        Ok(rustix::mount::fsmount(&self.0, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
    }
}

/// Puts a detached mount on `target`.
pub fn attach(mount: OwnedFd, target: &Path) -> io::Result<()> {
    Ok(rustix::mount::move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
