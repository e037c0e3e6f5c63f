//! Where things lie on the disk: the bootstrap, then each blob at its mapped address, and zeros between.

use std::io;
use std::ops::Range;

use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::{Bootstrap, Extent};
use serde::{Deserialize, Serialize};

use crate::{Image, Uncached};

/// The places of an image's parts on its disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layout {
    /// The bytes of the bootstrap and of each blob, ascending and disjoint.
    pub parts: Vec<Range<u64>>,
}

/// Bytes of the disk that lie in one part.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    pub part: usize,
    /// These count from the start of the part.
    pub bytes: Range<u64>,
}

impl Layout {
    /// Puts each blob where the bootstrap maps it, as a guest's kernel expects.
    pub fn of(bootstrap: &Bootstrap) -> lazuli_rafs::Result<Self> {
        let blobs = bootstrap.blobs().iter().map(|blob| {
            let start = u64::from(blob.mapped_block) * BLOCK_SIZE;
            start..start + u64::from(blob.blocks) * BLOCK_SIZE
        });
        let parts: Vec<_> =
            std::iter::once(0..bootstrap.bytes().len() as u64).chain(blobs).collect();
        match parts.is_sorted_by(|a, b| a.end <= b.start) {
            true => Ok(Self { parts }),
            false => Err(lazuli_rafs::Error::Malformed(
                "its blobs overlap or are out of order on a flat disk; convert it again".into(),
            )),
        }
    }

    /// Lays the parts one behind the other, for a reader that is no kernel.
    pub fn packed(bootstrap: &Bootstrap) -> Self {
        let blobs = bootstrap.blobs().iter().map(|blob| u64::from(blob.blocks) * BLOCK_SIZE);
        let sizes = std::iter::once(bootstrap.bytes().len() as u64).chain(blobs);
        let parts = sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end));
        Self { parts: parts.collect() }
    }

    /// The disk's size in bytes.
    pub fn size(&self) -> u64 {
        self.parts.last().map_or(0, |last| last.end)
    }

    /// Splits bytes of the disk by part, and leaves out what lies between the parts or behind them.
    pub fn pieces(&self, bytes: Range<u64>) -> impl Iterator<Item = Piece> {
        let first = self.parts.partition_point(|part| part.end <= bytes.start);
        self.parts.iter().enumerate().skip(first).map_while(move |(index, part)| {
            let start = bytes.start.max(part.start);
            let end = bytes.end.min(part.end);
            (start < end)
                .then(|| Piece { part: index, bytes: start - part.start..end - part.start })
        })
    }

    pub(crate) fn extents(&self, bytes: Range<u64>) -> Vec<Extent> {
        self.pieces(bytes).filter_map(Piece::into_extent).collect()
    }

    /// Fills `buffer` from `offset` on. Its extents must be ready.
    pub(crate) fn copy(
        &self,
        image: &Image,
        uncached: &Uncached,
        offset: u64,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let mut filled = 0;
        for piece in self.pieces(offset..offset + buffer.len() as u64) {
            let inside = piece.bytes.start as usize..piece.bytes.end as usize;
            let start = (self.parts[piece.part].start + piece.bytes.start - offset) as usize;
            buffer[filled..start].fill(0);
            filled = start + inside.len();
            match piece.into_extent() {
                Some(extent) => image.copy(&[extent], uncached, &mut buffer[start..filled])?,
                None => buffer[start..filled].copy_from_slice(&image.bootstrap.bytes()[inside]),
            }
        }
        buffer[filled..].fill(0);
        Ok(())
    }
}

impl Piece {
    fn into_extent(self) -> Option<Extent> {
        Some(Extent { blob: self.part.checked_sub(1)?, bytes: self.bytes })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn pieces_are_the_bytes_that_lie_in_parts(
            shape in prop::collection::vec((0..5u64, 1..9u64), 1..8),
            start in 0..90u64,
            len in 0..60u64,
        ) {
            let mut end = 0;
            let place = |(gap, size)| {
                end += gap + size;
                end - size..end
            };
            let layout = Layout { parts: shape.into_iter().map(place).collect() };
            let found = layout.pieces(start..start + len).flat_map(|piece| {
                piece.bytes.map(move |byte| (piece.part, byte))
            });
            let expected = (start..start + len).filter_map(|byte| {
                let part = layout.parts.iter().position(|part| part.contains(&byte))?;
                Some((part, byte - layout.parts[part].start))
            });
            prop_assert_eq!(found.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        }
    }
}
