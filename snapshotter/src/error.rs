//! Why a call fails, and the gRPC code by which containerd tells the kinds apart.

use std::io;
use std::path::{Path, PathBuf};

use tonic::{Code, Status};

pub type Result<T> = std::result::Result<T, Error>;

/// The message goes to containerd, and from there to the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("snapshot {0:?} does not exist")]
    NotFound(String),
    #[error("the parent snapshot {0:?} does not exist; remove the image and pull it again")]
    NoParent(String),
    #[error("snapshot {0:?} exists already")]
    Exists(String),
    #[error("snapshot {0:?} {1}")]
    State(String, &'static str),
    #[error("{0}")]
    Invalid(String),
    #[error(
        "this is a lazy image, and containerd did not say where it is from; set \
         disable_snapshot_annotations = false in its CRI configuration, and pull through CRI"
    )]
    NoLabels,
    #[error(
        "conflict: the layer {chain} was skipped for the lazy image {image}, so it has no files for \
         this one; remove both images, and pull this one first"
    )]
    Skipped { chain: String, image: String },
    #[error("conflict: the lazy image {0} claims the diff ID of a layer other than its own")]
    FalseClaim(String),
    #[error("cannot mount {0}")]
    Mount(String, #[source] io::Error),
    #[error("cannot download the layers of {0} that were skipped")]
    Download(String, #[source] io::Error),
    #[error("cannot use {}", .0.display())]
    Io(PathBuf, #[source] io::Error),
    #[error("cannot use the snapshot database {}", .0.display())]
    Database(PathBuf, #[source] Box<dyn std::error::Error + Send + Sync>),
}

/// Names the file that an error is about.
pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Error + '_ {
    move |error| Error::Io(path.into(), error)
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::NotFound(_) | Error::NoParent(_) => Code::NotFound,
            Error::Exists(_) => Code::AlreadyExists,
            Error::Invalid(_) | Error::NoLabels | Error::FalseClaim(_) => Code::InvalidArgument,
            Error::State(..) | Error::Skipped { .. } => Code::FailedPrecondition,
            Error::Mount(..) | Error::Download(..) | Error::Io(..) | Error::Database(..) => {
                Code::Unknown
            }
        };
        let message = lazuli_engine::describe(&error);
        if !matches!(error, Error::NotFound(_) | Error::Exists(_)) {
            tracing::warn!(?code, "{message}");
        }
        Self::new(code, message)
    }
}
