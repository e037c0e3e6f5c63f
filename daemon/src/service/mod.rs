//! The daemon's life, and its answers to clients.

mod claim;
mod connection;
mod descriptors;
mod images;
mod launch;
mod metrics;
mod mounts;
mod reopen;
mod server;
mod snapshots;
mod succession;

use std::io;
use std::path::PathBuf;

pub(crate) use self::mounts::Mounts;
pub(crate) use self::server::Daemon;
pub use self::server::{Role, serve};

/// Why the daemon cannot start, or refuses a request.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(String),
    #[error("lost the connection to the other process")]
    Connection(#[from] io::Error),
    #[error("cannot start a daemon for {}", .0.display())]
    Start(PathBuf, #[source] io::Error),
    #[error("another daemon is using {}; stop it, or choose another --cache", .0.display())]
    Busy(PathBuf),
    #[error("the daemon carries on as it was, because {} cannot take over", .0.display())]
    Upgrade(PathBuf, #[source] io::Error),
    #[error("cannot use the fscache transport: {0}")]
    Fscache(String),
    #[error(
        "the daemon has {open} of its {limit} file descriptors open, and keeps the rest for reads \
         and restarts; unmount something, or restart it with a higher `ulimit -n` or LimitNOFILE"
    )]
    Descriptors { open: u64, limit: u64 },
    #[error(transparent)]
    SetAside(#[from] lazuli_protocol::SetAside),
    #[error(transparent)]
    Cache(#[from] lazuli_engine::cache::Error),
    #[error(transparent)]
    Engine(#[from] lazuli_engine::Error),
    #[error(transparent)]
    Format(#[from] lazuli_rafs::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
