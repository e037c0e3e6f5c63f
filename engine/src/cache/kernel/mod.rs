//! The kernel's store: the files that cachefiles keeps for the `fscache` transport.
//!
//! The kernel believes every block of them that is no hole, and they cannot be synced one by one.
//! So a mark is on disk for as long as they may change, and a mark that an earlier boot left
//! discards them all, together with the claims on them.

mod device;
mod file;
mod recent;
mod store;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

pub use self::device::Device;
pub use self::file::{KernelFile, Pages};
pub use self::recent::Recent;
pub(super) use self::store::{KernelStore, read_record};
use super::{Error, at, create_private_folder, sealed};

#[derive(Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub(super) fn claims(&self) -> PathBuf {
        self.0.join("claims")
    }

    fn volumes(&self) -> PathBuf {
        self.0.join("cache")
    }

    fn mark(&self) -> PathBuf {
        self.0.join("in-use")
    }

    /// Must come before the kernel gets the folder.
    pub fn begin_use(&self) -> Result<(), Error> {
        let boot = crate::sys::boot_id().map_err(at(&self.mark()))?;
        if self.mark().exists() && sealed::read(&self.mark()).is_none_or(|marked| marked != boot) {
            tracing::warn!("discarding fscache's files, which were open when the machine stopped");
            for folder in [self.claims(), self.volumes()].iter().filter(|folder| folder.exists()) {
                fs::remove_dir_all(folder).map_err(at(folder))?;
            }
            self.sync()?;
        }
        create_private_folder(&self.claims())?;
        sealed::remove_unfinished(&self.claims());
        sealed::write(&self.mark(), true, |mark| mark.write_all(&boot))
            .map(drop)
            .map_err(at(&self.mark()))
    }

    /// For a daemon that inherits the device.
    pub fn continue_use(&self) -> Result<(), Error> {
        if self.mark().exists() { Ok(()) } else { self.begin_use() }
    }

    /// Nothing may be written to the kernel's files from this call on.
    pub fn end_use(&self) -> Result<(), Error> {
        self.sync()?;
        fs::remove_file(self.mark()).map_err(at(&self.mark()))?;
        File::open(&self.0).and_then(|folder| folder.sync_all()).map_err(at(&self.0))
    }

    fn sync(&self) -> Result<(), Error> {
        crate::sys::sync_filesystem(&self.0).map_err(at(&self.0))
    }

    /// Each file with its key. A new one has no name until its first mount ends.
    pub(super) fn files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let files = super::children(&self.volumes())
            .flat_map(|volume| super::children(&volume))
            .flat_map(|fan| super::children(&fan));
        files.filter_map(|path| Some((path.file_name()?.to_str()?.strip_prefix('D')?.into(), path)))
    }
}
