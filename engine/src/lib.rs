//! The engine: opens images, and makes their bytes ready for whichever transport asks.
//!
//! A read goes from [`Session`] to [`Image`], which finds the missing chunks, to `blob`, which waits
//! for them or takes a `lease`, whose request fetches, checks and stores them.

mod blob;
pub mod cache;
mod decoded;
mod demand;
pub mod disk;
mod error;
mod failure_log;
mod files;
mod flights;
mod holder;
mod image;
mod lease;
mod link;
mod listed;
mod load;
mod meter;
mod open;
mod pack;
mod predict;
mod prefetcher;
mod priority;
mod pull;
mod retry;
mod runtimes;
mod session;
pub mod socket;
mod source;
pub mod sys;
mod traces;

pub use lazuli_image::{Identity, chain_id};
pub use lazuli_registry::describe;

pub use self::error::{Error, Result};
pub use self::failure_log::FailureLog;
pub use self::holder::{BlobState, Holder, PackSummary, Progress, Summary};
pub use self::image::{Image, Uncached};
pub use self::open::{Engine, OpenRequest};
pub use self::prefetcher::Prefetch;
pub use self::runtimes::{Runtimes, Workers};
pub use self::session::{Read, Session, Ticket};

/// Something to drop when the serving ends.
pub type Keep = Box<dyn Send + Sync>;

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    pub fn seeded() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
    }
}
