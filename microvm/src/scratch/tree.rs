//! Writes the directories of a scratch disk, and copies a folder of the host into `upper/`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use lazuli_builder::walk::{HostFile, Walk, file_id};
use rustix::fs::FileType;
use zerocopy::IntoBytes;

use super::format::{BLOCK_SIZE, DirectoryEntry, Inode, ROOT_INODE};
use super::volume::Volume;
use super::{Error, Result, xattrs};

const MAX_LINKS: usize = 65_000;

struct Child {
    name: OsString,
    number: u32,
    kind: FileType,
}

/// A directory that has a number, and is written once all its children are known.
struct Directory {
    number: u32,
    parent: u32,
    inode: Inode,
    children: Vec<Child>,
}

struct Copier<'a, 'f> {
    volume: &'a mut Volume<'f>,
    /// The directories from `upper/` down to the file that is being copied, with their host paths.
    open: Vec<(Directory, PathBuf)>,
    /// Files with several names, by their id on the host.
    linked: HashMap<(u64, u64), (u32, Inode)>,
}

fn count_links(links: usize) -> io::Result<u16> {
    let too_many = || io::Error::other(format!("it has more than {MAX_LINKS} links or subfolders"));
    (links <= MAX_LINKS).then_some(links as u16).ok_or_else(too_many)
}

/// Writes the root and its three directories, with the contents of `patch` in `upper/`.
pub fn write(volume: &mut Volume, patch: Option<&Path>) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
    let new_directory = |number, mode| Directory {
        number,
        parent: ROOT_INODE,
        inode: Inode::new(lazuli_rafs::Kind::Directory.mode() | mode, (0, 0), (now, 0)),
        children: Vec::new(),
    };
    let mut root = new_directory(ROOT_INODE, 0o755);
    for (name, mode, source) in
        [("lost+found", 0o700, None), ("work", 0o755, None), ("upper", 0o755, patch)]
    {
        let number = volume.new_inode()?;
        root.children.push(Child { name: name.into(), number, kind: FileType::Directory });
        let directory = new_directory(number, mode);
        match source {
            Some(source) => copy_folder(volume, source, directory)?,
            None => directory.write(volume)?,
        }
    }
    Ok(root.write(volume)?)
}

fn copy_folder(volume: &mut Volume, source: &Path, target: Directory) -> Result<()> {
    let disk = file_id(&volume.file.metadata()?);
    let mut copier = Copier { volume, open: vec![(target, source.into())], linked: HashMap::new() };
    for file in Walk::new(source) {
        let file = file.map_err(|(path, error)| Error::Patch(path, error))?;
        let depth = file.relative_path.components().count();
        // The disk itself may lie in the folder.
        if depth > 0 && file_id(&file.metadata) != disk {
            copier.close_directories(depth)?;
            copier.copy(&file).map_err(|error| Error::Patch(file.path, error))?;
        }
    }
    copier.close_directories(0)
}

impl Copier<'_, '_> {
    /// Writes all open directories but the outermost `depth`.
    fn close_directories(&mut self, depth: usize) -> Result<()> {
        for (directory, path) in self.open.drain(depth..) {
            directory.write(self.volume).map_err(|error| Error::Patch(path, error))?;
        }
        Ok(())
    }

    /// Adds a file to the innermost open directory. A directory is opened in its turn.
    fn copy(&mut self, file: &HostFile) -> io::Result<()> {
        let parent = self.open.len() - 1;
        let number = match self.linked.get_mut(&file_id(&file.metadata)) {
            Some((number, inode)) => {
                inode.links = count_links(usize::from(inode.links.get()) + 1)?.into();
                self.volume.put_inode(*number, inode)?;
                *number
            }
            None => self.copy_inode(file, self.open[parent].0.number)?,
        };
        let name = file.path.file_name().unwrap_or_default().into();
        self.open[parent].0.children.push(Child { name, number, kind: file.file_type() });
        Ok(())
    }

    /// Returns the new inode's number.
    fn copy_inode(&mut self, file: &HostFile, parent: u32) -> io::Result<u32> {
        let metadata = &file.metadata;
        let number = self.volume.new_inode()?;
        let time = (metadata.mtime(), metadata.mtime_nsec() as u32);
        let mut inode = Inode::new(metadata.mode(), (metadata.uid(), metadata.gid()), time);
        if let Some(block) = xattrs::block(file)? {
            inode.xattr_block = self.volume.put_block(&mut inode, &block)?;
        }
        match file.file_type() {
            FileType::Directory => {
                let directory = Directory { number, parent, inode, children: Vec::new() };
                self.open.push((directory, file.path.clone()));
                return Ok(number);
            }
            FileType::RegularFile => {
                self.volume.put_content(&mut inode, file.open()?, metadata.len())?;
            }
            FileType::Symlink => {
                let target = fs::read_link(&file.path)?.into_os_string();
                let target = target.as_bytes();
                if target.len() < inode.map.len() {
                    inode.map[..target.len()].copy_from_slice(target);
                    inode.set_size(target.len() as u64);
                } else {
                    self.volume.put_content(&mut inode, target, target.len() as u64)?;
                }
            }
            // The second word takes the kernel's 32-bit form of a device number.
            _ => {
                let (major, minor) = file.device();
                let device = lazuli_rafs::layout::device_number(major, minor);
                inode.map[4..8].copy_from_slice(&device.to_le_bytes())
            }
        }
        self.volume.put_inode(number, &inode)?;
        if file.is_hard_linked() {
            self.linked.insert(file_id(metadata), (number, inode));
        }
        Ok(number)
    }
}

impl Directory {
    fn write(mut self, volume: &mut Volume) -> io::Result<()> {
        let dots = [(".", self.number), ("..", self.parent)].map(|(name, number)| Child {
            name: name.into(),
            number,
            kind: FileType::Directory,
        });
        let all = || dots.iter().chain(&self.children);
        let links = all().filter(|child| child.kind == FileType::Directory).count();
        self.inode.links = count_links(links)?.into();
        let blocks = directory_blocks(all());
        volume.put_content(&mut self.inode, &blocks[..], blocks.len() as u64)?;
        volume.put_inode(self.number, &self.inode)
    }
}

/// The last entry of a block reaches to its end.
fn directory_blocks<'a>(children: impl Iterator<Item = &'a Child>) -> Vec<u8> {
    let size = |child: &Child| size_of::<DirectoryEntry>() + child.name.len().next_multiple_of(4);
    let mut bytes = Vec::new();
    let mut children = children.peekable();
    while let Some(child) = children.next() {
        let start = bytes.len();
        let room = BLOCK_SIZE - bytes.len() % BLOCK_SIZE;
        let next_fits = children.peek().is_some_and(|next| size(child) + size(next) <= room);
        let len = if next_fits { size(child) } else { room };
        let kind = match child.kind {
            FileType::RegularFile => 1,
            FileType::Directory => 2,
            FileType::CharacterDevice => 3,
            FileType::BlockDevice => 4,
            FileType::Fifo => 5,
            FileType::Socket => 6,
            FileType::Symlink => 7,
            FileType::Unknown => 0,
        };
        let inode = child.number.into();
        let record_len = (len as u16).into();
        let entry = DirectoryEntry { inode, record_len, name_len: child.name.len() as u8, kind };
        bytes.extend([entry.as_bytes(), child.name.as_bytes()].concat());
        bytes.resize(start + len, 0);
    }
    bytes
}
