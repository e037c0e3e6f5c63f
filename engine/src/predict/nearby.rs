//! Fetches what lies around a read: the rest of a large file, or small files of the same class.

use std::collections::HashMap;
use std::ops::Range;

use lazuli_usage::Usage;

use crate::blob::Span;
use crate::cache::PageSet;
use crate::file_index::{File, FileRead, Owner};
use crate::image::Image;

/// Up to this many bytes of other classes are fetched along rather than split a request.
pub const MAX_GAP: u64 = 96 << 10;
/// In a large file, only misses in the same or the next stretch of this size count together.
const ZONE: u64 = 4 << 20;
/// How many chunks to look at on each side.
const MAX_SCAN: usize = 8192;

/// Chunks that tend to be read together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Region {
    File(u64),
    Class(Usage),
}

impl Region {
    pub fn of_owner(owner: Owner) -> Self {
        if owner.is_large { Self::File(owner.nid.into()) } else { Self::Class(owner.usage) }
    }

    fn of(file: File) -> Self {
        if file.is_large() { Self::File(file.nid) } else { Self::Class(file.usage) }
    }
}

pub struct Nearby {
    /// By blob, the positions of chunks that were asked for already.
    guessed: Vec<PageSet>,
    /// By blob, region and zone.
    misses: HashMap<(usize, Region, u64), u64>,
}

impl Nearby {
    pub fn new(image: &Image) -> Self {
        let guessed =
            image.blobs.iter().map(|blob| PageSet::new(blob.table.chunks().len() as u32)).collect();
        Self { guessed, misses: HashMap::new() }
    }

    /// The more often a region misses, the further around each read it is fetched.
    pub fn observe(
        &mut self,
        image: &Image,
        read: &FileRead,
        missed: bool,
        round_trip_bytes: u64,
    ) -> Vec<Span> {
        let first_byte = image
            .bootstrap
            .inode(read.file.nid)
            .and_then(|inode| inode.extents(read.bytes.start..read.bytes.start + 1));
        let Some(extent) = first_byte.ok().and_then(|mut extents| extents.pop()) else {
            return Vec::new();
        };
        let (blob, positions) = image.span(&extent);
        let region = Region::of(read.file);
        let zone = if read.file.is_large() { read.bytes.start / ZONE } else { 0 };
        *self.misses.entry((extent.blob, region, zone)).or_default() += u64::from(missed);
        let zones = zone.saturating_sub(1)..=zone + 1;
        let misses: u64 =
            zones.filter_map(|zone| self.misses.get(&(extent.blob, region, zone))).sum();
        // In quarters of what the link carries in a round trip.
        let quarters = match (region, missed) {
            // Imports come by the hundred, so the guess keeps ahead of them even while they hit.
            (Region::Class(Usage::Module), false) => 2,
            (_, false) => 0,
            (Region::Class(Usage::Module), true) => (misses * 4).min(16),
            (Region::Class(_), true) => (misses * 3).min(8),
            // A lone miss in a large file is a lookup in a table.
            (Region::File(_), true) => (misses - 1).min(8),
        };
        let radius = round_trip_bytes * quarters / 4;

        let count = blob.table.chunks().len();
        let mut spans =
            self.side(image, extent.blob, region, radius, missed, positions.start..count);
        spans.extend(self.side(
            image,
            extent.blob,
            region,
            radius,
            missed,
            (0..positions.start).rev(),
        ));
        spans.into_iter().map(|positions| (blob.clone(), positions)).collect()
    }

    /// The region's chunks along `outward` that are new, until `radius` stored bytes of it have been passed.
    /// After a miss they are asked for `again`, which moves them to the front of the queue.
    fn side(
        &self,
        image: &Image,
        blob: usize,
        region: Region,
        radius: u64,
        again: bool,
        outward: impl Iterator<Item = usize>,
    ) -> Vec<Range<usize>> {
        let chunks = image.blobs[blob].table.chunks();
        let mut spans: Vec<Range<usize>> = Vec::new();
        let mut passed = 0;
        let mut gap = u64::MAX;
        let mut previous_frame = None;
        for position in outward.take(MAX_SCAN) {
            if passed >= radius {
                break;
            }
            let frame = chunks[position].frame;
            let size = if previous_frame.replace(frame) == Some(frame) {
                0
            } else {
                frame.stored_size.into()
            };
            if image.files().owner(blob, position).map(Region::of_owner) != Some(region) {
                gap = gap.saturating_add(size);
                continue;
            }
            passed += size;
            let is_new = self.guessed[blob].insert(position as u32..position as u32 + 1);
            if image.blobs[blob].has(position) || !(is_new || again) {
                gap = u64::MAX;
                continue;
            }
            match spans.last_mut() {
                Some(last) if gap <= MAX_GAP => {
                    *last = last.start.min(position)..last.end.max(position + 1);
                    passed += gap;
                }
                _ => spans.push(position..position + 1),
            }
            gap = 0;
        }
        spans
    }
}
