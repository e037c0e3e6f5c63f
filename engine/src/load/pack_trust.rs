//! Decides whether an image's identity covers its pack.
//!
//! Anyone can copy a manifest and change its pack's annotation, and the copy keeps the chain ID.
//! So where that is the identity, the config's diff IDs must vouch for the annotation. They do so
//! through the pack's seal, or else through the digest of the whole pack.

use lazuli_rafs::codec::Digester;
use lazuli_rafs::pack::{IndexLocation, seal};
use lazuli_registry::sha256;
use tokio::task::spawn_blocking;

use super::{Loader, verify};
use crate::cache::Shelf;
use crate::identity::diff_ids;
use crate::pack::{PackFile, malformed};
use crate::{Error, Identity, Prefetch, Result};

impl Loader<'_> {
    /// Whether the pack is worth fetching before the config has arrived.
    pub(super) fn expects_to_trust_pack(&self) -> bool {
        let Some((_, annotation)) = self.pack_layer() else { return false };
        let seal = sha256(&seal(annotation));
        self.identity == Identity::ManifestDigest
            || self.resolved.manifest.layers().iter().any(|layer| *layer.digest() == seal)
    }

    pub(super) async fn check_pack_is_covered(&self, file: &PackFile, config: &[u8]) -> Result<()> {
        let Some((layer, annotation)) = self.pack_layer() else { return Ok(()) };
        if self.identity == Identity::ManifestDigest {
            return Ok(());
        }
        let diff_ids = diff_ids(config)?;
        if diff_ids.contains(&sha256(&seal(annotation))) {
            return Ok(());
        }
        if !diff_ids.contains(layer.digest()) {
            return Err(malformed("the image's diff IDs cover neither the pack nor a seal for it"));
        }
        let location: IndexLocation = annotation.parse().map_err(Error::Pack)?;
        let proof = format!("pack {location} is blob {}", layer.digest());
        if self.cache.get(Shelf::Documents, &proof).is_some() {
            return Ok(());
        }
        if self.prefetch == Prefetch::None {
            return Err(malformed(
                "it has no seal, and so must be fetched whole; run `lazuli optimize` again",
            ));
        }
        let last_frame = file.frames.table.chunks().last();
        let size = last_frame.map_or(location.stored_size.into(), |last| last.frame.stored().end);
        if size != layer.size() {
            return Err(malformed("its index and its layer differ in size"));
        }

        let whole = self.download(layer.digest(), 0..size).await?;
        let digest = layer.digest().clone();
        let frames = file.frames.clone();
        spawn_blocking(move || {
            verify(&whole, &digest)?;
            // The index that is in use came by another request, which may have got other bytes.
            let index = &whole[..location.stored_size as usize];
            Digester::Blake3.verify(index, &location.digest).map_err(Error::Pack)?;
            for (position, frame) in frames.table.chunks().iter().enumerate() {
                let range = frame.frame.stored();
                let stored = whole.slice(range.start as usize..range.end as usize);
                // A frame that the cache does not take is fetched again.
                _ = crate::lease::store_frame(&frames, position, &stored);
            }
            frames.store.commit();
            Ok::<_, Error>(())
        })
        .await??;
        Ok(self.cache.put(Shelf::Documents, &proof, b"")?)
    }
}
