//! The chunks that a sparse file has gained since it was last synced.
//!
//! A process that is killed leaves its writes in the page cache, so the next one may believe them.
//! A power cut does not. So the journal begins with a stamp of the boot and of the data file, and
//! counts only while both are the same. A claim for each chunk follows.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use zerocopy::{FromBytes, IntoBytes};

use super::claims::Claim;
use crate::sys;

type Stamp = [u8; blake3::OUT_LEN];

#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    /// Missing on a system that does not tell its boots apart.
    stamp: Option<Stamp>,
    /// In the order of writing.
    pub claims: Vec<Claim>,
    /// How many of them the file holds.
    saved: usize,
}

pub fn path_for(data: &Path) -> PathBuf {
    data.with_added_extension("journal")
}

impl Journal {
    /// Reads what an earlier process noted of the file at `data`, which has this many pages.
    pub fn open(data: &Path, pages: u32) -> Self {
        let path = path_for(data);
        let stamp = stamp_for(data);
        let stored = fs::read(&path).unwrap_or_default();
        let records = stamp.and_then(|stamp| stored.strip_prefix(&stamp)).unwrap_or_default();
        // Where the journal itself was cut and written again, it has a hole.
        let is_whole = |claim: &Claim| claim.size != 0 && claim.pages().end <= pages;
        let claims: Vec<Claim> = records
            .chunks_exact(size_of::<Claim>())
            .map_while(|record| Claim::read_from_bytes(record).ok().filter(is_whole))
            .collect();
        Self { path, stamp, saved: claims.len(), claims }
    }

    /// Appends the claims that the file lacks. It is opened each time, to spare a descriptor.
    pub fn save(&mut self) -> io::Result<()> {
        let Some(stamp) = self.stamp.filter(|_| self.saved < self.claims.len()) else {
            return Ok(());
        };
        let is_new = self.saved == 0;
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(is_new)
            .mode(0o600)
            .open(&self.path)?;
        if is_new {
            file.write_all_at(&stamp, 0)?;
        }
        let offset = size_of::<Stamp>() + self.saved * size_of::<Claim>();
        file.write_all_at(self.claims[self.saved..].as_bytes(), offset as u64)?;
        self.saved = self.claims.len();
        Ok(())
    }

    /// Starts the journal anew with only these claims.
    pub fn replace(&mut self, claims: Vec<Claim>) {
        _ = fs::remove_file(&self.path);
        self.claims = claims;
        self.saved = 0;
        // What the journal lacks is fetched again.
        _ = self.save();
    }
}

fn stamp_for(data: &Path) -> Option<Stamp> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(b"journal 1");
    hasher.update(&sys::boot_id().ok()?);
    hasher.update(sys::identity(data).ok()?.as_bytes());
    Some(hasher.finalize().into())
}
