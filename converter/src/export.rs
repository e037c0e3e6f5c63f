//! Turns a converted image back into an ordinary one, with its whole tree in one layer.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::bufread::GzEncoder;
use futures_util::TryFutureExt;
use futures_util::future::try_join;
use lazuli_builder::Sink;
use lazuli_image::Content;
use lazuli_registry::oci::{Descriptor, Digest, MediaType};
use lazuli_registry::{Document, Repository, format_platform};
use serde::Serialize;
use serde_json::{Value, json};

use crate::blocking;
use crate::converted::Converted;
use crate::image::{point_at, set};
use crate::index::is_index;
use crate::pipe::{BlobWriter, Hashing, oci_digest};
use crate::{BlobReport, Error, Job, Options, Progress, Purpose, Tally, archive, in_parallel};

/// The layer is a series of gzip members of this much tar, so that every core can compress.
const MEMBER_SIZE: usize = 4 << 20;
/// About twice as fast as the usual 6, for a few percent in size.
const LEVEL: Compression = Compression::new(2);
const NYDUS_ANNOTATIONS: &str = "containerd.io/snapshot/nydus-";

#[derive(Clone, Debug, Serialize)]
pub struct Exported {
    /// Of the manifest or index that the destination now names.
    pub digest: Digest,
    pub images: Vec<ExportedImage>,
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ExportedImage {
    pub platform: String,
    pub digest: Digest,
    pub layer: BlobReport,
}

/// Exports a manifest as a manifest, and the RAFS images of an index as an index.
pub async fn export(
    repository: &Repository,
    destination: &Repository,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Exported, Error> {
    let tally = &Tally::default();
    let job = Job { destination, options, progress, tally, bases: &[], purpose: Purpose::Image };
    let mut root = repository.resolve().await?;
    let has_index = is_index(root.descriptor.media_type());
    let mut entries = Vec::new();
    let mut images = Vec::new();
    for image in Converted::find(repository, &root, &options.platforms).await? {
        let (content, _) = image.download(&repository.clone().into(), progress).await?;
        let (layer, diff_id) = job.export_layer(content).await?;
        let platform = image.platform.clone();
        root = job.export_manifest(image, &layer, &diff_id).await?;
        if has_index {
            destination.put_manifest(&root).await?;
        }
        entries.push(point_at(Some(&json!({ "platform": platform })), &root.descriptor));
        images.push(ExportedImage {
            platform: format_platform(&platform),
            digest: root.descriptor.digest().clone(),
            layer: (&layer).into(),
        });
    }
    if has_index {
        let index =
            json!({ "schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": entries });
        root = Document::from_json(MediaType::ImageIndex, &index)?;
    }
    destination.put_tag(&root).await?;
    let notices = tally.notices.lock().clone();
    Ok(Exported { digest: root.descriptor.digest().clone(), images, notices })
}

impl Job<'_> {
    /// Returns the layer and its diff ID.
    async fn export_layer(self, content: Content) -> Result<(Descriptor, Digest), Error> {
        let (sink, messages) = BlobWriter::new();
        let batch = MEMBER_SIZE * self.options.builder.threads.get();
        let write = blocking(move || {
            let mut tar = Hashing::new(Members { sink, size: 0, pending: Vec::new(), batch });
            let sockets = archive::write(&content, &mut tar)?;
            tar.flush().map_err(Error::Pack)?;
            let (Members { sink, size, .. }, diff_id) = tar.finish();
            let digest = oci_digest(sink.commit().map_err(Error::Pack)?);
            Ok((Descriptor::new(MediaType::ImageLayerGzip, size, digest), diff_id, sockets))
        });
        let ((), (layer, diff_id, sockets)) =
            try_join(self.upload(messages).err_into(), write).await?;
        for path in sockets {
            self.notice(format!("left out the socket {path}, which no layer can hold"));
        }
        Ok((layer, diff_id))
    }

    async fn export_manifest(
        self,
        image: Converted,
        layer: &Descriptor,
        diff_id: &Digest,
    ) -> Result<Document, Error> {
        let Converted { mut manifest, mut config, .. } = image;
        if let Some(Value::Array(history)) = config.get_mut("history") {
            for step in history.iter_mut().filter_map(Value::as_object_mut) {
                step.insert("empty_layer".into(), true.into());
            }
            history.push(json!({ "created_by": "lazuli export" }));
        }
        set(&mut config, "rootfs", "diff_ids", json!([diff_id]));
        let config = Document::from_json(MediaType::ImageConfig, &config)?;
        let config = self.put_blob(MediaType::ImageConfig, config.bytes).await?;
        if let Some(Value::Object(annotations)) = manifest.get_mut("annotations") {
            annotations.retain(|key, _| !key.starts_with(NYDUS_ANNOTATIONS));
        }
        manifest.retain(|key, _| key != "subject" && key != "artifactType");
        manifest.insert("mediaType".into(), json!(MediaType::ImageManifest));
        manifest.insert("config".into(), point_at(manifest.get("config"), &config));
        manifest.insert("layers".into(), json!([layer]));
        Ok(Document::from_json(MediaType::ImageManifest, &manifest)?)
    }
}

/// Compresses `batch` bytes at a time.
struct Members {
    sink: BlobWriter,
    size: u64,
    pending: Vec<u8>,
    batch: usize,
}

impl Write for Members {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == self.batch {
            self.flush()?;
        }
        let room = self.batch - self.pending.len();
        self.pending.write(&bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> io::Result<()> {
        let compress = |tar: &[u8]| {
            let mut member = Vec::new();
            GzEncoder::new(tar, LEVEL).read_to_end(&mut member).map(|_| member)
        };
        for member in in_parallel(self.pending.chunks(MEMBER_SIZE), compress) {
            let member = member?;
            self.size += member.len() as u64;
            self.sink.write_all(&member)?;
        }
        self.pending.clear();
        Ok(())
    }
}
