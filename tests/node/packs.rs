//! containerd knows an image by its chain ID, which covers no annotation. A pack must not get
//! around that.

use lazuli_converter::Frames;
use lazuli_node::{Node, busybox};
use lazuli_rafs::oci::{PACK_ANNOTATION, SEAL_ANNOTATION};
use lazuli_rafs::pack::Run;
use lazuli_smoke::layers::{Item, Layer, Layout};
use lazuli_smoke::link::{Fault, Profile};
use rustix::process::Signal;
use serde_json::Value;

use crate::common::{self, Remote, layout_of, text, wait_until, with_manifest};
use crate::{assert_fails, daemon, push_as_is};

const READ: &str = "busybox head -c 4 /file";
/// The layers of a packed image: the shell, the file, the seal, the pack and the bootstrap.
const FILE: usize = 1;
const SEAL: usize = 2;
const PACK: usize = 3;

/// Two packs for one image, in one layout. `/file` is all `h`, and the forged pack says `x`.
struct Packs {
    _builder: common::Node,
    honest: String,
    forged: String,
}

impl Packs {
    fn new() -> Self {
        let builder = common::Node::new();
        let plain =
            builder.image(&[busybox().unwrap(), Layer::of([Item::file("file", [b'h'; 4096])])]);
        let mut nid = 0;
        common::with_bootstrap(&plain, |bytes| {
            let bootstrap = lazuli_rafs::Bootstrap::parse(bytes.clone().into()).unwrap();
            nid = bootstrap.resolve(b"file", true).unwrap().nid;
        });
        let with_pack = |byte: u8| {
            let name = format!("oci:{}:{byte}", text(&layout_of(&plain).path));
            let frames = Frames::compress(vec![Run::new(nid, 0..1)], common::all(byte, 4096), drop);
            let client = lazuli_registry::Client::new(Default::default());
            let from = client.open(&plain.parse().unwrap()).unwrap();
            let to = client.create(&name.parse().unwrap()).unwrap();
            let digest = digest_of(&plain);
            let adding = lazuli_converter::add_pack(&from, &digest, frames.unwrap(), &to);
            tokio::runtime::Runtime::new().unwrap().block_on(adding).unwrap();
            name
        };
        Self { honest: with_pack(b'h'), forged: with_pack(b'x'), _builder: builder }
    }
}

fn descriptor_of(image: &str) -> Value {
    layout_of(image).tagged(image.rsplit(':').next().unwrap()).unwrap()
}

fn digest_of(image: &str) -> String {
    descriptor_of(image)["digest"].as_str().unwrap().into()
}

fn manifest_of(image: &str) -> Value {
    layout_of(image).json(&descriptor_of(image))
}

fn edit_config(layout: &Layout, manifest: &mut Value, edit: impl FnOnce(&mut Value)) {
    let mut config = layout.json(&manifest["config"]);
    edit(&mut config);
    manifest["config"] =
        layout.put_json(manifest["config"]["mediaType"].as_str().unwrap(), &config);
}

/// The image as version 0.1 would have packed it.
fn without_seal(image: &str) -> String {
    with_manifest(image, |layout, manifest| {
        let seal = manifest["layers"].as_array_mut().unwrap().remove(SEAL);
        assert_eq!(seal["annotations"][SEAL_ANNOTATION], "true");
        edit_config(layout, manifest, |config| {
            config["rootfs"]["diff_ids"].as_array_mut().unwrap().remove(SEAL);
        });
    })
}

fn node(config: &str) -> Node {
    let mut node = daemon(config);
    node.start_containerd(|snippet| snippet).unwrap();
    node
}

fn log(node: &Node) -> String {
    std::fs::read_to_string(node.path("lazuli.log")).unwrap()
}

/// Pulls a copy of `honest` that has the forged pack, and then `honest` by its digest.
fn assert_cannot_be_forged(packs: &Packs, honest: &str, position: usize) {
    let forged_pack = manifest_of(&packs.forged)["layers"][PACK].take();
    let forger = with_manifest(honest, |_, manifest| {
        // containerd checks the layer's digest against its diff ID, so that has to stay.
        manifest["layers"][position]["annotations"] = forged_pack["annotations"].clone();
        manifest["layers"][position]["size"] = forged_pack["size"].clone();
    });
    // The forger has a registry of their own, which serves their pack under the honest digest.
    let hostile = Remote::new(Profile::UNLIMITED);
    let honest_pack = manifest_of(honest)["layers"][position].take();
    push_as_is(&hostile, honest, "app:honest");
    put_manifest(&hostile, &forger);
    let stored = hostile.registry.blob_path(honest_pack["digest"].as_str().unwrap());
    std::fs::copy(layout_of(honest).blob_path(&forged_pack), stored).unwrap();

    let remote = Remote::new(Profile::UNLIMITED);
    push_as_is(&remote, honest, "app:1");
    let pinned = remote.name(&format!("app@{}", digest_of(honest)));
    let node = node("");
    // Known by its own digest, the forger's image is entitled to its own pack.
    let folder = tempfile::tempdir().unwrap();
    node.lazuli(&["mount", &hostile.name("app:forged"), text(folder.path())]).unwrap();
    let read = std::fs::read(folder.path().join("file"));
    node.lazuli(&["umount", text(folder.path())]).unwrap();
    assert_eq!(read.unwrap(), [b'x'; 4096]);

    node.pull(&hostile.name("app:forged")).unwrap();
    node.pull(&pinned).unwrap();
    assert_eq!(node.pod().unwrap().run(&pinned, READ).unwrap(), "hhhh");
    assert!(log(&node).contains("starting without the pack"), "{}", log(&node));
}

/// Tags a manifest as `app:forged`, whatever its layers hold.
fn put_manifest(remote: &Remote, image: &str) {
    let bytes = std::fs::read(layout_of(image).blob_path(&descriptor_of(image))).unwrap();
    let document = lazuli_registry::Document::from_content(bytes.into()).unwrap();
    let name = format!("{}/app:forged", remote.registry.address()).parse().unwrap();
    let repository = lazuli_registry::Client::new(Default::default()).create(&name).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(repository.put_tag(&document)).unwrap();
}

#[test]
fn a_sealed_pack_cannot_be_forged() {
    let packs = Packs::new();
    assert_cannot_be_forged(&packs, &packs.honest, PACK);
}

#[test]
fn a_pack_with_no_seal_cannot_be_forged() {
    let packs = Packs::new();
    assert_cannot_be_forged(&packs, &without_seal(&packs.honest), PACK - 1);
}

#[test]
fn a_config_that_containerd_reads_differently_is_refused() {
    let packs = Packs::new();
    let honest_config = layout_of(&packs.honest).json(&manifest_of(&packs.honest)["config"]);
    let forger = with_manifest(&packs.honest, |layout, manifest| {
        let forged = manifest_of(&packs.forged);
        manifest["layers"][FILE]["annotations"] = forged["layers"][PACK]["annotations"].clone();
        // Go ignores the case of a key, and takes the last of two.
        let config = format!(
            r#"{{"architecture":{},"os":"linux","rootfs":{},"RootFS":{}}}"#,
            honest_config["architecture"],
            layout.json(&forged["config"])["rootfs"],
            honest_config["rootfs"],
        );
        let media_type = manifest["config"]["mediaType"].as_str().unwrap();
        manifest["config"] = layout.put_blob(media_type, config.as_bytes());
    });
    let remote = Remote::new(Profile::UNLIMITED);
    let node = node("");
    assert_fails(node.pull(&push_as_is(&remote, &forger, "forged:1")), "claims the diff ID");
}

/// Returns how many bytes of the pack were fetched while `/file` could come from nowhere else.
fn bytes_to_start(node: &Node, remote: &Remote, image: &str, pack: &Value) -> u64 {
    remote.link.take_requests();
    node.pull(image).unwrap();
    assert_eq!(node.pod().unwrap().run(image, READ).unwrap(), "hhhh");
    assert!(!log(node).contains("without the pack"), "{}", log(node));
    remote.ranges(&pack["digest"]).iter().map(|range| range.end - range.start).sum()
}

#[test]
fn an_honest_pack_is_used_with_or_without_a_seal_and_fetched_once() {
    let packs = Packs::new();
    let layers = manifest_of(&packs.honest)["layers"].take();
    let size = layers[PACK]["size"].as_u64().unwrap();
    let annotation = layers[PACK]["annotations"][PACK_ANNOTATION].as_str().unwrap();
    let index_size: u64 = annotation.split(':').nth(1).unwrap().parse().unwrap();
    // With no seal the index comes twice, since it is part of what the layer's digest covers.
    for (source, expected) in
        [(packs.honest.clone(), size), (without_seal(&packs.honest), size + index_size)]
    {
        let remote = Remote::new(Profile::UNLIMITED);
        let image = push_as_is(&remote, &source, "app:1");
        let absent = [FILE, SEAL].map(|layer| layers[layer]["digest"].as_str().unwrap().to_owned());
        remote.link.set_fault(move |request| {
            absent.iter().any(|digest| request.path.ends_with(digest)).then_some(Fault::Status(404))
        });
        let mut node = node("");
        assert_eq!(bytes_to_start(&node, &remote, &image, &layers[PACK]), expected);

        wait_until("nothing is mounted", || node.status().unwrap().mounts.is_empty());
        node.stop_daemon(Signal::TERM);
        node.start_daemon().unwrap();
        assert_eq!(bytes_to_start(&node, &remote, &image, &layers[PACK]), 0);
    }
}

#[test]
fn a_pack_with_no_seal_is_not_fetched_for_a_node_that_prefetches_nothing() {
    let packs = Packs::new();
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push_as_is(&remote, &without_seal(&packs.honest), "app:1");
    let node = node("prefetch = 'none'");
    node.pull(&image).unwrap();
    assert_eq!(node.pod().unwrap().run(&image, READ).unwrap(), "hhhh");
    assert!(log(&node).contains("it has no seal"), "{}", log(&node));
    let pack = manifest_of(&packs.honest)["layers"][PACK].take();
    let size = pack["size"].as_u64().unwrap();
    assert!(remote.ranges(&pack["digest"]).iter().all(|range| range.end < size));
}
