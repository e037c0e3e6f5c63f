//! The daemon, and the transports through which it serves the engine's images.
//!
//! Two processes take part in a mount. The daemon ([`service::serve`]) owns the cache and answers the
//! kernel. Its client ([`service::Client`], [`mount`]) makes and touches the mounts, which the daemon
//! must never do: a thread that waits on its own FUSE file cannot be killed.

pub mod config;
pub mod container;
pub mod doctor;
pub mod idmap;
mod keeper;
pub mod listener;
pub mod mount;
mod program;
mod quarantine;
pub mod service;
pub mod snapshotter;
mod sys;
pub mod transport;

pub use self::program::own_command;
