//! What an image's start-up pack does for a start.
//!
//! To the rest of the engine a pack is one more place where pages are, and something to fetch when
//! a start begins. In Lazuli's own store that is a [`PagePack`]. The kernel's store takes only
//! whole chunks, so there the pack is a [`ChunkList`].

mod chunk_list;
mod frames;
mod pages;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use lazuli_rafs::Extent;
use lazuli_rafs::pack::Run;

pub use self::chunk_list::ChunkList;
pub use self::frames::DecodedFrames;
pub use self::pages::{PagePack, frames_blob, stream};
use crate::Image;
use crate::blob::Blob;

/// The defaults describe an image without a pack.
pub trait StartupPack: Send + Sync {
    /// Fetches what the start will read. From this call on, readers wait for the pack's pages.
    fn fetch(&self, _image: &Image) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }

    /// The blob in which the pack keeps pages, if it keeps any.
    fn blob(&self) -> Option<&Arc<Blob>> {
        None
    }

    /// Where in [`Self::blob`] a page of one of the image's blobs is, whether it has arrived or not.
    fn locate(&self, _blob: usize, _page: u32) -> Option<u32> {
        None
    }

    /// Whether [`Self::locate`] finds every page of an extent.
    fn holds(&self, _extent: &Extent) -> bool {
        false
    }

    /// The pages of files that it keeps, in its order.
    fn runs(&self) -> &[Run] {
        &[]
    }

    /// The size of its layer in the registry.
    fn stored_bytes(&self) -> u64 {
        0
    }
}

/// Stands in for the pack of an image that has none, or none that can be used.
pub struct NoPack;

impl StartupPack for NoPack {}
