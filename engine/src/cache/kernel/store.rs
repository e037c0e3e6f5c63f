//! A blob in the kernel's store, with the record that says which file it is and what it may hold.
//!
//! The record is the file's key, followed by the claims of every image that has used the file.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use lazuli_rafs::{Chunk, ChunkTable};
use parking_lot::Mutex;

use super::{KernelFile, Pages, Recent};
use crate::cache::claims::{self, RecordedClaims};
use crate::cache::store::Medium;
use crate::cache::{PageSet, sealed};

const RANDOM_ID: &str = "/proc/sys/kernel/random/uuid";
/// A key is as long as the tag of a device slot.
const KEY_LEN: usize = 64;

#[derive(Debug)]
pub struct KernelStore {
    record: PathBuf,
    file: Arc<KernelFile>,
    /// Locked while the record is compared and written.
    has_record: Mutex<bool>,
    recent: Arc<Recent>,
}

/// The key and the claims in a record, unless it is missing or damaged.
pub fn read_record(path: &Path) -> Option<(String, RecordedClaims)> {
    let record = sealed::read(path)?;
    let key = str::from_utf8(record.get(..KEY_LEN)?).ok()?;
    Some((key.into(), RecordedClaims::parse(record.slice(KEY_LEN..))?))
}

impl KernelStore {
    /// A new record has a new key, so no file outlives the claims on it.
    pub fn open(record: &Path, pages: u32, recent: Arc<Recent>) -> io::Result<Self> {
        let (key, has_record) = match read_record(record) {
            Some((key, _)) => (key, true),
            None => {
                let random = std::fs::read(RANDOM_ID)?;
                let name = [record.as_os_str().as_encoded_bytes(), &random].concat();
                (blake3::hash(&name).to_hex().to_string(), false)
            }
        };
        let file = KernelFile::new(key, pages);
        Ok(Self { record: record.into(), file, has_record: Mutex::new(has_record), recent })
    }
}

impl Medium for KernelStore {
    fn ready(&self) -> &PageSet {
        &self.file.ready
    }

    /// The kernel's file outlives a killed daemon, so the claims are written before the data.
    /// They need no sync: the folder's mark is durable, and after a power cut it discards both.
    fn admit(&self, table: &Arc<ChunkTable>) -> io::Result<bool> {
        let mut has_record = self.has_record.lock();
        let known = match read_record(&self.record) {
            _ if !*has_record => RecordedClaims::default(),
            Some((_, claims)) => claims,
            // Nothing says any more what the file holds.
            None => return Ok(false),
        };
        if !claims::agree(known.iter(), claims::of_table(table)) {
            return Ok(false);
        }
        let merged = || claims::merge(known.iter(), claims::of_table(table));
        if !*has_record || merged().count() > known.iter().len() {
            sealed::write(&self.record, false, |writer| {
                writer.write_all(self.file.key.as_bytes())?;
                claims::write(merged(), writer)
            })?;
            *has_record = true;
        }
        Ok(true)
    }

    /// That takes a mount.
    fn writable(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.file.attached())
    }

    fn write(&self, chunk: &Chunk, bytes: &[u8], may_be_read_back: bool) -> io::Result<()> {
        let pages = Pages::new(chunk.page, bytes);
        if may_be_read_back {
            self.recent.add(&self.file, pages.clone());
        }
        self.file.write(pages)
    }

    /// Only bytes that arrived lately can be read.
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.recent.read_exact_at(&self.file, buffer, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.settle(&(0..self.file.pages));
        Ok(())
    }

    fn kernel_file(&self) -> Option<&Arc<KernelFile>> {
        Some(&self.file)
    }
}
