//! What each fuzz target does with its input, and what must hold of the result.
//!
//! `make fuzz` runs them under libFuzzer. The tests run each on seeded noise.
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

mod formats;
mod open;
mod predict;
mod protocols;

pub use self::formats::{blob_metadata, bootstrap, layers, pack};
pub use self::open::open;
pub use self::predict::predict;
pub use self::protocols::{cachefiles, challenges, names, virtio};

/// Takes each three bytes of `input` as a position in `bytes` and its new value. Random bytes would
/// never get past a magic number, so most targets damage something valid.
fn patch(bytes: &mut [u8], input: &[u8]) {
    for &[low, high, value] in input.as_chunks().0 {
        if let Some(at) = usize::from(u16::from_le_bytes([low, high])).checked_rem(bytes.len()) {
            bytes[at] = value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_holds_on_noise() {
        for seed in 0..100 {
            let input = lazuli_smoke::layers::noise(seed, seed as usize);
            let targets = [
                blob_metadata,
                bootstrap,
                cachefiles,
                challenges,
                layers,
                names,
                open,
                pack,
                predict,
                virtio,
            ];
            targets.into_iter().for_each(|target| target(&input));
        }
    }
}
