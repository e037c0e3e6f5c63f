//! What /proc says about the machine's blocked threads. Reading it touches no mount.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use lazuli_engine::cache::children;

use lazuli_protocol::mount_table;

/// `PF_EXITING` of linux/sched.h.
const EXITING: u64 = 4;

/// The threads that sleep in state D, by their ids.
#[derive(Debug, Default)]
pub struct BlockedThreads {
    /// These have a fatal signal, and die as soon as the kernel lets go of them.
    pub killed: HashSet<u32>,
    /// These will go on running when their wait is over.
    pub living: HashSet<u32>,
    /// Whether one of the killed waits for a place in a block device's queue.
    pub is_killed_behind_full_queue: bool,
    /// If a thread is blocked in the last unmount of an EROFS, this has the `MAJOR:MINOR` of all
    /// that is still mounted in any namespace.
    pub mounted_during_unmount: Option<HashSet<String>>,
}

struct Blocked {
    id: u32,
    is_killed: bool,
    is_exiting: bool,
}

impl BlockedThreads {
    /// Looks at every thread of the machine.
    pub fn scan() -> Self {
        let mut found = Self::default();
        let mut is_any_unmounting = false;
        for folder in all_threads() {
            let stat = fs::read(folder.join("stat")).unwrap_or_default();
            let Some(thread) = parse_blocked(&String::from_utf8_lossy(&stat)) else { continue };
            if is_unmounting(&folder, &thread) {
                is_any_unmounting = true;
            } else if thread.is_killed || thread.is_exiting {
                found.killed.insert(thread.id);
                let waits_in = fs::read(folder.join("wchan")).unwrap_or_default();
                found.is_killed_behind_full_queue |= waits_in.starts_with(b"blk_mq_get_tag");
            } else {
                found.living.insert(thread.id);
            }
        }
        found.mounted_during_unmount = is_any_unmounting.then(mounted_devices);
        found
    }
}

fn all_threads() -> impl Iterator<Item = PathBuf> {
    let is_process = |folder: &PathBuf| {
        folder.file_name().and_then(|name| name.to_str()?.parse::<u32>().ok()).is_some()
    };
    children("/proc".as_ref()).filter(is_process).flat_map(|folder| children(&folder.join("task")))
}

/// Gives `None` unless the thread is in state D. Fields are numbered as in proc_pid_stat(5).
fn parse_blocked(stat: &str) -> Option<Blocked> {
    let (id, _) = stat.split_once(' ')?;
    // The second field is the thread's name, which may hold any character.
    let (_, after_name) = stat.rsplit_once(") ")?;
    let field = |number: usize| after_name.split(' ').nth(number - 3);
    if field(3)? != "D" {
        return None;
    }
    let flags: u64 = field(9)?.parse().ok()?;
    // The kernel turns every fatal signal into a pending SIGKILL for each thread.
    let pending: u64 = field(31)?.parse().ok()?;
    Some(Blocked {
        id: id.parse().ok()?,
        is_killed: pending & 1 << (libc::SIGKILL - 1) != 0,
        is_exiting: flags & EXITING != 0,
    })
}

fn is_unmounting(folder: &Path, thread: &Blocked) -> bool {
    if let Ok(stack) = fs::read_to_string(folder.join("stack")) {
        return stack.contains("erofs_kill_sb");
    }
    // A kernel without CONFIG_STACKTRACE still shows the two usual ways into an unmount.
    let call = fs::read_to_string(folder.join("syscall")).unwrap_or_default();
    thread.is_exiting || call.starts_with(&format!("{} ", libc::SYS_umount2))
}

fn mounted_devices() -> HashSet<String> {
    let mut namespaces = HashSet::new();
    let mut devices = HashSet::new();
    for folder in all_threads() {
        let Ok(namespace) = fs::read_link(folder.join("ns/mnt")) else { continue };
        // A thread's table shows only what lies beneath its root.
        let view = (namespace, fs::read_link(folder.join("root")).ok());
        if !namespaces.contains(&view)
            && let Ok(mounts) = mount_table::of_thread(&folder)
        {
            devices.extend(mounts.into_iter().map(|mount| mount.device));
            namespaces.insert(view);
        }
    }
    devices
}
