//! The client's side of the daemon: asking it, and making the mounts that it serves.
//!
//! [`Client`] reaches or starts the daemon of a cache folder, and opens an [`OpenImage`] there.
//! [`mount`] mounts that, and gives the daemon the kernel's descriptor. [`idmap`] shifts a mount's owners.
//!
//! The daemon must never touch a mount that it serves, because a thread that waits on its own FUSE
//! file cannot be killed. That is why this is a crate which the daemon does not depend on.

mod client;
pub mod idmap;
pub mod mount;
mod open_image;
mod sys;

use std::io;
use std::path::PathBuf;

pub use self::client::Client;
pub use self::open_image::OpenImage;

/// Why a request to the daemon failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What the daemon said.
    #[error("{0}")]
    Refused(String),
    #[error("lost the connection to the daemon; its log is daemon.log in the cache folder")]
    Connection(#[from] io::Error),
    #[error("cannot start a daemon for {}", .0.display())]
    Start(PathBuf, #[source] io::Error),
    #[error(
        "the running daemon (pid {0}) is of another Lazuli version; run `lazuli upgrade` to hand it over to this one"
    )]
    Version(u32),
    #[error(
        "the daemon carries on as it was, because {} cannot take over: it failed as it started; \
         see the daemon's log",
        .0.display()
    )]
    Upgrade(PathBuf),
    #[error(transparent)]
    Cache(#[from] lazuli_engine::cache::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
