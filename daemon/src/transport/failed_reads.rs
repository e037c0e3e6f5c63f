//! Remembers which of a connection's reads have failed, to tell read-ahead from a reader's last try.
//!
//! The kernel reads more than one page at once only as read-ahead, or to fill a large folio whose
//! read has failed before. A failure of read-ahead reaches no process: whoever waits for one of its
//! pages asks for that page again.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::journal::{Journal, Request};

/// Failures are remembered in units of this many bytes.
const UNIT: u64 = 16 << 10;

/// The failures of one connection.
pub struct FailedReads {
    /// This has the node and unit of each. It is `None` if an earlier daemon had failures too.
    units: Option<Mutex<HashSet<(u64, u64)>>>,
}

fn units_of(request: Request) -> impl Iterator<Item = (u64, u64)> {
    let end = request.offset.saturating_add(request.size.into());
    (request.offset / UNIT..end.div_ceil(UNIT)).map(move |unit| (request.node, unit))
}

impl FailedReads {
    /// Continues from the daemons that wrote `journal`.
    pub fn new(journal: &Journal) -> Self {
        Self { units: (!journal.has_had_failure()).then(Mutex::default) }
    }

    /// Notes a failure. Call it before the kernel is told.
    pub fn add(&self, request: Request, journal: &Journal) {
        journal.note_failure();
        if let Some(units) = &self.units {
            units.lock().extend(units_of(request));
        }
    }

    /// Whether a request that has just arrived is surely read-ahead.
    pub fn is_read_ahead(&self, request: Request) -> bool {
        let Some(units) = &self.units else { return false };
        let units = units.lock();
        request.size as usize > rustix::param::page_size()
            && !units_of(request).any(|unit| units.contains(&unit))
    }
}
