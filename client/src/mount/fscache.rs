//! Mounts the kernel's EROFS over fscache. The daemon has the image ready under the names given.

use std::io;
use std::os::fd::OwnedFd;

use super::context::{Context, Setuid};
use crate::OpenImage;

/// Makes a mount that is attached nowhere.
pub fn detached(image: &OpenImage, setuid: Setuid) -> io::Result<OwnedFd> {
    let names = image.fscache.as_ref().map_err(|reason| io::Error::other(reason.clone()))?;
    let context = Context::new("erofs")?;
    context.option("source", "lazuli")?;
    context.option("domain_id", &names.domain)?;
    context.option("fsid", &names.fsid)?;
    context.create(setuid).map_err(|error| {
        let hint = "the cache's disk may be full; see daemon.log in the cache folder";
        io::Error::new(error.kind(), format!("the kernel refuses the mount ({hint}): {error}"))
    })
}
