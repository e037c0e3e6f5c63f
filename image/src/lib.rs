//! A name in, a verified image out. Serving, `check`, `export` and `--base` all open images here.
//!
//! | Step | Module | Gives |
//! |---|---|---|
//! | [`resolve()`] | `resolve`, `names`, `referrer` | The [`RafsManifest`] that a name means on a platform |
//! | | `companion`, `source` | For an ordinary image its [`Companion`], and the [`ImageSource`] of both |
//! | [`open()`] | `open`, `tree` | Its config and its [`Tree`]: the bootstrap and the chunk tables |
//! | | `pack`, `placement` | Its [`Pack`], if the image's [`Identity`] covers that |
//! | [`Content::download`] | `content` | All of its file data, for commands that read everything |
//!
//! Nothing that comes from a [`lazuli_registry::BlobSource`] or from the image's author is trusted.
//! Everything in an [`Image`] is checked against a digest that chains to the manifest, except for
//! the context tables, and a false one of those can only make chunks fail their own digests.
//! Whatever is large counts against one `budget` for the image, and is worked on in blocking threads.
//!
//! The crate keeps nothing itself. The caller's [`Storage`] does, and all images may share one.

mod budget;
mod companion;
mod content;
mod documents;
mod error;
mod fetch;
mod frame_cache;
mod identity;
mod manifest;
mod names;
mod open;
mod pack;
mod placement;
mod referrer;
mod resolve;
mod source;
mod storage;
mod tree;

pub use crate::companion::{
    Companion, CompanionFinder, CompanionPrefix, CompanionProblem, Companions, companion_manifest,
};
pub use crate::content::{ChunkReader, Content, SpooledBlob};
pub use crate::error::{Error, Result};
pub use crate::fetch::PARALLEL_RANGES;
pub use crate::frame_cache::FrameCache;
pub use crate::identity::{Identity, chain_ids, chain_ids_of};
pub use crate::manifest::{MAX_CONFIG_SIZE, RafsManifest, annotation};
pub use crate::open::{Image, Options, open};
pub use crate::pack::{Pack, PackIndex};
pub use crate::placement::{Placement, Placements};
pub use crate::resolve::resolve;
pub use crate::source::ImageSource;
pub use crate::storage::{Category, Reservation, Storage, TemporaryStorage};
pub use crate::tree::{Tree, blob_digest, context_key};
