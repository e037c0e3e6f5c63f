//! Files without a name in the cache's folder, which count against its limit while they last.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use lazuli_registry::{SpoolAllowance, SpoolSpace};

use super::{Cache, CacheBudget};

/// The bytes of one unnamed file that the cache has counted. Dropping it gives them back.
#[derive(Debug)]
pub struct UnnamedFileQuota {
    budget: Arc<CacheBudget>,
    bytes: u64,
}

impl UnnamedFileQuota {
    /// Must come before the file grows by `bytes`.
    pub fn grow(&mut self, bytes: u64) -> io::Result<()> {
        if !self.budget.reserve_unnamed(bytes, self.bytes) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for UnnamedFileQuota {
    fn drop(&mut self) {
        self.budget.refund_unnamed(self.bytes);
    }
}

impl Cache {
    /// An empty file, and the allowance that must grow with it.
    pub fn unnamed_file(&self) -> io::Result<(File, UnnamedFileQuota)> {
        let file = tempfile::tempfile_in(&self.root)?;
        Ok((file, UnnamedFileQuota { budget: self.budget.clone(), bytes: 0 }))
    }

    /// Where whole blobs go that come from a registry which ignores `Range`.
    pub(crate) fn spool_space(&self) -> Arc<dyn SpoolSpace> {
        Arc::new(Spools { folder: self.root.clone(), budget: self.budget.clone() })
    }
}

struct Spools {
    folder: PathBuf,
    budget: Arc<CacheBudget>,
}

impl SpoolSpace for Spools {
    fn folder(&self) -> PathBuf {
        self.folder.clone()
    }

    fn allowance(&self) -> SpoolAllowance {
        let mut allowance = UnnamedFileQuota { budget: self.budget.clone(), bytes: 0 };
        Box::new(move |bytes| allowance.grow(bytes))
    }
}
