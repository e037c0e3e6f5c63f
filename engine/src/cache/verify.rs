//! Checks what our own store holds against the digests that it was stored under.

use std::io::Read;
use std::path::Path;

use lazuli_rafs::codec::Digester;
use lazuli_rafs::layout::BLOCK_SIZE;
use serde::{Deserialize, Serialize};

use super::claims::Claim;
use super::{Backing, BlobStore, Cache, Error, at, sealed};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Verdict {
    pub checked_bytes: u64,
    /// In the kernel's store, which cannot be read back.
    pub unchecked_bytes: u64,
    pub damaged: Vec<Damage>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Damage {
    /// Missing for a bootstrap.
    pub blob: Option<String>,
    pub chunks: u64,
    /// A mount may have the wrong bytes in the page cache.
    pub in_use: bool,
}

impl Cache {
    /// Forgets what is damaged, so that it is fetched again.
    pub fn verify(&self, entries: Vec<super::CacheEntry>) -> Result<Verdict, Error> {
        let mut verdict = Verdict::default();
        for entry in entries {
            let chunks = match (entry.store, &entry.blob) {
                (Backing::Kernel, _) => {
                    verdict.unchecked_bytes += entry.bytes;
                    continue;
                }
                (_, Some(_)) => self.verify_store(&entry.name)?,
                (_, None) if sealed::read(&entry.name).is_some() => 0,
                (_, None) => std::fs::remove_file(&entry.name).is_ok().into(),
            };
            verdict.checked_bytes += entry.bytes;
            if chunks > 0 {
                verdict.damaged.push(Damage { blob: entry.blob, chunks, in_use: entry.in_use });
            }
        }
        self.flush().map(|()| verdict)
    }

    fn verify_store(&self, path: &Path) -> Result<u64, Error> {
        let Some(store) = self.existing_store(path)? else { return Ok(0) };
        let mut buffer = Vec::new();
        let mut damaged = 0;
        for claim in &store.stored_claims().map_err(at(path))? {
            buffer.resize(claim.size.get() as usize, 0);
            let read =
                store.read_exact_at(&mut buffer, u64::from(claim.pages().start) * BLOCK_SIZE);
            if read.is_err() || !is_right(claim, &buffer) {
                store.discard(claim.pages());
                damaged += 1;
            }
        }
        Ok(damaged)
    }

    /// A store's name is `ID-PAGES`, and perhaps more.
    fn existing_store(&self, path: &Path) -> Result<Option<BlobStore>, Error> {
        let pages =
            path.file_name().and_then(|name| name.to_str()?.split('-').nth(1)?.parse().ok());
        let exists = path.try_exists().map_err(at(path))?;
        pages.filter(|_| exists).map(|pages| self.open_store(Backing::Own, path, pages)).transpose()
    }
}

/// A claim does not say which digest it is, nor whether it is a pack's frame, which is kept compressed.
fn is_right(claim: &Claim, stored: &[u8]) -> bool {
    let matches = |data: &[u8]| {
        [Digester::Blake3, Digester::Sha256].iter().any(|d| d.digest(data) == claim.digest)
    };
    let decoded = || {
        let mut decoded = vec![0; stored.len()];
        zstd::Decoder::new(stored)?.single_frame().read_exact(&mut decoded).map(|()| decoded)
    };
    matches(stored) || decoded().is_ok_and(|decoded| matches(&decoded))
}
