//! Why a chunk is fetched.

/// The reasons to fetch a chunk, most urgent first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A reader waits for it.
    Demand,
    /// A start is known to need it: it is in a pack, or the dynamic loader reads it next.
    Startup,
    /// It lies ahead of a reader that goes through a file in order.
    ReadAhead,
    /// A file's own headers say that it will be read.
    Likely,
    /// It lies near something that was read.
    Nearby,
    /// Files of its kind are often read.
    Speculative,
    /// Somebody asked for the whole image.
    Pull,
    /// The link is idle.
    Fill,
}

impl Priority {
    /// Whether the chunk may never be read.
    pub fn is_guess(self) -> bool {
        matches!(self, Self::Likely | Self::Nearby | Self::Speculative)
    }

    /// Whether it is part of a long transfer, which should let other images' starts pass.
    pub fn is_bulk(self) -> bool {
        matches!(self, Self::ReadAhead | Self::Pull)
    }
}
