//! Brings checked chunks from an image's source into the cache.
//!
//! [`demand`] serves a reader that waits, and [`prefetch`] everything else. Both wait for their
//! turn with the [`scheduler`], and take a [`lease`] on chunks that are neither cached nor on a
//! [flight](flights). The lease's request goes out through the image's [`fetcher`].
//!
//! Nothing that arrives is trusted: a chunk reaches the cache or a reader only once it matches its
//! digest. All waiting uses the clock of the runtime, so tests can run this in simulated time.

pub mod demand;
pub mod fetcher;
pub mod flights;
pub mod lease;
mod ledger;
pub mod meter;
pub mod prefetch;
pub mod priority;
pub mod retry;
pub mod scheduler;
mod windows;
