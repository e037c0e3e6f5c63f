//! The target that resolves and opens a whole image, as a node does.
//!
//! An image's author chooses every digest. So one part is damaged, and all parts above it are then
//! written with the digests that it has now.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use lazuli_image::{Identity, Image, Options, TemporaryStorage};
use lazuli_rafs::Kind;
use lazuli_rafs::codec::{Compressor, Digester};
use lazuli_rafs::layout::BlobEntry;
use lazuli_rafs::oci::{BLOB_MEDIA_TYPE, BOOTSTRAP_ANNOTATION, BOOTSTRAP_PATH, PACK_ANNOTATION};
use lazuli_rafs::pack::{FrameRecord, Index, Run, seal};
use lazuli_registry::{Client, parse_platform};
use lazuli_smoke::layers::{Item, Layer, Layout, digest, tar};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use zerocopy::IntoBytes;

use crate::formats::{INDEX_ONLY, has_right_chunks};
use crate::patch;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const FRAME: [u8; 3 << 12] = [7; 3 << 12];

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Context,
    Bootstrap,
    BootstrapTar,
    BootstrapLayer,
    PackIndex,
    Config,
    Manifest,
    Index,
}

const PARTS: [Part; 8] = [
    Part::Context,
    Part::Bootstrap,
    Part::BootstrapTar,
    Part::BootstrapLayer,
    Part::PackIndex,
    Part::Config,
    Part::Manifest,
    Part::Index,
];

/// Writes the sample with a pack into a layout, and damages one part on the way.
struct Author<'a> {
    layout: Layout,
    part: Part,
    damage: &'a [u8],
    is_sealed: bool,
}

impl Author<'_> {
    fn finish(&self, part: Part, mut bytes: Vec<u8>) -> Vec<u8> {
        if part == self.part {
            patch(&mut bytes, self.damage);
        }
        bytes
    }

    fn put_json(&self, part: Part, media_type: &str, document: &Value) -> Value {
        self.layout.put_blob(media_type, &self.finish(part, document.to_string().into()))
    }

    /// Returns the layer's descriptor and its SHA-256.
    fn put_bootstrap(&self) -> (Value, [u8; 32]) {
        let context = self.finish(Part::Context, INDEX_ONLY.context.clone());
        self.layout.put_blob(BLOB_MEDIA_TYPE, &context);
        let old = INDEX_ONLY.bootstrap.blobs()[0].entry;
        let new = BlobEntry {
            context_compressor: (Compressor::None as u32).into(),
            context_compressed_size: old.context_uncompressed_size,
            meta_digest: Digester::Sha256.digest(&context),
            ..old
        };
        let mut bootstrap = INDEX_ONLY.bootstrap.bytes().to_vec();
        let size = size_of::<BlobEntry>();
        let at = bootstrap.windows(size).position(|bytes| bytes == old.as_bytes()).unwrap();
        bootstrap[at..at + size].copy_from_slice(new.as_bytes());

        let file = Item::file(BOOTSTRAP_PATH, self.finish(Part::Bootstrap, bootstrap));
        let archive = self.finish(Part::BootstrapTar, tar([Item::dir("image"), file]));
        let layer = Layer::gzip(&archive);
        let stored = self.finish(Part::BootstrapLayer, layer.blob);
        let mut descriptor = self.layout.put_blob(&layer.media_type, &stored);
        descriptor["annotations"][BOOTSTRAP_ANNOTATION] = "true".into();
        (descriptor, Digester::Sha256.digest(&stored))
    }

    /// Returns the descriptors of the seal, if there is one, and of the pack.
    fn put_pack(&self, bootstrap_layer: [u8; 32]) -> Vec<Value> {
        let nid = |path: &[u8]| INDEX_ONLY.bootstrap.resolve(path, true).unwrap().nid;
        let runs = vec![Run::new(nid(b"a/b/large"), 1..3), Run::new(nid(b"a/text"), 0..1)];
        let frame = FrameRecord {
            stored_size: (FRAME.len() as u32).into(),
            pages: 3.into(),
            digest: Digester::Blake3.digest(&FRAME),
        };
        let (stored, _) = Index { bootstrap_layer, frames: vec![frame], runs }.encode().unwrap();
        let plain = self.finish(Part::PackIndex, zstd::decode_all(&stored[..]).unwrap());
        let stored = zstd::bulk::compress(&plain, 1).unwrap();
        let hash = hex::encode(Digester::Blake3.digest(&stored));
        let annotation = format!("1:{}:{}:{hash}", stored.len(), plain.len());

        let seal =
            self.is_sealed.then(|| self.layout.put_blob(BLOB_MEDIA_TYPE, &seal(&annotation)));
        let mut pack = self.layout.put_blob(BLOB_MEDIA_TYPE, &[&stored[..], &FRAME].concat());
        pack["annotations"][PACK_ANNOTATION] = annotation.into();
        seal.into_iter().chain([pack]).collect()
    }

    /// Returns the image's name.
    fn put_image(&self) -> String {
        let (bootstrap, bootstrap_digest) = self.put_bootstrap();
        let mut layers = self.put_pack(bootstrap_digest);
        let mut diff_ids = Vec::from_iter(layers.iter().map(|layer| layer["digest"].clone()));
        layers.push(bootstrap);
        diff_ids.push(digest(b"the bootstrap's tar").into());
        let config = json!({ "rootfs": { "type": "layers", "diff_ids": diff_ids } });
        let config =
            self.put_json(Part::Config, "application/vnd.oci.image.config.v1+json", &config);
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
        let mut entry = self.put_json(Part::Manifest, MANIFEST, &manifest);
        entry["platform"] = json!({ "os": "linux", "architecture": "amd64", "os.features": ["a"] });
        let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [entry] });
        self.layout.tag("image", self.put_json(Part::Index, INDEX, &index))
    }
}

async fn resolve_and_open(name: &str) -> lazuli_image::Result<Image> {
    let repository = Client::new(Default::default()).open(&name.parse()?)?;
    let platform = parse_platform("linux/amd64")?;
    let manifest = lazuli_image::resolve(
        &TemporaryStorage,
        &repository,
        &platform,
        true,
        None,
        &mut Vec::new(),
    )
    .await?;
    let options =
        Options { origin: name.into(), identity: Identity::ChainId, may_download_pack: true };
    lazuli_image::open(manifest, &repository, Arc::new(TemporaryStorage), &options, |_| ()).await
}

/// Checks what the engine takes for granted of an open image. Returns whether every chunk is right.
fn check(image: &Image) -> bool {
    let tree = &image.tree;
    let walked = tree.bootstrap.walk(|_, inode| {
        assert!(inode.chunk_indexes()?.iter().all(|index| tree.chunk(index).is_some()));
        Ok::<_, lazuli_rafs::Error>(())
    });
    assert_eq!(walked, Ok(()));

    if let Some(Ok(pack)) = &image.pack {
        for run in &pack.index.index.runs {
            let file = tree.bootstrap.inode(run.nid.get().into()).unwrap();
            assert_eq!(file.kind, Kind::File);
            assert!(
                file.extents(run.bytes()).unwrap().iter().all(|part| pack.placements.holds(part))
            );
        }
        for (position, blob) in tree.bootstrap.blobs().iter().enumerate() {
            for placement in pack.placements.of_blob(position) {
                assert!(placement.pages.end <= blob.blocks);
                assert!(u64::from(placement.pack_pages().end) <= pack.index.index.pages());
            }
        }
        let frames_end =
            pack.index.frames.chunks().last().map_or(0, |last| last.frame.stored().end);
        assert!(pack.downloaded.as_ref().is_none_or(|whole| frames_end <= whole.len() as u64));
    }
    tree.tables.iter().fold(true, |is_right, table| is_right & has_right_chunks(table))
}

/// The first byte chooses the part and whether the pack has a seal. The others are the damage.
pub fn open(input: &[u8]) {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
    });
    let (&choice, damage) = input.split_first().unwrap_or((&0, &[]));
    let in_memory = Path::new("/dev/shm");
    let folder = tempfile::tempdir_in(in_memory).or_else(|_| tempfile::tempdir()).unwrap();
    let author = Author {
        layout: Layout::create(&folder),
        part: PARTS[usize::from(choice) % PARTS.len()],
        damage,
        is_sealed: choice & 8 == 0,
    };
    let opened = RUNTIME.block_on(resolve_and_open(&author.put_image()));
    let is_whole = opened.is_ok_and(|image| check(&image) && matches!(image.pack, Some(Ok(_))));
    assert!(is_whole || damage.len() >= 3);
}

#[cfg(test)]
mod tests {
    /// Noise is rarely as short as one change, which is what gets furthest.
    #[test]
    fn every_part_may_have_one_wrong_byte() {
        for choice in 0..16 {
            super::open(&[choice]);
            for damage in lazuli_smoke::layers::noise(choice.into(), 30).chunks(3) {
                super::open(&[&[choice], damage].concat());
            }
        }
    }
}
