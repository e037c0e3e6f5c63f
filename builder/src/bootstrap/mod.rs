//! Merges an image's layers and writes its bootstrap.

mod blobs;
mod directory;
mod inodes;

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use lazuli_rafs::layout::{
    self, ChunkRecord, DeviceSlot, Extension, Superblock, blob_feature, image_flag,
};
use zerocopy::little_endian::U32;
use zerocopy::{FromZeros, IntoBytes};

use self::blobs::BlobTable;
use self::inodes::Inodes;
use crate::entry::{Attributes, clean_path};
use crate::error::Error;
use crate::listing::Decoded;
use crate::tree::{Chunks, ROOT, Tree};
use crate::{Base, limits};

const BLOCK: usize = layout::BLOCK_SIZE as usize;
const FLAGS: u64 = image_flag::BLAKE3
    | image_flag::EXPLICIT_UID_GID
    | image_flag::INLINED_CHUNK_DIGEST
    | image_flag::NOT_ENCRYPTED;

pub fn write(
    parts: &[Decoded],
    base: &Base,
    chunk_size: u32,
    prefetch: &[PathBuf],
) -> Result<Vec<u8>, Error> {
    let implied = Attributes { mode: 0o040_755, ..Attributes::default() };
    let tree = merge(parts, chunk_size, &implied)?;
    let inodes = Inodes::measure(&tree);
    let blobs = BlobTable::new(parts, base, inodes.nodes(), chunk_size)?;
    let entries = blobs.entries();
    let prefetch = prefetch.iter().map(|path| {
        let node = tree.find(&clean_path(path.as_os_str().as_bytes())?)?;
        let node = node.ok_or_else(|| Error::PrefetchPath(path.clone()))?;
        Ok(U32::new(inodes.nid(node) as u32))
    });
    let prefetch = prefetch.collect::<Result<Vec<_>, Error>>()?;

    let slots_at = layout::DEVICE_SLOTS_OFFSET as usize;
    let blobs_at = (slots_at + entries.len() * size_of::<DeviceSlot>()).next_multiple_of(BLOCK);
    let prefetch_at = blobs_at + entries.as_bytes().len();
    let inodes_at = (prefetch_at + prefetch.as_bytes().len()).next_multiple_of(BLOCK);
    let chunks_at = inodes_at + inodes.size();
    let chunks_size = blobs.record_count() * size_of::<ChunkRecord>();
    let size = (chunks_at + chunks_size).next_multiple_of(BLOCK);
    limits::BOOTSTRAP_BYTES.check(size as u64)?;
    let slots = blobs::device_slots(&entries, size as u64)?;

    let superblock = Superblock {
        magic: layout::MAGIC.into(),
        feature_compat: layout::COMPAT_RAFS_V6.into(),
        feature_incompat: layout::INCOMPAT_FEATURES.into(),
        block_bits: layout::BLOCK_BITS,
        root_nid: (inodes.nid(ROOT) as u16).into(),
        inodes: (inodes.nodes().len() as u64).into(),
        blocks: slots.iter().map(|slot| slot.blocks.get()).sum::<u32>().into(),
        meta_block: ((inodes_at / BLOCK) as u32).into(),
        extra_devices: (slots.len() as u16).into(),
        device_slot_offset: ((slots_at / size_of::<DeviceSlot>()) as u16).into(),
        ..FromZeros::new_zeroed()
    };
    let has_xattrs = inodes.nodes().any(|node| !node.attributes.xattrs.is_empty());
    let in_layers = entries.iter().any(|entry| entry.features.get() & blob_feature::ZRAN != 0);
    let compressor = if in_layers { image_flag::GZIP } else { image_flag::ZSTD };
    let extension = Extension {
        flags: (FLAGS | compressor | if has_xattrs { image_flag::HAS_XATTR } else { 0 }).into(),
        blob_table_offset: (blobs_at as u64).into(),
        blob_table_size: (entries.as_bytes().len() as u32).into(),
        chunk_size: chunk_size.into(),
        chunk_table_offset: (chunks_at as u64).into(),
        chunk_table_size: (chunks_size as u64).into(),
        prefetch_table_offset: if prefetch.is_empty() { 0 } else { prefetch_at as u64 }.into(),
        prefetch_table_size: (prefetch.as_bytes().len() as u32).into(),
        ..FromZeros::new_zeroed()
    };

    let mut image = vec![0; size];
    put(&mut image, layout::SUPERBLOCK_OFFSET as usize, superblock.as_bytes());
    put(&mut image, layout::EXTENSION_OFFSET as usize, extension.as_bytes());
    put(&mut image, slots_at, slots.as_bytes());
    put(&mut image, blobs_at, entries.as_bytes());
    put(&mut image, prefetch_at, prefetch.as_bytes());
    inodes.emit(&mut image, inodes_at, &blobs);
    // The tree makes room for the records, whose pages are still untouched.
    drop(inodes);
    drop(tree);
    blobs.records().fold(chunks_at, |offset, record| put(&mut image, offset, record.as_bytes()));
    Ok(image)
}

fn merge<'a>(
    parts: &'a [Decoded],
    chunk_size: u32,
    implied: &'a Attributes,
) -> Result<Tree<'a>, Error> {
    let mut tree = Tree::new(implied);
    for (number, part) in parts.iter().enumerate() {
        let mut remaining = &part.content.places[..];
        for entries in &part.layers {
            let layer = tree.begin_layer();
            for entry in entries {
                let places;
                let count = entry.kind.file_size().div_ceil(chunk_size.into());
                (places, remaining) = remaining.split_at(count as usize);
                tree.apply(entry, Chunks { part: number, places }).map_err(|fault| {
                    Error::Merge { layer, source: fault.at(&entry.path).into() }
                })?;
            }
        }
    }
    Ok(tree)
}

/// Returns where the bytes end.
fn put(image: &mut [u8], offset: usize, bytes: &[u8]) -> usize {
    image[offset..][..bytes.len()].copy_from_slice(bytes);
    offset + bytes.len()
}
