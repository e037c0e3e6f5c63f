//! Bounded channels between the registry's async transfers and the builder's blocking threads.
//!
//! Each side reports only its own failures. When the other side goes away it just stops, so the
//! error that surfaces is the first cause and not one of its effects.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use lazuli_builder::Sink;
use lazuli_registry::oci::{Descriptor, Digest, MediaType, Sha256Digest};
use lazuli_registry::{Hasher, Repository, Result};
use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};
use tokio::sync::mpsc::{self, Receiver, Sender};

use crate::{Job, Progress, Purpose};

const DOWNLOAD_PIECES: usize = 4;
const UPLOAD_PIECES: usize = 2;
const UPLOAD_PIECE_BYTES: usize = 1 << 20;

pub fn oci_digest(sha256: [u8; 32]) -> Digest {
    hex::encode(sha256).parse::<Sha256Digest>().expect("32 bytes make 64 hex digits").into()
}

/// Hashes what passes through it.
#[derive(Debug)]
pub struct Hashing<W>(W, Hasher);

impl<W> Hashing<W> {
    pub fn new(inner: W) -> Self {
        Self(inner, Hasher::default())
    }

    pub fn finish(self) -> (W, Digest) {
        (self.0, self.1.finish())
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&length| self.1.update(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The blocking end of [`Job::download`]. It ends only after a layer whose digest was right.
#[derive(Debug)]
pub struct LayerReader {
    pieces: Receiver<Bytes>,
    current: Bytes,
    remaining: u64,
}

impl LayerReader {
    pub fn new(layer: &Descriptor) -> (Sender<Bytes>, Self) {
        let (sender, pieces) = mpsc::channel(DOWNLOAD_PIECES);
        (sender, Self { pieces, current: Bytes::new(), remaining: layer.size() })
    }
}

impl BufRead for LayerReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.is_empty() && self.remaining > 0 {
            self.current = self.pieces.blocking_recv().ok_or(io::ErrorKind::BrokenPipe)?;
            self.remaining -= self.current.len() as u64;
        }
        Ok(&self.current)
    }

    fn consume(&mut self, length: usize) {
        self.current.advance(length);
    }
}

impl Read for LayerReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

#[derive(Debug)]
pub enum Message {
    Data(Bytes),
    Commit(Digest),
}

/// The blocking end of [`Job::upload`].
#[derive(Debug)]
pub struct BlobWriter {
    messages: Sender<Message>,
    buffer: Vec<u8>,
    /// Buffers that have been sent. Fresh memory would cost a page fault for every 4 KiB.
    spares: Arc<Mutex<Vec<Vec<u8>>>>,
    hasher: Sha256,
}

/// A buffer on its way to the destination.
struct Lent(Vec<u8>, Arc<Mutex<Vec<Vec<u8>>>>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.clear();
        self.1.lock().push(std::mem::take(&mut self.0));
    }
}

impl BlobWriter {
    pub fn new() -> (Self, Receiver<Message>) {
        let (messages, receiver) = mpsc::channel(UPLOAD_PIECES);
        (
            Self { messages, buffer: Vec::new(), spares: Arc::default(), hasher: Sha256::new() },
            receiver,
        )
    }

    fn send(&self, message: Message) -> io::Result<()> {
        self.messages.blocking_send(message).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == UPLOAD_PIECE_BYTES {
            self.flush()?;
        }
        let room = UPLOAD_PIECE_BYTES - self.buffer.len();
        let bytes = &bytes[..bytes.len().min(room)];
        self.hasher.update(bytes);
        self.buffer.reserve_exact(room);
        self.buffer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let spare = self.spares.lock().pop().unwrap_or_default();
        let piece = Lent(std::mem::replace(&mut self.buffer, spare), self.spares.clone());
        self.send(Message::Data(Bytes::from_owner(piece)))
    }
}

impl Sink for BlobWriter {
    fn commit(mut self) -> io::Result<[u8; 32]> {
        self.flush()?;
        let digest = self.hasher.finalize_reset().into();
        self.send(Message::Commit(oci_digest(digest)))?;
        Ok(digest)
    }
}

impl Job<'_> {
    pub(crate) async fn download(
        self,
        source: &Repository,
        layer: &Descriptor,
        pieces: Sender<Bytes>,
    ) -> Result<()> {
        let mut body = source.blob(layer).await?;
        let mut hasher = Hasher::default();
        loop {
            let piece = body.next().await.transpose()?.unwrap_or_default();
            hasher.update(&piece);
            self.count(Progress::Downloaded(piece.len() as u64));
            let is_last = body.remaining() == 0;
            if is_last {
                std::mem::take(&mut hasher).verify(layer.digest())?;
            }
            if pieces.send(piece).await.is_err() || is_last {
                return Ok(());
            }
        }
    }

    pub(crate) async fn put_blob(self, media_type: MediaType, bytes: Bytes) -> Result<Descriptor> {
        self.count(Progress::Uploaded(bytes.len() as u64));
        self.destination.put_blob(media_type, bytes).await
    }

    /// Asks nothing of the registry for a blob that stays empty.
    pub(crate) async fn upload(self, mut messages: Receiver<Message>) -> Result<()> {
        while self.purpose == Purpose::Comparison && messages.recv().await.is_some() {}
        let Some(mut message) = messages.recv().await else { return Ok(()) };
        let mut upload = self.destination.upload().await?;
        loop {
            match message {
                Message::Data(piece) => {
                    self.count(Progress::Uploaded(piece.len() as u64));
                    upload.write(piece).await?;
                }
                Message::Commit(digest) => return upload.finish(&digest).await,
            }
            let Some(next) = messages.recv().await else { return Ok(()) };
            message = next;
        }
    }
}
