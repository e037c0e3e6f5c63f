//! Mounts an image's flat disk over a file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::{Error, Result, Setuid, fuse, withdraw};
use crate::OpenImage;
use lazuli_protocol::{Access, Mount, Transport, View, mount_table};

/// Mounts the disk on `target`. An empty file that is there already gives it its owner and
/// permissions.
pub fn lazy_disk(image: &OpenImage, target: &Path) -> Result<()> {
    let created = File::options().write(true).create_new(true).mode(0o600).open(target).map(drop);
    let is_new = created.is_ok();
    let mount = || {
        created.or_else(|error| if target.exists() { Ok(()) } else { Err(error) })?;
        let path = target.canonicalize()?;
        let file = target.metadata()?;
        if !file.is_file() || file.len() > 0 {
            return Err(io::Error::other("it exists and is not an empty file"));
        }
        let access = Access { uid: file.uid(), gid: file.gid(), mode: file.mode() };
        fuse::mount(image, &path, View::Disk(access), Setuid::Ignored)?;
        let register = || {
            let device = mount_table::at(&path)?.ok_or(io::ErrorKind::NotFound)?.device;
            let path = path.clone();
            let reason = "a disk that fills on demand".into();
            let mount = Mount { path, transport: Transport::Fuse, reason, device, private: false };
            image.mounted(mount).map_err(io::Error::other)
        };
        register().inspect_err(|_| withdraw(&path))
    };
    mount().map_err(|error| {
        _ = is_new.then(|| fs::remove_file(target));
        Error::Target(target.into(), error)
    })
}
