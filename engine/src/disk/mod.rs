//! An image as one flat disk, which a guest's EROFS mounts with no further device.
//!
//! `layout` says where things lie. [`wire`] is the protocol on a disk's socket, with `serve` at the
//! engine's end and `client` at the reader's. `stored` lets a reader skip the socket for cached pages.

mod client;
mod layout;
mod serve;
mod stored;
pub mod wire;

pub use self::client::{PendingReads, Retries, connect};
pub use self::layout::{Layout, Piece};
pub use self::serve::serve;
pub use self::stored::Stored;
