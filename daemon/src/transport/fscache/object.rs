//! A bootstrap or a blob, from the kernel's OPEN to its CLOSE.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use lazuli_rafs::layout::{BLOCK_SIZE, blocks};
use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use tokio::sync::SetOnce;
use tokio::task::spawn_blocking;

use super::mounts::DomainMounts;
use super::served::ServedMount;
use lazuli_engine::cache::BlobStore;
use lazuli_engine::cache::kernel::KernelFile;

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

/// What an object's file holds.
pub enum Content {
    Bootstrap(Arc<ServedMount>),
    /// The store stays open with its file.
    Blob(Arc<BlobStore>),
}

impl Content {
    /// The file in the kernel's store.
    pub fn file(&self) -> Option<&Arc<KernelFile>> {
        match self {
            Self::Bootstrap(served) => Some(&served.bootstrap),
            Self::Blob(store) => store.kernel_file(),
        }
    }
}

/// A file that the kernel has open in its store.
pub struct Object {
    pub descriptor: Arc<OwnedFd>,
    /// The kernel's name for the file.
    pub key: String,
    /// After a restart this is missing until an image that has the file is open again.
    content: OnceLock<Content>,
    /// This is held while the file is attached or detached.
    attaching: Mutex<()>,
    prepared: SetOnce<()>,
    closed: SetOnce<()>,
}

/// Waits for the file that the kernel puts behind the descriptor, a moment after the answer to its
/// OPEN.
pub fn wait_for_file(descriptor: &OwnedFd, gives_up: impl Fn() -> bool) -> bool {
    while seek(descriptor, SeekFrom::Start(0)) == Err(Errno::NOBUFS) {
        if gives_up() {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    true
}

impl Object {
    /// Makes an object whose content is not known yet.
    pub fn new(descriptor: Arc<OwnedFd>, key: String) -> Arc<Self> {
        Arc::new(Self {
            descriptor,
            key,
            content: OnceLock::new(),
            attaching: Mutex::new(()),
            prepared: SetOnce::new(),
            closed: SetOnce::new(),
        })
    }

    /// Whether [`Self::set_content`] has been called.
    pub fn has_content(&self) -> bool {
        self.content.get().is_some()
    }

    fn file(&self) -> Option<&Arc<KernelFile>> {
        self.content.get()?.file()
    }

    /// Says what the file holds, once its OPEN has been answered. Needs a runtime's context.
    pub fn set_content(self: Arc<Self>, content: Content) {
        if self.content.set(content).is_err() {
            return;
        }
        spawn_blocking(move || {
            if let Err(error) = self.attach() {
                tracing::error!("cannot use a file of fscache's: {error}");
            }
            _ = self.prepared.set(());
        });
    }

    fn attach(&self) -> io::Result<()> {
        let start = Instant::now();
        wait_for_file(&self.descriptor, || {
            self.closed.initialized() || start.elapsed() > OPEN_TIMEOUT
        });
        let attaching = self.attaching.lock();
        let Some(file) = self.file().filter(|_| !self.closed.initialized()) else { return Ok(()) };
        file.attach(self.descriptor.clone())?;
        drop(attaching);
        match self.content.get() {
            Some(Content::Bootstrap(served)) => served.write_bootstrap(),
            _ => Ok(()),
        }
    }

    /// Stops all writing to the file, and ends the reads that wait.
    pub fn close(&self) {
        let _attaching = self.attaching.lock();
        _ = self.closed.set(());
        self.file().inspect(|file| file.detach());
    }

    /// Answers a READ. The answer has no status: what is still a hole gives the reader EIO.
    pub async fn read(self: Arc<Self>, request: u32, bytes: Range<u64>, mounts: Arc<DomainMounts>) {
        tokio::select! {
            () = self.fetch(&bytes, &mounts) => {}
            _ = self.closed.wait() => return,
        }
        let pages = (bytes.start / BLOCK_SIZE) as u32..blocks(bytes.end) as u32;
        spawn_blocking(move || {
            // The disk may have been full when the bootstrap was first written.
            if let Some(Content::Bootstrap(served)) = self.content.get()
                && let Err(error) = served.write_bootstrap()
            {
                served.failures.report(&error);
            }
            self.file().inspect(|file| file.settle(&pages));
            // Closing drops what was not written yet, which the next daemon may do better.
            if !self.closed.initialized() {
                // This fails only if the reader was killed.
                _ = crate::sys::complete_cachefiles_read(&self.descriptor, request);
            }
        });
    }

    async fn fetch(&self, bytes: &Range<u64>, mounts: &DomainMounts) {
        mounts.wait_for_reopening(|| self.has_content()).await;
        let Some(content) = self.content.get() else { return };
        self.prepared.wait().await;
        if matches!(content, Content::Blob(_)) {
            mounts.fetch(&self.key, bytes).await;
        }
    }
}
