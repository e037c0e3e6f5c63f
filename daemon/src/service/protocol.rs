//! What client and daemon say to each other. A connection opens at most one image, and holds it open.

use std::path::PathBuf;

use lazuli_engine::Summary;
use lazuli_engine::disk::link::Purpose;
use lazuli_registry::Reference;
use serde::{Deserialize, Serialize};

pub use super::images::ImageStatus;
use crate::mount::Transport;
pub use crate::quarantine::SetAside;
pub use crate::transport::fscache::Names;
pub use crate::transport::{Access, View};
use lazuli_engine::OpenRequest;
pub use lazuli_engine::cache::{Entry, Spending, Verdict};

/// Raised with every change to this file. [`Hello`], `Upgrade` and `HandOver` never change.
pub const VERSION: u32 = 2;

/// Each answer is a `Result<T, String>`, with the `T` named here.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// No answer but a refusal: the daemon becomes this binary, and keeps its pid.
    Upgrade(PathBuf),
    /// No answer but a refusal: the daemon exits, and this process gets its keeper on the socket that follows.
    HandOver(u32),
    /// [`Status`].
    Status,
    /// [`Opened`], in the store of the transport that is to serve it.
    Open(Box<OpenRequest>, Transport),
    /// [`Listing`].
    ListCache,
    /// A list of [`Entry`], which were removed.
    PruneCache,
    /// A list of [`Entry`], which were removed with this pulled image.
    RemovePulled(Reference),
    /// [`Verdict`].
    VerifyCache,
    /// `()`. The descriptor of a mounted /dev/fuse follows the request.
    Serve(View),
    /// `()`. A socket follows the request, on which the daemon speaks [`lazuli_engine::disk::link`].
    Link(Purpose),
    /// `()`.
    Mounted(Mount),
    /// `()`.
    Unmounted(PathBuf),
    /// `Progress`, until one is `done`. With `keep`, the image is then safe from eviction.
    Pull { keep: bool },
    /// A `Trace` of what the pack holds.
    PackContents,
    /// A `Trace` of what this connection's mount read, or with `all`, every mount of the image.
    Trace { all: bool },
}

/// The daemon's first words.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub pid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    pub summary: Summary,
    /// How to mount it with fscache, or why it is not in the kernel's store.
    pub fscache: Result<Names, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub path: PathBuf,
    pub transport: Transport,
    /// Why this transport.
    pub reason: String,
    /// `MAJOR:MINOR`, by which the mount is told from a later one at the same path.
    pub device: String,
    /// Whether it is a container's own, in a mount namespace that ends with the connection.
    pub private: bool,
}

/// What the cache holds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// Manifests, configs, tags, traces, logs and temporary files.
    pub other_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The serving process.
    pub pid: u32,
    /// The process that restarts it, once a mount needs one.
    pub keeper: Option<u32>,
    pub mounts: Vec<MountStatus>,
    pub images: Vec<ImageStatus>,
    pub cache: Spending,
    /// The images that brought the daemon down, and are refused for now.
    #[serde(default)]
    pub set_aside: Vec<SetAside>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MountStatus {
    pub image: String,
    pub digest: String,
    #[serde(flatten)]
    pub mount: Mount,
    /// Missing where the daemon takes no part in the mount.
    pub traffic: Option<Traffic>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Traffic {
    pub bytes: u64,
    pub cached_bytes: u64,
    /// These two count for all mounts of the image.
    pub fetched_bytes: u64,
    pub requests: u64,
    pub reads: u64,
    pub misses: u64,
    pub waited_ms: u64,
}
