//! Why an image cannot be opened or read.

use lazuli_registry::Reference;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not a RAFS image; convert it first with `lazuli convert {0} NEW-NAME`")]
    NotConverted(Box<Reference>),
    #[error("{0} has no image for {1}")]
    NoPlatform(Box<Reference>, String),
    #[error("cannot unpack the image's bootstrap layer")]
    BootstrapLayer(#[source] std::io::Error),
    #[error("cannot use the image's bootstrap")]
    Bootstrap(#[from] lazuli_rafs::Error),
    #[error("cannot use the image's start-up pack")]
    Pack(#[source] lazuli_rafs::Error),
    #[error("chunk {chunk} of blob {blob} is corrupt")]
    Corrupt { blob: String, chunk: u32, source: lazuli_rafs::Error },
    #[error("the table of frames of blob {blob} is corrupt")]
    Context { blob: String, source: lazuli_rafs::Error },
    #[error("blob {0} could not be fetched in time")]
    Unavailable(String),
    #[error("the kernel did not open the image's cache files; is the disk full?")]
    NotAttached,
    #[error("the cache could not store all of the image; is the disk full? See daemon.log there")]
    NotStored,
    #[error(
        "the cache has no room for the image; it leaves a twentieth of its disk, or 10 GiB, free"
    )]
    NoRoom,
    #[error("cannot read the cache")]
    CacheRead(#[source] std::io::Error),
    #[error("the daemon is stopping")]
    Stopping,
    #[error(transparent)]
    Registry(#[from] Box<lazuli_registry::Error>),
    #[error(transparent)]
    Cache(#[from] crate::cache::Error),
}

impl Error {
    pub(crate) fn is_full(&self) -> bool {
        matches!(self, Self::Cache(error) if error.is_full())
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
