//! One link to the engine: its files mapped for what is cached, and its socket for the rest.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use lazuli_engine::disk::link::{Answer, Ask, HINT, MAX_READ};
use lazuli_engine::disk::{Piece, Stored};
use lazuli_engine::sys::Filling;
use parking_lot::Mutex;
use zerocopy::{FromBytes, IntoBytes};

/// `None` once the engine has hung up.
type Waiting = Mutex<Option<HashMap<u32, mpsc::Sender<io::Result<Vec<u8>>>>>>;

pub struct Link {
    pub stored: Stored,
    maps: Vec<Filling>,
    /// With the next id.
    socket: Mutex<(UnixStream, u32)>,
    waiting: Arc<Waiting>,
}

impl Link {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        let stored = Stored::receive(&socket)?;
        let maps = stored.files.iter().map(Filling::map).collect::<io::Result<_>>()?;
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let answers = socket.try_clone()?;
        let askers = waiting.clone();
        std::thread::Builder::new().name("answers".into()).spawn(move || {
            while deliver(&answers, &askers).is_ok() {}
            *askers.lock() = None;
        })?;
        Ok(Self { stored, maps, socket: Mutex::new((socket, 0)), waiting })
    }

    /// Whether the piece was cached, and is now in `buffer`.
    pub fn copy(&self, piece: &Piece, buffer: &mut [u8]) -> bool {
        let is_stored = self.stored.holds(piece);
        if is_stored {
            self.maps[piece.part].copy_to(piece.bytes.start as usize, buffer);
        }
        is_stored
    }

    /// `None` if the engine is gone.
    pub fn fetch(&self, piece: &Piece) -> Option<io::Result<Vec<u8>>> {
        let (sender, answer) = mpsc::channel();
        let mut guard = self.socket.lock();
        let (socket, next_id) = &mut *guard;
        let id = std::mem::replace(next_id, (*next_id + 1) % HINT);
        self.waiting.lock().as_mut()?.insert(id, sender);
        let len = (piece.bytes.end - piece.bytes.start) as u32;
        socket.write_all(Ask { id, len, offset: self.stored.start_of(piece) }.as_bytes()).ok()?;
        drop(guard);
        answer.recv().ok()
    }

    /// A hint that is lost costs only time.
    pub fn hint(&self, piece: &Piece) {
        let start = self.stored.start_of(piece);
        let end = start + piece.bytes.end - piece.bytes.start;
        for offset in (start..end).step_by(MAX_READ as usize) {
            let len = (end - offset).min(MAX_READ.into()) as u32;
            _ = self.socket.lock().0.write_all(Ask { id: HINT, len, offset }.as_bytes());
        }
    }
}

fn deliver(mut socket: &UnixStream, waiting: &Waiting) -> io::Result<()> {
    let Answer { id, len, failed } = Answer::read_from_io(socket)?;
    let mut bytes = vec![0; len as usize];
    socket.read_exact(&mut bytes)?;
    let answer = match failed {
        0 => Ok(bytes),
        _ => Err(io::Error::other(String::from_utf8_lossy(&bytes))),
    };
    if let Some(asker) = waiting.lock().as_mut().and_then(|waiting| waiting.remove(&id)) {
        _ = asker.send(answer);
    }
    Ok(())
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = self.socket.get_mut().0.shutdown(Shutdown::Both);
    }
}
