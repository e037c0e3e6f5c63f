//! Pods from ordinary images that have companions, and from plain images that share their layers.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::RwLock;

use lazuli_node::{Node, busybox};
use lazuli_smoke::layers::{Item, Layer, Layout, digest};
use lazuli_smoke::link::{Fault, Profile};
use lazuli_smoke::registry::Registry;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::{self, Remote, text, wait_until};
use crate::{CHECKSUM, assert_fails, checksum, copy_with, daemon, layers, push_plain};

const LISTING: &str = "echo /*.txt $(busybox cat /*.txt)";

/// A node whose operator trusts a registry of companions.
struct Rig {
    node: Node,
    images: Remote,
    companions: Remote,
    prefix: String,
    metrics: SocketAddr,
}

impl Rig {
    fn new() -> Self {
        let companions = Remote::new(Profile::UNLIMITED);
        let prefix = companions.name("lazy");
        let metrics = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut node = daemon(&format!(
            "prefetch = 'none'\ncompanions = '{prefix}'\n[metrics]\nlisten = '{metrics}'"
        ));
        node.start_containerd(|snippet| snippet).unwrap();
        Self { node, images: Remote::new(Profile::UNLIMITED), companions, prefix, metrics }
    }

    fn index(&self, image: &str) -> Value {
        common::Node::new().json(&["index", image, "--companions", &self.prefix])
    }

    fn push_indexed(&self, image: &str, layers: &[Layer]) -> String {
        let image = push_plain(&self.images, image, layers);
        self.index(&image);
        image
    }

    /// Pulls the image, and returns which of these layers were asked for meanwhile.
    fn pull<const N: usize>(&self, image: &str, layers: &[Layer; N]) -> [bool; N] {
        self.images.link.take_requests();
        self.node.pull(image).unwrap();
        let requests = self.images.link.take_requests();
        let was_read = |layer: &Layer| {
            let digest = digest(&layer.blob);
            requests.iter().any(|request| request.path.ends_with(&digest))
        };
        layers.each_ref().map(was_read)
    }

    fn run(&self, image: &str, script: &str) -> String {
        self.node.pod().unwrap().run(image, script).unwrap()
    }

    fn reboot(&mut self) {
        self.node.power_off();
        self.node.start_daemon().unwrap();
        self.node.start_containerd(|snippet| snippet).unwrap();
    }

    /// The reasons that the metrics have counted, each with its count.
    fn fallbacks(&self) -> Vec<String> {
        let mut stream = TcpStream::connect(self.metrics).unwrap();
        write!(stream, "GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        let lines = answer.lines().filter(|line| !line.ends_with(" 0"));
        let lines = lines.filter_map(|line| line.strip_prefix("lazuli_companion_fallbacks_total"));
        lines.map(|line| line.replace("{reason=\"", "").replace("\"}", "")).collect()
    }
}

fn file(name: &str) -> Layer {
    Layer::of([Item::file(format!("{name}.txt"), format!("{name}\n"))])
}

/// The last layer hides a file of the second, which the images that share the lower two must see.
fn application() -> [Layer; 3] {
    let top = Layer::of([Item::whiteout("base.txt"), Item::file("app.txt", "app\n")]);
    [busybox().unwrap(), file("base"), top]
}

#[test]
fn an_ordinary_image_starts_with_no_layer_downloaded_and_with_its_pack() {
    let mut rig = Rig::new();
    let image = rig.push_indexed("app:1", &layers(1));
    let builder = common::Node::new();
    let script = ["--", "/bin/sh", "-c", "echo ready"];
    builder.ok(&[&["optimize", &image, "--companions", &rig.prefix], &script[..]].concat());

    assert_eq!(rig.pull(&image, &layers(1)), [false, false]);
    assert_eq!(rig.run(&image, CHECKSUM), checksum(1));
    let log = std::fs::read_to_string(rig.node.path("lazuli.log")).unwrap();
    assert!(log.contains("through its companion") && !log.contains("without the pack"), "{log}");
    assert_eq!(rig.fallbacks(), [""; 0]);

    for remote in [&rig.images, &rig.companions] {
        remote.link.set_fault(|_| Some(Fault::Status(404)));
    }
    rig.node.stop_daemon(Signal::TERM);
    rig.reboot();
    assert_eq!(rig.run(&image, CHECKSUM), checksum(1), "what was read needs no registry");
    rig.node.remove_image(&image).unwrap();
    wait_until("the cache is empty", || {
        std::fs::read_dir(rig.node.path("cache/blobs")).unwrap().count() == 0
    });
}

#[test]
fn without_a_usable_companion_containerd_unpacks_and_the_node_says_why() {
    let rig = Rig::new();
    let own_layers = |name: &str| [file(name), busybox().unwrap()];
    let assert_unpacks = |image: &str, name: &str| {
        assert!(rig.pull(image, &own_layers(name))[0]);
        assert_eq!(rig.run(image, LISTING), format!("/{name}.txt {name}"));
    };
    assert_unpacks(&push_plain(&rig.images, "none:1", &own_layers("none")), "none");

    let damaged = push_plain(&rig.images, "damaged:1", &own_layers("damaged"));
    let manifest = rig.index(&damaged)["images"][0]["companion"]["digest"].take();
    let path = rig.companions.registry.blob_path(manifest.as_str().unwrap());
    let manifest: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    rig.companions.flip(&manifest["layers"].as_array().unwrap().last().unwrap()["digest"], 20);
    assert_unpacks(&damaged, "damaged");

    let away = rig.push_indexed("away:1", &own_layers("away"));
    rig.companions.link.set_fault(|_| Some(Fault::Status(503)));
    assert_unpacks(&away, "away");

    assert_eq!(rig.fallbacks(), ["missing 1", "mount 1", "registry 1"]);
    let log = std::fs::read_to_string(rig.node.path("lazuli.log")).unwrap();
    assert!(log.contains("`lazuli index ") && log.contains("it is damaged"), "{log}");
}

#[test]
fn plain_images_work_on_any_skipped_layer_and_outlive_its_image() {
    let mut rig = Rig::new();
    let [shell, base, top] = application();
    let app = rig.push_indexed("app:1", &application());
    let on_top = push_plain(&rig.images, "top:1", &[shell.clone(), base.clone(), top, file("x")]);
    let beside = push_plain(&rig.images, "beside:1", &[shell.clone(), base, file("y")]);
    let lowest = push_plain(&rig.images, "lowest:1", &[shell]);
    assert_eq!(rig.pull(&app, &application()), [false; 3]);

    assert_eq!(rig.pull(&on_top, &application()), [false; 3]);
    assert_eq!(rig.run(&on_top, LISTING), "/app.txt /x.txt app x");
    assert_eq!(rig.pull(&beside, &application()), [true, true, false]);
    assert_eq!(rig.run(&beside, LISTING), "/base.txt /y.txt base y");
    // containerd has all of this image, so the snapshotter first hears of it from a container.
    rig.node.pull(&lowest).unwrap();
    assert_eq!(rig.run(&app, LISTING), "/app.txt app");
    rig.node.remove_image(&app).unwrap();
    assert_eq!(rig.run(&lowest, "echo /*.txt /bin/*"), "/*.txt /bin/busybox /bin/sh");
    assert_eq!(rig.run(&on_top, LISTING), "/app.txt /x.txt app x");
    rig.node.remove_image(&on_top).unwrap();

    rig.images.link.set_fault(|_| Some(Fault::Status(404)));
    rig.reboot();
    assert_eq!(rig.run(&beside, LISTING), "/base.txt /y.txt base y");
    rig.images.link.clear_fault();
    assert_eq!(rig.pull(&app, &application()), [false; 3]);
    assert_eq!(rig.run(&app, LISTING), "/app.txt app");

    for image in [app, beside, lowest] {
        rig.node.remove_image(&image).unwrap();
    }
    let folders = rig.node.path("cache/snapshotter/snapshots");
    wait_until("the downloaded layers are gone", || {
        lazuli_engine::cache::children(&folders).all(|folder| !folder.join("layout").exists())
    });
}

#[test]
fn images_that_share_layers_can_be_pulled_at_once_and_removed_in_any_order() {
    let rig = Rig::new();
    let pod = rig.node.pod().unwrap();
    // containerd 1.6 takes no lease on a layer that a pull finds there, so a removal during the
    // pull can collect that layer, whatever the snapshotter.
    let pulling = RwLock::new(());
    let run = |name: &str, is_indexed: bool| {
        let layers = [busybox().unwrap(), file("base"), file(name)];
        let image = push_plain(&rig.images, &format!("{name}:1"), &layers);
        if is_indexed {
            rig.index(&image);
        }
        for _ in 0..3 {
            let shared = pulling.read().unwrap();
            rig.node.pull(&image).unwrap();
            drop(shared);
            assert_eq!(
                pod.run(&image, LISTING).unwrap(),
                format!("/base.txt /{name}.txt base {name}")
            );
            let _alone = pulling.write().unwrap();
            rig.node.remove_image(&image).unwrap();
        }
    };
    std::thread::scope(|scope| {
        for (name, is_indexed) in [("p", true), ("q", false), ("r", true), ("s", false)] {
            scope.spawn(move || run(name, is_indexed));
        }
    });
}

#[test]
fn an_image_that_claims_anothers_diff_ids_cannot_change_what_that_one_reads() {
    let rig = Rig::new();
    let [shell, base, top] = application();
    let forged = Layer { diff_id: base.diff_id.clone(), ..file("forged") };
    let liar = push_plain(&rig.images, "liar:1", &[shell.clone(), forged, file("z")]);
    let app = rig.push_indexed("app:1", &[shell.clone(), base.clone(), top]);
    // Otherwise containerd may collect what the failed pull left while the next one builds on it.
    rig.node.pull(&push_plain(&rig.images, "shell:1", std::slice::from_ref(&shell))).unwrap();
    assert_fails(rig.node.pull(&liar), "wrong diff id");

    // Now the layer is skipped, and the liar offers its own to fill it with.
    rig.node.pull(&app).unwrap();
    assert_fails(rig.node.pull(&liar), "its diff ID is");
    let honest = push_plain(&rig.images, "honest:1", &[shell, base]);
    rig.node.pull(&honest).unwrap();
    assert_eq!(rig.run(&honest, LISTING), "/base.txt base");
}

#[test]
fn a_private_images_secret_lasts_as_long_as_its_skipped_layers() {
    let rig = Rig::new();
    let builder = common::Node::new();
    let registry = Registry::start_with_password(&builder.new_folder(), "user", "secret").unwrap();
    let host = registry.address().to_string();
    let app = format!("{host}/app:1");
    let login = builder.path("config.json");
    let auths = json!({ "auths": { host: { "auth": "dXNlcjpzZWNyZXQ=" } } });
    std::fs::write(&login, auths.to_string()).unwrap();
    let source = Layout::create(builder.new_folder()).add_image("a", &application());
    copy_with(&source, &format!("docker://{app}"), &["--authfile", text(&login)]);
    builder.ok(&["index", &app, "--companions", &rig.prefix]);
    let [shell, base, _] = application();
    let lower = push_plain(&rig.images, "lower:1", &[shell, base]);

    rig.node.pull_as(&app, "user", "secret").unwrap();
    assert_eq!(rig.fallbacks(), [""; 0]);
    assert_eq!(rig.run(&app, LISTING), "/app.txt app");
    rig.node.pull(&lower).unwrap();
    rig.node.remove_image(&app).unwrap();
    wait_until("its cache is gone", || {
        std::fs::read_dir(rig.node.path("cache/blobs")).unwrap().count() == 0
    });
    assert_eq!(rig.run(&lower, LISTING), "/base.txt base");
}
