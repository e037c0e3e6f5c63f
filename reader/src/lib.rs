//! Reads the files of a RAFS v6 image with no mount, no privilege and no daemon.
//!
//! Only what is read is fetched, and every chunk is checked against its digest. Metadata comes
//! from the mapped bootstrap, and a read of cached data takes no lock and no system call.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let store = lazuli_reader::Store::open(Default::default())?;
//! let image = store.image("registry.example/app:1-rafs")?;
//! for entry in image.lookup("/etc")?.list()? {
//!     let (name, file) = entry?;
//!     println!("{} has {} bytes", name.display(), file.stat().size);
//! }
//! print!("{}", std::io::read_to_string(image.lookup("/etc/os-release")?.content())?);
//! # Ok(())
//! # }
//! ```
//!
//! Calls block, so async programs make them on a blocking thread. An [`Image`] may be shared
//! between threads. The cache's files are mapped, so nothing else may change them meanwhile.
#![warn(missing_docs)]

mod connection;
mod entry;
mod image;
mod store;

use std::io;

pub use lazuli_engine::cache::Limit;
pub use lazuli_engine::{Holder, Prefetch, Summary};
pub use lazuli_rafs::Kind;
pub use lazuli_registry::Options as RegistryOptions;

pub use self::entry::{Content, Entry, Stat};
pub use self::image::Image;
pub use self::store::{Options, Store};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is no image's name.
    #[error(transparent)]
    Name(Box<lazuli_registry::Error>),
    /// The image cannot be fetched, or is no valid RAFS v6 image.
    #[error(transparent)]
    Open(#[from] lazuli_engine::Error),
    /// A path leads nowhere, or an entry is not of the kind that the call needs.
    #[error(transparent)]
    Format(#[from] lazuli_rafs::Error),
    /// Bytes could not be fetched or failed their check, or the cache cannot be used.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The result of this crate's calls.
pub type Result<T> = std::result::Result<T, Error>;
