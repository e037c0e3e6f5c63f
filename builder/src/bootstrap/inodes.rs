//! The metadata area: every inode with what it holds inline, then the whole blocks of large
//! directories and long symlinks. It is measured first, since entries name inodes by position.

use std::borrow::Cow;

use lazuli_rafs::layout::{
    BLOCK_BITS, BLOCK_SIZE, CHUNK_FORMAT_INDEXES, ChunkIndex, ExtendedInode, SLOT_SIZE,
    inode_format,
};
use zerocopy::{FromZeros, IntoBytes};

use super::directory::{self, Name};
use super::{BlobTable, put};
use crate::entry::Kind;
use crate::tree::{Node, NodeId, ROOT, Tree};
use crate::xattrs;

const BLOCK: usize = BLOCK_SIZE as usize;
const SLOT: usize = SLOT_SIZE as usize;

#[derive(Clone, Copy, Debug, Default)]
struct Placement {
    /// From the start of the area.
    offset: usize,
    parent: NodeId,
    links: u32,
    /// How much of a directory or symlink follows its inode.
    inline_bytes: u16,
    /// Where the rest lies, counted from the first block after the inodes.
    block: u32,
}

#[derive(Debug)]
pub struct Inodes<'a> {
    nodes: &'a [Node<'a>],
    /// The nodes that have a name, breadth first, so that a directory's inodes lie together.
    order: Vec<NodeId>,
    placements: Vec<Placement>,
    inode_blocks: usize,
    data_blocks: usize,
}

impl<'a> Inodes<'a> {
    pub fn measure(tree: &'a Tree<'a>) -> Self {
        let nodes = tree.nodes();
        let placements = vec![Placement::default(); nodes.len()];
        let mut inodes =
            Self { nodes, order: vec![ROOT], placements, inode_blocks: 0, data_blocks: 0 };
        inodes.count_links();
        inodes.place();
        inodes
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &'a Node<'a>> {
        self.order.iter().map(|&id| &self.nodes[id])
    }

    pub fn nid(&self, id: NodeId) -> u64 {
        (self.placements[id].offset / SLOT) as u64
    }

    pub fn size(&self) -> usize {
        (self.inode_blocks + self.data_blocks) * BLOCK
    }

    fn count_links(&mut self) {
        self.placements[ROOT].links = 2;
        let mut visited = 0;
        while let Some(&parent) = self.order.get(visited) {
            visited += 1;
            for (_, id) in self.nodes[parent].children() {
                if self.placements[id].links == 0 {
                    self.order.push(id);
                }
                self.placements[id].links += 1;
                if self.nodes[id].is_directory() {
                    self.placements[id].parent = parent;
                    self.placements[id].links += 1;
                    self.placements[parent].links += 1;
                }
            }
        }
    }

    fn place(&mut self) {
        // nydusd cannot serve nid 0.
        let mut offset = SLOT;
        for &id in &self.order {
            let node = &self.nodes[id];
            let head = size_of::<ExtendedInode>() + node.attributes.xattrs.len();
            let body = self.body(id).len();
            let tail = if head + body % BLOCK <= BLOCK { body % BLOCK } else { 0 };
            if tail > 0 && offset % BLOCK + head + tail > BLOCK {
                offset = offset.next_multiple_of(BLOCK);
            }
            let placement = &mut self.placements[id];
            placement.offset = offset;
            placement.inline_bytes = tail as u16;
            placement.block = self.data_blocks as u32;
            self.data_blocks += (body - tail).div_ceil(BLOCK);
            let end = match node.chunks.places.len() {
                0 => head + tail,
                count => head.next_multiple_of(8) + count * size_of::<ChunkIndex>(),
            };
            offset += end.next_multiple_of(SLOT);
        }
        self.inode_blocks = offset.div_ceil(BLOCK);
    }

    /// The content that the bootstrap itself holds.
    fn body(&self, id: NodeId) -> Cow<'a, [u8]> {
        match self.nodes[id].kind {
            Kind::Symlink(target) => Cow::Borrowed(target),
            Kind::Directory => {
                let dots = [(&b"."[..], id), (b"..", self.placements[id].parent)];
                let names = self.nodes[id].children().chain(dots).map(|(name, id)| {
                    let kind = lazuli_rafs::Kind::from_mode(self.nodes[id].attributes.mode.into());
                    Name { name, nid: self.nid(id), file_type: kind.map_or(0, |kind| kind as u8) }
                });
                Cow::Owned(directory::encode(names.collect()))
            }
            _ => Cow::Borrowed(&[]),
        }
    }

    /// Writes the area into `image`, from `start` on.
    pub fn emit(&self, image: &mut [u8], start: usize, blobs: &BlobTable) {
        let chunk_format = CHUNK_FORMAT_INDEXES | (blobs.chunk_size >> BLOCK_BITS).ilog2();
        for &id in &self.order {
            let node = &self.nodes[id];
            let placement = self.placements[id];
            let body = self.body(id);
            let (whole, tail) = body.split_at(body.len() - usize::from(placement.inline_bytes));
            let block = match whole {
                [] => 0,
                _ => start / BLOCK + self.inode_blocks + placement.block as usize,
            };
            let (layout, size, union) = match *node.kind {
                Kind::File { size } => (inode_format::CHUNKED, size, chunk_format),
                Kind::Special { device } => (inode_format::PLAIN, 0, device),
                _ if tail.is_empty() => (inode_format::PLAIN, body.len() as u64, block as u32),
                _ => (inode_format::INLINE_TAIL, body.len() as u64, block as u32),
            };
            let attributes = node.attributes;
            let inode = ExtendedInode {
                format: (inode_format::EXTENDED | layout).into(),
                xattr_count: xattrs::inode_count(&attributes.xattrs).into(),
                mode: attributes.mode.into(),
                size: size.into(),
                union: union.into(),
                uid: attributes.uid.into(),
                gid: attributes.gid.into(),
                mtime: attributes.mtime.cast_unsigned().into(),
                mtime_nanos: attributes.mtime_nanos.into(),
                nlink: placement.links.into(),
                ..FromZeros::new_zeroed()
            };
            put(image, block * BLOCK, whole);
            let mut end = put(image, start + placement.offset, inode.as_bytes());
            end = put(image, end, &attributes.xattrs);
            end = put(image, end, tail).next_multiple_of(8);
            for index in blobs.chunk_indexes(node.chunks) {
                end = put(image, end, index.as_bytes());
            }
        }
    }
}
