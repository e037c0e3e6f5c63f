//! Decides where each chunk lies in the blob: large files first, as they come, then small files
//! class by class, so that one range of the blob holds files that are used together.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::iter::repeat_n;

use lazuli_rafs::codec::Digest;
use lazuli_rafs::layout::blocks;
use lazuli_usage::Usage;
use serde::{Deserialize, Serialize};

use super::workers::{Batch, Task};
use crate::error::Error;
use crate::limits;
use crate::part::Place;

const SPOOL_BUFFER: usize = 128 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub digest: Digest,
    /// Its number in the blob.
    pub index: u32,
    pub size: u32,
    pub stored_size: u32,
    pub stored_offset: u64,
    /// Its first block in the uncompressed blob.
    pub block: u32,
}

/// The parts of the uncompressed blob, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    /// The chunks that stay in their layer.
    Layer,
    LargeFiles,
    SmallFiles(Usage),
}

#[derive(Debug, Default)]
pub struct Arrangement {
    /// The distinct chunks of each section.
    sections: BTreeMap<Section, Vec<Chunk>>,
    spools: BTreeMap<Usage, BufWriter<File>>,
    /// By serial: each piece's section and position in that section.
    pieces: Vec<(Section, Place)>,
}

impl Arrangement {
    /// Batches must come in order.
    pub fn place(
        &mut self,
        batch: &Batch,
        task: &Task,
        sink: &mut impl Write,
    ) -> Result<(), Error> {
        for piece in &batch.pieces {
            if let Some(position) = piece.in_base {
                self.pieces.extend(repeat_n((piece.section, Place::Base(position)), piece.count));
                continue;
            }
            if let Some(earlier) = task.first_uses.take_earlier(piece) {
                self.pieces.extend(repeat_n(self.pieces[earlier as usize], piece.count));
                continue;
            }
            let stored = &batch.data[piece.range.start..][..piece.stored_size];
            match piece.section {
                _ if !task.compresses => {}
                Section::Layer => {}
                Section::LargeFiles => sink.write_all(stored).map_err(Error::Write)?,
                Section::SmallFiles(class) => self.spool(class, stored).map_err(Error::Spool)?,
            }
            let chunks = self.sections.entry(piece.section).or_default();
            let place = Place::Own(chunks.len() as u32);
            self.pieces.extend(repeat_n((piece.section, place), piece.count));
            if chunks.len() == chunks.capacity() {
                // Doubling could leave a hundred megabytes unused.
                chunks.reserve_exact(chunks.len() / 8 + 64);
            }
            chunks.push(Chunk {
                digest: piece.digest,
                size: piece.range.len() as u32,
                stored_size: stored.len() as u32,
                stored_offset: piece.tar_offset,
                index: 0,
                block: 0,
            });
        }
        Ok(())
    }

    fn spool(&mut self, class: Usage, stored: &[u8]) -> std::io::Result<()> {
        match self.spools.entry(class) {
            Occupied(spool) => spool.into_mut(),
            Vacant(slot) => {
                slot.insert(BufWriter::with_capacity(SPOOL_BUFFER, tempfile::tempfile()?))
            }
        }
        .write_all(stored)
    }

    /// How many chunks stay in their layer. They come first.
    pub fn count_in_layer(&self) -> usize {
        self.sections.get(&Section::Layer).map_or(0, Vec::len)
    }

    /// Appends the small files. Returns the chunks in blob order, and each piece's place.
    /// Chunks that stay in their layer keep their offsets in the tar.
    pub fn finish(self, sink: &mut impl Write) -> Result<(Vec<Chunk>, Vec<Place>), Error> {
        let in_layer = self.count_in_layer();
        for spool in self.spools.into_values() {
            append(spool, sink)?;
        }
        let mut chunks = Vec::with_capacity(self.sections.values().map(Vec::len).sum());
        let mut starts = BTreeMap::new();
        for (section, members) in self.sections {
            starts.insert(section, chunks.len() as u32);
            chunks.extend(members);
        }
        let mut offset = 0;
        let mut block = 0;
        for (chunk, index) in chunks.iter_mut().zip(0..) {
            (chunk.index, chunk.block) = (index, block as u32);
            if index as usize >= in_layer {
                chunk.stored_offset = offset;
                offset += u64::from(chunk.stored_size);
            }
            block += blocks(chunk.size.into());
        }
        limits::BLOB_BYTES.check(offset)?;
        let places = self.pieces.into_iter().map(|(section, place)| match place {
            Place::Own(position) => Place::Own(starts[&section] + position),
            borrowed => borrowed,
        });
        Ok((chunks, places.collect()))
    }
}

fn append(spool: BufWriter<File>, sink: &mut impl Write) -> Result<(), Error> {
    let mut file = spool.into_inner().map_err(|error| Error::Spool(error.into_error()))?;
    file.rewind().map_err(Error::Spool)?;
    let mut spool = BufReader::with_capacity(SPOOL_BUFFER, file);
    while !spool.fill_buf().map_err(Error::Spool)?.is_empty() {
        sink.write_all(spool.buffer()).map_err(Error::Write)?;
        spool.consume(spool.buffer().len());
    }
    Ok(())
}
