//! What the engine and a reader of a disk say to each other.
//!
//! The reader may be confined, so this socket can do nothing but read one image. The daemon begins
//! with an [`Offer`]. After that each [`ReadRequest`] gets one [`ReadReply`], in the order of arrival of the data.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use lazuli_rafs::layout::BLOCK_SIZE;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Layout;
use crate::socket;

/// The daemon hangs up on a reader that asks for more bytes than this at once.
pub const MAX_READ: u32 = 32 << 20;
/// The same holds for this many requests without a reply.
pub const MAX_UNANSWERED: usize = 1 << 16;

/// The id of a [`ReadRequest`] that only says what will be read, and gets no answer.
pub const HINT: u32 = u32::MAX;

/// What the reader wants the disk for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// A guest mounts the disk.
    Disk,
    /// A program reads files. What arrives is synced soon, so that it need not be asked for again.
    Files,
}

/// What a reader needs to get at cached pages without asking.
pub struct Offer {
    pub layout: Layout,
    /// A bit for each page, in words of 64. It is set if the image uses the page and its part's
    /// file holds it durably. The daemon keeps it up to date while it is being asked.
    pub stored: File,
    /// Each part has a read-only file, from which only stored pages may be read.
    pub files: Vec<File>,
}

/// Asks for bytes of the disk. The reader chooses the id.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReadRequest {
    pub id: u32,
    pub len: u32,
    pub offset: u64,
}

/// Begins the reply to the request with this id.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReadReply {
    pub id: u32,
    /// How many bytes follow: all that were asked for, or the cause of a failure.
    pub len: u32,
    pub failed: u32,
}

/// The word of [`Offer::stored`] at which each part begins, and then the number of words.
pub fn first_words(layout: &Layout) -> Vec<usize> {
    let ends = layout.parts.iter().scan(0, |words, part| {
        *words += (part.end - part.start).div_ceil(64 * BLOCK_SIZE) as usize;
        Some(*words)
    });
    std::iter::once(0).chain(ends).collect()
}

impl Offer {
    pub(super) fn send(&self, peer: &UnixStream) -> io::Result<()> {
        socket::send(peer, &self.layout)?;
        [&self.stored]
            .into_iter()
            .chain(&self.files)
            .try_for_each(|file| socket::send_fd(peer, file))
    }

    pub(super) fn receive(peer: &UnixStream) -> io::Result<Self> {
        let layout: Layout = socket::receive(peer)?;
        let next = || socket::receive_fd(peer).map(File::from);
        let stored = next()?;
        let files = layout.parts.iter().map(|_| next()).collect::<io::Result<_>>()?;
        Ok(Self { layout, stored, files })
    }
}
