//! What `lazuli status` reports. The names of the fields are those of its JSON.

use lazuli_engine::cache::CacheUsage;
use serde::{Deserialize, Serialize};

use crate::Mount;

/// The daemon and all that it serves.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The serving process.
    pub pid: u32,
    /// The process that restarts it, once a mount needs one.
    pub keeper: Option<u32>,
    pub mounts: Vec<MountStatus>,
    pub images: Vec<ImageStatus>,
    pub cache: CacheUsage,
    /// The images that brought the daemon down, and are refused for now.
    pub set_aside: Vec<SetAside>,
}

/// One mount. The cache stores this too, so that a later daemon lists the mount.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MountStatus {
    pub image: String,
    pub digest: String,
    #[serde(flatten)]
    pub mount: Mount,
    /// This is missing where the daemon takes no part in the mount.
    pub traffic: Option<Traffic>,
}

/// What one mount has read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Traffic {
    /// The size of the image's data.
    pub bytes: u64,
    #[serde(flatten)]
    pub counters: Counters,
}

/// An image that is mounted or pulled.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ImageStatus {
    pub image: String,
    pub digest: String,
    pub mounts: u64,
    /// Whether `lazuli pull` keeps it in the cache.
    pub pulled: bool,
    /// These count from the first of the present mounts.
    #[serde(flatten)]
    pub counters: Counters,
    /// Whether the pull secret that came with it was lost in a reboot.
    pub needs_pull: bool,
}

/// The figures that a mount and an image both have.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counters {
    /// This and the next two belong to the image, so all of its mounts report the same.
    pub cached_bytes: u64,
    pub fetched_bytes: u64,
    pub requests: u64,
    /// This and the next two are each mount's own.
    pub reads: u64,
    pub misses: u64,
    pub waited_ms: u64,
}

impl Counters {
    /// Takes one of an image's mounts into the image's figures.
    pub fn add_mount(&mut self, mount: &Self) {
        self.cached_bytes = mount.cached_bytes;
        self.fetched_bytes = self.fetched_bytes.max(mount.fetched_bytes);
        self.requests = self.requests.max(mount.requests);
        self.reads += mount.reads;
        self.misses += mount.misses;
        self.waited_ms += mount.waited_ms;
    }
}

/// An image that the daemon refuses to open.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error(
    "{image} is set aside for another {seconds_left} s, because the daemon crashed or ran out of \
     memory each time that it served this image"
)]
pub struct SetAside {
    pub image: String,
    pub seconds_left: u64,
}
