//! All of an image's file data, downloaded to temporary files and read chunk by chunk.
//!
//! Each blob is checked against its digest as it arrives, and each chunk when it is read.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use futures_util::{StreamExt, TryStreamExt, stream};
use lazuli_rafs::{Chunk, Frame, layer_index};
use lazuli_registry::Hasher;
use lazuli_registry::oci::{Descriptor, MediaType};

use crate::tree::blob_digest;
use crate::{Error, FrameCache, Image, ImageSource, Result, TemporaryStorage, Tree};

const DOWNLOADS_AT_ONCE: usize = 3;
/// Files that are neighbours in the tree are mostly so in a frame too, but for their subfolders.
const RECENT_FRAMES: usize = 4;

/// A whole blob in an unnamed file.
#[derive(Debug)]
pub struct SpooledBlob {
    file: File,
    size: u64,
}

/// An image's tree, with all blobs that it uses.
#[derive(Debug)]
pub struct Content {
    pub tree: Tree,
    /// One for each of the bootstrap's blobs.
    blobs: Vec<SpooledBlob>,
    /// For each of those that has one, its index and where the windows start in that.
    indexes: Vec<Option<(SpooledBlob, u64)>>,
}

/// Reads a [`Content`] on one thread.
#[derive(Debug)]
pub struct ChunkReader<'a> {
    content: &'a Content,
    /// By the blob's position.
    recent: FrameCache<(usize, Frame)>,
    stored: Vec<u8>,
}

#[expect(clippy::needless_pass_by_value, reason = "it is passed to `map_err`")]
fn spool_error(error: io::Error) -> Error {
    Error::Storage(TemporaryStorage::explain(&error))
}

impl SpooledBlob {
    /// Downloads a blob and checks its digest. `on_bytes` gets the size of each piece.
    pub async fn download(
        source: &ImageSource,
        blob: &Descriptor,
        on_bytes: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let mut file = TemporaryStorage::file().map_err(Error::Storage)?;
        let mut body = source.blob(blob).await?;
        let mut hasher = Hasher::default();
        while let Some(piece) = body.next().await.transpose()? {
            hasher.update(&piece);
            file.write_all(&piece).map_err(spool_error)?;
            on_bytes(piece.len() as u64);
        }
        hasher.verify(blob.digest())?;
        Ok(Self { file, size: blob.size() })
    }

    /// Replaces the contents of `buffer` with a range of the blob.
    pub fn read(&self, range: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.clear();
        self.append(range, buffer)
    }

    fn append(&self, range: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        if range.end > self.size {
            return Err(lazuli_rafs::Error::OutOfBounds("a chunk").into());
        }
        let start = buffer.len();
        buffer.resize(start + (range.end - range.start) as usize, 0);
        self.file.read_exact_at(&mut buffer[start..], range.start).map_err(spool_error)
    }
}

impl Image {
    /// The layer of each of the bootstrap's blobs, and then the index of each that has one.
    /// Fails if the manifest omits one that the image needs, since a registry would then not keep it.
    pub fn data_layers(&self) -> Result<Vec<Descriptor>> {
        let listed = |id: &str| {
            let layer = self.manifest.layers().iter().find(|layer| layer.digest().digest() == id);
            layer.cloned().ok_or_else(|| Error::Unlisted(id.into()))
        };
        let mut layers = Vec::new();
        for blob in self.tree.bootstrap.blobs() {
            if let Some((holder, _)) = blob.context() {
                listed(&holder)?;
            }
            layers.push(match listed(&blob.id) {
                // nydusify does not list the gzip layers that it has indexed.
                Err(_) if blob.is_layer() => {
                    let size = blob.entry.compressed_size.get();
                    Descriptor::new(MediaType::ImageLayerGzip, size, blob_digest(&blob.id)?)
                }
                layer => layer?,
            });
        }
        for index in self.tree.bootstrap.blobs().iter().filter_map(|blob| blob.layer_index()) {
            layers.push(listed(&index.id)?);
        }
        Ok(layers)
    }
}

impl Content {
    /// Downloads `layers`, which are the [`Image::data_layers`] of the tree's image.
    pub async fn download(
        source: &ImageSource,
        tree: Tree,
        layers: &[Descriptor],
        on_bytes: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let blobs =
            stream::iter(layers).map(|layer| SpooledBlob::download(source, layer, on_bytes));
        let mut blobs: Vec<_> = blobs.buffered(DOWNLOADS_AT_ONCE).try_collect().await?;
        let described = tree.bootstrap.blobs();
        let mut spooled = blobs.split_off(described.len()).into_iter();
        let indexes = described.iter().map(|blob| {
            let index = blob.layer_index()?;
            Some((spooled.next()?, index.windows_offset))
        });
        let indexes = indexes.collect();
        Ok(Self { tree, blobs, indexes })
    }

    /// Replaces the contents of `buffer` with what it takes to decode a frame of this blob.
    fn read_frame(&self, blob: usize, frame: &Frame, buffer: &mut Vec<u8>) -> Result<()> {
        let Some((index, windows_offset)) = &self.indexes[blob] else {
            return self.blobs[blob].read(frame.stored(), buffer);
        };
        let window = frame.window().unwrap_or_default();
        index.read(windows_offset + window.start..windows_offset + window.end, buffer)?;
        match layer_index::in_index(&frame.stored()) {
            Some(range) => index.append(range, buffer),
            None => self.blobs[blob].append(frame.stored(), buffer),
        }
    }

    /// A reader with a cache of frames of its own.
    pub fn reader(&self) -> ChunkReader<'_> {
        ChunkReader { content: self, recent: FrameCache::new(RECENT_FRAMES), stored: Vec::new() }
    }
}

impl ChunkReader<'_> {
    /// Lets `read` see a chunk of the blob at this position, if it matches its digest.
    pub fn read<T>(
        &mut self,
        blob: usize,
        chunk: &Chunk,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let tree = &self.content.tree;
        let table = &tree.tables[blob];
        let damaged = |source| Error::Chunk {
            blob: tree.bootstrap.blobs()[blob].id.clone(),
            index: chunk.index,
            source,
        };
        let decode = |decoded: &mut Vec<u8>| {
            self.content.read_frame(blob, &chunk.frame, &mut self.stored)?;
            decoded.resize(chunk.frame.decoded_size as usize, 0);
            table.decode_into(chunk, &self.stored, decoded).map_err(damaged)
        };
        let read = |frame: &[u8]| table.verified(chunk, frame).map(read).map_err(damaged);
        self.recent.read(&(blob, chunk.frame), decode, read)?
    }
}
