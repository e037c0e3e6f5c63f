//! Many images on one node, with faulty registries, evictions, cut files and kills.
//!
//! Every byte is compared, and no read may take long unless its own image's registry is at fault.
//! `LAZULI_SIM_SEEDS=FIRST..END` runs other seeds.
#![cfg(test)]

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use lazuli_engine::Prefetch;
use lazuli_engine::cache::{Limit, children};
use lazuli_sim::{Dice, Fault, Mount, SimImage, SimNode, SimRegistry, SimRepository, simulate};
use lazuli_smoke::layers::{Item, noise, tar};
use lazuli_smoke::link::Profile;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

const IMAGES: u64 = 12;
const CACHE_LIMIT: u64 = 16_000_000;
/// How long one daemon lives.
const LIFE: Duration = Duration::from_secs(300);
/// A read that takes longer without a fault of its own image has starved.
const STARVED: Duration = Duration::from_secs(4);
/// What a request that met a fault may still cost: a stall, and the longest pause that was asked for.
const AFTERMATH: Duration = Duration::from_secs(100);
const FAULTS: [Fault; 6] =
    [Fault::Down, Fault::Stall, Fault::Break, Fault::Denied, Fault::Throttled, Fault::Trickle];

/// An image, and what its files hold.
struct Subject {
    image: SimImage,
    files: BTreeMap<String, Bytes>,
}

#[derive(Default)]
struct Tally {
    reads: AtomicU64,
    delayed: AtomicU64,
}

fn layer(name: &str, seed: u64, files: &mut BTreeMap<String, Bytes>) -> Vec<u8> {
    let mut dice = Dice::new(seed);
    let sizes = [1_200_000, 300_000].into_iter().chain((0..20).map(|_| 1 + dice.below(30_000)));
    let items = (0..).zip(sizes).map(|(number, size)| {
        let path = format!("{name}/{number}.{}", if number % 2 == 0 { "pyc" } else { "so" });
        let content = Bytes::from(noise(seed * 100 + number, size as usize));
        files.insert(path.clone(), content.clone());
        Item::file(path, content)
    });
    tar(items)
}

/// Images share three bases. Every third has a pack, and the last lies about its base.
fn subjects() -> Vec<Arc<Subject>> {
    let mut subjects: Vec<Subject> = Vec::new();
    for number in 0..IMAGES {
        let is_liar = number == IMAGES - 1;
        let mut files = BTreeMap::new();
        let base = layer("base", if is_liar { 9 } else { 1 + number % 3 }, &mut files);
        let own = layer("own", 10 + number, &mut files);
        let mut image = SimImage::build(&[base, own], 64 << 10);
        if is_liar {
            image.claim_blob_of(&subjects[0].image);
        }
        if number % 3 == 1 {
            files.iter().step_by(2).for_each(|(path, content)| image.pack(path, content.clone()));
        }
        subjects.push(Subject { image, files });
    }
    subjects.into_iter().map(Arc::new).collect()
}

/// One image's use during one daemon's life.
#[derive(Clone)]
struct User {
    subject: Arc<Subject>,
    repository: Arc<SimRepository>,
    /// Until when its reads may be slow.
    excused_until: Instant,
    tally: Arc<Tally>,
}

impl User {
    /// Half of the images have a spell of one fault, and all get some damaged answers.
    fn new(
        subject: &Arc<Subject>,
        repository: Arc<SimRepository>,
        tally: &Arc<Tally>,
        dice: &mut Dice,
    ) -> Self {
        let now = Instant::now();
        let fault = FAULTS.get(dice.below(2 * FAULTS.len() as u64) as usize).copied();
        let begins = now + Duration::from_millis(dice.below(3000));
        let spell = begins..begins + Duration::from_secs(dice.below(150));
        // A trickle goes on until the last piece of a range.
        let aftermath = if fault == Some(Fault::Trickle) { AFTERMATH * 4 } else { AFTERMATH };
        let excused_until = if fault.is_some() { spell.end + aftermath } else { now };
        let mut dice = dice.split();
        repository.set_faults(move || match fault.filter(|_| spell.contains(&Instant::now())) {
            None => (dice.below(40) == 0).then_some(Fault::Corrupt),
            fault => fault,
        });
        Self { subject: subject.clone(), repository, excused_until, tally: tally.clone() }
    }

    async fn mount_again_and_again(self, node: Arc<SimNode>, mut dice: Dice, until: Instant) {
        while Instant::now() < until {
            let prefetch = [Prefetch::Auto, Prefetch::All, Prefetch::None][dice.below(3) as usize];
            // Opening fails on a fault, which its caller sees and repeats.
            if let Ok(mount) = node.mount_with(&self.repository, prefetch, None).await {
                let readers =
                    (0..=dice.below(4)).map(|_| self.clone().read(mount.clone(), dice.split()));
                readers.collect::<JoinSet<()>>().join_all().await;
                sleep(Duration::from_millis(dice.below(8000))).await;
                drop(mount);
                sleep(Duration::from_millis(dice.below(100_000))).await;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Reads short runs of files, and is sometimes killed in the middle of a read.
    async fn read(self, mount: Mount, mut dice: Dice) {
        let files = &self.subject.files;
        for _ in 0..8 {
            let (path, content) =
                files.iter().nth(dice.below(files.len() as u64) as usize).unwrap();
            let step = 1 + dice.below(128 << 10);
            let offsets =
                (dice.below(content.len() as u64)..content.len() as u64).step_by(step as usize);
            for offset in offsets.take(1 + dice.below(12) as usize) {
                let began = Instant::now();
                let reading = mount.read(path, offset..offset + step);
                if dice.below(30) == 0 {
                    _ = timeout_at(began + Duration::from_millis(dice.below(60)), reading).await;
                    continue;
                }
                let name = &self.repository.name;
                let read = timeout_at(began.max(self.excused_until) + STARVED, reading).await;
                let read = read.unwrap_or_else(|_| panic!("a reader of {name} starved"));
                let read = read
                    .unwrap_or_else(|error| panic!("{name}: {}", lazuli_engine::describe(&error)));
                let expected =
                    &content[offset as usize..content.len().min((offset + step) as usize)];
                assert!(read == expected, "{name} has wrong bytes in {path} at {offset}");
                self.tally.reads.fetch_add(1, Relaxed);
                self.tally.delayed.fetch_add((began.elapsed() > STARVED).into(), Relaxed);
            }
        }
    }
}

/// Cuts one of the cache's data files or records.
fn cut_a_file(folder: &Path, dice: &mut Dice) {
    let mut files = Vec::from_iter(children(&folder.join("blobs")));
    files.sort();
    let Some(path) = files.get(dice.below(files.len().max(1) as u64) as usize) else { return };
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len(dice.below(file.metadata().unwrap().len().max(1))).unwrap();
}

/// One daemon's life, which ends without a sync. Returns how much it evicted.
async fn live(
    folder: &Path,
    subjects: &[Arc<Subject>],
    tally: &Arc<Tally>,
    dice: &mut Dice,
) -> u64 {
    let node = SimNode::start(folder, Limit::Bytes(CACHE_LIMIT));
    let slow = Profile { total_rate: 4e6, ..Profile::FAR };
    let links =
        [("near.test", Profile::NEAR), ("usual.test", Profile::REFERENCE), ("far.test", slow)];
    let registries = links.map(|(host, profile)| SimRegistry::new(host, profile));
    let until = Instant::now() + LIFE;
    let mut users = JoinSet::new();
    for (number, subject) in subjects.iter().enumerate() {
        let repository =
            registries[dice.below(3) as usize].push(&format!("app{number}"), &subject.image);
        let user = User::new(subject, repository, tally, dice);
        users.spawn(user.mount_again_and_again(node.clone(), dice.split(), until));
    }
    users.join_all().await;

    // A request that trickles keeps its file in use until it ends.
    sleep(AFTERMATH * 4).await;
    let usage = node.engine.cache.budget.usage();
    assert!(usage.bytes <= CACHE_LIMIT, "{usage:?}");
    usage.evicted_bytes
}

#[test]
fn every_byte_is_right_and_no_reader_starves() {
    let seeds = std::env::var("LAZULI_SIM_SEEDS").unwrap_or("0..6".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let subjects = subjects();
    let tally = Arc::new(Tally::default());
    let mut evicted = 0;
    for seed in first.parse().unwrap()..end.parse::<u64>().unwrap() {
        println!("seed {seed}");
        let folder = tempfile::tempdir().unwrap();
        let mut dice = Dice::new(seed);
        for _daemon in 0..2 {
            evicted += simulate(live(folder.path(), &subjects, &tally, &mut dice));
            cut_a_file(folder.path(), &mut dice);
        }
    }
    let [reads, delayed] = [&tally.reads, &tally.delayed].map(|count| count.load(Relaxed));
    println!(
        "{reads} reads were right, of which {delayed} sat out a fault; {evicted} bytes were evicted"
    );
    assert!(reads > 1000 && delayed > 0 && evicted > CACHE_LIMIT);
}
