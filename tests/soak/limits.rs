//! Input past a stated limit is refused by a process that has little memory and time.

use std::io::Write;
use std::process::Command;

use lazuli_rafs::Bootstrap;
use lazuli_rafs::codec::Compressor;
use lazuli_rafs::layout::BlobEntry;
use lazuli_rafs::oci::PACK_ANNOTATION;
use lazuli_rafs::pack::{FrameRecord, Index, Run};
use lazuli_smoke::layers::{Item, Layer, Layout, tar};
use zerocopy::IntoBytes;

use crate::common::{BINARY, Node, layout_of, text, with_bootstrap, with_manifest};
use crate::times;

/// The daemon that a command starts inherits the caps. So each case has a node of its own.
fn capped(arguments: &[&str]) -> (bool, String) {
    let (node, mut command) = (Node::new(), Command::new("prlimit"));
    // Only the long form has a release binary, and a debug one is many times slower.
    let cpu = format!("--cpu={}", times(10, 120));
    command.args(["--data=500000000", &cpu, "--fsize=300000000", BINARY]).args(arguments);
    let output = command.env("LAZULI_CACHE", &node.cache).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

fn assert_refused(arguments: &[&str], words: &str) {
    let (succeeded, message) = capped(arguments);
    let lines = message.lines().filter(|line| !line.starts_with("converting: "));
    assert!(!succeeded && lines.count() == 1 && message.contains(words), "{message}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

/// A tar of one entry with no end marker, so that more can follow.
fn without_end(item: Item) -> Vec<u8> {
    let mut entry = tar([item]);
    entry.truncate(entry.len() - 1024);
    entry
}

#[test]
fn layers() {
    let node = Node::new();
    let with_xattrs = |item: Item, n: u8| item.xattr(&format!("user.{n}"), [n; 60_000]);
    for (item, words) in [
        (Item::file("a/".repeat(1100) + "file", ""), "nested directories"),
        (Item::file("a".repeat(5000), ""), "bytes in"),
        (Item::file("file", "").xattr("user.a", [1; 70_000]), "bytes in an xattr's value"),
        ((0..3).fold(Item::file("file", ""), with_xattrs), "bytes of xattrs on a file"),
        (Item::file("file", "").pax("comment", vec![b'x'; 2 << 20]), "extended tar header"),
        (Item::sparse("file", 600 << 30, &[]), "unpacked bytes in a layer"),
    ] {
        let source =
            Layout::create(node.new_folder()).add_image("a", &[Layer::plain(&tar([item]))]);
        assert_refused(&["convert", &source, &format!("oci:{}", text(&node.new_folder()))], words);
    }
}

/// Each of these is small, and has nothing in it that is past a limit by itself.
#[test]
fn layers_that_add_up_to_too_much() {
    let node = Node::new();
    let sparse = |name: &str, gib: u64| Item::sparse(name, gib << 30, &[(9, b"data")]);
    let deep = (0..600).map(|number| Item::file(format!("{number}/{}f", "a/".repeat(1000)), ""));
    let long = vec!["d".repeat(255); 15].join("/");
    let through_links =
        [Item::symlink("a", &long), Item::symlink("b", format!("a/{long}")), Item::file("b/f", "")];
    // The layer is one gzip member, repeated.
    let link = without_end(Item::symlink("link", "x".repeat(4000)));
    let member = Layer::gzip(&link.repeat(100));
    let links = Layer { blob: member.blob.repeat(700), ..member };
    for (layers, words) in [
        (vec![Layer::of(deep)], "524288 directories that have no entry"),
        (vec![Layer::of([sparse("a", 300), sparse("b", 300)])], "unpacked bytes in a layer"),
        (
            Vec::from_iter(["a", "b", "c"].map(|name| Layer::of([sparse(name, 500)]))),
            "4194304 chunks",
        ),
        (vec![links], "268435456 bytes of paths and xattrs"),
        (vec![Layer::of(through_links)], "4095 bytes in a path"),
    ] {
        let source = Layout::create(node.new_folder()).add_image("a", &layers);
        assert_refused(&["convert", &source, &format!("oci:{}", text(&node.new_folder()))], words);
    }
}

#[test]
fn too_many_entries() {
    let node = Node::new();
    let path = "usr/share/package/".repeat(5) + "file";
    let member = Layer::gzip(&without_end(Item::dir(&path)).repeat(10_000));
    let directories = Layer { blob: member.blob.repeat(210), ..member };
    // Files cost most if no two have the same content.
    let mut files = without_end(Item::file(&path, [0; 8])).repeat(300_000);
    let layers = (0..7_u64).map(|layer| {
        for (file, number) in files.chunks_mut(1024).zip(layer << 32..) {
            file[512..520].copy_from_slice(&number.to_le_bytes());
        }
        Layer::gzip(&files)
    });
    for layers in [vec![directories], layers.collect()] {
        let source = Layout::create(node.new_folder()).add_image("a", &layers);
        let destination = format!("oci:{}", text(&node.new_folder()));
        assert_refused(&["convert", &source, &destination], "2097152 entries");
    }
}

#[test]
fn manifests_bootstraps_and_packs() {
    let node = Node::new();
    let image = node.image(&[Layer::of([Item::file("file", "content")])]);
    let padded =
        with_manifest(&image, |_, manifest| manifest["padding"] = "x".repeat(9 << 20).into());
    assert_refused(&["ls", &padded], "larger than the limit");
    // Parsed as a tree, these 7 MB would take 600.
    let branches = with_manifest(&image, |_, manifest| manifest["padding"] = "HERE".into());
    let layout = layout_of(&branches);
    let manifest = layout.json(&layout.tagged(branches.rsplit(':').next().unwrap()).unwrap());
    let padding = format!("[{}0]", r#"{"":0},"#.repeat(1_000_000));
    let bytes = manifest.to_string().replace(r#""HERE""#, &padding).into_bytes();
    let stored = layout.put_blob(manifest["mediaType"].as_str().unwrap(), &bytes);
    assert_refused(&["ls", &layout.tag("branches", stored)], "65536 JSON values");
    let config =
        with_manifest(&image, |_, manifest| manifest["config"]["size"] = (1u64 << 40).into());
    assert_refused(&["ls", &config], "larger than the limit");
    let layer =
        with_manifest(&image, |_, manifest| manifest["layers"][1]["size"] = (1u64 << 40).into());
    assert_refused(&["ls", &layer], "limit");

    // A small layer of which gigabytes of zeros come out: the bootstrap, or a file before it.
    for (path, mib, words) in [
        ("image/image.boot", 3 << 10, "size exceeds the limit"),
        ("image/image.boot", 1 << 10, "for so small a layer"),
        ("other", 1 << 10, "for so small a layer"),
    ] {
        let bomb = with_manifest(&image, |layout, manifest| {
            let mut header = ::tar::Header::new_ustar();
            header.set_path(path).unwrap();
            header.set_size(mib << 20);
            header.set_cksum();
            let zeros = gzip(&[0; 1 << 20]).repeat(mib as usize);
            let stored = layout.put_blob("", &[gzip(header.as_bytes()), zeros].concat());
            manifest["layers"][1]["digest"] = stored["digest"].clone();
            manifest["layers"][1]["size"] = stored["size"].clone();
        });
        assert_refused(&["ls", &bomb], words);
    }

    // A pack is only an accelerator, so its image opens without it.
    let pack = with_manifest(&image, |_, manifest| {
        let location = format!("1:100:{}:{}", u32::MAX, "0".repeat(64));
        manifest["layers"][0]["annotations"][PACK_ANNOTATION] = location.into();
    });
    let (succeeded, notice) = capped(&["ls", &pack]);
    assert!(
        succeeded && notice.contains("without the pack") && notice.contains("limit"),
        "{notice}"
    );
}

/// An index-only image of `count` layers, each with a valid context table that is padded to `size`.
fn with_padded_contexts(node: &Node, count: usize, size: usize) -> String {
    let layers = (0..count).map(|number| Layer::of([Item::file(number.to_string(), "content")]));
    let source = Layout::create(node.new_folder()).add_image("a", &Vec::from_iter(layers));
    let image = format!("oci:{}:a", text(&node.new_folder()));
    node.ok(&["convert", &source, &image, "--index-only"]);
    let layout = layout_of(&image);
    with_bootstrap(&image, |bytes| {
        for blob in Bootstrap::parse(bytes.clone().into()).unwrap().blobs() {
            let (holder, range) = blob.context().unwrap();
            let holder = std::fs::read(layout.path.join("blobs/sha256").join(holder)).unwrap();
            let stored = &holder[range.start as usize..range.end as usize];
            let (table, header) = stored.split_at(stored.len() - 4096);
            let mut padded = match blob.entry.context_compressor.get() {
                0 => table.to_vec(),
                _ => zstd::decode_all(table).unwrap(),
            };
            padded.resize(size, 0);
            let table = zstd::bulk::compress(&padded, 1).unwrap();
            let holder = [&table, header].concat();
            layout.put_blob("", &holder);
            let entry = BlobEntry {
                context_compressor: (Compressor::Zstd as u32).into(),
                context_offset: 0.into(),
                context_compressed_size: (table.len() as u64).into(),
                context_uncompressed_size: (size as u64).into(),
                meta_digest: lazuli_rafs::codec::Digester::Sha256.digest(&holder),
                ..blob.entry
            };
            let at = bytes.windows(256).position(|old| old == blob.entry.as_bytes()).unwrap();
            bytes[at..at + 256].copy_from_slice(entry.as_bytes());
        }
    })
}

#[test]
fn context_tables_are_counted_together_and_large_ones_take_no_memory() {
    let node = Node::new();
    let too_many = with_padded_contexts(&node, 6, 100 << 20);
    assert_refused(&["ls", &too_many], "for so small a download");

    let large = with_padded_contexts(&node, 2, 100 << 20);
    let mount = node.mount(&large, &[]);
    assert_eq!(mount.read("1").unwrap(), b"content");
    let status = format!("/proc/{}/status", node.json(&["status"])["pid"]);
    let status = std::fs::read_to_string(status).unwrap();
    let anonymous = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let kib: u64 = anonymous.trim().strip_suffix(" kB").unwrap().parse().unwrap();
    assert!(kib < 50 << 10, "the daemon has {kib} KiB");
}

#[test]
fn a_pack_of_too_many_extents_is_ignored() {
    let node = Node::new();
    // All chunks of a hole are one chunk, so no two of them make one extent.
    let layer = Layer::of([Item::sparse("file", 2048 << 12, &[])]);
    let source = Layout::create(node.new_folder()).add_image("a", &[layer]);
    let image = format!("oci:{}:a", text(&node.new_folder()));
    node.ok(&["convert", &source, &image, "--chunk-size", "4"]);
    let mut nid = 0;
    with_bootstrap(&image, |bytes| {
        nid = Bootstrap::parse(bytes.clone().into()).unwrap().resolve(b"file", true).unwrap().nid;
    });
    let packed = with_manifest(&image, |layout, manifest| {
        let bootstrap_layer = std::fs::read(layout.blob_path(&manifest["layers"][1])).unwrap();
        let runs = vec![Run::new(nid, 0..2048); 1100];
        let frame = FrameRecord { stored_size: 1.into(), pages: 2048.into(), digest: [0; 32] };
        let index = Index {
            bootstrap_layer: lazuli_rafs::codec::Digester::Sha256.digest(&bootstrap_layer),
            frames: vec![frame; 1100],
            runs,
        };
        let (stored, location) = index.encode().unwrap();
        let mut pack = layout.put_blob(lazuli_rafs::oci::BLOB_MEDIA_TYPE, &stored);
        pack["annotations"][PACK_ANNOTATION] = location.to_string().into();
        manifest["layers"].as_array_mut().unwrap().insert(1, pack);
    });
    // The cap on a file's size would stop even the pack's sparse file.
    let output = node.output(&["ls", &packed]);
    let notice = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.stdout, b"file\n", "{notice}");
    assert!(notice.contains("extents exceeds the limit of 2097152"), "{notice}");
}
