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
    /// Missing until the record is first written.
    claims: Mutex<Option<RecordedClaims>>,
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
        let (key, claims) = match read_record(record) {
            Some((key, claims)) => (key, Some(claims)),
            None => {
                let random = std::fs::read(RANDOM_ID)?;
                let name = [record.as_os_str().as_encoded_bytes(), &random].concat();
                (blake3::hash(&name).to_hex().to_string(), None)
            }
        };
        let file = KernelFile::new(key, pages);
        Ok(Self { record: record.into(), file, claims: Mutex::new(claims), recent })
    }
}

impl Medium for KernelStore {
    fn ready(&self) -> &PageSet {
        &self.file.ready
    }

    /// The kernel's file outlives a killed daemon, so the claims are written before the data.
    /// They need no sync: the folder's mark is durable, and after a power cut it discards both.
    fn admit(&self, table: &Arc<ChunkTable>) -> io::Result<bool> {
        let mut recorded = self.claims.lock();
        let known = recorded.clone().unwrap_or_default();
        if !claims::agree(known.iter(), claims::of_table(table)) {
            return Ok(false);
        }
        let merged = || claims::merge(known.iter(), claims::of_table(table));
        if recorded.is_none() || merged().count() > known.iter().len() {
            let record = sealed::write(&self.record, false, |writer| {
                writer.write_all(self.file.key.as_bytes())?;
                claims::write(merged(), writer)
            })?;
            *recorded = RecordedClaims::parse(record.slice(KEY_LEN..));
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
