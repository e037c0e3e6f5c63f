//! The stand-in for ranges where a registry has none: one download that all readers share.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::message::{Response, authority};
use crate::local::Staged;
use crate::oci::Digest;
use crate::{Error, Result};

/// Stops an endless answer from filling the disk.
const MAX_SIZE: u64 = 256 << 30;

/// Where whole blobs are kept that come from a registry which ignores `Range`.
pub trait SpoolSpace: Send + Sync {
    /// The folder for their unnamed files.
    fn folder(&self) -> PathBuf;
    /// The allowance of one more file, which is dropped with it.
    fn allowance(&self) -> SpoolAllowance;
}

/// Is asked before a file grows by so many bytes.
pub type SpoolAllowance = Box<dyn FnMut(u64) -> io::Result<()> + Send>;

/// The system's temporary folder, which keeps no account.
pub(crate) struct TemporaryFolder;

impl SpoolSpace for TemporaryFolder {
    fn folder(&self) -> PathBuf {
        std::env::temp_dir()
    }

    fn allowance(&self) -> SpoolAllowance {
        Box::new(|_| Ok(()))
    }
}

pub(super) struct Spool {
    host: String,
    file: Arc<Staged>,
    progress: watch::Receiver<Progress>,
    /// Stops the download when the spool is dropped.
    _task: JoinSet<()>,
}

#[derive(Clone, Default)]
struct Progress {
    written: u64,
    outcome: Option<Result<(), Arc<Error>>>,
}

impl Spool {
    pub fn start(response: Response, space: &dyn SpoolSpace) -> Result<Self> {
        let host = authority(&response.url);
        tracing::warn!("{host} ignores Range, so a whole blob is downloaded to a temporary file");
        let file = Arc::new(Staged::scratch(&space.folder())?);
        let mut allowance = space.allowance();
        let (report, progress) = watch::channel(Progress::default());
        let mut task = JoinSet::new();
        let destination = file.clone();
        task.spawn(async move {
            let outcome = fill(&destination, response, &mut allowance, &report).await;
            report.send_modify(|progress| progress.outcome = Some(outcome.map_err(Arc::new)));
            // The allowance lasts as long as the file.
            report.closed().await;
        });
        Ok(Self { host, file, progress, _task: task })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.progress.borrow().outcome, Some(Err(_)))
    }

    /// The first piece of `range`, once the download has come that far.
    pub async fn read(&self, digest: &Digest, range: Range<u64>) -> Result<Bytes> {
        let mut progress = self.progress.clone();
        _ = progress.wait_for(|now| now.written > range.start || now.outcome.is_some()).await;
        let Progress { written, outcome } = progress.borrow().clone();
        match outcome {
            _ if written > range.start => {
                self.file.extent(range.start..range.end.min(written)).next().await
            }
            Some(Err(error)) if error.is_unreachable() => {
                Err(Error::Interrupted { host: self.host.clone(), source: error.into() })
            }
            // Another download would end in the same way.
            Some(Err(error)) => Err(Error::unusable(digest, crate::describe(&*error))),
            _ => Err(Error::OutOfRange { digest: digest.clone(), end: range.end, size: written }),
        }
    }
}

async fn fill(
    file: &Staged,
    mut response: Response,
    allowance: &mut SpoolAllowance,
    report: &watch::Sender<Progress>,
) -> Result<()> {
    let mut written = 0;
    while let Some(piece) = response.piece().await? {
        written += piece.len() as u64;
        if written.max(response.content_length().unwrap_or(0)) > MAX_SIZE {
            return Err(Error::TooLarge { what: "a blob without ranges".into(), limit: MAX_SIZE });
        }
        allowance(piece.len() as u64).map_err(|cause| {
            Error::unusable(
                "a registry that ignores Range",
                format!("its whole blob does not fit: {cause}"),
            )
        })?;
        file.append(piece).await?;
        report.send_modify(|progress| progress.written = written);
    }
    Ok(())
}
