//! Where documents, bootstraps and large buffers are kept.

use std::fs::File;
use std::io::{self, Read};

use bytes::Bytes;
use lazuli_rafs::Memory;

/// The kinds of thing that a [`Storage`] keeps. Each kind has keys of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Category {
    /// Manifests, indexes and configs by digest, and small things under keys that spell their kind.
    Document,
    /// What a repository last answered for a name, by that name.
    Tag,
    /// Unpacked bootstraps, by their layer's digest.
    Bootstrap,
}

/// Room in a [`Storage`], which is given back when this is dropped.
pub type Reservation = Box<dyn Send + Sync>;

/// Keeps what was fetched for an image. It may forget anything, but must not change anything.
///
/// All methods may block. A lack of room is [`io::ErrorKind::StorageFull`].
pub trait Storage: Send + Sync {
    /// What was last put under this key.
    fn get(&self, category: Category, key: &str) -> Option<Bytes>;

    /// Keeps `content` under this key.
    fn put(&self, category: Category, key: &str, content: &[u8]) -> io::Result<()>;

    /// Keeps a [`Category::Bootstrap`] without holding it in memory, and returns it.
    fn put_bootstrap(&self, key: &str, content: &mut dyn Read) -> io::Result<Bytes>;

    /// An empty file that nothing else can open, and that may grow to `size` bytes.
    fn unnamed_file(&self, size: u64) -> io::Result<(File, Reservation)>;
}

/// For a command that opens an image once. It remembers nothing, and its files are in `TMPDIR`.
#[derive(Debug, Clone, Copy)]
pub struct TemporaryStorage;

impl TemporaryStorage {
    /// Says which files an error is about, and what to do.
    pub(crate) fn explain(error: &io::Error) -> io::Error {
        let advice = "set TMPDIR to a folder with room for the image";
        io::Error::new(error.kind(), format!("cannot use a temporary file ({advice}): {error}"))
    }

    pub(crate) fn file() -> io::Result<File> {
        tempfile::tempfile().map_err(|error| Self::explain(&error))
    }
}

impl Storage for TemporaryStorage {
    fn get(&self, _: Category, _: &str) -> Option<Bytes> {
        None
    }

    fn put(&self, _: Category, _: &str, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn put_bootstrap(&self, _: &str, content: &mut dyn Read) -> io::Result<Bytes> {
        let mut file = Self::file()?;
        io::copy(content, &mut file).map_err(|error| Self::explain(&error))?;
        Memory::of_unnamed_file(file, Box::new(())).map(Bytes::from_owner)
    }

    fn unnamed_file(&self, _: u64) -> io::Result<(File, Reservation)> {
        Ok((Self::file()?, Box::new(())))
    }
}
