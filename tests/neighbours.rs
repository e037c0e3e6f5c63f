//! What one image's registry, credential or content may cost the others, and its own readers.
#![cfg(test)]

mod common;

use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use common::{Mounted, Node, Remote, wait_until, with_bootstrap, with_manifest};
use lazuli_smoke::layers::{Item, Layer, noise};
use lazuli_smoke::link::{Fault, Link, Profile, Request};

const SIZE: usize = 1 << 20;
const NO_PREFETCH: &[&str] = &["--prefetch", "none"];

fn files(seeds: std::ops::Range<u64>) -> Layer {
    Layer::of(seeds.map(|seed| Item::file(seed.to_string(), noise(seed, SIZE))))
}

fn reads_right(mount: &Mounted, seed: u64) -> bool {
    mount.read(&seed.to_string()).unwrap() == noise(seed, SIZE)
}

/// Gives `fault` to the requests that `is_hit` picks, and counts them.
fn hit(link: &Link, fault: Fault, is_hit: fn(&Request) -> bool) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    link.set_fault(move |request| {
        is_hit(request).then(|| counted.fetch_add(1, Relaxed)).map(|_| fault)
    });
    count
}

#[test]
fn a_stalled_registry_holds_up_no_reader_of_the_same_blob_from_another() {
    let node = Node::new();
    let remotes = [(); 2].map(|()| Remote::new(Profile::UNLIMITED));
    let [stalled, healthy] = remotes.each_ref().map(|remote| {
        remote.push("a:1", &[files(0..1)]);
        node.mount(&remote.name("a:1"), NO_PREFETCH)
    });
    let stalls = hit(&remotes[0].link, Fault::Stall { after: 100 }, |_| true);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| reads_right(&stalled, 0));
        wait_until("its request hangs", || stalls.load(Relaxed) > 0);
        assert!(reads_right(&healthy, 0));
        // What the other image has fetched serves this one too.
        assert!(waiting.join().unwrap());
    });
}

#[test]
fn a_repository_that_stalls_holds_up_no_other_of_the_same_registry() {
    const READERS: u64 = 48;
    let node = Node::new();
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("stalled:1", &[files(0..READERS)]);
    remote.push("healthy:1", &[files(100..104)]);
    let stalled = node.mount(&remote.name("stalled:1"), NO_PREFETCH);
    let stalls = hit(&remote.link, Fault::Stall { after: 100 }, |request| {
        request.path.contains("/stalled/")
    });
    std::thread::scope(|scope| {
        let stalled = &stalled;
        let waiting = Vec::from_iter(
            (0..READERS).map(|seed| scope.spawn(move || reads_right(stalled, seed))),
        );
        wait_until("it has all the requests that one image may", || stalls.load(Relaxed) >= 32);
        node.ok(&["pull", &remote.name("healthy:1"), "--deadline", "5"]);
        assert!(waiting.iter().all(|reader| !reader.is_finished()));
        remote.link.clear_fault();
        assert!(waiting.into_iter().all(|reader| reader.join().unwrap()));
    });
}

#[test]
fn reads_wait_through_whatever_may_pass() {
    let node = Node::new();
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &[files(0..3)]);
    let mount = node.mount(&remote.name("a:1"), NO_PREFETCH);
    // The registry client gives up at once on each of these, so the engine must ask again.
    for (seed, fault) in (0..).zip([Fault::Status(401), Fault::Status(403)]) {
        hit(&remote.link, fault, |_| true);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| reads_right(&mount, seed));
            wait_until("it waits", || remote.link.take_stats().requests > 0);
            std::thread::sleep(std::time::Duration::from_secs(5));
            assert!(!waiting.is_finished(), "{fault:?}");
            let refusal = node.fails(&["cat", &remote.name("a:1"), "2"]);
            assert!(refusal.contains("denied access"), "{refusal}");
            remote.link.clear_fault();
            assert!(waiting.join().unwrap());
        });
    }
    assert!(node.log().contains("its readers are waiting"));
}

#[test]
fn a_blob_that_is_gone_gives_errors_at_a_bounded_rate_of_requests() {
    let node = Node::new();
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &[Layer::of([Item::file("small", "content")])]);
    let mount = node.mount(&remote.name("a:1"), NO_PREFETCH);
    let requests = hit(&remote.link, Fault::Status(404), |_| true);
    let file = std::fs::File::open(mount.path.join("small")).unwrap();
    let began = Instant::now();
    for _ in 0..3 {
        assert_eq!(file.read_at(&mut [0], 0).unwrap_err().raw_os_error(), Some(5));
    }
    assert!(requests.load(Relaxed) as f64 / began.elapsed().as_secs_f64() < 10.0);
    remote.link.clear_fault();
    assert_eq!(mount.read("small").unwrap(), b"content");
}

#[test]
fn a_blob_is_not_gone_while_a_mirror_that_has_it_is_down() {
    let node = Node::new();
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &[files(0..2)]);
    let mirror = Link::start(remote.registry.address(), Profile::UNLIMITED).unwrap();
    let hosts = node.new_folder();
    std::fs::create_dir(hosts.join("_default")).unwrap();
    let entry = format!("[host.'http://{}']", mirror.address());
    std::fs::write(hosts.join("_default/hosts.toml"), entry).unwrap();
    let flags = ["--hosts-dir", common::text(&hosts), "--prefetch", "none"];
    let mount = node.mount(&remote.name("a:1"), &flags);

    hit(&remote.link, Fault::Status(404), |_| true);
    for (seed, status) in [(0, 503), (1, 403)] {
        hit(&mirror, Fault::Status(status), |_| true);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| reads_right(&mount, seed));
            std::thread::sleep(std::time::Duration::from_secs(5));
            assert!(!waiting.is_finished());
            mirror.clear_fault();
            assert!(waiting.join().unwrap());
        });
    }
}

#[test]
fn a_read_of_a_frame_that_thousands_of_chunks_name_stores_only_some_of_them() {
    const CHUNK_SIZE: usize = 256 << 10;
    const COPIES: usize = 4000;
    const RECORD_SIZE: usize = 80;
    let node = Node::new();
    let image = node.image(&[Layer::of([Item::file("file", vec![7; CHUNK_SIZE])])]);
    let image = with_bootstrap(&image, |bytes| {
        let offset_at = |at: usize| usize::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
        let (blob_table, chunk_table) = (offset_at(1160), offset_at(1176));
        let mut record = bytes[chunk_table..chunk_table + RECORD_SIZE].to_vec();
        let new_table = bytes.len();
        for copy in 0..COPIES {
            record[56..64].copy_from_slice(&(copy * CHUNK_SIZE).to_le_bytes());
            bytes.extend(&record);
        }
        bytes.resize(bytes.len().next_multiple_of(4096), 0);
        let blob_size = COPIES * CHUNK_SIZE;
        for (at, value) in [
            (1176, new_table),
            (1184, COPIES * RECORD_SIZE),
            (1472, blob_size / 4096),
            (blob_table + 96, blob_size),
        ] {
            bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
        }
    });
    let mount = node.mount(&image, NO_PREFETCH);
    assert!(mount.read("file").unwrap() == [7; CHUNK_SIZE]);
    let blobs = std::fs::read_dir(node.cache.join("blobs")).unwrap();
    let stored: u64 = blobs.map(|file| file.unwrap().metadata().unwrap().blocks() * 512).sum();
    assert!(stored < 150 << 20, "{stored}");
}

#[test]
fn images_that_are_slow_to_predict_take_no_worker_from_the_others() {
    let node = Node::new();
    let healthy = node.mount(&node.image(&[files(0..4)]), NO_PREFETCH);
    // Each lookup follows forty links of two thousand steps.
    let step = |number: u32| format!("{}link{}", "d/../".repeat(800), number + 1);
    let links = (0..39).map(|number| Item::symlink(format!("link{number}"), step(number)));
    let slow = node.image(&[Layer::of(links.chain([Item::file("d/file", "")]))]);
    let words = Vec::from_iter((0..4096).map(|number| format!("word{number}")));
    let cores = std::thread::available_parallelism().unwrap().get().min(8);
    let mounts = Vec::from_iter((0..=cores).map(|number| {
        let path = format!("PATH={}/{number}", "/link0:".repeat(100_000));
        let image = with_manifest(&slow, |layout, manifest| {
            let mut config = layout.json(&manifest["config"]);
            config["config"] = serde_json::json!({ "Env": [path], "Cmd": words });
            manifest["config"] =
                layout.put_json(manifest["config"]["mediaType"].as_str().unwrap(), &config);
        });
        node.mount(&image, &[])
    }));
    assert!((0..4).all(|seed| reads_right(&healthy, seed)));
    drop(mounts);
}
