//! Why an image cannot be opened.

use std::io;

use lazuli_registry::Reference;

use crate::CompanionProblem;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0} is not a RAFS image; convert it first with `lazuli convert {0} NEW-NAME`, \
         or use `lazuli index` and --companions"
    )]
    NotConverted(Box<Reference>),
    #[error("cannot use the companion {name}")]
    Companion {
        name: Box<Reference>,
        #[source]
        problem: CompanionProblem,
    },
    #[error("{0:?} is not a prefix for companions: write HOST or HOST/PATH, with no tag")]
    CompanionPrefix(String),
    #[error("{0} is not in a registry, so it cannot have a companion; use `lazuli convert`")]
    LocalCompanion(Box<Reference>),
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
