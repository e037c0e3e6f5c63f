//! A connection to the daemon of a cache folder.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use lazuli_engine::socket;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;

use crate::{Hello, Request};

/// A restart may take this long, during which the socket accepts clients and says nothing.
const HELLO_TIMEOUT: Duration = Duration::from_secs(90);

/// What the daemon answers: a value, or why it refuses.
pub type Answer<T> = Result<T, String>;

/// The socket's path. It leads through the folder's descriptor, because it may have only 107 bytes.
pub fn socket_in(folder: impl AsFd) -> PathBuf {
    lazuli_engine::sys::path_of(folder).join("daemon.sock")
}

/// A socket to a daemon of any version, which has said hello.
pub struct Connection {
    socket: UnixStream,
    pub hello: Hello,
}

impl Connection {
    /// Gives `None` if no daemon serves `folder`, or if it is just leaving.
    pub fn open(folder: &File) -> io::Result<Option<Self>> {
        let Ok(socket) = UnixStream::connect(socket_in(folder)) else { return Ok(None) };
        socket.set_read_timeout(Some(HELLO_TIMEOUT))?;
        match socket::receive(&socket) {
            Ok(hello) => {
                socket.set_read_timeout(None)?;
                Ok(Some(Self { socket, hello }))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(io::Error::other("the one there does not answer"))
            }
            Err(_) => Ok(None),
        }
    }

    /// Whether the daemon has died or was upgraded.
    pub fn is_lost(&self) -> bool {
        let mut polled = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    /// Sends a request, and waits for its first answer.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> io::Result<Answer<T>> {
        socket::send(&self.socket, request)?;
        self.next_answer()
    }

    /// As [`Self::ask`], for a request that a descriptor follows.
    pub fn ask_with(&self, request: &Request, descriptor: impl AsFd) -> io::Result<Answer<()>> {
        socket::send(&self.socket, request)?;
        socket::send_fd(&self.socket, descriptor)?;
        self.next_answer()
    }

    /// Waits for a further answer to a request that has several.
    pub fn next_answer<T: DeserializeOwned>(&self) -> io::Result<Answer<T>> {
        socket::receive(&self.socket)
    }
}
