//! Fetches and checks all that is needed before an image's first read.

use std::sync::Arc;

use bytes::Bytes;
use lazuli_registry::BlobSource;

use crate::fetch::{Fetcher, verify};
use crate::{
    Identity, MAX_CONFIG_SIZE, Pack, PackIndex, RafsManifest, Result, Storage, Tree, documents,
};

/// How to open an image.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Names the image and its repository. What no digest covers is stored under this name, so it
    /// must differ for two sources that do not trust each other.
    pub origin: String,
    pub identity: Identity,
    /// Lets a pack be downloaded whole, where only that can show that the identity covers it.
    pub may_download_pack: bool,
}

/// An image whose metadata is verified.
#[derive(Debug)]
pub struct Image {
    pub manifest: RafsManifest,
    pub config: Bytes,
    pub tree: Tree,
    /// A pack only makes a start faster, so an image opens even if its pack cannot be used.
    pub pack: Option<Result<Pack>>,
}

/// Opens the image that `manifest` describes, and fetches only what `storage` lacks.
///
/// `on_pack_index` gets the index of a pack that will probably be usable, as soon as that is known,
/// so that the frames can be fetched while the bootstrap is on its way. They may be read only if
/// the result has the pack.
pub async fn open(
    manifest: RafsManifest,
    source: &dyn BlobSource,
    storage: Arc<dyn Storage>,
    options: &Options,
    on_pack_index: impl FnOnce(&Arc<PackIndex>),
) -> Result<Image> {
    let fetcher = Fetcher::new(source, storage);
    let index = async {
        let index = PackIndex::fetch(&fetcher, &manifest).await;
        if let Some(Ok(index)) = &index
            && index.looks_covered(&manifest, options.identity)
        {
            on_pack_index(index);
        }
        Ok(index)
    };
    let tree = async {
        let tree = Tree::fetch(&fetcher, manifest.bootstrap_layer(), &options.origin).await;
        tree.map_err(|error| match manifest.companion() {
            Some(companion) => error.in_companion(&companion.reference),
            None => error,
        })
    };
    let (tree, config, index) = tokio::try_join!(tree, config(&fetcher, &manifest), index)?;
    if let Some(companion) = manifest.companion().cloned() {
        let config = config.clone();
        fetcher.blocking(move |_, _| companion.check_diff_ids(&config)).await?;
    }
    let pack = match index {
        Some(Ok(index)) => Some(Pack::open(&fetcher, index, &tree, &config, options).await),
        Some(Err(error)) => Some(Err(error)),
        None => None,
    };
    Ok(Image { manifest, config, tree, pack })
}

async fn config(fetcher: &Fetcher<'_>, manifest: &RafsManifest) -> Result<Bytes> {
    let descriptor = manifest.config();
    let digest = descriptor.digest().clone();
    let stored = fetcher.blocking(move |storage, _| Ok(documents::get(storage, &digest)));
    if let Some(config) = stored.await? {
        return Ok(config);
    }
    let digest = descriptor.digest().clone();
    if descriptor.size() > MAX_CONFIG_SIZE {
        let what = digest.to_string();
        return Err(lazuli_registry::Error::TooLarge { what, limit: MAX_CONFIG_SIZE }.into());
    }
    let config = fetcher.download(&digest, 0..descriptor.size()).await?;
    let checked = fetcher.blocking(move |storage, _| {
        verify(&config, &digest)?;
        documents::put(storage, &digest, &config)?;
        Ok(config)
    });
    checked.await.inspect_err(|_| fetcher.source.forget(descriptor.digest()))
}
