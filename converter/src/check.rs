//! Verifies a converted image or a companion: its documents, its bootstrap, every chunk, and its start-up pack.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use lazuli_image::{
    CompanionFinder, Content, ImageSource, PackIndex, RafsManifest, SpooledBlob, TemporaryStorage,
    annotation,
};
use lazuli_rafs::codec::{Digest, Digester};
use lazuli_rafs::layout::{BLOCK_SIZE, MAX_BOOTSTRAP_SIZE};
use lazuli_rafs::oci::{MAX_BOOTSTRAP_LAYER_SIZE, SEAL_ANNOTATION};
use lazuli_rafs::pack::seal;
use lazuli_registry::oci::{self, Platform};
use lazuli_registry::{Reference, Repository, format_platform, sha256};
use serde::Serialize;
use serde_json::{Value, json};

use crate::blocking;
use crate::compare::{Difference, compare_with_source, find_original};
use crate::converted::Converted;
use crate::ordinary::{self, Ordinary};
use crate::pipe::Hashing;
use crate::source::SourceImage;
use crate::{Error, Progress};

/// The BLAKE3 of each chunk that the image names by another digest.
pub type Aliases = HashMap<Digest, Digest>;

#[derive(Clone, Debug, Serialize)]
pub struct Checked {
    pub platform: String,
    pub digest: oci::Digest,
    /// The companion of an ordinary image, by digest.
    pub companion: Option<Reference>,
    pub blobs: usize,
    pub chunks: usize,
    /// `None` without a pack.
    pub pack_pages: Option<u64>,
    /// Whether a layer seals the pack, so that the image's chain ID covers it.
    pub pack_sealed: bool,
    /// How many paths differ from the source's, if there was one to compare with.
    pub differing: Option<usize>,
    /// The first of those.
    pub differences: Vec<Difference>,
}

/// Damage is an error. Differences from `source` are in the result.
///
/// An ordinary image is checked through the companion that `companions` finds, and that is always
/// compared with the image's own layers.
pub async fn check(
    repository: &Repository,
    source: Option<&Repository>,
    companions: Option<&CompanionFinder>,
    platforms: &[Platform],
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Vec<Checked>, Error> {
    let root = repository.resolve().await?;
    let converted = Converted::find(repository, &root, platforms).await;
    let mut results = Vec::new();
    let (converted, finder) = match (converted, companions) {
        (Err(Error::NotConverted(_)), Some(finder)) => (Vec::new(), Some(finder)),
        (converted, _) => (converted?, None),
    };
    for image in converted {
        check_diff_ids(repository, &image).await?;
        let mut originals = Vec::new();
        if let Some(source) = source {
            originals.push((source, find_original(source, &image).await?));
        }
        results.push(check_image(&repository.clone().into(), &image, originals, progress).await?);
    }
    let Some(finder) = finder else { return Ok(results) };
    for Ordinary { document, image: own } in
        ordinary::list(repository, &root, platforms).await?.ordinary
    {
        let name = repository.reference();
        let digest = document.descriptor.digest();
        let companion = finder.find(&TemporaryStorage, name, digest, &mut Vec::new()).await?;
        let image =
            Converted::with_companion(&own, RafsManifest::with_companion(&document, companion)?);
        let blobs = finder.source(repository.clone(), &image.rafs)?;
        let mut originals = vec![(repository, own)];
        if let Some(source) = source {
            originals.push((source, find_original(source, &image).await?));
        }
        results.push(check_image(&blobs, &image, originals, progress).await?);
    }
    Ok(results)
}

/// Compares the tree with each of `originals` in turn, until one differs.
async fn check_image(
    blobs: &ImageSource,
    image: &Converted,
    originals: Vec<(&Repository, SourceImage)>,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Checked, Error> {
    let (content, pack) = image.download(blobs, progress).await?;
    let content = Arc::new(content);
    let pack = pack.transpose()?.map(|pack| pack.index);
    let shared = content.clone();
    let aliases = blocking(move || check_chunks(&shared)).await?;
    let mut checked = Checked {
        platform: format_platform(&image.platform),
        digest: image.rafs.digest().clone(),
        companion: image.rafs.companion().map(|companion| companion.reference.clone()),
        blobs: content.tree.tables.len(),
        chunks: content.tree.tables.iter().map(|table| table.chunks().len()).sum(),
        pack_pages: check_other_layers(blobs, image, &content, pack, progress).await?,
        pack_sealed: check_seal(image)?,
        differing: None,
        differences: Vec::new(),
    };
    for (source, original) in originals {
        let (count, first) =
            compare_with_source(image, &content.tree, &aliases, source, original, progress).await?;
        checked.differing = Some(count);
        checked.differences = first;
        if count > 0 {
            break;
        }
    }
    Ok(checked)
}

async fn check_diff_ids(repository: &Repository, image: &Converted) -> Result<(), Error> {
    let layer =
        repository.read_blob(image.rafs.bootstrap_layer(), MAX_BOOTSTRAP_LAYER_SIZE).await?;
    let mut tar =
        io::Read::take(flate2::bufread::MultiGzDecoder::new(&layer[..]), 2 * MAX_BOOTSTRAP_SIZE);
    let mut hasher = Hashing::new(io::sink());
    io::copy(&mut tar, &mut hasher).map_err(Error::BootstrapLayer)?;
    let blobs = image.blobs.iter().map(|blob| blob["digest"].clone());
    let actual: Value = blobs.chain([json!(hasher.finish().1)]).collect();
    let claimed = image.config.get("rootfs").map(|rootfs| &rootfs["diff_ids"]);
    if claimed == Some(&actual) { Ok(()) } else { Err(Error::DiffIds) }
}

/// Returns whether the image has a seal. Its content is checked against its digest like any layer's.
fn check_seal(image: &Converted) -> Result<bool, Error> {
    let expected = image.rafs.pack_layer().map(|(_, annotation)| sha256(&seal(annotation)));
    let mut is_sealed = false;
    let layers = image.rafs.layers().iter();
    for layer in layers.filter(|layer| annotation(layer, SEAL_ANNOTATION).is_some()) {
        if Some(layer.digest()) != expected.as_ref() {
            let problem = "the image's seal is for another pack".into();
            return Err(Error::StartUpPack(lazuli_rafs::Error::Malformed(problem)));
        }
        is_sealed = true;
    }
    Ok(is_sealed)
}

fn check_chunks(content: &Content) -> Result<Aliases, Error> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |number: usize| {
        let mut reader = content.reader();
        let mut aliases = Aliases::new();
        for (blob, table) in content.tree.tables.iter().enumerate() {
            let frames = table.chunks().chunk_by(|a, b| a.frame == b.frame);
            for chunk in frames.skip(number).step_by(threads).flatten() {
                reader.read(blob, chunk, |data| {
                    if table.digester != Digester::Blake3 {
                        aliases.insert(chunk.digest, Digester::Blake3.digest(data));
                    }
                })?;
            }
        }
        Ok(aliases)
    };
    let shares = crate::in_parallel(0..threads, share).into_iter();
    Ok(shares.collect::<Result<Vec<_>, Error>>()?.into_iter().flatten().collect())
}

/// Checks the layers that hold no chunk in use, and returns the pages in the pack.
async fn check_other_layers(
    source: &ImageSource,
    image: &Converted,
    content: &Arc<Content>,
    pack: Option<Arc<PackIndex>>,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Option<u64>, Error> {
    let blobs = content.tree.bootstrap.blobs();
    let layers = image.rafs.layers();
    for layer in &layers[..layers.len() - 1] {
        let pack = pack.clone().filter(|pack| pack.layer == *layer);
        if pack.is_none() && blobs.iter().any(|blob| blob.id == layer.digest().digest()) {
            continue;
        }
        progress(Progress::Expected(layer.size()));
        let on_bytes = |bytes| progress(Progress::Downloaded(bytes));
        let blob = SpooledBlob::download(source, layer, &on_bytes).await?;
        if let Some(pack) = pack {
            let content = content.clone();
            blocking(move || check_pack(&content, &pack, &blob)).await?;
        }
    }
    Ok(pack.map(|pack| pack.index.pages()))
}

/// A node trusts a pack's pages by their own digests, so only this shows that they are the files'.
fn check_pack(content: &Content, pack: &PackIndex, blob: &SpooledBlob) -> Result<(), Error> {
    let malformed = |text: &str| Error::StartUpPack(lazuli_rafs::Error::Malformed(text.into()));
    let PackIndex { index, frames: table, .. } = pack;
    let tree = &content.tree;
    let mut reader = content.reader();
    let mut stored = Vec::new();
    let mut scratch = Vec::new();
    let chunk_size = u64::from(tree.bootstrap.chunk_size());
    let mut places = index.runs.iter().flat_map(|run| {
        run.bytes().step_by(BLOCK_SIZE as usize).map(|offset| (run.nid.get(), offset))
    });
    let mut current = None;
    let mut data = Vec::new();
    for frame in table.chunks() {
        blob.read(frame.frame.stored(), &mut stored)?;
        let pages = table.decode(frame, &stored, &mut scratch);
        let pages = pages.and_then(|pages| table.verified(frame, pages));
        let pages = pages.map_err(Error::StartUpPack)?.chunks(BLOCK_SIZE as usize);
        for (page, (nid, offset)) in pages.zip(&mut places) {
            let file = tree.bootstrap.inode(nid.into()).map_err(Error::StartUpPack)?;
            let indexes = file.chunk_indexes().map_err(Error::StartUpPack)?;
            let found = indexes.get((offset / chunk_size) as usize).filter(|_| offset < file.size);
            let found = found.and_then(|index| tree.chunk(index));
            let (blob, chunk) =
                found.ok_or_else(|| malformed("it holds a page that no file has"))?;
            if current.replace((blob, chunk.page)) != Some((blob, chunk.page)) {
                reader.read(blob, chunk, |bytes| bytes.clone_into(&mut data))?;
                data.resize(chunk_size as usize, 0);
            }
            if !data[(offset % chunk_size) as usize..].starts_with(page) {
                return Err(malformed(&format!("it differs from inode {nid} at byte {offset}")));
            }
        }
    }
    Ok(())
}
