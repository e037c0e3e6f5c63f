//! Companions: ordinary images that start lazily by their own names.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod common;

use std::io::Read;
use std::process::Command;

use common::{Node, Remote, signal, text};
use lazuli_registry::oci::MediaType;
use lazuli_registry::{Client, Document, Repository};
use lazuli_smoke::layers::{Item, Layer, Layout, Snapshot, digest, noise, tar};
use lazuli_smoke::link::{Fault, Profile, Request};
use lazuli_smoke::registry::Registry;
use serde_json::{Value, json};

const MIB: usize = 1 << 20;
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const LAZY: [&str; 2] = ["--prefetch", "none"];

/// One registry of images and another of companions, so that no blob can come from the wrong one.
struct Rig {
    images: Remote,
    companions: Remote,
    prefix: String,
    /// The machine that pushes and indexes.
    builder: Node,
    layout: Layout,
}

impl Rig {
    fn new() -> Self {
        let companions = Remote::new(Profile::UNLIMITED);
        let builder = Node::new();
        Self {
            images: Remote::new(Profile::UNLIMITED),
            prefix: companions.name("lazy"),
            companions,
            layout: Layout::create(builder.new_folder()),
            builder,
        }
    }

    /// Pushes an ordinary image as `app:TAG`, and returns its name.
    fn push(&self, tag: &str, layers: &[Layer]) -> String {
        self.push_from(&self.layout.add_image(tag, layers), tag)
    }

    fn push_from(&self, source: &str, tag: &str) -> String {
        copy(source, &format!("{}/app:{tag}", self.images.registry.address()), &[]);
        self.images.name(&format!("app:{tag}"))
    }

    /// A command line that names the companions.
    fn args<'a>(&'a self, args: &[&'a str]) -> Vec<&'a str> {
        [&[args[0], "--companions", &self.prefix], &args[1..]].concat()
    }

    /// The report on the image's first platform.
    fn index(&self, image: &str) -> Value {
        self.builder.json(&self.args(&["index", image]))["images"][0].take()
    }

    fn mount<'a>(&self, node: &'a Node, image: &str, flags: &[&str]) -> common::Mounted<'a> {
        node.mount(image, &[&["--companions", &self.prefix], flags].concat())
    }

    /// Adds a pack of what `node` has read of the image.
    fn optimize(&self, node: &Node, image: &str) -> Value {
        let trace = node.path("trace");
        node.ok(&self.args(&["trace", image, text(&trace)]));
        node.json(&self.args(&["optimize", image, "--trace", text(&trace)]))
    }
}

fn copy(source: &str, name: &str, flags: &[&str]) {
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["copy", "--all", "--insecure-policy", "--preserve-digests"]).args(flags);
    skopeo.args(["--dest-tls-verify=false", source, &format!("docker://{name}")]);
    lazuli_node::output(&mut skopeo).unwrap();
}

fn tags(repository: &str) -> Value {
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["list-tags", "--tls-verify=false", &format!("docker://{repository}")]);
    serde_json::from_slice::<Value>(&skopeo.output().unwrap().stdout).unwrap()["Tags"].take()
}

fn with_repository<T>(name: &str, work: impl AsyncFnOnce(Repository) -> T) -> T {
    let repository = Client::new(Default::default()).create(&name.parse().unwrap()).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(work(repository))
}

fn manifest(name: &str) -> Value {
    let document = with_repository(name, async |repository| repository.resolve().await.unwrap());
    serde_json::from_slice(&document.bytes).unwrap()
}

fn put_manifest(name: &str, manifest: &Value) {
    let document = Document::from_json(MediaType::ImageManifest, manifest).unwrap();
    with_repository(name, async |repository| repository.put_tag(&document).await.unwrap());
}

fn companion_name(indexed: &Value) -> &str {
    indexed["companion"]["name"].as_str().unwrap()
}

fn layer(seed: u64) -> Layer {
    Layer::of([Item::file(format!("file{seed}"), noise(seed, MIB))])
}

fn writes(requests: Vec<Request>) -> Vec<Request> {
    requests.into_iter().filter(|request| !["GET", "HEAD"].contains(&&*request.method)).collect()
}

/// The tar in independent pieces of this size.
fn in_pieces(tar: &[u8], size: usize, suffix: &str, compress: fn(&[u8]) -> Vec<u8>) -> Layer {
    let plain = Layer::plain(tar);
    let blob = tar.chunks(size).flat_map(compress).collect();
    Layer { media_type: plain.media_type + suffix, blob, diff_id: plain.diff_id }
}

#[test]
fn every_kind_of_layer_reads_as_it_unpacks_and_the_image_is_only_read() {
    let rig = Rig::new();
    let files = |seed: u64| {
        let large = Item::file(format!("{seed}/large"), noise(seed, 2 * MIB + 1));
        tar([large, Item::file(format!("{seed}/small"), "small").mode(0o600).owner(1, 2)])
    };
    let zstd = |piece: &[u8]| zstd::encode_all(piece, 1).unwrap();
    let sparse = Item::sparse("sparse", 3 * MIB as u64, &[(MIB as u64, b"data")]);
    let last = tar([Item::whiteout("1/small"), Item::hard_link("link", "2/large")]);
    // One zstd frame of this size cannot be read in place.
    let long = tar([Item::file("long", "0123456789".repeat(MIB))]);
    let tars = [files(1), files(2), files(3), files(4), files(5), tar([sparse]), last, long];
    let layers = [
        Layer::gzip(&tars[0]),
        Layer::plain(&tars[1]),
        in_pieces(&tars[2], usize::MAX, "+zstd", zstd),
        in_pieces(&tars[3], 100_000, "+zstd", zstd),
        in_pieces(&tars[4], 100_000, "+gzip", |piece| Layer::gzip(piece).blob),
        Layer::gzip(&tars[5]),
        Layer::gzip(&tars[6]),
        in_pieces(&tars[7], usize::MAX, "+zstd", zstd),
    ];
    let image = rig.push("1", &layers);
    rig.layout.add_image("plain", &tars.each_ref().map(|tar| Layer::plain(tar)));
    let expected = Snapshot::unpacked(&rig.layout, "plain").unwrap();
    let pushed = rig.layout.tagged("1").unwrap()["digest"].take();

    let indexed = rig.index(&image);
    let host = rig.images.link.address().to_string().replace(':', "_");
    let tag = pushed.as_str().unwrap().replace(':', "-");
    assert_eq!(companion_name(&indexed), format!("{}/{host}/app:{tag}", rig.prefix));
    let companion = manifest(companion_name(&indexed)).to_string();
    let listed = manifest(companion_name(&indexed))["layers"].to_string();
    assert!(layers.iter().all(|layer| companion.contains(&layer.diff_id)));
    assert!(layers.iter().all(|layer| !listed.contains(&digest(&layer.blob))));

    for transport in common::TRANSPORTS {
        let node = Node::new();
        let mount = rig.mount(&node, &image, &["--transport", transport]);
        Snapshot::of(&mount.path).assert_matches(&expected);
    }
    let node = Node::new();
    rig.images.link.take_requests();
    assert!(node.output(&rig.args(&["cat", &image, "/1/large"])).stdout == noise(1, 2 * MIB + 1));
    assert!(!rig.images.ranges(&digest(&layers[0].blob).into()).is_empty());
    assert!(indexed["companion"]["size"].as_u64().unwrap() < MIB as u64, "the data stays in place");
    let inspected = node.json(&rig.args(&["inspect", &image]));
    assert_eq!(inspected["digest"], pushed);
    assert_eq!(inspected["config"]["rootfs"]["diff_ids"].as_array().unwrap().len(), layers.len());
    let pinned = inspected["companion"].as_str().unwrap();
    assert!(pinned.ends_with(indexed["companion"]["digest"].as_str().unwrap()));
    let checked = node.json(&rig.args(&["check", &image]))["images"][0].take();
    assert_eq!((&checked["differing"], &checked["companion"]), (&json!(0), &json!(pinned)));

    let disk = node.path("disk");
    node.ok(&rig.args(&["disk", &image, text(&disk), "--format", "raw"]));
    let disk = std::fs::read(disk).unwrap();
    for page in (1..=5).map(|seed| noise(seed, 4096)) {
        assert!(disk.chunks(4096).any(|found| found == page));
    }

    let options = lazuli_reader::Options {
        cache: node.path("reader"),
        companions: Some(rig.prefix.clone()),
        ..Default::default()
    };
    let opened = lazuli_reader::Store::open(options).unwrap().image(&image).unwrap();
    let mut content = Vec::new();
    opened.lookup("/link").unwrap().content().read_to_end(&mut content).unwrap();
    assert!(content == noise(2, 2 * MIB + 1));

    assert_eq!(tags(&rig.images.name("app")), json!(["1"]));
    assert_eq!(writes(rig.images.link.take_requests()), []);
}

#[test]
fn more_layers_than_a_bootstrap_has_blobs_work() {
    let rig = Rig::new();
    let file = |number: u32| Layer::of([Item::file(number.to_string(), number.to_string())]);
    let image = rig.push("1", &Vec::from_iter((0..260).map(file)));
    rig.index(&image);
    let node = Node::new();
    let mount = rig.mount(&node, &image, &LAZY);
    for number in (0..260).map(|number| number.to_string()) {
        assert_eq!(mount.read(&number).unwrap(), number.as_bytes());
    }
}

#[test]
fn nothing_is_read_or_written_twice() {
    let rig = Rig::new();
    let sparse = Layer::of([Item::sparse("sparse", 9000, &[(5000, b"data")])]);
    let first = rig.push("1", &[layer(1), sparse.clone()]);
    let second = rig.push("2", &[layer(1), sparse, layer(2)]);
    let report = rig.builder.json(&rig.args(&["index", &first]));
    assert_eq!(report["images"][0]["outcome"], "written");
    assert_eq!(report["notices"], json!([]));
    assert_eq!(writes(rig.images.link.take_requests()), []);
    let report = rig.builder.json(&rig.args(&["index", &second]));
    assert_eq!(report["downloaded"], layer(2).blob.len(), "{report}");
    assert_eq!(rig.builder.json(&rig.args(&["check", &second]))["images"][0]["differing"], 0);

    let converted = rig.images.name("app:rafs");
    rig.images.push("app:rafs", &[layer(3)]);
    rig.companions.link.take_requests();
    assert_eq!(rig.index(&second)["outcome"], "current");
    assert_eq!(rig.index(&converted)["outcome"], "rafs");
    assert_eq!(writes(rig.companions.link.take_requests()), []);
    Node::new().ok(&rig.args(&["ls", &converted]));
    assert_eq!(rig.companions.link.take_requests(), [], "a converted image asks for no companion");

    let forced = rig.builder.json(&rig.args(&["index", &second, "--force"]));
    assert!(forced["downloaded"].as_u64().unwrap() > 2 * MIB as u64);
    assert_eq!(forced["images"][0]["companion"], report["images"][0]["companion"]);
}

#[test]
fn each_platform_has_its_own_companion() {
    let rig = Rig::new();
    let entry = |architecture: &str| {
        let layers = [Layer::of([Item::file("arch", architecture)])];
        let mut entry =
            rig.layout.put_image(&layers, |_, config| config["architecture"] = architecture.into());
        entry["platform"] = json!({ "os": "linux", "architecture": architecture });
        entry
    };
    let entries = [entry("amd64"), entry("arm64")];
    let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": entries });
    let image = rig.push_from(&rig.layout.tag("1", rig.layout.put_json(INDEX, &index)), "1");
    let node = Node::new();
    let cat = |platform| rig.args(&["cat", &image, "/arch", "--platform", platform]);

    node.ok(&rig.args(&["index", &image, "--platform", "linux/arm64"]));
    assert_eq!(node.ok(&cat("linux/arm64")), "arm64");
    assert!(node.fails(&cat("linux/amd64")).contains(&format!("`lazuli index {image}`")));
    let absent = node.fails(&rig.args(&["index", &image, "--platform", "linux/s390x"]));
    assert!(absent.contains("no image for linux/s390x"), "{absent}");
    let images = node.json(&rig.args(&["index", &image]))["images"].take();
    assert_eq!([&images[0]["outcome"], &images[1]["outcome"]], ["written", "current"]);
    assert_eq!(node.ok(&cat("linux/amd64")), "amd64");
}

#[test]
fn an_image_that_claims_anothers_diff_id_gets_no_companion() {
    let rig = Rig::new();
    let honest = Layer::of([Item::file("file", "honest")]);
    let forged = Layer::of([Item::file("file", "forged")]);
    let image = rig.push("1", std::slice::from_ref(&honest));
    let liar = rig.push("2", &[Layer { diff_id: honest.diff_id, ..forged.clone() }]);
    let owner = rig.push("3", &[forged]);
    // Both the layer and the diff ID are on record, but not as a pair.
    rig.index(&image);
    rig.index(&owner);

    let node = Node::new();
    assert!(node.fails(&rig.args(&["index", &liar])).contains("its diff ID is"));
    assert!(node.fails(&rig.args(&["cat", &liar, "/file"])).contains("it does not exist"));
    assert_eq!(node.ok(&rig.args(&["cat", &image, "/file"])), "honest");
}

#[test]
fn a_companion_that_is_not_the_images_is_refused_and_says_why() {
    let rig = Rig::new();
    let image = rig.push("1", &[Layer::of([Item::file("file", "mine")])]);
    // A sparse file's layer is stored in the companion, which then needs nothing of its image.
    let other = rig.push("2", &[Layer::of([Item::sparse("file", 9000, &[(0, b"other")])])]);
    let indexed = rig.index(&image);
    let name = companion_name(&indexed);
    let own = manifest(name);
    let others = manifest(companion_name(&rig.index(&other)));
    let cat = rig.args(&["cat", &image, "/file"]);
    let refusal = |companion: &Value| {
        put_manifest(name, companion);
        Node::new().fails(&cat)
    };
    let annotated = |key: &str, value: &Value| {
        let mut changed = own.clone();
        changed["annotations"][key] = value.clone();
        changed
    };

    assert!(Node::new().fails(&["cat", &image, "/file"]).contains("--companions"));
    let newer = annotated("lazuli.companion.version", &"2".into());
    assert!(refusal(&newer).contains("it has version 2, which needs a newer Lazuli"));
    assert!(rig.builder.fails(&rig.args(&["index", &image])).contains("needs a newer Lazuli"));
    assert!(refusal(&annotated("lazuli.companion.version", &"".into())).contains("is damaged"));
    let key = "lazuli.companion.diff-ids";
    assert!(refusal(&annotated(key, &others["annotations"][key])).contains("other diff IDs"));
    assert!(refusal(&others).contains("it belongs to another manifest"));
    assert_eq!(rig.index(&image)["companion"], indexed["companion"]);

    let bootstrap = &own["layers"].as_array().unwrap().last().unwrap()["digest"];
    rig.companions.flip(bootstrap, 20);
    let damaged = Node::new().fails(&cat);
    assert!(damaged.contains("cannot use the companion") && damaged.contains("it is damaged"));
    rig.companions.flip(bootstrap, 20);
    assert_eq!(Node::new().ok(&cat), "mine");

    // Only `check` can see through one that is well formed, and has the tree of other layers.
    let mut forged = own.clone();
    forged["layers"] = others["layers"].clone();
    put_manifest(name, &forged);
    let checked = rig.builder.fails(&rig.args(&["check", &image]));
    assert!(checked.contains("/file differs in content"), "{checked}");
}

#[test]
fn a_private_images_companion_needs_the_images_credential() {
    let rig = Rig::new();
    let node = Node::new();
    let registry = Registry::start_with_password(&node.new_folder(), "me", "secret").unwrap();
    let host = registry.address().to_string();
    let image = format!("{host}/app:1");
    let source = rig.layout.add_image("1", &[Layer::of([Item::file("file", "private")])]);
    copy(&source, &image, &["--dest-creds", "me:secret"]);
    let login = node.path("login.json");
    let auths = json!({ "auths": { &host: { "username": "me", "password": "secret" } } });
    std::fs::write(&login, auths.to_string()).unwrap();

    let indexed = node.json(&rig.args(&["index", &image, "--authfile", text(&login)]));
    let pinned = format!("{host}/app@{}", indexed["digest"].as_str().unwrap());
    // The second round finds all of the image in the node's cache.
    for _ in 0..2 {
        for name in [&image, &pinned] {
            rig.companions.link.take_requests();
            assert!(node.fails(&rig.args(&["ls", name])).contains("denied access"));
            assert_eq!(rig.companions.link.take_requests(), []);
            let cat = rig.args(&["cat", name, "/file", "--authfile", text(&login)]);
            assert_eq!(node.ok(&cat), "private");
        }
    }
}

#[test]
fn a_restarted_daemon_reopens_the_same_companion_with_no_registry() {
    let rig = Rig::new();
    let image = rig.push("1", &[layer(1), layer(2)]);
    let indexed = rig.index(&image);
    let node = Node::new();
    let mounts = common::TRANSPORTS.map(|transport| {
        rig.mount(&node, &image, &["--transport", transport, "--prefetch", "none"])
    });
    node.ok(&rig.args(&["ls", &image]));
    assert!(node.output(&rig.args(&["cat", &image, "/file1"])).stdout == noise(1, MIB));

    // The node has last seen another companion under the tag, which it cannot use.
    let mut newer = manifest(companion_name(&indexed));
    newer["annotations"]["lazuli.companion.version"] = "2".into();
    put_manifest(companion_name(&indexed), &newer);
    assert!(node.fails(&rig.args(&["ls", &image])).contains("newer Lazuli"));

    for remote in [&rig.images, &rig.companions] {
        remote.link.set_fault(|_| Some(Fault::Status(503)));
    }
    signal("KILL", &node.json(&["status"])["pid"]);
    for mount in &mounts {
        assert!(mount.read("file1").unwrap() == noise(1, MIB));
    }
    rig.images.link.clear_fault();
    rig.companions.link.clear_fault();
    for mount in &mounts {
        assert!(mount.read("file2").unwrap() == noise(2, MIB));
    }
}

#[test]
fn a_pulled_image_keeps_its_companion() {
    let mut rig = Rig::new();
    let image = rig.push("1", &[layer(1)]);
    rig.index(&image);
    let node = Node::new();
    node.ok(&rig.args(&["pull", &image]));
    node.ok(&["cache", "prune"]);
    node.stop_daemon("TERM");
    let assert_reads = |rig: &Rig| {
        assert!(rig.mount(&node, &image, &[]).read("file1").unwrap() == noise(1, MIB));
    };

    rig.companions.link.set_fault(|_| Some(Fault::Status(404)));
    assert_reads(&rig);
    let elsewhere = rig.companions.name("elsewhere");
    let untrusted = node.fails(&["ls", &image, "--companions", &elsewhere]);
    assert!(untrusted.contains("it does not exist"), "{untrusted}");
    rig.images.registry.stop();
    rig.companions.registry.stop();
    node.stop_daemon("TERM");
    assert_reads(&rig);
}

#[test]
fn a_pack_goes_to_the_companion_and_the_next_mount_finds_it() {
    let rig = Rig::new();
    let data = Layer::of([Item::file("used", noise(1, 5000)), Item::file("rest", noise(2, MIB))]);
    let shell = Layer::of([
        Item::file("bin/busybox", std::fs::read("/bin/busybox").unwrap()).mode(0o755),
        Item::symlink("bin/sh", "busybox"),
    ]);
    let descriptor = rig.layout.put_image(&[shell, data.clone()], |manifest, config| {
        config["config"] = json!({ "Cmd": ["sh", "-c", "cat /used >/dev/null; echo ready"] });
        // The image's own word on a pack counts for nothing.
        manifest["layers"][0]["annotations"] = json!({ lazuli_rafs::oci::PACK_ANNOTATION: "1" });
    });
    let image = rig.push_from(&rig.layout.tag("1", descriptor), "1");
    rig.index(&image);
    let node = Node::new();
    let earlier = rig.mount(&node, &image, &LAZY);
    assert_eq!(node.json(&rig.args(&["inspect", &image]))["pack"], Value::Null);

    let named = node.fails(&rig.args(&["optimize", &image, &rig.images.name("app:2")]));
    assert!(named.contains("leave out DST"), "{named}");
    let recorded = rig.builder.json(&rig.args(&["optimize", &image]));
    let inspected = node.json(&rig.args(&["inspect", &image]));
    assert_eq!(inspected["pack"]["digest"], recorded["pack"]["digest"]);
    assert!(earlier.read("rest").unwrap() == noise(2, MIB));
    assert_eq!(rig.index(&image)["companion"]["digest"], recorded["digest"]);
    let checked = node.json(&rig.args(&["check", &image]))["images"][0].take();
    assert_eq!(
        (&checked["pack_pages"], &checked["pack_sealed"]),
        (&recorded["pages"], &json!(true))
    );
    assert_eq!(writes(rig.images.link.take_requests()), []);

    // The start needs nothing of the layer now.
    let path = digest(&data.blob);
    rig.images
        .link
        .set_fault(move |request| request.path.ends_with(&path).then_some(Fault::Status(404)));
    let fresh = Node::new();
    let script = "cat /used | md5sum";
    let run = rig.args(&["run", &image, "--", "sh", "-c", script]);
    let sum = fresh.ok(&run);
    rig.images.link.clear_fault();
    std::fs::write(node.path("used"), noise(1, 5000)).unwrap();
    let expected = Command::new("md5sum").arg(node.path("used")).output().unwrap().stdout;
    assert_eq!(sum.as_bytes()[..32], expected[..32]);

    let layers =
        || manifest(companion_name(&rig.index(&image)))["layers"].as_array().unwrap().len();
    let before = layers();
    rig.optimize(&fresh, &image);
    assert_eq!(layers(), before, "a new pack replaces the old one");
}
