//! A guest loses its power while its cache fills and snapshots are committed, again and again.

use std::path::Path;
use std::time::Duration;

use lazuli_node::Snapshots;
use lazuli_node::rpc::labels;
use lazuli_smoke::guest::{DISK, Guest, Kernel, cut_power};
use lazuli_smoke::layers::{Item, Layer, noise, tar};

use crate::common::{GUEST, Node, run_in_guest};
use crate::{dice, times};

const TEST: &str = "after_each_cut_everything_opens_and_reads_right";
const IMAGES: u64 = 3;
const SIZE: usize = 2 << 20;
const LAYER_SIZE: usize = 100_000;

#[test]
fn after_each_cut_everything_opens_and_reads_right() {
    if let Ok(task) = std::env::var(GUEST) {
        let (boot, images) = task.split_once(' ').unwrap();
        return live(boot.parse().unwrap(), &Vec::from_iter(images.split(' ')));
    }
    let (node, guest, cuts) = (Node::new(), Guest::new(Kernel::Fscache).unwrap(), times(50, 2));
    let image = |seed| node.image(&[Layer::plain(&tar([Item::file("file", noise(seed, SIZE))]))]);
    let images = Vec::from_iter((0..IMAGES).map(image)).join(" ");
    (0..=cuts).for_each(|boot| run_in_guest(&guest, &format!("{boot} {images}"), &[TEST]));
    println!("{cuts} power cuts, and everything opened and read right after each");
}

/// Checks what the last boot left, and works until the power goes.
fn live(boot: u64, images: &[&str]) {
    let mut node = Node::new();
    node.cache = Path::new(DISK).join("cache");
    let snapshots = Snapshots { socket: "/run/snapshotter.sock".into(), plugin: "lazuli".into() };
    let mut daemon = node.foreground(&["--snapshotter", "/run/snapshotter.sock", "--log", "warn"]);
    std::thread::spawn(move || daemon.wait());
    // The store that the last boot was filling, and that this one fills.
    let [earlier, transport] = [boot + 1, boot].map(|boot| ["erofs", "fscache"][boot as usize % 2]);

    node.ok(&["cache", "verify"]);
    for (seed, image) in (0..).zip(images) {
        assert!(
            node.mount(image, &["--transport", earlier]).read("file").unwrap() == noise(seed, SIZE)
        );
    }
    let acknowledged =
        std::fs::read_to_string(Path::new(DISK).join("acknowledged")).unwrap_or_default();
    let mut names = Vec::from_iter(snapshots.list(&[]).unwrap().into_iter().map(|info| info.name));
    assert!(
        acknowledged.lines().all(|line| names.contains(&line.into())),
        "{acknowledged} {names:?}"
    );
    std::fs::File::create(Path::new(DISK).join("acknowledged")).unwrap().sync_all().unwrap();
    names.sort_by_key(|name| !name.starts_with("view"));
    for name in &names {
        if let Ok(seed) = name.parse() {
            let folder = snapshots.view(&format!("view-{boot}"), name).unwrap().source;
            assert!(
                std::fs::read(Path::new(&folder).join("file")).unwrap() == noise(seed, LAYER_SIZE)
            );
            snapshots.remove(&format!("view-{boot}")).unwrap();
        }
        snapshots.remove(name).unwrap();
    }
    println!(
        "boot {boot}: {} snapshots, {} of them acknowledged",
        names.len(),
        acknowledged.lines().count()
    );

    std::thread::scope(|scope| {
        let filling = scope.spawn(|| {
            loop {
                // Not all of them were pulled before the last cut.
                images.iter().for_each(|image| drop(node.output(&["cache", "rm", image])));
                node.ok(&["cache", "prune"]);
                images
                    .iter()
                    .for_each(|image| drop(node.ok(&["pull", image, "--transport", transport])));
            }
        });
        let committing = scope.spawn(|| {
            let log = std::fs::File::options()
                .append(true)
                .open(Path::new(DISK).join("acknowledged"))
                .unwrap();
            for seed in boot << 32..(boot + 1) << 32 {
                let key = format!("extract-{seed}");
                let folder = snapshots.prepare(&key, "").unwrap().source;
                std::fs::write(Path::new(&folder).join("file"), noise(seed, LAYER_SIZE)).unwrap();
                snapshots.commit(&seed.to_string(), &key, labels(&[])).unwrap();
                std::io::Write::write_all(&mut &log, format!("{seed}\n").as_bytes()).unwrap();
                log.sync_data().unwrap();
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        std::thread::sleep(Duration::from_secs_f64(0.3 + 2.5 * dice(boot)()));
        if filling.is_finished() || committing.is_finished() {
            std::process::exit(1);
        }
        cut_power();
    });
}
