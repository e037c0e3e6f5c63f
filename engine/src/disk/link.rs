//! What the engine and a reader of a disk say to each other.
//!
//! The reader may be confined, so this socket can do nothing but read one image. The daemon begins
//! with an [`Offer`]. After that each [`Ask`] gets one [`Answer`], in the order of arrival of the data.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use lazuli_rafs::layout::BLOCK_SIZE;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Layout;
use crate::socket;

/// The daemon hangs up on a reader that goes beyond these.
pub const MAX_READ: u32 = 32 << 20;
pub const MAX_UNANSWERED: usize = 1 << 16;

/// A read fails once daemons have been dying over it, one right after another, for this long.
const RELINK_PATIENCE: Duration = Duration::from_secs(60);
/// A daemon that has had a read for this long did not die of it.
const STEADY_TIME: Duration = Duration::from_secs(5);
/// A read also fails if no daemon can be had this often in a row.
pub const MAX_FAILED_LINKS: u8 = 10;
/// The id of an [`Ask`] that only says what will be read, and gets no answer.
pub const HINT: u32 = u32::MAX;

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

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ask {
    pub id: u32,
    pub len: u32,
    pub offset: u64,
}

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    pub id: u32,
    /// How many bytes follow: all that were asked for, or the cause of a failure.
    pub len: u32,
    pub failed: u32,
}

/// Decides whether a read is asked again after its daemon was lost. Mere waiting never counts.
#[derive(Debug, Clone, Copy)]
pub struct Retries {
    last_asked: Instant,
    losing_since: Instant,
}

impl Retries {
    /// The read is first asked for at `now`.
    pub fn new(now: Instant) -> Self {
        Self { last_asked: now, losing_since: now }
    }

    /// Notes that the daemon was lost at `now`, and returns whether to ask the next one.
    pub fn may_ask_again(&mut self, now: Instant) -> bool {
        if now - self.last_asked >= STEADY_TIME {
            self.losing_since = now;
        }
        self.last_asked = now;
        now - self.losing_since < RELINK_PATIENCE
    }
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
    pub(super) fn send(&self, link: &UnixStream) -> io::Result<()> {
        socket::send(link, &self.layout)?;
        [&self.stored]
            .into_iter()
            .chain(&self.files)
            .try_for_each(|file| socket::send_fd(link, file))
    }

    pub fn receive(link: &UnixStream) -> io::Result<Self> {
        let layout: Layout = socket::receive(link)?;
        let next = || socket::receive_fd(link).map(File::from);
        let stored = next()?;
        let files = layout.parts.iter().map(|_| next()).collect::<io::Result<_>>()?;
        Ok(Self { layout, stored, files })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_deaths_in_quick_succession_end_a_read() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut retries = Retries::new(start);
        assert!((1..10).all(|hours| retries.may_ask_again(after(hours * 3600))));
        let last = (36_000..37_000).find(|&seconds| !retries.may_ask_again(after(seconds)));
        assert_eq!(last, Some(36_060));
    }
}
