//! Lazuli's own store of a blob: a sparse file, and two records of which pages it holds.
//!
//! `NAME.state` lists the synced pages as a bitmap, followed by the claims on them.
//! `NAME.journal` lists the chunks that were written since.
//!
//! A hole reads as zeros. So the data file keeps its full length from its creation on, and one
//! that has any other length was cut by somebody else. It is then replaced, and never written again.
//! So is one whose state was damaged, because nothing says any more what its pages hold.
//!
//! Locks are taken in this order: `syncing`, `data`, `claims`.

use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use lazuli_rafs::{Chunk, ChunkTable};
use parking_lot::{Mutex, RwLock};
use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

use super::claims::{self, Claim, RecordedClaims};
use super::journal::{self, Journal};
use super::store::{DataFile, Medium};
use super::{PageSet, sealed};

/// A journal is kept in memory too, so one of this many chunks is synced at once.
const MAX_JOURNAL_CLAIMS: usize = 1 << 17;

#[derive(Debug)]
pub struct SparseFile {
    path: PathBuf,
    pages: u32,
    /// Pages that were checked and written.
    ready: PageSet,
    /// Locked for writing only while a cut file is replaced.
    data: RwLock<Arc<DataFile>>,
    claims: Mutex<Claims>,
    syncing: Mutex<()>,
    is_state_lost: AtomicBool,
}

/// What a newly opened image must agree with, besides the state file.
#[derive(Debug)]
struct Claims {
    journal: Journal,
    /// The tables of open images, which may yet write their chunks.
    open: Vec<Weak<ChunkTable>>,
    /// Whether the state file lists pages that were discarded.
    is_state_stale: bool,
}

fn state_path(path: &Path) -> PathBuf {
    path.with_added_extension("state")
}

/// The files that belong to the data file at `path`.
pub fn records_of(path: &Path) -> [PathBuf; 2] {
    [state_path(path), journal::path_for(path)]
}

impl SparseFile {
    /// Believes only what a whole state file and this boot's journal list.
    pub fn open(path: &Path, pages: u32) -> io::Result<Self> {
        let data = reopen(path, pages).map_or_else(|| create(path, pages), Ok)?;
        let ready = PageSet::new(pages);
        ready.replace(data.durable.words());
        let journal = Journal::open(path, pages);
        for claim in &journal.claims {
            ready.insert(claim.pages());
        }
        let claims = Claims { journal, open: Vec::new(), is_state_stale: false };
        Ok(Self {
            path: path.into(),
            pages,
            ready,
            data: RwLock::new(data.into()),
            claims: Mutex::new(claims),
            syncing: Mutex::new(()),
            is_state_lost: AtomicBool::new(false),
        })
    }

    /// Makes sure that neither `data` nor its state was cut.
    fn check_whole(&self, data: &DataFile) -> io::Result<()> {
        if has_pages(&data.file, self.pages) && !self.is_state_lost.load(Relaxed) {
            return Ok(());
        }
        Err(io::Error::other(format!("{} or its state was cut short", self.path.display())))
    }

    /// Reads the claims on the durable pages.
    fn synced_claims(&self, data: &DataFile) -> io::Result<RecordedClaims> {
        if data.durable.is_empty() {
            return Ok(RecordedClaims::default());
        }
        let state = sealed::try_read(&state_path(&self.path))?;
        let Some((_, claims)) = state.as_ref().and_then(|state| split_state(state, self.pages))
        else {
            self.is_state_lost.store(true, Relaxed);
            return Err(io::Error::other("its state file is damaged"));
        };
        Ok(claims)
    }

    fn write_state(&self, data: &DataFile, new: Vec<Claim>) -> io::Result<()> {
        let synced = self.synced_claims(data)?;
        let durable = PageSet::new(self.pages);
        durable.replace(data.durable.words());
        for claim in &new {
            durable.insert(claim.pages());
        }
        sealed::write(&state_path(&self.path), true, |writer| {
            claims::write(durable.words().map(U64::new), &mut *writer)?;
            claims::write(claims::merge(synced.iter(), claims::sorted(new).into_iter()), writer)
        })?;
        data.durable.replace(durable.words());
        Ok(())
    }

    fn try_admit(&self, table: &Arc<ChunkTable>) -> io::Result<bool> {
        self.replace_if_cut();
        let data = self.data.read();
        let mut known = self.claims.lock();
        known.open.retain(|other| other.strong_count() > 0);
        let new = || claims::of_table(table);
        let unsynced = claims::sorted(known.journal.claims.clone());
        let mut open = known.open.iter().filter_map(Weak::upgrade);
        let agrees = claims::agree(self.synced_claims(&data)?.iter(), new())
            && claims::agree(unsynced.into_iter(), new())
            && open.all(|other| claims::agree(claims::of_table(&other), new()));
        if agrees {
            known.open.push(Arc::downgrade(table));
        }
        Ok(agrees)
    }
}

impl Medium for SparseFile {
    fn ready(&self) -> &PageSet {
        &self.ready
    }

    fn admit(&self, table: &Arc<ChunkTable>) -> io::Result<bool> {
        // The first try may find the state damaged, and the second then replaces the file.
        self.try_admit(table).or_else(|_| self.try_admit(table))
    }

    fn write(&self, chunk: &Chunk, bytes: &[u8], _may_be_read_back: bool) -> io::Result<()> {
        let data = self.data.read();
        self.check_whole(&data)?;
        // Whole pages, so that the kernel need not read the last one first.
        let padding = bytes.len().next_multiple_of(BLOCK_SIZE as usize) - bytes.len();
        let padding = &[0; BLOCK_SIZE as usize][..padding];
        let offset = u64::from(chunk.page) * BLOCK_SIZE;
        let parts = [IoSlice::new(bytes), IoSlice::new(padding)];
        if rustix::io::pwritev(&data.file, &parts, offset) != Ok(bytes.len() + padding.len()) {
            data.file.write_all_at(&[bytes, padding].concat(), offset)?;
        }
        let mut known = self.claims.lock();
        known.journal.claims.push(Claim::of(chunk));
        self.ready.insert(chunk.pages());
        Ok(())
    }

    fn commit(&self) {
        let mut known = self.claims.lock();
        // What the journal lacks is fetched again, and the regular sync reports a failing disk.
        _ = known.journal.save();
        let is_long = known.journal.claims.len() >= MAX_JOURNAL_CLAIMS;
        drop(known);
        if is_long && !self.syncing.is_locked() {
            _ = self.sync();
        }
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let data = self.data.read();
        let pages = (offset / BLOCK_SIZE) as u32..blocks(offset + buffer.len() as u64) as u32;
        // The file may have been replaced since the caller found these pages ready.
        if !self.ready.contains(pages) {
            return Err(io::Error::other(format!("{} lost these pages", self.path.display())));
        }
        data.file.read_exact_at(buffer, offset)?;
        self.check_whole(&data)
    }

    fn replace_if_cut(&self) {
        if self.check_whole(&self.data.read()).is_ok() {
            return;
        }
        let _syncing = self.syncing.lock();
        let mut data = self.data.write();
        let Err(cause) = self.check_whole(&data) else { return };
        self.ready.remove(0..self.pages);
        data.durable.remove(0..self.pages);
        let Ok(new) = create(&self.path, self.pages) else { return };
        tracing::warn!("{cause}, so its content is fetched again");
        *data = new.into();
        self.is_state_lost.store(false, Relaxed);
        self.claims.lock().journal = Journal::open(&self.path, self.pages);
    }

    fn stored_claims(&self) -> io::Result<Vec<Claim>> {
        let data = self.data.read();
        let known = self.claims.lock();
        let synced = self.synced_claims(&data)?;
        let all = synced.iter().chain(known.journal.claims.iter().copied());
        Ok(all.filter(|claim| self.ready.contains(claim.pages())).collect())
    }

    fn discard(&self, pages: Range<u32>) {
        let _syncing = self.syncing.lock();
        self.ready.remove(pages.clone());
        self.data.read().durable.remove(pages.clone());
        let mut known = self.claims.lock();
        let mut kept = std::mem::take(&mut known.journal.claims);
        kept.retain(|claim| claim.pages() != pages);
        known.journal.replace(kept);
        known.is_state_stale = true;
    }

    fn is_dirty(&self) -> bool {
        let known = self.claims.lock();
        known.is_state_stale || !known.journal.claims.is_empty()
    }

    /// Syncs the data, and only then records it.
    fn sync(&self) -> io::Result<()> {
        self.replace_if_cut();
        let _syncing = self.syncing.lock();
        if !self.is_dirty() {
            return Ok(());
        }
        let data = self.data.read().clone();
        let new = self.claims.lock().journal.claims.clone();
        if let Err(error) = data.file.sync_data() {
            // The kernel may drop pages that it could not write, and they would read as zeros.
            let mut known = self.claims.lock();
            self.ready.replace(data.durable.words());
            known.journal.replace(Vec::new());
            return Err(error);
        }
        let count = new.len();
        self.write_state(&data, new)?;
        let mut known = self.claims.lock();
        let later = known.journal.claims.split_off(count);
        known.journal.replace(later);
        known.is_state_stale = false;
        Ok(())
    }

    fn data_file(&self) -> Option<Arc<DataFile>> {
        self.replace_if_cut();
        Some(self.data.read().clone())
    }
}

fn has_pages(file: &File, pages: u32) -> bool {
    let size = u64::from(pages) * BLOCK_SIZE;
    rustix::fs::fstat(file).is_ok_and(|stat| stat.st_size.cast_unsigned() == size)
}

/// Gives `None` if the data file or its state is damaged. One that was never synced has no state.
fn reopen(path: &Path, pages: u32) -> Option<DataFile> {
    let file = File::options().read(true).write(true).open(path).ok()?;
    if !has_pages(&file, pages) {
        return None;
    }
    let data = DataFile { file, durable: PageSet::new(pages) };
    if !state_path(path).exists() {
        let has_journal = !Journal::open(path, pages).claims.is_empty();
        return has_journal.then_some(data);
    }
    let state = sealed::read(&state_path(path))?;
    let (bitmap, _) = split_state(&state, pages)?;
    data.durable.replace(bitmap.iter().map(|word| word.get()));
    Some(data)
}

fn split_state(state: &Bytes, pages: u32) -> Option<(&[U64], RecordedClaims)> {
    let words = pages.div_ceil(64) as usize;
    let (bitmap, _) = <[U64]>::ref_from_prefix_with_elems(state, words).ok()?;
    Some((bitmap, RecordedClaims::parse(state.slice(size_of_val(bitmap)..))?))
}

/// Unlinks the file and its records.
pub fn remove(path: &Path) -> io::Result<()> {
    _ = fs::remove_file(journal::path_for(path));
    if let (Ok(()), Some(folder)) = (fs::remove_file(state_path(path)), path.parent()) {
        // After a power loss, the old state must not come back to describe a new file.
        File::open(folder)?.sync_all()?;
    }
    fs::remove_file(path)
}

/// Makes a new file rather than emptying the old one, which a kernel may be reading directly.
fn create(path: &Path, pages: u32) -> io::Result<DataFile> {
    match remove(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.set_len(u64::from(pages) * BLOCK_SIZE)?;
    Ok(DataFile { file, durable: PageSet::new(pages) })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use lazuli_rafs::Frame;
    use lazuli_rafs::codec::Compressor;

    use super::*;

    const PAGES: u32 = 4;

    fn write(file: &SparseFile, page: u32, bytes: &[u8]) -> io::Result<()> {
        let size = bytes.len() as u32;
        let frame = Frame {
            offset: 0,
            stored_size: size,
            decoded_size: size,
            compressor: Compressor::None,
            checkpoint: Default::default(),
        };
        let chunk = Chunk { page, size, index: 0, frame, offset_in_frame: 0, digest: [1; 32] };
        file.write(&chunk, bytes, true).map(|()| file.commit())
    }

    fn with_a_synced_and_an_unsynced_page(path: &Path) -> SparseFile {
        let file = SparseFile::open(path, PAGES).unwrap();
        write(&file, 1, b"synced").unwrap();
        file.sync().unwrap();
        write(&file, 2, b"not synced").unwrap();
        assert!(file.ready.contains(1..3));
        file
    }

    fn ready_after_reopening(path: &Path) -> Vec<u32> {
        let file = SparseFile::open(path, PAGES).unwrap();
        (0..PAGES).filter(|&page| file.ready.contains(page..page + 1)).collect()
    }

    fn open_for_writing(path: &Path) -> File {
        File::options().write(true).open(path).unwrap()
    }

    #[test]
    fn unsynced_pages_outlive_the_process_but_not_the_boot() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("blob");
        with_a_synced_and_an_unsynced_page(&path);
        assert_eq!(ready_after_reopening(&path), [1, 2]);
        open_for_writing(&journal::path_for(&path)).write_all(b"another boot").unwrap();
        assert_eq!(ready_after_reopening(&path), [1]);
        assert_eq!(&fs::read(&path).unwrap()[4096..4104], b"synced\0\0");
    }

    #[test]
    fn damage_to_the_data_or_its_state_empties_the_store() {
        let damages: [fn(&Path); 4] = [
            |path| fs::remove_file(path).unwrap(),
            |path| open_for_writing(path).set_len(5000).unwrap(),
            |path| fs::write(state_path(path), b"").unwrap(),
            |path| open_for_writing(&state_path(path)).write_all(&[0xF]).unwrap(),
        ];
        for damage in damages {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("blob");
            with_a_synced_and_an_unsynced_page(&path);
            damage(&path);
            for _reopening in 0..2 {
                assert_eq!(ready_after_reopening(&path), [0u32; 0]);
            }
        }
    }

    #[test]
    fn a_state_that_is_cut_while_it_is_open_empties_the_store() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("blob");
        let file = with_a_synced_and_an_unsynced_page(&path);
        open_for_writing(&state_path(&path)).set_len(0).unwrap();
        assert!(file.sync().is_err());
        file.sync().unwrap();
        assert!(file.ready.is_empty());
        write(&file, 3, b"last").unwrap();
        file.sync().unwrap();
        assert_eq!(ready_after_reopening(&path), [3]);
    }

    #[test]
    fn the_state_of_a_huge_and_empty_blob_takes_little_room() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("blob");
        let file = SparseFile::open(&path, 1 << 26).unwrap();
        write(&file, 1, b"all there is").unwrap();
        file.sync().unwrap();
        assert!(state_path(&path).metadata().unwrap().blocks() * 512 < 1 << 20);
        assert_eq!(SparseFile::open(&path, 1 << 26).unwrap().ready.count(), 1);
    }

    #[test]
    fn a_file_that_is_cut_while_it_is_open_is_neither_read_nor_grown() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("blob");
        let file = with_a_synced_and_an_unsynced_page(&path);
        let old = file.data_file().unwrap();
        open_for_writing(&path).set_len(4099).unwrap();
        assert!(write(&file, 3, b"last").is_err());
        assert!(file.read_exact_at(&mut [0; 2], 4096).is_err());

        file.replace_if_cut();
        write(&file, 3, b"last").unwrap();
        assert!(file.read_exact_at(&mut [0; 6], 4096).is_err());
        assert_eq!((old.file.metadata().unwrap().len(), old.durable.count()), (4099, 0));
        assert_eq!(ready_after_reopening(&path), [3]);
    }
}
