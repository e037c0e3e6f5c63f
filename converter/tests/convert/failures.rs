//! Bad input gets a message that names the layer and the cause, and moves no tag.

use lazuli_smoke::layers::{Item, Layer, digest, noise, tar};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::EntryType;

use crate::rig::{Rig, assert_says};

#[track_caller]
fn assert_refused(layer: &Layer, parts: &[&str]) {
    let message = Rig::with(&[Layer::of([Item::file("fine", "1")]), layer.clone()]).failure();
    assert_says(&message, &[&digest(&layer.blob)]);
    assert_says(&message, parts);
}

#[test]
fn truncated_layers_are_refused() {
    let whole = tar([Item::file("a", noise(1, 5000)).xattr("user.a", "1")]);
    // In a header, in the PAX records, between those and their entry, and in the content.
    for length in [100, 520, 1024, 1536, 6535] {
        assert_refused(&Layer::gzip(&whole[..length]), &["truncated"]);
    }
    for blob in [Layer::gzip(&whole).blob, zstd::encode_all(&whole[..], 1).unwrap()] {
        for length in [blob.len() / 2, blob.len() - 1] {
            assert_refused(
                &Layer { blob: blob[..length].into(), ..Layer::gzip(&whole) },
                &["truncated"],
            );
        }
    }
}

#[test]
fn damaged_headers_are_refused() {
    let whole = tar([Item::file("a", ""), Item::file("b", "")]);
    for damage in [&b"x"[..], &[0; 512]] {
        let damaged = [damage, &whole[damage.len()..]].concat();
        assert_refused(&Layer::gzip(&damaged), &["header is corrupt"]);
    }
}

#[test]
fn a_wrong_diff_id_is_refused() {
    let layer = Layer { diff_id: digest(b"other"), ..Layer::of([Item::file("a", "1")]) };
    assert_refused(&layer, &["diff ID", &layer.diff_id]);
}

#[test]
fn a_wrong_layer_digest_is_refused() {
    let layer = Layer::of([Item::file("a", noise(1, 3 << 20))]);
    let rig = Rig::with(std::slice::from_ref(&layer));
    // No checksum covers a gzip header's time, so only the layer's digest can tell.
    let mut changed = layer.blob.clone();
    changed[4] ^= 1;
    std::fs::write(rig.layout.blob_path(&rig.document("source")["layers"][0]), &changed).unwrap();
    assert_says(&rig.failure(), &[&format!("layer {}", digest(&layer.blob)), &digest(&changed)]);
}

#[test]
fn impossible_entries_are_refused_by_name() {
    for (item, cause) in [
        (Item::hard_link("bad", "missing"), "hard link to \"missing\""),
        (Item::hard_link("bad", "/"), "missing or a directory"),
        (Item::file("fine/bad", ""), "not a directory"),
        (Item::file("bad/..", ""), "root must be a directory"),
        (Item::file("bad/.wh...", ""), "whiteout must name a file"),
        (Item::symlink("bad", ""), "link target is invalid"),
        (Item::char_device("bad", 4096, 0), "device number is invalid"),
        (Item::file("bad", "").pax("uid", "4294967296"), "uid is invalid"),
        (Item::new(EntryType::new(b'M'), "bad", ""), "type 'M'"),
        (Item::sparse("bad", 10, &[(8, b"123")]), "sparse map is invalid"),
        (Item::sparse("bad", 10, &[(2, b"123"), (3, b"4")]), "sparse map is invalid"),
    ] {
        assert_refused(&Layer::of([item]), &["bad", cause]);
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let xattrs = |sizes: &[usize]| {
        let add = |file: Item, size: &usize| file.xattr(&format!("user.{size}"), vec![1; *size]);
        sizes.iter().fold(Item::file("f", ""), add)
    };
    for (items, limit) in [
        (vec![Item::file("d/".repeat(1025) + "f", "")], "1024 nested directories"),
        (vec![Item::file("d/".repeat(2048) + "f", "")], "4095 bytes in a path"),
        (vec![Item::symlink("l", "t".repeat(4096))], "4095 bytes in a path"),
        (
            vec![
                Item::symlink("l", vec!["d".repeat(255); 15].join("/")),
                Item::file(format!("l/d/{}", "f".repeat(254)), ""),
            ],
            "4095 bytes in a path",
        ),
        (vec![Item::file("n".repeat(256), "")], "255 bytes in the name"),
        (vec![Item::symlink("loop", "loop"), Item::file("loop/f", "")], "40 symbolic links"),
        (vec![xattrs(&[65_536])], "65535 bytes in an xattr's value"),
        (vec![xattrs(&[60_000, 60_001, 60_002])], "131072 bytes of xattrs"),
        (vec![xattrs(&[1 << 20])], "1048576 bytes in an extended tar header"),
        (vec![Item::sparse("f", 1 << 60, &[])], "549755813888 unpacked bytes"),
    ] {
        assert_refused(&Layer::of(items), &[&format!("limit of {limit}")]);
    }
    let mut rig = Rig::with(&[Layer::of([Item::sparse("f", 1 << 37, &[])])]);
    rig.options.builder.chunk_size = 4096;
    assert_says(&rig.failure(), &["limit of 4194304 chunks"]);
}

#[test]
fn bad_options_are_refused() {
    let mut rig = Rig::with(&[]);
    rig.options.builder.prefetch = vec!["/absent".into()];
    assert_says(&rig.failure(), &["\"/absent\" is not in the image"]);
    rig.options.builder.chunk_size = 5000;
    assert_says(&rig.failure(), &["power of two"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(150) })]

    #[test]
    fn a_mangled_tar_gives_a_valid_image_or_names_its_layer(
        changes in prop::collection::vec((0..10_usize, 0..160_usize, prop::sample::select(&b"\0\n/.0159SLx\x80\xff"[..])), 1..4),
    ) {
        let mut tar = tar([
            Item::sparse("s", 9000, &[(10, b"ab"), (5000, b"cd")]).xattr("user.a", "1"),
            Item::symlink("l", "d"),
            Item::file("l/f", "1"),
            Item::hard_link("h", "s"),
        ]);
        for (block, offset, byte) in changes {
            let block = &mut tar[block * 512..][..512];
            block[offset] = byte;
            if &block[257..262] == b"ustar" {
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
        }
        let rig = Rig::with(&[Layer::plain(&tar)]);
        match rig.convert_tag("source", "result") {
            Ok(_) => prop_assert!(rig.image("result").snapshot()["/"].links >= 2),
            Err(message) => assert_says(&message, &[&digest(&tar)]),
        }
    }
}
