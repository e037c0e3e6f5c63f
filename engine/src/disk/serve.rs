//! The engine's end of a [disk's socket](super::wire). A read of missing bytes waits as a task, so it holds up no other.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinSet, spawn_blocking};
use zerocopy::{FromBytes, IntoBytes};

use super::Layout;
use super::wire::{
    HINT, MAX_READ, MAX_UNANSWERED, Offer, Purpose, ReadReply, ReadRequest, first_words,
};
use crate::cache::DataFile;
use crate::sys::{memory_file, path_of};
use crate::{FailureLog, Image, KeepAlive, Read, Session, Uncached, describe};

/// How stale the reader's list of stored pages may be.
const REFRESH: Duration = Duration::from_millis(250);

type Ready = (ReadRequest, crate::Result<Uncached>, OwnedSemaphorePermit);

struct DiskServer {
    session: Arc<Session>,
    layout: Arc<Layout>,
    socket: UnixStream,
    answered: Notify,
    _keep: KeepAlive,
}

/// Answers on `socket` until the reader hangs up. Needs a runtime's context.
pub fn serve(
    session: Arc<Session>,
    purpose: Purpose,
    socket: UnixStream,
    keep: KeepAlive,
) -> io::Result<()> {
    let image = &session.image;
    let layout = match purpose {
        Purpose::Disk => Layout::of(&image.bootstrap).map_err(io::Error::other)?,
        Purpose::Files => Layout::packed(&image.bootstrap),
    };
    session.is_browsing.store(purpose == Purpose::Files, Relaxed);
    let mut files = vec![File::open(&image.bootstrap_path)?];
    let mut data_files = Vec::new();
    for blob in &image.blobs {
        let data = blob.store.data_file().ok_or(io::ErrorKind::Unsupported)?;
        files.push(File::open(path_of(&data.file))?);
        data_files.push(data);
    }
    let stored = memory_file()?;
    publish(image, &data_files, &layout, &stored)?;
    let offer = Offer { layout: layout.clone(), stored: stored.try_clone()?, files };

    let layout = layout.into();
    let answered = Notify::new();
    let server = Arc::new(DiskServer { session, layout, socket, answered, _keep: keep });
    let mut tasks = JoinSet::new();
    tasks.spawn(server.clone().keep_publishing(data_files, stored, purpose));
    let asked = server.clone();
    let runtime = Handle::current();
    let (sender, ready) = mpsc::channel();
    // There are two threads, so that a reader that is busy asking is never stuck behind its own
    // answers.
    std::thread::Builder::new().name("disk answers".into()).spawn(move || {
        let offered = offer.send(&server.socket);
        drop(offer);
        _ = offered.and_then(|()| server.answer(&ready));
        _ = server.socket.shutdown(Shutdown::Both);
    })?;
    let listen = move || {
        let _context = runtime.enter();
        asked.listen(&sender, tasks);
        _ = asked.socket.shutdown(Shutdown::Both);
    };
    std::thread::Builder::new().name("disk requests".into()).spawn(listen).map(drop)
}

/// Tells the reader which pages are durable. Those that are only ready may yet be taken back.
fn publish(
    image: &Image,
    data_files: &[Arc<DataFile>],
    layout: &Layout,
    stored: &File,
) -> io::Result<()> {
    let mut words = vec![u64::MAX; first_words(layout)[1]];
    for (blob, data) in image.blobs.iter().zip(data_files) {
        let durable = data.durable.words();
        words.extend(blob.used.words().zip(durable).map(|(used, durable)| used & durable));
    }
    stored.write_all_at(words.as_bytes(), 0)
}

impl DiskServer {
    async fn keep_publishing(
        self: Arc<Self>,
        data_files: Vec<Arc<DataFile>>,
        stored: File,
        purpose: Purpose,
    ) {
        loop {
            self.answered.notified().await;
            tokio::time::sleep(REFRESH).await;
            if purpose == Purpose::Files {
                let cache = self.session.cache.clone();
                _ = spawn_blocking(move || cache.flush()).await;
            }
            _ = publish(&self.session.image, &data_files, &self.layout, &stored);
        }
    }

    /// `tasks` end when the reader hangs up, so no read waits for a reader that is gone.
    fn listen(&self, ready: &mpsc::Sender<Ready>, mut tasks: JoinSet<()>) {
        let mut requests = BufReader::new(&self.socket);
        let room = Arc::new(Semaphore::new(MAX_UNANSWERED));
        while let Ok(request) = ReadRequest::read_from_io(&mut requests)
            && let Some(end) = request.offset.checked_add(request.len.into())
            && request.len <= MAX_READ
            && end <= self.layout.size()
        {
            while tasks.try_join_next().is_some() {}
            if request.id == HINT {
                if tasks.len() < MAX_UNANSWERED {
                    let fetching =
                        self.session.read_ahead(&self.layout.extents(request.offset..end));
                    tasks.spawn(async { _ = fetching.await });
                }
                continue;
            }
            let Ok(permit) = room.clone().try_acquire_owned() else { return };
            match self.session.begin(&Read::Disk(self.layout.clone(), request.offset..end)) {
                Ok(Some(fetching)) => {
                    let ready = ready.clone();
                    tasks.spawn(async move { _ = ready.send((request, fetching.await, permit)) });
                }
                begun => _ = ready.send((request, begun.map(|_| Uncached::default()), permit)),
            }
        }
    }

    fn answer(&self, ready: &mpsc::Receiver<Ready>) -> io::Result<()> {
        let image = &self.session.image;
        let mut message = Vec::new();
        let failures = FailureLog::new(self.session.reference.clone());
        for (request, fetched, permit) in ready {
            message.resize(size_of::<ReadReply>() + request.len as usize, 0);
            let data = &mut message[size_of::<ReadReply>()..];
            let copied = fetched
                .map_err(io::Error::other)
                .and_then(|uncached| self.layout.copy(image, &uncached, request.offset, data));
            if let Err(error) = &copied {
                failures.report(error);
                message.truncate(size_of::<ReadReply>());
                message.extend(describe(error).as_bytes());
            }
            let (header, content) = message.split_at_mut(size_of::<ReadReply>());
            let len = content.len() as u32;
            let failed = copied.is_err().into();
            header.copy_from_slice(ReadReply { id: request.id, len, failed }.as_bytes());
            drop(permit);
            (&self.socket).write_all(&message)?;
            self.answered.notify_one();
        }
        Ok(())
    }
}
