//! An image with a pack, and a round of cold reads of all of it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use lazuli_client::Client;
use lazuli_smoke::layers::{Item, Layer, noise, read_mapped, tar};
use lazuli_smoke::link::Profile;
use lazuli_smoke::vhost::Driver;

use crate::common::{GUEST, Node, Remote, text};

const READERS: usize = 3;

pub struct Load {
    pub remote: Remote,
    pub image: String,
    /// For every command that reads the image.
    pub flags: Vec<&'static str>,
    files: BTreeMap<String, Vec<u8>>,
    disk: Vec<u8>,
}

impl Load {
    pub fn new() -> Self {
        // A guest is some twenty times slower than its host.
        let scale = if std::env::var_os(GUEST).is_some() { 1 } else { 4 };
        let large = (0..6).map(|n| (format!("large/{n}"), noise(n, 200_000 * scale + n as usize)));
        let small =
            (0..60 * scale).map(|n| (format!("small/file-{n:04}"), noise(n as u64, 1 + n * 37)));
        let files: BTreeMap<_, _> = large.chain(small).collect();
        let items = Vec::from_iter(files.iter().map(|(name, content)| Item::file(name, content)));
        let (remote, node) = (Remote::new(Profile::UNLIMITED), Node::new());
        remote.push(
            "plain:1",
            &[&items[..3], &items[3..]].map(|half| Layer::plain(&tar(half.to_vec()))),
        );

        let (plain, image) = (remote.name("plain:1"), remote.name("plain:packed"));
        let recording = node.mount(&plain, &["--record"]);
        files.keys().step_by(2).for_each(|name| drop(recording.read(name).unwrap()));
        node.ok(&["trace", &plain, text(&node.path("trace"))]);
        node.ok(&["optimize", &plain, &image, "--trace", text(&node.path("trace"))]);
        node.ok(&["disk", &image, text(&node.path("raw")), "--format", "raw"]);
        let disk = std::fs::read(node.path("raw")).unwrap();
        for content in files.values().filter(|content| content.len() > 100_000) {
            let start = disk.chunks(4096).position(|page| page == &content[..4096]).unwrap();
            assert!(disk[start * 4096..].starts_with(content));
        }
        drop(recording);
        Self { remote, image, flags: Vec::new(), files, disk }
    }

    /// Returns how long it took until the first read could begin. Leaves nothing in the cache.
    pub fn round(&self, node: &Node, transport: &str) -> Duration {
        let start = Instant::now();
        let ready;
        if transport == "blk" {
            let blk = node.blk_with(&self.image, "disk.sock", &self.flags);
            let mut driver = Driver::connect(&blk.socket, READERS as u64).unwrap();
            ready = start.elapsed();
            self.read_disk(&mut driver);
        } else {
            let mount =
                node.mount(&self.image, &[&["--transport", transport], &self.flags[..]].concat());
            ready = start.elapsed();
            self.read_tree(&mount.path);
        }
        Client::connect(&node.cache).unwrap().prune_cache().unwrap();
        ready
    }

    pub fn read_tree(&self, root: &Path) {
        let read = |reader: usize| {
            for (number, (name, content)) in
                self.files.iter().enumerate().skip(reader).step_by(READERS)
            {
                let path = root.join(name);
                let found = if number % 4 == 1 {
                    read_mapped(&path)
                } else {
                    std::fs::read(&path).unwrap_or_else(|error| panic!("{name}: {error}"))
                };
                assert!(found == *content, "{name} differs");
            }
        };
        std::thread::scope(|scope| {
            (0..READERS).for_each(|reader| drop(scope.spawn(move || read(reader))));
            let list = |folder: &'static str| {
                let entries = std::fs::read_dir(root.join(folder)).unwrap().map(Result::unwrap);
                entries.map(move |e| {
                    (format!("{folder}/{}", e.file_name().display()), e.metadata().unwrap().len())
                })
            };
            let expected =
                self.files.iter().map(|(name, content)| (name.clone(), content.len() as u64));
            assert!(list("large").chain(list("small")).eq(expected));
        });
    }

    fn read_disk(&self, driver: &mut Driver) {
        const STEP: usize = 128 << 10;
        std::thread::scope(|scope| {
            for (reader, queue) in driver.queues.iter_mut().enumerate() {
                scope.spawn(move || {
                    for (number, part) in
                        self.disk.chunks(STEP).enumerate().skip(reader).step_by(READERS)
                    {
                        assert!(
                            queue.read((number * STEP) as u64, part.len() as u32).unwrap() == part
                        );
                    }
                });
            }
        });
    }
}
