//! A damaged bootstrap is refused or reads as a tree. It never makes the reader panic or loop.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod common;

use lazuli_rafs::pack::Run;
use lazuli_rafs::{Bootstrap, Error, Kind, Trace};
use lazuli_smoke::layers::{Item, Layer, noise};

/// Whatever validation accepts, every other call must accept too.
fn is_accepted(bytes: Vec<u8>) -> bool {
    let validated = Bootstrap::parse(bytes.into()).and_then(|bootstrap| {
        bootstrap.validate(&bootstrap.chunk_tables()?)?;
        Ok(bootstrap)
    });
    let Ok(bootstrap) = validated else { return false };
    let walked = bootstrap.walk(|path, inode| {
        assert_eq!(bootstrap.resolve(path, false)?.nid, inode.nid);
        inode.xattrs()?;
        if inode.kind == Kind::File {
            let read: usize = inode.extents(0..u64::MAX)?.iter().map(|extent| extent.size()).sum();
            assert_eq!(read as u64, inode.size);
        }
        Ok::<_, Error>(())
    });
    assert_eq!(walked, Ok(()));
    true
}

#[test]
fn any_byte_of_a_bootstrap_may_be_wrong() {
    let image = common::Node::new();
    let name = image.image(&[Layer::of([
        Item::file("a/b/large", noise(1, 600_000)).xattr("user.key", "value"),
        Item::file("a/empty", ""),
        Item::hard_link("twin", "a/b/large"),
        Item::symlink("link", "a/b"),
        Item::char_device("null", 1, 3),
    ])]);
    let mut good = Vec::new();
    common::with_bootstrap(&name, |bytes| good = bytes.clone());
    assert!(is_accepted(good.clone()));

    let near_data = |at: &usize| {
        good[at.saturating_sub(8)..good.len().min(at + 8)].iter().any(|&byte| byte != 0)
    };
    let mut refused = 0;
    for (at, random) in (0..good.len()).filter(near_data).zip(noise(2, good.len())) {
        for value in [0, 0xFF, good[at] ^ 1, random] {
            let mut bytes = good.clone();
            bytes[at] = value;
            refused += usize::from(!is_accepted(bytes));
        }
    }
    assert!(refused > 500, "only {refused} were refused");
}

/// A kernel would take each of these to mean that metadata lies where it was never checked.
#[test]
fn fields_that_only_a_kernel_heeds_are_refused() {
    let node = common::Node::new();
    let image =
        node.image(&[Layer::of([Item::file("file", "content"), Item::symlink("link", "file")])]);
    let parse = |bytes: &[u8]| lazuli_rafs::Bootstrap::parse(bytes.to_vec().into()).unwrap();
    let mapped = common::with_bootstrap(&image, |bytes| {
        let slot = lazuli_rafs::layout::DEVICE_SLOTS_OFFSET as usize;
        bytes[slot + 68..slot + 72].copy_from_slice(&1u32.to_le_bytes());
    });
    assert!(node.fails(&["ls", &mapped]).contains("over its own metadata"));
    let reserved = common::with_bootstrap(&image, |bytes| {
        let meta = u32::from_le_bytes(bytes[1064..1068].try_into().unwrap()) as usize * 4096;
        let inode = meta + parse(bytes).resolve(b"link", false).unwrap().nid as usize * 32;
        let field = if bytes[inode] & 1 == 1 { 6 } else { 12 };
        bytes[inode + field] = 1;
    });
    assert!(node.fails(&["ls", &reserved]).contains("reserved fields"));
}

fn bootstrap_of(items: impl IntoIterator<Item = Item>) -> Vec<u8> {
    let node = common::Node::new();
    let mut bootstrap = Vec::new();
    common::with_bootstrap(&node.image(&[Layer::of(items)]), |bytes| bootstrap = bytes.clone());
    bootstrap
}

/// Why validation refuses `good` once `new` is written at `offset`, or nothing if it does not.
fn refusal(good: &[u8], offset: usize, new: &[u8]) -> String {
    let mut bytes = good.to_vec();
    bytes[offset..][..new.len()].copy_from_slice(new);
    let validate = |bootstrap: Bootstrap| bootstrap.validate(&bootstrap.chunk_tables()?);
    let result = Bootstrap::parse(bytes.into()).and_then(validate);
    result.err().map(|error| error.to_string()).unwrap_or_default()
}

fn find(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).position(|window| window == part).unwrap()
}

fn nid_of(bytes: &[u8], path: &str) -> u64 {
    Bootstrap::parse(bytes.to_vec().into()).unwrap().resolve(path.as_bytes(), false).unwrap().nid
}

fn inode_offset(bytes: &[u8], path: &str) -> usize {
    let meta_block = u32::from_le_bytes(bytes[1064..1068].try_into().unwrap());
    meta_block as usize * 4096 + nid_of(bytes, path) as usize * 32
}

#[test]
fn a_path_may_be_as_long_and_as_deep_as_the_builder_allows_and_no_more() {
    // 4,095 bytes. The last directory's name ends in padding, so its size can make it longer.
    let parent = vec!["d".repeat(255); 15].join("/") + "/e";
    let name = "f".repeat(253);
    let long = bootstrap_of([Item::file(format!("{parent}/{name}"), "")]);
    assert!(is_accepted(long.clone()));
    let size_offset = inode_offset(&long, &parent) + 8;
    let size = u16::from_le_bytes([long[size_offset], long[size_offset + 1]]);
    let mut longer = long.clone();
    longer[find(&long, name.as_bytes()) + name.len()] = b'f';
    let refused = refusal(&longer, size_offset, &(size + 1).to_le_bytes());
    assert_eq!(refused, "the length of a path exceeds the limit of 4095");

    // The deepest directory is empty. It trades places with one that is not.
    let parent = "d/".repeat(1024);
    let deep = bootstrap_of([Item::dir(format!("{parent}empty")), Item::file("full/file", "")]);
    assert!(is_accepted(deep.clone()));
    let dirent = |path: &str, position: usize| inode_offset(&deep, path) + 64 + position * 12;
    let mut deeper = deep.clone();
    deeper[dirent("full", 1)..][..8].copy_from_slice(&nid_of(&deep, &parent).to_le_bytes());
    let refused = refusal(&deeper, dirent(&parent, 2), &nid_of(&deep, "full").to_le_bytes());
    assert_eq!(refused, "the depth of directories exceeds the limit of 1024");
}

#[test]
fn xattrs_that_would_mislead_a_kernel_are_refused() {
    let acl = [
        [2, 0, 0, 0].as_slice(),
        &[1, 4, 0x20].map(|tag| [tag, 0, 6, 0, 255, 255, 255, 255]).concat(),
    ]
    .concat();
    let good = bootstrap_of([Item::dir("a")
        .xattr("system.posix_acl_access", &acl)
        .xattr("trusted.Overlay.redirect", "/etc")
        .xattr("trusted.Overlay.opaque", "y")
        .xattr("user.first", "")
        .xattr("user.other", "")]);
    let opaque = find(&good, b"Overlay.opaque");
    assert_eq!(
        refusal(&good, opaque, b"overlay.opaquey"),
        "",
        "it hides nothing in the lowest layer"
    );
    for (offset, new, words) in [
        (opaque, &b"overlay.opaquex"[..], "would steer an overlay"),
        (find(&good, b"Overlay.redirect"), b"o", "would steer an overlay"),
        (find(&good, &acl) + 4, &[0x20], "invalid access control list"),
        (find(&good, b"other"), b"first", "two xattrs with one name"),
        (find(&good, b"other"), b"\0", "impossible name"),
    ] {
        let refused = refusal(&good, offset, new);
        assert!(refused.contains(words), "{refused:?} should say {words:?}");
    }

    let node = common::Node::new();
    let layer = Layer::of([Item::file("a", "").xattr("system.posix_acl_access", &acl[..12])]);
    let source = lazuli_smoke::layers::Layout::create(node.new_folder()).add_image("a", &[layer]);
    let target = format!("oci:{}", common::text(&node.new_folder()));
    assert!(node.fails(&["convert", &source, &target]).contains("access control list is invalid"));
}

#[test]
fn reserved_bytes_must_be_zero() {
    let good =
        bootstrap_of([Item::file("file", "content"), Item::file("empty", ""), Item::fifo("fifo")]);
    let first_dirent = inode_offset(&good, "/") + 64;
    for (offset, new, words) in [
        (inode_offset(&good, "file") + 63, 1, "reserved fields"),
        (lazuli_rafs::layout::DEVICE_SLOTS_OFFSET as usize + 72, 1, "reserved fields"),
        (first_dirent + 11, 1, "damaged directory entry"),
        (first_dirent + 10, Kind::File as u8, "lacks a right . or .."),
        (inode_offset(&good, "empty") + 18, 1, "impossible chunk format"),
        (inode_offset(&good, "fifo"), 9, "impossible chunk format"),
    ] {
        let refused = refusal(&good, offset, &[new]);
        assert!(refused.contains(words), "{refused:?} should say {words:?}");
    }
}

#[test]
fn a_trace_does_not_hold_paths_without_end() {
    // Each byte of these names takes three in a trace.
    let folder = vec!["%".repeat(255); 15].join("/");
    let files = (0..6000).map(|number| Item::file(format!("link/{number}"), ""));
    let bytes = bootstrap_of([Item::symlink("link", folder)].into_iter().chain(files));
    let bootstrap = Bootstrap::parse(bytes.into()).unwrap();
    let entries = bootstrap.resolve(b"link", true).unwrap().entries().skip(2);
    let runs = Vec::from_iter(entries.map(|entry| Run::new(entry.unwrap().nid, 0..1)));
    assert_eq!(Trace::from_runs(&bootstrap, &runs[..10]).unwrap().paths().count(), 10);
    let too_large = Error::TooLarge { what: "the size of the trace's paths", limit: 64 << 20 };
    assert_eq!(Trace::from_runs(&bootstrap, &runs), Err(too_large));
}
