//! An image's setuid programs and file capabilities count in containers, and not on the host.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use lazuli_node::busybox;
use lazuli_smoke::layers::{Item, Layer};
use lazuli_smoke::link::Profile;

use crate::common::vm::stdout;
use crate::common::{self, Remote, TRANSPORTS, text};
use crate::{daemon, node, push_lazy};

/// Prints the effective user, and the low word of the effective capabilities.
const PROBE: &str = r#"
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(void) {
    unsigned header[2] = {0x20080522}, sets[6];
    syscall(SYS_capget, header, sets);
    if (geteuid() == 0) puts("root"); else printf("capabilities %x\n", sets[0]);
}"#;
/// A `security.capability` that gives CAP_NET_BIND_SERVICE.
const CAPABILITY: [u32; 5] = [0x0200_0001, 0x400, 0, 0, 0];
const UNPRIVILEGED: &str = "capabilities 0\ncapabilities 0\n";
const PRIVILEGED: &str = "root\ncapabilities 400\n";

fn layers() -> [Layer; 2] {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("probe.c"), PROBE).unwrap();
    stdout(Command::new("cc").args(["-static", "-o", "probe", "probe.c"]).current_dir(&folder));
    let probe = std::fs::read(folder.path().join("probe")).unwrap();
    let capability = CAPABILITY.map(u32::to_le_bytes).concat();
    let files = [
        Item::file("setuid", &probe).mode(0o4755),
        Item::file("capable", &probe).mode(0o755).xattr("security.capability", capability),
        Item::file("etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n"),
    ];
    [busybox().unwrap(), Layer::of(files)]
}

#[test]
fn a_mount_gives_no_privileges_unless_asked_to_and_run_keeps_them() {
    let node = common::Node::new();
    std::fs::set_permissions(&node.folder, PermissionsExt::from_mode(0o755)).unwrap();
    let image = node.image(&layers());
    let probe = |flags: &[&str]| {
        let mount = node.mount(&image, flags);
        let mut nobody = Command::new("setpriv");
        nobody.args(["--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-c"]);
        stdout(nobody.args(["$0/setuid; $0/capable", text(&mount.path)]))
    };
    for transport in TRANSPORTS {
        assert_eq!(probe(&["--transport", transport]), UNPRIVILEGED);
        assert_eq!(probe(&["--transport", transport, "--suid"]), PRIVILEGED);
        let run = ["run", &image, "--transport", transport, "--user", "nobody", "--"];
        let seen = node.ok(&[&run[..], &["/bin/sh", "-c", "/setuid; /capable"]].concat());
        assert_eq!(seen, PRIVILEGED);
    }
    assert_eq!(probe(&["--uidmap", "0:0:65536"]), UNPRIVILEGED);
    assert_eq!(probe(&["--uidmap", "0:0:65536", "--suid"]), PRIVILEGED);
}

#[test]
fn the_snapshotters_mounts_are_nosuid_and_its_containers_are_not() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push_lazy(&remote, "app:1", &layers());
    let mut kata = daemon("kata_plugins = ['lazuli']");
    kata.start_containerd(|snippet| snippet).unwrap();
    for (node, mounts) in [(node(), 1), (kata, 2)] {
        node.pull(&image).unwrap();
        let pod = node.pod().unwrap();
        let container = pod.start(&image, &["/bin/busybox", "sleep", "600"]).unwrap();
        let seen = container.exec("busybox su nobody -c '/setuid; /capable'").unwrap();
        assert_eq!(seen, PRIVILEGED);

        let table = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
        let is_ours =
            |line: &&str| line.contains(text(&node.path(""))) && !line.contains("overlay");
        let ours = Vec::from_iter(table.lines().filter(is_ours).filter(|l| l.contains("/images/")));
        assert_eq!(ours.len(), mounts, "{table}");
        assert!(ours.iter().all(|line| line.contains(" ro,nosuid,nodev")), "{ours:?}");
    }
}
