//! Where the worker's bytes come from: the cache's files, or else the daemon.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use lazuli_engine::disk::wire::ReadReply;
use lazuli_engine::disk::{self, PendingReads, Retries, Stored};
use lazuli_engine::socket;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vm_memory::{GuestMemoryMmap, ReadVolatile, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use super::request::{Request, Status};
use crate::sys;

/// A queue that is stopped first waits for its reads, until they are this old.
const DRAIN_TIME: Duration = Duration::from_secs(2);

struct Waiting {
    queue: usize,
    request: Request,
    since: Instant,
    retries: Retries,
}

/// A request that is over, and its queue.
pub type Finished = (usize, Request, Status);

/// The worker's reads of the disk.
pub struct Upstream {
    /// The parent answers each byte on this socket with a new socket to the daemon.
    control: UnixStream,
    pub daemon: Option<UnixStream>,
    stored: Stored,
    /// A read that would wait for the disk goes to the daemon, where the file system can tell.
    read_flags: i32,
    waiting: PendingReads<Waiting>,
    pub finished: Vec<Finished>,
}

fn connect(mut control: &UnixStream) -> io::Result<(UnixStream, Stored)> {
    disk::connect(|| {
        control.write_all(&[0])?;
        Ok(socket::receive_fd(control)?.into())
    })
}

impl Upstream {
    /// Connects to the daemon through the parent, which is at the other end of `control`.
    pub fn new(control: UnixStream) -> io::Result<Self> {
        let (daemon, stored) = connect(&control)?;
        Ok(Self {
            control,
            daemon: Some(daemon),
            stored,
            read_flags: libc::RWF_NOWAIT,
            waiting: PendingReads::default(),
            finished: Vec::new(),
        })
    }

    /// The socket to the parent.
    pub fn control(&self) -> &UnixStream {
        &self.control
    }

    /// The disk's size in bytes.
    pub fn size(&self) -> u64 {
        self.stored.layout.size()
    }

    /// Whether the bytes were there, and are now in `buffers`.
    pub fn read_stored(&mut self, bytes: &Range<u64>, buffers: &[VolatileSlice]) -> bool {
        let Some((file, offset)) = self.stored.find(bytes.clone()) else { return false };
        let read = sys::read_into(file, offset, buffers, self.read_flags);
        if read.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP)) {
            self.read_flags = 0;
        }
        read.is_ok_and(|len| len as u64 == bytes.end - bytes.start)
    }

    /// Asks the daemon for the bytes. The request turns up in [`Self::finished`] later.
    pub fn ask(&mut self, queue: usize, request: Request, bytes: Range<u64>) {
        let since = Instant::now();
        let waiting = Waiting { queue, request, since, retries: Retries::new(since) };
        let asked = self.waiting.add(bytes, waiting);
        if self.daemon.as_ref().is_none_or(|daemon| asked.write_to_io(daemon).is_err()) {
            self.reconnect();
        }
    }

    /// Waits a little for a queue's reads, and forgets the rest, so that an outage cannot keep a
    /// VMM from stopping. The ring offers those again when it is started.
    pub fn drain(&mut self, queue: usize, memory: &GuestMemoryMmap) {
        while self.has_answer_in_time(queue) {
            self.receive(memory);
        }
        self.waiting.remove_where(|waiting| waiting.queue == queue);
    }

    fn has_answer_in_time(&self, queue: usize) -> bool {
        let of_queue = self.waiting.iter().filter(|(_, waiting)| waiting.queue == queue);
        let Some(newest) = of_queue.map(|(_, waiting)| waiting.since).max() else { return false };
        let Some(daemon) = &self.daemon else { return false };
        let left = Timespec::try_from(DRAIN_TIME.saturating_sub(newest.elapsed()));
        poll(&mut [PollFd::new(daemon, PollFlags::IN)], Some(&left.unwrap_or_default())) == Ok(1)
    }

    /// Waits for the daemon's next answer.
    pub fn receive(&mut self, memory: &GuestMemoryMmap) {
        if self.receive_answer(memory).is_none() {
            self.reconnect();
        }
    }

    fn receive_answer(&mut self, memory: &GuestMemoryMmap) -> Option<()> {
        let daemon = self.daemon.as_mut()?;
        let ReadReply { id, len, failed } = ReadReply::read_from_io(&mut *daemon).ok()?;
        let waiting = self.waiting.get(id).filter(|_| failed == 0);
        let status = match waiting.and_then(|waiting| waiting.request.slices(memory)) {
            Some(mut buffers) => {
                buffers
                    .iter_mut()
                    .try_for_each(|buffer| daemon.read_exact_volatile(buffer))
                    .ok()?;
                Status::Ok
            }
            None => {
                daemon.take(len.into()).read_to_end(&mut Vec::new()).ok()?;
                Status::Failed
            }
        };
        // The read of a queue that has been stopped is no longer listed.
        if let Some(Waiting { queue, request, .. }) = self.waiting.remove(id) {
            self.finished.push((queue, request, status));
        }
        Some(())
    }

    /// Asks another daemon for all that is waiting. None is started until a read needs it.
    fn reconnect(&mut self) {
        self.daemon = None;
        while self.daemon.is_none() && !self.waiting.is_empty() {
            let connected = connect(&self.control).ok();
            let hopeless = self.waiting.remove_where(|waiting| {
                connected.is_none() || !waiting.retries.may_ask_again(Instant::now())
            });
            for Waiting { queue, request, .. } in hopeless {
                self.finished.push((queue, request, Status::Failed));
            }
            if let Some((daemon, stored)) = connected
                && self.waiting.iter().all(|(asked, _)| asked.write_to_io(&daemon).is_ok())
            {
                self.daemon = Some(daemon);
                self.stored = stored;
            }
        }
    }
}
