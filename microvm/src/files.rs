//! The flat disk as a file that needs no daemon: a raw copy, or a VMDK descriptor of the cache's files.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lazuli_engine::cache::{Cache, holds};
use lazuli_engine::disk::wire::Purpose;
use lazuli_engine::disk::{self, Stored};
use lazuli_engine::{Holder, Progress};
use tempfile::NamedTempFile;

const SECTOR_SIZE: u64 = 512;
/// The descriptor's type allows no larger extent.
const MAX_EXTENT_SIZE: u64 = (2 << 30) - (1 << 20);
/// A VMM opens a file for each, and QEMU reads at most 1 MiB of descriptor.
const MAX_EXTENTS: usize = 1500;
/// QEMU cuts an extent's name off at 511 bytes.
const MAX_FOLDER_LEN: usize = 500;
const ZEROS: &str = "zeros";

/// Why a disk file cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} exists; remove it, or choose another name", .0.display())]
    Exists(PathBuf),
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    #[error(
        "the image needs {0} VMDK extents and the limit is {MAX_EXTENTS}; use another --format"
    )]
    Fragmented(usize),
    #[error("a VMDK cannot name files in {0:?}; use a --cache with a short, plain path")]
    CachePath(PathBuf),
    #[error(transparent)]
    Pull(io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A file that appears under its name once it is whole, and replaces nothing.
pub(crate) struct NewFile<'a> {
    path: &'a Path,
    unfinished: NamedTempFile,
}

impl<'a> NewFile<'a> {
    /// Fails if `path` exists.
    pub fn begin(path: &'a Path) -> Result<Self> {
        if path.symlink_metadata().is_ok() {
            return Err(Error::Exists(path.into()));
        }
        let unfinished = NamedTempFile::with_prefix_in(".lazuli", path.parent().unwrap_or(path));
        Ok(Self { path, unfinished: unfinished.map_err(writing(path))? })
    }

    /// The file, which has a temporary name so far.
    pub fn file(&self) -> &File {
        self.unfinished.as_file()
    }

    /// Gives the file its name.
    pub fn finish(self) -> Result<File> {
        self.unfinished.persist_noclobber(self.path).map_err(|e| writing(self.path)(e.error))
    }
}

fn writing(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Write(path.into(), error)
}

/// Pulls the image. After that, whatever is not stored is zeros.
fn pull(image: &mut dyn Holder, mut report: impl FnMut(Progress)) -> Result<Stored> {
    let pulled = image.pull(&mut report).map_err(Error::Pull)?;
    let (_, stored) = disk::connect(|| image.link(Purpose::Disk)).map_err(Error::Pull)?;
    // Between two daemons nothing holds the image, and the next may have evicted some of it.
    let blobs = stored.runs().into_iter().filter(|run| run.part > 0);
    if blobs.map(|run| run.bytes.end - run.bytes.start).sum::<u64>() != pulled.bytes {
        return Err(Error::Pull(io::Error::other("the image was evicted at once; try again")));
    }
    Ok(stored)
}

/// Pulls the image and copies it. Where the file system can, the copy shares the cache's blocks.
pub fn write_raw(image: &mut dyn Holder, path: &Path, report: impl FnMut(Progress)) -> Result<()> {
    let new = NewFile::begin(path)?;
    let stored = pull(image, report)?;
    let copy = |mut disk: &File| {
        disk.set_len(stored.layout.size())?;
        for run in stored.runs() {
            let mut source = &stored.files[run.part];
            let len = run.bytes.end - run.bytes.start;
            source.seek(SeekFrom::Start(run.bytes.start))?;
            disk.seek(SeekFrom::Start(stored.start_of(&run)))?;
            if io::copy(&mut source.take(len), &mut disk)? < len {
                return Err(io::Error::other("a file in the cache was cut short"));
            }
        }
        // What a power loss left unwritten would read as zeros.
        disk.sync_data()
    };
    copy(new.file()).map_err(writing(path))?;
    new.finish().map(drop)
}

/// Pulls the image and describes it. The cache keeps the files while the descriptor is at `path`.
pub fn write_vmdk(image: &mut dyn Holder, path: &Path, report: impl FnMut(Progress)) -> Result<()> {
    let new = NewFile::begin(path)?;
    let stored = pull(image, report)?;
    let cache = &Cache::folder_of(&image.summary().bootstrap);
    let extents = extents(&stored);
    if extents.len() > MAX_EXTENTS {
        return Err(Error::Fragmented(extents.len()));
    }
    let mut descriptor = new.finish()?;
    let mut describe = || {
        let folder = holds::hold(cache, path, &stored.files).map_err(writing(cache))?;
        let zeros = File::create(folder.join(ZEROS)).and_then(|file| file.set_len(MAX_EXTENT_SIZE));
        zeros.map_err(writing(&folder))?;
        let is_plain =
            |text: &&str| text.len() <= MAX_FOLDER_LEN && !text.contains(['"', '\n', '\r']);
        let name =
            folder.to_str().filter(is_plain).ok_or_else(|| Error::CachePath(cache.into()))?;
        descriptor
            .write_all(descriptor_text(name, &extents).as_bytes())
            .and_then(|()| descriptor.set_permissions(Permissions::from_mode(0o400)))
            .map_err(writing(path))
    };
    describe().inspect_err(|_| _ = fs::remove_file(path))
}

#[derive(Debug, PartialEq, Eq)]
struct Extent {
    /// An extent of zeros has no part.
    part: Option<usize>,
    offset: u64,
    len: u64,
}

/// Leaves out the pages that only other images use, although the cache's files may hold them.
fn extents(stored: &Stored) -> Vec<Extent> {
    let mut extents = Vec::new();
    let mut end = 0;
    for run in stored.runs() {
        let start = stored.start_of(&run);
        let len = run.bytes.end - run.bytes.start;
        extents.extend(split(None, 0, start - end));
        extents.extend(split(Some(run.part), run.bytes.start, len));
        end = start + len;
    }
    extents.extend(split(None, 0, stored.layout.size() - end));
    extents
}

fn split(part: Option<usize>, offset: u64, len: u64) -> impl Iterator<Item = Extent> {
    (0..len).step_by(MAX_EXTENT_SIZE as usize).map(move |done| Extent {
        part,
        offset: part.map_or(0, |_| offset + done),
        len: (len - done).min(MAX_EXTENT_SIZE),
    })
}

/// QEMU silently skips extents that are RDONLY or ZERO, so all are RW and FLAT. It takes one that
/// follows an empty line twice.
fn descriptor_text(folder: &str, extents: &[Extent]) -> String {
    let line = |extent: &Extent| {
        let name = extent.part.map_or(ZEROS.into(), |part| part.to_string());
        let sectors = extent.len / SECTOR_SIZE;
        let first = extent.offset / SECTOR_SIZE;
        format!("RW {sectors} FLAT \"{folder}/{name}\" {first}\n")
    };
    format!(
        "# Disk DescriptorFile\nversion=1\nCID=fffffffe\nparentCID=ffffffff\n\
         createType=\"twoGbMaxExtentFlat\"\n{}",
        extents.iter().map(line).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_continues_in_its_file_and_zeros_start_over() {
        let list = |part| {
            let extents = split(part, 4096, 2 * MAX_EXTENT_SIZE + 512);
            extents.map(|extent| (extent.offset, extent.len)).collect::<Vec<_>>()
        };
        let max = MAX_EXTENT_SIZE;
        assert_eq!(list(Some(1)), [(4096, max), (4096 + max, max), (4096 + 2 * max, 512)]);
        assert_eq!(list(None), [(0, max), (0, max), (0, 512)]);
    }
}
