//! What only a mount can show about converted layers. converter/tests has the rest of OCI's rules.

mod common;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use common::vm::busybox;
use common::{Node, TRANSPORTS, layout_of, text};
use lazuli_smoke::layers::{Item, Layer, Layout, Snapshot, noise};

const GIB: u64 = 1 << 30;
const NOBODY: u32 = 65534;

#[test]
fn corner_cases_mount_as_umoci_unpacks_them() {
    let mut lowest = vec![
        Item::dir("./").mode(0o751).owner(1, 2),
        Item::file(b"caf\xe9", noise(1, 600_000)).mtime(1_500_000_000, 1),
        Item::file("n".repeat(255), "")
            .xattr("user.any", b"\n\0\xff")
            .xattr("trusted.big", noise(2, 3001)),
        Item::symlink("link", "t".repeat(4095)),
        Item::hard_link("link2", "link"),
        Item::fifo("fifo"),
        Item::hard_link("fifo2", "fifo"),
        Item::block_device("disk", 259, 70_000).owner(4_000_000_000, 70_000),
        Item::file("gone/old", "1"),
        Item::file("opaque/a", "2"),
    ];
    lowest.extend(
        (0..400).map(|n| Item::file(format!("many/+{n:0width$}", width = n % 40), n.to_string())),
    );
    let layers = [
        Layer::of(lowest),
        Layer::of([]),
        Layer::of([Item::whiteout("gone"), Item::file("opaque/b", "3"), Item::opaque("opaque")]),
        Layer::of([Item::file("gone/new", "4"), Item::hard_link("disk2", "disk")]),
    ];
    // As many blobs as an image can have, and one more layer.
    let many: Vec<_> =
        (0..255).map(|n| Layer::of([Item::file(n.to_string(), noise(n, 9))])).collect();
    let no_blobs = [Layer::of([]), Layer::of([Item::dir("only")])];

    for layers in [&layers[..], &many, &no_blobs] {
        let node = Node::new();
        let source = Layout::create(node.path("source"));
        source.add_image("source", layers);
        let (image, expected) =
            (node.image(layers), Snapshot::unpacked(&source, "source").unwrap());
        for transport in TRANSPORTS {
            let node = Node::new();
            Snapshot::of(&node.mount(&image, &["--transport", transport]).path)
                .assert_matches(&expected);
        }
    }
}

#[test]
fn capabilities_and_setuid_take_effect() {
    // Version 2, effective, and CAP_NET_BIND_SERVICE permitted.
    let capability = [0x0200_0001_u32, 1 << 10, 0, 0, 0].map(u32::to_le_bytes).concat();
    let cat = std::fs::read("/bin/cat").unwrap();
    let node = Node::new();
    let image = node.image(&[Layer::of([
        Item::file("plain/cat", &cat).mode(0o755),
        Item::file("capable/cat", &cat).mode(0o755).xattr("security.capability", &capability),
        Item::file("setuid/cat", &cat).mode(0o4755),
    ])]);
    for transport in TRANSPORTS {
        let mount = node.mount(&image, &["--transport", transport, "--suid"]);
        let tree = Snapshot::of(&mount.path);
        assert_eq!(
            tree["/capable/cat"].xattrs,
            [("security.capability".into(), capability.clone())].into()
        );
        assert_eq!(tree["/setuid/cat"].mode, 0o104_755);
        for (program, line) in [
            ("plain/cat", "CapEff:\t0000000000000000"),
            ("capable/cat", "CapEff:\t0000000000000400"),
            ("setuid/cat", "Uid:\t65534\t0\t"),
        ] {
            let mut command = Command::new(mount.path.join(program));
            let status = command.arg("/proc/self/status").uid(NOBODY).gid(NOBODY).output().unwrap();
            let status = String::from_utf8(status.stdout).unwrap();
            assert!(status.contains(line), "{program} over {transport}: {status}");
        }
    }
}

/// Zeros, but for a mark across every chunk boundary. No two chunks are alike, so the blob is as
/// large as the file, yet it compresses to almost nothing.
fn marked_file(name: &str, size: u64) -> Item {
    let marks: Vec<_> =
        (256 << 10..size).step_by(256 << 10).map(|at| (at - 8, mark(size, at))).collect();
    Item::sparse(name, size, &marks.iter().map(|(at, mark)| (*at, &mark[..])).collect::<Vec<_>>())
}

fn mark(size: u64, at: u64) -> Vec<u8> {
    noise(size + at, 16)
}

#[test]
fn files_past_2_and_4_gib_read_right_and_so_do_their_neighbours() {
    let (large, huge) = (23 * GIB / 10, 4 * GIB + 5000);
    let node = Node::new();
    let image = node.image(&[Layer::of([
        Item::file("before", "first"),
        marked_file("large", large),
        Item::file("after", "last"),
        marked_file("huge", huge),
        busybox(),
    ])]);
    let marks = [("large", large, 2 * GIB), ("huge", huge, 2 * GIB), ("huge", huge, 4 * GIB)];
    let read =
        |(name, _, at)| format!("dd if=/{name} bs=8 skip={} count=2 status=none; ", at / 8 - 1);
    let script = marks.map(read).concat() + "cat /before /after; stat -c %s /huge";
    let through_blk = node.vm(&image, &["--prefetch", "none"], &script).output().unwrap();
    let expected = marks.map(|(_, size, at)| mark(size, at)).concat();
    assert_eq!(through_blk.stdout, [expected, format!("firstlast{huge}\n").into()].concat());
    for transport in TRANSPORTS {
        let node = Node::new();
        let mount = node.mount(&image, &["--transport", transport, "--prefetch", "none"]);
        assert_eq!(
            [mount.read("before").unwrap(), mount.read("after").unwrap()],
            [&b"first"[..], b"last"]
        );
        for (name, size) in [("large", large), ("huge", huge)] {
            let file = File::open(mount.path.join(name)).unwrap();
            assert_eq!(file.metadata().unwrap().len(), size);
            let mut around = [0xff; 32];
            for at in (GIB..size).step_by(GIB as usize) {
                file.read_exact_at(&mut around, at - 16).unwrap();
                assert_eq!(
                    around[..],
                    [&[0; 8][..], &mark(size, at), &[0; 8]].concat(),
                    "{name} at {at}"
                );
            }
            assert_eq!(
                (file.read_at(&mut around, size - 3).unwrap(), &around[..3]),
                (3, &[0; 3][..])
            );
        }
    }
}

#[test]
fn the_command_line_sets_the_chunk_size_and_threads_change_nothing() {
    let node = Node::new();
    let folder = node.new_folder();
    std::fs::write(folder.join("file"), noise(1, 300_000)).unwrap();
    let image = Layout::create(node.path("layout")).reference("built");
    let build = |flags: &[&str]| {
        node.json(&[&["build", text(&folder), &image], flags].concat())["digest"].take()
    };
    let (default, small) = (build(&[]), build(&["--chunk-size", "4", "--threads", "1"]));
    assert_ne!(default, small);
    assert_eq!(build(&["--chunk-size", "4", "--threads", "9"]), small);
    assert_eq!(layout_of(&image).tagged("built").unwrap()["digest"], small);
    for transport in TRANSPORTS {
        Snapshot::of(&node.mount(&image, &["--transport", transport]).path)
            .assert_matches(&Snapshot::of(&folder));
    }
}
