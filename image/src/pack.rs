//! Opens an image's start-up pack, and decides whether the image's identity covers it.
//!
//! Anyone can copy a manifest and change its pack's annotation, and the copy keeps the chain ID.
//! So where that is the identity, the config's diff IDs must vouch for the annotation. They do so
//! through the pack's seal, or else through the digest of the whole pack.

use std::sync::Arc;

use bytes::Bytes;
use lazuli_rafs::ChunkTable;
use lazuli_rafs::codec::Digester;
use lazuli_rafs::pack::{Index, IndexLocation, seal};
use lazuli_registry::oci::{Descriptor, Digest};
use lazuli_registry::sha256;

use crate::fetch::{Fetcher, verify};
use crate::identity::diff_ids;
use crate::{Category, Error, Identity, Options, Placements, RafsManifest, Result, Tree};

/// What is known of a pack before the bootstrap is.
#[derive(Debug)]
pub struct PackIndex {
    pub layer: Descriptor,
    pub location: IndexLocation,
    pub index: Index,
    /// The pack as a blob whose chunks are its frames.
    pub frames: Arc<ChunkTable>,
    /// The digest of the layer that would seal this pack.
    pub seal: Digest,
}

/// A pack whose pages may stand in for the image's.
#[derive(Debug)]
pub struct Pack {
    pub index: Arc<PackIndex>,
    pub placements: Placements,
    /// The whole blob, if it had to be downloaded just now. Its frames are yet to be checked.
    pub downloaded: Option<Bytes>,
}

/// Only an index with the digest that this key spells is stored under it.
pub(crate) fn index_key(location: &IndexLocation) -> String {
    location.to_string()
}

/// An empty document under this key records that the blob was seen to start with the index.
pub(crate) fn proof_key(location: &IndexLocation, blob: &Digest) -> String {
    format!("pack {location} is blob {blob}")
}

impl PackIndex {
    /// Gives `None` if the image has no pack.
    pub(crate) async fn fetch(
        fetcher: &Fetcher<'_>,
        manifest: &RafsManifest,
    ) -> Option<Result<Arc<Self>>> {
        let (layer, annotation) = manifest.pack_layer()?;
        Some(Self::fetch_from(fetcher, layer, annotation, manifest.bootstrap_layer()).await)
    }

    async fn fetch_from(
        fetcher: &Fetcher<'_>,
        layer: &Descriptor,
        annotation: &str,
        bootstrap_layer: &Descriptor,
    ) -> Result<Arc<Self>> {
        let location: IndexLocation = annotation.parse().map_err(Error::Pack)?;
        let key = index_key(&location);
        let known = fetcher.stored(Category::Document, &key).await?;
        let is_new = known.is_none();
        let stored = match known {
            Some(stored) => stored,
            None => fetcher.download(layer.digest(), 0..location.stored_size.into()).await?,
        };
        let layer = layer.clone();
        let seal = sha256(&seal(annotation));
        let decoded = fetcher.blocking(move |storage, _| {
            let index = Index::decode(&stored, &location).map_err(Error::Pack)?;
            let frames = index.chunk_table(&location).map_err(Error::Pack)?.into();
            if is_new {
                storage.put(Category::Document, &key, &stored).map_err(Error::Storage)?;
            }
            Ok(Self { layer, location, index, frames, seal })
        });
        let decoded = decoded.await?;
        if hex::encode(decoded.index.bootstrap_layer) != bootstrap_layer.digest().digest() {
            return Err(Error::bad_pack("it was recorded for another bootstrap"));
        }
        Ok(decoded.into())
    }

    /// Whether the manifest alone suggests that the identity covers the pack.
    pub(crate) fn looks_covered(&self, manifest: &RafsManifest, identity: Identity) -> bool {
        identity == Identity::ManifestDigest
            || manifest.layers().iter().any(|layer| *layer.digest() == self.seal)
    }

    /// The size of the index and all frames.
    fn stored_size(&self) -> u64 {
        let last = self.frames.chunks().last();
        last.map_or(self.location.stored_size.into(), |last| last.frame.stored().end)
    }
}

impl Pack {
    pub(crate) async fn open(
        fetcher: &Fetcher<'_>,
        index: Arc<PackIndex>,
        tree: &Tree,
        config: &Bytes,
        options: &Options,
    ) -> Result<Self> {
        let placements = {
            let index = index.clone();
            let bootstrap = tree.bootstrap.clone();
            let place = move || Placements::new(&index.index.runs, &bootstrap);
            fetcher.blocking(move |_, _| place().map_err(Error::Pack)).await?
        };
        let downloaded = match options.identity {
            Identity::ManifestDigest => None,
            Identity::ChainId => check_against_diff_ids(fetcher, &index, config, options).await?,
        };
        Ok(Self { index, placements, downloaded })
    }
}

/// Fails unless the config's diff IDs vouch for the pack. Returns its blob if that was downloaded.
async fn check_against_diff_ids(
    fetcher: &Fetcher<'_>,
    pack: &Arc<PackIndex>,
    config: &Bytes,
    options: &Options,
) -> Result<Option<Bytes>> {
    let config = config.clone();
    let diff_ids = fetcher.blocking(move |_, _| Ok(diff_ids(&config)?)).await?;
    if diff_ids.contains(&pack.seal) {
        return Ok(None);
    }
    let digest = pack.layer.digest();
    if !diff_ids.contains(digest) {
        return Err(Error::bad_pack(
            "the image's diff IDs cover neither the pack nor a seal for it",
        ));
    }
    let proof = proof_key(&pack.location, digest);
    if fetcher.stored(Category::Document, &proof).await?.is_some() {
        return Ok(None);
    }
    if !options.may_download_pack {
        let problem = "it has no seal, and so must be fetched whole; run `lazuli optimize` again";
        return Err(Error::bad_pack(problem));
    }
    if pack.stored_size() != pack.layer.size() {
        return Err(Error::bad_pack("its index and its layer differ in size"));
    }

    let whole = fetcher.download(digest, 0..pack.layer.size()).await?;
    let pack = pack.clone();
    let checked = fetcher.blocking(move |storage, _| {
        verify(&whole, pack.layer.digest())?;
        // The index that is in use came by another request, which may have got other bytes.
        let index = &whole[..pack.location.stored_size as usize];
        Digester::Blake3.verify(index, &pack.location.digest).map_err(Error::Pack)?;
        storage.put(Category::Document, &proof, b"").map_err(Error::Storage)?;
        Ok(Some(whole))
    });
    checked.await
}
