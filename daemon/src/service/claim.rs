//! Becoming the one daemon of a cache folder: by its lock, or from whoever holds that.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lazuli_engine::cache::open_own_folder;
use lazuli_engine::sys::path_of;
use lazuli_protocol::{Connection, Request, socket_in};

use super::launch::Launch;
use super::{Error, Result};
use crate::keeper::{Keeper, Kept};
use lazuli_protocol::program::is_same_file;

/// How long a daemon that is leaving may take to let go of the folder.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// The keeper holds the locked folder and its socket under this name.
const NAME: &str = "folder";

/// Returns the locked folder and its listening socket.
pub fn claimed(keeper: &Keeper) -> io::Result<[Arc<OwnedFd>; 2]> {
    let (descriptors, ()) = keeper.get(NAME).ok_or(io::ErrorKind::NotFound)?.open()?;
    Ok(descriptors)
}

/// Claims the folder for a daemon that a command has started. Gives `None` if another serves it.
pub fn on_demand(path: &Path) -> Result<Option<Arc<Keeper>>> {
    let folder = open_own_folder(path)?;
    let keeper = Keeper::new(path);
    let is_served = || Ok(UnixStream::connect(socket_in(&folder)).is_ok());
    Ok(lock(path, &folder, &keeper, is_served)?.then_some(keeper))
}

/// Takes over from systemd's store, or from a daemon that runs in the background.
pub fn in_foreground(path: &Path, uses_systemd: bool) -> Result<Arc<Keeper>> {
    let keeper = Keeper::new(path);
    let unusable = |error| Error::Start(path.into(), error);
    if uses_systemd {
        keeper.inherit_from_systemd().map_err(unusable)?;
    }
    let folder = open_own_folder(path)?;
    let is_usable = Launch::kept_by(&keeper).is_none_or(|launch| launch.is_ok());
    if is_usable && claimed(&keeper).is_ok_and(|[stored, _]| is_same_file(&path_of(stored), path)) {
        return Ok(keeper);
    }
    // What systemd has was stored for another folder, or by a newer version.
    keeper.list("").iter().for_each(|(name, _)| keeper.forget(name));
    keeper.catch_up();

    let take_over = || {
        let Some(socket) = ask_to_hand_over(path, &folder)? else { return Ok(false) };
        let has_table = keeper.inherit(socket).is_ok();
        if has_table && uses_systemd {
            keeper.use_systemd(false);
        }
        Ok(has_table)
    };
    lock(path, &folder, &keeper, take_over)?;
    Launch::kept_by(&keeper).transpose().map_err(unusable)?;
    Ok(keeper)
}

/// Returns a socket to the keeper of the daemon that runs, if one does and it gives way.
fn ask_to_hand_over(path: &Path, folder: &File) -> Result<Option<UnixStream>> {
    let old = Connection::open(folder).map_err(|error| Error::Start(path.into(), error))?;
    let Some(old) = old else { return Ok(None) };
    let (ours, theirs) = UnixStream::pair()?;
    // A daemon that gives way exits without an answer.
    match old.ask_with(&Request::HandOver(std::process::id()), theirs) {
        Ok(Err(refusal)) => Err(Error::Refused(refusal)),
        Ok(Ok(())) | Err(_) => Ok(Some(ours)),
    }
}

/// Locks the folder and binds its socket, unless `instead` succeeds while another process has the lock.
fn lock(
    path: &Path,
    folder: &File,
    keeper: &Keeper,
    instead: impl Fn() -> Result<bool>,
) -> Result<bool> {
    let start = Instant::now();
    while folder.try_lock().is_err() {
        if instead()? {
            return Ok(false);
        }
        if start.elapsed() > LOCK_TIMEOUT {
            return Err(Error::Busy(path.into()));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    lazuli_engine::cache::Cache::check_version(path)?;
    let bind = || {
        let socket = socket_in(folder);
        _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
        io::Result::Ok([folder.try_clone()?.into(), listener.into()].map(Arc::new))
    };
    keeper.keep(NAME, Kept::new(bind().map_err(|error| Error::Start(path.into(), error))?, ()));
    Ok(true)
}

/// Tells the command that started this daemon what went wrong, if anything, and lets it go on.
pub(super) fn answer_starter(complaint: Option<&Error>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    // The caller may be gone.
    _ = stdout
        .write_all(
            complaint.map(|error| lazuli_engine::describe(error)).unwrap_or_default().as_bytes(),
        )
        .and_then(|()| stdout.flush());
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
