//! The start-up pack: the pages that a start touches, in the order that it touches them.
//!
//! A pack is its compressed index, then zstd frames of whole pages. The manifest holds the index's
//! digest, and the index each frame's, so a frame is checked as it arrives.
//!
//! A pack's pages cannot be checked against the chunks' digests, so an image's identity must cover
//! the pack. A manifest's digest does. A chain ID covers only layers, and hence the pack's [`seal`].

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use crate::codec::{Compressor, Digest, Digester};
use crate::error::require;
use crate::layout::{BLOCK_SIZE, slice_at, struct_at};
use crate::memory::{MappedVec, Memory};
use crate::{Chunk, ChunkTable, Error, Frame, Result, disk_structs};

pub const VERSION: u32 = 1;
/// 256 GiB.
pub const MAX_PAGES: u64 = 1 << 26;
/// Enough for the frames of [`MAX_PAGES`] and half a million runs.
const MAX_INDEX_SIZE: u32 = 16 << 20;
const SEAL_PREFIX: &str = "lazuli pack seal\n";

disk_structs! {
    /// Followed by the frames' records, then the runs.
    Header, 40 {
        bootstrap_layer: Digest,
        frames: U32,
        runs: U32,
    }

    /// The frame is stored raw if that is its `stored_size`. `digest` is the BLAKE3 of its pages.
    FrameRecord, 40 {
        stored_size: U32,
        pages: U32,
        digest: Digest,
    }

    /// Consecutive pages of one file. The frames hold the runs' pages in the runs' order.
    Run, 12 {
        nid: U32,
        page: U32,
        pages: U32,
    }
}

impl Run {
    /// A nid fits, because a bootstrap is at most 2 GiB.
    pub fn new(nid: u64, pages: Range<u32>) -> Self {
        Self {
            nid: (nid as u32).into(),
            page: pages.start.into(),
            pages: (pages.end - pages.start).into(),
        }
    }

    /// The run's pages in its file.
    pub fn page_range(&self) -> Range<u32> {
        self.page.get()..self.page.get().saturating_add(self.pages.get())
    }

    /// The run's place in its file.
    pub fn bytes(&self) -> Range<u64> {
        let start = u64::from(self.page.get()) * BLOCK_SIZE;
        start..start + u64::from(self.pages.get()) * BLOCK_SIZE
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Index {
    /// The SHA-256 of the bootstrap layer whose inodes the runs name.
    pub bootstrap_layer: Digest,
    pub frames: Vec<FrameRecord>,
    pub runs: Vec<Run>,
}

/// The manifest's description of the index, spelled `VERSION:STORED_SIZE:DECODED_SIZE:BLAKE3`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexLocation {
    pub stored_size: u32,
    decoded_size: u32,
    pub digest: Digest,
}

impl Index {
    /// The first bytes of the pack, and how the manifest describes them.
    pub fn encode(&self) -> std::io::Result<(Vec<u8>, IndexLocation)> {
        let header = Header {
            bootstrap_layer: self.bootstrap_layer,
            frames: (self.frames.len() as u32).into(),
            runs: (self.runs.len() as u32).into(),
        };
        let decoded = [header.as_bytes(), self.frames.as_bytes(), self.runs.as_bytes()].concat();
        let stored = zstd::bulk::compress(&decoded, 12)?;
        let digest = Digester::Blake3.digest(&stored);
        let location = IndexLocation {
            stored_size: stored.len() as u32,
            decoded_size: decoded.len() as u32,
            digest,
        };
        Ok((stored, location))
    }

    /// Checks the first bytes of a pack against the manifest's description, and parses them.
    pub fn decode(stored: &[u8], location: &IndexLocation) -> Result<Self> {
        Digester::Blake3.verify(stored, &location.digest)?;
        let mut bytes = vec![0; location.decoded_size as usize];
        Compressor::Zstd.decompress(stored, &mut bytes)?;
        let header: &Header = struct_at(&bytes, 0, "the pack's header")?;
        let frames_offset = size_of::<Header>() as u64;
        let frames: &[FrameRecord] =
            slice_at(&bytes, frames_offset, header.frames.get().into(), "a frame's record")?;
        let runs_offset = frames_offset + size_of_val(frames) as u64;
        let runs = slice_at(&bytes, runs_offset, header.runs.get().into(), "a run of pages")?;
        let index = Self {
            bootstrap_layer: header.bootstrap_layer,
            frames: frames.to_vec(),
            runs: runs.to_vec(),
        };
        if index.pages() > MAX_PAGES {
            return Err(Error::TooLarge {
                what: "the number of pages in the pack",
                limit: MAX_PAGES,
            });
        }
        let framed: u64 = frames.iter().map(|frame| u64::from(frame.pages.get())).sum();
        require!(framed == index.pages(), "the pack's frames and runs differ in length");
        Ok(index)
    }

    /// How many pages the pack holds.
    pub fn pages(&self) -> u64 {
        self.runs.iter().map(|run| u64::from(run.pages.get())).sum()
    }

    /// Describes the pack as a blob whose chunks are the frames, so that it is fetched like any other.
    pub fn chunk_table(&self, location: &IndexLocation) -> Result<ChunkTable> {
        let mut page = 0;
        let mut offset = u64::from(location.stored_size);
        let mut chunks = MappedVec::new(Memory::anonymous(self.frames.len() * size_of::<Chunk>())?);
        for (index, record) in (0..).zip(&self.frames) {
            let size = record.pages.get().saturating_mul(BLOCK_SIZE as u32);
            let stored_size = record.stored_size.get();
            require!((1..=size).contains(&stored_size), "a frame of the pack has impossible sizes");
            let compressor = if stored_size == size { Compressor::None } else { Compressor::Zstd };
            let checkpoint = Default::default();
            let frame = Frame { offset, stored_size, decoded_size: size, compressor, checkpoint };
            chunks.push(Chunk {
                page,
                size,
                index,
                frame,
                offset_in_frame: 0,
                digest: record.digest,
            });
            (page, offset) = (page.saturating_add(record.pages.get()), frame.stored().end);
        }
        let table = ChunkTable::new(chunks, Digester::Blake3);
        table.check_frames("of the pack")?;
        Ok(table)
    }
}

/// The content of the layer that seals a pack whose annotation has this text.
pub fn seal(annotation: &str) -> Vec<u8> {
    format!("{SEAL_PREFIX}{annotation}").into_bytes()
}

impl fmt::Display for IndexLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{VERSION}:{}:{}:{}",
            self.stored_size,
            self.decoded_size,
            hex::encode(self.digest)
        )
    }
}

impl FromStr for IndexLocation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut fields = text.split(':');
        let version = fields.next().unwrap_or_default();
        if version.parse() != Ok(VERSION) {
            return Err(Error::Unsupported(format!("version {version:?} of the pack format")));
        }
        let mut parse = || {
            let mut size = || fields.next()?.parse().ok().filter(|&size| size > 0);
            let stored_size = size()?;
            let decoded_size = size()?;
            Some(Self {
                stored_size,
                decoded_size,
                digest: hex::FromHex::from_hex(fields.next()?).ok()?,
            })
        };
        let location =
            parse().ok_or_else(|| Error::Malformed("the pack's annotation is malformed".into()))?;
        if location.stored_size.max(location.decoded_size) > MAX_INDEX_SIZE {
            return Err(Error::TooLarge {
                what: "the size of the pack's index",
                limit: MAX_INDEX_SIZE.into(),
            });
        }
        Ok(location)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index() -> Index {
        let frame = |stored: u32, pages: u32| FrameRecord {
            stored_size: stored.into(),
            pages: pages.into(),
            digest: [1; 32],
        };
        let run =
            |nid: u32, pages: u32| Run { nid: nid.into(), page: 7.into(), pages: pages.into() };
        Index {
            bootstrap_layer: [9; 32],
            frames: vec![frame(100, 3), frame(4096, 1)],
            runs: vec![run(5, 2), run(6, 2)],
        }
    }

    #[test]
    fn an_index_reads_back_and_places_its_frames() {
        let (stored, location) = index().encode().unwrap();
        let location: IndexLocation = location.to_string().parse().unwrap();
        assert_eq!(Index::decode(&stored, &location).unwrap(), index());
        let table = index().chunk_table(&location).unwrap();
        let last = &table.chunks()[1];
        assert_eq!((last.page, last.frame.offset), (3, stored.len() as u64 + 100));
        assert_eq!(last.frame.compressor, Compressor::None);
    }

    #[test]
    fn damaged_inconsistent_and_newer_indexes_are_refused() {
        let (mut stored, location) = index().encode().unwrap();
        stored[10] ^= 1;
        assert_eq!(Index::decode(&stored, &location), Err(Error::DigestMismatch));

        let (stored, location) = Index { runs: Vec::new(), ..index() }.encode().unwrap();
        assert!(matches!(Index::decode(&stored, &location), Err(Error::Malformed(_))));

        let newer = format!("2{}", &location.to_string()[1..]);
        assert!(matches!(newer.parse::<IndexLocation>(), Err(Error::Unsupported(_))));
    }
}
