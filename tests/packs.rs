//! Start-up packs: making them, using them, and doing without them.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod common;

use common::{Node, Remote, text};
use lazuli_converter::Frames;
use lazuli_rafs::pack::Run;
use lazuli_smoke::layers::{Item, Layer, Layout, noise};
use lazuli_smoke::link::{Fault, Profile};
use serde_json::{Value, json};

const MIB: usize = 1 << 20;
const START: &str =
    "dd if=/used bs=4096 skip=300 count=2 2>/dev/null | md5sum; cat /small >/dev/null; echo ready";

fn source(node: &Node) -> String {
    let layout = Layout::create(node.new_folder());
    let layer = Layer::of([
        Item::file("bin/busybox", std::fs::read("/bin/busybox").unwrap()).mode(0o755),
        Item::symlink("bin/sh", "busybox"),
        Item::file("used", noise(1, 4 * MIB)),
        Item::file("unused", noise(2, 4 * MIB)),
        Item::file("small", noise(3, 5000)),
    ]);
    layout.tag(
        "source",
        layout.put_image(&[layer], |_, config| {
            config["config"] = json!({ "Cmd": ["sh", "-c", START] })
        }),
    )
}

/// The bytes that the pack of `image` holds of each file but busybox.
fn packed(image: &str) -> Value {
    let files = Node::new().json(&["inspect", image])["pack"]["files"].take();
    let files = files.as_array().unwrap().iter().filter(|file| file["path"] != "/bin/busybox");
    files.map(|file| (file["path"].as_str().unwrap(), file["bytes"].clone())).collect()
}

fn assert_reads_right(node: &Node, image: &str) {
    for transport in common::TRANSPORTS {
        let mount = node.mount(image, &["--transport", transport]);
        assert!(
            mount.read("used").unwrap() == noise(1, 4 * MIB)
                && mount.read("small").unwrap() == noise(3, 5000)
        );
    }
}

#[test]
fn a_pack_holds_the_touched_pages_and_serves_them_in_place_of_chunks() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let blob = remote.convert(&source(&node), "a:1")["blobs"][0]["digest"].take();
    let (plain, optimized) = (remote.name("a:1"), remote.name("a:packed"));
    node.ok(&["optimize", &plain, &optimized]);
    let uploads =
        remote.link.take_requests().into_iter().filter(|request| request.method == "POST");
    assert_eq!(uploads.count(), 3, "only the pack, its seal and the config are new");
    assert_eq!(packed(&optimized), json!({ "/used": 8192, "/small": 8192 }));

    for transport in common::TRANSPORTS {
        let node = Node::new();
        remote.link.take_requests();
        let mount = node.mount(&optimized, &["--transport", transport]);
        assert_eq!(mount.read("small").unwrap(), noise(3, 5000));
        // Fill may have begun on a slow machine, with larger ranges.
        assert!(remote.ranges(&blob).iter().all(|range| range.end - range.start != 5000));
    }
    assert_eq!(Node::new().ok(&["run", &optimized]), node.ok(&["run", &plain]));
    assert_reads_right(&Node::new(), &optimized);

    node.ok(&["optimize", &optimized, &optimized, "--", "sh", "-c", "cat /small >/dev/null"]);
    assert_eq!(packed(&optimized), json!({ "/small": 8192 }));
    assert_eq!(
        node.json(&["inspect", &optimized])["config"]["rootfs"]["diff_ids"]
            .as_array()
            .unwrap()
            .len(),
        4,
        "the old pack and its seal are gone"
    );
}

#[test]
fn a_damaged_or_missing_pack_costs_only_time() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    remote.convert(&source(&node), "a:1");
    let image = remote.name("a:packed");
    let pack = node.json(&["optimize", &remote.name("a:1"), &image])["pack"].take();
    for offset in [10, pack["size"].as_u64().unwrap() as usize - 10] {
        remote.flip(&pack["digest"], offset);
        assert_reads_right(&Node::new(), &image);
        remote.flip(&pack["digest"], offset);
    }
    remote.link.set_fault(move |request| {
        request.path.ends_with(pack["digest"].as_str()?).then_some(Fault::Status(404))
    });
    let node = Node::new();
    assert_reads_right(&node, &image);
    assert!(node.log().contains("starting without the pack"));
}

#[test]
fn one_images_pack_cannot_change_what_another_reads() {
    let node = Node::new();
    let honest = node.image(&[Layer::of([Item::file("file", [b'h'; 4096])])]);
    let digest = node.json(&["inspect", &honest])["digest"].take();
    let mut bootstrap = Vec::new();
    common::with_bootstrap(&honest, |bytes| bootstrap = bytes.clone());
    let bootstrap = lazuli_rafs::Bootstrap::parse(bootstrap.into()).unwrap();
    let run = Run::new(bootstrap.resolve(b"file", true).unwrap().nid, 0..1);
    let frames = Frames::compress(vec![run], common::all(b'x', 4096), drop).unwrap();

    let (client, liar) = (
        lazuli_registry::Client::new(Default::default()),
        format!("oci:{}", text(&node.path("liar"))),
    );
    let (from, to) = (
        client.open(&honest.parse().unwrap()).unwrap(),
        client.create(&liar.parse().unwrap()).unwrap(),
    );
    let adding = lazuli_converter::add_pack(&from, digest.as_str().unwrap(), frames, &to);
    tokio::runtime::Runtime::new().unwrap().block_on(adding).unwrap();

    let lying = node.mount(&liar, &[]);
    assert_eq!(lying.read("file").unwrap(), [b'x'; 4096]);
    assert_eq!(node.mount(&honest, &[]).read("file").unwrap(), [b'h'; 4096]);
}

#[test]
fn a_nodes_trace_becomes_a_pack() {
    let (builder, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    remote.convert(&source(&builder), "a:1");
    let (image, optimized, trace) =
        (remote.name("a:1"), remote.name("a:packed"), builder.path("trace.json"));
    assert!(builder.fails(&["trace", &image, text(&trace)]).contains("run it first"));

    // An ordinary start's trace has the kernel's read-ahead in it too.
    for (flags, most) in [(&["--record"][..], 8192), (&[], MIB as u64)] {
        let node = Node::new();
        node.ok(&[&["run", &image], flags].concat());
        common::wait_until("the daemon leaves", || !node.has_daemon());
        node.ok(&["trace", &image, text(&trace)]);
        builder.ok(&["optimize", &image, &optimized, "--trace", text(&trace)]);
        let files = packed(&optimized);
        assert!(
            (8192..=most).contains(&files["/used"].as_u64().unwrap()) && files["/unused"].is_null(),
            "{files}"
        );
        assert_reads_right(&Node::new(), &optimized);
    }
    std::fs::write(&trace, r#"{"version": 2, "files": [], "runs": []}"#).unwrap();
    assert!(
        builder
            .fails(&["optimize", &image, &optimized, "--trace", text(&trace)])
            .contains("version 2")
    );
}

#[test]
fn recording_takes_devices_and_volumes_and_stops_when_told() {
    let node = Node::new();
    let (image, optimized) = (
        format!("oci:{}", text(&node.path("rafs"))),
        format!("oci:{}", text(&node.path("packed"))),
    );
    node.ok(&["convert", &source(&node), &image]);
    let host = node.new_folder();
    let edits = json!({ "env": ["FROM_CDI=/small"], "deviceNodes": [{ "path": "/dev/gpu0", "hostPath": "/dev/zero" }] });
    let cdi = json!({ "cdiVersion": "0.6.0", "kind": "example.com/gpu", "devices": [{ "name": "0", "containerEdits": edits }] });
    std::fs::write(host.join("gpu.json"), cdi.to_string()).unwrap();
    let volume = format!("{}:/host:ro", text(&host));
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
        .to_string();
    let start = "test -c /dev/gpu0 -a -f /host/gpu.json && cat $FROM_CDI >/dev/null && echo up && nc -ll -p $PORT -e true";

    for until in [["--until-line", "up"], ["--until-port", &port], ["--until-time", "3"]] {
        let flags = [
            "--device",
            "example.com/gpu=0",
            "--cdi-dir",
            text(&host),
            "--volume",
            &volume,
            "--env",
            &format!("PORT={port}"),
        ];
        node.ok(&[
            &["optimize", &image, &optimized],
            &flags[..],
            &until,
            &["--", "sh", "-c", start],
        ]
        .concat());
        assert_eq!(packed(&optimized), json!({ "/small": 8192 }), "{until:?}");
    }
    assert!(
        node.fails(&["optimize", &image, &optimized, "--", "sh", "-c", "exit 4"])
            .contains("exit code 4")
    );
}
