//! Namespaces, and the only `unsafe` that containers need.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{self, PidfdFlags, Signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Moves the thread into a new mount namespace, with a working directory of its own. The host's
/// mounts still propagate in.
pub fn enter_mount_namespace() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Starts `command` as the first process of a new PID namespace, all of which dies with the
/// calling thread. That thread must be in a mount namespace of its own, whose /proc is replaced,
/// and can start no other thread or process afterwards.
pub fn spawn_as_init(command: &mut Command) -> io::Result<Child> {
    let parent = process::pidfd_open(process::getpid(), PidfdFlags::empty())?;
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let already_dead = &mut [PollFd::new(&parent, PollFlags::IN)];
        if poll(already_dead, Some(&Timespec::default()))? > 0 {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // Otherwise Ctrl-C would arrive twice: from the terminal and from us.
        process::setsid()?;
        start_killer(&parent)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        Ok(mount(c"proc", c"/proc", c"proc", flags, None)?)
    };
    // SAFETY: the descriptor table stays shared, and `prepare` only makes system calls: it takes
    // no lock and allocates nothing.
    unsafe {
        unshare_unsafe(UnshareFlags::NEWPID)?;
        command.pre_exec(prepare).spawn()
    }
}

/// Starts a process that kills the rest of its PID namespace once `parent` has ended. Only the first
/// process of a new namespace may call this.
///
/// The kernel does that when the first process exits, but only after it has closed its files. And
/// it cannot close a pipe into which a process is splicing a file that waits for the registry.
fn start_killer(parent: &OwnedFd) -> io::Result<()> {
    // SAFETY: like fork, this copies the process. The copy only makes system calls, and exits.
    unsafe {
        match libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) {
            0 => {}
            1.. => return Ok(()),
            _ => return Err(io::Error::last_os_error()),
        }
        libc::dup2(parent.as_raw_fd(), 0);
        libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0);
        let mut ended = libc::pollfd { fd: 0, events: libc::POLLIN, revents: 0 };
        while libc::poll(&raw mut ended, 1, -1) != 1 {}
        libc::kill(-1, libc::SIGKILL);
        libc::_exit(0)
    }
}
