//! Inodes, and where their data lies.

use std::ops::Range;

use crate::layout::{
    self, BLOCK_SIZE, ChunkIndex, CompactInode, ExtendedInode, SLOT_SIZE, inode_format, slice_at,
    struct_at,
};
use crate::{Bootstrap, Error, Result};

/// The discriminants are those of a directory entry's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    File = 1,
    Directory = 2,
    CharDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Socket = 6,
    Symlink = 7,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::File,
        Self::Directory,
        Self::CharDevice,
        Self::BlockDevice,
        Self::Fifo,
        Self::Socket,
        Self::Symlink,
    ];

    /// The type bits of `st_mode`.
    pub fn mode(self) -> u32 {
        match self {
            Self::Fifo => 0o010000,
            Self::CharDevice => 0o020000,
            Self::Directory => 0o040000,
            Self::BlockDevice => 0o060000,
            Self::File => 0o100000,
            Self::Symlink => 0o120000,
            Self::Socket => 0o140000,
        }
    }

    /// The kind that the type bits of `st_mode` stand for, if any.
    pub fn from_mode(mode: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.mode() == mode & 0o170000)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Inode<'a> {
    pub(crate) bootstrap: &'a Bootstrap,
    pub nid: u64,
    pub kind: Kind,
    /// As `st_mode`, type included.
    pub mode: u32,
    pub nlink: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nanos: u32,
    pub(crate) layout: u16,
    pub(crate) union: u32,
    pub(crate) xattr_bytes: &'a [u8],
    /// Where the inline tail or the chunk indexes follow.
    end: u64,
}

/// Consecutive bytes of an uncompressed blob.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extent {
    pub blob: usize,
    pub bytes: Range<u64>,
}

impl Extent {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    /// The pages that hold any of its bytes.
    pub fn pages(&self) -> Range<u32> {
        (self.bytes.start / BLOCK_SIZE) as u32..layout::blocks(self.bytes.end) as u32
    }
}

impl<'a> Inode<'a> {
    pub(crate) fn parse(bootstrap: &'a Bootstrap, nid: u64) -> Result<Self> {
        let bad = |problem| Error::BadInode { nid, problem };
        let bytes = bootstrap.bytes();
        let superblock = &bootstrap.superblock;
        let offset = nid
            .saturating_mul(SLOT_SIZE)
            .saturating_add(u64::from(superblock.meta_block.get()) * BLOCK_SIZE);
        let compact: &CompactInode = struct_at(bytes, offset, "an inode")?;
        let mode = compact.mode.get().into();
        let mut inode = Self {
            bootstrap,
            nid,
            kind: Kind::from_mode(mode).ok_or(bad("has an unknown file type"))?,
            mode,
            nlink: compact.nlink.get().into(),
            size: compact.size.get().into(),
            uid: compact.uid.get().into(),
            gid: compact.gid.get().into(),
            mtime: superblock.build_time.get().cast_signed(),
            mtime_nanos: superblock.build_time_nanos.get(),
            layout: compact.format.get() & !inode_format::EXTENDED,
            union: compact.union.get(),
            xattr_bytes: &[],
            end: offset + size_of::<CompactInode>() as u64,
        };
        if ![inode_format::PLAIN, inode_format::INLINE_TAIL, inode_format::CHUNKED]
            .contains(&inode.layout)
        {
            return Err(bad("has an unknown data layout"));
        }
        let mut is_reserved_clear = compact.reserved == 0 && compact.reserved2 == 0;
        if compact.format.get() & inode_format::EXTENDED != 0 {
            let extended: &ExtendedInode = struct_at(bytes, offset, "an inode")?;
            inode.nlink = extended.nlink.get();
            inode.size = extended.size.get();
            (inode.uid, inode.gid) = (extended.uid.get(), extended.gid.get());
            (inode.mtime, inode.mtime_nanos) =
                (extended.mtime.get().cast_signed(), extended.mtime_nanos.get());
            inode.end = offset + size_of::<ExtendedInode>() as u64;
            is_reserved_clear = extended.reserved == 0 && extended.reserved2 == [0; 16];
        }
        // Newer kernels take the first for the top of a block address, or add it to the time.
        // The second is where the next such field will go.
        if !is_reserved_clear {
            return Err(bad("has reserved fields set"));
        }
        if let Some(words) = compact.xattr_count.get().checked_sub(1) {
            let size = layout::XATTR_HEADER_SIZE as u64 + 4 * u64::from(words);
            inode.xattr_bytes = slice_at(bytes, inode.end, size, "an inode's xattrs")?;
            inode.end += size;
        }
        Ok(inode)
    }

    pub(crate) fn bad(&self, problem: &'static str) -> Error {
        Error::BadInode { nid: self.nid, problem }
    }

    /// The device number in the kernel's 32-bit encoding, or 0 for anything but a device.
    pub fn rdev(&self) -> u32 {
        if matches!(self.kind, Kind::CharDevice | Kind::BlockDevice) { self.union } else { 0 }
    }

    /// Where a symbolic link points. Fails for any other kind of file.
    pub fn symlink_target(&self) -> Result<&'a [u8]> {
        if self.kind != Kind::Symlink || !(1..=layout::MAX_SYMLINK_LEN).contains(&self.size) {
            return Err(self.bad("is not a valid symbolic link"));
        }
        self.block(0)
    }

    /// One block of a directory or symlink. The last may be short.
    pub(crate) fn block(&self, index: u64) -> Result<&'a [u8]> {
        let len = self.size.saturating_sub(index * BLOCK_SIZE).min(BLOCK_SIZE);
        let offset = match self.layout {
            inode_format::CHUNKED => return Err(self.bad("keeps its metadata in a blob")),
            inode_format::INLINE_TAIL if index + 1 == layout::blocks(self.size) => {
                if self.end % BLOCK_SIZE + len > BLOCK_SIZE {
                    return Err(self.bad("has inline data that crosses a block"));
                }
                self.end
            }
            _ => (u64::from(self.union) + index).saturating_mul(BLOCK_SIZE),
        };
        slice_at(self.bootstrap.bytes(), offset, len, "a directory or symbolic link")
    }

    /// One index for each chunk of a regular file, at the image's chunk size.
    pub fn chunk_indexes(&self) -> Result<&'a [ChunkIndex]> {
        if self.kind != Kind::File || self.size == 0 {
            return Ok(&[]);
        }
        if self.layout != inode_format::CHUNKED {
            return Err(self.bad("is a file that is not made of chunks"));
        }
        let count = self.size.div_ceil(self.bootstrap.chunk_size().into());
        slice_at(self.bootstrap.bytes(), self.end.next_multiple_of(8), count, "a file's chunk list")
    }

    /// Where `range` of a regular file lies, cut at the file's end. Neighbouring chunks are joined.
    pub fn extents(&self, range: Range<u64>) -> Result<Vec<Extent>> {
        let indexes = self.chunk_indexes()?;
        let chunk_size = u64::from(self.bootstrap.chunk_size());
        let mut extents: Vec<Extent> = Vec::new();
        let mut position = range.start;
        let end = range.end.min(self.size);
        while position < end {
            let index = indexes
                .get((position / chunk_size) as usize)
                .ok_or(self.bad("is not a regular file"))?;
            let blob = usize::from(index.device).wrapping_sub(1);
            if blob >= self.bootstrap.blobs().len() {
                return Err(self.bad("names a blob that the image lacks"));
            }
            let start = u64::from(index.block.get()) * BLOCK_SIZE + position % chunk_size;
            let len = (chunk_size - position % chunk_size).min(end - position);
            match extents.last_mut() {
                Some(last) if last.blob == blob && last.bytes.end == start => last.bytes.end += len,
                _ => extents.push(Extent { blob, bytes: start..start + len }),
            }
            position += len;
        }
        Ok(extents)
    }
}
