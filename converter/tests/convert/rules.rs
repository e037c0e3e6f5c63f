//! OCI's rules for applying layers, and the corner cases that have broken other converters.

use std::ffi::OsStr;
use std::path::Path;

use lazuli_smoke::layers::{Item, Layer, MTIME};
use tar::EntryType;

use crate::rig::{Rig, assortment, converted, hash, like_umoci, paths};

#[test]
fn one_of_everything_survives() {
    let tree = like_umoci([assortment()]);
    assert_eq!(tree["/text"].mtime, Some((1_500_000_000, 123_456_789)));
}

#[test]
fn a_global_pax_header_is_not_a_file() {
    let header = Item::new(EntryType::XGlobalHeader, "pax_global_header", "15 comment=abc\n");
    let tree = converted(&[Layer::of([header, Item::file("a", "1")])]);
    assert_eq!(paths(&tree), ["/a"]);
}

#[test]
fn a_hard_link_to_a_symlink_is_that_symlink() {
    let tree =
        like_umoci([vec![Item::file("f", ""), Item::symlink("a", "f"), Item::hard_link("b", "a")]]);
    assert_eq!(tree["/a"], tree["/b"]);
    assert_eq!((&*tree["/b"].content, tree["/b"].links), (OsStr::new("f"), 2));
}

#[test]
fn special_files_keep_both_names_under_another_layer() {
    let lower = vec![
        Item::fifo("fifo"),
        Item::hard_link("fifo2", "fifo"),
        Item::char_device("null", 1, 3),
        Item::hard_link("null2", "null"),
    ];
    let tree = like_umoci([lower, vec![Item::file("top", "1")]]);
    for (first, second) in [("/fifo", "/fifo2"), ("/null", "/null2")] {
        assert_eq!((&*tree[second].inode, tree[second].links), (Path::new(first), 2));
    }
}

#[test]
fn hard_links_reach_across_layers_and_outlive_their_target() {
    let tree = like_umoci([
        vec![Item::file("a", "old"), Item::hard_link("b", "a")],
        vec![Item::hard_link("c", "/a"), Item::hard_link("d", "b")],
        vec![Item::file("a", "new"), Item::whiteout("b")],
    ]);
    assert_eq!((&tree["/a"].content, tree["/a"].links), (&hash("new"), 1));
    assert_eq!((&tree["/d"].content, tree["/d"].links), (&hash("old"), 2));
}

#[test]
fn a_hard_link_to_itself_changes_nothing() {
    let tree = converted(&[Layer::of([Item::file("a", "kept"), Item::hard_link("a", "a")])]);
    assert_eq!((&tree["/a"].content, tree["/a"].links), (&hash("kept"), 1));
}

#[test]
fn every_spelling_of_the_root_is_the_root() {
    for name in ["/", "./", ".", "a/..", "../"] {
        let tree = converted(&[Layer::of([Item::dir(name).mode(0o711), Item::file("a", "")])]);
        assert_eq!((paths(&tree), tree["/"].mode), (vec!["/a"], 0o40711), "{name}");
    }
}

#[test]
fn a_directory_made_again_after_a_whiteout_is_empty() {
    let tree = like_umoci([
        vec![Item::dir("d"), Item::file("d/old", "1")],
        vec![Item::whiteout("d")],
        vec![Item::file("d/new", "2")],
    ]);
    assert_eq!(paths(&tree), ["/d", "/d/new"]);
}

#[test]
fn an_opaque_marker_spares_its_own_layer() {
    let tree = like_umoci([
        vec![Item::file("d/a", "1"), Item::file("d/sub/low", "1")],
        vec![Item::file("d/b", "2"), Item::file("d/sub/high", "2"), Item::opaque("d")],
        vec![Item::file("d/c", "3")],
    ]);
    assert_eq!(paths(&tree), ["/d", "/d/b", "/d/c", "/d/sub", "/d/sub/high"]);
}

#[test]
fn layers_without_files_need_no_blob() {
    let (empty, folders) = (Layer::of([]), Layer::of([Item::dir("d"), Item::dir("d/e")]));
    let files = Layer::of([Item::file("f", "data")]);
    for prefetch in [&[][..], &["/"], &["/d/e", "d"]] {
        for (layers, blobs, expected) in [
            (vec![empty.clone(), folders.clone()], 0, &["/d", "/d/e"][..]),
            (vec![folders.clone(), files.clone(), Layer::plain(b"")], 1, &["/d", "/d/e", "/f"]),
        ] {
            let mut rig = Rig::with(&layers);
            rig.options.builder.prefetch = prefetch.iter().map(Into::into).collect();
            let image = rig.convert();
            assert_eq!((image.tables.len(), &paths(&image.snapshot())[..]), (blobs, expected));
        }
    }
    assert_eq!(converted(&[]).0.len(), 1);
}

#[test]
fn paths_through_symlinks_stay_inside_the_image() {
    let links = vec![
        Item::dir("usr/lib"),
        Item::file("usr/lib/gone", ""),
        Item::symlink("lib", "usr/lib"),
        Item::symlink("usr/up", "../../../usr"),
        Item::symlink("usr/dangling", "/made/up"),
    ];
    let through = vec![
        Item::file("lib/a", "1"),
        Item::file("usr/up/b", "2"),
        Item::file("usr/dangling/c", "3"),
        Item::file("../../d", "4"),
        Item::hard_link("e", "lib/a"),
        Item::whiteout("lib/gone"),
    ];
    let tree = like_umoci([links, through]);
    for (path, content) in
        [("/usr/lib/a", "1"), ("/usr/b", "2"), ("/made/up/c", "3"), ("/d", "4"), ("/e", "1")]
    {
        assert_eq!(tree[path].content, hash(content), "{path}");
    }
}

#[test]
fn implied_directories_belong_to_root_and_keep_lower_attributes() {
    let tree =
        like_umoci([vec![Item::dir("a").mode(0o700).owner(5, 6)], vec![Item::file("a/b/c", "")]]);
    let seen = |path| (tree[path].mode, tree[path].owner, tree[path].mtime);
    assert_eq!(seen("/a"), (0o40700, (5, 6), Some((MTIME, 0))));
    assert_eq!(seen("/a/b"), (0o40755, (0, 0), Some((0, 0))));
}

#[test]
fn holes_give_the_same_blob_as_zeros() {
    const CHUNK: usize = 256 << 10;
    let mut zeros = vec![0; 9 * CHUNK + 5];
    zeros[3 * CHUNK + 1] = 1;
    let holes = Item::sparse("a", zeros.len() as u64, &[(3 * CHUNK as u64 + 1, &[1])]);
    let digests = [holes, Item::file("a", zeros)].map(|first| {
        let layer = Layer::of([first, Item::file("b", "after"), Item::file("c", "after")]);
        let image = Rig::with(&[layer]).convert_tag("source", "rafs").unwrap().images.remove(0);
        (image.bootstrap.digest, image.blobs[0].digest.clone())
    });
    assert_eq!(digests[0], digests[1]);
}

#[test]
fn xattrs_that_mean_nothing_in_an_image_are_dropped() {
    let dropped = ["com.apple.quarantine", "security.selinux", "trusted.overlay.opaque", "user."];
    let file = dropped.iter().fold(Item::file("f", ""), |file, name| file.xattr(name, "y"));
    let file = file.xattr("user.empty", "").xattr("user.largest", [b'\n'; 65_535]);
    let tree = converted(&[Layer::of([file, Item::symlink("l", "f").xattr("user.a", "1")])]);
    let kept = [("user.empty".into(), vec![]), ("user.largest".into(), vec![b'\n'; 65_535])];
    assert_eq!(tree["/f"].xattrs, kept.into());
    assert!(tree["/l"].xattrs.is_empty());
}
