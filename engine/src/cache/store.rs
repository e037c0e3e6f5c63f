//! One uncompressed blob in the cache, whether Lazuli or the kernel holds its file.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use lazuli_rafs::{Chunk, ChunkTable};
use serde::{Deserialize, Serialize};

use super::claims::Claim;
use super::kernel::KernelFile;
use super::{PageSet, Pin};
use crate::fetch::flights::Flights;

/// Whose files hold an image's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backing {
    Own,
    Kernel,
}

/// One image's handle on a blob's file. It keeps the file from being evicted.
#[derive(Debug)]
pub struct BlobStore {
    pub(super) path: PathBuf,
    pub(super) shared: Arc<SharedStore>,
    pub(super) _pin: Pin,
}

/// What all images that use a blob's file share.
#[derive(Debug)]
pub(super) struct SharedStore {
    pub medium: Box<dyn Medium>,
    pub flights: Flights,
}

/// A file that others may read without asking the engine.
#[derive(Debug)]
pub struct DataFile {
    pub file: File,
    /// The only pages that may be read from it.
    pub durable: PageSet,
}

/// Where a blob's checked chunks are kept. The defaults suit one that Lazuli cannot read back.
pub trait Medium: Debug + Send + Sync {
    /// The pages that were checked and stored.
    fn ready(&self) -> &PageSet;

    /// Lets an image use the file, unless it contradicts what the file holds or may come to hold.
    fn admit(&self, table: &Arc<ChunkTable>) -> io::Result<bool>;

    /// Resolves once the file takes writes.
    fn writable(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Stores `bytes` at the start of the chunk's pages, which are ready at once.
    fn write(&self, chunk: &Chunk, bytes: &[u8], may_be_read_back: bool) -> io::Result<()>;

    /// Follows a series of writes, and makes them outlive this process.
    fn commit(&self) {}

    /// Reads ready bytes.
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Forgets all pages if somebody has cut the file short.
    fn replace_if_cut(&self) {}

    /// The claims on the ready pages that can be read back.
    fn stored_claims(&self) -> io::Result<Vec<Claim>> {
        Ok(Vec::new())
    }

    /// Forgets a chunk that proved damaged.
    fn discard(&self, _pages: Range<u32>) {}

    /// Whether [`Self::sync`] has work to do even after the last image has gone.
    fn is_dirty(&self) -> bool {
        false
    }

    /// Makes what was written durable, or hands it to the kernel.
    fn sync(&self) -> io::Result<()>;

    /// The file itself, if it is Lazuli's own.
    fn data_file(&self) -> Option<Arc<DataFile>> {
        None
    }

    /// The file itself, if it is the kernel's.
    fn kernel_file(&self) -> Option<&Arc<KernelFile>> {
        None
    }
}

impl BlobStore {
    /// The name by which the cache lists and pins it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn flights(&self) -> &Flights {
        &self.shared.flights
    }

    /// Whether all of `pages` are in the file at [`Self::path`] for good.
    pub fn has_durable(&self, pages: &PageSet) -> bool {
        self.data_file().is_some_and(|data| pages.count_outside(&data.durable) == 0)
    }
}

impl Deref for BlobStore {
    type Target = dyn Medium;

    fn deref(&self) -> &Self::Target {
        &*self.shared.medium
    }
}
