//! Why the last daemon ended.
//!
//! Its exit status would not do: the next daemon is seldom told it, and the kernel's OOM killer
//! sends the same SIGKILL as an operator.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The first byte of the record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Ending {
    /// The daemon still runs, or was killed.
    Unknown = b'?',
    Orderly = b'.',
    Crashed = b'!',
}

impl Ending {
    /// Reads the first byte of a record. A record that is empty or damaged accuses nobody.
    pub fn read(record: impl Read) -> Self {
        let mut first = Vec::new();
        _ = record.take(1).read_to_end(&mut first);
        let known = [Self::Unknown, Self::Crashed].into_iter().find(|end| first == [*end as u8]);
        known.unwrap_or(Self::Orderly)
    }

    /// Says what happened, if the daemon's own work may have ended it.
    pub fn fault(self, oom_kills_before: &OomKills) -> Option<&'static str> {
        match self {
            Self::Crashed => Some("crashed"),
            Self::Unknown if OomKills::count().exceeds(oom_kills_before) => {
                Some("was killed while memory ran out")
            }
            Self::Unknown | Self::Orderly => None,
        }
    }
}

/// From this call on, a panic, a failed allocation or a fault marks `record` as crashed.
pub fn record_crashes_in(record: &File) -> io::Result<()> {
    crate::sys::write_on_crash(record.try_clone()?.into(), Ending::Crashed as u8)
}

/// How many processes the kernel has killed for lack of memory.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OomKills {
    on_machine: Option<u64>,
    in_cgroup: Option<CgroupCount>,
}

#[derive(Debug, Serialize, Deserialize)]
struct CgroupCount {
    /// systemd makes a new cgroup of the same name at each restart, which counts from 0.
    inode: u64,
    kills: u64,
}

impl OomKills {
    /// Reads the counts as they are now.
    pub fn count() -> Self {
        Self { on_machine: read_count("/proc/vmstat".as_ref()), in_cgroup: count_in_own_cgroup() }
    }

    /// The cgroup's count is preferred, since it leaves out the kills in other containers.
    fn exceeds(&self, earlier: &Self) -> bool {
        match (&self.in_cgroup, &earlier.in_cgroup) {
            (Some(now), Some(then)) if now.inode == then.inode => now.kills > then.kills,
            _ => self.on_machine.zip(earlier.on_machine).is_some_and(|(now, then)| now > then),
        }
    }
}

fn count_in_own_cgroup() -> Option<CgroupCount> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path_after = |mark| cgroups.lines().find_map(|line| Some(line.split_once(mark)?.1));
    let (folder, file) = match path_after(":memory:") {
        Some(path) => (format!("/sys/fs/cgroup/memory{path}"), "memory.oom_control"),
        None => (format!("/sys/fs/cgroup{}", path_after("0::")?), "memory.events.local"),
    };
    let inode = fs::metadata(&folder).ok()?.ino();
    Some(CgroupCount { inode, kills: read_count(&Path::new(&folder).join(file))? })
}

fn read_count(file: &Path) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
