//! Streams layers into one blob. The caller's thread parses entries and cuts files into batches of
//! chunks, the workers process those, and the caller's thread stores them again in order.

mod arrange;
mod compress;
mod trailer;
mod workers;
mod zran;

use std::collections::VecDeque;
use std::io::{self, BufRead, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use lazuli_rafs::codec::Digest;
use lazuli_usage::Usage;

pub use self::arrange::Chunk;
use self::arrange::{Arrangement, Section};
pub use self::workers::Workers;
use self::workers::{Batch, FirstUses, PendingBatch, Piece, Task};
use crate::Builder;
use crate::entry::{Entry, Source};
use crate::error::{Error, Fault};
use crate::folder::Folder;
use crate::gzip_index::GzipIndex;
use crate::layer_index::{self, Plan, Planner};
use crate::limits;
use crate::listing::{self, Content};
use crate::part::Part;
use crate::tally::Tally;
use crate::tar::TarReader;
use crate::unpack::{Notes, Unpacked};

/// Larger files gain nothing from lying beside others of their class.
const SMALL_FILE: u64 = 1 << 20;
/// Small chunks go to the workers together, up to about this many bytes.
const BATCH_BYTES: usize = 256 << 10;
/// The piece of a tiny file takes far more memory than its bytes do.
const BATCH_PIECES: usize = 2048;

/// Where a blob goes. One without file data is dropped with nothing written.
pub trait Sink: Write {
    /// Stores all that was written, and returns its SHA-256.
    fn commit(self) -> io::Result<Digest>;
}

/// What becomes of the files' content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// It is compressed into the blob.
    Blob,
    /// The same, but for the chunks that the builder's base has.
    Difference,
    /// It stays in the part's one layer, a gzip file, and the blob says where, in Nydus's zran form.
    Layer { digest: Digest, size: u64 },
    /// It stays in the part's one layer, of any kind, and the blob is a [`lazuli_rafs::layer_index`].
    ///
    /// What a reader could not get from the layer cheaply, such as a sparse file or a huge zstd
    /// frame, is compressed into the blob in the same pass. If that is everything, the part is the
    /// one that [`Self::Blob`] makes, which [`crate::Blob::is_index`] tells. Only a layer that is
    /// mostly padding fails with [`Fault::NotIndexable`].
    LayerIndex { digest: Digest, size: u64 },
    /// It is only hashed. The blob is of no use, but the bootstrap has every chunk's digest.
    Nowhere,
}

/// Makes a [`Part`]. After an error it is of no further use.
#[derive(Debug)]
pub struct PartWriter<'a, S> {
    builder: &'a Builder,
    sink: S,
    listing: listing::Writer,
    filling: Batch,
    in_flight: VecDeque<PendingBatch>,
    next_serial: u32,
    storage: Storage,
    gzip_index: GzipIndex,
    plan: Plan,
    task: Arc<Task>,
    arrangement: Arrangement,
}

impl<'a, S: Sink> PartWriter<'a, S> {
    pub(crate) fn new(builder: &'a Builder, storage: Storage, sink: S) -> Self {
        let task = Task {
            first_uses: FirstUses::default(),
            base: (storage == Storage::Difference).then(|| builder.base.clone()),
            compresses: matches!(
                storage,
                Storage::Blob | Storage::Difference | Storage::LayerIndex { .. }
            ),
        };
        Self {
            builder,
            sink,
            listing: listing::Writer::new(),
            filling: Batch::default(),
            in_flight: VecDeque::new(),
            next_serial: 0,
            storage,
            gzip_index: GzipIndex::default(),
            plan: Plan::default(),
            task: task.into(),
            arrangement: Arrangement::default(),
        }
    }

    /// Adds a plain, gzip or zstd tar layer, and returns the SHA-256 of the tar: its diff ID.
    pub fn add_tar(&mut self, layer: impl BufRead + Send) -> Result<Digest, Error> {
        let mut gzip_index = GzipIndex::default();
        let mut planner = None;
        let notes = match self.storage {
            Storage::Layer { .. } | Storage::LayerIndex { .. }
                if self.listing.layer_count() > 0 =>
            {
                return Err(Fault::Limit(limits::BLOBS).into());
            }
            Storage::Layer { size, .. } => Notes::Zran(size, &mut gzip_index),
            Storage::LayerIndex { size, .. } => {
                let (new, events) = Planner::new(size);
                planner = Some(new);
                Notes::LayerIndex(events)
            }
            _ => Notes::Nothing,
        };
        let diff_id = thread::scope(|scope| {
            let mut tar = Unpacked::spawn(scope, layer, notes)?;
            tar.planner = planner;
            self.add(TarReader::new(&mut tar))?;
            let diff_id = tar.finish().map_err(Fault::from)?;
            if let Some(planner) = tar.planner {
                self.plan = planner.finish().map_err(Fault::from)?;
            }
            Ok(diff_id)
        });
        self.gzip_index = gzip_index;
        diff_id
    }

    /// Adds a folder as a layer. Names that would be whiteouts in a tar are ordinary files here.
    pub fn add_folder(&mut self, root: &Path) -> Result<(), Error> {
        self.add(Folder::new(root))
    }

    fn add(&mut self, mut source: impl Source) -> Result<(), Error> {
        let mut content_bytes = 0_u64;
        while let Some(entry) = source.next_entry()? {
            let size = entry.kind.file_size();
            content_bytes = content_bytes.saturating_add(size);
            limits::LAYER_BYTES
                .check(content_bytes)
                .and_then(|()| self.builder.count(Tally::of(&entry, self.builder.chunk_size)))
                .map_err(|fault| fault.at(&entry.path))?;
            self.add_content(&mut source, &entry, size)?;
            self.listing.add(&entry).map_err(Error::Spool)?;
        }
        self.listing.end_layer();
        Ok(())
    }

    fn add_content(
        &mut self,
        source: &mut impl Source,
        file: &Entry,
        size: u64,
    ) -> Result<(), Error> {
        let start = match (self.storage, source.content_offset()) {
            (Storage::Layer { .. }, None) => {
                return Err(Fault::NotIndexable("it is a sparse file").at(&file.path));
            }
            (Storage::Layer { .. } | Storage::LayerIndex { .. }, start) => start,
            _ => None,
        };
        let section = if size <= SMALL_FILE && self.task.compresses {
            Section::SmallFiles(Usage::of(&file.path, file.attributes.mode.into()))
        } else {
            Section::LargeFiles
        };
        let chunk_size = u64::from(self.builder.chunk_size);
        let mut offset = 0;
        while offset < size {
            let length = (size - offset).min(chunk_size) as usize;
            let is_full = self.filled() > 0 && self.filled() + length > BATCH_BYTES;
            if is_full || self.filling.pieces.len() == BATCH_PIECES {
                self.submit()?;
            }
            let range = self.filled()..self.filled() + length;
            let batch = &mut self.filling;
            if batch.data.len() < range.end {
                batch.data.resize(range.end.max(BATCH_BYTES), 0);
            }
            let chunk = &mut batch.data[range.clone()];
            // All whole chunks in a hole are alike, so only the first is read and hashed.
            let count = (source.hole_ahead() / chunk_size).max(1);
            let stays = match start {
                Some(_) => source.read_chunk_in_place(chunk),
                None => source.read_content(chunk).map(|()| false),
            };
            let stays = stays.map_err(|fault| fault.at(&file.path))?;
            source.skip_hole((count - 1) * chunk_size);
            batch.pieces.push(Piece {
                serial: self.next_serial,
                count: count as usize,
                range,
                section: if stays { Section::Layer } else { section },
                tar_offset: start.unwrap_or(0) + offset,
                digest: [0; 32],
                in_base: None,
                stored_size: length,
            });
            self.next_serial += count as u32;
            offset += count * chunk_size;
        }
        Ok(())
    }

    fn filled(&self) -> usize {
        self.filling.pieces.last().map_or(0, |piece| piece.range.end)
    }

    /// Hands the batch over. With too many in flight, stores the oldest and reuses its memory.
    fn submit(&mut self) -> Result<(), Error> {
        let batch = std::mem::take(&mut self.filling);
        self.in_flight.push_back(self.builder.workers.submit(batch, &self.task));
        if self.in_flight.len() > self.builder.batches_in_flight {
            self.store_oldest()?;
        }
        Ok(())
    }

    fn store_oldest(&mut self) -> Result<(), Error> {
        if let Some(pending) = self.in_flight.pop_front() {
            self.filling = pending.wait()?;
            self.arrangement.place(&self.filling, &self.task, &mut self.sink)?;
            self.filling.pieces.clear();
        }
        Ok(())
    }

    /// Completes and commits the blob.
    pub fn finish(mut self) -> Result<Part, Error> {
        self.submit()?;
        while !self.in_flight.is_empty() {
            self.store_oldest()?;
        }
        let Self { mut sink, listing, arrangement, task, .. } = self;
        // Its digests make room for the blob's tables and the listing.
        drop(task);
        let in_layer = arrangement.count_in_layer();
        let (mut chunks, places) = arrangement.finish(&mut sink)?;
        let blob = match self.storage {
            _ if chunks.is_empty() => None,
            Storage::Layer { digest, size } => {
                let table = zran::table(&mut chunks, &self.gzip_index)?;
                Some(trailer::for_layer(sink, &chunks, &table, digest, size))
            }
            Storage::LayerIndex { digest, size } if in_layer > 0 => {
                let (in_layer, converted) = chunks.split_at(in_layer);
                let located = layer_index::locate(in_layer, converted, &self.plan)?;
                Some(trailer::for_layer_index(sink, &chunks, converted, located, digest, size))
            }
            _ => Some(trailer::after_chunks(sink, &chunks)),
        };
        let content = Content { chunks, places, blob: blob.transpose().map_err(Error::Write)? };
        let layer_count = listing.layer_count();
        let listing = listing.finish(&content).map_err(Error::Spool)?.into();
        Ok(Part { listing, layer_count, blob: content.blob })
    }
}
