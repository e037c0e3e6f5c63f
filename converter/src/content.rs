//! A converted image's file data, downloaded to temporary files and read chunk by chunk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use futures_util::{StreamExt, TryStreamExt, stream};
use lazuli_rafs::layout::ChunkIndex;
use lazuli_rafs::{Chunk, Frame};
use lazuli_registry::oci::{Descriptor, MediaType};
use lazuli_registry::{Hasher, Lane, Repository};

use crate::converted::{Converted, Tree};
use crate::pipe::oci_digest;
use crate::{Error, Progress, source};

const DOWNLOADS_AT_ONCE: usize = 3;
/// Files that are neighbours in the tree are mostly so in a frame too, but for their subfolders.
const RECENT_FRAMES: usize = 4;

#[derive(Debug)]
pub struct Content {
    pub tree: Tree,
    /// One for each of the bootstrap's blobs.
    files: Vec<File>,
}

impl Content {
    pub async fn download(
        repository: &Repository,
        image: &Converted,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self, Error> {
        let mut tree = image.tree(repository).await?;
        let mut descriptors = Vec::new();
        for (blob, table) in tree.bootstrap.blobs().iter().zip(&mut tree.tables) {
            let listed = |id: &str| image.layer(id).ok_or_else(|| Error::Unlisted(id.into()));
            descriptors.push(match (listed(&blob.id), hex::FromHex::from_hex(&blob.id)) {
                // nydusify does not list the gzip layers that it has indexed.
                (Err(_), Ok(id)) if blob.is_layer() => {
                    let size = blob.entry.compressed_size.get();
                    Descriptor::new(MediaType::ImageLayerGzip, size, oci_digest(id))
                }
                (layer, _) => source::descriptor(layer?)?,
            });
            if let Some((holder, range)) = blob.context() {
                let holder = source::descriptor(listed(&holder)?)?;
                let stored = repository.range(holder.digest(), range, Lane::Demand).await?;
                table.locate_frames(
                    blob,
                    &stored.collect().await?,
                    vec![0; blob.context_size()?],
                )?;
            }
        }
        descriptors.iter().for_each(|blob| progress(Progress::Expected(blob.size())));
        let files = stream::iter(&descriptors).map(|blob| spool(repository, blob, progress));
        Ok(Self { tree, files: files.buffered(DOWNLOADS_AT_ONCE).try_collect().await? })
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { content: self, recent: VecDeque::new(), stored: Vec::new(), scratch: Vec::new() }
    }
}

impl Tree {
    /// The blob and the chunk that one of a file's indexes names. Every file in the tree has them.
    pub fn chunk(&self, index: &ChunkIndex) -> Option<(usize, &Chunk)> {
        let blob = usize::from(index.device).checked_sub(1)?;
        let chunks = self.tables.get(blob)?.chunks();
        let position = chunks.binary_search_by_key(&index.block.get(), |chunk| chunk.page).ok()?;
        Some((blob, &chunks[position]))
    }
}

/// Checks a blob against its digest, and keeps it in an unnamed file.
pub async fn spool(
    repository: &Repository,
    blob: &Descriptor,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<File, Error> {
    let mut file = tempfile::tempfile().map_err(Error::Spool)?;
    let (mut body, mut hasher) = (repository.blob(blob).await?, Hasher::default());
    while let Some(piece) = body.next().await.transpose()? {
        hasher.update(&piece);
        file.write_all(&piece).map_err(Error::Spool)?;
        progress(Progress::Downloaded(piece.len() as u64));
    }
    hasher.verify(blob.digest())?;
    Ok(file)
}

/// Fills `buffer` with a range of a spooled blob.
pub fn read_range(file: &File, range: Range<u64>, buffer: &mut Vec<u8>) -> Result<(), Error> {
    if range.end > file.metadata().map_err(Error::Spool)?.len() {
        return Err(Error::Bootstrap(lazuli_rafs::Error::OutOfBounds("a chunk")));
    }
    buffer.resize((range.end - range.start) as usize, 0);
    file.read_exact_at(buffer, range.start).map_err(Error::Spool)
}

#[derive(Debug)]
pub struct Reader<'a> {
    content: &'a Content,
    /// Decoded frames with their blobs, newest first.
    recent: VecDeque<((usize, Frame), Vec<u8>)>,
    stored: Vec<u8>,
    scratch: Vec<u8>,
}

impl Reader<'_> {
    /// The chunk's bytes, if they match its digest.
    pub fn read(&mut self, blob: usize, chunk: &Chunk) -> Result<&[u8], Error> {
        let Content { tree, files } = self.content;
        let (table, key) = (&tree.tables[blob], (blob, chunk.frame));
        let damaged = |source| Error::Chunk {
            blob: tree.bootstrap.blobs()[blob].id.clone(),
            index: chunk.index,
            source,
        };
        let position = match self.recent.iter().position(|(other, _)| *other == key) {
            Some(position) => position,
            None => {
                read_range(&files[blob], chunk.frame.stored(), &mut self.stored)?;
                let frame =
                    table.decode(chunk, &self.stored, &mut self.scratch).map_err(damaged)?;
                let is_full = self.recent.len() == RECENT_FRAMES;
                let mut buffer = self.recent.pop_back_if(|_| is_full).unzip().1.unwrap_or_default();
                frame.clone_into(&mut buffer);
                self.recent.push_front((key, buffer));
                0
            }
        };
        table.verified(chunk, &self.recent[position].1).map_err(damaged)
    }
}
