//! Registries that lie or go away, and disks that fill.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lazuli_smoke::layers::{Item, Layer, noise};
use lazuli_smoke::link::{Fault, Link, Profile};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::common::{Node, Remote, TRANSPORTS, signal, text, wait_until};
use crate::load::Load;
use crate::{dice, times};

const SIZE: usize = 512 << 10;

fn push(remote: &Remote, image: &str, seeds: std::ops::Range<u64>) -> serde_json::Value {
    let files = seeds.map(|seed| Item::file(seed.to_string(), noise(seed, SIZE)));
    remote.push(image, &[Layer::of(files)])["blobs"][0]["digest"].take()
}

#[test]
fn a_tenth_of_all_requests_go_wrong() {
    let (mut load, node) = (Load::new(), Node::new());
    // A stall then costs two seconds.
    load.flags = vec!["--deadline", "6"];
    let (tally, mut roll) = (Arc::new(Mutex::new(BTreeMap::new())), dice(0));
    let counted = tally.clone();
    load.remote.link.set_fault(move |request| {
        let size = request.range.as_ref().map_or(100, |range| range.end - range.start);
        let at = (roll() * size as f64) as u64;
        let faults = [
            Fault::Reset,
            Fault::Stall { after: at },
            Fault::Truncate { after: at },
            Fault::Corrupt { at },
            Fault::Throttle { seconds: 1 },
            Fault::IgnoreRange,
            Fault::Mislabel,
            Fault::ExpireTokens,
        ];
        let fault = faults.get((roll() * 10.0 * faults.len() as f64) as usize).copied();
        let name = fault.map_or("none".into(), |fault| format!("{fault:?}"));
        *counted.lock().unwrap().entry(name.split(' ').next().unwrap().to_owned()).or_insert(0) +=
            1;
        fault
    });
    let rounds = times(150, 9);
    for transport in ["erofs", "fuse", "blk"].into_iter().cycle().take(rounds) {
        load.round(&node, transport);
    }
    let tally = tally.lock().unwrap();
    assert!(tally.len() > times(8, 3), "{tally:?}");
    println!("{rounds} rounds read right, with these faults: {tally:?}");
}

#[test]
fn reads_wait_for_a_registry_until_their_deadline_and_work_when_it_is_back() {
    for transport in TRANSPORTS {
        let (node, mut remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
        push(&remote, "a:1", 0..3);
        let mount = |more: &[&str]| {
            let flags = [&["--transport", transport, "--prefetch", "none"], more].concat();
            node.mount(&remote.name("a:1"), &flags)
        };
        let hasty = mount(&["--deadline", "1"]);
        let patient = mount(&[]);
        assert!(hasty.read("0").unwrap() == noise(0, SIZE));
        remote.registry.stop();
        node.ok(&["upgrade"]);
        assert!(patient.read("0").unwrap() == noise(0, SIZE));
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| patient.read("2").unwrap());
            let mut page = [0; 4096];
            let file = std::fs::File::open(hasty.path.join("1")).unwrap();
            let read = std::os::unix::fs::FileExt::read_at(&file, &mut page, SIZE as u64 / 4);
            assert!(
                read.is_err_and(|error| error.raw_os_error() == Some(5)) && !waiting.is_finished()
            );
            remote.registry.restart().unwrap();
            assert!(waiting.join().unwrap() == noise(2, SIZE));
        });
        assert!(hasty.read("1").unwrap() == noise(1, SIZE));
    }
}

#[test]
fn what_a_mirror_damages_or_mislabels_comes_from_the_origin() {
    for fault in [Fault::Corrupt { at: 50 }, Fault::Mislabel] {
        let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
        let blob = push(&remote, "a:1", 0..1);
        let (mirror, hosts) = (
            Link::start(remote.registry.address(), Profile::UNLIMITED).unwrap(),
            node.new_folder(),
        );
        mirror.set_fault(move |request| request.path.contains("/blobs/").then_some(fault));
        std::fs::create_dir(hosts.join("_default")).unwrap();
        std::fs::write(
            hosts.join("_default/hosts.toml"),
            format!("[host.'http://{}']", mirror.address()),
        )
        .unwrap();
        let mount =
            node.mount(&remote.name("a:1"), &["--hosts-dir", text(&hosts), "--prefetch", "none"]);
        assert!(mount.read("0").unwrap() == noise(0, SIZE));
        assert!(mirror.take_requests().iter().any(|r| r.path.contains(blob.as_str().unwrap())));
    }
}

#[test]
fn throttled_prefetch_backs_off_and_resumes() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let blob = push(&remote, "a:1", 0..16);
    let (path, times) = (blob.as_str().unwrap().to_owned(), Arc::new(Mutex::new(Vec::new())));
    let asked = times.clone();
    remote.link.set_fault(move |request| {
        let mut asked = asked.lock().unwrap();
        asked.extend(request.path.ends_with(&path).then(std::time::Instant::now));
        let is_early = asked.first().is_some_and(|first| first.elapsed() < Duration::from_secs(1));
        is_early.then_some(Fault::Throttle { seconds: 2 })
    });
    let mount = node.mount(&remote.name("a:1"), &["--prefetch", "all"]);
    wait_until("all is fetched", || mount.status()["traffic"]["cached_bytes"] == 16 * SIZE);
    // Each range was refused once at most, and was then asked for as it was.
    let mut counts = BTreeMap::new();
    remote
        .ranges(&blob)
        .into_iter()
        .for_each(|range| *counts.entry((range.start, range.end)).or_insert(0) += 1);
    assert!(counts.values().max() == Some(&2), "{counts:?}");
    let times = times.lock().unwrap();
    assert!(times[times.len() - 1] - times[0] >= Duration::from_secs(2));
}

#[test]
fn a_full_disk_evicts_then_serves_without_caching_and_recovers() {
    let remote = Remote::new(Profile::UNLIMITED);
    push(&remote, "old:1", 10..14);
    push(&remote, "new:1", 0..6);
    push(&remote, "third:1", 20..21);
    for transport in TRANSPORTS {
        let mut node = Node::new();
        let (small, flags) = (node.new_folder(), ["--transport", transport, "--prefetch", "none"]);
        rustix::mount::mount("none", &small, "tmpfs", MountFlags::empty(), c"size=16m").unwrap();
        node.cache = small.join("cache");
        let fill = |name| assert!(std::fs::write(small.join(name), vec![1; 16 << 20]).is_err());
        for seed in 10..14 {
            assert!(
                node.output(&["cat", &remote.name("old:1"), &seed.to_string()]).status.success()
            );
        }
        let mount = node.mount(&remote.name("new:1"), &flags);
        let cached = || mount.status()["traffic"]["cached_bytes"].as_u64().unwrap() as usize;
        let read = |seed: u64| assert!(mount.read(&seed.to_string()).unwrap() == noise(seed, SIZE));

        fill("first");
        read(0);
        assert!(cached() >= SIZE && node.json(&["status"])["cache"]["evicted_bytes"] != 0);
        node.ok(&["cache", "prune"]);
        fill("second");
        signal("KILL", &node.json(&["status"])["pid"]);
        node.ok(&["status"]);
        fill("third");
        let before = cached();
        (1..4).for_each(read);
        assert_eq!(cached(), before);
        let refusal = node.fails(
            &[&["mount", &remote.name("third:1"), text(&node.new_folder())], &flags[..]].concat(),
        );
        assert!(refusal.contains("No space left"), "{refusal}");

        std::fs::remove_file(small.join("first")).unwrap();
        read(5);
        assert!(cached() >= before + SIZE);
        drop(mount);
        node.stop_daemon("TERM");
        rustix::mount::unmount(&small, UnmountFlags::DETACH).unwrap();
    }
}
