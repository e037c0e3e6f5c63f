//! The engine: opens images, and makes their bytes ready for whichever transport asks.
//!
//! A read goes from [`Session`] to [`Image`], which finds the pages that neither a blob's store nor
//! the `pack` has. `fetch` brings their chunks, checks them and puts them in the [`cache`].
//! Meanwhile `predict` guesses what is read next.
//!
//! The image is the unit of failure and of budget: each has a fetcher of its own. Images share only
//! cache files on whose digests they agree, and the link, of which each has a fair share.

mod blob;
pub mod cache;
pub mod disk;
mod encoding;
mod error;
mod failure_log;
mod fetch;
mod file_index;
mod holder;
mod image;
mod load;
mod open;
mod pack;
mod predict;
mod prefetcher;
mod pull;
mod read_ahead;
mod runtimes;
mod session;
pub mod socket;
pub mod sys;
mod traces;

pub use lazuli_image::{CompanionPrefix, CompanionProblem, Companions, Identity, chain_ids};
pub use lazuli_registry::describe;

pub use self::error::{Error, Result};
pub use self::failure_log::FailureLog;
pub use self::holder::{BlobState, Holder, PackSummary, Progress, Summary};
pub use self::image::{Image, Uncached};
pub use self::open::{Engine, OpenRequest};
pub use self::prefetcher::Prefetch;
pub use self::read_ahead::{ReadAhead, ReadAheadPolicy};
pub use self::runtimes::{Runtimes, Workers};
pub use self::session::{Read, Session, SessionHandle};

/// Something to drop when the serving ends.
pub type KeepAlive = Box<dyn Send + Sync>;

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    pub fn seeded() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
    }
}
