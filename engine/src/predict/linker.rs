//! Runs ahead of the dynamic loader, which reads one library after another.
//!
//! Reading a header is not a load: ldconfig reads them all. So a header only brings the headers of
//! the libraries that the file needs. The rest follows when one of them is read beyond its header.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use lazuli_usage::Usage;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use super::elf::Elf;
use super::entrypoint::{Entrypoint, script};
use super::{MAX_COMPRESSION, guess, look_up, stored_size};
use crate::fetch::meter::Meter;
use crate::fetch::priority::Priority;
use crate::file_index::FileRead;
use crate::image::Image;

/// How far the kernel reads around a touched page.
const READ_AROUND: u64 = 256 << 10;
const MAX_SIBLINGS: usize = 128;
const MAX_SURVEYED_BLOBS: usize = 16;
/// A sibling's code is fetched if the link carries it in this many round trips.
const SIBLING_CODE_ROUND_TRIPS: u64 = 4;
const MAX_PROGRAMS: usize = 32;
/// The largest real starts load a few hundred libraries.
const MAX_FILES: usize = 1024;

pub struct Linker {
    image: Arc<Image>,
    state: Mutex<State>,
}

/// Files are named by nid.
#[derive(Default)]
struct State {
    files: HashMap<u64, Arc<OnceCell<Option<Arc<Elf>>>>>,
    /// For each file whose header was asked for, the latest file whose opening led to it.
    roots: HashMap<u64, u64>,
    loaded: HashSet<u64>,
    /// The blobs whose large libraries have all been surveyed.
    surveyed_blobs: HashSet<usize>,
}

impl State {
    fn is_full(&self) -> bool {
        self.roots.len().max(self.loaded.len()) >= MAX_FILES
    }

    /// Returns whether the file is new, and there is room for it.
    fn begin_loading(&mut self, nid: u64) -> bool {
        !self.is_full() && self.loaded.insert(nid)
    }
}

impl Linker {
    pub fn new(image: Arc<Image>) -> Arc<Self> {
        Arc::new(Self { image, state: Mutex::default() })
    }

    pub fn observe(self: &Arc<Self>, read: &FileRead) -> Option<BoxFuture<'static, ()>> {
        let nid = read.file.nid;
        let mut state = self.state.lock();
        if state.loaded.contains(&nid) || state.is_full() {
            return None;
        }
        let Some(&root) = state.roots.get(&nid) else {
            state.roots.insert(nid, nid);
            if read.file.usage == Usage::Program {
                return Some(self.clone().load(nid));
            }
            let mut work = vec![self.clone().survey(nid, nid)];
            if read.file.is_large()
                && state.surveyed_blobs.len() < MAX_SURVEYED_BLOBS
                && state.surveyed_blobs.insert(read.file.blob)
            {
                work.push(self.clone().survey_siblings(read.file.blob).boxed());
            }
            return Some(join_all(work).map(drop).boxed());
        };
        let elf = state.files.get(&nid)?.get()?.as_ref()?;
        let explains = |range: &Range<u64>| {
            range.start < read.bytes.end + READ_AROUND
                && read.bytes.start < range.end.saturating_add(READ_AROUND)
        };
        let is_load = !elf.surveyed.iter().any(explains);
        is_load
            .then(|| join_all([self.clone().load(nid), self.clone().load(root)]).map(drop).boxed())
    }

    pub fn has_loaded(&self, nid: u64) -> bool {
        self.state.lock().loaded.contains(&nid)
    }

    /// Whether a read says nothing beyond what the file's headers do.
    pub fn foresees(&self, read: &FileRead) -> bool {
        let state = self.state.lock();
        let elf = state.files.get(&read.file.nid).and_then(|cell| cell.get()?.as_ref());
        elf.is_some_and(|elf| elf.is_loaders(read.bytes.start.midpoint(read.bytes.end)))
    }

    /// Loads what the image's command names, then what the scripts among that name.
    pub async fn load_entrypoint(self: Arc<Self>) {
        let Some(entrypoint) = Entrypoint::of(&self.image) else { return };
        let mut texts = vec![entrypoint.command.clone()];
        let mut seen = HashSet::new();
        let mut loads = JoinSet::new();
        while !texts.is_empty() {
            let mut programs = Vec::new();
            for text in &texts {
                programs.extend(entrypoint.programs(&self.image, text).await);
            }
            programs.retain(|&nid| seen.len() < MAX_PROGRAMS && seen.insert(nid));
            loads.extend(
                programs.iter().map(|&nid| self.image.prediction.meter(self.clone().load(nid))),
            );
            let scripts = join_all(programs.iter().map(|&nid| script(&self.image, nid))).await;
            texts = scripts.into_iter().flatten().collect();
        }
        loads.join_all().await;
    }

    /// Gives `None` for any other kind of file.
    async fn elf(&self, nid: u64) -> Option<Arc<Elf>> {
        let cell = self.state.lock().files.entry(nid).or_default().clone();
        let survey = async || Elf::survey(&self.image, nid, Priority::Startup).await.map(Arc::new);
        cell.get_or_init(survey).await.clone()
    }

    async fn needed(&self, elf: &Elf) -> Vec<u64> {
        let names = elf.needed(&self.image, Priority::Startup).await;
        self.image.index_files().await;
        let mut libraries = Vec::new();
        for name in &names {
            let path = match name.first() {
                Some(b'/') => Some(name.as_slice()),
                _ => self.image.files().library(name, elf.nid),
            };
            if let Some(path) = path {
                libraries.extend(look_up(&self.image, path).await.map(|file| file.nid));
            }
        }
        libraries
    }

    /// Fetches all of a file if that costs less than one more miss would.
    fn fetch_if_small(&self, nid: u64) -> impl Future<Output = ()> + use<> {
        let affordable = self.image.fetcher.share.measure(Meter::round_trip_bytes);
        let size = self.image.bootstrap.inode(nid).map_or(0, |file| file.size);
        let whole = (size / MAX_COMPRESSION <= affordable).then_some(0..size);
        let spans = Some(self.image.missing_spans(nid, whole));
        let spans = spans.filter(|spans| stored_size(spans) <= affordable);
        guess(&self.image, spans.unwrap_or_default(), Priority::Likely)
    }

    /// Separate tasks, so that a long chain of libraries does not nest on the stack.
    async fn in_parallel(&self, work: impl Iterator<Item = BoxFuture<'static, ()>>) {
        let tasks: JoinSet<()> = work.map(|work| self.image.prediction.meter(work)).collect();
        tasks.join_all().await;
    }

    /// Fetches the headers of a file and of all that it needs.
    fn survey(self: Arc<Self>, nid: u64, root: u64) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let closure = async {
                let Some(elf) = self.elf(nid).await else { return };
                let mut needed = self.needed(&elf).await;
                {
                    let mut state = self.state.lock();
                    needed.retain(|library| {
                        !state.is_full()
                            && !state.loaded.contains(library)
                            && state.roots.insert(*library, root) != Some(root)
                    });
                }
                self.in_parallel(
                    needed.into_iter().map(|library| self.clone().survey(library, root)),
                )
                .await;
            };
            tokio::join!(closure, self.fetch_if_small(nid));
        })
    }

    /// A program that opens a large library by itself mostly goes on to others that came with them.
    async fn survey_siblings(self: Arc<Self>, blob: usize) {
        let files = self.image.files();
        let siblings =
            files.large_libraries().iter().filter(|file| file.blob == blob).take(MAX_SIBLINGS);
        self.in_parallel(siblings.map(|file| prepare(self.image.clone(), file.nid).boxed())).await;
    }

    /// Fetches what loading a file reads, of it and of all that it needs.
    fn load(self: Arc<Self>, nid: u64) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let is_new = self.state.lock().begin_loading(nid);
            if is_new {
                self.fetch_loaded(nid).await;
            }
        })
    }

    fn fetch_loaded(self: Arc<Self>, nid: u64) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let large = async {
                let Some(elf) = self.elf(nid).await else { return };
                let image = &self.image;
                let certain =
                    guess(image, image.missing_spans(nid, elf.loader_ranges()), Priority::Likely);
                // Constructors alone call code all over a library.
                let code =
                    guess(image, image.missing_spans(nid, elf.code_ranges()), Priority::Nearby);
                let relocated = async {
                    guess(
                        image,
                        image.missing_spans(nid, elf.relocation_ranges(image).await),
                        Priority::Likely,
                    )
                    .await;
                };
                let needed = async {
                    let mut needed = self.needed(&elf).await;
                    needed.retain(|&library| self.state.lock().begin_loading(library));
                    let loads =
                        needed.into_iter().map(|library| self.clone().fetch_loaded(library));
                    self.in_parallel(loads).await;
                };
                tokio::join!(biased; relocated, certain, code, needed);
            };
            tokio::join!(self.fetch_if_small(nid), large);
        })
    }
}

/// Gets ready for a library that may never be loaded. No real load waits for these requests.
async fn prepare(image: Arc<Image>, nid: u64) {
    let Some(elf) = Elf::survey(&image, nid, Priority::Likely).await else { return };
    elf.needed(&image, Priority::Likely).await;
    guess(&image, image.missing_spans(nid, elf.loader_ranges()), Priority::Speculative).await;
    let code = image.missing_spans(nid, elf.code_ranges());
    if stored_size(&code)
        <= image.fetcher.share.measure(Meter::round_trip_bytes) * SIBLING_CODE_ROUND_TRIPS
    {
        guess(&image, code, Priority::Speculative).await;
    }
}
