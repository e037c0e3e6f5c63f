//! Restarts under strain: few descriptors, a slow image, and an image that kills the daemon.

use std::process::Command;

use lazuli_smoke::layers::{Item, Layer, noise};
use lazuli_smoke::link::{Fault, Profile};
use serde_json::{Value, json};

use crate::common::vm::stdout;
use crate::common::{Mounted, Node, Remote, signal, text, wait_until, with_manifest};

const SIZE: usize = 300_000;
const LAZY: &[&str] = &["--prefetch", "none"];

fn layers(seed: u64) -> [Layer; 1] {
    [Layer::of([Item::file("file", noise(seed, SIZE))])]
}

fn assert_reads(mount: &Mounted<'_>, seed: u64) {
    assert!(mount.read("file").unwrap() == noise(seed, SIZE));
}

/// Puts a limit on the daemon and its keeper, and so on every daemon that follows.
fn limit(node: &Node, option: &str) {
    let status = node.json(&["status"]);
    for process in ["pid", "keeper"] {
        stdout(Command::new("prlimit").args([option, "--pid", &status[process].to_string()]));
    }
}

#[test]
fn a_mount_is_refused_while_descriptors_remain_for_reads_and_restarts() {
    let node = Node::new();
    let remote = Remote::new(Profile::UNLIMITED);
    let push = |seed| {
        remote.push(&format!("a{seed}:1"), &layers(seed));
        remote.name(&format!("a{seed}:1"))
    };
    let mut mounts = vec![node.mount(&push(0), LAZY)];
    limit(&node, "--nofile=128");
    let refusal = loop {
        let path = node.new_folder();
        let image = push(mounts.len() as u64);
        let output = node.output(&[&["mount", &image, text(&path)], LAZY].concat());
        if !output.status.success() {
            break String::from_utf8(output.stderr).unwrap();
        }
        mounts.push(Mounted { node: &node, path });
    };
    assert!(refusal.contains("of its 128 file descriptors") && mounts.len() > 10, "{refusal}");

    signal("KILL", &node.json(&["status"])["pid"]);
    node.ok(&["upgrade"]);
    (0..).zip(&mounts).for_each(|(seed, mount)| assert_reads(mount, seed));
}

#[test]
fn an_image_that_is_slow_to_reopen_holds_up_no_other() {
    let node = Node::new();
    let remote = Remote::new(Profile::UNLIMITED);
    remote.push("slow:1", &layers(1));
    let flags = ["--transport", "fuse", "--prefetch", "none"];
    let slow = node.mount(&remote.name("slow:1"), &flags);
    std::fs::remove_dir_all(node.cache.join("bootstraps")).unwrap();
    std::fs::create_dir(node.cache.join("bootstraps")).unwrap();
    let quick = node.mount(&node.image(&layers(2)), LAZY);

    remote.link.set_fault(|_| Some(Fault::Status(503)));
    signal("KILL", &node.json(&["status"])["pid"]);
    assert_reads(&quick, 2);
    assert_reads(&node.mount(&node.image(&layers(3)), LAZY), 3);
    assert_eq!(slow.status()["traffic"], Value::Null);

    // A refusal ends an attempt at once, as a long outage does in the end. The mount outlasts both.
    remote.link.set_fault(|_| Some(Fault::Status(403)));
    for _ in 0..3 {
        remote.link.take_requests();
        wait_until("it asks again", || !remote.link.take_requests().is_empty());
    }
    remote.link.clear_fault();
    assert_reads(&slow, 1);
    wait_until("it is listed as served", || slow.status()["traffic"].is_object());
}

/// A valid image whose configuration takes the daemon tens of megabytes to pass on.
fn hungry_image(node: &Node) -> String {
    with_manifest(&node.image(&layers(9)), |layout, manifest| {
        let mut config = layout.json(&manifest["config"]);
        config["config"]["Labels"] = json!({ "padding": "\\".repeat(7 << 20) });
        let kind = manifest["config"]["mediaType"].as_str().unwrap().to_owned();
        manifest["config"] = layout.put_json(&kind, &config);
    })
}

#[test]
fn an_image_that_brings_the_daemon_down_is_set_aside_and_no_other() {
    let node = Node::new();
    let hungry = hungry_image(&node);
    let images = [1, 2, 3].map(|seed| node.image(&layers(seed)));
    let mounts = images.each_ref().map(|image| node.mount(image, LAZY));
    let doomed = node.mount(&hungry, &["--transport", "fuse", "--prefetch", "none"]);

    // Nobody's kills count against an image, whatever their signal.
    for name in ["-KILL", "-ABRT"].repeat(4) {
        let pid = node.json(&["status"])["pid"].take();
        stdout(Command::new("sh").args(["-c", &format!("kill {name} {pid}")]));
        wait_until("it is replaced", || node.json(&["status"])["pid"] != pid);
    }
    assert!(!node.log().contains("the last daemon"), "{}", node.log());

    let status = std::fs::read_to_string(format!("/proc/{}/status", node.json(&["status"])["pid"]));
    let status = status.unwrap();
    let used = status.split_once("VmData:").unwrap().1.split_whitespace().next().unwrap();
    limit(&node, &format!("--data={}", (used.parse::<u64>().unwrap() << 10) + (32 << 20)));

    let refusal = node.fails(&["mount", &hungry, text(&node.new_folder())]);
    assert!(refusal.contains("is set aside"), "{refusal}{}", node.log());
    let status = node.json(&["status"]);
    let [culprit] = &status["set_aside"].as_array().unwrap()[..] else { panic!("{status}") };
    let name = culprit["image"].as_str().unwrap();
    assert!(name.starts_with(hungry.rsplit_once(':').unwrap().0), "{name}");
    assert!(node.log().contains(&format!("{name} brings the daemon down")));
    assert!(node.ok(&["status"]).contains(&format!("{name} is set aside")));

    assert!(node.fails(&["mount", &hungry, text(&node.new_folder())]).contains("is set aside"));
    assert_eq!(node.json(&["status"])["pid"], status["pid"]);
    assert!(doomed.read("file").is_err());
    (1..).zip(&mounts).for_each(|(seed, mount)| assert_reads(mount, seed));
}
