//! Turns tar layers or a folder into a RAFS v6 bootstrap and blobs.
//!
//! Each layer streams into a [`Part`]: a blob, and the list of the layer's entries. Parts are
//! independent, so several can be made at once. [`Builder::bootstrap`] then merges their entries.
//! The same input gives the same bytes, whatever the number of threads.

mod base;
mod blob;
mod bootstrap;
mod entry;
mod error;
mod folder;
mod gzip_index;
mod gzip_stream;
mod layer_index;
pub mod limits;
mod listing;
mod part;
mod tally;
mod tar;
mod tree;
mod unpack;
pub mod walk;
mod xattrs;

use std::borrow::Borrow;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;

use lazuli_rafs::layout::{BLOCK_SIZE, MAX_CHUNK_SIZE};
use parking_lot::Mutex;

pub use crate::base::Base;
use crate::blob::Workers;
pub use crate::blob::{PartWriter, Sink, Storage};
pub use crate::error::{Error, Fault};
pub use crate::part::{Blob, Part};
use crate::tally::Tally;

pub const DEFAULT_CHUNK_SIZE: u32 = 256 << 10;
/// Counts the changes to what a layer is turned into, so that no older part is taken for a new one.
const RECIPE: u32 = 1;

#[derive(Clone, Debug)]
pub struct Options {
    /// A power of two from 4 KiB to 16 MiB.
    pub chunk_size: u32,
    /// How many threads compress.
    pub threads: NonZero<usize>,
    /// The paths that nydusd fetches in the background, most urgent first.
    pub prefetch: Vec<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            chunk_size: DEFAULT_CHUNK_SIZE,
            threads: std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN),
            prefetch: vec!["/".into()],
        }
    }
}

impl Options {
    /// Equal for two builders only if they make the same part of the same layers and base.
    pub fn recipe(&self) -> String {
        let zstd = zstd::zstd_safe::version_number();
        format!("recipe {RECIPE}, zstd {zstd}, chunks of {}", self.chunk_size)
    }
}

/// Builds one image. Its threads serve all the parts in progress.
#[derive(Debug)]
pub struct Builder {
    chunk_size: u32,
    prefetch: Vec<PathBuf>,
    base: Arc<Base>,
    workers: Workers,
    batches_in_flight: usize,
    tally: Mutex<Tally>,
}

impl Builder {
    /// `base` has the same chunk size, or is the empty default.
    pub fn new(options: &Options, base: Arc<Base>) -> Result<Self, Error> {
        let chunk_size = options.chunk_size;
        let threads = options.threads.get();
        if !chunk_size.is_power_of_two()
            || !(BLOCK_SIZE as u32..=MAX_CHUNK_SIZE).contains(&chunk_size)
        {
            return Err(Error::ChunkSize(chunk_size));
        }
        Ok(Self {
            chunk_size,
            prefetch: options.prefetch.clone(),
            base,
            workers: Workers::start(threads)?,
            // One inflater cannot feed more than this.
            batches_in_flight: (4 * threads).min(32),
            tally: Mutex::default(),
        })
    }

    /// Starts a part whose blob goes to `sink`.
    pub fn part<S: Sink>(&self, storage: Storage, sink: S) -> PartWriter<'_, S> {
        PartWriter::new(self, storage, sink)
    }

    /// Merges this builder's parts, lowest first. At most [`limits::BLOBS`] may have a blob.
    /// Parts that are given away are freed before the merge.
    pub fn bootstrap(
        &self,
        parts: impl IntoIterator<Item: Borrow<Part>>,
    ) -> Result<Vec<u8>, Error> {
        let parts = parts.into_iter().map(|part| listing::decode(part.borrow().listing()));
        let parts = parts.collect::<Option<Vec<_>>>().ok_or(Error::Listing)?;
        bootstrap::write(&parts, &self.base, self.chunk_size, &self.prefetch)
    }

    /// Counts entries against the image's limits, before any of their content is read.
    fn count(&self, entries: Tally) -> Result<(), Fault> {
        let mut tally = self.tally.lock();
        tally.add(entries);
        tally.check()
    }
}
