//! The way back from a blob's chunks to the files that use them.
//!
//! An image may have millions of files, so the index keeps twelve bytes for a chunk and one for an
//! inode, and reads the rest from the bootstrap.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use lazuli_rafs::layout::{BLOCK_SIZE, SLOT_SIZE};
use lazuli_rafs::{Extent, Inode, Kind};
use lazuli_usage::Usage;

use super::image::Image;

/// A larger file is read in parts, and says little about its neighbours.
const MAX_SMALL_FILE: u64 = 1 << 20;
/// The paths of real images' libraries take a tenth of this. Further ones are not predicted.
const MAX_LIBRARY_PATH_BYTES: usize = 4 << 20;
/// Only the end of a path decides a file's class, so that deep trees cost no more than flat ones.
const CLASSIFIED_PATH_BYTES: usize = 256;

/// A regular file of the image.
#[derive(Debug, Clone, Copy)]
pub struct File {
    pub nid: u64,
    pub size: u64,
    pub usage: Usage,
    /// The blob that holds its first chunk.
    pub blob: usize,
}

/// A read, as the file's reader sees it.
#[derive(Debug, Clone)]
pub struct FileRead {
    pub file: File,
    pub bytes: Range<u64>,
}

/// One file that uses a chunk.
#[derive(Debug, Clone, Copy)]
pub struct Owner {
    /// A nid fits, because a bootstrap is at most 2 GiB.
    pub nid: u32,
    /// The chunk's number in that file.
    chunk: u32,
    pub usage: Usage,
    pub is_large: bool,
}

#[derive(Debug, Default)]
pub struct FileIndex {
    /// By nid: 0, or one more than the position of the file's class in [`Usage::ALL`].
    usages: Vec<u8>,
    /// By blob and position in its chunk table.
    owners: Vec<Vec<Option<Owner>>>,
    libraries: Libraries,
}

#[derive(Debug, Default)]
struct Libraries {
    /// The paths of shared libraries and of links to them, by file name.
    by_name: HashMap<Vec<u8>, Vec<Arc<[u8]>>>,
    paths: HashMap<u64, Arc<[u8]>>,
    path_bytes: usize,
    large: Vec<File>,
}

impl File {
    fn new(inode: &Inode<'_>, usage: Usage) -> Option<Self> {
        let first = inode.chunk_indexes().ok()?.first();
        let blob = first.map_or(0, |first| usize::from(first.device) - 1);
        Some(Self { nid: inode.nid, size: inode.size, usage, blob })
    }

    pub fn is_large(&self) -> bool {
        self.size > MAX_SMALL_FILE
    }
}

impl Libraries {
    fn add(&mut self, path: &[u8], nid: u64) -> bool {
        // The maps' own overhead counts too, or short names would be nearly free.
        self.path_bytes += path.len() + 64;
        if self.path_bytes > MAX_LIBRARY_PATH_BYTES {
            return false;
        }
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let path = Arc::<[u8]>::from(path);
        self.by_name.entry(name.to_vec()).or_default().push(path.clone());
        self.paths.insert(nid, path);
        true
    }
}

impl FileIndex {
    pub fn index(image: &Image) -> Self {
        let owners = image.blobs.iter().map(|blob| vec![None; blob.table.chunks().len()]).collect();
        let usages = vec![0; image.bootstrap.bytes().len() / SLOT_SIZE as usize];
        let mut index = Self { usages, owners, libraries: Libraries::default() };
        // The bootstrap was validated, so the walk does not fail.
        _ = image.bootstrap.walk(|path, inode| index.add(image, path, inode));
        index
    }

    fn add(&mut self, image: &Image, path: &[u8], inode: &Inode<'_>) -> lazuli_rafs::Result<()> {
        if !matches!(inode.kind, Kind::File | Kind::Symlink) {
            return Ok(());
        }
        let usage =
            Usage::of(&path[path.len().saturating_sub(CLASSIFIED_PATH_BYTES)..], inode.mode);
        let is_library = usage == Usage::Library && self.libraries.add(path, inode.nid);
        let known = &mut self.usages[inode.nid as usize];
        if inode.kind != Kind::File || *known != 0 {
            return Ok(());
        }
        *known = usage as u8 + 1;
        let is_large = inode.size > MAX_SMALL_FILE;
        if is_library && is_large {
            self.libraries.large.extend(File::new(inode, usage));
        }
        let mut position = 0;
        for (chunk, location) in (0..).zip(inode.chunk_indexes()?) {
            let blob = usize::from(location.device) - 1;
            let page = location.block.get();
            let table = &image.blobs[blob].table;
            // A file's chunks mostly follow each other.
            position += 1;
            if table.chunks().get(position).is_none_or(|next| next.page != page) {
                position = table.covering(&(page..page + 1)).start;
            }
            let owner = &mut self.owners[blob][position];
            if owner.is_none_or(|owner| owner.usage > usage) {
                *owner = Some(Owner { nid: inode.nid as u32, chunk, usage, is_large });
            }
        }
        Ok(())
    }

    pub fn large_libraries(&self) -> &[File] {
        &self.libraries.large
    }

    pub fn get(&self, image: &Image, nid: u64) -> Option<File> {
        let class = self.usages.get(nid as usize)?.checked_sub(1)?;
        File::new(&image.bootstrap.inode(nid).ok()?, Usage::ALL[usize::from(class)])
    }

    pub fn owner(&self, blob: usize, position: usize) -> Option<Owner> {
        self.owners[blob][position]
    }

    /// The reads of files that a read of a blob stands for. Of files that share a chunk, one is picked.
    pub fn reads(&self, image: &Image, extent: &Extent) -> Vec<FileRead> {
        let table = &image.blobs[extent.blob].table;
        let in_file = |position: usize| {
            let owner = self.owner(extent.blob, position)?;
            let chunk = &table.chunks()[position];
            let in_blob = u64::from(chunk.page) * BLOCK_SIZE;
            let in_file = u64::from(owner.chunk) * u64::from(image.bootstrap.chunk_size());
            let to_file =
                |offset: u64| in_file + offset.saturating_sub(in_blob).min(chunk.size.into());
            Some((owner.nid, to_file(extent.bytes.start)..to_file(extent.bytes.end)))
        };
        let ranges =
            lazuli_rafs::ranges::join_keyed(table.covering(&extent.pages()).filter_map(in_file));
        let read =
            |(nid, bytes): (u32, _)| Some(FileRead { file: self.get(image, nid.into())?, bytes });
        ranges.into_iter().filter_map(read).collect()
    }

    /// The path of the library that `user` most likely gets for `name`: the one nearest to it in the tree.
    pub fn library(&self, name: &[u8], user: u64) -> Option<&[u8]> {
        let from = self.libraries.paths.get(&user).map_or(b"/usr/lib/".as_slice(), |path| path);
        let shared_prefix =
            |path: &&[u8]| path.iter().zip(from).take_while(|(a, b)| a == b).count();
        self.libraries.by_name.get(name)?.iter().map(|path| &**path).max_by_key(shared_prefix)
    }
}
