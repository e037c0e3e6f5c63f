//! The daemon that owns a cache folder, and the client through which commands reach it.

mod claim;
mod client;
mod connection;
mod descriptors;
mod images;
mod launch;
mod metrics;
mod mounts;
mod open_image;
pub mod protocol;
mod reopen;
mod server;
mod succession;

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

pub use self::client::Client;
pub(crate) use self::mounts::Mounts;
pub use self::open_image::OpenImage;
pub(crate) use self::server::Daemon;
pub use self::server::{Role, serve};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What the daemon said.
    #[error("{0}")]
    Refused(String),
    #[error("lost the connection to the daemon; its log is daemon.log in the cache folder")]
    Connection(#[from] io::Error),
    #[error("cannot start a daemon for {}", .0.display())]
    Start(PathBuf, #[source] io::Error),
    #[error("another daemon is using {}; stop it, or choose another --cache", .0.display())]
    Busy(PathBuf),
    #[error(
        "the running daemon (pid {0}) is of another Lazuli version; run `lazuli upgrade` to hand it over to this one"
    )]
    Version(u32),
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
    SetAside(#[from] protocol::SetAside),
    #[error(transparent)]
    Cache(#[from] lazuli_engine::cache::Error),
    #[error(transparent)]
    Engine(#[from] lazuli_engine::Error),
    #[error(transparent)]
    Format(#[from] lazuli_rafs::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Through the folder's descriptor, because a socket's path has at most 107 bytes.
fn socket_in(folder: impl AsFd) -> PathBuf {
    lazuli_engine::sys::path_of(folder).join("daemon.sock")
}
