//! Why an image cannot be opened or read.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Open(lazuli_image::Error),
    #[error("cannot use the image's bootstrap")]
    Bootstrap(#[from] lazuli_rafs::Error),
    #[error("chunk {chunk} of blob {blob} is corrupt")]
    Corrupt { blob: String, chunk: u32, source: lazuli_rafs::Error },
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
    /// What is wrong with the image's companion, if that is why the image did not open.
    pub fn companion_problem(&self) -> Option<&lazuli_image::CompanionProblem> {
        match self {
            Self::Open(lazuli_image::Error::Companion { problem, .. }) => Some(problem),
            _ => None,
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        match self {
            Self::Cache(error) => error.is_full(),
            Self::Open(error) => error.is_full(),
            _ => false,
        }
    }
}

impl From<lazuli_image::Error> for Error {
    fn from(error: lazuli_image::Error) -> Self {
        match error {
            lazuli_image::Error::Registry(error) => Self::Registry(error),
            lazuli_image::Error::Stopping => Self::Stopping,
            other => Self::Open(other),
        }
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
