//! The `fscache` transport: the kernel's EROFS reads the kernel's store, and asks only for holes.
//!
//! All mounts share one device and one domain, in which a blob has one file.

mod bind;
pub mod message;
mod mounts;
mod object;
mod served;
mod server;

use std::io::{self, PipeWriter};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use lazuli_protocol::FscacheNames;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::bind::Unusable;
use self::object::{Object, wait_for_file};
pub use self::served::ServedMount;
pub use self::server::OBJECTS;
use self::server::{Note, Server};
use crate::keeper::{Keeper, Kept};
use lazuli_engine::cache::kernel::Device;
use lazuli_engine::cache::{self, Cache};
use lazuli_engine::{KeepAlive, Session, SessionHandle};

/// The keeper holds the device under this name. The note has the domain, and whether `restore`
/// works.
const DEVICE: &str = "fscache/device";
/// How long an inherited descriptor may take to show that its OPEN was answered.
const RESUME_TIMEOUT: Duration = Duration::from_millis(250);

/// The daemon's use of /dev/cachefiles. Its lock is held while the device is bound or unbound.
pub struct Fscache {
    cache: Arc<Cache>,
    keeper: Arc<Keeper>,
    running: Mutex<Option<Running>>,
}

struct Running {
    server: Arc<Server>,
    stop: PipeWriter,
    thread: JoinHandle<()>,
}

impl Running {
    fn stop(self) -> Arc<Server> {
        drop(self.stop);
        _ = self.thread.join();
        self.server
    }
}

/// A bound device. It stays so while the daemon has a client or a mount.
pub struct Bound(Arc<Server>);

/// The kernel cannot repeat requests, so an earlier daemon's mounts give errors.
pub struct MountsLost;

/// A mount of an earlier daemon's. Its reads wait until it is resumed or dropped.
pub struct KeptMount {
    server: Weak<Server>,
    /// The id of its bootstrap's object.
    object: u32,
    fsid: String,
    pub handle: SessionHandle,
}

impl KeptMount {
    /// Serves the mount from `session`. Needs a runtime's context.
    pub fn resume(&self, session: Arc<Session>, keep: KeepAlive) {
        let Some(server) = self.server.upgrade() else { return };
        let names = FscacheNames { domain: server.domain.clone(), fsid: self.fsid.clone() };
        // The bootstrap's object takes this over, unless it was unmounted meanwhile.
        let _served = server.mounts.add(|_| ServedMount::new(names, session, keep));
        server.match_inherited_objects();
    }

    /// Keeps later daemons from trying to serve the mount.
    pub fn give_up(&self) {
        let Some(server) = self.server.upgrade() else { return };
        if let Some(object) = server.objects.lock().get(&self.object) {
            server.keep(self.object, object, None);
        }
    }
}

impl Drop for KeptMount {
    fn drop(&mut self) {
        if let Some(server) = self.server.upgrade() {
            server.mounts.reopening.fetch_sub(1, Ordering::Release);
        }
    }
}

impl Fscache {
    /// Binds nothing until [`Self::bind`] or [`Self::resume`].
    pub fn new(cache: Arc<Cache>, keeper: Arc<Keeper>) -> Self {
        Self { cache, keeper, running: Mutex::default() }
    }

    /// Binds the device, unless it is bound. Needs a runtime's context.
    pub fn bind(&self) -> Result<Bound, Unusable> {
        let mut running = self.running.lock();
        if let Some(running) = &*running {
            return Ok(Bound(running.server.clone()));
        }
        let server = self.server(bind::bind(&self.cache.kernel)?, free_domain());
        let note = (&server.domain, server.device.restore().is_ok());
        self.keeper.start()?;
        *running = Some(start(server.clone())?);
        self.keeper.keep(DEVICE, Kept::new([server.device.0.clone()], note));
        Ok(Bound(server))
    }

    fn server(&self, device: Device, domain: String) -> Arc<Server> {
        Arc::new(Server {
            device,
            domain,
            cache: self.cache.clone(),
            keeper: self.keeper.clone(),
            mounts: Arc::default(),
            objects: Mutex::default(),
        })
    }

    /// Takes over the device of a daemon that is gone, and returns its mounts. Needs a runtime's context.
    pub fn resume(&self) -> io::Result<Result<Vec<KeptMount>, MountsLost>> {
        let Some(kept) = self.keeper.get(DEVICE) else { return Ok(Ok(Vec::new())) };
        let ([device], (domain, _)): (_, (_, bool)) = kept.open()?;
        let server = self.server(Device(device), domain);
        let mark = || self.cache.kernel.continue_use();
        let make_room = |_| self.cache.evict(Some(&server.device), || mark().is_ok());
        mark().or_else(|error| make_room(error).and_then(|_| mark())).map_err(io::Error::other)?;

        let mut mounts = Vec::new();
        let began = Instant::now();
        for (id, kept) in self.keeper.list(OBJECTS) {
            let ([descriptor], note): (_, Note) = kept.open()?;
            let id: u32 = id.parse().map_err(io::Error::other)?;
            // An object whose OPEN had no answer must be closed, or the kernel cannot repeat the OPEN.
            if !wait_for_file(&descriptor, || began.elapsed() > RESUME_TIMEOUT) {
                server.close(id);
                continue;
            }
            server.objects.lock().insert(id, Object::new(descriptor, note.key.clone()));
            if let Some(handle) = note.image {
                server.mounts.reopening.fetch_add(1, Ordering::Release);
                let server = Arc::downgrade(&server);
                mounts.push(KeptMount { server, object: id, fsid: note.key, handle });
            }
        }
        self.keeper.catch_up();
        mounts.sort_by_key(|mount| mount.object);

        let restored = server.device.restore();
        *self.running.lock() = Some(start(server)?);
        if let Err(error) = restored {
            // Readers whose requests were lost would wait for ever. This way they get an error.
            tracing::error!("this kernel cannot repeat requests, so fscache's mounts end: {error}");
            self.unbind(|| true).map_err(io::Error::other)?;
            return Ok(Err(MountsLost));
        }
        Ok(Ok(mounts))
    }

    /// Whether mounts would end with this process, because the kernel cannot repeat requests.
    pub fn would_lose_mounts(&self) -> bool {
        let note = self.keeper.get(DEVICE).and_then(|kept| kept.open::<1, (String, bool)>().ok());
        note.is_some_and(|(_, (_, restores))| !restores) && !self.keeper.list(OBJECTS).is_empty()
    }

    /// Stops answering and writing, so that the store is good even if no daemon follows before a reboot.
    pub fn suspend(&self) -> Result<(), cache::Error> {
        let Some(server) = self.running.lock().take().map(Running::stop) else { return Ok(()) };
        server.objects.lock().values().for_each(|object| object.close());
        self.cache.kernel.end_use()
    }

    /// Keeps the device from being bound or unbound during `action`.
    pub fn with_device<T>(&self, action: impl FnOnce(Option<&Device>) -> T) -> T {
        action(self.running.lock().as_ref().map(|running| &running.server.device))
    }

    /// Gives the device back if `is_wanted`, and leaves the kernel's store good for the next boot.
    /// Mounts that remain give errors.
    pub fn unbind(&self, is_wanted: impl FnOnce() -> bool) -> Result<(), cache::Error> {
        let mut running = self.running.lock();
        let Some(server) = running.take_if(|_| is_wanted()).map(Running::stop) else {
            return Ok(());
        };
        let ids: Vec<u32> = server.objects.lock().keys().copied().collect();
        ids.into_iter().for_each(|id| server.close(id));
        self.keeper.forget(DEVICE);
        self.keeper.catch_up();
        drop(server);
        self.cache.kernel.end_use()
    }
}

impl Bound {
    /// Prepares for one mount of a session. Needs a runtime's context.
    pub fn serve(&self, session: Arc<Session>, keep: KeepAlive) -> Arc<ServedMount> {
        let server = &self.0;
        let fingerprint = served::fingerprint(&session.image);
        // A mount of an earlier daemon's has its fsid even if it is not served.
        let open_keys = Vec::from_iter(server.objects.lock().values().map(|open| open.key.clone()));
        let served = server.mounts.add(|others| {
            let is_taken = |fsid: &str| {
                others.iter().any(|other| other.names.fsid == fsid)
                    || open_keys.iter().any(|key| key == fsid)
            };
            // An fsid mounts once. The lowest free one most likely has its file already.
            // The number leads, because the mount's name in /sys is cut at 36 bytes and must be unique.
            let fsid = first_free(|number| format!("{number}-{fingerprint}"), is_taken);
            ServedMount::new(FscacheNames { domain: server.domain.clone(), fsid }, session, keep)
        });
        server.match_inherited_objects();
        served
    }
}

fn start(server: Arc<Server>) -> io::Result<Running> {
    let (stopped, stop) = io::pipe()?;
    let runtime = Handle::current();
    let serving = server.clone();
    let thread = std::thread::Builder::new().name("fscache".into()).spawn(move || {
        let _context = runtime.enter();
        serving.run(&stopped);
    })?;
    Ok(Running { server, stop, thread })
}

/// Picks a new domain, because mounts that outlived their device keep their domain's blobs dead.
fn free_domain() -> String {
    let mounts: Vec<_> = cache::children("/sys/fs/erofs".as_ref()).collect();
    let names = || mounts.iter().filter_map(|path| path.file_name()?.to_str()?.split(',').next());
    first_free(|number| format!("lazuli{number}"), |domain| names().any(|name| name == domain))
}

/// The name with the lowest number that is not taken.
fn first_free(name: impl Fn(u32) -> String, is_taken: impl Fn(&str) -> bool) -> String {
    (0..).map(name).find(|name| !is_taken(name)).unwrap_or_default()
}
