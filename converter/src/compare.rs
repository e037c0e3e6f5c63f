//! Compares a converted image's tree with the one that its source's layers describe.

use std::collections::{BTreeMap, HashMap};

use lazuli_image::Tree;
use lazuli_rafs::codec::Digest;
use lazuli_rafs::oci::SOURCE_DIGEST_ANNOTATION;
use lazuli_rafs::{Inode, Kind};
use lazuli_registry::{Document, Repository, platform_matches};
use serde::Serialize;

use crate::blocking;
use crate::check::Aliases;
use crate::converted::Converted;
use crate::index::leaves;
use crate::source::{self, SourceImage};
use crate::{Error, Job, Options, Progress, Purpose, Tally};

type Result<T, E = lazuli_rafs::Error> = std::result::Result<T, E>;

const NAMED_DIFFERENCES: usize = 10;

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub path: String,
    pub problem: String,
}

/// How many paths differ, and the first of them. `original` lies in `source`.
/// Its layers must have its diff IDs.
pub async fn compare_with_source(
    image: &Converted,
    tree: &Tree,
    aliases: &Aliases,
    source: &Repository,
    original: SourceImage,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<(usize, Vec<Difference>), Error> {
    let mut options = Options { no_reuse: true, ..Options::default() };
    options.builder.chunk_size = tree.bootstrap.chunk_size();
    let options = &options;
    let tally = &Tally::default();
    let job = Job {
        destination: source,
        options,
        progress,
        tally,
        bases: &[],
        purpose: Purpose::Comparison,
    };
    progress(Progress::Expected(original.size()));
    let built = job.build_layers(source, &original.layers, None).await?;
    let same_settings = original.config.get("config") == image.config.get("config");
    let expected = blocking(move || {
        Tree::from_bytes(built.bootstrap(&original.layers)?).map_err(Error::Bootstrap)
    });
    let mut differences = differences(tree, aliases, &expected.await?).map_err(Error::Bootstrap)?;
    if !same_settings {
        let problem = "differs in its command, environment, labels or other settings".into();
        differences.insert(0, Difference { path: "the config".into(), problem });
    }
    let count = differences.len();
    differences.truncate(NAMED_DIFFERENCES);
    Ok((count, differences))
}

/// The image in `source` that `image` was made of, or else the one for its platform.
pub async fn find_original(source: &Repository, image: &Converted) -> Result<SourceImage, Error> {
    let mut offered = Vec::new();
    let mut reason = None;
    let named =
        image.manifest.get("annotations").and_then(|all| all[SOURCE_DIGEST_ANNOTATION].as_str());
    let is_named = |document: &Document| named == Some(document.descriptor.digest().as_ref());
    let mut documents = leaves(source, &source.resolve().await?).await?;
    documents.sort_by_key(|document| !is_named(document));
    for document in documents {
        match SourceImage::read(source, &document).await {
            Ok(found)
                if is_named(&document) || platform_matches(&image.platform, &found.platform) =>
            {
                return Ok(found);
            }
            Ok(other) => offered.push(other.platform),
            Err(error @ Error::NotAnImage(_)) => reason = Some(error),
            Err(error) => return Err(error),
        }
    }
    let absent = || source::no_platform(&image.platform, &offered);
    Err(reason.filter(|_| offered.is_empty()).unwrap_or_else(absent))
}

/// Every path, with its inode and, if that has several, the first of them.
type Paths<'a> = BTreeMap<Vec<u8>, (Inode<'a>, Vec<u8>)>;

fn paths(tree: &Tree) -> Result<Paths<'_>> {
    let mut all = BTreeMap::from([(b"/".to_vec(), (tree.bootstrap.root()?, Vec::new()))]);
    let mut first_paths = HashMap::new();
    tree.bootstrap.walk(|path, inode| {
        let first = match inode.kind != Kind::Directory && inode.nlink > 1 {
            true => first_paths.entry(inode.nid).or_insert_with(|| path.to_vec()).clone(),
            false => Vec::new(),
        };
        all.insert(path.to_vec(), (*inode, first));
        Result::<()>::Ok(())
    })?;
    Ok(all)
}

fn differences(found: &Tree, aliases: &Aliases, expected: &Tree) -> Result<Vec<Difference>> {
    let digests = |tree: &Tree, inode: &Inode| -> Result<Vec<Digest>> {
        let chunks = inode.chunk_indexes()?.iter().filter_map(|index| tree.chunk(index));
        Ok(chunks.map(|(_, chunk)| *aliases.get(&chunk.digest).unwrap_or(&chunk.digest)).collect())
    };
    let xattrs = |inode: &Inode| -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        Ok(inode.xattrs()?.iter().map(|xattr| (xattr.name(), xattr.value.into())).collect())
    };
    let mut remaining = paths(found)?;
    // nydusify keeps no fractions of seconds, and no time for the root.
    let keeps_fractions = remaining.values().any(|(inode, _)| inode.mtime_nanos != 0);
    let mut problems = BTreeMap::new();
    for (path, (wanted, wanted_first)) in paths(expected)? {
        let Some((inode, first)) = remaining.remove(&path) else {
            problems.insert(path, "is missing from the image".to_owned());
            continue;
        };
        let is_same_kind = inode.kind == wanted.kind;
        let is_same_content = match inode.kind {
            _ if !is_same_kind => true,
            Kind::File => digests(found, &inode)? == digests(expected, &wanted)?,
            Kind::Symlink => inode.symlink_target()? == wanted.symlink_target()?,
            _ => inode.rdev() == wanted.rdev(),
        };
        let is_same_time = (path == b"/" && inode.mtime == 0)
            || inode.mtime == wanted.mtime
                && (!keeps_fractions || inode.mtime_nanos == wanted.mtime_nanos);
        let aspects = [
            ("type", is_same_kind),
            ("content", is_same_content),
            ("mode", inode.kind == Kind::Symlink || inode.mode & 0o7777 == wanted.mode & 0o7777),
            ("owner", (inode.uid, inode.gid) == (wanted.uid, wanted.gid)),
            ("time", is_same_time),
            ("xattrs", xattrs(&inode)? == xattrs(&wanted)?),
            ("hard links", first == wanted_first),
        ];
        let differing: Vec<_> = aspects.iter().filter(|(_, same)| !same).map(|it| it.0).collect();
        if !differing.is_empty() {
            problems.insert(path, format!("differs in {}", differing.join(", ")));
        }
    }
    problems.extend(remaining.into_keys().map(|path| (path, "is not in the source".into())));
    let named = problems.into_iter().map(|(path, problem)| Difference {
        path: String::from_utf8_lossy(&path).into_owned(),
        problem,
    });
    Ok(named.collect())
}
