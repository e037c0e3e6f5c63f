//! An image's files: its validated bootstrap, and where each chunk is stored.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use lazuli_rafs::layout::ChunkIndex;
use lazuli_rafs::oci::{MAX_BOOTSTRAP_LAYER_SIZE, with_bootstrap};
use lazuli_rafs::{Blob, Bootstrap, Chunk, ChunkTable, check_limit};
use lazuli_registry::oci::{Descriptor, Digest};

use crate::fetch::{Fetcher, verify};
use crate::{Category, Error, Result, Storage};

const UNPACK_BUFFER: usize = 256 << 10;
const CONTEXTS_AT_ONCE: usize = 16;

/// A bootstrap that a kernel may be shown.
#[derive(Debug)]
pub struct Tree {
    pub bootstrap: Bootstrap,
    /// One for each of the bootstrap's blobs.
    pub tables: Vec<ChunkTable>,
}

/// The [`Category::Document`] key of a blob's context table, if it has one.
///
/// No digest covers the table. So it is kept for one [`crate::Options::origin`] alone, and whoever
/// finds that the blob's chunks stay corrupt should remove it.
pub fn context_key(origin: &str, blob: &Blob) -> Option<String> {
    blob.context().map(|_| format!("context table of sha256:{} in {origin}", blob.id))
}

/// The digest that a bootstrap spells as a blob's id.
pub fn blob_digest(id: &str) -> Result<Digest> {
    Ok(Digest::try_from(format!("sha256:{id}")).map_err(|_| lazuli_rafs::Error::NotRafs)?)
}

impl Tree {
    /// Validates a bootstrap that was just built. No context table is read, so the frames of
    /// chunks in the zran form stay unknown.
    pub fn from_bytes(bootstrap: Vec<u8>) -> lazuli_rafs::Result<Self> {
        let bootstrap = Bootstrap::parse(bootstrap.into())?;
        let tables = bootstrap.chunk_tables()?;
        bootstrap.validate(&tables)?;
        Ok(Self { bootstrap, tables })
    }

    /// The blob's position and the chunk that one of a file's indexes names.
    /// Every file in the tree has them.
    pub fn chunk(&self, index: &ChunkIndex) -> Option<(usize, &Chunk)> {
        let blob = usize::from(index.device).checked_sub(1)?;
        Some((blob, self.tables.get(blob)?.starting_at(index.block.get())?))
    }

    pub(crate) async fn fetch(
        fetcher: &Fetcher<'_>,
        layer: &Descriptor,
        origin: &str,
    ) -> Result<Self> {
        let bytes = fetch_bootstrap(fetcher, layer).await?;
        tracing::debug!("the bootstrap is unpacked");
        let validated = fetcher.blocking(move |_, budget| {
            let bootstrap = Bootstrap::parse(bytes)?;
            let tables = bootstrap.chunk_tables_in(|size| budget.allocate(size as u64))?;
            bootstrap.validate(&tables)?;
            Ok(Self { bootstrap, tables })
        });
        let Self { bootstrap, tables } = validated.await?;
        tracing::debug!("the bootstrap is valid");

        let blobs = bootstrap.blobs().iter().zip(tables);
        let located = blobs.map(|(blob, table)| locate_frames(fetcher, origin, blob, table));
        let located = stream::iter(Vec::from_iter(located)).buffered(CONTEXTS_AT_ONCE);
        let tables = located.try_collect().await?;
        Ok(Self { bootstrap, tables })
    }
}

async fn fetch_bootstrap(fetcher: &Fetcher<'_>, layer: &Descriptor) -> Result<Bytes> {
    if let Some(bootstrap) = fetcher.stored(Category::Bootstrap, layer.digest().as_ref()).await? {
        return Ok(bootstrap);
    }
    check_limit("its layer", layer.size(), MAX_BOOTSTRAP_LAYER_SIZE)?;
    let stored = fetcher.download(layer.digest(), 0..layer.size()).await?;
    tracing::debug!("the bootstrap has arrived");
    let digest = layer.digest().clone();
    let unpacked = fetcher.blocking(move |storage, _| unpack(storage, &digest, &stored)).await;
    let bootstrap = unpacked.inspect_err(|_| fetcher.source.forget(layer.digest()))?;
    fetcher.budget.count_unpacking(layer.size(), bootstrap.len() as u64)?;
    Ok(bootstrap)
}

/// Checks the layer, and stores the bootstrap that it holds.
fn unpack(storage: &dyn Storage, digest: &Digest, layer: &[u8]) -> Result<Bytes> {
    verify(layer, digest)?;
    let stored = with_bootstrap(layer, |content| {
        let mut content = io::BufReader::with_capacity(UNPACK_BUFFER, content);
        storage.put_bootstrap(digest.as_ref(), &mut content)
    });
    stored.map_err(Error::BootstrapLayer)?.map_err(|error| match error.kind() {
        // These come from the inflater, and not from the disk.
        ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => {
            Error::BootstrapLayer(error.kind().into())
        }
        _ => Error::Storage(error),
    })
}

/// Completes a table with its blob's context table, if the bootstrap alone does not locate its frames.
async fn locate_frames(
    fetcher: &Fetcher<'_>,
    origin: &str,
    blob: &Blob,
    mut table: ChunkTable,
) -> Result<ChunkTable> {
    let Some(((holder, range), key)) = blob.context().zip(context_key(origin, blob)) else {
        return Ok(table);
    };
    let size = blob.context_size()? as u64;
    let known = fetcher.stored(Category::Document, &key).await?;
    let is_new = known.is_none();
    let stored = match known {
        Some(stored) => stored,
        None => fetcher.download(&blob_digest(&holder)?, range).await?,
    };
    fetcher.budget.count_unpacking(stored.len() as u64, size)?;
    let blob = blob.clone();
    let located = fetcher.blocking(move |storage, budget| {
        let corrupt = |source| Error::Context { blob: format!("sha256:{}", blob.id), source };
        table.locate_frames(&blob, &stored, budget.allocate(size)?).map_err(corrupt)?;
        if is_new {
            storage.put(Category::Document, &key, &stored).map_err(Error::Storage)?;
        }
        Ok(table)
    });
    located.await
}
