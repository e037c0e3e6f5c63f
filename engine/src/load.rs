//! Fetches and checks what a mount needs before its first read: config, bootstrap and pack index.

mod budget;
pub mod documents;
mod pack_trust;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::oci::{MAX_BOOTSTRAP_LAYER_SIZE, PACK_ANNOTATION, with_bootstrap};
use lazuli_rafs::{Bootstrap, ChunkTable, check_limit};
use lazuli_registry::oci::{Descriptor, Digest};
use tokio::task::{JoinSet, spawn_blocking};

use self::budget::Budget;
use super::blob::Blob;
use super::image::Image;
use super::pack::{self, Pack, PackFile};
use super::resolve::{Resolved, annotation};
use super::source::Source;
use super::{Error, Identity, OpenRequest, Prefetch, Result};
use crate::cache::{Backing, Cache, Shelf};

/// The record of ready pages takes memory in proportion.
const MAX_DATA_SIZE: u64 = 4 << 40;
const MAX_CONFIG_SIZE: u64 = 16 << 20;
/// The bootstrap layer is split over this many connections, because each one's rate is limited.
pub const BOOTSTRAP_RANGES: u64 = 3;
const MIN_BOOTSTRAP_RANGE: u64 = 512 << 10;
const COPY_STEP: usize = 256 << 10;
const CONTEXTS_AT_ONCE: usize = 16;

pub struct Loader<'a> {
    cache: &'a Arc<Cache>,
    backing: Backing,
    source: Arc<Source>,
    resolved: Resolved,
    identity: Identity,
    prefetch: Prefetch,
    budget: Arc<Budget>,
}

impl<'a> Loader<'a> {
    pub fn new(
        cache: &'a Arc<Cache>,
        backing: Backing,
        source: Arc<Source>,
        resolved: Resolved,
        request: &OpenRequest,
    ) -> Self {
        // In the kernel's store a pack only lists what to fetch, so a false one changes no byte.
        let identity = match backing {
            Backing::Own => request.identity,
            Backing::Kernel => Identity::ManifestDigest,
        };
        let folder = Cache::folder_of(&cache.path(Shelf::Documents, ""));
        let budget = Arc::new(Budget::new(folder));
        Self { cache, backing, source, resolved, identity, prefetch: request.prefetch, budget }
    }

    /// Given `background`, it starts the pack there while a new bootstrap is still on its way.
    pub async fn load(
        self,
        mut background: Option<&mut JoinSet<()>>,
        notices: &mut Vec<String>,
    ) -> Result<Image> {
        let bootstrap_key = self.resolved.bootstrap_layer.digest().as_ref();
        let bootstrap_path = self.cache.path(Shelf::Bootstraps, bootstrap_key);
        let streams_early = !bootstrap_path.exists() && self.expects_to_trust_pack();
        let pack_file = async {
            let file = self.pack_file().await;
            if let (Some(Ok(file)), Some(background)) = (&file, &mut background)
                && streams_early
            {
                background.spawn(pack::stream(&file.frames, vec![file.frames.whole()]));
            }
            Ok(file)
        };
        let ((bootstrap, blobs), config, pack_file) =
            tokio::try_join!(self.filesystem(), self.config(), pack_file)?;

        // A pack only makes a start faster, so an image without a usable one still mounts.
        let pack = self.pack(pack_file, &bootstrap, &config).await.unwrap_or_else(|error| {
            notices.push(format!("starting without the pack: {}", crate::describe(&error)));
            if let Some(background) = background {
                *background = JoinSet::new();
            }
            None
        });
        let (listed, files, prediction, prefetcher) = Default::default();
        let pack_keys = self.pack_layer().into_iter().flat_map(|(layer, annotation)| {
            [annotation.to_owned(), format!("pack {annotation} is blob {}", layer.digest())]
        });
        let named = [&self.resolved.document.descriptor, self.resolved.manifest.config()];
        let keys = named.iter().map(|document| document.digest().to_string()).chain(pack_keys);
        let documents = keys.map(|key| self.cache.path(Shelf::Documents, &key));
        let contexts = blobs.iter().filter_map(|blob| blob.unchecked_context.clone());
        let needed = documents.chain(contexts).chain([bootstrap_path.clone()]);
        let metadata = needed.map(|file| self.cache.pin(&file)).collect();
        let (manifest, source) = (self.resolved.document, self.source);
        Ok(Image {
            manifest,
            config,
            bootstrap,
            bootstrap_path,
            blobs,
            pack,
            listed,
            metadata,
            backing: self.backing,
            source,
            files,
            prediction,
            prefetcher,
        })
    }

    async fn config(&self) -> Result<Bytes> {
        let descriptor = self.resolved.manifest.config();
        if let Some(config) = documents::get(self.cache, descriptor.digest()) {
            return Ok(config);
        }
        let repository = &self.source.repository;
        let config = repository.read_blob(descriptor, MAX_CONFIG_SIZE).await;
        let config = config.inspect_err(|_| repository.forget(descriptor.digest()))?;
        documents::put(self.cache, descriptor.digest(), &config)?;
        Ok(config)
    }

    /// The pack's layer and its annotation.
    fn pack_layer(&self) -> Option<(&Descriptor, &str)> {
        let mut layers = self.resolved.manifest.layers().iter();
        layers.find_map(|layer| Some((layer, annotation(layer, PACK_ANNOTATION)?)))
    }

    async fn pack_file(&self) -> Option<Result<PackFile>> {
        let (layer, location) = self.pack_layer()?;
        let bootstrap_layer = &self.resolved.bootstrap_layer;
        Some(PackFile::open(self.cache, &self.source, layer, location, bootstrap_layer).await)
    }

    async fn pack(
        &self,
        file: Option<Result<PackFile>>,
        bootstrap: &Bootstrap,
        config: &[u8],
    ) -> Result<Option<Pack>> {
        let Some(file) = file.transpose()? else { return Ok(None) };
        let bootstrap = bootstrap.clone();
        let pack = spawn_blocking(move || Pack::new(file, &bootstrap)).await??;
        self.check_pack_is_covered(&pack.file, config).await?;
        Ok(Some(pack))
    }

    async fn filesystem(&self) -> Result<(Bootstrap, Vec<Arc<Blob>>)> {
        let bootstrap = Bootstrap::parse(self.bootstrap_bytes().await?)?;
        tracing::debug!("the bootstrap is unpacked");
        let blocks: u64 = bootstrap.blobs().iter().map(|blob| u64::from(blob.blocks)).sum();
        check_limit("the size of its blobs", blocks * BLOCK_SIZE, MAX_DATA_SIZE)?;
        let budget = self.budget.clone();
        let (bootstrap, tables) = spawn_blocking(move || {
            let tables = bootstrap.chunk_tables_in(|size| budget.allocate(size as u64))?;
            bootstrap.validate(&tables)?;
            Ok::<_, Error>((bootstrap, tables))
        })
        .await??;
        let blobs = bootstrap.blobs().iter().zip(tables);
        let loading = Vec::from_iter(blobs.map(|(blob, table)| self.blob(blob, table)));
        let blobs = stream::iter(loading).buffered(CONTEXTS_AT_ONCE).try_collect().await?;
        tracing::debug!("the bootstrap is valid");
        Ok((bootstrap, blobs))
    }

    async fn bootstrap_bytes(&self) -> Result<Bytes> {
        let layer = self.resolved.bootstrap_layer.digest();
        if let Some(bytes) = self.cached(Shelf::Bootstraps, layer.as_ref()).await? {
            return Ok(bytes);
        }
        let size = self.resolved.bootstrap_layer.size();
        check_limit("its layer", size, MAX_BOOTSTRAP_LAYER_SIZE)?;
        let stored = self.download(layer, 0..size).await?;
        tracing::debug!("the bootstrap has arrived");
        let cache = self.cache.clone();
        let digest = layer.clone();
        let unpacked = spawn_blocking(move || unpack(&cache, &digest, &stored)).await?;
        let bootstrap = unpacked.inspect_err(|_| self.source.repository.forget(layer))?;
        self.budget.count_unpacking(size, bootstrap.len() as u64)?;
        Ok(bootstrap)
    }

    /// Reads a file of the cache that may be large. That hashes it, so it is done on another thread.
    async fn cached(&self, shelf: Shelf, key: &str) -> Result<Option<Bytes>> {
        let cache = self.cache.clone();
        let key = key.to_owned();
        Ok(spawn_blocking(move || cache.get(shelf, &key)).await?)
    }

    /// Fetches a range that may be large, into memory that the budget gives.
    async fn download(&self, digest: &Digest, range: Range<u64>) -> Result<Bytes> {
        let size = range.end - range.start;
        let budget = self.budget.clone();
        let mut memory = spawn_blocking(move || budget.allocate(size)).await??;
        let step = size.div_ceil(BOOTSTRAP_RANGES).max(MIN_BOOTSTRAP_RANGE) as usize;
        let parts = range.step_by(step).zip(memory.chunks_mut(step));
        try_join_all(parts.map(|(start, part)| self.download_into(digest, start, part))).await?;
        Ok(Bytes::from_owner(memory))
    }

    async fn download_into(&self, digest: &Digest, start: u64, buffer: &mut [u8]) -> Result<()> {
        let range = start..start + buffer.len() as u64;
        let mut download = self.source.demand(digest, range.clone()).await?;
        for (start, piece) in range.step_by(COPY_STEP).zip(buffer.chunks_mut(COPY_STEP)) {
            piece.copy_from_slice(&download.take(start..start + piece.len() as u64).await?);
        }
        Ok(())
    }

    async fn blob(&self, blob: &lazuli_rafs::Blob, mut table: ChunkTable) -> Result<Arc<Blob>> {
        let named = |id: &str| {
            Digest::try_from(format!("sha256:{id}")).map_err(|_| lazuli_rafs::Error::NotRafs)
        };
        let digest = named(&blob.id)?;
        let mut unchecked_context = None;
        if let Some((holder, range)) = blob.context() {
            // No digest covers it, so it is kept for this image in this repository alone.
            let manifest = self.resolved.document.descriptor.digest().clone();
            let image = self.source.repository.reference().with_digest(manifest);
            let key = format!("context table of {digest} in {image}");
            unchecked_context = Some(self.cache.path(Shelf::Documents, &key));

            let size = blob.context_size()? as u64;
            let cached = self.cached(Shelf::Documents, &key).await?;
            let is_new = cached.is_none();
            let stored = match cached {
                Some(stored) => stored,
                None => self.download(&named(&holder)?, range).await?,
            };
            self.budget.count_unpacking(stored.len() as u64, size)?;
            let blob = blob.clone();
            let cache = self.cache.clone();
            let budget = self.budget.clone();
            table = spawn_blocking(move || {
                let corrupt =
                    |source| Error::Context { blob: format!("sha256:{}", blob.id), source };
                table.locate_frames(&blob, &stored, budget.allocate(size)?).map_err(corrupt)?;
                if is_new {
                    cache.put(Shelf::Documents, &key, &stored)?;
                }
                Ok::<_, Error>(table)
            })
            .await??;
        }
        let table = Arc::new(table);
        let store = self.cache.store(self.backing, digest.digest(), blob.blocks, &table)?;
        let blob = Blob::new(store, &self.source, digest, blob.blocks, table);
        Ok(Arc::new(Blob { unchecked_context, ..blob }))
    }
}

fn verify(bytes: &[u8], digest: &Digest) -> Result<()> {
    let mut hasher = lazuli_registry::Hasher::default();
    hasher.update(bytes);
    Ok(hasher.verify(digest)?)
}

/// Checks the layer, and puts the bootstrap that it holds in the cache.
fn unpack(cache: &Cache, digest: &Digest, layer: &[u8]) -> Result<Bytes> {
    verify(layer, digest)?;
    let stored = with_bootstrap(layer, |content| {
        let mut content = io::BufReader::with_capacity(COPY_STEP, content);
        cache.put_with(Shelf::Bootstraps, digest.as_ref(), |file| {
            io::copy(&mut content, file).map(drop)
        })
    });
    Ok(stored.map_err(Error::BootstrapLayer)??)
}
