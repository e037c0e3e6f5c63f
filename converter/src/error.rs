//! Why a conversion fails.

use std::io;

use lazuli_builder::{Fault, limits};
use lazuli_registry::oci::Digest;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Registry(#[from] lazuli_registry::Error),
    #[error(transparent)]
    Builder(#[from] lazuli_builder::Error),
    #[error(transparent)]
    Image(lazuli_image::Error),
    #[error("cannot convert layer {digest}")]
    Layer { digest: Digest, source: Box<Error> },
    #[error("its diff ID is {actual}, but the image's config says {expected:?}")]
    DiffId { expected: String, actual: Digest },
    #[error("cannot convert the source")]
    NotAnImage(#[from] NotAnImage),
    #[error("the name means no image that can have a companion")]
    NoImage(#[source] NotAnImage),
    #[error("the source has no image for {wanted} (it has {offered})")]
    Platform { wanted: String, offered: String },
    #[error("the source's {what} is invalid")]
    Json { what: &'static str, source: serde_json::Error },
    #[error("the source lists {layers} layers, but its config has {diff_ids} diff IDs")]
    LayerCount { layers: usize, diff_ids: usize },
    #[error("the source exceeds the limit of {most} {what}")]
    Limit { most: usize, what: &'static str },
    #[error("no layers of the source have the chain ID {0}")]
    NoChain(String),
    #[error("cannot write a layer")]
    Pack(#[source] io::Error),
    #[error("cannot write the start-up pack")]
    Frames(#[source] io::Error),
    #[error(
        "the name no longer means the image that was recorded; try again, or name it by digest"
    )]
    TagMoved,
    #[error("the companion changed while the start was recorded; try again")]
    CompanionChanged,
    #[error("{0} is not a RAFS image; name the result of `lazuli convert`")]
    NotConverted(String),
    #[error("only sha256 digests are supported")]
    Algorithm,
    #[error("cannot use the base")]
    Base(#[source] Box<Error>),
    #[error("the base has chunks of {0} KiB; add --chunk-size {0}, or convert the base anew")]
    BaseChunkSize(u32),
    #[error("only a registry can hold referrers; use --merge for a layout or an archive")]
    LocalReferrer,
    #[error("the base or a reused layer is damaged; convert without --base and with --no-reuse")]
    Merged(#[source] lazuli_rafs::Error),
    #[error("cannot unpack the bootstrap's layer")]
    BootstrapLayer(#[source] io::Error),
    #[error("the bootstrap is invalid")]
    Bootstrap(#[from] lazuli_rafs::Error),
    #[error("the bootstrap uses the blob {0}, which its manifest does not list")]
    Unlisted(String),
    #[error("the diff IDs in the config are not those of the manifest's layers")]
    DiffIds,
    #[error("the start-up pack is invalid (run `lazuli optimize` again)")]
    StartUpPack(#[source] lazuli_rafs::Error),
    #[error("cannot export {0:?}, because a layer would read that name as a whiteout")]
    Whiteout(String),
    #[error("a worker thread failed")]
    Worker(#[from] tokio::task::JoinError),
}

/// Why a manifest has nothing to convert. Inside an index this is no failure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NotAnImage {
    #[error(
        "it is already a RAFS image; use it as it is, or convert the image that it was made from"
    )]
    Converted,
    #[error("it is not a container image, but holds {0:?}")]
    Artifact(String),
    #[error("it is an attestation, which does not apply to the converted image")]
    Attestation,
    #[error("it is for {0:?}, not for Linux")]
    System(String),
    #[error("it holds no image")]
    Empty,
}

impl From<lazuli_image::Error> for Error {
    fn from(error: lazuli_image::Error) -> Self {
        match error {
            lazuli_image::Error::Pack(cause) => Self::StartUpPack(cause),
            other => Self::Image(other),
        }
    }
}

impl Error {
    pub(crate) fn in_base(self) -> Self {
        Self::Base(self.into())
    }

    /// Whether a layer is sound, but cannot be read in place.
    pub(crate) fn is_not_indexable(&self) -> bool {
        match self {
            Self::Layer { source, .. } => source.is_not_indexable(),
            Self::Builder(
                lazuli_builder::Error::Entry { source: fault, .. }
                | lazuli_builder::Error::Layer(fault),
            ) => match fault {
                Fault::NotIndexable(_) => true,
                Fault::Limit(limit) => limit.what == limits::GZIP_INDEX_BYTES.what,
                _ => false,
            },
            _ => false,
        }
    }

    pub(crate) fn in_layer(self, digest: &Digest) -> Self {
        Self::Layer { digest: digest.clone(), source: self.into() }
    }
}
