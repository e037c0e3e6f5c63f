//! Images on this machine's disks: OCI layouts and the two kinds of archive.

mod archive;
mod backend;
mod docker;
mod extent;
mod index;
mod layout;
mod staged;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

pub(crate) use self::extent::Extent;
pub(crate) use self::staged::Staged;

use self::archive::Archive;
use self::index::Index;

use crate::client::Access;
use crate::digest::{check_digest, check_size};
use crate::oci::{Descriptor, Digest};
use crate::reference::Format;
use crate::{Document, Error, MAX_MANIFEST_SIZE, Result, sha256};

const INDEX_FILE: &str = "index.json";
const MARKER_FILE: &str = "oci-layout";
const MARKER: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;

/// A local store. Its plain methods block, so they are called through [`Local::run`].
#[derive(Debug)]
pub(crate) struct Local {
    path: PathBuf,
    tag: Option<String>,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Layout,
    /// Scanned on first use.
    Archive(Format, Mutex<Option<Arc<Archive>>>),
    /// Blobs wait in unnamed files until the tag is set.
    NewArchive(Mutex<HashMap<Digest, Extent>>),
}

impl Local {
    pub fn new(format: Format, path: &Path, tag: Option<&str>, access: Access) -> Result<Self> {
        let kind = match (format, access) {
            (Format::Layout, _) => Kind::Layout,
            (_, Access::Read) => Kind::Archive(format, Mutex::default()),
            (Format::OciArchive, Access::Write) => Kind::NewArchive(Mutex::default()),
            (Format::DockerArchive, Access::Write) => {
                let reason = "a docker-archive cannot keep layer types and annotations; \
                              write an oci-archive: instead";
                return Err(Error::unusable(path.display(), reason));
            }
        };
        Ok(Self { path: path.into(), tag: tag.map(str::to_owned), kind })
    }

    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let local = self.clone();
        unblock(move || work(&local)).await
    }

    pub async fn find(self: &Arc<Self>, digest: &Digest) -> Result<Extent> {
        let digest = digest.clone();
        self.run(move |local| local.locate(&digest)).await
    }

    pub async fn put(self: &Arc<Self>, digest: &Digest, bytes: Bytes) -> Result<()> {
        let staged = self.run(Self::stage).await?;
        staged.append(bytes).await?;
        self.commit(staged, digest).await
    }

    pub async fn commit(self: &Arc<Self>, staged: Staged, digest: &Digest) -> Result<()> {
        let digest = digest.clone();
        self.run(move |local| match &local.kind {
            Kind::NewArchive(blobs) => {
                blobs.lock().insert(digest, staged.into_extent()?);
                Ok(())
            }
            _ => staged.persist(&local.path.join(blob_name(&digest))),
        })
        .await
    }

    pub fn resolve(&self, pinned: Option<&Digest>) -> Result<Document> {
        let read = |digest: &Digest| {
            let bytes = self.locate(digest)?.read_all(MAX_MANIFEST_SIZE)?;
            check_digest(digest, sha256(&bytes))?;
            Document::from_content(bytes)
        };
        if let Some(digest) = pinned {
            return read(digest);
        }
        let descriptor = match &self.kind {
            Kind::Layout => layout::read_index(&self.path)?.select(self.tag.as_deref())?,
            Kind::Archive(format, slot) => {
                self.scanned(*format, slot)?.select(self.tag.as_deref())?
            }
            Kind::NewArchive(_) => Index::empty(&self.path).select(self.tag.as_deref())?,
        };
        let document = read(descriptor.digest())?;
        check_size(descriptor.digest(), descriptor.size(), document.descriptor.size())?;
        Ok(document)
    }

    pub fn stage(&self) -> Result<Staged> {
        match &self.kind {
            Kind::Layout => layout::stage(&self.path),
            Kind::NewArchive(_) => Staged::scratch(parent(&self.path)),
            Kind::Archive(..) => Err(self.read_only()),
        }
    }

    pub fn tag(&self, descriptor: &Descriptor) -> Result<()> {
        let tag = self.tag.as_deref();
        match &self.kind {
            Kind::Layout => layout::tag(&self.path, tag, descriptor),
            Kind::NewArchive(blobs) => archive::write(&self.path, tag, descriptor, &blobs.lock()),
            Kind::Archive(..) => Err(self.read_only()),
        }
    }

    fn locate(&self, digest: &Digest) -> Result<Extent> {
        let found = match &self.kind {
            Kind::Layout => Extent::open(&self.path.join(blob_name(digest)))?,
            Kind::Archive(format, slot) => self.scanned(*format, slot)?.blob(digest),
            Kind::NewArchive(blobs) => blobs.lock().get(digest).cloned(),
        };
        found.ok_or_else(|| Error::not_found(digest, format!("{} lacks it", self.path.display())))
    }

    fn scanned(&self, format: Format, slot: &Mutex<Option<Arc<Archive>>>) -> Result<Arc<Archive>> {
        let mut slot = slot.lock();
        if let Some(archive) = &*slot {
            return Ok(archive.clone());
        }
        Ok(slot.insert(Arc::new(Archive::scan(&self.path, format, self.tag.as_deref())?)).clone())
    }

    fn read_only(&self) -> Error {
        Error::unusable(self.path.display(), "it was opened for reading")
    }
}

/// oci-spec allows neither a slash nor a bare `..` in a digest, so this stays inside the store.
fn blob_name(digest: &Digest) -> PathBuf {
    format!("blobs/{}/{}", digest.algorithm(), digest.digest()).into()
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Runs blocking work away from the runtime's workers.
pub(crate) async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
