//! What a program needs of an open image, whether its own engine holds it or a daemon's.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use lazuli_rafs::Trace;
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_registry::Reference;
use serde::{Deserialize, Serialize};

use crate::disk::wire::Purpose;
use crate::{Prefetch, Session};

/// Keeps an image open.
pub trait Holder: Send {
    fn summary(&self) -> &Summary;
    fn pack_contents(&mut self) -> io::Result<Trace>;
    fn pull(&mut self, report: &mut dyn FnMut(Progress)) -> io::Result<Progress>;
    /// A socket on which the engine speaks [`crate::disk::wire`].
    fn link(&mut self, purpose: Purpose) -> io::Result<UnixStream>;
}

/// An image as it was when it was opened.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Summary {
    pub digest: String,
    /// The companion of an ordinary image, by digest.
    #[serde(default)]
    pub companion: Option<Reference>,
    pub config: String,
    pub bootstrap: PathBuf,
    pub blobs: Vec<BlobState>,
    pub pack: Option<PackSummary>,
    /// What the user should know although the image opened.
    pub notices: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BlobState {
    pub id: String,
    pub chunks: usize,
    /// Of the chunks that the image uses.
    pub stored_bytes: u64,
    pub bytes: u64,
    pub cached_bytes: u64,
    /// The cache file, if the kernel may read it directly.
    pub complete: Option<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PackSummary {
    pub digest: String,
    pub stored_bytes: u64,
    pub bytes: u64,
    pub runs: usize,
    /// Whether the daemon fetches it for this mount.
    pub streamed: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Progress {
    pub cached_bytes: u64,
    pub bytes: u64,
    pub fetched_bytes: u64,
    pub done: bool,
}

impl Session {
    pub fn summary(&self, notices: Vec<String>) -> Summary {
        let image = &self.image;
        let blobs = image.blobs.iter().map(|blob| {
            let (cached_bytes, bytes) = blob.cached_bytes();
            BlobState {
                id: blob.digest.to_string(),
                chunks: blob.table.chunks().len(),
                stored_bytes: blob.stored_bytes,
                bytes,
                cached_bytes,
                complete: blob.is_complete().then(|| blob.store.path().into()),
            }
        });
        let pack = image.pack.blob().map(|frames| PackSummary {
            digest: frames.digest.to_string(),
            stored_bytes: image.pack.stored_bytes(),
            bytes: u64::from(frames.pages) * BLOCK_SIZE,
            runs: image.pack.runs().len(),
            streamed: self.handle.request.prefetch != Prefetch::None,
        });
        Summary {
            digest: image.manifest.descriptor.digest().to_string(),
            companion: image.companion.clone(),
            config: String::from_utf8_lossy(&image.config).into_owned(),
            bootstrap: image.bootstrap_path.clone(),
            blobs: blobs.collect(),
            pack,
            notices,
        }
    }

    pub fn pack_contents(&self) -> lazuli_rafs::Result<Trace> {
        Trace::from_runs(&self.image.bootstrap, self.image.pack.runs())
    }
}
