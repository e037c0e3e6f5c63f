//! The flat disk with no guest: as files, and through a vhost-user client.

mod common;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use common::vm::Blk;
use common::{Node, Remote, signal, text, wait_until, with_bootstrap};
use lazuli_smoke::layers::{Item, Layer, noise};
use lazuli_smoke::link::{Fault, Profile};
use lazuli_smoke::vhost::{
    BUFFER_SIZE, Descriptor, Driver, INDIRECT, NEXT, NO_STATUS, Queue, WRITABLE,
};

const FILE_SIZE: usize = 1 << 20;
const FAILED: u8 = 1;
const UNSUPPORTED: u8 = 2;

/// Three blobs, each with one file of noise.
fn layers() -> Vec<Layer> {
    (0..3).map(|n| Layer::of([Item::file(n.to_string(), noise(n, FILE_SIZE))])).collect()
}

fn raw(image: &str) -> Vec<u8> {
    let node = Node::new();
    node.ok(&["disk", image, text(&node.path("raw")), "--format", "raw"]);
    fs::read(node.path("raw")).expect("a raw disk")
}

fn find(disk: &[u8], content: &[u8]) -> Option<u64> {
    disk.chunks(4096)
        .position(|page| page.starts_with(&content[..64]))
        .map(|page| page as u64 * 4096)
}

fn read_all(queue: &mut Queue, size: u64, step: u32) -> Vec<u8> {
    let read = |at: u64| queue.read(at, (size - at).min(step.into()) as u32).expect("a read");
    (0..size).step_by(step as usize).flat_map(read).collect()
}

/// As a VMM would put it together.
fn stitch(descriptor: &Path) -> Vec<u8> {
    let extent = |line: &str| {
        let [sectors, name, first] = line.strip_prefix("RW ")?.split('"').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let bytes = |text: &str| Some(text.split_whitespace().next()?.parse::<u64>().ok()? * 512);
        let mut content = vec![0; bytes(sectors)? as usize];
        std::os::unix::fs::FileExt::read_exact_at(
            &fs::File::open(name).ok()?,
            &mut content,
            bytes(first)?,
        )
        .ok()?;
        Some(content)
    };
    fs::read_to_string(descriptor)
        .expect("a descriptor")
        .lines()
        .filter_map(extent)
        .flatten()
        .collect()
}

/// A served image in a registry, its disk, and where on it each file begins.
struct Served {
    driver: Driver,
    blk: Blk,
    node: Node,
    remote: Remote,
    disk: Vec<u8>,
    files: [u64; 3],
}

impl Served {
    fn new() -> Self {
        let (remote, node) = (Remote::new(Profile::UNLIMITED), Node::new());
        remote.push("image:1", &layers());
        let (disk, blk) =
            (raw(&remote.name("image:1")), node.blk(&remote.name("image:1"), "s", "none"));
        let files = [0, 1, 2].map(|n| find(&disk, &noise(n, 64)).expect("a file on the disk"));
        let driver = Driver::connect(&blk.socket, 2).expect("a connection");
        Self { driver, blk, node, remote, disk, files }
    }

    fn page(&self, offset: u64) -> &[u8] {
        &self.disk[offset as usize..][..4096]
    }

    /// Leaves a read of each of the last two files waiting in queue 0, and shows that others pass them.
    fn hold_up_two_reads(&mut self) -> anyhow::Result<()> {
        let cached = self.driver.queues[0].read(self.files[0], 4096)?;
        self.remote.link.set_fault(|_| Some(Fault::Delay(Duration::from_secs(3))));
        self.remote.link.take_requests();
        for slot in [1, 2] {
            self.driver.queues[0].offer_read(slot, self.files[usize::from(slot)], 4096)?;
        }
        for queue in &mut self.driver.queues {
            assert_eq!(queue.read(self.files[0], 4096)?, cached);
        }
        wait_until("the daemon fetches", || !self.remote.link.take_requests().is_empty());
        self.remote.link.clear_fault();
        Ok(())
    }

    fn assert_both_arrive_once(&mut self) -> anyhow::Result<()> {
        let queue = &mut self.driver.queues[0];
        let mut answers = [queue.wait()?, queue.wait()?];
        answers.sort();
        assert_eq!(answers, [(1, 0), (2, 0)]);
        queue.read(0, 512)?;
        assert_eq!(queue.answered()?, None);
        for slot in [1, 2] {
            let found = self.driver.queues[0].buffer(slot, 4096)?;
            assert!(found == self.page(self.files[usize::from(slot)]));
        }
        Ok(())
    }
}

#[test]
fn every_form_is_the_same_disk_and_shows_nothing_of_other_images() {
    let (node, secret) = (Node::new(), noise(9, 300_000));
    let base = || Layer::of([Item::file("kept", noise(8, 300_000)), Item::file("gone", &secret)]);
    let other = node.image(&[base()]);
    node.ok(&["pull", &other, "--transport", "fuse"]);
    let top = Layer::of([Item::whiteout("gone"), Item::file("new", noise(7, 900_000))]);
    let image = node.image(&[base(), top]);
    let disk = raw(&image);
    assert_eq!([&noise(8, 64), &secret].map(|bytes| find(&disk, bytes).is_some()), [true, false]);

    let (lazy, vmdk, warm) = (node.path("lazy"), node.path("vmdk"), node.path("raw"));
    node.ok(&["disk", &image, text(&lazy), "--prefetch", "none"]);
    let (found, mode) = (fs::read(&lazy), lazy.metadata().unwrap().mode());
    wait_until("it is unmounted", || node.output(&["umount", text(&lazy)]).status.success());
    assert!(found.unwrap() == disk && mode == 0o100_400);

    let blk = node.blk(&image, "socket", "none");
    assert_eq!(blk.socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    // First from the daemon, and for the second VMM from the files that the pull has synced.
    for (file, format) in [(&vmdk, "vmdk"), (&warm, "raw")] {
        let mut driver = Driver::connect(&blk.socket, 1).unwrap();
        for step in [7 * 512, BUFFER_SIZE] {
            assert!(read_all(&mut driver.queues[0], driver.size, step) == disk);
        }
        node.ok(&["disk", &image, text(file), "--format", format]);
        assert!(node.fails(&["disk", &image, text(file), "--format", format]).contains("exists"));
    }
    assert!(node.fails(&["disk", &image, text(&warm)]).contains("not an empty file"));
    assert!(fs::read(&warm).unwrap() == disk);
    drop(blk);

    node.stop_daemon("KILL");
    node.ok(&["cache", "rm", &other]);
    node.ok(&["cache", "prune"]);
    assert!(stitch(&vmdk) == disk);
    assert_eq!(node.json(&["cache", "ls"]).to_string().matches("\"in_use\":true").count(), 3);
    fs::remove_file(vmdk).unwrap();
    node.ok(&["cache", "prune"]);
    for folder in ["blobs", "holds"] {
        assert_eq!(fs::read_dir(node.cache.join(folder)).unwrap().count(), 0);
    }
}

#[test]
fn blobs_that_overlap_make_no_disk() {
    let node = Node::new();
    let image = with_bootstrap(&node.image(&layers()), |bootstrap| {
        bootstrap.copy_within(1408 + 68..1408 + 72, 1408 + 128 + 68);
    });
    let file = node.path("file");
    for command in [&["blk", "--socket"][..], &["disk"], &["disk", "--format=vmdk"]] {
        let message = node.fails(&[&[command[0], &image], &command[1..], &[text(&file)]].concat());
        assert!(message.contains("overlap") && !file.exists(), "{message}");
    }
}

#[test]
fn a_miss_holds_up_nothing_and_a_killed_server_loses_no_request() {
    let mut served = Served::new();
    served.hold_up_two_reads().unwrap();
    served.blk.process.kill().unwrap();
    let workers = || served.node.json(&["status"])["mounts"].as_array().unwrap().len();
    wait_until("the worker has left too", || workers() == 0);
    served.blk = served.node.blk(&served.remote.name("image:1"), "s", "none");
    served.driver.reconnect(&served.blk.socket).unwrap();
    served.assert_both_arrive_once().unwrap();
    let taken = served.node.fails(&[
        "blk",
        &served.remote.name("image:1"),
        "--socket",
        text(&served.blk.socket),
    ]);
    assert!(taken.contains("in use"), "{taken}");
}

#[test]
fn a_killed_daemon_is_replaced_and_the_disk_stays_although_its_tag_has_moved() {
    let mut served = Served::new();
    served.remote.push("image:1", &[Layer::of([Item::file("other", "")])]);
    served.hold_up_two_reads().unwrap();
    signal("KILL", &served.node.json(&["status"])["pid"]);
    served.assert_both_arrive_once().unwrap();
    assert_eq!(served.node.json(&["status"])["mounts"][0]["transport"], "blk");

    served.remote.link.set_fault(|_| Some(Fault::Corrupt { at: 100 }));
    let (offset, queue) = (served.files[1] + 600_000 / 4096 * 4096, &mut served.driver.queues[1]);
    queue.offer_read(0, offset, 4096).unwrap();
    assert_eq!(queue.wait().unwrap(), (0, FAILED));
    served.remote.link.clear_fault();
    assert!(queue.read(offset, 4096).unwrap() == served.page(offset));
}

#[test]
fn bad_requests_get_errors_from_a_confined_process() {
    let Served { mut driver, blk, disk, node: _node, remote: _remote, .. } = Served::new();
    let (last, queue) = (driver.size / 512 - 1, &mut driver.queues[0]);
    for (kind, sector, len, status) in [
        (0, last, 512, 0),
        (0, last, 1024, FAILED),
        (0, u64::MAX, 512, FAILED),
        (0, u64::MAX / 512, 512, FAILED),
        (0, 0, 511, FAILED),
        (0, 0, u32::MAX - 511, FAILED),
        (1, 0, 512, FAILED),
        (11, 0, 16, UNSUPPORTED),
        (8, 0, 20, 0),
    ] {
        queue.offer(0, &queue.prepare(0, kind, sector, len).unwrap()).unwrap();
        assert_eq!(queue.wait().unwrap(), (0, status), "{kind} {sector} {len}");
    }
    assert!(queue.buffer(0, 7).unwrap() == b"lazuli\0");

    let ([header, data, status], table) = (queue.prepare(0, 0, 0, 512).unwrap(), queue.table(0));
    let chains: [(&[Descriptor], u8); 9] = [
        (&[(header.0, 15, NEXT, 1), data, status], FAILED),
        (&[(u64::MAX - 7, 16, NEXT, 1), data, status], FAILED),
        (&[header, (1 << 40, 512, NEXT | WRITABLE, 2), status], FAILED),
        (&[header, (u64::MAX, 512, NEXT | WRITABLE, 2), status], FAILED),
        (&[header, data, (status.0, 1, NEXT | WRITABLE, 2)], FAILED),
        (&[header, data, (status.0, 1, NEXT | WRITABLE, 9999)], FAILED),
        (&[header, data, (u64::MAX, 2, WRITABLE, 0)], NO_STATUS),
        (&[(header.0, 16, 0, 0)], NO_STATUS),
        (&[(table, 48, INDIRECT, 0)], NO_STATUS),
    ];
    for (chain, expected) in chains {
        queue.prepare(0, 0, 0, 512).unwrap();
        queue.offer(0, chain).unwrap();
        assert_eq!(queue.wait().unwrap(), (0, expected), "{chain:?}");
    }
    // Seeded chains over the slot's own page and buffer, and beyond all memory.
    for bytes in noise(1, 16 * 3000).chunks(16) {
        let descriptor = |bytes: &[u8]| {
            let address =
                [header.0, data.0, status.0, 1 << 40, u64::MAX][usize::from(bytes[0] % 5)];
            let len = [0, 1, 16, 512, 513, 4096][usize::from(bytes[1] % 6)];
            (address, len, (bytes[2] % 8).into(), (bytes[3] % 4).into())
        };
        queue.prepare(0, 0, 0, 0).unwrap();
        queue.offer(0, &bytes.chunks(4).map(descriptor).collect::<Vec<_>>()).unwrap();
        assert_eq!(queue.wait().unwrap().0, 0);
    }
    assert!(read_all(queue, disk.len() as u64, BUFFER_SIZE) == disk);
    // A head beyond the table costs the guest that queue and no other.
    queue.offer(9999, &[]).and_then(|()| queue.announce()).unwrap();
    assert!(driver.queues[1].read(0, 4096).unwrap() == disk[..4096]);

    let pid = common::child_of(blk.process.id(), "lazuli-blk");
    let worker = |name: &str| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
    assert!(worker("status").contains("NoNewPrivs:\t1\nSeccomp:\t2\n"));
    assert_eq!(worker("environ"), "");
}

#[test]
fn a_pack_serves_a_disk() {
    let (remote, node) = (Remote::new(Profile::UNLIMITED), Node::new());
    remote.push("image:1", &layers());
    let (plain, packed, trace) =
        (remote.name("image:1"), remote.name("image:2"), node.path("trace"));
    let disk = raw(&plain);
    let offset = find(&disk, &noise(1, 64)).unwrap() + 8192;
    let cached_by_a_read = |node: &Node, image: &str, prefetch: &str| {
        let blk = node.blk(image, "socket", prefetch);
        let traffic = || node.json(&["status"])["mounts"][0]["traffic"].take();
        let mut driver = Driver::connect(&blk.socket, 1).unwrap();
        assert!(driver.queues[0].read(offset, 8192).unwrap() == disk[offset as usize..][..8192]);
        node.ok(&["trace", image, text(&trace)]);
        traffic()["cached_bytes"].as_u64().unwrap()
    };
    assert_eq!(cached_by_a_read(&node, &plain, "none"), 256 << 10);
    node.ok(&["optimize", &plain, &packed, "--trace", text(&trace)]);
    assert_eq!(cached_by_a_read(&Node::new(), &packed, "auto"), 0);
}
