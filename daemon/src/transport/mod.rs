//! The serving side of the transports: thin translations of a kernel protocol into reads of a session.
//!
//! `channel` takes requests off a FUSE connection and notes them in `journal`. `blob_files`, `tree`
//! and `disk_file` are the three filesystems that it can show, and `abandoned` ends the reads that
//! nobody waits for. [`fscache`] speaks the kernel's other protocol. No lock is held while a read waits.

mod abandoned;
mod blob_files;
mod channel;
mod disk_file;
mod failed_reads;
pub mod fscache;
mod journal;
mod threads;
mod tree;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use lazuli_engine::{FailureLog, KeepAlive, Session, SessionHandle};
use lazuli_protocol::View;

use self::abandoned::AbandonedReads;
use self::blob_files::BlobFiles;
use self::channel::FuseConnection;
use self::disk_file::DiskFile;
use self::journal::Journal;
use self::tree::Tree;
use crate::keeper::{Keeper, Kept};
use crate::service::Mounts;

/// The keeper holds each connection's device and journal under a name with this prefix.
const CONNECTIONS: &str = "fuse/";

/// Serves the daemon's FUSE connections.
pub(crate) struct Fuse {
    keeper: Arc<Keeper>,
    abandoned: Arc<AbandonedReads>,
}

/// A connection as the keeper holds it.
pub(crate) struct KeptConnection {
    name: String,
    /// The device, and the journal.
    descriptors: [Arc<OwnedFd>; 2],
    pub handle: SessionHandle,
    view: View,
}

/// Makes the keeper close a connection once it has ended.
struct ForgetOnDrop {
    keeper: Arc<Keeper>,
    name: String,
}

impl Drop for ForgetOnDrop {
    fn drop(&mut self) {
        self.keeper.forget(&self.name);
    }
}

impl Fuse {
    /// `keeper` gets each connection, and `mounts` says which device each has.
    pub fn new(keeper: Arc<Keeper>, mounts: Arc<Mounts>) -> Self {
        Self { keeper, abandoned: AbandonedReads::new(mounts) }
    }

    /// Answers the kernel on `device`, which is mounted, until it is unmounted. Needs a runtime's context.
    pub fn serve(
        &self,
        session: Arc<Session>,
        view: View,
        device: OwnedFd,
        keep: KeepAlive,
    ) -> io::Result<()> {
        let handle = session.handle.clone();
        let name = format!("{CONNECTIONS}{}-{}", handle.id, device.as_raw_fd());
        let descriptors = [device, Journal::new_file()?.into()].map(Arc::new);
        self.keeper.keep(&name, Kept::new(descriptors.clone(), (&handle, view)));
        self.resume(&KeptConnection { name, descriptors, handle, view }, session, keep)?;
        self.keeper.start()
    }

    /// The connections that an earlier daemon served.
    pub fn kept(&self) -> io::Result<Vec<KeptConnection>> {
        let open = |(name, kept): (String, Kept)| {
            let (descriptors, (handle, view)) = kept.open()?;
            Ok(KeptConnection { name: format!("{CONNECTIONS}{name}"), descriptors, handle, view })
        };
        self.keeper.list(CONNECTIONS).into_iter().map(open).collect()
    }

    /// First answers what an earlier daemon left in the journal. Needs a runtime's context.
    pub fn resume(
        &self,
        kept: &KeptConnection,
        session: Arc<Session>,
        keep: KeepAlive,
    ) -> io::Result<()> {
        let [device, journal] = kept.descriptors.clone();
        let forget = ForgetOnDrop { keeper: self.keeper.clone(), name: kept.name.clone() };
        let failures = Arc::new(FailureLog::new(session.reference.clone()));
        let connection = FuseConnection {
            device,
            journal,
            failures: failures.clone(),
            abandoned: self.abandoned.clone(),
            view: kept.view,
            _keep: Box::new((forget, keep)),
        };
        match kept.view {
            View::BlobFiles => connection.serve(BlobFiles(session)),
            View::Disk(access) => connection.serve(DiskFile::new(session, access)?),
            View::Tree => connection.serve(Tree { session, failures }),
        }
    }

    /// Closes a connection that cannot be served, so that its readers get errors and do not wait.
    pub fn close(&self, kept: &KeptConnection) {
        self.keeper.forget(&kept.name);
    }
}

/// Whether a mount would end with the keeper.
pub fn has_mounts(keeper: &Keeper) -> bool {
    [CONNECTIONS, fscache::OBJECTS].iter().any(|prefix| !keeper.list(prefix).is_empty())
}
