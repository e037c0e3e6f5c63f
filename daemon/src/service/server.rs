//! The daemon's life: continuing from its predecessor, accepting clients, and leaving.

use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lazuli_engine::cache::Cache;
use lazuli_engine::{Engine, Runtimes, describe};
use lazuli_protocol::socket_in;
use lazuli_snapshotter::Snapshotter;
use rustix::process::{Resource, Rlimit};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::launch::Launch;
use super::mounts::Mounts;
use super::{Error, Result, claim, connection, metrics, succession};
use crate::config::{Config, Log};
use crate::keeper::{self, Keeper};
use crate::quarantine::Quarantine;
use crate::transport::{self, Fuse, fscache::Fscache};

/// An idle daemon stays this long, so that a script's next command finds it and its connections.
const LINGER: Duration = Duration::from_secs(2);
/// Clients wait at most this long for an earlier daemon's mounts to be served again.
const REOPENING_WAIT: Duration = Duration::from_secs(2);
/// A new binary waits longer, since it can still give way to the old one if a mount fails.
const UPGRADE_REOPENING_WAIT: Duration = Duration::from_secs(10);

/// What `lazuli daemon` was started for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Serves until a signal, and keeps its descriptors with systemd if told to.
    Foreground {
        fd_store: bool,
    },
    /// Serves for a command that has started it, and leaves after its last client and mount.
    OnDemand,
    /// Continues from a daemon that died or was upgraded, with that one's configuration.
    Resumed,
    /// Only says whether this binary could continue from the running daemon.
    UpgradeCheck,
    Keeper,
}

pub(crate) struct Daemon {
    pub folder: PathBuf,
    pub(super) launch: Launch,
    pub engine: Engine,
    pub mounts: Arc<Mounts>,
    pub quarantine: Quarantine,
    pub fuse: Fuse,
    pub fscache: Fscache,
    pub keeper: Arc<Keeper>,
    pub snapshotter: OnceLock<Arc<Snapshotter>>,
    /// Each client and each served mount holds a receiver.
    pub users: watch::Sender<()>,
}

/// Serves the cache folder at `path`. `start_logging` is called once.
pub fn serve(path: &Path, role: Role, config: Config, start_logging: fn(Log)) -> Result<()> {
    let unusable = |error| Error::Start(path.into(), error);
    let path = &std::path::absolute(path).map_err(unusable)?;
    // A process that was started through /proc/self/exe is called "exe".
    _ = rustix::thread::set_name(c"lazuli");
    let limit = rustix::process::getrlimit(Resource::Nofile);
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let (keeper, launch) = match role {
        Role::Keeper => {
            start_logging(config.log);
            return keeper::process::keep(path).map_err(unusable);
        }
        Role::UpgradeCheck => return succession::check_upgrade(path).map_err(unusable),
        Role::Resumed => resume(path).map_err(unusable)?,
        Role::Foreground { fd_store } => {
            (claim::in_foreground(path, fd_store)?, Launch::in_foreground(config, fd_store))
        }
        Role::OnDemand => {
            let claimed = claim::on_demand(path);
            _ = rustix::process::setsid();
            claim::answer_starter(claimed.as_ref().err())?;
            let Ok(Some(keeper)) = claimed else { return Ok(()) };
            (keeper, Launch::on_demand(config))
        }
    };
    start_logging(launch.config.log);
    let outcome = run(path, role, launch, keeper.clone());
    if let (Err(error), Role::Resumed, Some(old)) = (&outcome, role, keeper.fallback()) {
        tracing::error!("going back to the earlier binary: {}", describe(error));
        _ = succession::become_binary(&keeper, path, &old);
    }
    outcome
}

fn run(path: &Path, role: Role, launch: Launch, keeper: Arc<Keeper>) -> Result<()> {
    let unusable = |error| Error::Start(path.into(), error);
    // The runtimes are never dropped, as a cancelled fetch would fail a read that the next daemon
    // can answer.
    let runtimes = &*Box::leak(Runtimes::new().map_err(unusable)?.into());
    let folder = path.canonicalize().map_err(unusable)?;
    let engine = Engine::new(Cache::open(&folder)?, runtimes);
    let serving = async {
        let daemon = Daemon::start(folder, launch, engine, keeper, role == Role::Resumed).await?;
        daemon.accept_clients().await.map(|is_signalled| (daemon, is_signalled))
    };
    let (daemon, is_signalled) = runtimes.main.block_on(serving).map_err(unusable)?;
    daemon.leave(is_signalled)
}

fn resume(path: &Path) -> io::Result<(Arc<Keeper>, Launch)> {
    succession::adopt_children()?;
    let keeper = Keeper::new(path);
    keeper.inherit(keeper::take_standard_input()?)?;
    let launch = Launch::kept_by(&keeper).ok_or(io::ErrorKind::NotFound)??;
    if launch.uses_systemd && launch.is_in_foreground() {
        keeper.use_systemd(true);
    }
    Ok((keeper, launch))
}

impl Daemon {
    async fn start(
        folder: PathBuf,
        launch: Launch,
        engine: Engine,
        keeper: Arc<Keeper>,
        is_resumed: bool,
    ) -> io::Result<Arc<Self>> {
        let mounts = Arc::new(Mounts::new(engine.cache.clone()));
        let daemon = Arc::new(Self {
            quarantine: Quarantine::open(&folder)?,
            fuse: Fuse::new(keeper.clone(), mounts.clone()),
            fscache: Fscache::new(engine.cache.clone(), keeper.clone()),
            snapshotter: OnceLock::new(),
            users: watch::Sender::new(()),
            folder,
            launch,
            engine,
            mounts,
            keeper,
        });
        let can_go_back = daemon.keeper.fallback().is_some();
        let wait = if can_go_back { UPGRADE_REOPENING_WAIT } else { REOPENING_WAIT };
        let mut reopening = daemon.reopen_mounts()?;
        for lost in reopening.failures_within(wait).await {
            if can_go_back {
                return Err(io::Error::other("it cannot serve every mount"));
            }
            daemon.give_up(&lost);
        }

        let is_new_process = daemon.keeper.is_on_trial() && !is_resumed;
        let may_give_up = is_new_process || can_go_back;
        match daemon.start_services().await {
            // Running containers matter more, and there is no earlier daemon to go back to.
            Err(error) if transport::has_mounts(&daemon.keeper) && !may_give_up => {
                tracing::error!("serving only the mounts: {}", describe(&error));
                // So containerd gets an error, and does not wait for the snapshotter.
                daemon.close_sockets_but(&[]);
            }
            other => other?,
        }
        reopening.finish_in_background(daemon.clone());
        // The limit applies only from here on, since the snapshotter pins its bootstraps first.
        daemon.engine.cache.set_limit(daemon.launch.config.cache.limit);
        let evicting = daemon.clone();
        std::thread::Builder::new().name("evictor".into()).spawn(move || evicting.run_evictor())?;

        daemon.launch.give_to(&daemon.keeper);
        daemon.keeper.confirm()?;
        if daemon.launch.is_in_foreground() {
            // This lets containerd's unit start.
            _ = keeper::systemd::notify("READY=1", None);
        }
        Ok(daemon)
    }

    async fn start_services(self: &Arc<Self>) -> io::Result<()> {
        let config = &self.launch.config;
        if let Some(address) = config.metrics.listen {
            metrics::serve(self.clone(), address).await?;
        }
        self.start_snapshotter().map_err(io::Error::other)
    }

    fn run_evictor(&self) {
        let cache = &self.engine.cache;
        while cache.budget.wait() {
            self.mounts.forget_gone();
            if let Err(error) = self.fscache.with_device(|device| cache.trim(device)) {
                tracing::error!("cannot evict: {}", describe(&error));
            }
        }
    }

    /// Accepts clients until the daemon should leave, and returns whether a signal said so.
    async fn accept_clients(self: &Arc<Self>) -> io::Result<bool> {
        let [_, listener] = claim::claimed(&self.keeper)?;
        let listener = UnixListener::from(listener.try_clone()?);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        loop {
            // Syncing while it still listens keeps the time short in which the next command must wait.
            let unused = async {
                self.users.closed().await;
                tokio::time::sleep(LINGER).await;
                let daemon = self.clone();
                let settle = move || {
                    let flushed = daemon.engine.cache.flush();
                    flushed.and(daemon.fscache.unbind(|| daemon.users.is_closed()))
                };
                if let Ok(Err(error)) = tokio::task::spawn_blocking(settle).await {
                    tracing::error!("{}", describe(&error));
                }
            };
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = unused, if !self.launch.stays && self.snapshotter.get().is_none() => return Ok(false),
                _ = terminate.recv() => return Ok(true),
                _ = interrupt.recv() => return Ok(true),
            };
            if let Err(error) = accepted.and_then(|(socket, _)| self.start_client_thread(socket)) {
                tracing::error!("cannot accept a client: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }

    fn start_client_thread(self: &Arc<Self>, socket: tokio::net::UnixStream) -> io::Result<()> {
        if socket.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let socket = socket.into_std()?;
        socket.set_nonblocking(false)?;
        let daemon = self.clone();
        let user = self.users.subscribe();
        let runtime = Handle::current();
        let serve_client = move || {
            let _user = user;
            let _context = runtime.enter();
            connection::serve_client(&daemon, &socket);
        };
        std::thread::Builder::new().name("client".into()).spawn(serve_client).map(drop)
    }

    /// Syncs and lets go of the folder. Stopping a foreground daemon takes no files from running
    /// containers.
    fn leave(&self, is_signalled: bool) -> Result<()> {
        self.quarantine.note_orderly_exit();
        let flush = || self.engine.cache.flush();
        if self.keeper.uses_systemd() {
            // Only systemd knows whether this is a restart.
            return Ok(flush().and(self.fscache.suspend())?);
        }
        if is_signalled && self.launch.is_in_foreground() && transport::has_mounts(&self.keeper) {
            tracing::info!("leaving the remaining mounts to a daemon in the background");
            self.launch.in_background().give_to(&self.keeper);
            return Ok(flush()?);
        }
        let [folder, _] = claim::claimed(&self.keeper)?;
        _ = std::fs::remove_file(socket_in(folder));
        let unbound = self.fscache.unbind(|| true);
        self.keeper.dismiss();
        Ok(flush().and(unbound)?)
    }
}
