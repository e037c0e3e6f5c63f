//! Serving an earlier daemon's mounts again.
//!
//! Each mount is reopened in a task of its own and is served as soon as it is ready, so a slow one
//! holds up no other. Until then its requests wait in the kernel.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use lazuli_engine::cache::Backing;
use lazuli_engine::{KeepAlive, Session, SessionHandle, describe};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::Daemon;
use crate::transport::KeptConnection;
use crate::transport::fscache::{KeptMount, MountsLost};

/// Opening an image takes descriptors and memory that serving it does not, so few open at once.
const PARALLEL_OPENS: usize = 8;
/// An image that takes longer than this makes way for the next, and goes on beside it.
const TURN: Duration = Duration::from_millis(500);

/// A mount that an earlier daemon served.
pub(super) enum Inherited {
    Fuse(KeptConnection),
    Fscache(KeptMount),
}

impl Inherited {
    fn handle(&self) -> &SessionHandle {
        match self {
            Self::Fuse(connection) => &connection.handle,
            Self::Fscache(mount) => &mount.handle,
        }
    }

    fn backing(&self) -> Backing {
        match self {
            Self::Fuse(_) => Backing::Own,
            Self::Fscache(_) => Backing::Kernel,
        }
    }
}

/// The mounts that are being reopened. A task gives its mount back if that cannot be served.
pub(super) struct Reopening(JoinSet<Option<Inherited>>);

impl Reopening {
    /// Waits at most `wait` for all mounts, and returns those that have failed by then.
    pub async fn failures_within(&mut self, wait: Duration) -> Vec<Inherited> {
        let deadline = Instant::now() + wait;
        let mut failures = Vec::new();
        while let Ok(Some(outcome)) = timeout_at(deadline, self.0.join_next()).await {
            failures.extend(outcome.ok().flatten());
        }
        failures
    }

    /// Lets the remaining mounts take as long as they need.
    pub fn finish_in_background(mut self, daemon: Arc<Daemon>) {
        tokio::spawn(async move {
            while let Some(outcome) = self.0.join_next().await {
                if let Ok(Some(mount)) = outcome {
                    daemon.give_up(&mount);
                }
            }
        });
    }
}

impl Daemon {
    /// Begins to reopen all that the keeper holds. Needs a runtime's context.
    pub(super) fn reopen_mounts(self: &Arc<Self>) -> io::Result<Reopening> {
        let of_fuse = self.fuse.kept()?.into_iter().map(Inherited::Fuse);
        let of_fscache = self.fscache.resume()?.unwrap_or_else(|MountsLost| {
            self.distrust_snapshotters_mounts();
            Vec::new()
        });
        let of_fscache = of_fscache.into_iter().map(Inherited::Fscache);
        let inherited = Vec::from_iter(of_fuse.chain(of_fscache));
        self.mounts.load(&inherited.iter().map(|mount| mount.handle().id).collect());

        let turns = Arc::new(Semaphore::new(PARALLEL_OPENS));
        let mut tasks = JoinSet::new();
        for mount in inherited {
            let daemon = self.clone();
            let turns = turns.clone();
            let keep = Box::new(self.users.subscribe());
            tasks.spawn(async move {
                let session = daemon.reopen(&mount, &turns, keep).await;
                daemon.mounts.finish_reopening(mount.handle().id, session.as_ref());
                session.is_none().then_some(mount)
            });
        }
        Ok(Reopening(tasks))
    }

    /// A failure is logged, since nobody asked for this.
    async fn reopen(
        &self,
        mount: &Inherited,
        turns: &Semaphore,
        keep: KeepAlive,
    ) -> Option<Arc<Session>> {
        let handle = mount.handle();
        let image = &handle.request.reference;
        let log = |error: &(dyn std::error::Error + 'static)| {
            tracing::error!("cannot serve {image} again: {}", describe(error));
        };
        self.quarantine.admit(image).await.inspect_err(|error| log(error)).ok()?;

        let turn = turns.acquire().await;
        let mut opening = std::pin::pin!(self.engine.reopen(handle, mount.backing()));
        let opened = timeout(TURN, &mut opening).await;
        drop(turn);
        let session = match opened {
            Ok(session) => session?,
            Err(_) => opening.await?,
        };
        match mount {
            Inherited::Fuse(connection) => {
                let resumed = self.fuse.resume(connection, session.clone(), keep);
                resumed.inspect_err(|error| log(error)).ok()?;
            }
            Inherited::Fscache(mount) => mount.resume(session.clone(), keep),
        }
        Some(session)
    }

    /// Makes the readers of a mount that cannot be served get errors.
    pub(super) fn give_up(&self, mount: &Inherited) {
        match mount {
            Inherited::Fuse(connection) => self.fuse.close(connection),
            Inherited::Fscache(mount) => mount.give_up(),
        }
        self.distrust_snapshotters_mounts();
    }
}
