//! What client and daemon say to each other. A connection opens at most one image, and holds it open.

use std::path::PathBuf;

use lazuli_engine::cache::CacheEntry;
use lazuli_engine::disk::wire::Purpose;
use lazuli_engine::{OpenRequest, Summary};
use lazuli_registry::Reference;
use serde::{Deserialize, Serialize};

/// This is raised with every change to a message. [`Hello`], `Upgrade` and `HandOver` never change.
pub const VERSION: u32 = 3;

/// What a client asks. Each answer is an [`crate::Answer`] of the type that is named here.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Makes the daemon become this binary under the same pid. Only a refusal is answered.
    Upgrade(PathBuf),
    /// Makes the daemon exit, and gives this process its keeper on the socket that follows. Only a
    /// refusal is answered.
    HandOver(u32),
    /// Gives a [`crate::Status`].
    Status,
    /// Opens an image in the store of the transport that is to serve it. Gives [`Opened`].
    Open(Box<OpenRequest>, Transport),
    /// Gives a [`Listing`].
    ListCache,
    /// Removes what is not in use, and gives a list of that.
    PruneCache,
    /// Stops keeping a pulled image, and gives a list of what was removed with it.
    RemovePulled(Reference),
    /// Gives a [`lazuli_engine::cache::Verdict`].
    VerifyCache,
    /// Serves the mounted /dev/fuse whose descriptor follows the request. Gives `()`.
    Serve(View),
    /// Speaks [`lazuli_engine::disk::wire`] on the socket that follows the request. Gives `()`.
    ServeDisk(Purpose),
    /// Lists a mount of the open image. Gives `()`.
    Mounted(Mount),
    /// Stops listing the mount at this path. Gives `()`.
    Unmounted(PathBuf),
    /// Gives `Progress` until one is `done`. With `keep`, the image is then safe from eviction.
    Pull { keep: bool },
    /// Gives a `Trace` of what the pack holds.
    PackContents,
    /// Gives a `Trace` of what this connection's mount read, or with `all`, every mount of the
    /// image.
    Trace { all: bool },
}

/// The daemon sends this first on each connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub pid: u32,
}

/// The answer to [`Request::Open`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    pub summary: Summary,
    /// How to mount it with fscache, or why it is not in the kernel's store.
    pub fscache: Result<FscacheNames, String>,
}

/// A mount as its maker describes it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub path: PathBuf,
    pub transport: Transport,
    /// This says why the transport was chosen.
    pub reason: String,
    /// `MAJOR:MINOR`, by which the mount is told from a later one at the same path.
    pub device: String,
    /// Whether it is a container's own, in a mount namespace that ends with the connection.
    pub private: bool,
}

/// What the cache holds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<CacheEntry>,
    /// Manifests, configs, tags, traces, logs and temporary files.
    pub other_bytes: u64,
}

/// How the kernel gets an image's files.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// The first of the others that works here
    #[default]
    Auto,
    /// The kernel's EROFS over its own cache, fscache
    Fscache,
    /// The kernel's EROFS over served blob files
    Erofs,
    /// FUSE, which needs no root
    Fuse,
    /// A disk over vhost-user, which only a guest mounts
    #[value(skip)]
    Blk,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a FUSE connection shows.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum View {
    /// One file for each uncompressed blob, named by its index, for the kernel's EROFS to read.
    BlobFiles,
    /// The image's tree.
    Tree,
    /// The flat disk, as the root.
    Disk(Access),
}

/// Who may read a lazy disk's file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

/// The options of a mount over fscache.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FscacheNames {
    pub domain: String,
    pub fsid: String,
}
