//! Hands out blocks and inodes in ascending order, and at the end writes the tables that say so.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use lazuli_rafs::Kind;
use zerocopy::little_endian::U32;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::format::*;
use super::geometry::{BLOCKS_PER_GROUP, Geometry};

const USES_EXTENTS: u32 = 0x8_0000;
const EXTENTS_IN_INODE: usize = 4;
const EXTENTS_IN_BLOCK: usize = BLOCK_SIZE / size_of::<Extent>() - 1;
const SECTORS_PER_BLOCK: u32 = BLOCK_SIZE as u32 / 512;
const SUPERBLOCK_OFFSET: u64 = 1024;

pub struct Volume<'a> {
    pub file: &'a File,
    geometry: Geometry,
    /// The UUID, and the seed of the directory index.
    random: [[u8; 16]; 2],
    next_block: u32,
    next_inode: u32,
    /// By group.
    directories: Vec<u16>,
}

fn full() -> io::Error {
    io::Error::other("the disk is too small; give a larger --size")
}

fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK_SIZE as u64
}

fn extent_node<T: IntoBytes + Immutable>(entries: &[T], capacity: usize, depth: u16) -> Vec<u8> {
    let header = ExtentHeader {
        magic: 0xF30A.into(),
        entries: (entries.len() as u16).into(),
        capacity: (capacity as u16).into(),
        depth: depth.into(),
        generation: 0.into(),
    };
    [header.as_bytes(), entries.as_bytes()].concat()
}

/// The first `used` of `count` bits are set, and so are all behind them.
fn bitmap(used: u32, count: u32) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK_SIZE];
    for bits in [0..used, count..BLOCKS_PER_GROUP] {
        let whole = bits.start.next_multiple_of(8).min(bits.end)..bits.end / 8 * 8;
        let edges = (bits.start..whole.start).chain(whole.end.max(whole.start)..bits.end);
        edges.for_each(|bit| bytes[bit as usize / 8] |= 1 << (bit % 8));
        bytes[whole.start as usize / 8..whole.end.max(whole.start) as usize / 8].fill(0xFF);
    }
    bytes
}

impl<'a> Volume<'a> {
    /// Makes the journal.
    pub fn new(file: &'a File, geometry: Geometry) -> io::Result<Self> {
        let mut random = [[0; 16]; 2];
        File::open("/dev/urandom")?.read_exact(random.as_mut_bytes())?;
        let next_inode = FIRST_FREE_INODE;
        let directories = vec![0; geometry.groups as usize];
        let mut volume = Self { file, geometry, random, next_block: 0, next_inode, directories };

        let blocks = geometry.journal_blocks();
        let mut journal = Inode::new(Kind::File.mode() | 0o600, (0, 0), (0, 0));
        let first = volume.reserve(&mut journal, offset(blocks))?[0].start;
        file.write_all_at(JournalSuperblock::empty(blocks, random[0]).as_bytes(), offset(first))?;
        volume.put_inode(JOURNAL_INODE, &journal)?;
        Ok(volume)
    }

    pub fn new_inode(&mut self) -> io::Result<u32> {
        self.next_inode += 1;
        Some(self.next_inode - 1)
            .filter(|&number| number <= self.geometry.inodes())
            .ok_or_else(full)
    }

    /// Call it once for a directory.
    pub fn put_inode(&mut self, number: u32, inode: &Inode) -> io::Result<()> {
        let per_group = self.geometry.inodes_per_group;
        let group = (number - 1) / per_group;
        let index = (number - 1) % per_group;
        if Kind::from_mode(inode.mode.get().into()) == Some(Kind::Directory) {
            self.directories[group as usize] += 1;
        }
        let inside = u64::from(index) * size_of::<Inode>() as u64;
        self.file.write_all_at(inode.as_bytes(), offset(self.geometry.inode_table(group)) + inside)
    }

    /// As many as lie side by side, up to `wanted`.
    fn take_blocks(&mut self, inode: &mut Inode, wanted: u64) -> io::Result<Range<u32>> {
        if self.next_block >= self.geometry.blocks {
            return Err(full());
        }
        let data = self.geometry.data_blocks(self.next_block / BLOCKS_PER_GROUP);
        let start = self.next_block.max(data.start);
        self.next_block = (u64::from(start) + wanted).min(data.end.into()) as u32;
        inode.sectors += (self.next_block - start) * SECTORS_PER_BLOCK;
        Ok(start..self.next_block)
    }

    /// Stores a block that belongs to `inode` but is no part of its content.
    pub fn put_block(&mut self, inode: &mut Inode, bytes: &[u8]) -> io::Result<U32> {
        let block = self.take_blocks(inode, 1)?.start;
        self.file.write_all_at(bytes, offset(block)).map(|()| block.into())
    }

    /// Gives `inode` a size, and returns its blocks.
    fn reserve(&mut self, inode: &mut Inode, size: u64) -> io::Result<Vec<Range<u32>>> {
        let blocks = size.div_ceil(BLOCK_SIZE as u64);
        let mut done = 0;
        let mut runs = Vec::new();
        let mut extents = Vec::new();
        while done < blocks {
            if extents.len() == EXTENTS_IN_INODE * EXTENTS_IN_BLOCK {
                return Err(io::Error::other("it is larger than 150 GiB"));
            }
            let run = self.take_blocks(inode, blocks - done)?;
            let first = (done as u32).into();
            let len = (run.len() as u16).into();
            extents.push(Extent {
                first,
                blocks: len,
                start_high: 0.into(),
                start: run.start.into(),
            });
            done += run.len() as u64;
            runs.push(run);
        }
        let root = if extents.len() <= EXTENTS_IN_INODE {
            extent_node(&extents, EXTENTS_IN_INODE, 0)
        } else {
            let index = |extents: &[Extent]| {
                let leaf = self.put_block(inode, &extent_node(extents, EXTENTS_IN_BLOCK, 0))?;
                Ok(ExtentIndex { first: extents[0].first, leaf, leaf_high: 0.into() })
            };
            let leaves = extents.chunks(EXTENTS_IN_BLOCK).map(index);
            extent_node(&leaves.collect::<io::Result<Vec<_>>>()?, EXTENTS_IN_INODE, 1)
        };
        inode.map[..root.len()].copy_from_slice(&root);
        inode.flags = USES_EXTENTS.into();
        inode.set_size(size);
        Ok(runs)
    }

    pub fn put_content(
        &mut self,
        inode: &mut Inode,
        mut content: impl Read,
        size: u64,
    ) -> io::Result<()> {
        let mut left = size;
        for run in self.reserve(inode, size)? {
            let len = left.min(offset(run.end - run.start));
            self.file.seek(SeekFrom::Start(offset(run.start)))?;
            if io::copy(&mut content.by_ref().take(len), &mut self.file)? < len {
                return Err(io::Error::other("it shrank while it was read"));
            }
            left -= len;
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        let Self { file, geometry, random: [uuid, hash_seed], .. } = self;
        let per_group = geometry.inodes_per_group;
        let mut groups = Vec::new();
        for group in 0..geometry.groups {
            let all = geometry.group_blocks(group);
            let data = geometry.data_blocks(group);
            let first_free = self.next_block.clamp(data.start, data.end);
            let inodes = (self.next_inode - 1).saturating_sub(group * per_group).min(per_group);
            let bitmaps =
                [bitmap(first_free - all.start, all.len() as u32), bitmap(inodes, per_group)];
            file.write_all_at(&bitmaps.concat(), offset(geometry.block_bitmap(group)))?;
            groups.push(Group {
                block_bitmap: geometry.block_bitmap(group).into(),
                inode_bitmap: (geometry.block_bitmap(group) + 1).into(),
                inode_table: geometry.inode_table(group).into(),
                free_blocks: ((data.end - first_free) as u16).into(),
                free_inodes: ((per_group - inodes) as u16).into(),
                directories: self.directories[group as usize].into(),
                ..Group::new_zeroed()
            });
        }
        let free_blocks: u32 = groups.iter().map(|group| u32::from(group.free_blocks.get())).sum();
        let superblock = Superblock {
            inodes: geometry.inodes().into(),
            blocks: geometry.blocks.into(),
            free_blocks: free_blocks.into(),
            free_inodes: (geometry.inodes() - (self.next_inode - 1)).into(),
            blocks_per_group: BLOCKS_PER_GROUP.into(),
            clusters_per_group: BLOCKS_PER_GROUP.into(),
            inodes_per_group: per_group.into(),
            uuid,
            hash_seed,
            ..Superblock::new()
        };
        for group in (0..geometry.groups).filter(|&group| Geometry::has_superblock(group)) {
            let start = group * BLOCKS_PER_GROUP;
            let copy = (group as u16).into();
            let copy = Superblock { group: copy, ..superblock };
            file.write_all_at(copy.as_bytes(), offset(start).max(SUPERBLOCK_OFFSET))?;
            file.write_all_at(groups.as_bytes(), offset(start + 1))?;
        }
        Ok(())
    }
}
