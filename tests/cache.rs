//! The cache's promises: its limit, the disk's reserve, pulled images, and what a kill or a cut costs.
#![cfg(test)]

mod common;

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use common::{Node, Remote, TRANSPORTS, signal, text, wait_until, with_manifest};
use lazuli_smoke::layers::{Item, Layer, noise};
use lazuli_smoke::link::{Fault, Profile};
use rustix::mount::{MountFlags, UnmountFlags};

const MIB: usize = 1 << 20;

fn one_file(seed: u64, size: usize) -> [Layer; 1] {
    [Layer::of([Item::file("data", noise(seed, size))])]
}

/// A node whose daemon stays, with this limit.
fn limited(limit: &str) -> Node {
    let node = Node::new();
    let mut daemon = node.foreground(&["--cache-limit", limit]);
    std::thread::spawn(move || daemon.wait());
    node
}

fn disk_usage(path: &Path) -> usize {
    let children = std::fs::read_dir(path).into_iter().flatten().flatten();
    let own = path.metadata().ok().filter(|file| file.is_file()).map_or(0, |file| file.blocks());
    own as usize * 512 + children.map(|child| disk_usage(&child.path())).sum::<usize>()
}

fn drop_page_cache(path: &Path) {
    let file = std::fs::File::open(path).unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// A tmpfs that is unmounted when dropped.
struct SmallDisk(PathBuf);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH);
    }
}

#[test]
fn a_file_that_is_cut_under_a_mount_is_fetched_again() {
    for transport in TRANSPORTS {
        let node = Node::new();
        let image = node.image(&one_file(1, 4 * MIB));
        let flags = ["--transport", transport, "--prefetch", "none"];
        let mount = node.mount(&image, &flags);
        let file = std::fs::File::open(mount.path.join("data")).unwrap();
        file.read_exact_at(&mut vec![0; MIB], 0).unwrap();
        for entry in std::fs::read_dir(node.cache.join("blobs")).unwrap() {
            let cut = std::fs::File::options().write(true).open(entry.unwrap().path());
            cut.unwrap().set_len(5000).unwrap();
        }
        // This write would give the file its old length, with a hole where the first part was.
        file.read_exact_at(&mut [0], 4 * MIB as u64 - 1).unwrap();
        drop(file);
        drop_page_cache(&mount.path.join("data"));
        assert!(mount.read("data").unwrap() == noise(1, 4 * MIB));
        drop(mount);
        node.stop_daemon("TERM");
        assert!(node.mount(&image, &flags).read("data").unwrap() == noise(1, 4 * MIB));
    }
}

#[test]
fn a_killed_daemon_does_not_forget_what_it_fetched() {
    let node = Node::new();
    let mut remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &one_file(1, 2 * MIB));
    let mount = node.mount(&remote.name("a:1"), &["--deadline", "1", "--prefetch", "none"]);
    assert!(mount.read("data").unwrap() == noise(1, 2 * MIB));
    remote.registry.stop();
    for _ in 0..2 {
        signal("KILL", &node.json(&["status"])["pid"]);
        drop_page_cache(&mount.path.join("data"));
        assert!(mount.read("data").unwrap() == noise(1, 2 * MIB));
    }
}

#[test]
fn mounts_leave_a_share_of_the_disk_free_and_a_pull_that_cannot_says_so() {
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("large:1", &one_file(1, 48 * MIB));
    remote.push("small:1", &one_file(2, MIB));
    for (limit, free_part) in [("100%", 20), ("30%", 10)] {
        let mut node = Node::new();
        let disk = SmallDisk(node.new_folder());
        rustix::mount::mount("none", &disk.0, "tmpfs", MountFlags::empty(), c"size=40m").unwrap();
        node.cache = disk.0.join("cache");
        let mut daemon = node.foreground(&["--cache-limit", limit]);
        let large = node.mount(&remote.name("large:1"), &[]);
        assert!(large.read("data").unwrap() == noise(1, 48 * MIB));
        let space = rustix::fs::statvfs(&disk.0).unwrap();
        // Records take a little of the reserve.
        assert!(space.f_bavail * free_part > space.f_blocks * 7 / 10, "{}", space.f_bavail);

        // An image that alone exceeds the limit leaves its neighbours room to cache.
        let pull = node.output(&["pull", &remote.name("small:1")]);
        let refusal = String::from_utf8(pull.stderr).unwrap();
        assert_eq!(refusal.contains("has no room"), limit == "100%", "{refusal}");
        assert_eq!(pull.status.success(), limit == "30%");
        drop(large);
        node.stop_daemon("TERM");
        daemon.wait().unwrap();
    }
}

#[test]
fn the_cache_returns_to_its_limit_when_the_last_mount_ends() {
    let node = limited("4MB");
    let mount = node.mount(&node.image(&one_file(1, 8 * MIB)), &[]);
    assert!(mount.read("data").unwrap() == noise(1, 8 * MIB));
    assert!(disk_usage(&node.cache) > 8 * MIB);
    drop(mount);
    wait_until("the cache shrinks", || disk_usage(&node.cache) < 4_000_000);
}

#[test]
fn documents_count_against_the_limit_and_do_not_push_out_a_pulled_images() {
    let node = limited("4MB");
    let pulled = node.image(&one_file(1, MIB));
    node.ok(&["pull", &pulled]);
    let other = node.image(&one_file(2, 10));
    for number in 0..8 {
        let padding = hex_noise(number, 400_000);
        node.ok(&[
            "ls",
            &with_manifest(&other, |_, manifest| manifest["padding"] = padding.into()),
        ]);
    }
    wait_until("the cache keeps to its limit, and counts what it holds", || {
        let listing = node.json(&["cache", "ls"]);
        let counted = ["bytes", "other_bytes"].map(|key| listing[key].as_u64().unwrap() as usize);
        let counted: usize = counted.iter().sum();
        counted < 4_000_000 && counted.abs_diff(disk_usage(&node.cache)) < 20_000
    });
    std::fs::remove_dir_all(common::layout_of(&pulled).path).unwrap();
    assert!(node.mount(&pulled, &[]).read("data").unwrap() == noise(1, MIB));
}

fn hex_noise(seed: u64, bytes: usize) -> String {
    noise(seed, bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_blob_from_a_registry_without_ranges_counts_while_it_is_kept() {
    let node = limited("100MB");
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &one_file(1, 8 * MIB));
    let mount = node.mount(&remote.name("a:1"), &["--prefetch", "none"]);
    remote.link.set_fault(|_| Some(Fault::IgnoreRange));
    let file = std::fs::File::open(mount.path.join("data")).unwrap();
    file.read_exact_at(&mut [0], 8 * MIB as u64 - 1).unwrap();
    let others = || node.json(&["cache", "ls"])["other_bytes"].as_u64().unwrap() as usize;
    assert!(others() >= 8 * MIB);
    drop((file, mount));
    wait_until("the copy is gone", || others() < MIB);
}

#[test]
fn a_pull_fails_before_it_fetches_if_the_image_cannot_stay() {
    let node = limited("5MB");
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &one_file(1, 3 * MIB));
    let blob = remote.push("b:1", &one_file(2, 3 * MIB))["blobs"][0]["digest"].take();
    for _again in 0..2 {
        node.ok(&["pull", &remote.name("a:1")]);
    }
    let refusal = node.fails(&["pull", &remote.name("b:1")]);
    assert!(refusal.contains("cannot stay") && refusal.contains("5.00 MB"), "{refusal}");
    assert_eq!(remote.ranges(&blob), []);
    node.ok(&["cache", "rm", &remote.name("a:1")]);
    node.ok(&["pull", &remote.name("b:1")]);
}

#[test]
fn a_pulled_image_is_listed_and_kept_until_it_is_removed() {
    let node = limited("5MB");
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("a:1", &one_file(1, 2 * MIB));
    let name = remote.name("a:1");
    node.ok(&["pull", &name]);
    let larger = node.image(&one_file(2, 6 * MIB));
    assert!(node.mount(&larger, &[]).read("data").unwrap() == noise(2, 6 * MIB));
    node.stop_daemon("TERM");
    node.ok(&["cache", "prune"]);

    let listed = node.json(&["status"])["images"][0].take();
    assert_eq!((&listed["image"], &listed["pulled"]), (&name.as_str().into(), &true.into()));
    assert!(listed["cached_bytes"].as_u64().unwrap() >= 2 * MIB as u64);
    assert!(node.ok(&["cache", "ls"]).contains(&name));

    // The tag is deleted, and so is all that it named.
    remote.link.set_fault(|_| Some(Fault::Status(404)));
    let mount = node.mount(&name, &[]);
    assert!(mount.read("data").unwrap() == noise(1, 2 * MIB));
    assert_eq!(mount.status()["image"], name);
    drop(mount);

    wait_until("nothing is mounted", || node.json(&["status"])["mounts"][0].is_null());
    assert!(node.json(&["cache", "rm", &name])["bytes"].as_u64().unwrap() >= 2 * MIB as u64);
    assert!(node.fails(&["cache", "rm", &name]).contains("was not pulled"));
    assert!(node.fails(&["mount", &name, text(&node.new_folder())]).contains("not found"));
}
