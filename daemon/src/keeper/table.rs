//! What outlives the daemon, and the messages that copy it between processes.
//!
//! Two versions of Lazuli exchange these during an upgrade, so they only ever gain variants.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use lazuli_engine::socket;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// One entry of the table.
#[derive(Debug, Clone)]
pub struct Kept {
    pub descriptors: Vec<Arc<OwnedFd>>,
    /// What the next daemon needs to know. It never reaches a disk.
    pub(super) note: serde_json::Value,
}

impl Kept {
    /// Makes an entry whose note is `note` as JSON.
    pub fn new(descriptors: impl Into<Vec<Arc<OwnedFd>>>, note: impl Serialize) -> Self {
        let note = serde_json::to_value(note).unwrap_or_default();
        Self { descriptors: descriptors.into(), note }
    }

    /// Returns the descriptors and the note, if they are what the caller expects.
    pub fn open<const N: usize, T: DeserializeOwned>(self) -> io::Result<([Arc<OwnedFd>; N], T)> {
        let descriptors = self.descriptors.try_into().or(Err(io::ErrorKind::InvalidData))?;
        Ok((descriptors, serde_json::from_value(self.note)?))
    }
}

pub type Table = BTreeMap<String, Kept>;

/// What a daemon and its keeper say to each other.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// This has a name, a note, and the number of descriptors that follow.
    Keep(String, serde_json::Value, usize),
    Forget(String),
    /// The sender, which has this pid, has sent its whole table.
    Complete {
        pid: u32,
        to_successor: bool,
    },
    /// The keeper sends it back once it has got here.
    Mark,
    /// When the daemon is gone, the table goes to the process with this pid. Its socket follows.
    Successor(u32),
    Leave,
}

/// Sends one entry, and then its descriptors.
pub fn send_kept(socket: &UnixStream, name: &str, kept: &Kept) -> io::Result<()> {
    socket::send(socket, &Message::Keep(name.into(), kept.note.clone(), kept.descriptors.len()))?;
    kept.descriptors.iter().try_for_each(|descriptor| socket::send_fd(socket, descriptor))
}

/// Sends every entry. If the receiver dies meanwhile, the socket says so later.
pub fn send_all(socket: &UnixStream, table: &Table) {
    _ = table.iter().try_for_each(|(name, kept)| send_kept(socket, name, kept));
}

/// Says that the whole table has been sent.
pub fn send_complete(socket: &UnixStream, to_successor: bool) {
    _ = socket::send(socket, &Message::Complete { pid: std::process::id(), to_successor });
}

/// Returns the first message that is no change to the table.
pub fn receive_changes(socket: &UnixStream, table: &mut Table) -> io::Result<Message> {
    loop {
        match socket::receive(socket)? {
            Message::Keep(name, note, count) => {
                let descriptors = (0..count).map(|_| socket::receive_fd(socket).map(Arc::new));
                table.insert(
                    name,
                    Kept { descriptors: descriptors.collect::<io::Result<_>>()?, note },
                );
            }
            Message::Forget(name) => _ = table.remove(&name),
            other => return Ok(other),
        }
    }
}

/// Receives a whole table, and returns it with the fields of [`Message::Complete`].
pub fn receive_all(socket: &UnixStream) -> io::Result<(Table, u32, bool)> {
    let mut table = Table::new();
    match receive_changes(socket, &mut table)? {
        Message::Complete { pid, to_successor } => Ok((table, pid, to_successor)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Moves the socket away from standard input, where a child would keep it open.
pub fn take_standard_input() -> io::Result<UnixStream> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(socket.into())
}
