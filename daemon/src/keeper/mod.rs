//! Named descriptors that outlive the daemon, held by a second process or by systemd.
//!
//! The kernel gives up on a mount when the last descriptor of its device closes. The keeper also
//! holds the folder's lock and the sockets, so no other daemon comes between, and clients wait.
//! The process restarts a daemon that dies, and is started only once a mount needs it.

pub mod process;
pub mod systemd;
mod table;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lazuli_engine::socket;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, WaitOptions, waitpid};

pub use self::table::{Kept, take_standard_input};
use self::table::{Message, Table};
use lazuli_protocol::program::{OWN, is_same_file};

/// How long the daemon waits for its keeper.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// A keeper that cannot run must not be started in a tight loop.
const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// The daemon's handle on its keeper. One lock covers the table and the socket, so both change in
/// step.
#[derive(Debug)]
pub struct Keeper {
    cache: PathBuf,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// What the keeper holds, or will hold once it runs.
    table: Table,
    process: Option<(Arc<UnixStream>, u32)>,
    /// Whether the process is a predecessor's, and stands by to bring that one's version back.
    is_on_trial: bool,
    uses_systemd: bool,
}

impl State {
    /// Sends the keeper a message. If it is dead, the next one gets the whole table anyway.
    fn tell(&self, message: &Message) -> Option<&UnixStream> {
        let (socket, _) = self.process.as_ref()?;
        socket::send(socket, message).ok().map(|()| &**socket)
    }

    fn tell_systemd(&self, tell: impl FnOnce() -> io::Result<()>) {
        if self.uses_systemd
            && let Err(error) = tell()
        {
            tracing::error!("cannot reach systemd's descriptor store: {error}");
        }
    }
}

impl Keeper {
    /// Makes an empty table, and starts no process yet.
    pub fn new(cache: &Path) -> Arc<Self> {
        Arc::new(Self { cache: cache.into(), state: Mutex::default() })
    }

    /// Takes the table from the process at the other end of `socket`, which stays the keeper.
    pub fn inherit(self: &Arc<Self>, socket: UnixStream) -> io::Result<()> {
        let mut state = self.state.lock();
        let pid;
        (state.table, pid, state.is_on_trial) = table::receive_all(&socket)?;
        self.watch(&mut state, socket, pid)
    }

    /// Takes the table that systemd holds, and keeps it there.
    pub fn inherit_from_systemd(&self) -> io::Result<()> {
        *self.state.lock() =
            State { table: systemd::inherit()?, uses_systemd: true, ..State::default() };
        Ok(())
    }

    /// From this call on systemd holds the table too. It gets all of it, unless it `has_it`.
    pub fn use_systemd(&self, has_it: bool) {
        let mut state = self.state.lock();
        state.uses_systemd = true;
        for (name, kept) in state.table.iter().filter(|_| !has_it) {
            state.tell_systemd(|| systemd::keep(name, kept));
        }
    }

    /// Makes sure that something holds the table.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.process.is_none() && !state.uses_systemd {
            self.replace_process(&mut state)?;
        }
        Ok(())
    }

    /// Whether a predecessor's keeper still stands by in case this daemon fails.
    pub fn is_on_trial(&self) -> bool {
        self.state.lock().is_on_trial
    }

    /// The binary to go back to while this daemon is on trial, unless that is this very one.
    pub fn fallback(&self) -> Option<PathBuf> {
        let binary =
            PathBuf::from(format!("/proc/{}/exe", self.pid().filter(|_| self.is_on_trial())?));
        (!is_same_file(&binary, OWN.as_ref())).then_some(binary)
    }

    /// Says that this daemon serves. A predecessor's keeper is then replaced.
    pub fn confirm(self: &Arc<Self>) -> io::Result<()> {
        let mut state = self.state.lock();
        if !std::mem::take(&mut state.is_on_trial) {
            return Ok(());
        }
        if !state.uses_systemd {
            return self.replace_process(&mut state);
        }
        _ = systemd::catch_up();
        state.tell(&Message::Leave);
        state.process = None;
        Ok(())
    }

    fn replace_process(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let (socket, child) = process::spawn(&self.cache, "--keeper")?;
        table::send_all(&socket, &state.table);
        // The old keeper leaves first, because two keepers would start two daemons.
        state.tell(&Message::Leave);
        table::send_complete(&socket, false);
        self.watch(state, socket, child.id())
    }

    /// Replaces a keeper that dies.
    fn watch(self: &Arc<Self>, state: &mut State, socket: UnixStream, pid: u32) -> io::Result<()> {
        socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let keeper = self.clone();
        let socket = Arc::new(socket);
        state.process = Some((socket.clone(), pid));
        let watch = move || {
            while poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], None).is_err() {}
            _ = Pid::from_raw(pid.cast_signed())
                .map(|pid| waitpid(Some(pid), WaitOptions::empty()));
            std::thread::sleep(RESTART_PAUSE);
            let was_wanted = keeper.state.lock().process.take_if(|(_, now)| *now == pid).is_some();
            if was_wanted && let Err(error) = keeper.start() {
                tracing::error!("cannot replace the keeper: {error}");
            }
        };
        std::thread::Builder::new().name("keeper".into()).spawn(watch).map(drop)
    }

    /// Arranges that the process `pid` gets the table on `socket` once this one is gone, and then
    /// calls `leave`, which returns only if it fails. The table does not change meanwhile.
    pub fn hand_over(
        self: &Arc<Self>,
        pid: u32,
        socket: impl AsFd,
        leave: impl FnOnce() -> io::Error,
    ) -> io::Error {
        let mut state = self.state.lock();
        let arrange = |state: &mut State| {
            if state.process.is_none() {
                self.replace_process(state)?;
            }
            let keeper = state.tell(&Message::Successor(pid)).ok_or(io::ErrorKind::BrokenPipe)?;
            socket::send_fd(keeper, socket)
        };
        arrange(&mut state).err().unwrap_or_else(leave)
    }

    /// The keeper's process, if one runs.
    pub fn pid(&self) -> Option<u32> {
        self.state.lock().process.as_ref().map(|(_, pid)| *pid)
    }

    /// Whether systemd's descriptor store holds the table.
    pub fn uses_systemd(&self) -> bool {
        self.state.lock().uses_systemd
    }

    /// From this call on, `kept` outlives this process if the keeper runs.
    pub fn keep(&self, name: &str, kept: Kept) {
        let mut state = self.state.lock();
        _ = state.process.as_ref().map(|(socket, _)| table::send_kept(socket, name, &kept));
        state.tell_systemd(|| {
            state.table.get(name).into_iter().try_for_each(|old| systemd::forget(name, old))?;
            systemd::keep(name, &kept)
        });
        state.table.insert(name.into(), kept);
    }

    /// Removes an entry, which closes the keeper's copies of its descriptors.
    pub fn forget(&self, name: &str) {
        let mut state = self.state.lock();
        if let Some(kept) = state.table.remove(name) {
            state.tell(&Message::Forget(name.into()));
            state.tell_systemd(|| systemd::forget(name, &kept));
        }
    }

    /// Returns the entry with this name.
    pub fn get(&self, name: &str) -> Option<Kept> {
        self.state.lock().table.get(name).cloned()
    }

    /// Lists the entries whose names start with `prefix`, each by the rest of its name.
    pub fn list(&self, prefix: &str) -> Vec<(String, Kept)> {
        let state = self.state.lock();
        let named = |(name, kept): (&String, &Kept)| {
            Some((name.strip_prefix(prefix)?.to_owned(), kept.clone()))
        };
        state.table.iter().filter_map(named).collect()
    }

    /// Returns once the keeper has closed what was forgotten.
    pub fn catch_up(&self) {
        let state = self.state.lock();
        _ = state.tell(&Message::Mark).map(socket::receive::<Message>);
        state.tell_systemd(systemd::catch_up);
    }

    /// Ends the process, so that this one can exit without being restarted.
    pub fn dismiss(&self) {
        let mut state = self.state.lock();
        _ = state.tell(&Message::Leave).map(socket::receive::<Message>);
        state.process = None;
    }
}
