//! Mounts the bootstrap with the kernel's EROFS. A blob is its cache file if that is complete, else a served file.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use lazuli_engine::sys::path_of;

use super::context::{self, Context, Setuid};
use super::{fuse, loop_device};
use crate::OpenImage;
use lazuli_protocol::View;

/// Mounts the image on `target`, and returns a few words on how the kernel reads it.
pub fn mount(image: &OpenImage, target: &Path, setuid: Setuid) -> io::Result<&'static str> {
    if !rustix::process::geteuid().is_root() {
        return Err(io::Error::other("it needs root"));
    }
    let context = new_context()?;
    let blobs = &image.info.blobs;
    let is_pulled = blobs.iter().all(|blob| blob.complete.is_some());
    // Only EROFS's open files keep this mount alive, so the serving ends with the EROFS mount.
    let served = if is_pulled {
        None
    } else {
        Some(fuse::detached(image, View::BlobFiles, Setuid::Ignored)?)
    };

    let mut files = vec![File::open(&image.info.bootstrap)?];
    for (index, blob) in blobs.iter().enumerate() {
        let path = blob
            .complete
            .clone()
            .or_else(|| Some(path_of(served.as_ref()?).join(index.to_string())));
        files.push(File::open(path.unwrap_or_default())?);
    }
    // Reads of served files become asynchronous. And SIGKILL cuts a buffered read short, which
    // kernels before 7.0 pad with zeros for every later reader. Without the option, all reads are direct.
    _ = context.flag("directio");
    let (mount, how) = match create(context, &files, setuid) {
        Ok(mount) => (mount, "the kernel reads files"),
        Err(_) => {
            let devices = files.iter().map(loop_device::attach).collect::<io::Result<Vec<_>>>()?;
            (
                create(new_context()?, &devices, setuid)?,
                "the kernel reads loop devices, as it cannot read these files",
            )
        }
    };
    context::attach(mount, target)?;
    Ok(how)
}

fn new_context() -> io::Result<Context> {
    Context::new("erofs").map_err(|error| match error.raw_os_error() {
        Some(libc::ENODEV) => io::Error::other("this kernel lacks CONFIG_EROFS_FS"),
        _ => error,
    })
}

/// The first file is the bootstrap.
fn create(context: Context, files: &[File], setuid: Setuid) -> io::Result<OwnedFd> {
    for (index, file) in files.iter().enumerate() {
        context.option(if index == 0 { "source" } else { "device" }, path_of(file))?;
    }
    context.create(setuid)
}
