//! What follows the chunks in a blob. nydusd finds chunks through `blob.meta`, and their digests
//! through the table of contents and `blob.digest`. Lazuli needs only `blob.meta` of a gzip layer.

use std::io;

use lazuli_rafs::codec::{Compressor, Digest, Digester};
use lazuli_rafs::layer_index;
use lazuli_rafs::layout::{
    BLOCK_SIZE, BlobEntry, CONTEXT_MAGIC, ContextEntryV1, ContextEntryV2, ContextHeader, TocEntry,
    blob_feature, blocks,
};
use zerocopy::{FromZeros, IntoBytes};

use super::{Chunk, Sink, zran};
use crate::layer_index::Located;
use crate::part::Blob;

const FEATURES: u32 = blob_feature::ALIGNED
    | blob_feature::INLINED_CHUNK_DIGEST
    | blob_feature::HAS_TAR_HEADER
    | blob_feature::HAS_TOC
    | blob_feature::CAP_TAR_TOC;
const IN_LAYER: u32 = blob_feature::CHUNK_INFO_V2 | blob_feature::ZRAN | blob_feature::SEPARATE;
const LAYER_INDEX: u32 = blob_feature::ALIGNED | blob_feature::SEPARATE | blob_feature::LAYER_INDEX;
const TOC_STORED: u32 = 1;
const TOC_ZSTD: u32 = 2;
/// Every node downloads a gzip index before it mounts.
const INDEX_LEVEL: i32 = 7;

/// Ends and commits a blob that holds these chunks.
pub fn after_chunks(sink: impl Sink, chunks: &[Chunk]) -> io::Result<Blob> {
    let offset = chunks.iter().map(|chunk| u64::from(chunk.stored_size)).sum();
    let mut trailer = Trailer { sink, offset, toc: Vec::new() };
    trailer.end_section("image.blob", 0)?;
    let context = chunks.iter().map(|chunk| {
        ContextEntryV1::new(chunk.block, chunk.size, chunk.stored_offset, chunk.stored_size)
    });
    let context = context.collect::<Vec<_>>();
    let header = ContextHeader { features: FEATURES.into(), ..FromZeros::new_zeroed() };
    let mut blob = trailer.finish(chunks, context.as_bytes(), context.as_bytes(), header)?;
    blob.entry.id = id(blob.digest);
    blob.entry.compressor = (Compressor::Zstd as u32).into();
    blob.entry.compressed_size = blob.size.into();
    Ok(blob)
}

/// Writes and commits the whole blob that describes the gzip layer with this digest and size.
pub fn for_layer(
    sink: impl Sink,
    chunks: &[Chunk],
    table: &zran::Table,
    digest: Digest,
    size: u64,
) -> io::Result<Blob> {
    let group_offset = (chunks.len() * size_of::<ContextEntryV2>()) as u64;
    let header = ContextHeader {
        features: (FEATURES | IN_LAYER).into(),
        group_offset: group_offset.into(),
        group_size: (table.bytes.len() as u64 - group_offset).into(),
        group_count: table.frames.into(),
        ..FromZeros::new_zeroed()
    };
    let compressed = zstd::bulk::compress(&table.bytes, INDEX_LEVEL)?;
    let stored = if compressed.len() < table.bytes.len() { &compressed } else { &table.bytes };
    let trailer = Trailer { sink, offset: 0, toc: Vec::new() };
    let mut blob = trailer.finish(chunks, &table.bytes, stored, header)?;
    blob.entry.id = id(digest);
    blob.entry.compressor = (Compressor::Gzip as u32).into();
    blob.entry.compressed_size = size.into();
    (blob.entry.meta_digest, blob.entry.meta_size) = (blob.digest, blob.size.into());
    Ok(blob)
}

/// Ends and commits the index of the layer with this digest and size. Of all `chunks`, the
/// `converted` ones have been written.
pub fn for_layer_index(
    mut sink: impl Sink,
    chunks: &[Chunk],
    converted: &[Chunk],
    located: Located<'_>,
    digest: Digest,
    layer_size: u64,
) -> io::Result<Blob> {
    let windows_offset: u64 = converted.iter().map(|chunk| u64::from(chunk.stored_size)).sum();
    let mut size = windows_offset;
    for bytes in located.windows.into_iter().chain([layer_index::MAGIC, &digest]) {
        sink.write_all(bytes)?;
        size += bytes.len() as u64;
    }
    let index_digest = sink.commit()?;
    let entry = BlobEntry {
        id: id(digest),
        chunk_count: (chunks.len() as u32).into(),
        digester: (Digester::Blake3 as u32).into(),
        features: LAYER_INDEX.into(),
        compressed_size: layer_size.into(),
        uncompressed_size: uncompressed_size(chunks).into(),
        context_offset: windows_offset.into(),
        meta_digest: index_digest,
        meta_size: size.into(),
        index_version: layer_index::VERSION.into(),
        ..FromZeros::new_zeroed()
    };
    Ok(Blob { digest: index_digest, size, entry, locations: located.locations })
}

fn uncompressed_size(chunks: &[Chunk]) -> u64 {
    chunks.iter().map(|chunk| blocks(chunk.size.into()) * BLOCK_SIZE).sum()
}

fn id(digest: Digest) -> [u8; 64] {
    let mut id = [0; 64];
    id.copy_from_slice(hex::encode(digest).as_bytes());
    id
}

struct Trailer<S> {
    sink: S,
    offset: u64,
    toc: Vec<TocEntry>,
}

impl<S: Sink> Trailer<S> {
    /// `stored` is the `context` table, or a shorter zstd frame of it.
    fn finish(
        mut self,
        chunks: &[Chunk],
        context: &[u8],
        stored: &[u8],
        header: ContextHeader,
    ) -> io::Result<Blob> {
        let compressor =
            if stored.len() < context.len() { Compressor::Zstd } else { Compressor::None };
        let header = ContextHeader {
            magic: CONTEXT_MAGIC.into(),
            compressor: (compressor as u32).into(),
            entries: (chunks.len() as u32).into(),
            offset: self.offset.into(),
            compressed_size: (stored.len() as u64).into(),
            uncompressed_size: (context.len() as u64).into(),
            magic2: CONTEXT_MAGIC.into(),
            ..header
        };
        self.put_listed("blob.meta", context, stored)?;
        self.put_listed("blob.meta.header", header.as_bytes(), header.as_bytes())?;
        self.end_section("blob.meta", header.offset.get())?;

        let digests_offset = self.offset;
        let digests: Vec<_> = chunks.iter().map(|chunk| chunk.digest).collect();
        self.put_listed("blob.digest", digests.as_flattened(), digests.as_flattened())?;
        self.end_section("blob.digest", digests_offset)?;

        let mut toc = self.toc.as_bytes().to_vec();
        toc.extend(tar_header("rafs.blob.toc", toc.len() as u64)?.as_bytes());
        self.put(&toc)?;
        let entry = BlobEntry {
            chunk_count: header.entries,
            digester: (Digester::Blake3 as u32).into(),
            features: header.features,
            uncompressed_size: uncompressed_size(chunks).into(),
            toc_size: (toc.len() as u32).into(),
            toc_digest: Digester::Sha256.digest(&toc),
            context_compressor: header.compressor,
            context_offset: header.offset,
            context_compressed_size: header.compressed_size,
            context_uncompressed_size: header.uncompressed_size,
            ..FromZeros::new_zeroed()
        };
        Ok(Blob { digest: self.sink.commit()?, size: self.offset, entry, locations: Vec::new() })
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        self.sink.write_all(bytes)
    }

    fn put_listed(&mut self, name: &str, content: &[u8], stored: &[u8]) -> io::Result<()> {
        let mut entry = TocEntry {
            flags: if stored.len() < content.len() { TOC_ZSTD } else { TOC_STORED }.into(),
            digest: Digester::Sha256.digest(content),
            offset: self.offset.into(),
            stored_size: (stored.len() as u64).into(),
            decoded_size: (content.len() as u64).into(),
            ..FromZeros::new_zeroed()
        };
        entry.name[..name.len()].copy_from_slice(name.as_bytes());
        self.toc.push(entry);
        self.put(stored)
    }

    /// A section's tar header follows it, so that a blob is read from its end.
    fn end_section(&mut self, name: &str, start: u64) -> io::Result<()> {
        self.put(tar_header(name, self.offset - start)?.as_bytes())
    }
}

fn tar_header(name: &str, size: u64) -> io::Result<tar::Header> {
    let mut header = tar::Header::new_gnu();
    header.set_path(name)?;
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_cksum();
    Ok(header)
}
