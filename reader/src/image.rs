//! An open image.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use lazuli_engine::Holder;
use lazuli_engine::disk::{Piece, Retries};
use lazuli_engine::sys::map_immutable;
use lazuli_rafs::{Bootstrap, Extent};
use parking_lot::Mutex;

use crate::connection::DiskConnection;
use crate::{Entry, Result};

/// A read that is not cached is asked for in parts of this size.
const STEP: usize = 2 << 20;

/// The tree of an image's files.
pub struct Image {
    bootstrap: Bootstrap,
    connections: Connections,
    holder: Mutex<Box<dyn Holder>>,
}

/// A connection, and the one that replaced it when its daemon died. Readers follow the chain without a lock.
struct Connections(DiskConnection, OnceLock<Box<Connections>>);

impl Image {
    /// Reads through an engine that is open already, such as the daemon's.
    pub fn over(mut holder: Box<dyn Holder>) -> Result<Self> {
        let connection = DiskConnection::new(&mut *holder)?;
        let size = connection.stored.layout.parts[0].end as usize;
        let bootstrap =
            Bootstrap::parse(map_immutable(&connection.stored.files[0])?.slice(..size))?;
        Ok(Self {
            bootstrap,
            connections: Connections(connection, OnceLock::new()),
            holder: Mutex::new(holder),
        })
    }

    /// The digest of its manifest.
    pub fn digest(&self) -> String {
        self.holder.lock().summary().digest.clone()
    }

    /// Its OCI configuration, as JSON.
    pub fn config(&self) -> String {
        self.holder.lock().summary().config.clone()
    }

    /// Finds a path as a process would whose root is the image's: links never lead outside it.
    pub fn lookup(&self, path: impl AsRef<Path>) -> Result<Entry<'_>> {
        self.resolve(path.as_ref(), true)
    }

    /// As [`Self::lookup`], but a symbolic link at the end of the path is not followed.
    pub fn lookup_link(&self, path: impl AsRef<Path>) -> Result<Entry<'_>> {
        self.resolve(path.as_ref(), false)
    }

    /// The entry with this [`crate::Stat::inode`].
    pub fn entry(&self, inode: u64) -> Result<Entry<'_>> {
        Ok(Entry { image: self, inode: self.bootstrap.inode(inode)? })
    }

    /// The on-disk structures, for programs that know the format.
    pub fn bootstrap(&self) -> &Bootstrap {
        &self.bootstrap
    }

    fn resolve(&self, path: &Path, follow_last: bool) -> Result<Entry<'_>> {
        let inode = self.bootstrap.resolve(path.as_os_str().as_bytes(), follow_last)?;
        Ok(Entry { image: self, inode })
    }

    fn newest(&self) -> &Connections {
        let chain = std::iter::successors(Some(&self.connections), |connections| {
            connections.1.get().map(|next| &**next)
        });
        chain.last().unwrap_or(&self.connections)
    }

    /// Fills `buffer`, which has the extent's size.
    pub(crate) fn read(&self, extent: &Extent, buffer: &mut [u8]) -> io::Result<()> {
        if buffer.len() > STEP {
            self.hint(extent);
        }
        for (start, part) in (extent.bytes.start..).step_by(STEP).zip(buffer.chunks_mut(STEP)) {
            let piece = Piece { part: extent.blob + 1, bytes: start..start + part.len() as u64 };
            if !self.newest().0.copy(&piece, part) {
                part.copy_from_slice(&self.fetch(&piece)?);
            }
        }
        Ok(())
    }

    pub(crate) fn hint(&self, extent: &Extent) {
        let connection = &self.newest().0;
        let piece = Piece { part: extent.blob + 1, bytes: extent.bytes.clone() };
        if !connection.stored.holds(&piece) {
            connection.hint(&piece);
        }
    }

    fn fetch(&self, piece: &Piece) -> io::Result<Vec<u8>> {
        let mut retries = Retries::new(Instant::now());
        loop {
            let Connections(connection, next) = self.newest();
            if let Some(answer) = connection.fetch(piece) {
                return answer;
            }
            if !retries.may_ask_again(Instant::now()) {
                return Err(io::Error::other("the daemon dies again and again"));
            }
            let mut holder = self.holder.lock();
            if next.get().is_none() {
                _ = next
                    .set(Connections(DiskConnection::new(&mut **holder)?, OnceLock::new()).into());
            }
        }
    }
}
