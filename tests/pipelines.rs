//! What a CI pipeline relies on: reuse, bases, ways to publish, index-only images, check and export.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod common;

use common::{Node, Remote};
use lazuli_registry::oci::MediaType;
use lazuli_registry::{Client, Document, Repository, fallback_tag};
use lazuli_smoke::layers::{Item, Layer, Layout, digest, noise, tar};
use lazuli_smoke::link::{Fault, Profile};
use serde_json::{Value, json};

/// 100 files of 20 kB, of which the first has the content that `version` says.
fn files(seed: u64, version: u64) -> Layer {
    let content = |n: u64| noise(seed * 1000 + n + if n == 0 { version << 32 } else { 0 }, 20_000);
    Layer::of((0..100).map(|n| Item::file(format!("{seed}/{n}"), content(n))))
}

fn source(node: &Node, layers: &[Layer]) -> String {
    Layout::create(node.new_folder()).add_image("source", layers)
}

fn reused(report: &Value) -> Vec<bool> {
    let layers = report["images"][0]["layers"].as_array().unwrap();
    layers.iter().map(|layer| layer["reused"] == true).collect()
}

fn with_repository<T>(image: &str, work: impl AsyncFnOnce(Repository) -> T) -> T {
    let repository = Client::new(Default::default()).create(&image.parse().unwrap()).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(work(repository))
}

fn document(image: &str) -> Value {
    let document = with_repository(image, async |repository| repository.resolve().await.unwrap());
    serde_json::from_slice(&document.bytes).unwrap()
}

#[test]
fn converted_layers_are_reused_only_from_repositories_that_are_trusted() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let layers = [files(1, 0), Layer::of([Item::whiteout("1/5")]), files(2, 0)];
    node.ok(&["convert", &source(&node, &layers[..2]), &remote.name("app:1")]);
    let new = source(&node, &layers);
    let fresh = node.json(&["convert", &new, &remote.name("app:fresh"), "--no-reuse"]);
    assert_eq!(reused(&fresh), [false; 3]);

    let again = node.json(&["convert", &new, &remote.name("app:2")]);
    assert_eq!((reused(&again), &again["digest"]), (vec![true, true, false], &fresh["digest"]));
    assert_eq!(again["downloaded"], layers[2].blob.len());
    assert_eq!(reused(&node.json(&["convert", &new, &remote.name("other:1")])), [false; 3]);
    let resized = node.json(&["convert", &new, &remote.name("app:3"), "--chunk-size", "4"]);
    assert_eq!(reused(&resized), [false; 3]);

    remote.link.take_requests();
    let (trusting, trusted) = (remote.name("trusting:1"), remote.name("app"));
    let mounted = node.json(&["convert", &new, &trusting, "--reuse-from", &trusted]);
    assert_eq!((reused(&mounted), &mounted["digest"]), (vec![true; 3], &fresh["digest"]));
    assert!(remote.link.take_requests().iter().all(|request| request.method != "PATCH"));
    node.ok(&["check", &trusting, "--source", &new]);
}

#[test]
fn a_failed_run_moves_no_tag_and_the_next_one_resumes() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let (from, to) = (source(&node, &[files(1, 0), files(2, 0)]), remote.name("app:1"));
    remote.link.set_fault(|request| {
        (request.method == "PUT" && request.path.ends_with("/1")).then_some(Fault::Status(400))
    });
    node.fails(&["convert", &from, &to]);
    assert!(node.fails(&["check", &to]).contains("not found"));
    remote.link.clear_fault();
    assert_eq!(node.json(&["convert", &from, &to])["downloaded"], 0);
}

#[test]
fn a_damaged_record_is_replaced() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let (from, to) = (source(&node, &[files(1, 0)]), remote.name("app:1"));
    let first = node.json(&["convert", &from, &to]);
    let requests = remote.link.take_requests().into_iter();
    let tag =
        requests.filter_map(|it| Some(it.path.split_once("/lazuli-")?.1.to_owned())).next_back();
    let name = remote.name(&format!("app:lazuli-{}", tag.unwrap()));
    let mut record = document(&name);
    record["layers"][0] = record["config"].clone();
    let record = Document::from_json(MediaType::ImageManifest, &record).unwrap();
    with_repository(&name, async |repository| repository.put_tag(&record).await.unwrap());

    let second = node.json(&["convert", &from, &to]);
    assert!(second["notices"][0].as_str().unwrap().contains("the listing is damaged"));
    assert_eq!((reused(&second), &second["digest"]), (vec![false], &first["digest"]));
    assert_eq!(reused(&node.json(&["convert", &from, &to])), [true]);
}

#[test]
fn a_base_leaves_only_the_difference_to_upload_and_to_fetch() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let version = |number| source(&node, &[files(1, 0), files(2, number)]);
    let (base, image) = (remote.name("base:1"), remote.name("app:2"));
    node.ok(&["convert", &version(1), &base]);
    let report = node.json(&["convert", &version(2), &image, "--base", &base]);
    assert_eq!(reused(&report), [true, false]);
    assert!(report["uploaded"].as_u64().unwrap() < 60_000, "{report}");
    let fresh = ["convert", &version(2), &remote.name("fresh:2"), "--base", &base, "--no-reuse"];
    assert_eq!(node.json(&fresh)["digest"], report["digest"]);

    let third = remote.name("third:3");
    node.ok(&["convert", &version(3), &third, "--base", &image]);
    node.ok(&["check", &third, "--source", &version(3)]);
    assert_eq!(document(&third)["layers"].as_array().unwrap().len(), 4, "version 2's is unused");

    node.ok(&["pull", &remote.name("base:1")]);
    remote.link.take_stats();
    node.ok(&["pull", &image]);
    assert!(remote.link.take_stats().bytes < 100_000);
    assert!(node.mount(&image, &[]).read("2/0").unwrap() == noise(2000 + (2 << 32), 20_000));

    let other_size = ["convert", &version(2), &image, "--base", &base, "--chunk-size", "64"];
    assert!(node.fails(&other_size).contains("--chunk-size 256"));
    assert!(node.fails(&["convert", &version(2), &image, "--base", &version(1)]).contains("RAFS"));
}

#[test]
fn one_name_serves_the_original_and_the_converted_image() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let from = source(&node, &[Layer::of([Item::file("file", "content")])]);
    let (merged, referred) = (remote.name("app:merged"), remote.name("app:referred"));
    let first = node.json(&["convert", &from, &merged, "--merge"]);
    let original = &first["images"][0]["source_digest"];
    assert_eq!(&document(&merged)["manifests"][0]["digest"], original);
    assert_eq!(node.ok(&["cat", &merged, "/file"]), "content");
    assert_eq!(node.json(&["convert", &merged, &merged, "--merge"])["digest"], first["digest"]);
    node.ok(&["check", &merged, "--source", &merged]);

    assert_eq!(&node.json(&["convert", &from, &referred, "--referrer"])["digest"], original);
    assert!(node.fails(&["cat", &referred, "/file"]).contains("not a RAFS image"));
    assert_eq!(node.ok(&["cat", &referred, "/file", "--follow-referrers"]), "content");
    remote.link.set_fault(|_| Some(Fault::Status(503)));
    let offline = ["cat", &referred, "/file", "--follow-referrers", "--deadline", "1"];
    assert_eq!(node.ok(&offline), "content");
}

#[test]
fn signatures_of_the_source_are_named() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let signed = remote.name("app:signed");
    node.ok(&["convert", &source(&node, &[Layer::of([])]), &signed, "--referrer"]);
    with_repository(&signed, async |repository| {
        let any = repository.resolve().await.unwrap();
        let subject = any.descriptor.digest();
        repository.put_other_tag(&format!("{}.sig", fallback_tag(subject)), &any).await.unwrap();
        repository.put_referrer(&any, "application/spdx+json", subject).await.unwrap();
    });
    let output = node.ok(&["convert", &signed, &remote.name("app:rafs")]);
    let stale: Vec<_> = output.lines().filter(|line| line.starts_with("Does not apply")).collect();
    let [sbom, signature] = stale[..] else { panic!("{output}") };
    assert!(sbom.contains("spdx") && signature.contains("cosign signature"), "{output}");
}

#[test]
fn an_index_only_image_reads_from_the_original_layers() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    // Four bits a byte, so that gzip's blocks end in the middle of bytes.
    let text =
        |seed, size| noise(seed, size).iter().map(|byte| b'a' + byte % 16).collect::<Vec<_>>();
    let contents =
        [text(1, 3 << 20), noise(2, 1 << 20), text(3, 100), text(1, 3 << 20), text(4, 1 << 20)];
    let whole = tar(contents.iter().zip(0..).map(|(data, n)| Item::file(format!("{n}"), data)));
    let members = whole.chunks(3_500_000).flat_map(|piece| Layer::gzip(piece).blob);
    let layer = Layer { blob: members.collect(), ..Layer::gzip(&whole) };
    let (from, image) = (source(&node, std::slice::from_ref(&layer)), remote.name("app:index"));
    let report = node.json(&["convert", &from, &image, "--index-only"]);
    assert!(report["uploaded"].as_u64().unwrap() < layer.blob.len() as u64 / 20);
    assert_eq!(report["images"][0]["blobs"][1]["digest"], digest(&layer.blob));
    let again = node.json(&["convert", &from, &image, "--index-only"]);
    assert_eq!((reused(&again), &again["digest"]), (vec![true], &report["digest"]));
    node.ok(&["check", &image, "--source", &from]);

    for transport in common::TRANSPORTS {
        let node = Node::new();
        let mount = node.mount(&image, &["--transport", transport, "--prefetch", "none"]);
        for (number, data) in contents.iter().enumerate().rev() {
            assert!(mount.read(&number.to_string()).unwrap() == *data, "{number}");
        }
    }
    node.ok(&["pull", &image]);
    remote.flip(&json!(digest(&layer.blob)), 1000);
    assert!(!Node::new().output(&["cat", &image, "/0"]).status.success());

    let sparse = Layer::of([Item::sparse("holes", 9000, &[(5000, b"data")])]);
    for (layer, cause) in [(Layer::plain(&tar([])), "not gzip"), (sparse, "sparse")] {
        let message = node.fails(&["convert", &source(&node, &[layer]), &image, "--index-only"]);
        assert!(message.contains(cause) && message.contains("without --index-only"), "{message}");
    }
}

#[test]
fn check_names_the_paths_that_differ() {
    let node = Node::new();
    let (file, same) = (Item::file, || Item::file("same", "1"));
    let image = node.image(&[Layer::of([
        same(),
        file("content", "1"),
        file("extra", ""),
        Item::hard_link("sibling", "same"),
        file("attributes", ""),
    ])]);
    let other = Layer::of([
        same(),
        file("content", "2"),
        file("missing", ""),
        file("sibling", "1"),
        file("attributes", "").mode(0o600).owner(1, 2).mtime(5, 0).xattr("user.a", "b"),
    ]);
    let output = node.output(&["check", &image, "--source", &source(&node, &[other])]);
    let lines = String::from_utf8(output.stdout).unwrap();
    let expected = [
        "  /attributes differs in mode, owner, time, xattrs",
        "  /content differs in content",
        "  /extra is not in the source",
        "  /missing is missing from the image",
        "  /same differs in hard links",
        "  /sibling differs in hard links",
    ];
    assert_eq!(
        (output.status.code(), lines.lines().skip(1).collect()),
        (Some(1), expected.to_vec())
    );
}

#[test]
fn check_finds_damaged_blobs_chunks_and_packs() {
    let node = Node::new();
    let image = node.image(&[Layer::of([Item::file("file", [b'h'; 5000])])]);
    let mut bytes = Vec::new();
    let forged = common::with_bootstrap(&image, |bootstrap| {
        bytes = bootstrap.clone();
        let table = bootstrap.len() - 4096;
        bootstrap[table] ^= 1;
    });
    assert!(node.fails(&["check", &forged]).contains("diff IDs"));
    assert!(node.fails(&["export", &forged, &image]).contains("chunk 0 of blob"));

    let bootstrap = lazuli_rafs::Bootstrap::parse(bytes.into()).unwrap();
    let run = lazuli_rafs::pack::Run::new(bootstrap.resolve(b"file", true).unwrap().nid, 1..2);
    let with_pack = |byte: u8| {
        let frames = lazuli_converter::Frames::compress(vec![run], common::all(byte, 904), drop);
        let packed = format!("oci:{}:packed", common::text(&node.new_folder()));
        with_repository(&packed, async |to| {
            let from = Client::new(Default::default()).open(&image.parse().unwrap()).unwrap();
            let digest = from.resolve().await.unwrap().descriptor.digest().to_string();
            lazuli_converter::add_pack(&from, &digest, frames.unwrap(), &to).await.unwrap();
        });
        packed
    };
    let honest = with_pack(b'h');
    let checked = node.json(&["check", &honest])["images"][0].take();
    assert_eq!(checked["pack_pages"], 1);
    assert_eq!(checked["pack_sealed"], true);
    let other_seal = common::with_manifest(&honest, |_, manifest| {
        let annotation =
            &mut manifest["layers"][2]["annotations"][lazuli_rafs::oci::PACK_ANNOTATION];
        *annotation = format!("0{}", annotation.as_str().unwrap()).into();
    });
    assert!(node.fails(&["check", &other_seal]).contains("seal is for another pack"));
    assert!(node.fails(&["check", &with_pack(b'x')]).contains("at byte 4096"));

    let blob = common::layout_of(&image).blob_path(&document(&image)["layers"][0]);
    let mut stored = std::fs::read(&blob).unwrap();
    stored[5] ^= 1;
    std::fs::write(blob, stored).unwrap();
    assert!(node.fails(&["check", &image]).contains("is damaged"));
}

#[test]
fn a_base_also_has_the_files_that_its_own_upper_layers_replaced() {
    let (node, remote) = (Node::new(), Remote::new(Profile::UNLIMITED));
    let lower = |version: &str| {
        Layer::of([Item::file("large", noise(1, 900_000)), Item::file("version", version)])
    };
    let upper = || Layer::of([Item::file("large", "replaced")]);
    remote.push("app:1", &[lower("1"), upper()]);
    let layout = Layout::create(node.new_folder());
    for (tag, layers) in [("2", vec![lower("2"), upper()]), ("3", vec![lower("3")])] {
        let (source, image) = (layout.add_image(tag, &layers), remote.name(&format!("app:{tag}")));
        let report = node.json(&["convert", &source, &image, "--base", &remote.name("app:1")]);
        assert!(report["uploaded"].as_u64() < Some(50_000), "{report}");
        node.ok(&["check", &image, "--source", &source]);
    }
}
