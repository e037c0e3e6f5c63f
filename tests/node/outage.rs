//! containerd during an outage of the registry.

use lazuli_smoke::link::{Fault, Profile};

use crate::common::{Remote, text, wait_until};
use crate::{daemon, layers, push_lazy};

#[test]
fn a_container_that_waits_for_a_read_is_removed_and_so_is_its_mount() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push_lazy(&remote, "app:1", &layers(1));
    for setting in ["transport = 'erofs'", "transport = 'fuse'", "kata_plugins = ['lazuli']"] {
        remote.link.clear_fault();
        let mut node = daemon(&format!("prefetch = 'none'\n{setting}"));
        node.start_containerd(|snippet| snippet).unwrap();
        node.pull(&image).unwrap();
        let pod = node.pod().unwrap();
        let script = "busybox cat /bin/busybox >/dev/null; echo up
            until [ -e /go ]; do busybox sleep 0.1; done; busybox cat /data";
        let container = pod.start(&image, &["/bin/sh", "-c", script]).unwrap();
        container.wait_for_line(|line| line == "up").unwrap();

        remote.link.set_fault(|_| Some(Fault::Status(503)));
        remote.link.take_requests();
        container.exec(": >/go").unwrap();
        wait_until("a read waits", || !remote.link.take_requests().is_empty());
        container.remove().unwrap();
        drop(pod);
        wait_until("the image is unmounted and closed", || {
            let is_mounted = node.mount_points().iter().any(|path| text(path).contains("/images/"));
            !is_mounted && node.status().unwrap().mounts.is_empty()
        });
        let log = std::fs::read_to_string(node.path("lazuli.log")).unwrap();
        assert!(!log.contains("a read failed"), "{log}");
    }
}
