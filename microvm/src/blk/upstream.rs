//! Where the worker's bytes come from: the cache's files, or else the daemon.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use lazuli_engine::disk::Stored;
use lazuli_engine::disk::link::{Answer, Ask, HINT, MAX_FAILED_LINKS, Retries};
use lazuli_engine::socket;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vm_memory::{GuestMemoryMmap, ReadVolatile, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use super::request::{Request, Status};
use crate::sys;

/// A queue that is stopped first waits for its reads, until they are this old.
const DRAIN_TIME: Duration = Duration::from_secs(2);

struct Waiting {
    ask: Ask,
    queue: usize,
    request: Request,
    since: Instant,
    retries: Retries,
}

/// A request that is over, and its queue.
pub type Finished = (usize, Request, Status);

pub struct Upstream {
    /// The parent answers each byte on this socket with a new socket to the daemon.
    control: UnixStream,
    pub link: Option<UnixStream>,
    stored: Stored,
    /// A read that would wait for the disk goes to the daemon, where the file system can tell.
    read_flags: i32,
    next_id: u32,
    /// The key is the id of the question.
    waiting: BTreeMap<u32, Waiting>,
    pub finished: Vec<Finished>,
}

/// A daemon may die while it describes the disk.
fn connect(mut control: &UnixStream) -> io::Result<(UnixStream, Stored)> {
    let mut attempt = || {
        control.write_all(&[0])?;
        let link = socket::receive_fd(control)?.into();
        Stored::receive(&link).map(|stored| (link, stored))
    };
    (1..MAX_FAILED_LINKS).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)
}

impl Upstream {
    pub fn new(control: UnixStream) -> io::Result<Self> {
        let (link, stored) = connect(&control)?;
        Ok(Self {
            control,
            link: Some(link),
            stored,
            read_flags: libc::RWF_NOWAIT,
            next_id: 0,
            waiting: BTreeMap::new(),
            finished: Vec::new(),
        })
    }

    pub fn control(&self) -> &UnixStream {
        &self.control
    }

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
        let id = self.next_id;
        self.next_id = (id + 1) % HINT;
        let ask = Ask { id, len: (bytes.end - bytes.start) as u32, offset: bytes.start };
        let since = Instant::now();
        self.waiting
            .insert(id, Waiting { ask, queue, request, since, retries: Retries::new(since) });
        if self.link.as_ref().is_none_or(|link| ask.write_to_io(link).is_err()) {
            self.relink();
        }
    }

    /// Waits a little for a queue's reads, and forgets the rest, so that an outage cannot keep a
    /// VMM from stopping. The ring offers those again when it is started.
    pub fn drain(&mut self, queue: usize, memory: &GuestMemoryMmap) {
        while self.has_answer_in_time(queue) {
            self.receive(memory);
        }
        self.waiting.retain(|_, waiting| waiting.queue != queue);
    }

    fn has_answer_in_time(&self, queue: usize) -> bool {
        let of_queue = self.waiting.values().filter(|waiting| waiting.queue == queue);
        let Some(newest) = of_queue.map(|waiting| waiting.since).max() else { return false };
        let Some(link) = &self.link else { return false };
        let left = Timespec::try_from(DRAIN_TIME.saturating_sub(newest.elapsed()));
        poll(&mut [PollFd::new(link, PollFlags::IN)], Some(&left.unwrap_or_default())) == Ok(1)
    }

    /// Waits for the daemon's next answer.
    pub fn receive(&mut self, memory: &GuestMemoryMmap) {
        if self.receive_answer(memory).is_none() {
            self.relink();
        }
    }

    fn receive_answer(&mut self, memory: &GuestMemoryMmap) -> Option<()> {
        let link = self.link.as_mut()?;
        let Answer { id, len, failed } = Answer::read_from_io(&mut *link).ok()?;
        let waiting = self.waiting.get(&id).filter(|_| failed == 0);
        let status = match waiting.and_then(|waiting| waiting.request.slices(memory)) {
            Some(mut buffers) => {
                buffers.iter_mut().try_for_each(|buffer| link.read_exact_volatile(buffer)).ok()?;
                Status::Ok
            }
            None => {
                link.take(len.into()).read_to_end(&mut Vec::new()).ok()?;
                Status::Failed
            }
        };
        // The read of a queue that has been stopped is no longer listed.
        if let Some(Waiting { queue, request, .. }) = self.waiting.remove(&id) {
            self.finished.push((queue, request, status));
        }
        Some(())
    }

    /// Asks another daemon for all that is waiting. None is started until a read needs it.
    fn relink(&mut self) {
        self.link = None;
        while self.link.is_none() && !self.waiting.is_empty() {
            let connected = connect(&self.control).ok();
            let is_hopeless = |_: &u32, waiting: &mut Waiting| {
                connected.is_none() || !waiting.retries.may_ask_again(Instant::now())
            };
            let failed = self.waiting.extract_if(.., is_hopeless);
            self.finished.extend(
                failed.map(|(_, waiting)| (waiting.queue, waiting.request, Status::Failed)),
            );
            if let Some((link, stored)) = connected
                && self.waiting.values().all(|waiting| waiting.ask.write_to_io(&link).is_ok())
            {
                self.link = Some(link);
                self.stored = stored;
            }
        }
    }
}
