//! The pages of a disk that can be read straight from the cache's files.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use lazuli_rafs::layout::{BLOCK_SIZE, blocks};

use super::wire::{Offer, first_words};
use super::{Layout, Piece};
use crate::sys::SharedWords;

/// A reader's view of an [`Offer`], with its bits mapped.
pub struct Stored {
    pub layout: Layout,
    /// Each part of the layout has one file.
    pub files: Vec<File>,
    first_words: Vec<usize>,
    words: SharedWords,
}

impl Stored {
    /// Takes the offer with which the daemon begins.
    pub(super) fn receive(peer: &UnixStream) -> io::Result<Self> {
        let Offer { layout, stored, files } = Offer::receive(peer)?;
        let first_words = first_words(&layout);
        let words = SharedWords::map(&stored, first_words[layout.parts.len()])?;
        Ok(Self { layout, files, first_words, words })
    }

    fn has(&self, part: usize, page: u64) -> bool {
        let word = self.words.get(self.first_words[part] + page as usize / 64);
        word.is_some_and(|word| word.load(Ordering::Acquire) >> (page % 64) & 1 == 1)
    }

    /// Whether all of the piece may be read from its part's file.
    pub fn holds(&self, Piece { part, bytes }: &Piece) -> bool {
        (bytes.start / BLOCK_SIZE..blocks(bytes.end)).all(|page| self.has(*part, page))
    }

    /// The file and offset of these bytes of the disk, if one file stores them all.
    pub fn find(&self, wanted: Range<u64>) -> Option<(&File, u64)> {
        let len = wanted.end - wanted.start;
        let piece = self.layout.pieces(wanted).next()?;
        (piece.bytes.end - piece.bytes.start == len && self.holds(&piece))
            .then(|| (&self.files[piece.part], piece.bytes.start))
    }

    /// All that is stored, in the order of the disk.
    pub fn runs(&self) -> Vec<Piece> {
        let mut runs: Vec<Piece> = Vec::new();
        for (part, bytes) in self.layout.parts.iter().enumerate() {
            for page in (0..blocks(bytes.end - bytes.start)).filter(|&page| self.has(part, page)) {
                let bytes = page * BLOCK_SIZE..(page + 1) * BLOCK_SIZE;
                match runs.last_mut() {
                    Some(last) if last.part == part && last.bytes.end == bytes.start => {
                        last.bytes.end = bytes.end
                    }
                    _ => runs.push(Piece { part, bytes }),
                }
            }
        }
        runs
    }

    /// Where on the disk a piece begins.
    pub fn start_of(&self, piece: &Piece) -> u64 {
        self.layout.parts[piece.part].start + piece.bytes.start
    }
}
