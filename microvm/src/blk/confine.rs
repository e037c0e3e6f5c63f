//! The worker's seccomp filter. It can use the descriptors that it is given, and open nothing.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const ALLOWED: [i64; 22] = [
    // Queues, cache files and sockets
    libc::SYS_ppoll,
    libc::SYS_preadv2,
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_close,
    // Guest memory and the in-flight region
    libc::SYS_dup,
    libc::SYS_fstat,
    libc::SYS_ftruncate,
    libc::SYS_memfd_create,
    // The allocator and the runtime
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_futex,
    libc::SYS_clock_gettime,
    libc::SYS_restart_syscall,
    libc::SYS_sigaltstack,
    libc::SYS_exit_group,
];

/// Installs the filter, after which any system call that it does not list kills the process.
pub fn confine() -> Result<(), seccompiler::Error> {
    let only_if = |argument, operator, value: i32| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value as u64)?;
        SeccompRule::new(vec![condition]).map(|rule| vec![rule])
    };
    let mut rules = BTreeMap::from(ALLOWED.map(|call| (call, Vec::new())));
    rules.insert(libc::SYS_mmap, only_if(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0)?);
    // Debug builds check a descriptor before they close it.
    rules.insert(libc::SYS_fcntl, only_if(1, SeccompCmpOp::Eq, libc::F_GETFD)?);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter =
        SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, architecture)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    const ATTEMPT: &str = "LAZULI_TEST_ATTEMPT";

    #[test]
    fn opening_a_file_or_a_socket_is_fatal() {
        let program = std::env::current_exe().unwrap();
        if let Ok(attempt) = std::env::var(ATTEMPT) {
            super::confine().unwrap();
            match attempt.as_str() {
                "file" => drop(std::fs::File::open(program)),
                "socket" => drop(std::os::unix::net::UnixDatagram::unbound()),
                _ => {}
            }
            std::process::exit(0);
        }
        let killed = Some(libc::SIGSYS);
        for (attempt, signal) in [("nothing", None), ("file", killed), ("socket", killed)] {
            let mut test = Command::new(&program);
            let output = test.arg("opening_a_file_or").env(ATTEMPT, attempt).output().unwrap();
            assert_eq!(output.status.signal(), signal, "{attempt}");
        }
    }
}
