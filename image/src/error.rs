//! Why an image cannot be opened.

use std::io;

use lazuli_registry::Reference;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not a RAFS image; convert it first with `lazuli convert {0} NEW-NAME`")]
    NotConverted(Box<Reference>),
    #[error("{0} has no image for {1}")]
    NoPlatform(Box<Reference>, String),
    #[error("cannot unpack the image's bootstrap layer")]
    BootstrapLayer(#[source] io::Error),
    #[error("cannot use the image's bootstrap")]
    Bootstrap(#[from] lazuli_rafs::Error),
    #[error("cannot use the image's start-up pack")]
    Pack(#[source] lazuli_rafs::Error),
    /// No digest covers a context table, so another request may bring a right one.
    #[error("the table of frames of blob {blob} is corrupt")]
    Context { blob: String, source: lazuli_rafs::Error },
    #[error("the bootstrap uses the blob {0}, which its manifest does not list")]
    Unlisted(String),
    #[error("chunk {index} of blob {blob} is damaged")]
    Chunk { blob: String, index: u32, source: lazuli_rafs::Error },
    #[error("the program is stopping")]
    Stopping,
    #[error(transparent)]
    Registry(#[from] Box<lazuli_registry::Error>),
    /// As the [`crate::Storage`] reported it.
    #[error(transparent)]
    Storage(io::Error),
}

impl Error {
    /// Whether the storage had no room.
    pub fn is_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Storage(error) if matches!(error.kind(), StorageFull | QuotaExceeded))
    }

    pub(crate) fn bad_pack(problem: &str) -> Self {
        Self::Pack(lazuli_rafs::Error::Malformed(problem.into()))
    }
}

impl From<lazuli_registry::Error> for Error {
    fn from(error: lazuli_registry::Error) -> Self {
        Box::new(error).into()
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        error.try_into_panic().map_or(Self::Stopping, |panic| std::panic::resume_unwind(panic))
    }
}
