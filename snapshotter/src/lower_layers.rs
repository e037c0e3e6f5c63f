//! Gives files to a layer that was skipped beneath the top of an image with a companion.
//!
//! A companion has the tree of all its image's layers, but another image may share only the lowest.
//! Those are then downloaded after all. A child converts them into a RAFS image in the snapshot's
//! folder, which from then on stands for them as a bootstrap does, and needs no registry.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::{fs, io};

use lazuli_engine::cache::create_private_folder;
use lazuli_protocol::job::LayersJob;
use lazuli_registry::Reference;
use parking_lot::Mutex;

use super::api::KeyRequest;
use super::database::{Content, LazyImage, Record};
use super::{Error, Result, Snapshotter, layers, usage};

/// The OCI layout in a snapshot's folder.
const LAYOUT: &str = "layout";

/// For each snapshot whose layers are being downloaded, a lock that is held meanwhile.
pub type Downloads = Mutex<HashMap<u64, Weak<Mutex<()>>>>;

impl Snapshotter {
    /// Returns once the request's parent has files, if a companion vouched for it.
    pub(super) fn fetch_skipped_parent(&self, request: &KeyRequest) -> Result<()> {
        let skipped_parent = || {
            let database = self.database.lock();
            let parent = database.get(&request.snapshotter, &request.parent).ok()?;
            Some((parent.voucher.clone()?, parent.clone()))
        };
        let Some((_, parent)) = skipped_parent() else { return Ok(()) };
        let download = self.download_of(parent.id);
        let _turn = download.lock();
        let Some((voucher, parent)) = skipped_parent() else { return Ok(()) };

        // An image that is being pulled has these layers too, and its credential is at hand.
        let pulled = layers::source(&request.labels).ok();
        let pulled = pulled.filter(|_| layers::is_being_unpacked(&request.key));
        let source = pulled.map_or(voucher.reference, |(_, reference)| reference);
        let chain = layers::chain_id(&parent);
        tracing::info!(image = %source, chain, "downloading layers that were skipped");
        let converted = self.convert_layers(&parent, &source);
        let reference = converted.map_err(|error| Error::Download(source.to_string(), error))?;
        self.sync_layers()?;
        let usage = usage::of_folder(&self.folder(parent.id))?;
        let image = self.mount_image(&parent.plugin, &reference, None)?;
        let image = LazyImage { name: format!("the lower layers of {source}"), ..image };

        let mut database = self.database.lock();
        let current = database.records.get(&parent.id).cloned();
        let current = current.ok_or_else(|| Error::NoParent(request.parent.clone()))?;
        let pins = image.pin(self.host.cache());
        let content = Content::Lazy(image.into());
        database.put(Record { content, voucher: None, usage, ..current })?;
        self.pins.lock().insert(parent.id, pins);
        Ok(())
    }

    fn download_of(&self, id: u64) -> Arc<Mutex<()>> {
        let mut downloads = self.downloads.lock();
        downloads.retain(|_, download| download.strong_count() > 0);
        let download = downloads.get(&id).and_then(Weak::upgrade).unwrap_or_default();
        downloads.insert(id, Arc::downgrade(&download));
        download
    }

    /// Returns the new image's name, by digest. A failure leaves nothing behind.
    fn convert_layers(&self, snapshot: &Record, source: &Reference) -> io::Result<Reference> {
        let folder = self.folder(snapshot.id);
        let remove = || _ = fs::remove_dir_all(&folder);
        remove();
        create_private_folder(&folder).map_err(io::Error::other)?;
        let destination = format!("oci:{}:layers", folder.join(LAYOUT).display());
        let job = LayersJob {
            source: source.clone(),
            registry: self.registry.clone(),
            chain_id: layers::chain_id(snapshot).into(),
            destination: destination.parse().map_err(io::Error::other)?,
        };
        let digest = job.run().inspect_err(|_| remove())?;
        Ok(job.destination.with_digest(digest))
    }
}
