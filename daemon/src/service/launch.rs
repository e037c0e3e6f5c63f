//! How the first of a line of daemons was started, which its successors keep to.

use std::io;

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::keeper::{Keeper, Kept};

/// The keeper holds the launch under this name.
const NAME: &str = "launch";
/// This is the version of all that the keeper holds: its names, its notes and the FUSE journal.
const FORMAT: u64 = 1;

/// The keeper holds this, so that each successor has the same configuration.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    format: u64,
    snapshots_format: u64,
    pub config: Config,
    /// Whether it serves until a signal, rather than until its last client and mount.
    pub stays: bool,
    /// The process that somebody waits for, if any. It keeps its pid through an upgrade.
    foreground: Option<u32>,
    pub uses_systemd: bool,
}

impl Launch {
    /// The launch of a daemon that a command has started.
    pub fn on_demand(config: Config) -> Self {
        let format = FORMAT;
        let snapshots_format = lazuli_snapshotter::FORMAT;
        Self {
            format,
            snapshots_format,
            config,
            stays: false,
            foreground: None,
            uses_systemd: false,
        }
    }

    /// The launch of `lazuli daemon` in this process.
    pub fn in_foreground(config: Config, uses_systemd: bool) -> Self {
        let foreground = Some(std::process::id());
        Self { stays: true, foreground, uses_systemd, ..Self::on_demand(config) }
    }

    /// The launch of the daemon that serves the remaining mounts when the foreground daemon is
    /// stopped.
    pub fn in_background(&self) -> Self {
        let Config { cache, log, .. } = self.config.clone();
        Self::on_demand(Config { cache, log, ..Config::default() })
    }

    /// Whether this very process is the one that somebody waits for.
    pub fn is_in_foreground(&self) -> bool {
        self.foreground == Some(std::process::id())
    }

    /// Refuses the state of a version that this one cannot continue from.
    pub fn check(self) -> io::Result<Self> {
        match (self.format, self.snapshots_format) {
            (FORMAT, lazuli_snapshotter::FORMAT) => Ok(self),
            _ => Err(io::Error::other("the running daemon's state has a newer format")),
        }
    }

    /// The predecessor's launch, if there was one.
    pub fn kept_by(keeper: &Keeper) -> Option<io::Result<Self>> {
        keeper.get(NAME).map(|kept| kept.open().and_then(|([], launch): (_, Self)| launch.check()))
    }

    /// Makes this the launch of every later daemon.
    pub fn give_to(&self, keeper: &Keeper) {
        keeper.keep(NAME, Kept::new([], self));
    }
}
