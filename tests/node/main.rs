//! The daemon as a node's service: under containerd, with user namespaces, and with a bounded cache.
#![cfg(test)]

#[path = "../common/mod.rs"]
mod common;
mod companions;
mod containerd;
mod limit;
mod operations;
mod outage;
mod owners;
mod packs;
mod semantics;
mod setuid;
mod switching;

use std::path::Path;
use std::process::Command;

use lazuli_node::{Node, busybox};
use lazuli_smoke::layers::{Item, Layer, Layout, digest, noise};

use crate::common::{BINARY, Remote};

/// Only the daemon runs. `config` continues its `[snapshotter]` table.
fn daemon(config: &str) -> Node {
    Node::new(Path::new(BINARY), &std::env::temp_dir(), config).unwrap()
}

/// With containerd. Only what is read is fetched.
fn node() -> Node {
    let mut node = daemon("prefetch = 'none'");
    node.start_containerd(|snippet| snippet).unwrap();
    node
}

fn data(seed: u64) -> Vec<u8> {
    noise(seed, 1 << 20)
}

/// A shell, and above it `/data`.
fn layers(seed: u64) -> [Layer; 2] {
    [busybox().unwrap(), Layer::of([Item::file("data", data(seed)).owner(12, 34)])]
}

const CHECKSUM: &str = "echo sha256:$(busybox sha256sum /data | busybox cut -c-64)";

fn checksum(seed: u64) -> String {
    digest(&data(seed))
}

fn copy(source: &str, target: &str) {
    copy_with(source, target, &[]);
}

fn copy_with(source: &str, target: &str, more: &[&str]) {
    let flags = [
        "copy",
        "--insecure-policy",
        "--preserve-digests",
        "--src-tls-verify=false",
        "--dest-tls-verify=false",
    ];
    lazuli_node::output(Command::new("skopeo").args(flags).args(more).args([source, target]))
        .unwrap();
}

/// Pushes an image as it is, and returns its name.
fn push_as_is(remote: &Remote, source: &str, image: &str) -> String {
    copy(source, &format!("docker://{}/{image}", remote.registry.address()));
    remote.name(image)
}

fn push_plain(remote: &Remote, image: &str, layers: &[Layer]) -> String {
    let folder = tempfile::tempdir().unwrap();
    push_as_is(remote, &Layout::create(&folder).add_image("plain", layers), image)
}

fn push_lazy(remote: &Remote, image: &str, layers: &[Layer]) -> String {
    remote.push(image, layers);
    remote.name(image)
}

#[track_caller]
fn assert_fails<T, E: std::fmt::Debug>(result: Result<T, E>, words: &str) {
    let message = format!("{:?}", result.err().expect("it should fail"));
    assert!(message.contains(words), "{message} should say {words:?}");
}
