//! Makes FUSE mounts and hands them to the daemon.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use super::context::{self, Context, Setuid};
use crate::OpenImage;
use lazuli_engine::socket::receive_fd;
use lazuli_protocol::View;

/// The kernel's table gives our FUSE mounts this type.
pub const FILESYSTEM: &str = "fuse.lazuli";

/// Makes a served mount that is attached nowhere. It lasts while any file in it is open.
pub fn detached(image: &OpenImage, view: View, setuid: Setuid) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device
        .map_err(|error| io::Error::new(error.kind(), format!("cannot open /dev/fuse: {error}")))?;
    let context = Context::new("fuse")?;
    context.option("source", "lazuli")?;
    context.option("subtype", "lazuli")?;
    context.option("fd", device.as_raw_fd().to_string())?;
    context.option("rootmode", if matches!(view, View::Disk(_)) { "100000" } else { "40000" })?;
    context.option("user_id", "0")?;
    context.option("group_id", "0")?;
    // Containers run as any user, and EROFS reads blobs in the name of whoever reads a file.
    context.flag("allow_other")?;
    if !matches!(view, View::BlobFiles) {
        context.flag("default_permissions")?;
    }
    let mount = context.create(setuid)?;
    image.serve(view, device.into()).map_err(io::Error::other)?;
    Ok(mount)
}

/// Mounts `view` on `target`. A user other than root does that through fusermount3.
pub fn mount(image: &OpenImage, target: &Path, view: View, setuid: Setuid) -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        return context::attach(detached(image, view, setuid)?, target);
    }
    if setuid == Setuid::Honoured {
        return Err(io::Error::other("--suid needs root"));
    }
    // Only its owner can enter this mount, and may read the whole image anyway. So permissions are not checked.
    let (ours, theirs) = UnixStream::pair()?;
    fusermount(&["-o", "ro,fsname=lazuli,subtype=lazuli"], target, OwnedFd::from(theirs).into())?;
    let served =
        receive_fd(&ours).and_then(|device| image.serve(view, device).map_err(io::Error::other));
    served.inspect_err(|_| _ = unmount_as_user(target))
}

/// Unmounts through fusermount3, which needs no root.
pub fn unmount_as_user(target: &Path) -> io::Result<()> {
    fusermount(&["-u"], target, Stdio::null())
}

/// fusermount3 sends the mounted device back over `socket`.
fn fusermount(arguments: &[&str], target: &Path, socket: Stdio) -> io::Result<()> {
    let output = Command::new("fusermount3")
        .args(arguments)
        .arg("--")
        .arg(target)
        .env("_FUSE_COMMFD", "0")
        .stdin(socket)
        .output();
    let output = output.map_err(|error| {
        io::Error::other(format!(
            "cannot run fusermount3, which the fuse3 package installs: {error}"
        ))
    })?;
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(
            String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; "),
        )),
    }
}
