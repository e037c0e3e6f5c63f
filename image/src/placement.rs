//! Where in a pack the pages of an image's blobs lie.
//!
//! A pack's index names pages by file. Reads name them by blob, so the runs are translated once.

use std::ops::Range;

use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use lazuli_rafs::pack::Run;
use lazuli_rafs::{Bootstrap, Error, Extent, Kind, Result, check_limit};

/// A run of twelve bytes can name a file of a million scattered chunks.
const MAX_PLACEMENTS: u64 = 1 << 21;
/// A long run is placed this many bytes at a time, since its extents are listed in memory.
const STEP: u64 = 64 << 20;

/// Consecutive pages of a blob that are consecutive in the pack too.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pub pages: Range<u32>,
    /// Where the first of them is in the pack.
    pub pack_page: u32,
}

/// For each of the image's blobs, its placements in ascending order and without overlap.
#[derive(Debug)]
pub struct Placements(Vec<Vec<Placement>>);

impl Placement {
    /// The same pages, as the pack numbers them.
    pub fn pack_pages(&self) -> Range<u32> {
        self.pack_page..self.pack_page + self.pages.len() as u32
    }
}

impl Placements {
    pub(crate) fn new(runs: &[Run], bootstrap: &Bootstrap) -> Result<Self> {
        let mut by_blob = vec![Vec::new(); bootstrap.blobs().len()];
        let mut pack_page = 0;
        let mut count = 0;
        for run in runs {
            let file = bootstrap.inode(run.nid.get().into())?;
            let bytes = run.bytes();
            if file.kind != Kind::File || bytes.end / BLOCK_SIZE > blocks(file.size) {
                return Err(Error::Malformed("it holds pages that the image lacks".into()));
            }
            for start in bytes.clone().step_by(STEP as usize) {
                for extent in file.extents(start..bytes.end.min(start + STEP))? {
                    count += 1;
                    check_limit("the number of its extents", count, MAX_PLACEMENTS)?;
                    let placement = Placement { pages: extent.pages(), pack_page };
                    pack_page = placement.pack_pages().end;
                    by_blob[extent.blob].push(placement);
                }
            }
        }
        by_blob.iter_mut().for_each(remove_overlaps);
        Ok(Self(by_blob))
    }

    /// The placements of the blob at this position in the bootstrap.
    pub fn of_blob(&self, blob: usize) -> &[Placement] {
        &self.0[blob]
    }

    /// Where in the pack a page of one of the image's blobs is.
    pub fn find(&self, blob: usize, page: u32) -> Option<u32> {
        let placement = self.ending_after(blob, page).first()?;
        Some(placement.pack_page + page.checked_sub(placement.pages.start)?)
    }

    /// Whether the pack has every page of the extent.
    pub fn holds(&self, extent: &Extent) -> bool {
        let pages = extent.pages();
        let mut covered = pages.start;
        for placement in self.ending_after(extent.blob, pages.start) {
            if covered >= pages.end || placement.pages.start > covered {
                break;
            }
            covered = placement.pages.end;
        }
        covered >= pages.end
    }

    fn ending_after(&self, blob: usize, page: u32) -> &[Placement] {
        let placements = self.of_blob(blob);
        &placements[placements.partition_point(|placement| placement.pages.end <= page)..]
    }
}

/// Files that share a chunk put its pages in the pack twice. One place is kept for each page.
fn remove_overlaps(placements: &mut Vec<Placement>) {
    placements.sort_by_key(|placement| placement.pages.start);
    let mut covered = 0;
    placements.retain_mut(|placement| {
        let start = covered.clamp(placement.pages.start, placement.pages.end);
        placement.pack_page += start - placement.pages.start;
        placement.pages.start = start;
        covered = covered.max(placement.pages.end);
        !placement.pages.is_empty()
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_is_in_the_pack_twice_has_one_place() {
        let placed = [(4..9, 0), (2..6, 5), (5..6, 9), (12..13, 10)];
        let mut placed = Vec::from(placed.map(|(pages, pack_page)| Placement { pages, pack_page }));
        remove_overlaps(&mut placed);
        let placements = Placements(vec![placed]);
        let found = [1, 2, 5, 6, 8, 9, 12].map(|page| placements.find(0, page));
        assert_eq!(found, [None, Some(5), Some(8), Some(2), Some(4), None, Some(10)]);
        let holds = |pages: Range<u64>| {
            let bytes = pages.start * BLOCK_SIZE..pages.end * BLOCK_SIZE;
            placements.holds(&Extent { blob: 0, bytes })
        };
        assert_eq!([2..9, 1..3, 8..13].map(holds), [true, false, false]);
    }
}
