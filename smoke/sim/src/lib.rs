//! Runs the engine against registries in memory, in simulated time.
//!
//! The engine, its cache and the image format are the real ones. The source of each image's bytes
//! and the clock are not, so an outage of an hour takes milliseconds and needs no root.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod image;
mod node;
mod registry;

pub use self::image::{BlobBuffer, SimImage, has_right_indexed_chunks};
pub use self::node::{Mount, SimNode, simulate};
pub use self::registry::{Fault, SimRegistry, SimRepository};

/// A seeded source of numbers.
#[derive(Debug, Clone)]
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed << 32)
    }

    /// A number below `limit`.
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 += 1;
        u64::from_le_bytes(lazuli_smoke::layers::noise(self.0, 8).try_into().unwrap()) % limit
    }

    /// Dice of their own for another task, so that its rolls do not depend on the order of tasks.
    pub fn split(&mut self) -> Self {
        Self(self.below(u64::MAX / 2))
    }
}
