//! Catches this process's signals, and tells whether a container would notice one.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use parking_lot::Mutex;
use signal_hook::iterator::Signals;

const FORWARDED: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];
/// The signals that ask a program to end.
pub const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// How many containers run, and a flag that is set while none does. Handlers belong to the whole
/// process and cannot be removed, so the flag makes them act as the default between containers.
static RUNNING: Mutex<Option<(usize, Arc<AtomicBool>)>> = Mutex::new(None);

/// While this lives, signals queue up in it instead of ending the process.
#[derive(Debug)]
pub struct CaughtSignals(pub Signals);

impl CaughtSignals {
    /// Begins to catch signals. SIGHUP stays ignored under nohup.
    pub fn new() -> io::Result<Self> {
        let mut running = RUNNING.lock();
        let nohup = in_mask(Path::new("/proc/self"), &["SigIgn"], SIGHUP);
        let signals = FORWARDED.into_iter().filter(|&signal| !(nohup && signal == SIGHUP));
        let (count, idle) = match &mut *running {
            Some(running) => running,
            None => {
                let idle = Arc::new(AtomicBool::new(true));
                for signal in signals.clone() {
                    signal_hook::flag::register_conditional_default(signal, idle.clone())?;
                }
                running.insert((0, idle))
            }
        };
        let caught = Self(Signals::new(signals)?);
        *count += 1;
        idle.store(false, Ordering::SeqCst);
        Ok(caught)
    }
}

impl Drop for CaughtSignals {
    fn drop(&mut self) {
        if let Some((count, idle)) = &mut *RUNNING.lock() {
            *count -= 1;
            idle.store(*count == 0, Ordering::SeqCst);
        }
    }
}

/// Whether the process of a /proc folder has made plans for `signal`. If a container's first
/// process has not, the kernel drops a signal that would end any other.
pub fn is_expected(process: &Path, signal: i32) -> bool {
    let planned = || in_mask(process, &["SigCgt", "SigIgn", "SigBlk"], signal);
    // Init programs block signals and wait for them, and during the wait no mask shows that.
    let waiting = || {
        let call = fs::read_to_string(process.join("syscall")).unwrap_or_default();
        call.starts_with(&format!("{} ", libc::SYS_rt_sigtimedwait))
    };
    has_run_command(process) && (planned() || waiting() || planned())
}

/// Until its `execve` has read the program, the first process is runc's and has runc's handlers.
fn has_run_command(process: &Path) -> bool {
    /// `PF_FORKNOEXEC` of linux/sched.h.
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    let stat = fs::read(process.join("stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The flags are the seventh field after the name, which may hold any character.
    let flags = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(6)?.parse().ok());
    flags.is_none_or(|flags: u64| flags & FORKED_WITHOUT_EXEC == 0)
}

fn in_mask(process: &Path, names: &[&str], signal: i32) -> bool {
    let status = fs::read(process.join("status")).unwrap_or_default();
    String::from_utf8_lossy(&status)
        .lines()
        .filter_map(|line| line.split_once(':').filter(|(name, _)| names.contains(name)))
        .filter_map(|(_, mask)| u64::from_str_radix(mask.trim(), 16).ok())
        .any(|mask| mask & (1 << (signal - 1)) != 0)
}
