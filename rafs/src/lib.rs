//! The RAFS v6 on-disk format: disk structures, a bounds-checked reader and the start-up pack's index.
//!
//! Everything here takes bytes or [`Memory`], and reads no file. Images are untrusted: no input makes the reader
//! panic, and [`Bootstrap::validate`] says whether a bootstrap may be shown to a kernel.

pub mod acl;
mod bootstrap;
mod chunk;
pub mod codec;
mod context;
mod directory;
mod error;
pub mod inflate;
mod inode;
pub mod layer_index;
pub mod layout;
mod memory;
pub mod oci;
mod overlap;
pub mod pack;
pub mod ranges;
mod trace;
mod validate;
mod walk;
mod xattr;
pub mod zran;

pub use bootstrap::{Blob, Bootstrap, LayerIndex};
pub use chunk::{Chunk, ChunkTable, Frame};
pub use directory::DirEntry;
pub use error::{Error, Result, check_limit};
pub use inode::{Extent, Inode, Kind};
pub use memory::Memory;
pub use overlap::Overlap;
pub use trace::Trace;
pub use xattr::Xattr;
