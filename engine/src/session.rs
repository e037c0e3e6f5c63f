//! One mount's use of an image: what transports call, and what it teaches the engine.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use lazuli_rafs::Extent;
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::pack::Run;
use lazuli_registry::Reference;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::image::{Image, Uncached};
use super::prefetcher::Prefetcher;
use super::{OpenRequest, Prefetch, Result, traces};
use crate::cache::{Cache, Pin};
use crate::disk::Layout;
use crate::fetch::prefetch::prefetch;
use crate::fetch::priority::Priority;
use crate::fetch::retry::Patience;
use crate::file_index::FileRead;
use crate::traces::Recorder;

/// Opens a session again in another process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SessionHandle {
    pub id: u64,
    /// It names the image and its companion by digest, because a tag may move.
    pub request: OpenRequest,
}

/// One mount's or one reader's use of an open image.
pub struct Session {
    /// The name by which the image was asked for.
    pub reference: Reference,
    pub handle: SessionHandle,
    pub image: Arc<Image>,
    prefetcher: OnceLock<Arc<Prefetcher>>,
    pub(crate) cache: Arc<Cache>,
    _bootstrap: Pin,
    recorder: Mutex<Recorder>,
    /// Set for a reader of files, whose reads are no part of a start.
    pub(crate) is_browsing: AtomicBool,
    /// How many reads reached the engine.
    pub reads: AtomicU64,
    /// How many of them had to wait.
    pub misses: AtomicU64,
    pub waited_micros: AtomicU64,
}

/// What a transport was asked for.
#[derive(Debug, Clone)]
pub enum Read {
    File {
        nid: u64,
        bytes: Range<u64>,
    },
    Blob(Extent),
    /// Bytes that lie within the flat disk.
    Disk(Arc<Layout>, Range<u64>),
}

impl Read {
    /// Where its bytes lie in the image's blobs, cut at the end of the file or blob.
    pub fn extents(&self, image: &Image) -> Result<Vec<Extent>> {
        match self {
            Self::File { nid, bytes } => Ok(image.bootstrap.inode(*nid)?.extents(bytes.clone())?),
            Self::Blob(Extent { blob, bytes }) => {
                let size =
                    image.blobs.get(*blob).map_or(0, |blob| u64::from(blob.pages) * BLOCK_SIZE);
                Ok(Vec::from_iter(
                    (bytes.start < size)
                        .then(|| Extent { blob: *blob, bytes: bytes.start..bytes.end.min(size) }),
                ))
            }
            Self::Disk(layout, bytes) => Ok(layout.extents(bytes.clone())),
        }
    }

    /// Copies its bytes, which must be ready, to the start of `buffer`, and returns their number.
    pub fn copy(&self, image: &Image, uncached: &Uncached, buffer: &mut [u8]) -> io::Result<usize> {
        let too_small = io::ErrorKind::InvalidInput;
        if let Self::Disk(layout, bytes) = self {
            let buffer = buffer.get_mut(..(bytes.end - bytes.start) as usize).ok_or(too_small)?;
            return layout.copy(image, uncached, bytes.start, buffer).map(|()| buffer.len());
        }
        let extents = self.extents(image).map_err(io::Error::other)?;
        let buffer = buffer.get_mut(..extents.iter().map(Extent::size).sum()).ok_or(too_small)?;
        image.copy(&extents, uncached, buffer).map(|()| buffer.len())
    }
}

impl Session {
    pub(super) fn new(
        request: &OpenRequest,
        image: Arc<Image>,
        cache: Arc<Cache>,
        pin: Pin,
    ) -> Self {
        let manifest = image.manifest.descriptor.digest().clone();
        let pinned = request.pinned(manifest, image.companion.as_ref());
        let id = RandomState::new().hash_one(());
        Self {
            reference: request.reference.clone(),
            handle: SessionHandle { id, request: pinned },
            image,
            prefetcher: OnceLock::new(),
            cache,
            _bootstrap: pin,
            recorder: Mutex::default(),
            is_browsing: AtomicBool::new(false),
            reads: AtomicU64::new(0),
            misses: AtomicU64::new(0),
            waited_micros: AtomicU64::new(0),
        }
    }

    /// `started` holds the pack's stream, if it has begun. Needs a runtime's context.
    pub fn start_prefetch(&self, started: JoinSet<()>) {
        let policy = self.handle.request.prefetch;
        if policy != Prefetch::None {
            _ = self.prefetcher.set(Prefetcher::of(&self.image, policy, started));
        }
    }

    /// Notes a read. Unless its bytes are ready, returns the work that makes them so. Needs a runtime's context.
    pub fn begin(
        self: &Arc<Self>,
        read: &Read,
    ) -> Result<Option<impl Future<Output = Result<Uncached>> + use<>>> {
        let image = &*self.image;
        let extents = read.extents(image)?;
        image.replace_cut_files(&extents);
        let missed = !extents.iter().all(|extent| image.is_ready(extent));
        let file_reads = match read {
            Read::File { nid, bytes } => {
                let read = |file: crate::file_index::File| FileRead {
                    file,
                    bytes: bytes.start..bytes.end.min(file.size),
                };
                Vec::from_iter(
                    image.files().get(image, *nid).map(read).filter(|read| !read.bytes.is_empty()),
                )
            }
            Read::Blob(_) | Read::Disk(..) => {
                extents.iter().flat_map(|extent| image.files().reads(image, extent)).collect()
            }
        };
        self.reads.fetch_add(1, Ordering::Relaxed);
        if !self.is_browsing.load(Ordering::Relaxed) {
            self.recorder.lock().record(&file_reads);
        }

        // Where the pack has what is read, it also has what is read next.
        let is_in_pack = extents.iter().all(|extent| image.pack.holds(extent));
        let prefetcher = self.prefetcher.get().cloned().filter(|_| !is_in_pack);
        let first = file_reads.first().map(|read| (read.file.nid, read.bytes.clone()));
        let predict = move || {
            prefetcher.iter().for_each(|prefetcher| {
                file_reads.iter().for_each(|read| prefetcher.observe(read, missed))
            })
        };
        if !missed {
            predict();
            return Ok(None);
        }
        let session = self.clone();
        Ok(Some(async move {
            let start = Instant::now();
            // The reader's own request goes out before the guesses that it gives rise to.
            let (result, ()) = tokio::join!(biased; session.image.make_ready(&extents, session.patience()), async { predict() });
            tracing::debug!("waited {:?} for inode and bytes {first:?}", start.elapsed());
            session.misses.fetch_add(1, Ordering::Relaxed);
            session.waited_micros.fetch_add(start.elapsed().as_micros() as u64, Ordering::Relaxed);
            result
        }))
    }

    /// A mount waits without end unless it was given a deadline. A command always has one.
    fn patience(&self) -> Patience {
        let has_deadline = self.handle.request.registry.deadline.is_some();
        if has_deadline || self.is_browsing.load(Ordering::Relaxed) {
            Patience::Deadline(self.image.fetcher.deadline)
        } else {
            Patience::Endless
        }
    }

    /// What this session has read, in order.
    pub fn runs(&self) -> Vec<Run> {
        self.recorder.lock().runs()
    }

    /// What earlier sessions of this image read.
    pub fn earlier_runs(&self) -> Vec<Run> {
        traces::load(&self.cache, &self.image)
    }

    /// Fetches these extents, ahead of a caller who will read them all.
    pub(crate) fn read_ahead(
        &self,
        extents: &[Extent],
    ) -> impl Future<Output = Result<()>> + use<> {
        let missing = extents.iter().filter(|extent| !self.image.is_ready(extent));
        let spans = missing.map(|extent| self.image.span(extent)).collect();
        prefetch(&self.image.fetcher.share, spans, Priority::ReadAhead)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for file in self.image.cache_files() {
            crate::cache::touch(&file);
        }
        traces::extend(&self.cache, &self.image, self.recorder.get_mut().runs());
    }
}
