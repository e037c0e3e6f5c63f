//! Takes requests off a FUSE connection. A read of missing bytes waits as a task, so it holds up no other.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{
    Attr, FsOptions, InHeader, Opcode, OpenOptions, OutHeader, ReadIn,
};
use fuse_backend_rs::api::filesystem::{Entry, FileSystem};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use lazuli_engine::{FailureLog, KeepAlive, Read, Session, Uncached};
use lazuli_protocol::View;
use memmap2::MmapMut;
use rustix::io::Errno;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use vm_memory::ByteValued;

use super::abandoned::{AbandonedReads, Requester};
use super::failed_reads::FailedReads;
use super::journal::{self, Journal, JournalEntry, Request};

/// The kernel may cache names and attributes without end, since an image never changes.
pub const FOREVER: Duration = Duration::from_secs(1 << 31);
/// With ASYNC_DIO, a read that takes several requests fails as a whole instead of ending short.
pub const DIRECT_READS: FsOptions =
    FsOptions::ASYNC_READ.union(FsOptions::ASYNC_DIO).union(FsOptions::MAX_PAGES);
/// An EROFS keeps the pages of the files that it reads, so FUSE need not keep them too.
pub const DIRECT_OPEN: Opened = (None, OpenOptions::DIRECT_IO, None);

pub type Opened = (Option<u64>, OpenOptions, Option<u32>);

thread_local! {
    static REPLY: RefCell<Vec<u8>> = RefCell::new(vec![0; journal::slot_size()]);
}

/// A FUSE filesystem whose READs go to a session.
pub trait SessionFilesystem: FileSystem + Clone + Send + Sync + 'static {
    fn session(&self) -> &Arc<Session>;
    /// What a READ of this node asks of the engine.
    fn to_read(&self, node: u64, offset: u64, size: u32) -> Read;
}

/// The answer to a lookup. Node 0 says that the name does not exist.
pub fn entry(node: u64, attr: Attr) -> Entry {
    Entry {
        inode: node,
        attr: attr.into(),
        attr_timeout: FOREVER,
        entry_timeout: FOREVER,
        ..Entry::default()
    }
}

/// A mounted FUSE device, and what serving it needs whatever it shows.
pub struct FuseConnection {
    pub device: Arc<OwnedFd>,
    pub journal: Arc<OwnedFd>,
    pub failures: Arc<FailureLog>,
    pub abandoned: Arc<AbandonedReads>,
    pub view: View,
    pub _keep: KeepAlive,
}

struct Channel<F: SessionFilesystem> {
    filesystem: F,
    server: Server<F>,
    journal: Journal,
    failed: FailedReads,
    /// This is set when the kernel has ended the connection.
    ended: SetOnce<()>,
    connection: FuseConnection,
}

impl FuseConnection {
    /// Starts the threads that answer for `filesystem`. Needs a runtime's context.
    pub fn serve<F: SessionFilesystem>(self, filesystem: F) -> io::Result<()> {
        let (journal, mut inherited) = Journal::open(self.journal.clone())?;
        let server = Server::new(filesystem.clone());
        let failed = FailedReads::new(&journal);
        let ended = SetOnce::new();
        let channel =
            Arc::new(Channel { filesystem, server, journal, failed, ended, connection: self });
        let threads = std::thread::available_parallelism()?.get().min(journal::SLOTS);
        for first in 0..threads {
            // An earlier daemon may have had more threads, so each slot is looked at by one of ours.
            let slots = (first..journal::SLOTS).step_by(threads).map(|n| channel.journal.slot(n));
            let mut slots = slots.collect::<io::Result<Vec<_>>>()?;
            let inherited = std::mem::take(&mut inherited);
            let channel = channel.clone();
            let runtime = Handle::current();
            std::thread::Builder::new().name("fuse".into()).spawn(move || {
                let _context = runtime.enter();
                for (request, noted) in inherited {
                    channel.read(request, Some(noted));
                }
                slots.iter_mut().for_each(|slot| channel.empty(slot));
                channel.run(slots.swap_remove(0));
            })?;
        }
        Ok(())
    }
}

impl<F: SessionFilesystem> Channel<F> {
    fn run(self: &Arc<Self>, mut slot: MmapMut) {
        loop {
            match rustix::io::read(&self.connection.device, &mut slot[..]) {
                Ok(_) => self.empty(&mut slot),
                // The request was withdrawn.
                Err(Errno::INTR | Errno::NOENT | Errno::AGAIN) => {}
                Err(Errno::NODEV | Errno::CONNABORTED) => {
                    _ = self.ended.set(());
                    return;
                }
                Err(error) => return tracing::error!("cannot read from FUSE: {error}"),
            }
        }
    }

    /// Deals with the message in a slot, if there is one.
    fn empty(self: &Arc<Self>, slot: &mut [u8]) {
        let len = slot.first_chunk().map_or(0, |len| u32::from_ne_bytes(*len) as usize);
        if let Some(message) = slot.get_mut(..len).filter(|_| len > 0) {
            match parse_read(message) {
                Some(request) => self.read(request, None),
                None => self.answer(message),
            }
        }
        // This also faults the page in. The kernel fails a request that a dying process must fault for.
        slot[..size_of::<u32>()].fill(0);
    }

    /// `noted` is the request's place in the journal, if an earlier daemon gave it one.
    fn read(self: &Arc<Self>, request: Request, noted: Option<JournalEntry>) {
        let read = self.filesystem.to_read(request.node, request.offset, request.size);
        let fetching = match self.filesystem.session().begin(&read) {
            Ok(Some(fetching)) => fetching,
            ready => {
                self.answer_read(request, &read, ready.map(|_| Uncached::default()));
                return noted.into_iter().for_each(|noted| self.journal.answered(noted));
            }
        };
        let requester = self.requester_of(request);
        let channel = self.clone();
        let answering = async move {
            tokio::select! {
                biased;
                fetched = fetching => channel.answer_read(request, &read, fetched),
                () = channel.abandonment(requester) => channel.fail(request),
            }
        };
        // With the table full, the request is safe only while it stays in this thread's slot.
        let Some(noted) = noted.or_else(|| self.journal.note(request)) else {
            return Handle::current().block_on(answering);
        };
        let channel = self.clone();
        tokio::spawn(async move {
            answering.await;
            channel.journal.answered(noted);
        });
    }

    fn requester_of(&self, request: Request) -> Requester {
        let session = self.filesystem.session().handle.id;
        // FUSE ends a tree's reads itself at an unmount. The other views may lie beneath an EROFS.
        let erofs_session = (!matches!(self.connection.view, View::Tree)).then_some(session);
        // A lazy disk is read by a VMM too, which sees the failure of a read of any size.
        let is_read_ahead =
            matches!(self.connection.view, View::BlobFiles) && self.failed.is_read_ahead(request);
        Requester { thread: request.thread, erofs_session, is_read_ahead }
    }

    /// Returns once the request should be given up.
    async fn abandonment(&self, requester: Requester) {
        tokio::select! {
            _ = self.ended.wait() => {}
            () = self.connection.abandoned.wait(requester) => {}
        }
    }

    /// Answers any request but a READ. A reply fails only if the request was withdrawn or the mount
    /// is gone.
    fn answer(&self, message: &mut [u8]) {
        REPLY.with_borrow_mut(|reply| {
            let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(message));
            if let (Ok(reader), Ok(writer)) =
                (reader, FuseDevWriter::new(self.connection.device.as_raw_fd(), reply))
            {
                _ = self.server.handle_message(reader, writer.into(), None, None);
            }
        });
    }

    /// Answers a READ, never short of the file's end: EROFS would fill up the rest with zeros.
    fn answer_read(&self, request: Request, read: &Read, fetched: lazuli_engine::Result<Uncached>) {
        let unique = request.unique;
        let image = &self.filesystem.session().image;
        let answered = REPLY.with_borrow_mut(|reply| {
            let (header, data) = reply.split_at_mut(size_of::<OutHeader>());
            let len = header.len() + read.copy(image, &fetched.map_err(io::Error::other)?, data)?;
            header.copy_from_slice(OutHeader { len: len as u32, error: 0, unique }.as_slice());
            _ = rustix::io::write(&self.connection.device, &reply[..len]);
            io::Result::Ok(())
        });
        if let Err(error) = answered {
            self.connection.failures.report(&error);
            self.fail(request);
        }
    }

    fn fail(&self, request: Request) {
        self.failed.add(request, &self.journal);
        let unique = request.unique;
        let header = OutHeader { len: size_of::<OutHeader>() as u32, error: -libc::EIO, unique };
        _ = rustix::io::write(&self.connection.device, header.as_slice());
    }
}

fn parse_read(message: &mut [u8]) -> Option<Request> {
    let mut reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(message)).ok()?;
    let header =
        reader.read_obj::<InHeader>().ok().filter(|header| header.opcode == Opcode::Read as u32)?;
    let ReadIn { offset, size, .. } = reader.read_obj().ok()?;
    Some(Request { unique: header.unique, node: header.nodeid, offset, size, thread: header.pid })
}
