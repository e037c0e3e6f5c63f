//! What only the `fscache` transport does.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use lazuli_smoke::layers::{Item, Layer, Snapshot, noise, tar};
use lazuli_smoke::link::{Fault, Profile};
use serde_json::Value;

use crate::common::prepared::{self, BASE_SIZE, FAMILY_SIZE};
use crate::common::{Node, Remote, signal, text, wait_until};
use crate::{SIZE, content, is_eio, layer, three_files};

pub const LAZY: &[&str] = &["--transport", "fscache", "--prefetch", "none"];

fn drop_caches() {
    std::fs::write("/proc/sys/vm/drop_caches", "3").unwrap();
}

/// The sizes of the blobs in the kernel's store, in multiples of [`SIZE`].
fn stored_blobs(node: &Node) -> Vec<u64> {
    let entries = node.json(&["cache", "ls"])["entries"].take();
    let blobs = entries.as_array().unwrap().iter().filter(|entry| entry["blob"].is_string());
    let size = |entry: &Value| {
        assert_eq!(entry["store"], "kernel");
        entry["bytes"].as_u64().unwrap() / SIZE as u64
    };
    blobs.map(size).collect()
}

pub fn auto_takes_it_where_it_can_and_says_why_not() {
    let (first, second, mut in_memory) = (Node::new(), Node::new(), Node::new());
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    in_memory.cache = memory.path().into();
    let (image, target) = (first.image(&[layer(&[1])]), first.new_folder());
    let refusal = in_memory.fails(&["mount", &image, text(&target), "--transport", "fscache"]);
    assert!(refusal.contains("is not on ext4 or XFS"), "{refusal}");
    in_memory.stop_daemon("KILL");

    let mount = first.mount(&image, &[]);
    assert_eq!(mount.status()["transport"], "fscache");
    let status = second.mount(&image, &[]).status();
    assert_eq!(status["transport"], "erofs");
    assert!(status["reason"].as_str().unwrap().contains("another program has /dev/cachefiles"));
}

pub fn cached_data_is_read_without_the_daemon() {
    let node = Node::new();
    let names = (0..300).map(|number| Item::file(format!("folder/{number}"), noise(number, 100)));
    let (read, pulled) = (node.image(&three_files()), node.image(&[Layer::of(names)]));
    node.ok(&["pull", &pulled]);
    let (read, pulled) = (node.mount(&read, LAZY), node.mount(&pulled, LAZY));
    let first = Snapshot::of(&read.path);
    let requests = read.status()["traffic"]["reads"].take();
    assert!(requests.as_u64() > Some(0));

    let daemon = node.json(&["status"])["pid"].take();
    signal("STOP", &daemon);
    drop_caches();
    assert_eq!(Snapshot::of(&read.path), first);
    assert!((0..300).all(|n| pulled.read(&format!("folder/{n}")).unwrap() == noise(n, 100)));
    signal("CONT", &daemon);
    assert_eq!(read.status()["traffic"]["reads"], requests);
}

pub fn reads_outlive_killed_daemons_and_keepers() {
    const READERS: u64 = 3;
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    const LARGE: usize = 4 * SIZE;
    let layer = |seed| Layer::plain(&tar([Item::file(format!("{seed}"), noise(seed, LARGE))]));
    remote.push("a:1", &Vec::from_iter((0..=READERS).map(layer)));
    let mount = node.mount(&remote.name("a:1"), LAZY);
    let replace = |process: &str| {
        let old = node.json(&["status"])[process].take();
        signal("KILL", &old);
        wait_until("it is replaced", || {
            ![old.clone(), Value::Null].contains(&node.json(&["status"])[process])
        });
    };
    replace("keeper");

    // Each daemon dies with requests in flight: the link stalls those that start beyond a border.
    let (border, stalled) = (Arc::new(AtomicUsize::new(SIZE)), Arc::new(AtomicUsize::new(0)));
    let (links_border, links_stalled) = (border.clone(), stalled.clone());
    remote.link.set_fault(move |request| {
        let border = links_border.load(SeqCst);
        (request.range.as_ref()?.start >= border as u64).then(|| {
            links_stalled.store(border, SeqCst);
            Fault::Stall { after: 1000 }
        })
    });
    std::thread::scope(|scope| {
        let mount = &mount;
        let read =
            move |seed: u64| assert!(mount.read(&seed.to_string()).unwrap() == noise(seed, LARGE));
        let readers = Vec::from_iter((0..READERS).map(|seed| scope.spawn(move || read(seed))));
        while border.load(SeqCst) < LARGE {
            let daemon = node.json(&["status"])["pid"].take();
            wait_until("a reader waits", || stalled.load(SeqCst) == border.load(SeqCst));
            assert!(readers.iter().any(|reader| !reader.is_finished()));
            signal("KILL", &daemon);
            border.fetch_add(SIZE, SeqCst);
            assert_ne!(node.json(&["status"])["pid"], daemon);
        }
    });

    // The last layer's file, which no reader has touched, is still the daemon's to fill.
    node.ok(&["pull", &remote.name("a:1")]);
    let traffic = mount.status()["traffic"].take();
    assert_eq!(traffic["cached_bytes"], (READERS as usize + 1) * LARGE);
    drop(mount);
    wait_until("daemon and keeper leave", || !node.has_daemon());
}

pub fn a_hundred_mounts_fetch_and_store_their_base_once() {
    let (node, remote) = (Node::new(), prepared::remote(Profile::UNLIMITED));
    let base = noise(0, BASE_SIZE);
    let mount = |number: u64| {
        let (member, path) = (number % FAMILY_SIZE, node.new_folder());
        node.ok(
            &[&["mount", &remote.name(&format!("family:{member}")), text(&path)], LAZY].concat()
        );
        assert!(std::fs::read(path.join("base")).unwrap() == base);
        assert_eq!(std::fs::read_to_string(path.join("own")).unwrap(), member.to_string());
        path
    };
    let paths = std::thread::scope(|scope| {
        let halves = [0..50, 50..100].map(|half| scope.spawn(|| Vec::from_iter(half.map(mount))));
        halves.map(|half| half.join().unwrap()).concat()
    });
    let mounts = node.json(&["status"])["mounts"].take();
    assert_eq!(
        mounts.as_array().unwrap().iter().filter(|mount| mount["transport"] == "fscache").count(),
        100
    );
    // Manifests and bootstraps are smaller than a chunk of the base.
    let ranges = remote.link.take_requests().into_iter().filter_map(|request| request.range);
    let fetched: u64 =
        ranges.map(|range| range.end - range.start).filter(|&len| len > 100_000).sum();
    assert_eq!(fetched, BASE_SIZE as u64);

    for path in paths {
        rustix::mount::unmount(&path, rustix::mount::UnmountFlags::empty()).unwrap();
    }
    wait_until("the daemon leaves", || !node.has_daemon());
    let mut sizes = stored_blobs(&node);
    sizes.sort_unstable();
    assert_eq!(sizes, [vec![0; FAMILY_SIZE as usize], vec![(BASE_SIZE / SIZE) as u64]].concat());
}

pub fn a_pack_lists_the_chunks_to_fetch() {
    let (builder, node, remote) = (Node::new(), Node::new(), Remote::new(Profile::UNLIMITED));
    let blob = remote.push("a:1", &three_files())["blobs"][0]["digest"].take();
    let (image, packed, trace) = (remote.name("a:1"), remote.name("a:2"), builder.path("trace"));
    let recording = builder.mount(&image, &["--record"]);
    File::open(recording.path.join("2")).unwrap().read_exact_at(&mut [0], SIZE as u64 / 2).unwrap();
    builder.ok(&["trace", &image, text(&trace)]);
    builder.ok(&["optimize", &image, &packed, "--trace", text(&trace)]);

    remote.link.take_requests();
    let mount = node.mount(&packed, &["--transport", "fscache"]);
    wait_until("a chunk is stored", || mount.status()["traffic"]["cached_bytes"] != 0);
    // The idle fill may follow.
    assert_eq!(remote.ranges(&blob)[0], SIZE as u64 * 3 / 2..SIZE as u64 * 2);
    assert_eq!(mount.status()["traffic"]["reads"], 0);
    assert!(mount.read("2").unwrap() == content(2));
}

pub fn dead_mounts_do_not_hold_up_new_ones() {
    let node = Node::new();
    let image = node.image(&[layer(&[1])]);
    let dead = node.mount(&image, LAZY);
    node.stop_daemon("KILL");
    assert!(node.mount(&image, LAZY).read("1").unwrap() == content(1));
    assert!(dead.read("1").is_err());
}

pub fn a_full_disk_evicts_and_then_gives_errors() {
    let mut node = Node::new();
    let (disk, small) = (node.path("disk"), node.new_folder());
    let script =
        r#"truncate -s 24M "$0" && mkfs.ext4 -q -b 4096 -m 0 "$0" && mount -o loop "$0" "$1""#;
    assert!(
        Command::new("sh").args(["-c", script]).args([&disk, &small]).status().unwrap().success()
    );
    node.cache = small.join("cache");
    let (old, new) = (node.image(&[layer(&[4, 5, 6, 7])]), node.image(&three_files()));
    let used_once = node.mount(&old, LAZY);
    assert!((4..8).all(|seed| used_once.read(&seed.to_string()).unwrap() == content(seed)));
    drop(used_once);
    let mount = node.mount(&new, LAZY);
    assert!(mount.read("1").unwrap() == content(1));
    assert_eq!(stored_blobs(&node), [4, 1]);

    // With nothing free the first read may fail, but it makes the kernel ask for room.
    fill(&small, "first");
    wait_until("there is room", || mount.read("2").is_ok_and(|read| read == content(2)));
    assert_eq!(stored_blobs(&node), [2]);

    fill(&small, "second");
    assert!(is_eio(mount.read("3")));
    std::fs::remove_file(small.join("first")).unwrap();
    drop_caches();
    assert!((1..=3).all(|seed| mount.read(&seed.to_string()).unwrap() == content(seed)));
    drop(mount);
    node.stop_daemon("TERM");
    rustix::mount::unmount(&small, rustix::mount::UnmountFlags::DETACH).unwrap();
}

/// Takes all free space of a filesystem.
fn fill(folder: &Path, name: &str) {
    let file = File::create(folder.join(name)).unwrap();
    let filled = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, 1 << 30);
    assert_eq!(filled, Err(rustix::io::Errno::NOSPC));
}
