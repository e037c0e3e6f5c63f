//! What to fetch before anything is known of a start, while the link would stand idle.

use std::collections::BTreeMap;
use std::sync::Arc;

use lazuli_usage::Usage;

use super::nearby::{MAX_GAP, Region};
use super::{guess, look_up, stored_size};
use crate::blob::Span;
use crate::fetch::meter::Meter;
use crate::fetch::priority::Priority;
use crate::image::Image;

/// What container runtimes and the C library read on every start.
const ALWAYS_READ: [&str; 9] = [
    "/etc/passwd",
    "/etc/group",
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/etc/ld.so.cache",
    "/lib/x86_64-linux-gnu/libc.so.6",
    "/lib/aarch64-linux-gnu/libc.so.6",
    "/lib64/libc.so.6",
    "/usr/lib/locale/C.utf8/LC_CTYPE",
];
const MAX_ALWAYS_READ: u64 = 4 << 20;
/// The guess ends after as many bytes as the link carries in this many round trips.
const BUDGET_ROUND_TRIPS: u64 = 32;

/// Large files are guessed at only if all candidates together are at most this many budgets.
const MAX_ODDS: u64 = 3;

/// Further large files are not considered.
const MAX_REGIONS: usize = 1 << 14;

/// How many misses a region may be expected to cost, relative to the others.
fn weight(region: Region, usage: Usage) -> u64 {
    match (region, usage) {
        (_, Usage::Cold | Usage::Source) | (Region::File(_), Usage::Program) => 0,
        (Region::Class(_), Usage::Module) => 16,
        (Region::Class(_), Usage::Library | Usage::Data) | (Region::File(_), Usage::Module) => 4,
        (Region::Class(_), Usage::Program) | (Region::File(_), Usage::Library) => 2,
        (Region::File(_), Usage::Data) => 1,
    }
}

pub async fn fetch(image: &Arc<Image>) {
    let mut always = Vec::new();
    for path in ALWAYS_READ {
        if let Some(file) = look_up(image, path.as_bytes()).await {
            always.extend(image.missing_spans(file.nid, Some(0..MAX_ALWAYS_READ)));
        }
    }
    let speculate = async {
        let ranked = image.clone();
        // This builds the index of files and goes through every chunk, which may take seconds.
        let spans = tokio::task::spawn_blocking(move || likeliest(&ranked)).await;
        guess(image, spans.unwrap_or_default(), Priority::Speculative).await;
    };
    tokio::join!(biased; guess(image, always, Priority::Startup), speculate);
}

/// The regions that save the most misses for their size.
fn likeliest(image: &Image) -> Vec<Span> {
    let mut regions: BTreeMap<(usize, Region), (u64, Vec<Span>)> = BTreeMap::new();
    for (index, blob) in image.blobs.iter().enumerate() {
        let chunks = blob.table.chunks();
        for position in (0..chunks.len()).filter(|&position| !blob.has(position)) {
            let Some(file) = image.files().owner(index, position) else { continue };
            let region = Region::of_owner(file);
            let weight = weight(region, file.usage);
            let is_new = !regions.contains_key(&(index, region));
            if weight == 0 || (is_new && file.is_large && regions.len() >= MAX_REGIONS) {
                continue;
            }
            let (_, spans) = regions.entry((index, region)).or_insert((weight, Vec::new()));
            match spans.last_mut() {
                Some((_, last))
                    if chunks[position].frame.offset
                        <= chunks[last.end - 1].frame.stored().end + MAX_GAP =>
                {
                    last.end = position + 1
                }
                _ => spans.push((blob.clone(), position..position + 1)),
            }
        }
    }
    let rank = |((_, region), (weight, spans)): ((usize, Region), (u64, Vec<Span>))| {
        (stored_size(&spans), weight, region, spans)
    };
    let mut ranked: Vec<_> = regions.into_iter().map(rank).collect();
    ranked.sort_by_key(|(size, weight, ..)| size / weight);
    let mut budget = image.fetcher.share.measure(Meter::round_trip_bytes) * BUDGET_ROUND_TRIPS;
    // Among very many large files, the few that fit would be lottery tickets.
    if ranked.iter().map(|(size, ..)| size).sum::<u64>() > budget * MAX_ODDS {
        ranked.retain(|(_, _, region, _)| matches!(region, Region::Class(_)));
    }
    ranked.retain(|(size, ..)| budget.checked_sub(*size).map(|left| budget = left).is_some());
    ranked.into_iter().flat_map(|(.., spans)| spans).collect()
}
