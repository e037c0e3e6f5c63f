//! The pages that starts touched, named by path so that they outlive a rebuild of the image.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use crate::error::{check_limit, require};
use crate::pack::Run;
use crate::ranges::join_keyed;
use crate::{Bootstrap, Error, Kind, Result, layout};

const VERSION: u32 = 1;
/// A few bytes of a pack's index can name a path of thousands.
const MAX_PATH_BYTES: u64 = 64 << 20;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    version: u32,
    /// Absolute paths, percent-encoded because they need not be UTF-8.
    files: Vec<String>,
    /// A position in `files`, a first page and a count, in the order of first touch.
    pub runs: Vec<(usize, u32, u32)>,
}

impl Trace {
    /// Runs that name no regular file are left out.
    pub fn from_runs(bootstrap: &Bootstrap, runs: &[Run]) -> Result<Self> {
        let mut positions: HashMap<u64, Option<usize>> =
            runs.iter().map(|run| (run.nid.get().into(), None)).collect();
        let mut files = Vec::new();
        let mut path_bytes = 0;
        bootstrap.walk(|path, inode| {
            if let (Kind::File, Some(position @ None)) = (inode.kind, positions.get_mut(&inode.nid))
            {
                *position = Some(files.len());
                let path = percent_encode(path, ESCAPED).to_string();
                path_bytes += (size_of::<String>() + path.len()) as u64;
                check_limit("the size of the trace's paths", path_bytes, MAX_PATH_BYTES)?;
                files.push(path);
            }
            Ok::<_, Error>(())
        })?;
        let named =
            |run: &Run| Some((positions[&run.nid.get().into()]?, run.page.get(), run.pages.get()));
        Ok(Self { version: VERSION, runs: runs.iter().filter_map(named).collect(), files })
    }

    /// The absolute paths of its files, in the order by which runs name them.
    pub fn paths(&self) -> impl Iterator<Item = Vec<u8>> {
        self.files.iter().map(|path| percent_decode_str(path).collect())
    }

    /// The trace's runs in this image. Pages that the image lacks are left out.
    pub fn to_runs(&self, bootstrap: &Bootstrap) -> Result<Vec<Run>> {
        require!(
            self.version == VERSION,
            "it has version {}, and this Lazuli reads version {VERSION}",
            self.version
        );
        let find = |path: Vec<u8>| {
            bootstrap.resolve(&path, true).ok().filter(|inode| inode.kind == Kind::File)
        };
        let inodes: Vec<_> = self.paths().map(find).collect();
        let mut runs = Vec::new();
        for &(file, page, pages) in &self.runs {
            require!(
                file < inodes.len(),
                "a run names file {file}, and there are only {}",
                inodes.len()
            );
            if let Some(inode) = inodes[file] {
                let left = layout::blocks(inode.size).saturating_sub(page.into());
                let pages = u64::from(pages.min(u32::MAX - page)).min(left) as u32;
                runs.extend((pages > 0).then(|| Run::new(inode.nid, page..page + pages)));
            }
        }
        Ok(runs)
    }

    /// Keeps the first touch of each page, and joins runs that continue each other.
    pub fn first_touches(runs: impl IntoIterator<Item = Run>) -> Vec<Run> {
        // By file and first page, the ends of disjoint ranges.
        let mut seen: BTreeMap<(u64, u32), u32> = BTreeMap::new();
        let mut kept: Vec<(u64, Range<u32>)> = Vec::new();
        let mut keep = |nid, pages: Range<u32>| {
            if !pages.is_empty() {
                kept.push((nid, pages));
            }
        };
        for run in runs {
            let nid = run.nid.get().into();
            let pages = run.page_range();
            let earlier = seen
                .range((nid, 0)..=(nid, pages.start))
                .next_back()
                .filter(|(_, end)| **end >= pages.start);
            let start = earlier.map_or(pages.start, |((_, start), _)| *start);
            let mut covered = pages.start;
            for ((_, seen_start), seen_end) in
                seen.extract_if((nid, start)..=(nid, pages.end), |_, _| true)
            {
                keep(nid, covered..seen_start);
                covered = covered.max(seen_end);
            }
            keep(nid, covered..pages.end);
            seen.insert((nid, start), covered.max(pages.end));
        }
        join_keyed(kept).into_iter().map(|(nid, pages)| Run::new(nid, pages)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pages(runs: &[Run]) -> Vec<(u32, u32)> {
        runs.iter().flat_map(|run| run.page_range().map(|page| (run.nid.get(), page))).collect()
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

            #[test]
            fn each_page_is_kept_once_where_it_was_first(runs in prop::collection::vec((1..4u64, 0..60u32, 0..12u32), 0..40)) {
                let runs: Vec<Run> = runs.into_iter().map(|(nid, page, count)| Run::new(nid, page..page + count)).collect();
    let mut expected = pages(&runs);
    let mut seen = HashSet::new();
                expected.retain(|page| seen.insert(*page));
                prop_assert_eq!(pages(&Trace::first_touches(runs)), expected);
            }
        }
}
