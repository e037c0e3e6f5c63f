//! The `[snapshotter]` table of the daemon's configuration.

use std::path::PathBuf;

use lazuli_engine::{CompanionPrefix, Prefetch};
use lazuli_protocol::Transport;
use serde::{Deserialize, Serialize};

/// Every key is optional. Without a `socket` there is no snapshotter.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub socket: Option<PathBuf>,
    pub root: Option<PathBuf>,
    pub transport: Transport,
    pub prefetch: Prefetch,
    /// Where ordinary images have their companions. Without it, containerd unpacks them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub companions: Option<CompanionPrefix>,
    /// The names in containerd's `proxy_plugins` under which images are served as disks.
    pub kata_plugins: Vec<String>,
    pub image_service: Option<PathBuf>,
    pub containerd: Option<PathBuf>,
}
