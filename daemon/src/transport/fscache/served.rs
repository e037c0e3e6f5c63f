//! One mount's image, under the names by which the kernel asks for it.

use std::io;
use std::sync::Arc;

use lazuli_protocol::FscacheNames;
use lazuli_rafs::layout::{BLOCK_SIZE, DEVICE_SLOTS_OFFSET, DeviceSlot};
use tokio::task::JoinSet;

use lazuli_engine::cache::kernel::{KernelFile, Pages};
use lazuli_engine::{FailureLog, Image, KeepAlive, Session};

/// The bootstrap is written in pieces, of which the first holds all device slots.
const BOOTSTRAP_PIECE_PAGES: u32 = 256;

/// One mount over fscache. It lasts while its client is connected, and then while it is mounted.
pub struct ServedMount {
    pub names: FscacheNames,
    pub session: Arc<Session>,
    pub(super) bootstrap: Arc<KernelFile>,
    pub(super) failures: FailureLog,
    _starting: JoinSet<()>,
    _keep: KeepAlive,
}

/// Names the bootstrap as the kernel gets it, so an old file of that name has the same content.
pub(super) fn fingerprint(image: &Image) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(image.bootstrap_path.file_name().unwrap_or_default().as_encoded_bytes());
    for file in image.kernel_files() {
        hasher.update(file.key.as_bytes());
    }
    hasher.finalize().to_hex()[..40].into()
}

impl ServedMount {
    /// Prepares the mount, and prefetches once the kernel has opened its blobs. Needs a runtime's
    /// context.
    pub(super) fn new(names: FscacheNames, session: Arc<Session>, keep: KeepAlive) -> Arc<Self> {
        let pages = session.image.bootstrap.bytes().len() as u64 / BLOCK_SIZE;
        let bootstrap = KernelFile::new(names.fsid.clone(), pages as u32);
        let mut starting = JoinSet::new();
        let prefetching = session.clone();
        starting.spawn(async move {
            // Until the kernel opens the blobs, nothing can be stored, nor is it known what is there.
            _ = prefetching.image.attached().await;
            prefetching.start_prefetch(JoinSet::new());
        });
        let failures = FailureLog::new(session.reference.clone());
        Arc::new(Self { names, session, bootstrap, failures, _starting: starting, _keep: keep })
    }

    /// The position and file of the blob that the kernel knows as `key`.
    pub(super) fn blob(&self, key: &str) -> Option<(usize, &Arc<KernelFile>)> {
        self.session.image.kernel_files().enumerate().find(|(_, file)| file.key == key)
    }

    /// Gives the kernel all of the bootstrap, so that no lookup ever reaches the daemon.
    ///
    /// The kernel shares a blob's file between all mounts whose device slots have the same tag. An
    /// image may claim any blob id, so the tags are replaced with the keys of its stores.
    pub(super) fn write_bootstrap(&self) -> io::Result<()> {
        let image = &self.session.image;
        let file = &self.bootstrap;
        let pieces =
            image.bootstrap.bytes().chunks(BOOTSTRAP_PIECE_PAGES as usize * BLOCK_SIZE as usize);
        for (first, piece) in (0..).step_by(BOOTSTRAP_PIECE_PAGES as usize).zip(pieces) {
            if file.ready.contains(first..file.pages.min(first + BOOTSTRAP_PIECE_PAGES)) {
                continue;
            }
            let mut piece = std::borrow::Cow::from(piece);
            if first == 0 {
                let slots = piece.to_mut()[DEVICE_SLOTS_OFFSET as usize..]
                    .chunks_mut(size_of::<DeviceSlot>());
                for (slot, blob) in slots.zip(image.kernel_files()) {
                    slot[..blob.key.len()].copy_from_slice(blob.key.as_bytes());
                }
            }
            file.write(Pages::new(first, &piece))?;
        }
        file.settle(&(0..file.pages));
        Ok(())
    }
}
