//! Where a file's stored bytes belong: all in one piece, or spread out by one of the four sparse
//! formats (old GNU, and PAX 0.0, 0.1 and 1.0).

use std::io::{self, Read};
use std::ops::Range;

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use super::BLOCK;
use super::header::{FullHeader, number};
use super::pax::{Records, decimal};
use crate::error::Fault;
use crate::limits;

const BAD_MAP: Fault = Fault::Field("sparse map");

#[derive(Debug, Default)]
pub struct Content {
    pub size: u64,
    position: u64,
    /// The stored parts that have not been read in full, last first.
    extents: Vec<Range<u64>>,
}

impl Content {
    /// Reads the entry's sparse map, if it has one. `tar` is limited to the entry's stored bytes.
    pub fn open(full: &FullHeader, tar: &mut io::Take<impl Read>) -> Result<Self, Fault> {
        let pax_size = full.pax.get("GNU.sparse.realsize").or(full.pax.get("GNU.sparse.size"));
        let (size, map) = if full.header.entry_type().is_gnu_sparse() {
            let header = full.header.as_gnu().ok_or(BAD_MAP)?;
            (number(&header.realsize), gnu_map(header, tar.get_mut())?)
        } else if let Some(size) = pax_size {
            let map = match full.pax.get("GNU.sparse.major") {
                Some(b"1") => inline_map(tar)?,
                Some(b"0") | None => record_map(&full.pax).ok_or(BAD_MAP)?,
                Some(_) => return Err(BAD_MAP),
            };
            (decimal(size), map)
        } else {
            (Some(tar.limit()), vec![0, tar.limit()])
        };
        size.and_then(|size| Self::new(size, &map, tar.limit())).ok_or(BAD_MAP)
    }

    /// `map` holds offsets and lengths in turn.
    fn new(size: u64, map: &[u64], stored: u64) -> Option<Self> {
        let (pairs, []) = map.as_chunks() else { return None };
        let mut extents = Vec::new();
        let mut end = 0;
        let mut total = 0;
        for &[offset, length] in pairs.iter().filter(|[_, length]| *length > 0) {
            if offset < end {
                return None;
            }
            end = offset.checked_add(length)?;
            total += length;
            extents.push(offset..end);
        }
        extents.reverse();
        (end <= size && total == stored).then_some(Self { size, position: 0, extents })
    }

    /// How many bytes lie between the position and the next stored ones, or the end.
    pub fn hole_ahead(&self) -> u64 {
        let end = self.extents.last().map_or(self.size, |extent| extent.start);
        end.saturating_sub(self.position)
    }

    /// `length` is at most [`Self::hole_ahead`].
    pub fn skip_hole(&mut self, length: u64) {
        self.position += length;
    }

    pub fn read(&mut self, tar: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
        let next = self.extents.last().cloned().unwrap_or(self.size..self.size);
        let in_hole = self.position < next.start;
        let available = if in_hole { next.start } else { next.end } - self.position;
        let length = available.min(buffer.len() as u64) as usize;
        if in_hole {
            buffer[..length].fill(0);
        } else {
            tar.read_exact(&mut buffer[..length])?;
        }
        self.position += length as u64;
        self.extents.pop_if(|extent| extent.end == self.position);
        Ok(length)
    }
}

fn gnu_map(header: &GnuHeader, tar: &mut impl Read) -> Result<Vec<u64>, Fault> {
    let mut map = Vec::new();
    let mut add = |slots: &[GnuSparseHeader]| {
        for slot in slots.iter().take_while(|slot| slot.offset[0] != 0) {
            map.push(number(&slot.offset).ok_or(BAD_MAP)?);
            map.push(number(&slot.numbytes).ok_or(BAD_MAP)?);
        }
        limits::SPARSE_EXTENTS.check(map.len() as u64 / 2)
    };
    add(&header.sparse)?;
    let mut extended = header.is_extended();
    while extended {
        let mut block = GnuExtSparseHeader::new();
        tar.read_exact(block.as_mut_bytes())?;
        add(block.sparse())?;
        extended = block.is_extended();
    }
    Ok(map)
}

/// Format 0.0 repeats two records for each extent; 0.1 lists all numbers in one.
fn record_map(pax: &Records) -> Option<Vec<u64>> {
    let keys = [&b"GNU.sparse.map"[..], b"GNU.sparse.offset", b"GNU.sparse.numbytes"];
    let values = pax.iter().filter(|(key, value)| keys.contains(key) && !value.is_empty());
    values.flat_map(|(_, value)| value.split(|&byte| byte == b',')).map(decimal).collect()
}

/// Format 1.0 starts the data with whole blocks of lines: a count, then the numbers.
fn inline_map(tar: &mut impl Read) -> Result<Vec<u64>, Fault> {
    let mut numbers = Vec::<u64>::new();
    let mut line = Vec::new();
    loop {
        let mut block = [0; BLOCK];
        tar.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' && line.len() < BLOCK {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line).filter(|_| byte == b'\n').ok_or(BAD_MAP)?);
            line.clear();
            limits::SPARSE_EXTENTS.check(numbers[0])?;
            if numbers.len() as u64 > 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}
