//! What Lazuli's processes share: the daemon, its clients and the children that it starts.
//!
//! | Module | Its job |
//! |---|---|
//! | `messages`, `status` | The requests on the daemon's socket, and their answers |
//! | `connection` | Reaching that socket |
//! | [`job`] | The mounts that the snapshotter has a child process make |
//! | [`idmap`] | Ranges of user and group ids |
//! | [`mount_table`] | The kernel's list of mounts |
//! | [`program`], [`listener`] | Starting this program in another role, and listening on a path |
//!
//! Nothing here makes or touches a mount, so the daemon may call all of it. The socket lies in a
//! folder that only its owner can enter, so the two sides trust each other.

mod connection;
pub mod idmap;
pub mod job;
pub mod listener;
mod messages;
pub mod mount_table;
pub mod program;
mod status;
mod sys;

pub use self::connection::{Answer, Connection, socket_in};
pub use self::messages::{
    Access, FscacheNames, Hello, Listing, Mount, Opened, Request, Transport, VERSION, View,
};
pub use self::status::{Counters, ImageStatus, MountStatus, SetAside, Status, Traffic};
