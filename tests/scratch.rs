//! Scratch disks, as e2fsck and the kernel see them.

mod common;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use common::vm::{busybox, stdout};
use common::{Node, signal, text};
use lazuli_smoke::layers::{Item, Layer, Snapshot};

fn check(disk: &Path) {
    let report = stdout(Command::new("e2fsck").arg("-fn").arg(disk));
    assert!(!report.contains("? no") && !report.contains("Warning"), "{report}");
}

#[test]
fn new_disks_of_any_size_are_sound_and_sparse() {
    let node = Node::new();
    for (size, bytes) in [
        ("16M", 16 << 20),
        ("17000001", 17_000_001),
        ("128MiB", 128 << 20),
        ("129m", 129 << 20),
        (" 132 M ", 132 << 20),
        ("4G", 4 << 30),
        ("17.5G", 35 << 29),
    ] {
        let disk = node.path(size);
        node.ok(&["scratch", text(&disk), "--size", size]);
        check(&disk);
        let file = disk.metadata().unwrap();
        assert!(file.len() == bytes && file.blocks() * 512 < 2_000_000, "{size}");
    }
    assert!(node.fails(&["scratch", text(&node.path("4G")), "--size", "1G"]).contains("exists"));
    for size in ["0", "15M", "2T"] {
        assert!(
            node.fails(&["scratch", text(&node.path("no")), "--size", size]).contains("16 MiB")
        );
    }
}

#[test]
fn a_patch_mounts_as_it_was() {
    const FILES: &str = r#"
        mkdir -p many deep/a/b/c && : >empty && echo text >Name && echo other >name && ln name deep/link
        seq -f 'many/%0100g' 300 | xargs touch && seq -f 'many/d%g' 9000 | xargs mkdir
        touch "$(printf 'caf\351')" "$(printf '%0255d' 0)" && head -c 4097 /dev/urandom >odd
        for len in 59 60 4000; do ln -s "$(printf "%0${len}d" 0)" "link$len"; done
        mkfifo fifo && mknod whiteout c 0 0 && mknod disk b 259 70000
        chown 4000000000:70000 odd && chmod 6751 odd && touch -d 2100-01-01 odd && touch -d 1960-01-01 empty
        setfattr -n user.b -v 1 odd && setfattr -n user.aa odd && setfattr -n trusted.x -v 0x00ff0102ff deep
        setfattr -h -n trusted.y -v 2 link59 && setcap cap_net_raw+ep Name
        setfacl -m u:7:rw,g:8:r empty && setfacl -d -m u:9:rwx deep/a
        truncate -s 600M large && echo end >>large && chmod 755 ."#;
    let node = Node::new();
    let (patch, disk, mount) = (node.new_folder(), node.path("disk"), node.new_folder());
    stdout(Command::new("sh").args(["-ec", FILES]).current_dir(&patch));
    let flags = ["scratch", text(&disk), "--patch", text(&patch), "--size"];
    let message = node.fails(&[&flags[..], &["64M"]].concat());
    assert!(message.contains("larger --size") && !disk.exists(), "{message}");
    node.ok(&[&flags[..], &["1G"]].concat());
    check(&disk);

    // The mount ends with the thread's namespace.
    let mounted = move || {
        lazuli_runner::isolate().unwrap();
        stdout(Command::new("mount").args(["-o", "loop,ro", text(&disk), text(&mount)]));
        Snapshot::of(mount.join("upper"))
    };
    let (mounting, mut expected) = (std::thread::spawn(mounted), Snapshot::of(&patch));
    expected.0.get_mut(Path::new("/")).unwrap().mtime = None;
    mounting.join().unwrap().assert_matches(&expected);
}

#[test]
fn a_disk_survives_a_killed_guest_and_being_filled_and_its_copy_has_the_same_state() {
    let node = Node::new();
    let image =
        node.image(&[Layer::of([busybox(), Item::file("old", "1"), Item::file("conf", "2")])]);
    let (disk, copy, patch) = (node.path("disk"), node.path("copy"), node.new_folder());
    fs::write(patch.join("conf"), "patched\n").unwrap();
    node.ok(&["scratch", text(&disk), "--size", "140M", "--patch", text(&patch)]);

    let script = "rm /old; mkdir /d; for n in $(seq 300); do echo $n >/d/$n; done; sync /d/300 /d
        echo synced; while :; do echo $RANDOM >/d/x$RANDOM; done";
    let mut guest = node.vm(&image, &["--scratch", text(&disk)], script);
    let mut guest = guest.stdout(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(guest.stdout.take().unwrap()).lines().next();
    assert_eq!(first.unwrap().unwrap(), "synced");
    signal("KILL", &common::child_of(guest.id(), "lazuli"));
    guest.wait().unwrap();
    common::wait_until("QEMU has let go", || {
        let lock = rustix::fs::FlockOperation::NonBlockingLockExclusive;
        rustix::fs::fcntl_lock(File::options().write(true).open(&disk).unwrap(), lock).is_ok()
    });
    fs::copy(&disk, &copy).unwrap();
    let replay = stdout(Command::new("e2fsck").arg("-p").arg(&disk));
    assert!(replay.contains("recovering journal"), "{replay}");
    check(&disk);

    let script = "cat /conf /d/300; ls /d | grep -vc x; test ! -e /old
        dd if=/dev/zero of=/fill bs=1M 2>&1 | grep -o 'No space left'";
    let state = stdout(&mut node.vm(&image, &["--scratch", text(&copy)], script));
    assert_eq!(state, "patched\n300\n300\nNo space left\n");
    check(&copy);
}
