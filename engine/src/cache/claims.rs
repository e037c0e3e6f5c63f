//! What the images that share a store say its chunks hold.
//!
//! An image may have millions of chunks, so lists of claims are compared and merged as streams.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use bytes::Bytes;
use lazuli_rafs::codec::Digest;
use lazuli_rafs::layout::blocks;
use lazuli_rafs::{Chunk, ChunkTable};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const WRITE_BUFFER_SIZE: usize = 256 << 10;

/// A statement that some pages of a blob hold the bytes with this digest.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Claim {
    page: U32,
    pub size: U32,
    pub digest: Digest,
}

impl Claim {
    pub fn of(chunk: &Chunk) -> Self {
        Self { page: chunk.page.into(), size: chunk.size.into(), digest: chunk.digest }
    }

    pub fn pages(&self) -> Range<u32> {
        let first = self.page.get();
        first..first.saturating_add(blocks(self.size.get().into()) as u32)
    }
}

/// The claims in a file of the cache, in ascending order and without overlap.
///
/// It maps the file, so it is held only briefly: a mapped file that is cut kills its reader.
#[derive(Debug, Default)]
pub struct RecordedClaims(Bytes);

impl RecordedClaims {
    /// Gives `None` unless `bytes` is a whole number of claims.
    pub fn parse(bytes: Bytes) -> Option<Self> {
        bytes.len().is_multiple_of(size_of::<Claim>()).then_some(Self(bytes))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Claim> {
        <[Claim]>::ref_from_bytes(&self.0).unwrap_or_default().iter().copied()
    }
}

/// What an image claims of one blob, in ascending order.
pub fn of_table(table: &ChunkTable) -> impl Iterator<Item = Claim> {
    table.chunks().iter().map(Claim::of)
}

/// Merges two ascending lists. A claim that is in both comes out once.
pub fn merge(
    first: impl Iterator<Item = Claim>,
    second: impl Iterator<Item = Claim>,
) -> impl Iterator<Item = Claim> {
    let mut first = first.peekable();
    let mut second = second.peekable();
    std::iter::from_fn(move || match (first.peek(), second.peek()) {
        (Some(a), Some(b)) if a == b => first.next().and(second.next()),
        (Some(a), Some(b)) if a.page.get() <= b.page.get() => first.next(),
        (_, Some(_)) => second.next(),
        (_, None) => first.next(),
    })
}

/// Whether two ascending lists say the same of every page that both speak of.
pub fn agree(first: impl Iterator<Item = Claim>, second: impl Iterator<Item = Claim>) -> bool {
    merge(first, second).is_sorted_by(|a, b| a.pages().end <= b.pages().start)
}

/// Sorts claims that were noted in any order, and drops repeats.
pub fn sorted(mut claims: Vec<Claim>) -> Vec<Claim> {
    claims.sort_unstable_by_key(|claim| claim.page.get());
    claims.dedup();
    claims
}

/// Writes claims, or any other small records.
pub fn write(
    records: impl Iterator<Item = impl IntoBytes + Immutable>,
    out: impl Write,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(WRITE_BUFFER_SIZE, out);
    for record in records {
        out.write_all(record.as_bytes())?;
    }
    out.flush()
}

/// A name that two tables share only if they claim the same.
pub fn fingerprint(table: &ChunkTable) -> String {
    let mut hasher = blake3::Hasher::new();
    // Writing to a hasher cannot fail.
    _ = write(of_table(table), &mut hasher);
    hasher.finalize().to_hex().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(list: &[(u32, u32, u8)]) -> impl Iterator<Item = Claim> {
        list.iter().map(|&(page, size, digest)| Claim {
            page: page.into(),
            size: size.into(),
            digest: [digest; 32],
        })
    }

    #[test]
    fn different_parts_of_a_blob_agree() {
        let first = [(0, 5000, 1), (3, 1, 3)];
        let second = [(2, 4096, 2), (3, 1, 3)];
        assert!(agree(claims(&first), claims(&second)));
        let merged = merge(claims(&first), claims(&second));
        assert!(merged.eq(claims(&[(0, 5000, 1), (2, 4096, 2), (3, 1, 3)])));
    }

    #[test]
    fn another_digest_size_or_border_disagrees() {
        for other in [(0, 5000, 2), (0, 5001, 1), (1, 10, 1)] {
            assert!(!agree(claims(&[(0, 5000, 1)]), claims(&[other])));
            assert!(!agree(claims(&[other]), claims(&[(0, 5000, 1)])));
        }
    }
}
