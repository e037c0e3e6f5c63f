//! The most that an image may hold. docs/format.md lists the same figures.

use lazuli_rafs::layout::{MAX_BOOTSTRAP_SIZE, MAX_CONTEXT_SIZE, MAX_DEPTH, MAX_PATH_LEN};

use crate::error::Fault;

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most: u64,
    pub what: &'static str,
}

impl Limit {
    pub(crate) fn check(self, amount: u64) -> Result<(), Fault> {
        if amount > self.most { Err(Fault::Limit(self)) } else { Ok(()) }
    }
}

const fn limit(most: u64, what: &'static str) -> Limit {
    Limit { most, what }
}

/// Reading twice as many small files would take over 10 s of CPU before they were refused.
pub const ENTRIES: Limit = limit(1 << 21, "entries in an image");
/// One short entry can imply a thousand directories, and each costs more memory than a file.
pub const IMPLIED_DIRECTORIES: Limit = limit(1 << 19, "directories that have no entry");
pub const METADATA_BYTES: Limit = limit(1 << 28, "bytes of paths and xattrs in an image");
pub const CHUNKS: Limit = limit(1 << 22, "chunks in an image");
pub const LAYER_BYTES: Limit = limit(1 << 39, "unpacked bytes in a layer");
pub const BLOB_BYTES: Limit = limit(1 << 39, "compressed bytes in a blob");
pub const IMAGE_BLOCKS: Limit = limit(u32::MAX as u64, "4 KiB blocks in an image");
pub const BOOTSTRAP_BYTES: Limit = limit(MAX_BOOTSTRAP_SIZE, "bytes in a bootstrap");
pub const GZIP_INDEX_BYTES: Limit = limit(MAX_CONTEXT_SIZE, "bytes in a layer's gzip index");
pub const BLOBS: Limit = limit(254, "blobs in an image");
pub const DEPTH: Limit = limit(MAX_DEPTH as u64, "nested directories");
pub const PATH_BYTES: Limit = limit(MAX_PATH_LEN as u64, "bytes in a path or link target");
pub const NAME_BYTES: Limit = limit(255, "bytes in the name of a file or xattr");
pub const SYMLINKS: Limit = limit(40, "symbolic links in a path");
pub const XATTR_VALUE_BYTES: Limit = limit(65_535, "bytes in an xattr's value");
pub const XATTR_BYTES: Limit = limit(1 << 17, "bytes of xattrs on a file");
pub const EXTENDED_HEADER_BYTES: Limit = limit(1 << 20, "bytes in an extended tar header");
pub const SPARSE_EXTENTS: Limit = limit(1 << 20, "extents in a sparse file");
