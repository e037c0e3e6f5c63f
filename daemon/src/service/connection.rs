//! Answers one client's requests.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use lazuli_engine::cache::{Backing, CacheEntry};
use lazuli_engine::{OpenRequest, Prefetch, Session, disk, socket};
use lazuli_protocol::{Hello, Listing, Opened, Request, Status, Transport, VERSION};
use lazuli_rafs::Trace;
use serde::Serialize;
use tokio::runtime::Handle;

use super::server::Daemon;
use super::{Error, Result, descriptors};
use crate::transport::fscache::ServedMount;

struct ClientConnection<'a> {
    daemon: &'a Daemon,
    socket: &'a UnixStream,
    session: Option<Arc<Session>>,
    /// This keeps the mount's names valid, if the image is in the kernel's store.
    _served: Option<Arc<ServedMount>>,
}

/// Answers the client until it hangs up. Needs a runtime's context.
pub fn serve_client(daemon: &Daemon, socket: &UnixStream) {
    let mut connection = ClientConnection { daemon, socket, session: None, _served: None };
    let mut said = socket::send(socket, &Hello { version: VERSION, pid: std::process::id() });
    while let Ok(request) = said.and_then(|()| socket::receive(socket)) {
        said = connection
            .handle(request)
            .or_else(|error| socket::send(socket, &Err::<(), _>(lazuli_engine::describe(&error))));
    }
}

impl ClientConnection<'_> {
    fn answer(&self, value: impl Serialize) -> Result<()> {
        Ok(socket::send(self.socket, &Ok::<_, ()>(value))?)
    }

    fn session(&self) -> Result<&Arc<Session>> {
        self.session.as_ref().ok_or_else(|| Error::Refused("no image is open".into()))
    }

    fn handle(&mut self, request: Request) -> Result<()> {
        let Daemon { engine, mounts, fscache, keeper, users, .. } = self.daemon;
        match request {
            Request::Upgrade(binary) => Err(self.daemon.upgrade(&binary)),
            Request::HandOver(pid) => {
                Err(self.daemon.hand_over(pid, socket::receive_fd(self.socket)?))
            }
            Request::Status => {
                Handle::current().block_on(engine.cache.budget.measured());
                let mounts = mounts.list();
                let cache = engine.cache.budget.usage();
                let images = self.daemon.images(&mounts);
                self.answer(Status {
                    pid: std::process::id(),
                    keeper: keeper.pid(),
                    mounts,
                    images,
                    cache,
                    set_aside: self.daemon.quarantine.list(),
                })
            }
            Request::Open(request, transport) => self.open(&request, transport),
            Request::ListCache => {
                mounts.forget_gone();
                let entries = fscache.with_device(|device| engine.cache.entries(device))?;
                let entries = self.daemon.name_users(entries);
                self.answer(Listing { entries, other_bytes: engine.cache.unlisted_bytes() })
            }
            Request::RemovePulled(image) => {
                mounts.forget_gone();
                let files = engine.cache.release_pulled(&image)?;
                let is_its = |entry: &CacheEntry| files.contains(&entry.name);
                self.answer(fscache.with_device(|device| engine.cache.evict_where(device, is_its))?)
            }
            Request::VerifyCache => {
                mounts.forget_gone();
                let entries = fscache.with_device(|device| engine.cache.entries(device))?;
                self.answer(engine.cache.verify(entries)?)
            }
            Request::PruneCache => {
                mounts.forget_gone();
                self.answer(fscache.with_device(|device| engine.cache.evict(device, || false))?)
            }
            Request::Serve(view) => {
                let device = socket::receive_fd(self.socket)?;
                let session = self.session()?.clone();
                descriptors::check_reserve()?;
                index_files(&session);
                self.daemon
                    .fuse
                    .serve(session, view, device, Box::new(users.subscribe()))
                    .map_err(|error| Error::Refused(format!("cannot serve a mount: {error}")))?;
                self.answer(())
            }
            Request::ServeDisk(purpose) => {
                let disk_socket = socket::receive_fd(self.socket)?;
                let session = self.session()?.clone();
                if purpose == disk::wire::Purpose::Disk {
                    index_files(&session);
                }
                let served =
                    disk::serve(session, purpose, disk_socket.into(), Box::new(users.subscribe()));
                self.answer(
                    served
                        .map_err(|error| Error::Refused(format!("cannot serve a disk: {error}")))?,
                )
            }
            Request::Mounted(mount) => {
                Handle::current().block_on(self.session()?.image.attached())?;
                mounts.add(self.session()?, mount);
                self.answer(())
            }
            Request::Unmounted(path) => {
                mounts.remove(&path);
                self.answer(())
            }
            Request::Pull { keep } => {
                let report = |progress| self.answer(progress).is_ok();
                let pulled = match keep {
                    true => Handle::current().block_on(self.session()?.pull_and_keep(report)),
                    false => Handle::current().block_on(self.session()?.pull(report)),
                };
                self.answer(pulled?)
            }
            Request::PackContents => self.answer(self.session()?.pack_contents()?),
            Request::Trace { all } => {
                let session = self.session()?;
                let mut runs = session.runs();
                if all {
                    runs.extend(session.earlier_runs());
                    let others = mounts
                        .sessions()
                        .into_iter()
                        .filter(|other| other.image.trace_key() == session.image.trace_key());
                    runs.extend(others.flat_map(|other| other.runs()));
                }
                self.answer(Trace::from_runs(
                    &session.image.bootstrap,
                    &Trace::first_touches(runs),
                )?)
            }
        }
    }

    fn open(&mut self, request: &OpenRequest, transport: Transport) -> Result<()> {
        let Daemon { engine, fscache, quarantine, users, .. } = self.daemon;
        Handle::current().block_on(quarantine.admit(&request.reference))?;
        descriptors::check_reserve()?;
        let bound = match transport {
            Transport::Auto | Transport::Fscache => {
                fscache.bind().map_err(|reason| lazuli_engine::describe(&reason))
            }
            _ => Err("the image was opened for another transport".into()),
        };
        let backing = match &bound {
            Ok(_) => Backing::Kernel,
            Err(reason) if transport == Transport::Fscache => {
                return Err(Error::Fscache(reason.clone()));
            }
            Err(_) => Backing::Own,
        };
        let mut notices = Vec::new();
        let session =
            Arc::new(Handle::current().block_on(engine.open(request, backing, &mut notices))?);
        let resolved = &session.handle.request.reference;
        Handle::current().block_on(quarantine.admit_resolved(&request.reference, resolved))?;
        notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        let served = bound.map(|bound| bound.serve(session.clone(), Box::new(users.subscribe())));
        let names = served.clone().map(|served| served.names.clone());
        self.session = Some(session.clone());
        self._served = served.ok();
        self.answer(Opened { summary: session.summary(notices), fscache: names })?;
        if backing == Backing::Kernel && request.prefetch != Prefetch::None {
            index_files(&session);
        }
        Ok(())
    }
}

/// Builds the index of files in the background, since the first read needs it and is moments away.
fn index_files(session: &Session) {
    let image = session.image.clone();
    tokio::task::spawn_blocking(move || _ = image.files());
}
