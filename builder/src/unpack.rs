//! Decompresses a layer on a thread of its own, and hashes what comes out.

use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Scope};

use sha2::{Digest, Sha256};

use crate::error::{Error, Fault};
use crate::gzip_index::{GzipIndex, Indexer};
use crate::layer_index::{Events, GzipScanner, Planner, ZstdScanner};
use crate::limits;

const BUFFER_BYTES: usize = 512 << 10;
const BUFFERS: usize = 4;

/// What to note about a layer while it is decompressed.
pub enum Notes<'a> {
    Nothing,
    /// Takes only gzip, and fills the empty index. It has the layer's size.
    Zran(u64, &'a mut GzipIndex),
    LayerIndex(Events),
}

/// The tar stream inside a layer.
#[derive(Debug)]
pub struct Unpacked {
    filled: Receiver<io::Result<Vec<u8>>>,
    emptied: Sender<Vec<u8>>,
    current: Cursor<Vec<u8>>,
    hasher: Sha256,
    total: u64,
    /// Whoever gets the events of [`Notes::LayerIndex`]. It is told how far the tar has been read.
    pub planner: Option<Planner>,
}

impl Unpacked {
    /// Starts the thread.
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        layer: impl BufRead + Send + 'scope,
        notes: Notes<'scope>,
    ) -> Result<Self, Error> {
        let (full, filled) = mpsc::channel();
        let (emptied, empty) = mpsc::channel();
        let run = move || {
            if let Err(error) = decoder(layer, notes).and_then(|tar| fill(tar, &empty, &full)) {
                // If nobody listens, the build has already failed for another reason.
                let _ = full.send(Err(error));
            }
        };
        let thread = thread::Builder::new().name("inflate".into());
        thread.spawn_scoped(scope, run).map_err(Error::Thread)?;
        Ok(Self {
            filled,
            emptied,
            current: Cursor::default(),
            hasher: Sha256::new(),
            total: 0,
            planner: None,
        })
    }

    /// How many bytes have been read.
    pub fn position(&self) -> u64 {
        self.total - self.current.get_ref().len() as u64 + self.current.position()
    }

    /// Reads what follows the tar's last entry, and returns the layer's diff ID.
    pub fn finish(&mut self) -> io::Result<[u8; 32]> {
        while self.advance()? {}
        Ok(self.hasher.finalize_reset().into())
    }

    fn advance(&mut self) -> io::Result<bool> {
        // Once the layer has ended, nobody takes buffers back.
        let _ = self.emptied.send(std::mem::take(&mut self.current).into_inner());
        if let Some(planner) = &mut self.planner {
            planner.settle(self.total)?;
        }
        let Ok(next) = self.filled.recv() else { return Ok(false) };
        let next = next?;
        self.total += next.len() as u64;
        limits::LAYER_BYTES.check(self.total).map_err(io::Error::other)?;
        self.hasher.update(&next);
        self.current = Cursor::new(next);
        Ok(true)
    }
}

impl Read for Unpacked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty() {
            self.advance()?;
        }
        self.current.read(buffer)
    }
}

/// Goes by the first bytes, as containerd does: media types are often wrong.
fn decoder<'a>(mut layer: impl BufRead + 'a, notes: Notes<'a>) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    layer.by_ref().take(4).read_to_end(&mut magic)?;
    let layer = Cursor::new(magic.clone()).chain(layer);
    let is_gzip = matches!(magic[..], [0x1f, 0x8b, 8, _]);
    let is_zstd = matches!(magic[..], [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18]);
    Ok(match notes {
        Notes::Zran(size, index) if is_gzip => Box::new(Indexer::new(layer, size, index)?),
        Notes::Zran(..) => return Err(io::Error::other(Fault::NotIndexable("it is not gzip"))),
        Notes::LayerIndex(events) if is_gzip => Box::new(GzipScanner::new(layer, events)?),
        Notes::LayerIndex(events) if is_zstd => Box::new(ZstdScanner::new(layer, events)?),
        _ if is_gzip => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        _ if is_zstd => Box::new(zstd::Decoder::with_buffer(layer)?),
        _ => Box::new(layer),
    })
}

fn fill(
    mut tar: impl Read,
    empty: &Receiver<Vec<u8>>,
    full: &Sender<io::Result<Vec<u8>>>,
) -> io::Result<()> {
    for mut buffer in std::iter::repeat_n(Vec::new(), BUFFERS - 1).chain(empty) {
        buffer.resize(BUFFER_BYTES, 0);
        let mut length = 0;
        while length < BUFFER_BYTES {
            match tar.read(&mut buffer[length..])? {
                0 => break,
                read => length += read,
            }
        }
        buffer.truncate(length);
        if length == 0 || full.send(Ok(buffer)).is_err() || length < BUFFER_BYTES {
            break;
        }
    }
    Ok(())
}
