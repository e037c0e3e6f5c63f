//! The cache as the place where opening an image keeps its documents, bootstrap and large tables.

use std::fs::File;
use std::io::{self, Read};

use bytes::Bytes;
use lazuli_image::{Category, Reservation, Storage};

use super::{Cache, Error, MetadataKind, at};

impl From<Category> for MetadataKind {
    fn from(category: Category) -> Self {
        match category {
            Category::Document => Self::Documents,
            Category::Tag => Self::Tags,
            Category::Bootstrap => Self::Bootstraps,
        }
    }
}

/// Keeps both the kind, by which a full disk is recognised, and the message that names the file.
fn into_io(error: Error) -> io::Error {
    match &error {
        Error::Io(_, cause) => io::Error::new(cause.kind(), error),
        _ => io::Error::other(error),
    }
}

impl Storage for Cache {
    fn get(&self, category: Category, key: &str) -> Option<Bytes> {
        Self::get(self, category.into(), key)
    }

    fn put(&self, category: Category, key: &str, content: &[u8]) -> io::Result<()> {
        Self::put(self, category.into(), key, content).map_err(into_io)
    }

    fn put_bootstrap(&self, key: &str, content: &mut dyn Read) -> io::Result<Bytes> {
        let fill = |file: &mut super::sealed::Writer| io::copy(content, file).map(drop);
        self.put_with(MetadataKind::Bootstraps, key, fill).map_err(into_io)
    }

    fn unnamed_file(&self, size: u64) -> io::Result<(File, Reservation)> {
        let reserve = || {
            let (file, mut allowance) = Self::unnamed_file(self)?;
            allowance.grow(size)?;
            Ok((file, Box::new(allowance) as Reservation))
        };
        reserve().map_err(at(&self.root)).map_err(into_io)
    }
}
