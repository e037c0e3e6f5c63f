//! Turns a verified image into one that the engine serves, by giving its blobs and its pack stores.

use std::sync::Arc;

use lazuli_image::{PackIndex, RafsManifest, context_key};
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::{Bootstrap, ChunkTable, check_limit};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};

use super::blob::{Blob, IndexBlob};
use super::image::Image;
use super::{Identity, Prefetch, Result};
use crate::cache::{Backing, Cache, MetadataKind};
use crate::fetch::fetcher::{Demands, Fetcher};
use crate::pack::{self, ChunkList, DecodedFrames, NoPack, PagePack, StartupPack};

/// The record of ready pages takes memory in proportion.
const MAX_DATA_SIZE: u64 = 4 << 40;

pub struct ImageLoader<'a> {
    pub cache: &'a Arc<Cache>,
    pub decoded_frames: &'a Arc<DecodedFrames>,
    pub backing: Backing,
    pub fetcher: Arc<Fetcher>,
    /// The image's reference by digest, and where its bootstrap is from if that is a companion. What no digest covers is cached under it.
    pub origin: String,
    pub identity: Identity,
    pub prefetch: Prefetch,
}

impl ImageLoader<'_> {
    /// Starts the pack's stream in `background` if the bootstrap has to be fetched first.
    /// `notices` gets what the user should know although the image opened.
    pub async fn load(
        self,
        manifest: RafsManifest,
        background: &mut JoinSet<()>,
        notices: &mut Vec<String>,
    ) -> Result<Image> {
        let bootstrap_key = manifest.bootstrap_layer().digest().as_ref();
        let bootstrap_path = self.cache.path(MetadataKind::Bootstraps, bootstrap_key);
        let documents = manifest.document_keys().into_iter();
        let documents = documents.map(|key| self.cache.path(MetadataKind::Documents, &key));
        let needed = documents.chain([bootstrap_path.clone()]);
        let mut metadata = Vec::from_iter(needed.map(|file| self.cache.pin(&file)));

        let streams_early = self.prefetch != Prefetch::None
            && self.backing == Backing::Own
            && !bootstrap_path.exists();
        let mut streaming = None;
        let on_pack_index = |index: &Arc<PackIndex>| {
            if streams_early && let Ok(frames) = self.frames_blob(index) {
                background.spawn(pack::stream(&frames, vec![frames.whole()]));
                streaming = Some(frames);
            }
        };
        let source = Demands(self.fetcher.clone());
        let options = self.options();
        let lazuli_image::Image { manifest, config, tree, pack } =
            lazuli_image::open(manifest, &source, self.cache.clone(), &options, on_pack_index)
                .await?;

        let blocks: u64 = tree.bootstrap.blobs().iter().map(|blob| u64::from(blob.blocks)).sum();
        check_limit("the size of its blobs", blocks * BLOCK_SIZE, MAX_DATA_SIZE)?;
        let blobs = self.blobs(&tree.bootstrap, tree.tables).await?;
        let contexts = blobs.iter().filter_map(|blob| blob.unchecked_context.as_ref());
        metadata.extend(contexts.map(|file| self.cache.pin(file)));

        let pack = self.pack(pack, streaming).await.unwrap_or_else(|error| {
            notices.push(format!("starting without the pack: {}", crate::describe(&error)));
            *background = JoinSet::new();
            Box::new(NoPack)
        });
        Ok(Image {
            companion: manifest.companion().map(|companion| companion.reference.clone()),
            manifest: manifest.document,
            config,
            bootstrap: tree.bootstrap,
            bootstrap_path,
            blobs,
            pack,
            metadata,
            backing: self.backing,
            fetcher: self.fetcher,
            files: Default::default(),
            prediction: Arc::default(),
            prefetcher: Mutex::default(),
        })
    }

    fn options(&self) -> lazuli_image::Options {
        // In the kernel's store a pack only lists what to fetch, so a false one changes no byte.
        let identity = match self.backing {
            Backing::Own => self.identity,
            Backing::Kernel => Identity::ManifestDigest,
        };
        let may_download_pack = self.prefetch != Prefetch::None;
        lazuli_image::Options { origin: self.origin.clone(), identity, may_download_pack }
    }

    /// Finding a blob's store compares all of its chunks, so this runs on another thread.
    async fn blobs(
        &self,
        bootstrap: &Bootstrap,
        tables: Vec<ChunkTable>,
    ) -> Result<Vec<Arc<Blob>>> {
        let described = bootstrap.blobs().to_vec();
        let cache = self.cache.clone();
        let fetcher = self.fetcher.clone();
        let origin = self.origin.clone();
        let backing = self.backing;
        let with_store = move |(blob, table): (lazuli_rafs::Blob, ChunkTable)| {
            let digest = lazuli_image::blob_digest(&blob.id)?;
            let context = context_key(&origin, &blob);
            let unchecked_context = context.map(|key| cache.path(MetadataKind::Documents, &key));
            let index = blob.layer_index().as_ref().map(IndexBlob::new).transpose()?;
            let table = Arc::new(table);
            let store = cache.store(backing, &blob.id, blob.blocks, &table)?;
            let blob = Blob::new(store, &fetcher, digest, blob.blocks, table);
            Ok(Arc::new(Blob { unchecked_context, index, ..blob }))
        };
        spawn_blocking(move || described.into_iter().zip(tables).map(with_store).collect()).await?
    }

    /// `streaming` are the pack's frames, if their stream has begun.
    async fn pack(
        &self,
        opened: Option<lazuli_image::Result<lazuli_image::Pack>>,
        streaming: Option<Arc<Blob>>,
    ) -> Result<Box<dyn StartupPack>> {
        let Some(opened) = opened.transpose()? else { return Ok(Box::new(NoPack)) };
        if self.backing == Backing::Kernel {
            return Ok(Box::new(ChunkList(opened.index)));
        }
        let frames = streaming.map_or_else(|| self.frames_blob(&opened.index), Ok)?;
        Ok(Box::new(PagePack::new(opened, frames).await?))
    }

    fn frames_blob(&self, index: &PackIndex) -> Result<Arc<Blob>> {
        pack::frames_blob(self.cache, &self.fetcher, self.decoded_frames, index)
    }
}
