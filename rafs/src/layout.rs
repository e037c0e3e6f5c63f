//! The structures of a bootstrap and of a blob's metadata, exactly as they lie on disk.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::{Error, Result};

pub const BLOCK_BITS: u8 = 12;
pub const BLOCK_SIZE: u64 = 1 << BLOCK_BITS;
/// Inodes are addressed in units of this many bytes.
pub const SLOT_SIZE: u64 = 32;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const EXTENSION_OFFSET: u64 = 1152;
pub const DEVICE_SLOTS_OFFSET: u64 = 1408;
pub const MAGIC: u32 = 0xE0F5_E1E2;
pub const COMPAT_RAFS_V6: u32 = 0x4000_0000;
/// Chunked files and a device table.
pub const INCOMPAT_FEATURES: u32 = 0xC;
pub const MAX_BLOBS: usize = 255;
pub const MAX_CHUNK_SIZE: u32 = 16 << 20;
pub const MAX_BOOTSTRAP_SIZE: u64 = 2 << 30;
pub const MAX_CONTEXT_SIZE: u64 = 256 << 20;
pub const MAX_NAME_LEN: usize = 255;
pub const MAX_SYMLINK_LEN: u64 = 4096;
/// The longest path in an image, without its leading slash.
pub const MAX_PATH_LEN: usize = 4095;
/// The most directories that may lie between the root and an entry.
pub const MAX_DEPTH: usize = 1024;
/// The most chunks that an image's files may have, repeats included, and that its table may list.
pub const MAX_CHUNKS: u64 = 1 << 24;
pub const CONTEXT_MAGIC: u32 = 0xB10B_B10B;

/// Bits of [`Extension::flags`].
pub mod image_flag {
    pub const BLAKE3: u64 = 0x4;
    pub const EXPLICIT_UID_GID: u64 = 0x10;
    pub const HAS_XATTR: u64 = 0x20;
    pub const GZIP: u64 = 0x40;
    pub const ZSTD: u64 = 0x80;
    pub const INLINED_CHUNK_DIGEST: u64 = 0x100;
    pub const NOT_ENCRYPTED: u64 = 0x0100_0000;
}

/// Bits of [`BlobEntry::features`].
pub mod blob_feature {
    pub const ALIGNED: u32 = 0x1;
    pub const CHUNK_INFO_V2: u32 = 0x4;
    pub const ZRAN: u32 = 0x8;
    pub const SEPARATE: u32 = 0x10;
    pub const INLINED_CHUNK_DIGEST: u32 = 0x20;
    pub const BATCH: u32 = 0x80;
    pub const ENCRYPTED: u32 = 0x100;
    pub const EXTERNAL: u32 = 0x800;
    /// Lazuli's own, for a blob in the form of [`crate::layer_index`]. It comes with [`SEPARATE`].
    pub const LAYER_INDEX: u32 = 0x8000;
    pub const HAS_TAR_HEADER: u32 = 0x1000_0000;
    pub const HAS_TOC: u32 = 0x2000_0000;
    pub const CAP_TAR_TOC: u32 = 0x4000_0000;
}

/// Bits of the top byte of [`ContextEntryV2::uncompressed`].
pub mod context_flag {
    pub const COMPRESSED: u8 = 0x1;
    pub const ZRAN: u8 = 0x2;
    pub const BATCHED: u8 = 0x4;
}

/// Values and bits of an inode's `format`.
pub mod inode_format {
    pub const EXTENDED: u16 = 0x1;
    pub const PLAIN: u16 = 0;
    pub const INLINE_TAIL: u16 = 2 << 1;
    pub const CHUNKED: u16 = 4 << 1;
}

/// In a chunked inode's `union`: indexes are 8 bytes. The low five bits are log2 of the chunk's blocks.
pub const CHUNK_FORMAT_INDEXES: u32 = 0x20;
/// In [`ChunkRecord::flags`].
pub const CHUNK_COMPRESSED: u32 = 0x1;
/// Xattr name prefixes, by the index that stands for each.
pub const XATTR_PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];
pub const XATTR_HEADER_SIZE: usize = 12;

/// Declares structures that any bytes of the right length are a value of.
/// The crate that uses it must depend on zerocopy.
#[macro_export]
macro_rules! disk_structs {
    ($($(#[$doc:meta])* $name:ident, $size:literal { $($field:ident: $type:ty,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)+ }
        const _: () = assert!(size_of::<$name>() == $size);
    )+};
}

disk_structs! {
    /// The EROFS superblock.
    Superblock, 128 {
        magic: U32,
        checksum: U32,
        feature_compat: U32,
        block_bits: u8,
        extension_slots: u8,
        root_nid: U16,
        inodes: U64,
        build_time: U64,
        build_time_nanos: U32,
        blocks: U32,
        meta_block: U32,
        xattr_block: U32,
        uuid: [u8; 16],
        volume_name: [u8; 16],
        feature_incompat: U32,
        compression: U16,
        extra_devices: U16,
        device_slot_offset: U16,
        reserved: [u8; 38],
    }

    /// RAFS's extension of the superblock, which the kernel does not see.
    Extension, 256 {
        flags: U64,
        blob_table_offset: U64,
        blob_table_size: U32,
        chunk_size: U32,
        chunk_table_offset: U64,
        chunk_table_size: U64,
        prefetch_table_offset: U64,
        prefetch_table_size: U32,
        reserved: [u8; 204],
    }

    /// A blob as the kernel knows it.
    DeviceSlot, 128 {
        tag: [u8; 64],
        blocks: U32,
        mapped_block: U32,
        reserved: [u8; 56],
    }

    /// A blob as a daemon knows it.
    BlobEntry, 256 {
        id: [u8; 64],
        index: U32,
        chunk_size: U32,
        chunk_count: U32,
        compressor: U32,
        digester: U32,
        features: U32,
        compressed_size: U64,
        uncompressed_size: U64,
        toc_size: U32,
        context_compressor: U32,
        context_offset: U64,
        context_compressed_size: U64,
        context_uncompressed_size: U64,
        toc_digest: [u8; 32],
        meta_digest: [u8; 32],
        meta_size: U64,
        cipher_iv: [u8; 8],
        cipher: U32,
        index_version: U32,
        reserved: [u8; 32],
    }

    /// One row of the chunk table.
    ChunkRecord, 80 {
        digest: [u8; 32],
        blob_index: U32,
        flags: U32,
        compressed_size: U32,
        uncompressed_size: U32,
        compressed_offset: U64,
        uncompressed_offset: U64,
        file_offset: U64,
        index: U32,
        crc32: U32,
    }

    /// A [`ChunkRecord`] of a blob with [`blob_feature::LAYER_INDEX`].
    LayerChunkRecord, 80 {
        digest: [u8; 32],
        blob_index: U32,
        compressor: u8,
        bits: u8,
        window_size: U16,
        stored_size: U32,
        uncompressed_size: U32,
        frame_offset: U64,
        uncompressed_offset: U64,
        window_offset: U32,
        decoded_size: U32,
        index: U32,
        offset_in_frame: U32,
    }

    CompactInode, 32 {
        format: U16,
        xattr_count: U16,
        mode: U16,
        nlink: U16,
        size: U32,
        reserved: U32,
        union: U32,
        serial: U32,
        uid: U16,
        gid: U16,
        reserved2: U32,
    }

    /// `union` is the first block of a directory or symlink, a file's chunk format, or a device number.
    ExtendedInode, 64 {
        format: U16,
        xattr_count: U16,
        mode: U16,
        reserved: U16,
        size: U64,
        union: U32,
        serial: U32,
        uid: U32,
        gid: U32,
        mtime: U64,
        mtime_nanos: U32,
        nlink: U32,
        reserved2: [u8; 16],
    }

    /// Followed by the name without its prefix, the value, and padding to four bytes.
    XattrEntry, 4 {
        name_len: u8,
        prefix: u8,
        value_size: U16,
    }

    Dirent, 12 {
        nid: U64,
        name_offset: U16,
        file_type: u8,
        reserved: u8,
    }

    /// Where one chunk of a file lies. The kernel goes by `block`, nydusd by the index.
    ChunkIndex, 8 {
        index_low: U16,
        device: u8,
        index_high: u8,
        block: U32,
    }

    /// A context table entry of a blob without [`blob_feature::CHUNK_INFO_V2`].
    ContextEntryV1, 16 {
        uncompressed: U64,
        compressed: U64,
    }

    ContextEntryV2, 24 {
        uncompressed: U64,
        compressed: U64,
        group_offset: U32,
        group_index: U32,
    }

    /// A frame that holds several small chunks.
    BatchRecord, 40 {
        compressed_size: U32,
        decoded_size: U32,
        reserved: [u8; 32],
    }

    /// A frame inside a gzip layer. It begins with the top `bits` of `byte`, which precedes it.
    ZranRecord, 40 {
        stored_offset: U64,
        decoded_offset: U64,
        window_offset: U64,
        stored_size: U32,
        decoded_size: U32,
        window_size: U32,
        byte: u8,
        bits: u8,
        reserved: [u8; 2],
    }

    /// Follows a blob's context table.
    ContextHeader, 4096 {
        magic: U32,
        features: U32,
        compressor: U32,
        entries: U32,
        offset: U64,
        compressed_size: U64,
        uncompressed_size: U64,
        group_offset: U64,
        group_size: U64,
        group_count: U32,
        reserved: [u8; 4032],
        magic2: U32,
    }

    /// One section of a blob, in the table of contents at its end.
    TocEntry, 128 {
        flags: U32,
        reserved: U32,
        name: [u8; 16],
        digest: [u8; 32],
        offset: U64,
        stored_size: U64,
        decoded_size: U64,
        reserved2: [u8; 48],
    }
}

impl ChunkIndex {
    /// Names chunk `index` of the blob at position `blob`, which starts at `block` there.
    pub fn new(blob: u8, index: u32, block: u32) -> Self {
        let [low, middle, high, _] = index.to_le_bytes();
        Self {
            index_low: U16::from_bytes([low, middle]),
            device: blob + 1,
            index_high: high,
            block: block.into(),
        }
    }

    /// The chunk's position in its blob's context table.
    pub fn index(&self) -> u32 {
        u32::from(self.index_high) << 16 | u32::from(self.index_low.get())
    }
}

impl ContextEntryV1 {
    /// Both sizes are at least 1. A chunk counts as compressed exactly when they differ.
    pub fn new(block: u32, size: u32, stored_offset: u64, stored_size: u32) -> Self {
        let split = |size: u32| (u64::from(size - 1) >> 20, u64::from(size - 1) << 44);
        let (size_high, size_low) = split(size);
        let (stored_high, stored_low) = split(stored_size);
        Self {
            uncompressed: (size_high << 8 | u64::from(block) << 12 | size_low).into(),
            compressed: (stored_offset | stored_high << 40 | stored_low).into(),
        }
    }
}

/// How many blocks hold this many bytes.
pub fn blocks(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK_SIZE)
}

/// The `count` structures at `offset`, or an error that names them as `what`.
pub(crate) fn slice_at<'a, T>(
    bytes: &'a [u8],
    offset: u64,
    count: u64,
    what: &'static str,
) -> Result<&'a [T]>
where
    T: FromBytes + Immutable + KnownLayout + Unaligned,
{
    let found = || {
        <[T]>::ref_from_prefix_with_elems(
            bytes.get(offset.try_into().ok()?..)?,
            count.try_into().ok()?,
        )
        .ok()
    };
    found().map(|(items, _)| items).ok_or(Error::OutOfBounds(what))
}

pub(crate) fn struct_at<'a, T>(bytes: &'a [u8], offset: u64, what: &'static str) -> Result<&'a T>
where
    T: FromBytes + Immutable + KnownLayout + Unaligned,
{
    Ok(&slice_at(bytes, offset, 1, what)?[0])
}

/// Linux's 32-bit form of a device number, on whichever system this runs.
pub fn device_number(major: u32, minor: u32) -> u32 {
    minor & 0xFF | major << 8 | (minor & !0xFF) << 12
}
