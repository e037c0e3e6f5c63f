//! Reads a folder as if it were a layer, in the order of its names.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::FileType;

use crate::entry::{Attributes, Entry, Kind, Source, clean_path, device_number};
use crate::error::{Error, Fault};
use crate::walk::{HostFile, Walk, file_id};
use crate::xattrs;

#[derive(Debug)]
pub struct Folder {
    walk: Walk,
    /// The first path of each inode that has several.
    linked: HashMap<(u64, u64), Box<[u8]>>,
    /// What is left of the last regular file.
    file: Option<io::Take<File>>,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { walk: Walk::new(root), linked: HashMap::new(), file: None }
    }

    fn open(&mut self, file: &HostFile) -> Result<Entry, Fault> {
        let path = clean_path(file.relative_path.as_os_str().as_bytes())?;
        let metadata = &file.metadata;
        if file.is_hard_linked() {
            match self.linked.entry(file_id(metadata)) {
                Occupied(first) => {
                    let link = Kind::HardLink(first.get().clone());
                    return Entry::new(path, link, Attributes::default());
                }
                Vacant(slot) => drop(slot.insert(path.clone())),
            }
        }
        let kind = match file.file_type() {
            FileType::Directory => Kind::Directory,
            FileType::RegularFile => {
                self.file = Some(file.open()?.take(metadata.len()));
                Kind::File { size: metadata.len() }
            }
            FileType::Symlink => {
                Kind::symlink(fs::read_link(&file.path)?.into_os_string().into_vec())?
            }
            _ => {
                let (major, minor) = file.device();
                Kind::Special { device: device_number(major, minor)? }
            }
        };
        let xattrs = file.xattrs()?;
        let xattrs = xattrs.iter().map(|(name, value)| (&name[..], &value[..]));
        let attributes = Attributes {
            mode: metadata.mode() as u16,
            uid: metadata.uid(),
            gid: metadata.gid(),
            mtime: metadata.mtime(),
            mtime_nanos: metadata.mtime_nsec() as u32,
            xattrs: xattrs::encode(xattrs, file.file_type())?,
        };
        Entry::new(path, kind, attributes)
    }
}

impl Source for Folder {
    fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        let at = |path: &Path, fault: Fault| fault.at(path.as_os_str().as_bytes());
        let file = self.walk.next().transpose().map_err(|(path, error)| at(&path, error.into()))?;
        file.map(|file| self.open(&file).map_err(|fault| at(&file.path, fault))).transpose()
    }

    fn read_content(&mut self, buffer: &mut [u8]) -> Result<(), Fault> {
        let file = self.file.as_mut().ok_or(Fault::Changed)?;
        file.read_exact(buffer).map_err(|error| match Fault::from(error) {
            Fault::Truncated => Fault::Changed,
            other => other,
        })?;
        let grew = file.limit() == 0 && file.get_mut().read(&mut [0])? > 0;
        if grew { Err(Fault::Changed) } else { Ok(()) }
    }
}
