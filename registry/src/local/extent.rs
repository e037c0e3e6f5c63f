//! A run of bytes in an open file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::unblock;
use crate::oci::Digest;
use crate::{Error, Result};

const PIECE_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub(super) file: Arc<File>,
    /// Names the file in messages.
    pub(super) path: Arc<Path>,
    pub(super) range: Range<u64>,
}

impl Extent {
    /// A whole file, if it exists.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        // Opening a FIFO would wait for ever.
        match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Ok(kind) if !kind.is_file() => Err(Error::unusable(path.display(), "it is not a file")),
            _ => {
                let file = File::open(path).map_err(Error::io("open", path))?;
                Self::whole(Arc::new(file), path.into()).map(Some)
            }
        }
    }

    pub(super) fn whole(file: Arc<File>, path: Arc<Path>) -> Result<Self> {
        let size = file.metadata().map_err(Error::io("read", &path))?.len();
        Ok(Self { file, path, range: 0..size })
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// A part of the blob `digest`, which this extent holds.
    pub fn slice(&self, digest: &Digest, part: Range<u64>) -> Result<Self> {
        if part.end > self.len() {
            let end = part.end;
            let size = self.len();
            return Err(Error::OutOfRange { digest: digest.clone(), end, size });
        }
        let range = self.range.start + part.start..self.range.start + part.end;
        Ok(Self { range, ..self.clone() })
    }

    /// Takes a piece off the front.
    pub fn take_piece(&mut self) -> Result<Bytes> {
        let piece = self.head(PIECE_SIZE)?;
        self.range.start += piece.len() as u64;
        Ok(piece)
    }

    /// [`Extent::take_piece`] for async callers.
    pub async fn next(&mut self) -> Result<Bytes> {
        let mut rest = self.clone();
        let piece;
        (piece, *self) = unblock(move || (rest.take_piece(), rest)).await;
        piece
    }

    pub fn read_all(&self, limit: u64) -> Result<Bytes> {
        if self.len() > limit {
            return Err(Error::TooLarge {
                what: format!("JSON in {}", self.path.display()),
                limit,
            });
        }
        self.head(limit)
    }

    /// The first bytes, up to `most`.
    pub fn head(&self, most: u64) -> Result<Bytes> {
        let mut bytes = vec![0; self.len().min(most) as usize];
        let read = self.file.read_exact_at(&mut bytes, self.range.start);
        read.map_err(Error::io("read", &self.path))?;
        Ok(bytes.into())
    }
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.len().min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..count], self.range.start)?;
        self.range.start += count as u64;
        Ok(count)
    }
}
