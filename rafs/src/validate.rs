//! Decides whether a bootstrap is safe to mount.
//!
//! A valid one is a tree that the kernel reads exactly as this crate does, and in which every byte
//! of every file belongs to a chunk with a digest. Checking takes time in proportion to the
//! bootstrap's size, and one bit of memory for each 32 bytes of it.

use crate::error::{check_limit, require};
use crate::layout::{self, CHUNK_FORMAT_INDEXES, ChunkIndex, Dirent, SLOT_SIZE, inode_format};
use crate::{Bootstrap, ChunkTable, DirEntry, Inode, Kind, Result, Xattr, acl};

impl Bootstrap {
    /// Fails unless a kernel may be shown this bootstrap. `tables` are its own.
    pub fn validate(&self, tables: &[ChunkTable]) -> Result<()> {
        let root = self.root()?;
        require!(root.kind == Kind::Directory && root.nid != 0, "its root is not a directory");
        let slots = self.bytes().len() / SLOT_SIZE as usize;
        let mut validator = Validator {
            tables,
            seen: vec![0; slots.div_ceil(8)],
            unclaimed_bytes: self.bytes().len(),
            chunks: 0,
        };
        validator.first_visit(&root)?;
        // Only the directories between the root and the current entry are open.
        let mut open = vec![(Directory::new(root, root.nid, 0), root.entries())];
        while let Some(depth) = open.len().checked_sub(1) {
            let (directory, entries) = &mut open[depth];
            let Some(entry) = entries.next().transpose()? else {
                if directory.dots != 2 {
                    return Err(directory.inode.bad("lacks a right . or .. entry"));
                }
                open.pop();
                continue;
            };
            if let Some(child) = validator.check_entry(directory, &entry, depth)? {
                let entries = child.inode.entries();
                open.push((child, entries));
            }
        }
        Ok(())
    }
}

/// A directory whose entries are being checked.
struct Directory<'a> {
    inode: Inode<'a>,
    parent: u64,
    /// The length of its path, with a slash after it and none before.
    prefix_len: usize,
    previous_name: &'a [u8],
    /// How many of `.` and `..` were found, and were right.
    dots: usize,
}

impl<'a> Directory<'a> {
    fn new(inode: Inode<'a>, parent: u64, prefix_len: usize) -> Self {
        Self { inode, parent, prefix_len, previous_name: b"", dots: 0 }
    }
}

struct Validator<'a> {
    tables: &'a [ChunkTable],
    /// One bit for each nid.
    seen: Vec<u8>,
    /// Structures that share bytes would make a small file take very long.
    unclaimed_bytes: usize,
    /// The chunks of all files so far, repeats included.
    chunks: u64,
}

impl Validator<'_> {
    fn claim(&mut self, bytes: usize) -> Result<()> {
        require!(bytes <= self.unclaimed_bytes, "its structures overlap");
        self.unclaimed_bytes -= bytes;
        Ok(())
    }

    /// Checks an inode, and returns false if another name led to it before.
    fn first_visit(&mut self, inode: &Inode<'_>) -> Result<bool> {
        let byte = &mut self.seen[inode.nid as usize / 8];
        let bit = 1 << (inode.nid % 8);
        if *byte & bit != 0 {
            return Ok(false);
        }
        *byte |= bit;
        if inode.nid == 0 || inode.nlink == 0 || inode.mtime_nanos >= 1_000_000_000 {
            return Err(inode.bad("has an impossible number, link count or time"));
        }
        // A kernel reads the chunk format of whatever has this layout, even if it is empty.
        if inode.layout == inode_format::CHUNKED
            && (inode.kind != Kind::File || inode.union & !(CHUNK_FORMAT_INDEXES | 0x1F) != 0)
        {
            return Err(inode.bad("has an impossible chunk format"));
        }
        self.claim(inode.xattr_bytes.len())?;
        check_xattrs(inode)?;
        match inode.kind {
            Kind::File => self.check_file(inode)?,
            Kind::Symlink => {
                let target = inode.symlink_target()?;
                self.claim(target.len())?;
                if target.contains(&0) {
                    return Err(inode.bad("has a NUL in its target"));
                }
            }
            _ => {}
        }
        Ok(true)
    }

    /// Checks an entry and what it names, and returns that if it is a subdirectory.
    /// `depth` counts the directories between the root and the entry.
    fn check_entry<'b>(
        &mut self,
        directory: &mut Directory<'b>,
        entry: &DirEntry<'b>,
        depth: usize,
    ) -> Result<Option<Directory<'b>>> {
        self.claim(size_of::<Dirent>() + entry.name.len())?;
        if entry.name <= directory.previous_name {
            return Err(directory.inode.bad("has names that are empty, repeated or out of order"));
        }
        if entry.name.len() > layout::MAX_NAME_LEN
            || entry.name.iter().any(|byte| matches!(byte, b'/' | 0))
        {
            return Err(directory.inode.bad("holds a name that no file can have"));
        }
        directory.previous_name = entry.name;
        if entry.is_dot() {
            let expected = if entry.name == b"." { directory.inode.nid } else { directory.parent };
            directory.dots += usize::from(entry.nid == expected && entry.kind == Kind::Directory);
            return Ok(None);
        }
        let path_len = directory.prefix_len + entry.name.len();
        check_limit("the length of a path", path_len as u64, layout::MAX_PATH_LEN as u64)?;
        check_limit("the depth of directories", depth as u64, layout::MAX_DEPTH as u64)?;

        let inode = directory.inode.bootstrap.inode(entry.nid)?;
        if inode.kind != entry.kind {
            return Err(inode.bad("is not of the type that its directory says"));
        }
        let is_new = self.first_visit(&inode)?;
        if inode.kind != Kind::Directory {
            return Ok(None);
        }
        if !is_new {
            return Err(inode.bad("is a directory with two names"));
        }
        Ok(Some(Directory::new(inode, directory.inode.nid, path_len + 1)))
    }

    fn check_file(&mut self, file: &Inode<'_>) -> Result<()> {
        let indexes = file.chunk_indexes()?;
        if indexes.is_empty() {
            return Ok(());
        }
        self.claim(size_of_val(indexes))?;
        self.chunks += indexes.len() as u64;
        check_limit("the number of chunks", self.chunks, layout::MAX_CHUNKS)?;

        let chunk_size = u64::from(file.bootstrap.chunk_size());
        let kernel_chunk_size = layout::BLOCK_SIZE << (file.union & 0x1F);
        // Nydus tells the kernel that a contiguous file is one large chunk.
        let follows = |a: &ChunkIndex, b: &ChunkIndex| {
            let end = u64::from(a.block.get()) + chunk_size / layout::BLOCK_SIZE;
            a.device == b.device && end == b.block.get().into()
        };
        let is_one_chunk = || file.size <= kernel_chunk_size && indexes.is_sorted_by(follows);
        if file.union & !0x1F != CHUNK_FORMAT_INDEXES
            || (kernel_chunk_size != chunk_size && !is_one_chunk())
        {
            return Err(file.bad("has a chunk size that is not the image's"));
        }

        let mut remaining = file.size;
        for index in indexes {
            let size = remaining.min(chunk_size);
            let table = self.tables.get(usize::from(index.device).wrapping_sub(1));
            let chunk = table.and_then(|table| table.starting_at(index.block.get()));
            if chunk.is_none_or(|chunk| u64::from(chunk.size) != size) {
                return Err(file.bad("uses a chunk that has no digest in the chunk table"));
            }
            remaining -= size;
        }
        Ok(())
    }
}

fn check_xattrs(inode: &Inode<'_>) -> Result<()> {
    let mut xattrs = inode.xattrs()?;
    if xattrs.is_empty() && !inode.xattr_bytes.is_empty() {
        return Err(inode.bad("has an empty list of xattrs, which a kernel cannot read"));
    }
    for xattr in &xattrs {
        // A namespace needs a name after it, and an ACL's name is whole.
        let is_acl = !xattr.prefix.ends_with(b".");
        if is_acl != xattr.suffix.is_empty() || xattr.suffix.contains(&0) {
            return Err(inode.bad("has an xattr with an impossible name"));
        }
        if is_acl && !acl::is_valid(xattr.value) {
            return Err(inode.bad("has an invalid access control list"));
        }
        if steers_overlay(xattr) {
            return Err(inode.bad("has a trusted.overlay xattr, which would steer an overlay"));
        }
    }
    xattrs.sort_unstable_by_key(|xattr| (xattr.prefix, xattr.suffix));
    if !xattrs.is_sorted_by(|a, b| (a.prefix, a.suffix) != (b.prefix, b.suffix)) {
        return Err(inode.bad("has two xattrs with one name"));
    }
    Ok(())
}

/// Whether overlayfs would hide, redirect or replace a file because of this xattr.
fn steers_overlay(xattr: &Xattr<'_>) -> bool {
    let name = xattr.suffix.strip_prefix(b"overlay.").filter(|_| xattr.prefix == b"trusted.");
    // Nydus's builder keeps what a build host's overlay left in a layer. These three change nothing
    // in an overlay's lowest layer, which an image always is.
    match name {
        None | Some(b"impure" | b"origin") => false,
        Some(b"opaque") => xattr.value != b"y",
        Some(_) => true,
    }
}
