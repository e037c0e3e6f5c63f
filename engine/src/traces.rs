//! The node's memory of what each image's starts read.

use lazuli_rafs::Trace;
use lazuli_rafs::pack::Run;
use zerocopy::{FromBytes, IntoBytes};

use super::image::Image;
use crate::cache::{Cache, Shelf};

/// A trace keeps at most this many runs.
pub const MAX_RUNS: usize = 1 << 18;

pub fn load(cache: &Cache, image: &Image) -> Vec<Run> {
    let stored =
        cache.get(Shelf::Traces, image.manifest.descriptor.digest().as_ref()).unwrap_or_default();
    <[Run]>::ref_from_bytes(&stored).map(<[Run]>::to_vec).unwrap_or_default()
}

pub fn extend(cache: &Cache, image: &Image, runs: Vec<Run>) {
    if runs.is_empty() {
        return;
    }
    let earlier = load(cache, image);
    let mut all = Trace::first_touches(earlier.iter().copied().chain(runs));
    all.truncate(MAX_RUNS);
    if all != earlier
        && let Err(error) =
            cache.put(Shelf::Traces, image.manifest.descriptor.digest().as_ref(), all.as_bytes())
    {
        tracing::warn!("cannot keep the trace: {}", crate::describe(&error));
    }
}
