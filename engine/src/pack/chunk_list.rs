//! A pack as a list of the chunks that a start needs, for the kernel's store.
//!
//! Only whole, checked chunks may enter a file that images share, and a pack holds single pages.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use lazuli_image::PackIndex;
use lazuli_rafs::pack::Run;

use super::StartupPack;
use crate::blob::Span;
use crate::fetch::prefetch::prefetch;
use crate::fetch::priority::Priority;
use crate::image::Image;

/// The list is sorted by place in stretches of this many stored bytes, so that neighbours share a
/// request while the start's order is roughly kept.
const STRETCH: u64 = 16 << 20;
/// A request takes in this many bytes that the start does not need, rather than end.
const MAX_GAP: u64 = 256 << 10;

/// A start that needs more chunks than this gets the rest on demand.
const MAX_CHUNKS: usize = 1 << 18;

pub struct ChunkList(pub Arc<PackIndex>);

impl StartupPack for ChunkList {
    fn fetch(&self, image: &Image) -> BoxFuture<'static, ()> {
        let spans = spans(image, &self.0.index.runs);
        let fetching = prefetch(&image.fetcher.share, spans, Priority::Startup);
        Box::pin(async { _ = fetching.await })
    }
}

/// The chunks that hold these runs.
fn spans(image: &Image, runs: &[Run]) -> Vec<Span> {
    let extents = |run: &Run| {
        let inode = image.bootstrap.inode(run.nid.get().into());
        inode.and_then(|inode| inode.extents(run.bytes())).unwrap_or_default()
    };
    let mut seen = BTreeSet::new();
    let mut stretch = BTreeSet::new();
    let mut bytes = 0;
    let mut spans = Vec::new();
    for extent in runs.iter().flat_map(extents) {
        if seen.len() >= MAX_CHUNKS {
            break;
        }
        let (blob, positions) = image.span(&extent);
        for position in positions.filter(|&position| seen.insert((extent.blob, position))) {
            stretch.insert((extent.blob, position));
            bytes += u64::from(blob.table.chunks()[position].frame.stored_size);
        }
        if bytes >= STRETCH {
            spans.extend(join(image, std::mem::take(&mut stretch)));
            bytes = 0;
        }
    }
    spans.extend(join(image, stretch));
    spans
}

/// Takes blobs with positions in their chunk tables.
fn join(image: &Image, chunks: BTreeSet<(usize, usize)>) -> Vec<Span> {
    let frame =
        |(blob, position): (usize, usize)| &image.blobs[blob].table.chunks()[position].frame;
    let is_near = |a: &(usize, usize), b: &(usize, usize)| {
        a.0 == b.0 && frame(*b).offset <= frame(*a).stored().end + MAX_GAP
    };
    let span = |near: &[(usize, usize)]| {
        (image.blobs[near[0].0].clone(), near[0].1..near[near.len() - 1].1 + 1)
    };
    Vec::from_iter(chunks).chunk_by(is_near).map(span).collect()
}
