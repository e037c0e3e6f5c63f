//! Companions: what a node needs to start an ordinary image lazily, kept apart from that image.
//!
//! | Module | Says |
//! |---|---|
//! | `prefix` | Where the companion of a manifest lies |
//! | `manifest` | What a companion's manifest holds |
//! | `finder` | Which companion an image has now, or had when it was opened |
//!
//! Whoever can push under the prefix decides what nodes run. So the prefix comes from the operator,
//! and nothing in an image takes part in choosing a companion but its repository and its digest.

mod finder;
mod manifest;
mod prefix;

use lazuli_registry::Reference;

pub use self::finder::{CompanionFinder, Companions};
pub use self::manifest::{Companion, companion_manifest};
pub use self::prefix::CompanionPrefix;
use crate::Error;

/// Why a companion cannot be used. Its image can still be pulled in the usual way.
#[derive(Debug, thiserror::Error)]
pub enum CompanionProblem {
    #[error("it does not exist; make it with `lazuli index {0}`")]
    Missing(Box<Reference>),
    /// Many registries also answer this way for a repository that does not exist.
    #[error("it is private, or `lazuli index` has not made it yet")]
    Denied(#[source] Box<Error>),
    #[error("it belongs to another manifest, {0:?}; replace it with `lazuli index`")]
    OtherManifest(String),
    #[error("it has version {0}, which needs a newer Lazuli")]
    NewerVersion(u32),
    #[error("it is damaged (`lazuli index --force` makes it anew)")]
    Damaged(#[source] Box<Error>),
}

impl CompanionProblem {
    fn malformed(reason: &str) -> Self {
        let what = "its manifest".into();
        let error = lazuli_registry::Error::Unusable { what, reason: reason.into() };
        Self::Damaged(Error::from(error).into())
    }

    fn at(self, name: &Reference) -> Error {
        Error::Companion { name: name.clone().into(), problem: self }
    }
}

impl Error {
    /// Blames the companion for a failure to read a part of it, unless the network or this machine
    /// is at fault.
    pub(crate) fn in_companion(self, name: &Reference) -> Self {
        use lazuli_registry::Error::{DigestMismatch, Json, NotFound, OutOfRange};
        use lazuli_registry::Error::{SizeMismatch, TooLarge, Unusable};
        let is_damage = match &self {
            Self::Registry(error) => matches!(
                **error,
                DigestMismatch { .. }
                    | Json { .. }
                    | NotFound { .. }
                    | OutOfRange { .. }
                    | SizeMismatch { .. }
                    | TooLarge { .. }
                    | Unusable { .. }
            ),
            Self::Companion { .. } | Self::Stopping | Self::Storage(_) => false,
            _ => true,
        };
        if is_damage { CompanionProblem::Damaged(self.into()).at(name) } else { self }
    }
}
