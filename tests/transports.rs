//! What every transport must do. `guest` runs this program again on other kernels.

mod common;
mod guest;

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use common::prepared::DAMAGE_OFFSET;
use common::{BINARY, Node, Remote, is_mounted, prepared, text, transports, wait_until};
use lazuli_smoke::layers::{Item, Layer, noise, tar};
use lazuli_smoke::link::Profile;

const MIB: usize = 1 << 20;

/// Two chunks. Inputs are small, because a guest is some twenty times slower than its host.
const SIZE: usize = MIB / 2;

fn content(seed: u64) -> Vec<u8> {
    noise(seed, SIZE)
}

/// Of files that are named after their seeds.
fn layer(seeds: &[u64]) -> Layer {
    Layer::plain(&tar(seeds.iter().map(|&seed| Item::file(format!("{seed}"), content(seed)))))
}

fn three_files() -> [Layer; 1] {
    [layer(&[1, 2, 3])]
}

fn is_eio<T>(result: std::io::Result<T>) -> bool {
    result.is_err_and(|error| error.raw_os_error() == Some(5))
}

#[test]
fn python_equals_umocis_unpack_and_starts() {
    let remote = prepared::remote(Profile::UNLIMITED);
    // A guest has time for one: that which `auto` takes there.
    let count = if std::env::var_os(common::GUEST).is_some() { 1 } else { transports().len() };
    for &transport in &transports()[..count] {
        let (node, image) = (Node::new(), remote.name("python:rafs"));
        assert_eq!(node.ok(&["run", &image, "--transport", transport]), "ready\n");
        let mount = node.mount(&image, &["--transport", transport]);
        prepared::assert_is_python(&mount.path);
        assert_eq!(mount.status()["transport"], transport);
    }
}

#[test]
fn a_flipped_bit_fails_only_its_file_and_is_not_cached() {
    let remote = Remote::new(Profile::UNLIMITED);
    let blob = remote.push("a:1", &three_files())["blobs"][0]["digest"].take();
    for &transport in transports() {
        let node = Node::new();
        remote.flip(&blob, SIZE + SIZE / 2);
        let mount = node.mount(&remote.name("a:1"), &["--transport", transport]);
        assert!(is_eio(mount.read("2")));
        assert!(mount.read("1").unwrap() == content(1) && mount.read("3").unwrap() == content(3));
        assert!(
            node.log().contains(&format!("chunk 3 of blob {} is corrupt", blob.as_str().unwrap())),
            "{}",
            node.log()
        );
        assert!(
            node.fails(&["pull", &remote.name("a:1"), "--transport", transport])
                .contains("chunk 3")
        );

        remote.flip(&blob, SIZE + SIZE / 2);
        assert!(mount.read("2").unwrap() == content(2));
    }
}

/// EROFS takes a short read of a blob for the start of zeros.
#[test]
fn a_large_read_across_a_bad_chunk_never_gives_zeros() {
    let (remote, content) = (prepared::remote(Profile::UNLIMITED), noise(1, DAMAGE_OFFSET));
    for &transport in transports() {
        let node = Node::new();
        let mount = node.mount(&remote.name("damaged:1"), &["--transport", transport]);
        let file = std::fs::File::open(mount.path.join("big")).unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Sequential).unwrap();
        let mut buffer = vec![0; 2 * DAMAGE_OFFSET];
        let len = file.read_at(&mut buffer, 0).unwrap_or(0);
        assert!(len <= DAMAGE_OFFSET && buffer[..len] == content[..len]);
        assert!(is_eio(file.read_exact_at(&mut buffer[..1], DAMAGE_OFFSET as u64)));
    }
}

#[test]
fn a_pulled_image_reads_with_the_registry_stopped() {
    for &transport in transports() {
        let (node, mut remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
        remote.push("a:1", &three_files());
        let name = format!("{}/a:1", remote.registry.address());
        node.ok(&["pull", &name, "--transport", transport]);
        node.stop_daemon("KILL");
        remote.registry.stop();

        let mount = node.mount(&name, &["--transport", transport]);
        assert!(node.log().contains("as it was last seen"));
        if transport == "erofs" {
            wait_until("the daemon leaves, since it has no part", || !node.has_daemon());
        }
        assert!(
            [1, 2, 3].iter().all(|&seed| mount.read(&seed.to_string()).unwrap() == content(seed))
        );
        assert_eq!(mount.status()["image"], name);
    }
}

#[test]
fn a_dead_daemon_gives_errors_and_its_mount_can_be_removed() {
    for &transport in transports() {
        let node = Node::new();
        let image = node.image(&three_files());
        let mount = node.mount(&image, &["--transport", transport, "--prefetch", "none"]);
        node.stop_daemon("KILL");
        assert!(mount.read("1").is_err());
        node.ok(&["umount", text(&mount.path)]);
        assert!(!is_mounted(&mount.path));
        assert!(node.mount(&image, &["--transport", transport]).read("1").unwrap() == content(1));
    }
}

#[test]
fn the_daemon_leaves_after_its_last_mount() {
    for &transport in transports() {
        let node = Node::new();
        let target = node.path("a mount, with \\ odd\tcharacters");
        std::fs::create_dir(&target).unwrap();
        node.ok(&["mount", &node.image(&three_files()), text(&target), "--transport", transport]);
        assert_eq!(node.json(&["status"])["mounts"][0]["path"], text(&target));
        node.ok(&["umount", text(&target)]);
        assert_eq!(node.json(&["status"])["mounts"], serde_json::json!([]));
        wait_until("the daemon leaves", || !node.has_daemon());
        assert!(node.fails(&["umount", text(&target)]).contains("no image is mounted"));
    }
}

#[test]
fn pruning_leaves_what_is_mounted() {
    for &transport in transports() {
        let (node, flags) = (Node::new(), ["--transport", transport]);
        let (kept, gone) = (node.image(&[layer(&[1])]), node.image(&[layer(&[1]), layer(&[2, 3])]));
        node.ok(&[&["pull", &kept], &flags[..]].concat());
        let read = node.mount(&gone, &flags);
        assert!([2, 3].iter().all(|&seed| read.read(&seed.to_string()).unwrap() == content(seed)));
        drop(read);
        let mount = node.mount(&kept, &flags);
        node.ok(&["cache", "rm", &kept]);
        std::fs::remove_dir_all(common::layout_of(&kept).path.join("blobs")).unwrap();
        // The sizes of the blobs in a report, in files.
        let blobs = |report: &serde_json::Value, in_use: bool| -> Vec<u64> {
            let entries = report["entries"].as_array().unwrap().iter();
            let blobs =
                entries.filter(|entry| entry["blob"].is_string() && entry["in_use"] == in_use);
            blobs.map(|entry| entry["bytes"].as_u64().unwrap() / SIZE as u64).collect()
        };
        wait_until("the other mount has let go", || {
            blobs(&node.json(&["cache", "ls"]), false) == [2]
        });
        assert_eq!(blobs(&node.json(&["cache", "prune"]), false), [2]);
        let left = node.json(&["cache", "ls"]);
        assert_eq!((blobs(&left, true), blobs(&left, false)), (vec![1], vec![]));
        assert!(mount.read("1").unwrap() == content(1));

        assert!(node.mount(&gone, &flags).read("2").unwrap() == content(2));
        drop(mount);
        wait_until("nothing is left", || {
            node.ok(&["cache", "prune"]);
            node.json(&["cache", "ls"])["entries"] == serde_json::json!([])
        });
    }
}

#[test]
fn an_image_that_lies_about_a_blob_cannot_change_what_another_reads() {
    let node = Node::new();
    let [honest, other] =
        [1, 2].map(|seed| node.image(&[Layer::of([Item::file("file", noise(seed, 8192))])]));
    let [claimed, real] = [&honest, &other].map(|image| {
        let layout = common::layout_of(image);
        let blob = layout.json(&layout.tagged("rafs").unwrap())["layers"][0].take();
        blob["digest"].as_str().unwrap()[7..].to_owned()
    });
    // The liar's chunks and digests are its own, under the id of the honest image's blob.
    let liar = common::with_bootstrap(&other, |bootstrap| {
        while let Some(at) = bootstrap.windows(64).position(|id| id == real.as_bytes()) {
            bootstrap[at..at + 64].copy_from_slice(claimed.as_bytes());
        }
    });
    let blobs = common::layout_of(&other).path.join("blobs/sha256");
    std::fs::copy(blobs.join(real), blobs.join(claimed)).unwrap();

    for &transport in transports() {
        let node = Node::new();
        let lying = node.mount(&liar, &["--transport", transport]);
        assert_eq!(lying.read("file").unwrap(), noise(2, 8192));
        let mount = node.mount(&honest, &["--transport", transport]);
        assert_eq!(mount.read("file").unwrap(), noise(1, 8192));
    }
}

/// EROFS cannot read files on tmpfs, just as it reads none before Linux 6.12.
#[test]
fn erofs_falls_back_to_loop_devices() {
    let mut node = Node::new();
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    node.cache = memory.path().into();
    let mount = node.mount(&node.image(&three_files()), &[]);
    assert!(mount.read("2").unwrap() == content(2));
    let status = mount.status();
    assert!(
        status["transport"] == "erofs"
            && status["reason"].as_str().unwrap().contains("loop devices"),
        "{status}"
    );
    drop(mount);
    wait_until("the loop devices let go, and the daemon leaves", || !node.has_daemon());
}

#[test]
fn a_user_without_root_builds_and_mounts() {
    let node = Node::new();
    let folder = node.folder.path();
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o777)).unwrap();
    std::fs::copy(BINARY, node.path("lazuli")).unwrap();
    // In a mount namespace of its own, /dev/fuse gets the mode that udev gives it on an ordinary machine.
    let script = r#"
        mkdir dev && mount -t tmpfs -o dev none dev && mknod -m 666 dev/fuse c 10 229 && mount --bind dev/fuse /dev/fuse
        exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec '
            export XDG_CACHE_HOME=$PWD/xdg
            mkdir in out && echo hello > in/file
            ./lazuli build in oci:image >&2 && ./lazuli mount oci:image out
            cat out/file && ./lazuli status | grep -o "transport  fuse" && ./lazuli umount out && ls out xdg'"#;
    let mut command = Command::new("timeout");
    command
        .args(["120", "unshare", "--mount", "sh", "-ec", script])
        .current_dir(folder)
        .process_group(0);
    let output = command.env_remove("LAZULI_CACHE").env("HOME", folder).output().unwrap();
    let expected = "hello\ntransport  fuse\nout:\n\nxdg:\nlazuli\n";
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        expected,
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
