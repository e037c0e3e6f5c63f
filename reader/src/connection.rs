//! One connection to the engine: its files mapped for what is cached, and its socket for the rest.
//!
//! Any thread may ask, and one thread hands out the replies. The socket's lock is held for a
//! write and the table's for a lookup, and never both.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use lazuli_engine::Holder;
use lazuli_engine::disk::wire::{HINT, MAX_READ, Purpose, ReadReply, ReadRequest};
use lazuli_engine::disk::{self, PendingReads, Piece, Stored};
use lazuli_engine::sys::Filling;
use parking_lot::Mutex;
use zerocopy::{FromBytes, IntoBytes};

/// This becomes `None` when the engine hangs up, which wakes all who wait.
type Waiting = Mutex<Option<PendingReads<mpsc::Sender<io::Result<Vec<u8>>>>>>;

/// A disk's socket, and the files that came with it.
pub struct DiskConnection {
    pub stored: Stored,
    maps: Vec<Filling>,
    socket: Mutex<UnixStream>,
    waiting: Arc<Waiting>,
}

impl DiskConnection {
    /// Connects to the engine that holds the image.
    pub fn new(holder: &mut dyn Holder) -> io::Result<Self> {
        let (socket, stored) = disk::connect(|| holder.link(Purpose::Files))?;
        let maps = stored.files.iter().map(Filling::map).collect::<io::Result<_>>()?;
        let waiting = Arc::new(Mutex::new(Some(PendingReads::default())));
        let replies = socket.try_clone()?;
        let askers = waiting.clone();
        std::thread::Builder::new().name("answers".into()).spawn(move || {
            while deliver(&replies, &askers).is_ok() {}
            *askers.lock() = None;
        })?;
        Ok(Self { stored, maps, socket: Mutex::new(socket), waiting })
    }

    /// Whether the piece was cached, and is now in `buffer`.
    pub fn copy(&self, piece: &Piece, buffer: &mut [u8]) -> bool {
        let is_stored = self.stored.holds(piece);
        if is_stored {
            self.maps[piece.part].copy_to(piece.bytes.start as usize, buffer);
        }
        is_stored
    }

    /// Asks for the piece and waits for it. Gives `None` if the engine is gone.
    pub fn fetch(&self, piece: &Piece) -> Option<io::Result<Vec<u8>>> {
        let (sender, reply) = mpsc::channel();
        let start = self.stored.start_of(piece);
        let end = start + piece.bytes.end - piece.bytes.start;
        let request = self.waiting.lock().as_mut()?.add(start..end, sender);
        self.socket.lock().write_all(request.as_bytes()).ok()?;
        reply.recv().ok()
    }

    /// Says that the piece will be read. A hint that is lost costs only time.
    pub fn hint(&self, piece: &Piece) {
        let start = self.stored.start_of(piece);
        let end = start + piece.bytes.end - piece.bytes.start;
        for offset in (start..end).step_by(MAX_READ as usize) {
            let len = (end - offset).min(MAX_READ.into()) as u32;
            _ = self.socket.lock().write_all(ReadRequest { id: HINT, len, offset }.as_bytes());
        }
    }
}

fn deliver(mut socket: &UnixStream, waiting: &Waiting) -> io::Result<()> {
    let ReadReply { id, len, failed } = ReadReply::read_from_io(socket)?;
    let mut bytes = vec![0; len as usize];
    socket.read_exact(&mut bytes)?;
    let answer = match failed {
        0 => Ok(bytes),
        _ => Err(io::Error::other(String::from_utf8_lossy(&bytes))),
    };
    if let Some(asker) = waiting.lock().as_mut().and_then(|waiting| waiting.remove(id)) {
        _ = asker.send(answer);
    }
    Ok(())
}

impl Drop for DiskConnection {
    fn drop(&mut self) {
        _ = self.socket.get_mut().shutdown(Shutdown::Both);
    }
}
