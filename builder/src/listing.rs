//! The compressed form in which a part keeps its entries and chunks, in memory and in a registry.
//!
//! After [`MAGIC`] comes a zstd frame of postcard values: a list of layers, each a list of entries,
//! then the [`Content`], and for an index its chunks' locations. Entries are written and read one by
//! one, since millions of them would take gigabytes.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use crate::blob::Chunk;
use crate::entry::Entry;
use crate::part::{Blob, Place};

/// Starts a listing, and ends with its version.
const MAGIC: &[u8] = b"lazuli listing 1\n";
const MAX_DECODED_SIZE: u64 = 4 << 30;
/// Few layers have more bytes of entries than this, so few need a file.
const SPOOL_MEMORY: usize = 4 << 20;

/// Where the content of a part's files lies.
#[derive(Debug, Serialize, Deserialize)]
pub struct Content {
    pub chunks: Vec<Chunk>,
    /// The chunks of each file in turn.
    pub places: Vec<Place>,
    pub blob: Option<Blob>,
}

/// All that a listing holds.
#[derive(Debug)]
pub struct Decoded {
    pub layers: Vec<Vec<Entry>>,
    pub content: Content,
}

/// Spools entries, because a listing gives their number before them.
#[derive(Debug)]
pub struct Writer {
    spool: BufWriter<SpooledTempFile>,
    layers: Vec<SpooledLayer>,
    current: SpooledLayer,
    encoded: Vec<u8>,
}

#[derive(Debug, Default)]
struct SpooledLayer {
    entries: usize,
    bytes: u64,
}

impl Writer {
    pub fn new() -> Self {
        Self {
            spool: BufWriter::new(SpooledTempFile::new(SPOOL_MEMORY)),
            layers: Vec::new(),
            current: SpooledLayer::default(),
            encoded: Vec::new(),
        }
    }

    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    pub fn add(&mut self, entry: &Entry) -> io::Result<()> {
        self.encoded.clear();
        postcard::to_io(entry, &mut self.encoded).map_err(io::Error::other)?;
        self.current.entries += 1;
        self.current.bytes += self.encoded.len() as u64;
        self.spool.write_all(&self.encoded)
    }

    pub fn end_layer(&mut self) {
        self.layers.push(std::mem::take(&mut self.current));
    }

    pub fn finish(self, content: &Content) -> io::Result<Vec<u8>> {
        let mut spool = self.spool.into_inner()?;
        spool.rewind()?;
        let mut zstd = BufWriter::new(zstd::Encoder::new(MAGIC.to_vec(), 3)?);
        // `to_io` would flush, which ends a zstd block and so changes the listing's digest.
        let length = |length: usize| postcard::to_stdvec(&length).map_err(io::Error::other);
        zstd.write_all(&length(self.layers.len())?)?;
        for layer in self.layers {
            zstd.write_all(&length(layer.entries)?)?;
            io::copy(&mut Read::take(&mut spool, layer.bytes), &mut zstd)?;
        }
        zstd = postcard::to_io(content, zstd).map_err(io::Error::other)?;
        if let Some(index) = content.blob.as_ref().filter(|blob| blob.is_index()) {
            zstd = postcard::to_io(&index.locations, zstd).map_err(io::Error::other)?;
        }
        zstd.into_inner()?.finish()
    }
}

/// Hands each entry to `visit` with its layer's number. Returns the number of layers too.
/// Gives up if the listing is damaged, or `visit` does.
pub fn read(
    listing: &[u8],
    mut visit: impl FnMut(usize, Entry) -> Option<()>,
) -> Option<(usize, Content)> {
    let zstd = zstd::Decoder::with_buffer(listing.strip_prefix(MAGIC)?).ok()?;
    let mut values = Values(BufReader::new(zstd.take(MAX_DECODED_SIZE)), [0; _]);
    let layer_count = values.next()?;
    for layer in 0..layer_count {
        for _ in 0..values.next::<usize>()? {
            visit(layer, values.next()?)?;
        }
    }
    let mut content: Content = values.next()?;
    if let Some(index) = content.blob.as_mut().filter(|blob| blob.is_index()) {
        index.locations = values.next()?;
    }
    Some((layer_count, content))
}

pub fn decode(listing: &[u8]) -> Option<Decoded> {
    let mut layers = Vec::<Vec<Entry>>::new();
    let (layer_count, content) = read(listing, |layer, entry| {
        layers.resize_with(layer + 1, Vec::new);
        layers[layer].push(entry);
        Some(())
    })?;
    layers.resize_with(layer_count, Vec::new);
    layers.iter_mut().for_each(Vec::shrink_to_fit);
    Some(Decoded { layers, content })
}

/// A stream, and the room that postcard needs to read from it.
struct Values<R>(R, [u8; 4096]);

impl<R: Read> Values<R> {
    fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        Some(postcard::from_io((&mut self.0, &mut self.1[..])).ok()?.0)
    }
}
