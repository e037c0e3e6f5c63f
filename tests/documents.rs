//! Images share the cache's documents by digest, and none can spoil another's.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod common;

use common::{Node, Remote, layout_of, with_manifest};
use lazuli_engine::cache::{Cache, MetadataKind};
use lazuli_smoke::layers::{Item, Layer, Layout};
use lazuli_smoke::link::Profile;
use serde_json::{Value, json};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// An image in a registry whose tag names an index, and whose manifest has several lines.
struct Victim {
    remote: Remote,
    name: String,
    manifest: Vec<u8>,
    descriptor: Value,
}

impl Victim {
    fn new(builder: &Node) -> Self {
        let layout = layout_of(&builder.image(&[Layer::of([Item::file("file", "honest")])]));
        let manifest = layout.json(&layout.tagged("rafs").unwrap());
        let manifest = serde_json::to_vec_pretty(&manifest).unwrap();
        let descriptor = layout.put_blob(MANIFEST, &manifest);
        let remote = Remote::new(Profile::UNLIMITED);
        let target = format!("docker://{}/app:1", remote.registry.address());
        let mut skopeo = std::process::Command::new("skopeo");
        skopeo.args(["copy", "--all", "--insecure-policy", "--preserve-digests"]);
        skopeo.args(["--dest-tls-verify=false", &index_of(&layout, &descriptor), &target]);
        lazuli_node::output(&mut skopeo).unwrap();
        Self { name: remote.name("app:1"), remote, manifest, descriptor }
    }

    fn digest(&self) -> &str {
        self.descriptor["digest"].as_str().unwrap()
    }

    /// By tag and by digest, and then with nothing but the cache.
    fn assert_opens(mut self, node: &Node) {
        assert_eq!(node.ok(&["cat", &self.name, "/file"]), "honest");
        node.stop_daemon("TERM");
        self.remote.registry.stop();
        let pinned = self.remote.name(&format!("app@{}", self.digest()));
        for name in [&self.name, &pinned] {
            assert_eq!(node.ok(&["cat", name, "/file"]), "honest");
        }
    }
}

fn index_of(layout: &Layout, entry: &Value) -> String {
    let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [entry] });
    layout.tag("index", layout.put_json(INDEX, &index))
}

#[test]
fn an_image_whose_config_is_anothers_manifest_harms_nothing() {
    let node = Node::new();
    let victim = Victim::new(&node);
    let other = node.image(&[Layer::of([Item::file("file", "other")])]);
    let other = with_manifest(&other, |layout, manifest| {
        manifest["config"] =
            layout.put_blob("application/vnd.oci.image.config.v1+json", &victim.manifest);
    });
    assert_eq!(node.ok(&["cat", &other, "/file"]), "other");
    victim.assert_opens(&node);
    let config = node.json(&["inspect", &other])["config"].take();
    assert_eq!(config["mediaType"], MANIFEST, "its own config is whole too");
}

#[test]
fn an_index_cannot_change_the_type_of_anothers_manifest() {
    let node = Node::new();
    let victim = Victim::new(&node);
    // The copy has the same blobs, since a conversion depends on its source alone.
    let copy = layout_of(&node.image(&[Layer::of([Item::file("file", "honest")])]));
    let false_type = "application/vnd.docker.distribution.manifest.v2+json";
    let liar = index_of(&copy, &copy.put_blob(false_type, &victim.manifest));
    assert_eq!(node.ok(&["cat", &liar, "/file"]), "honest");
    node.stop_daemon("TERM");
    let stored = Cache::open(&node.cache).unwrap().get(MetadataKind::Documents, victim.digest());
    assert_eq!(stored.unwrap(), victim.manifest);
    victim.assert_opens(&node);
}

#[test]
fn a_stored_document_counts_only_if_it_has_its_digest() {
    let node = Node::new();
    let victim = Victim::new(&node);
    let put = |content: &[u8]| {
        node.stop_daemon("TERM");
        std::fs::create_dir_all(&node.cache).unwrap();
        Cache::open(&node.cache)
            .unwrap()
            .put(MetadataKind::Documents, victim.digest(), content)
            .unwrap();
    };
    let other = layout_of(&node.image(&[Layer::of([Item::file("file", "other")])]));
    let other = other.json(&other.tagged("rafs").unwrap());
    for wrong in [other.to_string(), format!("{MANIFEST}\n{other}")] {
        put(wrong.as_bytes());
        assert_eq!(node.ok(&["cat", &victim.name, "/file"]), "honest");
    }

    // This is how version 0.1 stored a manifest, after whichever type an index had claimed.
    put(&[INDEX.as_bytes(), b"\n", &victim.manifest].concat());
    victim.remote.link.take_requests();
    assert_eq!(node.ok(&["cat", &victim.name, "/file"]), "honest");
    let requests = victim.remote.link.take_requests();
    assert!(!requests.iter().any(|request| request.path.ends_with(victim.digest())));
    victim.assert_opens(&node);
}
