//! An open image, and the engine's one question: make these bytes of it ready.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::ranges::{join_keyed, push_adjacent, push_joined};
use lazuli_rafs::{Bootstrap, Extent};
use lazuli_registry::{Document, Reference};
use parking_lot::Mutex;

use super::blob::{Blob, Span};
use super::prefetcher::Prefetcher;
use super::{Error, Result};
use crate::fetch::fetcher::Fetcher;
use crate::file_index::FileIndex;
use crate::pack::StartupPack;

use crate::cache::kernel::KernelFile;
use crate::cache::{Backing, Pin};
use crate::fetch::demand::demand;
use crate::fetch::retry::Patience;
use crate::predict::PredictionBudget;

/// An image decides how many chunks a range of a file has, so a guess takes only so many.
const MAX_GUESSED_CHUNKS: u64 = 1 << 16;
const ATTACH_PATIENCE: Duration = Duration::from_secs(10);

pub struct Image {
    pub manifest: Document,
    /// The companion of an ordinary image, by digest.
    pub companion: Option<Reference>,
    pub config: Bytes,
    pub bootstrap: Bootstrap,
    pub bootstrap_path: PathBuf,
    /// In the bootstrap's order.
    pub blobs: Vec<Arc<Blob>>,
    pub(crate) pack: Box<dyn StartupPack>,
    /// Keeps the files that the image needs to open without its registry.
    pub(super) metadata: Vec<Pin>,
    pub backing: Backing,
    pub fetcher: Arc<Fetcher>,
    pub(super) files: OnceLock<FileIndex>,
    pub(super) prediction: Arc<PredictionBudget>,
    /// Shared by the sessions that prefetch, and gone with the last.
    pub(super) prefetcher: Mutex<Weak<Prefetcher>>,
}

/// Checked chunks for which the cache had no room, by blob and first page. Only their reader has them.
#[derive(Default)]
pub struct Uncached(Vec<(usize, u32, Vec<u8>)>);

#[derive(Clone, Copy)]
enum Place<'a> {
    /// Between the chunks that the image uses.
    Zeros,
    /// One of the image's blobs, or its pack.
    Stored(&'a Blob),
    Memory(&'a Vec<u8>),
}

impl PartialEq for Place<'_> {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Self::Zeros, Self::Zeros) => true,
            (Self::Stored(a), Self::Stored(b)) => std::ptr::eq(a, b),
            (Self::Memory(a), Self::Memory(b)) => std::ptr::eq(a, b),
            _ => false,
        }
    }
}

impl Uncached {
    fn place(&self, blob: usize, page: u32) -> Option<(Place<'_>, u32)> {
        self.0.iter().filter(|(of, ..)| *of == blob).find_map(|(_, first, bytes)| {
            let inside = page.checked_sub(*first)?;
            (u64::from(inside) * BLOCK_SIZE < bytes.len() as u64)
                .then_some((Place::Memory(bytes), inside))
        })
    }
}

/// Bytes of a place.
type Piece<'a> = (Place<'a>, Range<u64>);

impl Image {
    pub fn files(&self) -> &FileIndex {
        self.files.get_or_init(|| FileIndex::index(self))
    }

    /// Builds the index of files on a thread that may block, which a task must do before it uses it.
    pub(crate) async fn index_files(self: &Arc<Self>) {
        if self.files.get().is_none() {
            let image = self.clone();
            _ = tokio::task::spawn_blocking(move || _ = image.files()).await;
        }
    }

    /// Equal for two images only if what one has read can be replayed on the other. A trace names
    /// inodes, and two companions of one manifest may number those differently.
    pub fn trace_key(&self) -> String {
        let manifest = self.manifest.descriptor.digest();
        match self.companion.as_ref().and(self.bootstrap_path.file_name()) {
            Some(bootstrap) => format!("{manifest} with {}", bootstrap.display()),
            None => manifest.to_string(),
        }
    }

    /// How many of the image's uncompressed bytes are cached, and how many it has.
    pub fn cached_bytes(&self) -> (u64, u64) {
        self.blobs
            .iter()
            .map(|blob| blob.cached_bytes())
            .fold((0, 0), |sum, blob| (sum.0 + blob.0, sum.1 + blob.1))
    }

    /// The files that it needs to open without its registry: its bootstrap and its documents.
    pub fn metadata_files(&self) -> Vec<PathBuf> {
        self.metadata.iter().map(|pin| pin.path().into()).collect()
    }

    /// Its metadata, blobs and pack.
    pub fn cache_files(&self) -> Vec<PathBuf> {
        let blobs = self.blobs.iter().chain(self.pack.blob());
        blobs.map(|blob| blob.store.path().into()).chain(self.metadata_files()).collect()
    }

    /// One for each blob if the image is in the kernel's store, and else none.
    pub fn kernel_files(&self) -> impl Iterator<Item = &Arc<KernelFile>> {
        self.blobs.iter().filter_map(|blob| blob.store.kernel_file())
    }

    /// Waits until the blobs can be stored, which in the kernel's store takes a mount.
    pub async fn attached(&self) -> Result<()> {
        let all = join_all(self.blobs.iter().map(|blob| blob.store.writable()));
        tokio::time::timeout(ATTACH_PATIENCE, all).await.map(drop).map_err(|_| Error::NotAttached)
    }

    /// Where a blob's page is cached, unless it is yet to be fetched.
    fn place(&self, blob: usize, page: u32) -> Option<(Place<'_>, u32)> {
        let Blob { used, store, .. } = &*self.blobs[blob];
        if !used.contains(page..page + 1) {
            return Some((Place::Zeros, page));
        }
        if store.ready().contains(page..page + 1) {
            return Some((Place::Stored(&self.blobs[blob]), page));
        }
        let frames = self.pack.blob()?;
        let page = self.pack.locate(blob, page)?;
        frames.store.ready().contains(page..page + 1).then_some((Place::Stored(frames), page))
    }

    fn missing_pages(&self, extent: &Extent) -> impl Iterator<Item = u32> {
        extent.pages().filter(|&page| self.place(extent.blob, page).is_none())
    }

    pub fn is_ready(&self, extent: &Extent) -> bool {
        self.missing_pages(extent).next().is_none()
    }

    /// The chunks that hold an extent.
    pub fn span(&self, extent: &Extent) -> Span {
        let blob = &self.blobs[extent.blob];
        (blob.clone(), blob.table.covering(&extent.pages()))
    }

    /// The chunks that hold what is missing of these ranges of a file, with neighbours joined.
    pub fn missing_spans(
        &self,
        nid: u64,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Vec<Span> {
        let Ok(inode) = self.bootstrap.inode(nid) else { return Vec::new() };
        let chunk_size = u64::from(self.bootstrap.chunk_size());
        let mut chunks_left = MAX_GUESSED_CHUNKS;
        let extents = |range: Range<u64>| {
            let size = range.end.min(inode.size).saturating_sub(range.start);
            let size = size.min(chunks_left * chunk_size);
            chunks_left -= size.div_ceil(chunk_size);
            inode.extents(range.start..range.start + size).unwrap_or_default()
        };
        let missing = ranges.into_iter().flat_map(extents).filter(|extent| !self.is_ready(extent));
        let spans = join_keyed(missing.map(|extent| (extent.blob, self.span(&extent).1)));
        spans.into_iter().map(|(blob, positions)| (self.blobs[blob].clone(), positions)).collect()
    }

    /// Where the bytes of ready extents are.
    fn pieces<'a>(&'a self, extents: &[Extent], uncached: &'a Uncached) -> Result<Vec<Piece<'a>>> {
        let mut pieces = Vec::new();
        for extent in extents {
            for page in extent.pages() {
                let place =
                    self.place(extent.blob, page).or_else(|| uncached.place(extent.blob, page));
                let unavailable = || Error::Unavailable(self.blobs[extent.blob].digest.to_string());
                let (place, stored_page) = place.ok_or_else(unavailable)?;
                let page_start = u64::from(page) * BLOCK_SIZE;
                let start = extent.bytes.start.max(page_start) - page_start;
                let end = extent.bytes.end.min(page_start + BLOCK_SIZE) - page_start;
                let stored_start = u64::from(stored_page) * BLOCK_SIZE;
                push_adjacent(&mut pieces, place, stored_start + start..stored_start + end);
            }
        }
        Ok(pieces)
    }

    /// Copies ready extents into `buffer`, which has their length.
    pub fn copy(
        &self,
        extents: &[Extent],
        uncached: &Uncached,
        mut buffer: &mut [u8],
    ) -> std::io::Result<()> {
        for (place, bytes) in self.pieces(extents, uncached).map_err(std::io::Error::other)? {
            let len = (bytes.end - bytes.start) as usize;
            let part = buffer.split_off_mut(..len).ok_or(std::io::ErrorKind::InvalidInput)?;
            match place {
                Place::Stored(blob) => blob.read_exact_at(part, bytes.start)?,
                Place::Memory(chunk) => part.copy_from_slice(&chunk[bytes.start as usize..][..len]),
                Place::Zeros => part.fill(0),
            }
        }
        Ok(())
    }

    /// Fetches a range of a file for the engine's own use, and returns it.
    pub(crate) async fn read(&self, nid: u64, range: Range<u64>) -> Result<Vec<u8>> {
        let extents = self.bootstrap.inode(nid)?.extents(range)?;
        let uncached = self.make_ready(&extents, Patience::Deadline(self.fetcher.deadline)).await?;
        let mut bytes = vec![0; extents.iter().map(Extent::size).sum()];
        self.copy(&extents, &uncached, &mut bytes).map_err(Error::CacheRead)?;
        Ok(bytes)
    }

    /// Fetches what is missing of these extents, as a waiting reader.
    pub(crate) async fn make_ready(
        &self,
        extents: &[Extent],
        patience: Patience,
    ) -> Result<Uncached> {
        let each = extents.iter().map(|extent| self.make_extent_ready(extent, patience));
        Ok(Uncached(
            try_join_all(each).await?.into_iter().flat_map(|uncached| uncached.0).collect(),
        ))
    }

    async fn make_extent_ready(&self, extent: &Extent, patience: Patience) -> Result<Uncached> {
        let in_pack = |page| self.pack.blob().zip(self.pack.locate(extent.blob, page));
        let mut uncached = Uncached::default();
        if !self.pack.holds(extent) {
            uncached = self.demand(extent, |page| in_pack(page).is_none(), patience).await?;
        }
        for (frames, page) in self.missing_pages(extent).filter_map(in_pack) {
            if !frames.wait_for_stream(page).await {
                break;
            }
        }
        // What the pack has failed to bring comes from the blob after all.
        let is_lacking = |page| uncached.place(extent.blob, page).is_none();
        let rest = self.demand(extent, is_lacking, patience).await?;
        uncached.0.extend(rest.0);
        Ok(uncached)
    }

    /// Fetches the chunks that hold those missing pages which `select` picks.
    async fn demand(
        &self,
        extent: &Extent,
        select: impl Fn(u32) -> bool,
        patience: Patience,
    ) -> Result<Uncached> {
        let blob = &self.blobs[extent.blob];
        let mut runs = Vec::new();
        for page in self.missing_pages(extent).filter(|&page| select(page)) {
            push_joined(&mut runs, blob.table.covering(&(page..page + 1)));
        }
        let fetched = try_join_all(runs.into_iter().map(|run| demand(blob, run, patience))).await?;
        let padded = |(position, mut bytes): (usize, Vec<u8>)| {
            bytes.resize(bytes.len().next_multiple_of(BLOCK_SIZE as usize), 0);
            (extent.blob, blob.table.chunks()[position].page, bytes)
        };
        Ok(Uncached(fetched.into_iter().flatten().map(padded).collect()))
    }

    /// Notices if somebody has cut a cache file that holds one of these extents.
    pub(crate) fn replace_cut_files(&self, extents: &[Extent]) {
        for same_blob in extents.chunk_by(|a, b| a.blob == b.blob) {
            self.blobs[same_blob[0].blob].store.replace_if_cut();
        }
        if let Some(frames) = self.pack.blob() {
            frames.store.replace_if_cut();
        }
    }
}
