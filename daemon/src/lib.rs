//! The daemon, which owns a cache folder and serves the engine's images to the kernel.
//!
//! | Module | Its job |
//! |---|---|
//! | `service` | The process's life, and its clients' requests |
//! | [`transport`] | The kernel's requests, over FUSE and fscache |
//! | `keeper` | What outlives the process, so that a restart loses no mount |
//! | `quarantine` | Setting aside an image that brings the daemon down |
//! | [`config`] | The configuration file |
//!
//! The daemon must never touch a mount that it serves, because a thread that waits on its own FUSE
//! file cannot be killed. So clients make the mounts, and this crate does not depend on
//! `lazuli-client`. It trusts its clients, which are of its own user, and no image.

pub mod config;
mod keeper;
mod quarantine;
mod service;
mod sys;
pub mod transport;

pub use self::service::{Error, Result, Role, serve};
