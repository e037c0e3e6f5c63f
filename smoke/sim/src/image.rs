//! RAFS images that are built and kept in memory.

use std::collections::HashMap;
use std::io::{self, Write};
use std::num::NonZero;
use std::ops::Range;

use bytes::Bytes;
use lazuli_builder::{Builder, Options, Sink, Storage};
use lazuli_image::RafsManifest;
use lazuli_rafs::codec::Digester;
use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use lazuli_rafs::oci::{BLOB_MEDIA_TYPE, BOOTSTRAP_ANNOTATION, BOOTSTRAP_PATH, PACK_ANNOTATION};
use lazuli_rafs::pack::{FrameRecord, Index, Run};
use lazuli_rafs::{Blob, Bootstrap, ChunkTable, layer_index};
use lazuli_registry::oci::{Digest, MediaType};
use lazuli_registry::{Document, sha256};
use lazuli_smoke::layers::{Item, Layer};
use serde_json::{Value, json};

const PACK_FRAME_SIZE: usize = 256 << 10;

/// Lets the builder write a blob to memory.
pub struct BlobBuffer<'a>(pub &'a mut Vec<u8>);

impl Write for BlobBuffer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink for BlobBuffer<'_> {
    fn commit(self) -> io::Result<[u8; 32]> {
        Ok(Digester::Sha256.digest(self.0))
    }
}

/// Whether every chunk of an indexed layer decodes to its digest.
pub fn has_right_indexed_chunks(
    blob: &Blob,
    table: &ChunkTable,
    layer: &[u8],
    index: &[u8],
) -> bool {
    let windows = &index[blob.layer_index().unwrap().windows_offset as usize..];
    let cut = |bytes: &[u8], range: Range<u64>| {
        bytes.get(range.start as usize..range.end as usize).unwrap_or_default().to_vec()
    };
    let mut scratch = Vec::new();
    let mut is_right = true;
    for members in table.chunks().chunk_by(|a, b| a.frame == b.frame) {
        let frame = members[0].frame;
        let mut stored = cut(windows, frame.window().unwrap_or_default());
        stored.extend(match layer_index::in_index(&frame.stored()) {
            Some(range) => cut(index, range),
            None => cut(layer, frame.stored()),
        });
        is_right &= table
            .decode(&members[0], &stored, &mut scratch)
            .is_ok_and(|frame| members.iter().all(|chunk| table.verified(chunk, frame).is_ok()));
    }
    is_right
}

/// An image's parts, which can be changed until it is published.
#[derive(Clone)]
pub struct SimImage {
    bootstrap: Vec<u8>,
    /// By the digest that the bootstrap names.
    blobs: HashMap<Digest, Bytes>,
    /// The files that its pack holds whole, with their content.
    packed: Vec<(String, Bytes)>,
    pub config: Value,
}

impl SimImage {
    /// Builds an image of these tars.
    pub fn build(layers: &[Vec<u8>], chunk_size: u32) -> Self {
        Self::with_storage(layers, chunk_size, |_| Storage::Blob)
    }

    /// Builds an image whose data stays in these layers, which its repository holds too.
    pub fn index(layers: &[Vec<u8>], chunk_size: u32) -> Self {
        let mut image = Self::with_storage(layers, chunk_size, |layer| Storage::LayerIndex {
            digest: Digester::Sha256.digest(layer),
            size: layer.len() as u64,
        });
        image.blobs.extend(layers.iter().map(|layer| (sha256(layer), layer.clone().into())));
        image
    }

    fn with_storage(layers: &[Vec<u8>], chunk_size: u32, storage: fn(&[u8]) -> Storage) -> Self {
        let options = Options { chunk_size, threads: NonZero::<usize>::MIN, ..Options::default() };
        let builder = Builder::new(&options, Default::default()).unwrap();
        let mut blobs = HashMap::new();
        let mut parts = Vec::new();
        for layer in layers {
            let mut blob = Vec::new();
            let mut part = builder.part(storage(layer), BlobBuffer(&mut blob));
            part.add_tar(&layer[..]).unwrap();
            parts.push(part.finish().unwrap());
            blobs.insert(sha256(&blob), blob.into());
        }
        let bootstrap = builder.bootstrap(&parts).unwrap();
        Self { bootstrap, blobs, packed: Vec::new(), config: json!({}) }
    }

    /// Adds a whole file to the image's pack.
    pub fn pack(&mut self, path: &str, content: Bytes) {
        self.packed.push((path.into(), content));
    }

    /// Makes the lowest blob claim the id of another image's, as a hostile author could.
    pub fn claim_blob_of(&mut self, other: &Self) {
        let id = |image: &Self| image.parsed().blobs()[0].id.clone();
        let (own, stolen) = (id(self), id(other));
        for at in Vec::from_iter(memchr::memmem::find_iter(&self.bootstrap, &own)) {
            self.bootstrap[at..at + own.len()].copy_from_slice(stolen.as_bytes());
        }
        let digest = |id: &str| lazuli_image::blob_digest(id).unwrap();
        let blob = self.blobs.remove(&digest(&own)).unwrap();
        self.blobs.insert(digest(&stolen), blob);
    }

    /// Changes what the registry holds under a digest.
    pub fn damage(&mut self, digest: &Digest, change: impl FnOnce(&mut [u8])) {
        let mut blob = self.blobs[digest].to_vec();
        change(&mut blob);
        self.blobs.insert(digest.clone(), blob.into());
    }

    /// Its bootstrap.
    pub fn parsed(&self) -> Bootstrap {
        Bootstrap::parse(self.bootstrap.clone().into()).unwrap()
    }

    /// The manifest, and every blob that a registry holds for it.
    pub(crate) fn publish(&self) -> (RafsManifest, HashMap<Digest, Bytes>) {
        let mut blobs = self.blobs.clone();
        let mut put = |media_type: &str, blob: Vec<u8>| {
            let descriptor =
                json!({ "mediaType": media_type, "digest": sha256(&blob), "size": blob.len() });
            blobs.insert(sha256(&blob), blob.into());
            descriptor
        };
        let layer = Layer::of([Item::file(BOOTSTRAP_PATH, &self.bootstrap)]);
        let mut layers = Vec::new();
        if !self.packed.is_empty() {
            let (pack, annotation) = self.encode_pack(Digester::Sha256.digest(&layer.blob));
            layers.push(put(BLOB_MEDIA_TYPE, pack));
            layers[0]["annotations"][PACK_ANNOTATION] = annotation.into();
        }
        let mut bootstrap = put(&layer.media_type, layer.blob);
        bootstrap["annotations"][BOOTSTRAP_ANNOTATION] = "true".into();
        layers.push(bootstrap);
        let rootfs = json!({ "type": "layers", "diff_ids": [] });
        let config = json!({ "architecture": "amd64", "os": "linux", "config": self.config, "rootfs": rootfs });
        let config = put(MediaType::ImageConfig.as_ref(), config.to_string().into());
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        let document = Document::from_json(MediaType::ImageManifest, &manifest).unwrap();
        (RafsManifest::parse(&document).unwrap().unwrap(), blobs)
    }

    /// Returns a pack of uncompressed frames, and its annotation.
    fn encode_pack(&self, bootstrap_layer: [u8; 32]) -> (Vec<u8>, String) {
        let bootstrap = self.parsed();
        let mut runs = Vec::new();
        let mut pages = Vec::new();
        for (path, content) in &self.packed {
            let nid = bootstrap.resolve(path.as_bytes(), true).unwrap().nid;
            runs.push(Run::new(nid, 0..blocks(content.len() as u64) as u32));
            pages.extend_from_slice(content);
            pages.resize(pages.len().next_multiple_of(BLOCK_SIZE as usize), 0);
        }
        let record = |frame: &[u8]| FrameRecord {
            stored_size: (frame.len() as u32).into(),
            pages: (blocks(frame.len() as u64) as u32).into(),
            digest: Digester::Blake3.digest(frame),
        };
        let frames = pages.chunks(PACK_FRAME_SIZE).map(record).collect();
        let (index, location) = Index { bootstrap_layer, frames, runs }.encode().unwrap();
        ([index, pages].concat(), location.to_string())
    }
}
