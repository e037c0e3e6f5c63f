//! The target that starts an image, so that the engine predicts from its config, scripts and ELF files.

use std::time::Duration;

use lazuli_engine::cache::Limit;
use lazuli_sim::{SimImage, SimNode, SimRegistry, simulate};
use lazuli_smoke::layers::{Item, tar};
use lazuli_smoke::link::Profile;
use serde_json::json;
use zerocopy::IntoBytes;

use crate::patch;

const SCRIPT: &[u8] = b"#!/bin/sh\n# A comment\nexec program \"$@\" | /usr/bin/tee\n";
const LIBRARY_SIZE: usize = 3 << 12;
/// Where the parts of the sample library lie.
const SEGMENTS: usize = 0x40;
const SECTIONS: usize = 0x140;
const DYNAMIC: usize = 0x200;
const STRINGS: usize = 0x2c0;
const RELOCATIONS: usize = 0x300;
/// Damage falls on these first bytes, which hold every header and table.
const HEADERS_SIZE: usize = 0x340;

/// A small ELF library that has all that the engine reads: needs, tables, relocations and code.
fn library() -> Vec<u8> {
    let size = LIBRARY_SIZE as u64;
    let [segments, sections, dynamic, strings, relocations] =
        [SEGMENTS, SECTIONS, DYNAMIC, STRINGS, RELOCATIONS].map(|offset| offset as u64);
    // After the identification: type and machine, entry, tables, flags and sizes, counts.
    let header: [u64; 6] = [
        3 | 62 << 16 | 1 << 32,
        0,
        segments,
        sections,
        64 << 32 | 56 << 48,
        4 | 64 << 16 | 2 << 32,
    ];
    // Type and flags, offset, address twice, sizes, alignment.
    let segment = |kind: u64, flags: u64, offset, size| {
        [kind | flags << 32, offset, offset, offset, size, size, 8]
    };
    let segment_table = [
        segment(1, 5, 0, size - 4096),
        segment(1, 6, size - 4096, 4096),
        segment(2, 6, dynamic, 10 * 16),
        segment(3, 4, strings + 15, 11),
    ];
    // Name and type, flags, address, offset, size, and the rest.
    let section_table: [[u64; 8]; 2] = [[0; 8], [1 << 32, 6, 4096, 4096, 4096, 0, 16, 0]];
    let dynamic_table = [
        [1, 1],
        [14, 1],
        [5, strings],
        [10, 27],
        [6, strings],
        [7, relocations],
        [8, 48],
        [25, size - 8],
        [27, 8],
        [0, 0],
    ];
    let relocation_table = [[size - 8, 8, 4096], [size - 16, 8, 0]];
    let parts: [(usize, &[u8]); 7] = [
        (0, b"\x7fELF\x02\x01\x01"),
        (16, header.as_bytes()),
        (SEGMENTS, segment_table.as_bytes()),
        (SECTIONS, section_table.as_bytes()),
        (DYNAMIC, dynamic_table.as_bytes()),
        (STRINGS, b"\0libother.so.1\0/lib/ld.so\0"),
        (RELOCATIONS, relocation_table.as_bytes()),
    ];
    let mut file = vec![0; LIBRARY_SIZE];
    for (offset, bytes) in parts {
        file[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
    file
}

/// Whatever the engine makes of a damaged program, script or config, every read must be right.
pub fn predict(input: &[u8]) {
    start(input);
}

/// Returns whether the library had arrived before it was read.
fn start(input: &[u8]) -> bool {
    let (&choice, damage) = input.split_first().unwrap_or((&0, &[]));
    let mut program = library();
    let mut library = library();
    library[LIBRARY_SIZE - 1] = 1;
    let mut script = SCRIPT.to_vec();
    let mut command = b"PATH=/usr/bin:/bin\n/bin/start\n--flag".to_vec();
    let parts =
        [&mut program[..HEADERS_SIZE], &mut library[..HEADERS_SIZE], &mut script, &mut command];
    patch(parts[usize::from(choice) % 4], damage);

    // Files in `doc` are fetched only if something leads to them.
    let files = [("doc/start", script), ("doc/program", program), ("doc/library", library)];
    let items = files.iter().map(|(path, content)| Item::file(path, content).mode(0o755));
    let links =
        [("bin", "doc"), ("lib/libother.so.1", "../doc/library"), ("lib/ld.so", "libother.so.1")];
    let layer = tar(items.chain(links.map(|(path, target)| Item::symlink(path, target))));
    let mut image = SimImage::build(&[layer], 4096);
    let command = String::from_utf8_lossy(&command);
    let (path, arguments) = command.split_once('\n').unwrap_or_default();
    image.config = json!({ "Env": [path], "Cmd": Vec::from_iter(arguments.lines()) });

    let folder = tempfile::tempdir().unwrap();
    simulate(async {
        let node = SimNode::start(folder.path(), Limit::Percent(100));
        let repository = SimRegistry::new("registry.test", Profile::NEAR).push("app", &image);
        let mount = node.mount(&repository).await.unwrap();
        tokio::time::sleep(Duration::from_millis(500)).await;
        let (cached, all) = mount.0.image.cached_bytes();
        for (path, content) in &files {
            let read = mount.read(path, 0..LIBRARY_SIZE as u64).await.unwrap();
            assert!(read == *content);
        }
        cached == all
    })
}

#[test]
fn the_undamaged_sample_is_predicted_down_to_its_library() {
    assert!(start(&[]));
    // This breaks the program's magic number.
    assert!(!start(&[0, 0, 0, 0]));
}
