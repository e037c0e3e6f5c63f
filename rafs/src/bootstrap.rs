//! A bootstrap's superblocks and blob table.

use std::collections::HashSet;
use std::ops::Range;

use bytes::Bytes;

use crate::codec::{Compressor, Digester};
use crate::error::{check_limit, require};
use crate::layout::{
    self, BLOCK_SIZE, BlobEntry, ChunkRecord, DeviceSlot, Extension, Superblock, blob_feature,
    slice_at, struct_at,
};
use crate::{Error, Inode, Result, layer_index};

/// An image's metadata. Cloning shares the bytes.
#[derive(Clone)]
pub struct Bootstrap {
    bytes: Bytes,
    pub(crate) superblock: Superblock,
    extension: Extension,
    blobs: Vec<Blob>,
}

/// One of the blobs that hold an image's file data.
#[derive(Debug, Clone)]
pub struct Blob {
    /// The blob's SHA-256 in lower-case hex.
    pub id: String,
    /// Its uncompressed size, in blocks.
    pub blocks: u32,
    /// Where it starts in the flat disk.
    pub mapped_block: u32,
    pub compressor: Compressor,
    pub digester: Digester,
    pub entry: BlobEntry,
}

/// The second blob of one in the form of [`layer_index`].
#[derive(Debug, Clone)]
pub struct LayerIndex {
    /// Its SHA-256 in lower-case hex.
    pub id: String,
    pub size: u64,
    /// Where its first window starts.
    pub windows_offset: u64,
}

impl Bootstrap {
    /// Checks the superblocks and the blob table. The rest is checked as it is read.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let superblock: Superblock =
            *struct_at(&bytes, layout::SUPERBLOCK_OFFSET, "the superblock")
                .map_err(|_| Error::NotRafs)?;
        check_superblock(&superblock)?;
        if bytes.len() as u64 > layout::MAX_BOOTSTRAP_SIZE {
            return Err(Error::TooLarge {
                what: "the bootstrap's size",
                limit: layout::MAX_BOOTSTRAP_SIZE,
            });
        }
        require!(
            (bytes.len() as u64).is_multiple_of(BLOCK_SIZE),
            "it ends in the middle of a block"
        );

        let extension: Extension =
            *struct_at(&bytes, layout::EXTENSION_OFFSET, "the extended superblock")?;
        let chunk_size = extension.chunk_size.get();
        require!(
            chunk_size.is_power_of_two()
                && (BLOCK_SIZE as u32..=layout::MAX_CHUNK_SIZE).contains(&chunk_size),
            "its chunk size of {chunk_size} is not a power of two from 4 KiB to 16 MiB"
        );

        let count = u64::from(superblock.extra_devices.get());
        require!(
            u64::from(extension.blob_table_size.get()) == count * size_of::<BlobEntry>() as u64,
            "its blob table and device table differ in length"
        );
        let slots = slice_at(&bytes, layout::DEVICE_SLOTS_OFFSET, count, "the device table")?;
        let entries = slice_at(&bytes, extension.blob_table_offset.get(), count, "the blob table")?;
        let blobs = entries.iter().zip(slots).map(|(entry, slot)| Blob::parse(entry, slot));
        let blobs = blobs.collect::<Result<Vec<_>>>()?;
        let ids: HashSet<&str> = blobs.iter().map(|blob| blob.id.as_str()).collect();
        require!(ids.len() == blobs.len(), "it lists a blob twice");
        // The kernel reads metadata from a blob whose place on the flat disk covers its address.
        let end = bytes.len() as u64 / BLOCK_SIZE;
        require!(
            blobs.iter().all(|blob| !(1..end).contains(&blob.mapped_block.into())),
            "it maps a blob over its own metadata"
        );
        Ok(Self { bytes, superblock, extension, blobs })
    }

    /// The whole file, as a kernel would read it.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The blobs in the order by which files and extents name them.
    pub fn blobs(&self) -> &[Blob] {
        &self.blobs
    }

    /// The size of every chunk of a file but its last.
    pub fn chunk_size(&self) -> u32 {
        self.extension.chunk_size.get()
    }

    /// The number of the root directory's inode.
    pub fn root_nid(&self) -> u64 {
        self.superblock.root_nid.get().into()
    }

    /// The root directory.
    pub fn root(&self) -> Result<Inode<'_>> {
        self.inode(self.root_nid())
    }

    /// The inode with this number. Its header is checked, but not that a directory names it.
    pub fn inode(&self, nid: u64) -> Result<Inode<'_>> {
        Inode::parse(self, nid)
    }

    /// The chunk table as it lies on disk.
    pub fn chunk_records(&self) -> Result<&[ChunkRecord]> {
        let count = self.extension.chunk_table_size.get() / size_of::<ChunkRecord>() as u64;
        check_limit("the number of chunks", count, layout::MAX_CHUNKS)?;
        slice_at(&self.bytes, self.extension.chunk_table_offset.get(), count, "the chunk table")
    }
}

impl std::fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Bootstrap({} bytes, {} blobs)", self.bytes.len(), self.blobs.len())
    }
}

/// Allows no feature that would make a kernel read the image differently from this crate.
fn check_superblock(superblock: &Superblock) -> Result<()> {
    let compat = superblock.feature_compat.get();
    let incompat = superblock.feature_incompat.get();
    if superblock.magic != layout::MAGIC || compat & layout::COMPAT_RAFS_V6 == 0 {
        return Err(Error::NotRafs);
    }
    if superblock.block_bits != layout::BLOCK_BITS {
        return Err(Error::Unsupported("blocks that are not 4 KiB (tarfs)".into()));
    }
    if compat != layout::COMPAT_RAFS_V6 || incompat != layout::INCOMPAT_FEATURES {
        return Err(Error::Unsupported(format!(
            "the EROFS features {compat:#x} and {incompat:#x}"
        )));
    }
    require!(
        superblock.extension_slots == 0
            && superblock.compression == 0
            && superblock.reserved == [0; 38],
        "reserved fields of its superblock are set"
    );
    require!(
        u64::from(superblock.device_slot_offset.get()) * size_of::<DeviceSlot>() as u64
            == layout::DEVICE_SLOTS_OFFSET,
        "its device table is misplaced"
    );
    if usize::from(superblock.extra_devices.get()) > layout::MAX_BLOBS {
        return Err(Error::TooLarge {
            what: "the number of blobs",
            limit: layout::MAX_BLOBS as u64,
        });
    }
    Ok(())
}

impl Blob {
    fn parse(entry: &BlobEntry, slot: &DeviceSlot) -> Result<Self> {
        let id = String::from_utf8_lossy(&entry.id).into_owned();
        require!(
            id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')),
            "the blob id {id:?} is not a SHA-256"
        );
        require!(slot.tag == entry.id, "blob {id} is missing from the device table");
        // Newer kernels keep the tops of the blob's size and address there.
        require!(slot.reserved == [0; 56], "reserved fields of blob {id} are set");
        let blocks = slot.blocks.get();
        require!(
            blocks != 0 && layout::blocks(entry.uncompressed_size.get()) == u64::from(blocks),
            "blob {id} has two different sizes"
        );
        for (feature, name) in [
            (blob_feature::ENCRYPTED, "encrypted blobs"),
            (blob_feature::EXTERNAL, "external blobs"),
        ] {
            if entry.features.get() & feature != 0 {
                return Err(Error::Unsupported(name.into()));
            }
        }
        let has = |feature| entry.features.get() & feature != 0;
        if has(blob_feature::LAYER_INDEX) {
            let version = entry.index_version.get();
            if version != layer_index::VERSION {
                return Err(Error::Unsupported(format!("version {version} of a layer's index")));
            }
            require!(
                !has(blob_feature::ZRAN | blob_feature::BATCH)
                    && entry.context_offset.get() < layer_index::INDEX_START,
                "blob {id} has an impossible index"
            );
        }
        if has(blob_feature::ZRAN | blob_feature::LAYER_INDEX) != has(blob_feature::SEPARATE) {
            return Err(Error::Unsupported("references into uncompressed layers".into()));
        }
        Ok(Self {
            id,
            blocks,
            mapped_block: slot.mapped_block.get(),
            compressor: Compressor::from_code(entry.compressor.get())?,
            digester: Digester::from_code(entry.digester.get())?,
            entry: *entry,
        })
    }

    /// Whether this is a layer of the source image, which the image only indexes, in either form.
    pub fn is_layer(&self) -> bool {
        self.entry.features.get() & blob_feature::SEPARATE != 0
    }

    /// Its index, if it is a layer in the form of [`layer_index`].
    pub fn layer_index(&self) -> Option<LayerIndex> {
        self.has_layer_index().then(|| LayerIndex {
            id: hex::encode(self.entry.meta_digest),
            size: self.entry.meta_size.get(),
            windows_offset: self.entry.context_offset.get(),
        })
    }

    pub(crate) fn has_layer_index(&self) -> bool {
        self.entry.features.get() & blob_feature::LAYER_INDEX != 0
    }

    /// The size of its context table once that is decoded.
    pub fn context_size(&self) -> Result<usize> {
        let size = self.entry.context_uncompressed_size.get();
        check_limit("a context table's size", size, layout::MAX_CONTEXT_SIZE)?;
        Ok(size as usize)
    }

    /// The id of a blob and the part of it that [`crate::ChunkTable::locate_frames`] needs, if the
    /// bootstrap alone does not say where this blob's chunks are.
    pub fn context(&self) -> Option<(String, Range<u64>)> {
        let start = self.entry.context_offset.get();
        let size = self.entry.context_compressed_size.get().min(layout::MAX_CONTEXT_SIZE);
        let range = start..start.saturating_add(size + size_of::<layout::ContextHeader>() as u64);
        if self.entry.features.get() & blob_feature::ZRAN != 0 {
            return Some((hex::encode(self.entry.meta_digest), range));
        }
        (self.entry.features.get() & blob_feature::BATCH != 0).then(|| (self.id.clone(), range))
    }
}
