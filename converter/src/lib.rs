//! Turns OCI images and folders into RAFS v6 images, checks those, and turns them back.
//! Also gives ordinary images their companions.
//!
//! The result depends on the source's content and on the options alone. The destination's tag
//! moves last, and only if everything else has succeeded.

mod archive;
mod base;
mod beside;
mod check;
mod companion;
mod compare;
mod converted;
mod error;
mod export;
mod image;
mod index;
mod layers;
mod lowest;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod malloc;
mod manifest;
mod optimized;
mod ordinary;
mod pack;
mod pipe;
mod records;
mod report;
mod signatures;
mod source;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub use lazuli_image::{CompanionFinder, CompanionPrefix};
use lazuli_registry::oci::Platform;
use lazuli_registry::{Document, Repository, host_platform};
use parking_lot::Mutex;

pub use crate::check::{Checked, check};
pub use crate::companion::{
    CompanionReport, IndexOptions, IndexOutcome, Indexed, IndexedImage, index,
};
pub use crate::compare::Difference;
use crate::converted::Converted;
pub use crate::error::{Error, NotAnImage};
pub use crate::export::{Exported, ExportedImage, export};
pub use crate::lowest::convert_lowest_layers;
pub use crate::optimized::{PackReport, add_pack, add_pack_to_companion};
pub use crate::pack::{Frames, arrange};
pub use crate::report::{BlobReport, ImageReport, LayerReport, Progress, Report, Skipped, Stale};
use crate::source::SourceImage;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub builder: lazuli_builder::Options,
    /// The platforms to convert, or all if empty. A folder is labelled with the first.
    pub platforms: Vec<Platform>,
    /// Writes OCI media types even where the source has Docker's.
    pub oci: bool,
    /// Leaves file data in the source's gzip layers.
    pub index_only: bool,
    pub publish: Publish,
    /// A converted image whose chunks are not stored again.
    pub base: Option<Repository>,
    /// Repositories besides the destination whose records of converted layers are trusted.
    pub reuse_from: Vec<Repository>,
    /// Neither reads nor writes such records.
    pub no_reuse: bool,
    /// Reads no such records, but writes them.
    pub reread: bool,
}

/// What the destination names in the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Publish {
    #[default]
    Alone,
    /// An index of the original and the converted images.
    Merged,
    /// The original, of which the converted images are referrers.
    Referrer,
}

/// What all the steps of one run share.
#[derive(Clone, Copy)]
struct Job<'a> {
    destination: &'a Repository,
    options: &'a Options,
    progress: &'a (dyn Fn(Progress) + Sync),
    tally: &'a Tally,
    /// The images in the options' base.
    bases: &'a [Converted],
    purpose: Purpose,
}

/// What a run makes of the layers that it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Image,
    Companion,
    /// Only a tree to compare with, so nothing is compressed or stored.
    Comparison,
}

#[derive(Default)]
struct Tally {
    downloaded: AtomicU64,
    uploaded: AtomicU64,
    notices: Mutex<Vec<String>>,
    /// This is held while the config that all records share is stored.
    empty_config: tokio::sync::Mutex<()>,
}

impl Tally {
    fn downloaded(&self) -> u64 {
        self.downloaded.load(Ordering::Relaxed)
    }

    fn uploaded(&self) -> u64 {
        self.uploaded.load(Ordering::Relaxed)
    }
}

/// Converts a manifest to a manifest, or an index to an index.
pub async fn convert(
    source: &Repository,
    destination: &Repository,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Report, Error> {
    let started = Instant::now();
    let tally = &Tally::default();
    if options.publish == Publish::Referrer && destination.is_local() {
        return Err(Error::LocalReferrer);
    }
    let bases = &bases(options).await?;
    let job = Job { destination, options, progress, tally, bases, purpose: Purpose::Image };
    let root = source.resolve().await?;
    let mut walk = index::Walk::new(job, source);
    let converted = walk.convert_root(&root).await?;
    let mut subjects = vec![root.descriptor.digest().clone()];
    subjects.extend(walk.pairs.iter().map(|pair| pair.original.digest().clone()));
    subjects.dedup();
    walk.stale.extend(job.stale(source, subjects).await);
    let (document, skipped) = match options.publish {
        Publish::Alone => (converted, walk.skipped),
        Publish::Merged => (job.merge(source, &root, &walk.pairs).await?, Vec::new()),
        Publish::Referrer => {
            job.attach(source, &root, &walk.pairs).await?;
            (root, Vec::new())
        }
    };
    Ok(Report { skipped, stale: walk.stale, ..job.publish(&document, walk.images, started).await? })
}

/// Makes an image whose only content is `folder`.
pub async fn build(
    folder: &Path,
    destination: &Repository,
    options: &Options,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Report, Error> {
    let started = Instant::now();
    let tally = &Tally::default();
    let bases = &bases(options).await?;
    let job = Job { destination, options, progress, tally, bases, purpose: Purpose::Image };
    let platform = options.platforms.first().cloned().unwrap_or_else(host_platform);
    let base = job.base(&platform).await?;
    let built = job.build_folder(folder, base.as_ref()).await?;
    let blank = SourceImage::blank(platform);
    let (document, image) = job.assemble(destination, blank, built, base.as_ref(), started).await?;
    job.publish(&document, vec![image], started).await
}

async fn bases(options: &Options) -> Result<Vec<Converted>, Error> {
    let Some(base) = &options.base else { return Ok(Vec::new()) };
    let find = async { Converted::find(base, &base.resolve().await?, &[]).await };
    find.await.map_err(Error::in_base)
}

impl Job<'_> {
    async fn publish(
        self,
        document: &Document,
        images: Vec<ImageReport>,
        started: Instant,
    ) -> Result<Report, Error> {
        self.destination.put_tag(document).await?;
        Ok(Report {
            digest: document.descriptor.digest().clone(),
            images,
            skipped: Vec::new(),
            stale: Vec::new(),
            notices: self.tally.notices.lock().clone(),
            downloaded: self.tally.downloaded(),
            uploaded: self.tally.uploaded(),
            seconds: started.elapsed().as_secs_f64(),
        })
    }

    fn count(self, event: Progress) {
        match event {
            Progress::Downloaded(bytes) => {
                self.tally.downloaded.fetch_add(bytes, Ordering::Relaxed)
            }
            Progress::Uploaded(bytes) => self.tally.uploaded.fetch_add(bytes, Ordering::Relaxed),
            Progress::Expected(_) | Progress::Reused(_) => 0,
        };
        (self.progress)(event);
    }

    /// Says something that is no failure, once.
    fn notice(self, text: String) {
        let mut notices = self.tally.notices.lock();
        if !notices.contains(&text) {
            notices.push(text);
        }
    }
}

/// Gives each item a thread, and returns the results in order.
fn in_parallel<I: Send, T: Send>(
    items: impl Iterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await?
}
