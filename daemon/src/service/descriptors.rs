//! Keeps a reserve of file descriptors, so that one mount too many cannot break the others.

use rustix::process::{Resource, getrlimit};

use super::{Error, Result};

/// Connections to registries, clients and the reopening after a restart share this part of the limit.
const RESERVED_SHARE: u64 = 4;
const MAX_RESERVE: u64 = 4096;

/// Fails if the daemon has begun to use its reserve.
pub fn check_reserve() -> Result<()> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    let reserve = (limit / RESERVED_SHARE).min(MAX_RESERVE);
    // Counting takes a descriptor too, and fails if there is none.
    let open = std::fs::read_dir("/proc/self/fd").map_or(limit, |all| all.count() as u64);
    if open + reserve > limit {
        return Err(Error::Descriptors { open, limit });
    }
    Ok(())
}
