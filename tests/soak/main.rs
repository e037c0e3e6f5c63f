//! Kills, upgrades, power cuts, a hostile registry and a full disk, with every byte compared.
//!
//! `make soak` sets `LAZULI_SOAK=full` for the long form. `LAZULI_SOAK_SEED` picks other moments.
#![cfg(test)]

#[path = "../common/mod.rs"]
mod common;
mod cycles;
mod formats;
mod limits;
mod load;
mod outages;
mod power;
mod reopening;
mod restarts;
mod succession;
mod waiting;

/// How often to do something: in the long form, or else in the short one.
fn times(full: usize, short: usize) -> usize {
    if std::env::var("LAZULI_SOAK").is_ok_and(|form| form == "full") { full } else { short }
}

/// Numbers from 0 to 1, the same for the same seed and `stream`.
fn dice(stream: u64) -> impl FnMut() -> f64 + Send {
    let seed: u64 = std::env::var("LAZULI_SOAK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut state = seed << 48 ^ stream << 24;
    move || {
        state += 1;
        let bytes = lazuli_smoke::layers::noise(state, 4).try_into().unwrap();
        f64::from(u32::from_le_bytes(bytes)) / 2f64.powi(32)
    }
}
