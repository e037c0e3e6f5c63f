//! How much of the disk a snapshot takes.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::api::Usage;
use super::database::LazyImage;
use super::{Result, Snapshotter, at};
use lazuli_engine::cache::{SECTOR_SIZE, children};

/// Counts the folder itself, and a file with several names once. A running container may remove files meanwhile.
pub fn of_folder(root: &Path) -> Result<Usage> {
    root.symlink_metadata().map_err(at(root))?;
    let mut usage = Usage::default();
    let mut linked = HashSet::new();
    let mut left = vec![root.to_owned()];
    while let Some(path) = left.pop() {
        let Ok(file) = path.symlink_metadata() else { continue };
        if file.is_dir() {
            left.extend(children(&path));
        } else if file.nlink() > 1 && !linked.insert(file.ino()) {
            continue;
        }
        usage.size += file.blocks() * SECTOR_SIZE;
        usage.inodes += 1;
    }
    Ok(usage)
}

impl Snapshotter {
    /// What it has in the cache now. A shared blob is split among its images, so that their sum is true.
    /// `own` is what the snapshot has in its folder.
    pub(super) fn usage_of_image(&self, image: &LazyImage, own: Usage) -> Result<Usage> {
        let entries = self.host.cache_entries().map_err(std::io::Error::other);
        let entries = entries.map_err(at(self.host.cache_folder()))?;
        let database = self.database.lock();
        let mut usage = own;
        for entry in entries.iter().filter(|entry| image.files.contains(&entry.name)) {
            let sharing =
                database.images().filter(|other| other.files.contains(&entry.name)).count();
            usage.size += entry.bytes / sharing.max(1) as u64;
            usage.inodes += 1;
        }
        Ok(usage)
    }
}
