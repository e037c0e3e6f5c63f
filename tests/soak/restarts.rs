//! The daemon is killed or upgraded at random moments, while images are mounted and read.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::{Duration, Instant};

use lazuli_client::Client;
use lazuli_smoke::guest::{Guest, Kernel, UNITS};
use lazuli_smoke::layers::{Item, Layer, noise, tar};

use crate::common::{BINARY, GUEST, Node, run_in_guest, signal, text, wait_until};
use crate::load::Load;
use crate::{dice, times};

/// Disturbs the daemon `count` times during rounds of the load, and prints how long a read paused.
fn disturb(
    load: &Load,
    node: &Node,
    transport: &str,
    (what, count): (&str, usize),
    act: impl Fn(u32) + Sync,
) {
    // Its second chunk is never read, so the kernel must always ask.
    let anchor = Layer::plain(&tar([Item::file("file", noise(7, 300_000))]));
    let served = if transport == "blk" { "fuse" } else { transport };
    let anchor = node.mount(&node.image(&[anchor]), &["--transport", served, "--prefetch", "none"]);
    let (file, expected) = (File::open(anchor.path.join("file")).unwrap(), noise(7, 4096));
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random).unwrap();
    let probe = || {
        let mut page = [0; 4096];
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        file.read_exact_at(&mut page, 0).unwrap();
        assert!(page == *expected);
    };
    let pid = || Client::connect(&node.cache).unwrap().status().unwrap().pid;
    // Most mounts should be hit, but each round must get through in the end.
    let start = Instant::now();
    let span = (load.round(node, transport) * 3).max(start.elapsed());

    let (mut rounds, mut longest) = (0, Duration::ZERO);
    let mut pauses = std::thread::scope(|scope| {
        let disturber = scope.spawn(|| {
            let mut roll = dice(count as u64);
            Vec::from_iter((0..count).map(|_| {
                let pid = pid();
                std::thread::sleep(span.mul_f64(roll()));
                let start = Instant::now();
                act(pid);
                probe();
                start.elapsed()
            }))
        });
        while !disturber.is_finished() {
            (rounds, longest) = (rounds + 1, longest.max(load.round(node, transport)));
        }
        disturber.join().unwrap()
    });
    assert!(anchor.status()["traffic"].is_object());
    pauses.sort();
    let at = |percent: usize| pauses[(pauses.len() * percent).div_ceil(100) - 1];
    println!(
        "{transport}: {count} {what} during {rounds} rounds; until the next answer: median {:.1?}, \
         99th percentile {:.1?}; longest mount {longest:.1?}",
        at(50),
        at(99),
    );
}

fn kill_and_upgrade(transports: &[&str], kills: usize, upgrades: usize) {
    let load = Load::new();
    for transport in transports {
        let node = Node::new();
        disturb(&load, &node, transport, ("kills", kills), |pid| signal("KILL", &pid.into()));
        disturb(&load, &node, transport, ("upgrades", upgrades), |pid| {
            assert!(node.ok(&["upgrade"]).contains(&format!("daemon {pid} now runs")));
        });
        wait_until("daemon and keeper leave", || !node.has_daemon());
    }
}

/// Returns `false` in the guest, where the test then does its work.
pub fn is_done_in(guest: impl FnOnce() -> Guest, test: &str) -> bool {
    let is_host = std::env::var_os(GUEST).is_none();
    if is_host {
        let mut guest = guest();
        guest.timeout *= 3;
        run_in_guest(&guest, "soak", &[test]);
    }
    is_host
}

#[test]
fn on_the_host() {
    kill_and_upgrade(&["erofs", "fuse", "blk"], times(280, 10), times(28, 2));
}

#[test]
fn over_fscache() {
    if !is_done_in(|| Guest::new(Kernel::Fscache).unwrap(), "over_fscache") {
        kill_and_upgrade(&["fscache"], times(120, 3), times(10, 1));
    }
}

/// It cannot resend FUSE requests, and reads blobs through loop devices.
#[test]
fn on_debians_kernel() {
    if !is_done_in(|| Guest::new(Kernel::Stock).unwrap(), "on_debians_kernel") {
        kill_and_upgrade(&["erofs", "fuse"], times(20, 2), times(3, 1));
    }
}

#[test]
fn under_systemd() {
    let guest = || {
        let mut guest = Guest::new(Kernel::Fscache).unwrap();
        guest.has_systemd = true;
        guest
    };
    if is_done_in(guest, "under_systemd") {
        return;
    }
    let shell = |script: &str| {
        let output = Command::new("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };
    let (load, mut node) = (Load::new(), Node::new());
    shell(&format!(
        "mount -t tmpfs none /usr/local/bin && ln -s '{BINARY}' /usr/local/bin/lazuli
         mount --bind '{}' /var/lib && cp '{}/misc/systemd/lazuli.service' {UNITS}
         systemctl daemon-reload && systemctl start lazuli",
        text(&node.new_folder()),
        env!("CARGO_MANIFEST_DIR"),
    ));
    node.cache = "/var/lib/lazuli".into();
    for transport in ["fscache", "erofs"] {
        let verbs =
            std::sync::Mutex::new(["restart", "reload", "kill --signal=KILL"].into_iter().cycle());
        disturb(
            &load,
            &node,
            transport,
            ("restarts, reloads and kills of the unit", times(9, 3)),
            |_| {
                shell(&format!("systemctl {} lazuli", verbs.lock().unwrap().next().unwrap()));
            },
        );
        let status = node.json(&["status"]);
        assert_eq!(status["pid"].to_string(), shell("systemctl show --value -p MainPID lazuli"));
        assert!(status["keeper"].is_null());
        std::os::unix::net::UnixStream::connect("/run/lazuli/snapshotter.sock").unwrap();
    }
    // Stopping it ends the mounts, and leaves fscache's store good for the next boot.
    let mount = node.mount(&load.image, &["--transport", "erofs", "--prefetch", "none"]);
    shell("systemctl stop lazuli");
    assert!(mount.read("large/5").is_err() && !node.cache.join("fscache/in-use").exists());
}
