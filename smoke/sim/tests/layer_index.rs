//! Ordinary layers of every kind, indexed by the builder and read through the engine.
#![cfg(test)]

use std::io::{BufReader, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use lazuli_builder::{Builder, Fault, Options, Part, Storage};
use lazuli_engine::Prefetch;
use lazuli_engine::cache::Limit;
use lazuli_image::{Tree, blob_digest};
use lazuli_rafs::codec::{Compressor, Digester};
use lazuli_rafs::layer_index::in_index;
use lazuli_rafs::{Bootstrap, Chunk};
use lazuli_registry::oci::Digest;
use lazuli_registry::sha256;
use lazuli_sim::{
    BlobBuffer, Dice, Mount, SimImage, SimNode, SimRegistry, SimRepository,
    has_right_indexed_chunks, simulate,
};
use lazuli_smoke::layers::{Item, noise, tar};
use lazuli_smoke::link::Profile;
use tokio::time::Instant;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const CHUNK_SIZE: u32 = 64 << 10;

/// Random words of a small language, so that deflate refers far back.
fn text(seed: u64, size: usize) -> Vec<u8> {
    let words = noise(0, 256 * 12);
    let word = |number: u8| &words[usize::from(number) * 12..][..3 + usize::from(number) % 10];
    noise(seed, size / 3 + 1).into_iter().flat_map(word).copied().take(size).collect()
}

/// Files of text, noise and zeros, of all sizes, some of them twice.
fn varied_files(dice: &mut Dice) -> Vec<(String, Vec<u8>)> {
    let mut files: Vec<(String, Vec<u8>)> = Vec::new();
    for number in 0..1 + dice.below(24) {
        let limit = [10, 3000, 100_000, 900_000][dice.below(4) as usize];
        let size = 1 + dice.below(limit) as usize;
        let content = match (dice.below(6), files.first()) {
            (0, _) => vec![0; size],
            (1, _) => noise(dice.below(1000), size),
            (2, Some((_, first))) => first.clone(),
            _ => text(dice.below(1000), size),
        };
        files.push((format!("doc/{number}"), content));
    }
    files
}

fn tar_of(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    tar(files.iter().map(|(path, content)| Item::file(path, content)))
}

/// Cuts `bytes` at random, into pieces that may be empty.
fn pieces<'a>(mut bytes: &'a [u8], dice: &mut Dice) -> Vec<&'a [u8]> {
    let limit = [20_000, 300_000, u32::MAX.into()][dice.below(3) as usize];
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let size = dice.below(limit).saturating_sub(1000) as usize;
        pieces.extend(bytes.split_off(..size.min(bytes.len())));
    }
    pieces
}

fn gzip(bytes: &[u8], level: u32) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(level));
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Level 0 makes stored blocks, level 1 fixed ones, and the others mostly dynamic ones.
fn varied_gzip(tar: &[u8], dice: &mut Dice) -> Vec<u8> {
    let mut layer = Vec::new();
    for member in pieces(tar, dice) {
        let level = Compression::new([0, 1, 2, 6][dice.below(4) as usize]);
        let mut encoder = GzEncoder::new(&mut layer, level);
        for flushed in pieces(member, dice) {
            encoder.write_all(flushed).unwrap();
            encoder.flush().unwrap();
        }
        encoder.finish().unwrap();
    }
    layer
}

fn zstd_frame(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn skippable_frame(size: usize) -> Vec<u8> {
    [&[0x50, 0x2a, 0x4d, 0x18], &(size as u32).to_le_bytes(), &vec![7; size][..]].concat()
}

fn varied_zstd(tar: &[u8], dice: &mut Dice) -> Vec<u8> {
    let mut layer = Vec::new();
    for piece in pieces(tar, dice) {
        if dice.below(4) == 0 {
            layer.extend(skippable_frame(dice.below(100) as usize));
        }
        layer.extend(zstd_frame(piece));
    }
    layer.extend(skippable_frame(1000));
    layer
}

fn varied_layer(seed: u64) -> (Vec<(String, Vec<u8>)>, Vec<u8>) {
    let dice = &mut Dice::new(seed);
    let files = varied_files(dice);
    let tar = tar_of(&files);
    let layer = match seed % 6 {
        0 => tar,
        1 => varied_zstd(&tar, dice),
        _ => varied_gzip(&tar, dice),
    };
    (files, layer)
}

fn builder() -> Builder {
    let options = Options { chunk_size: CHUNK_SIZE, ..Options::default() };
    Builder::new(&options, Default::default()).unwrap()
}

fn index_of(layer: &[u8]) -> Storage {
    Storage::LayerIndex { digest: Digester::Sha256.digest(layer), size: layer.len() as u64 }
}

/// Lets the layer arrive in pieces of `piece_size`. Returns the part and its blob.
fn build(layer: &[u8], storage: Storage, piece_size: usize) -> (Part, Vec<u8>) {
    let builder = builder();
    let mut blob = Vec::new();
    let mut part = builder.part(storage, BlobBuffer(&mut blob));
    part.add_tar(BufReader::with_capacity(piece_size, layer)).unwrap();
    (part.finish().unwrap(), blob)
}

/// One layer, with all that is needed to decode its chunks.
struct Indexed<'a> {
    layer: &'a [u8],
    index: Vec<u8>,
    tree: Tree,
}

impl<'a> Indexed<'a> {
    fn new(layer: &'a [u8]) -> Self {
        let (part, index) = build(layer, index_of(layer), MIB);
        let tree = Tree::from_bytes(builder().bootstrap(&[part]).unwrap()).unwrap();
        Self { layer, index, tree }
    }

    fn chunks(&self) -> &[Chunk] {
        self.tree.tables[0].chunks()
    }

    fn converted_bytes(&self) -> usize {
        let is_converted = |chunk: &&Chunk| in_index(&chunk.frame.stored()).is_some();
        self.chunks().iter().filter(is_converted).map(|chunk| chunk.size as usize).sum()
    }

    fn assert_every_chunk_decodes(&self) {
        let Tree { bootstrap, tables } = &self.tree;
        let blob = &bootstrap.blobs()[0];
        assert!(has_right_indexed_chunks(blob, &tables[0], self.layer, &self.index));
    }
}

#[test]
fn every_chunk_of_varied_layers_decodes_to_its_digest() {
    let mut windows = 0;
    for seed in 0..48 {
        println!("seed {seed}");
        let (_, layer) = varied_layer(seed);
        let indexed = Indexed::new(&layer);
        indexed.assert_every_chunk_decodes();
        assert_eq!(indexed.converted_bytes(), 0);
        windows += indexed.chunks().iter().filter_map(|chunk| chunk.frame.window()).count();
    }
    assert!(windows > 20, "only {windows} chunks needed a window");
}

#[test]
fn an_index_does_not_depend_on_how_its_layer_arrives() {
    for seed in 100..112 {
        let (_, layer) = varied_layer(seed);
        let [slow, odd, whole] = [7, 4099, layer.len()].map(|piece_size| {
            let (part, index) = build(&layer, index_of(&layer), piece_size);
            (part.listing().to_vec(), index)
        });
        assert!(slow == whole && odd == whole, "seed {seed}");
    }
}

#[test]
fn a_listing_gives_the_same_bootstrap_without_the_layer() {
    let layer = gzip(&tar([Item::file("text", text(1, 2 * MIB))]), 6);
    let (part, _) = build(&layer, index_of(&layer), MIB);
    let loaded = builder().load(part.listing().to_vec()).unwrap();
    assert!(builder().bootstrap(&[loaded]).unwrap() == builder().bootstrap(&[part]).unwrap());
}

#[test]
fn windows_keep_only_what_is_referred_to() {
    // The letters are random, but a hundred in each 10 KiB repeat earlier ones.
    let mut content = Vec::from_iter(noise(1, 6 * MIB).iter().map(|byte| b'a' + byte % 64));
    for start in (40 * KIB..content.len() - KIB).step_by(10 * KIB) {
        content.copy_within(start - 20 * KIB..start - 20 * KIB + 100, start);
    }
    let layer = gzip(&tar([Item::file("file", content)]), 6);
    let indexed = Indexed::new(&layer);
    indexed.assert_every_chunk_decodes();
    let windows = Vec::from_iter(indexed.chunks().iter().filter_map(|chunk| chunk.frame.window()));
    assert!(windows.len() > 50);
    assert!(windows.iter().all(|window| window.end - window.start < 2000), "{windows:?}");
    assert!(indexed.index.len() < layer.len() / 60);
}

/// A sparse file and a file in one long zstd frame, between ordinary ones.
fn partly_indexable() -> (Vec<(String, Vec<u8>)>, Vec<u8>) {
    let mut files =
        vec![("doc/before".into(), text(1, MIB)), ("doc/long".into(), text(2, 9 * MIB))];
    let mut items = Vec::from_iter(files.iter().map(|(path, content)| Item::file(path, content)));
    items.push(Item::sparse("doc/sparse", 100_000, &[(70_000, b"data")]));
    items.push(Item::file("doc/after", "after"));
    files.push(("doc/sparse".into(), [&[0; 70_000][..], b"data", &[0; 29_996]].concat()));
    files.push(("doc/after".into(), "after".into()));
    let tar = tar(items);
    let (before, rest) = tar.split_at(512 + MIB + 512);
    let (long, after) = rest.split_at(9 * MIB);
    (files, [before, long, after].map(zstd_frame).concat())
}

#[test]
fn what_cannot_be_read_in_place_is_converted_in_the_same_pass() {
    let (_, layer) = partly_indexable();
    let indexed = Indexed::new(&layer);
    indexed.assert_every_chunk_decodes();
    assert_eq!(indexed.converted_bytes(), 9 * MIB + 100_000);
}

#[test]
fn the_far_end_of_a_huge_deflate_block_is_converted() {
    // One fixed block of literals. Each of these has the 8-bit code 0x30 + itself, top bit first.
    let tar = tar([Item::file("file", Vec::from_iter(noise(1, 10 * MIB).iter().map(|b| b % 128)))]);
    let mut layer = vec![0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0];
    let mut pending = 0b011;
    for code in tar.iter().map(|byte| (byte + 0x30).reverse_bits()).chain([0, 0]) {
        layer.push(pending | code << 3);
        pending = code >> 5;
    }
    let mut crc = flate2::Crc::new();
    crc.update(&tar);
    layer.extend([crc.sum(), crc.amount()].map(u32::to_le_bytes).concat());
    let indexed = Indexed::new(&layer);
    indexed.assert_every_chunk_decodes();
    assert_eq!(indexed.converted_bytes(), 2 * MIB + CHUNK_SIZE as usize);
}

#[test]
fn a_layer_of_one_huge_zstd_frame_becomes_an_ordinary_blob() {
    let layer = zstd_frame(&tar([Item::file("a", text(1, 9 * MIB)), Item::file("b.pyc", "b")]));
    let (part, blob) = build(&layer, index_of(&layer), MIB);
    let (converted, converted_blob) = build(&layer, Storage::Blob, MIB);
    assert!(!part.blob().unwrap().is_index());
    assert!(blob == converted_blob && part.listing() == converted.listing());
}

#[test]
fn truncated_and_padded_layers_are_refused() {
    let tar = tar([Item::file("file", text(1, 100 * KIB))]);
    let fault = |layer: &[u8]| {
        let builder = builder();
        let mut blob = Vec::new();
        let mut part = builder.part(index_of(layer), BlobBuffer(&mut blob));
        match part.add_tar(layer).and_then(|_| part.finish()) {
            Err(lazuli_builder::Error::Layer(fault)) => fault,
            other => panic!("{other:?}"),
        }
    };
    for layer in [gzip(&tar, 6), zstd_frame(&tar)] {
        assert!(matches!(fault(&layer[..layer.len() - 1]), Fault::Truncated));
    }
    let (head, tail) = tar.split_at(1000);
    let padded = [zstd_frame(head), skippable_frame(64 * MIB), zstd_frame(tail)].concat();
    assert!(matches!(fault(&padded), Fault::NotIndexable(_)));
}

#[test]
fn a_later_version_is_refused_by_name() {
    let layer = tar([Item::file("file", "content")]);
    let bootstrap = Indexed::new(&layer).tree.bootstrap;
    let mut bytes = bootstrap.bytes().to_vec();
    let entry = memchr::memmem::rfind(&bytes, bootstrap.blobs()[0].id.as_bytes()).unwrap();
    bytes[entry + std::mem::offset_of!(lazuli_rafs::layout::BlobEntry, index_version)] = 2;
    let error = Bootstrap::parse(bytes.into()).unwrap_err();
    assert!(error.to_string().contains("version 2 of a layer's index"), "{error}");
}

fn with_mount(image: &SimImage, scenario: impl AsyncFnOnce(&Mount, &Arc<SimRepository>)) {
    let folder = tempfile::tempdir().unwrap();
    simulate(async {
        let node = SimNode::start(folder.path(), Limit::default());
        let repository = SimRegistry::new("a.test", Profile::REFERENCE).push("image", image);
        let mount = node.mount_with(&repository, Prefetch::None, None).await.unwrap();
        scenario(&mount, &repository).await;
    });
}

fn index_digest(image: &SimImage) -> Digest {
    blob_digest(&image.parsed().blobs()[0].layer_index().unwrap().id).unwrap()
}

#[test]
fn the_engine_reads_every_kind_of_layer() {
    for (files, layer) in (200..212).map(varied_layer).chain([partly_indexable()]) {
        with_mount(&SimImage::index(&[layer], CHUNK_SIZE), async |mount, _| {
            for (path, content) in files.iter().rev() {
                let size = content.len() as u64;
                let tail = mount.read(path, size / 2..size).await.unwrap();
                assert!(content.ends_with(&tail) && !tail.is_empty());
                assert!(mount.read(path, 0..size).await.unwrap() == *content);
            }
        });
    }
}

#[test]
fn opening_fetches_no_window_and_a_miss_takes_one_round_trip() {
    let content = text(1, 12 * MIB);
    let layer = gzip(&tar([Item::file("doc/file", &content)]), 6);
    let layer_digest = sha256(&layer);
    let image = SimImage::index(&[layer], CHUNK_SIZE);
    let index = index_digest(&image);
    with_mount(&image, async |mount, repository| {
        assert_eq!(repository.ranges_of(&index), []);
        assert_eq!(repository.ranges_of(&layer_digest), []);

        let began = Instant::now();
        let middle = 6 * MIB;
        let read = mount.read("doc/file", middle as u64..middle as u64 + 100).await.unwrap();
        assert_eq!(read, content[middle..][..100]);
        assert!(began.elapsed() < Profile::REFERENCE.delay * 2);
        assert_eq!(repository.ranges_of(&index).len(), 1);
        assert_eq!(repository.ranges_of(&layer_digest).len(), 1);

        // Neighbouring frames share both of their requests.
        assert!(mount.read("doc/file", 0..content.len() as u64).await.unwrap() == content);
        let chunks = mount.0.image.blobs[0].table.chunks();
        assert_eq!(chunks[0].frame.compressor, Compressor::Gzip);
        let frames = chunks.chunk_by(|a, b| a.frame == b.frame).count();
        let requests = repository.ranges_of(&layer_digest).len();
        assert!(requests < frames && repository.ranges_of(&index).len() <= requests);
    });
}

#[test]
fn false_windows_fail_only_their_own_chunks() {
    let content = text(1, 4 * MIB);
    let layer = gzip(&tar([Item::file("doc/file", &content)]), 6);
    let mut image = SimImage::index(&[layer], CHUNK_SIZE);
    image.damage(&index_digest(&image), |index| index.reverse());
    with_mount(&image, async |mount, _| {
        let end = content.len() as u64;
        assert!(mount.read("doc/file", end - 100..end).await.is_err());
        assert_eq!(mount.read("doc/file", 0..100).await.unwrap(), content[..100]);
    });
}
