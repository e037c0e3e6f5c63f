//! The targets that read images.

use std::num::NonZero;
use std::sync::LazyLock;

use lazuli_builder::{Builder, Options, Storage};
use lazuli_rafs::codec::Digester;
use lazuli_rafs::layout::{EXTENSION_OFFSET, Extension};
use lazuli_rafs::pack::{FrameRecord, Index, IndexLocation, Run};
use lazuli_rafs::{Bootstrap, Kind};
use lazuli_sim::{BlobBuffer, has_right_indexed_chunks};
use lazuli_smoke::layers::{Item, Layer, noise, tar};
use zerocopy::FromBytes;

use crate::patch;

/// The bootstrap, and the last layer's blob.
fn build(
    layers: &[Vec<u8>],
    storage: Storage,
) -> Result<(Vec<u8>, Vec<u8>), lazuli_builder::Error> {
    let options =
        Options { chunk_size: 4096, threads: NonZero::<usize>::MIN, ..Options::default() };
    let (builder, mut parts, mut blob) =
        (Builder::new(&options, Default::default())?, Vec::new(), Vec::new());
    for layer in layers {
        blob.clear();
        let mut part = builder.part(storage, BlobBuffer(&mut blob));
        part.add_tar(&layer[..])?;
        parts.push(part.finish()?);
    }
    Ok((builder.bootstrap(&parts)?, blob))
}

fn sample() -> Layer {
    let many = (0..20).map(|number| Item::file(format!("many/{number:0220}"), number.to_string()));
    Layer::of(many.chain([
        Item::file("a/b/large", noise(1, 20_000)).xattr("user.key", "value"),
        Item::file("a/text", "text ".repeat(3000)).owner(70_000, 1),
        Item::file("a/empty", ""),
        Item::hard_link("twin", "a/b/large"),
        Item::symlink("link", "a/b"),
        Item::symlink("long", "a/".repeat(2040)),
        Item::char_device("null", 1, 3),
    ]))
}

/// Whatever validation accepts, every other call must accept too. Returns whether it did.
fn read_all(bytes: Vec<u8>) -> bool {
    let Ok(bootstrap) = Bootstrap::parse(bytes.into()) else { return false };
    if bootstrap.chunk_tables().and_then(|tables| bootstrap.validate(&tables)).is_err() {
        return false;
    }
    let visit = |path: &[u8], inode: &lazuli_rafs::Inode<'_>| {
        assert_eq!(bootstrap.resolve(path, false)?.nid, inode.nid);
        _ = bootstrap.resolve(path, true);
        if inode.kind == Kind::File {
            let extents = inode.extents(0..u64::MAX)?;
            assert_eq!(extents.iter().map(|extent| extent.size() as u64).sum::<u64>(), inode.size);
            assert!(extents.iter().all(|e| e.pages().end <= bootstrap.blobs()[e.blob].blocks));
        }
        inode.xattrs().map(drop)
    };
    bootstrap.walk(visit).map(|()| true).unwrap()
}

pub fn bootstrap(input: &[u8]) {
    static VALID: LazyLock<Vec<u8>> =
        LazyLock::new(|| build(&[sample().blob], Storage::Blob).unwrap().0);
    let mut bytes = VALID.clone();
    patch(&mut bytes, input);
    assert!(read_all(bytes) || input.len() >= 3);
}

/// The sample as an index-only image, which has a context table.
pub(crate) struct IndexOnly {
    pub gzip_layer: Vec<u8>,
    pub bootstrap: Bootstrap,
    /// Decoded, and followed by its header.
    pub context: Vec<u8>,
}

pub(crate) static INDEX_ONLY: LazyLock<IndexOnly> = LazyLock::new(|| {
    let gzip_layer = sample().blob;
    let digest = Digester::Sha256.digest(&gzip_layer);
    let storage = Storage::Layer { digest, size: gzip_layer.len() as u64 };
    let (bootstrap, index) = build(std::slice::from_ref(&gzip_layer), storage).unwrap();
    let bootstrap = Bootstrap::parse(bootstrap.into()).unwrap();
    let (_, range) = bootstrap.blobs()[0].context().unwrap();
    let stored = &index[range.start as usize..range.end as usize];
    let table_size = bootstrap.blobs()[0].entry.context_compressed_size.get();
    let (table, header) = stored.split_at(table_size as usize);
    let context = [&zstd::decode_all(table).unwrap(), header].concat();
    IndexOnly { gzip_layer, bootstrap, context }
});

/// Whether a table gives the right bytes for all of its chunks from the sample's gzip layer.
pub(crate) fn has_right_chunks(table: &lazuli_rafs::ChunkTable) -> bool {
    let mut scratch = Vec::new();
    let mut is_right = true;
    for members in table.chunks().chunk_by(|a, b| a.frame == b.frame) {
        let range = members[0].frame.stored();
        let stored = INDEX_ONLY.gzip_layer.get(range.start as usize..range.end as usize);
        is_right &= table
            .decode(&members[0], stored.unwrap_or_default(), &mut scratch)
            .is_ok_and(|frame| members.iter().all(|chunk| table.verified(chunk, frame).is_ok()));
    }
    is_right
}

/// A gzip layer in Lazuli's own form, with windows and a converted file.
struct Indexed {
    layer: Vec<u8>,
    bootstrap: Vec<u8>,
    index: Vec<u8>,
}

static INDEXED: LazyLock<Indexed> = LazyLock::new(|| {
    // A long run takes few bytes and chunks, and makes a checkpoint due after it.
    let layer = Layer::of([
        Item::file("before", noise(1, 9000)),
        Item::file("run", vec![1; 3 << 20]),
        Item::file("after", [noise(2, 30_000), noise(2, 60_000)].concat()),
        Item::sparse("sparse", 9000, &[(5000, b"data")]),
    ])
    .blob;
    let digest = Digester::Sha256.digest(&layer);
    let storage = Storage::LayerIndex { digest, size: layer.len() as u64 };
    let (bootstrap, index) = build(std::slice::from_ref(&layer), storage).unwrap();
    Indexed { layer, bootstrap, index }
});

/// Damages the chunk records of an indexed layer, and its index. Returns whether all chunks are right.
fn read_indexed(damage: &[u8]) -> bool {
    let mut bootstrap = INDEXED.bootstrap.clone();
    let mut index = INDEXED.index.clone();
    let (extension, _) =
        Extension::read_from_prefix(&bootstrap[EXTENSION_OFFSET as usize..]).unwrap();
    let records = &mut bootstrap[extension.chunk_table_offset.get() as usize..]
        [..extension.chunk_table_size.get() as usize];
    let (of_records, of_index) = damage.split_at(damage.len() / 6 * 3);
    patch(records, of_records);
    patch(&mut index, of_index);

    let bootstrap = Bootstrap::parse(bootstrap.into()).unwrap();
    let Ok(tables) = bootstrap.chunk_tables() else { return false };
    has_right_indexed_chunks(&bootstrap.blobs()[0], &tables[0], &INDEXED.layer, &index)
}

/// A damaged table of a gzip layer's frames, read as that or as a table of batches. And the same
/// damage to a layer in Lazuli's own form.
pub fn blob_metadata(input: &[u8]) {
    assert!(read_indexed(input) || !input.is_empty());
    let mut blob = INDEX_ONLY.bootstrap.blobs()[0].clone();
    blob.entry.context_compressor = 0.into();
    blob.entry.context_compressed_size = blob.entry.context_uncompressed_size;
    if input.len() % 3 == 1 {
        blob.entry.features = lazuli_rafs::layout::blob_feature::BATCH.into();
    }
    let mut stored = INDEX_ONLY.context.clone();
    patch(&mut stored, input);
    let mut table = INDEX_ONLY.bootstrap.chunk_tables().unwrap().remove(0);
    let memory = vec![0; blob.context_size().unwrap()];
    let is_right = table.locate_frames(&blob, &stored, memory).is_ok() && has_right_chunks(&table);
    assert!(is_right || !input.is_empty());
}

/// An index is covered by a digest, but the image's author chooses both.
pub fn pack(input: &[u8]) {
    _ = String::from_utf8_lossy(input).parse::<IndexLocation>();
    let frame = FrameRecord { stored_size: 100.into(), pages: 3.into(), digest: [1; 32] };
    let runs = vec![Run::new(40, 0..2), Run::new(41, 7..11)];
    let (stored, _) =
        Index { bootstrap_layer: [2; 32], frames: vec![frame; 2], runs }.encode().unwrap();
    let mut plain = zstd::decode_all(&stored[..]).unwrap();
    patch(&mut plain, input);
    let stored = zstd::bulk::compress(&plain, 1).unwrap();
    let digest =
        String::from_iter(Digester::Blake3.digest(&stored).map(|byte| format!("{byte:02x}")));
    let location = format!("1:{}:{}:{digest}", stored.len(), plain.len()).parse().unwrap();
    let Ok(index) = Index::decode(&stored, &location) else { return assert!(input.len() >= 3) };
    if let Ok(table) = index.chunk_table(&location) {
        let pages = table.chunks().iter().map(|chunk| chunk.pages().len() as u64);
        assert_eq!(pages.sum::<u64>(), index.pages());
    }
    assert!(index.runs.iter().all(|run| run.bytes().start <= run.bytes().end));
}

/// Each four bytes are an entry, the end of a layer, or damage to the tar so far.
pub fn layers(input: &[u8]) {
    const NAMES: [&str; 8] = ["a", "b", "c", ".", "..", "", ".wh.a", ".wh..wh..opq"];
    let path = |bits: u8| {
        let names = [bits & 7, bits >> 3 & 7, bits >> 6].map(|name| NAMES[usize::from(name)]);
        names[usize::from(bits % 3)..].join("/")
    };
    let (mut layers, mut current) = (Vec::new(), Vec::new());
    for &[kind, first, second, value] in input.as_chunks().0.iter().take(48) {
        let item = match kind % 10 {
            0 => Item::file(path(first), vec![value; usize::from(second) * 40]),
            1 => Item::dir(path(first)).mode(u32::from(second) << 4),
            2 => Item::symlink(path(first), path(second)),
            3 => Item::hard_link(path(first), path(second)),
            4 => Item::char_device(path(first), second.into(), value.into()),
            5 => Item::file(path(first), "").xattr(
                ["user.a", "trusted.overlay.opaque", "system.posix_acl_access"]
                    [usize::from(second % 3)],
                [value; 12],
            ),
            6 => Item::sparse(&path(first), u64::from(second) * 99, &[(value.into(), b"data")]),
            7 => Item::dir(path(first))
                .pax(["path", "size", "mtime", "uid"][usize::from(second % 4)], path(value)),
            8 => {
                layers.push(std::mem::take(&mut current));
                continue;
            }
            _ => {
                patch(&mut current, &[first, second, value]);
                continue;
            }
        };
        let archive = tar([item]);
        current.extend(&archive[..archive.len() - 1024]);
    }
    layers.push(current);
    if let Ok((bootstrap, _)) = build(&layers, Storage::Nowhere) {
        assert!(read_all(bootstrap));
    }
}
