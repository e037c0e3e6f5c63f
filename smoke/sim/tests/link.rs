//! How readers wait, and how images share a link. The clock is simulated, so the times are exact.
#![cfg(test)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use lazuli_engine::Prefetch;
use lazuli_engine::cache::Limit;
use lazuli_sim::{Fault, Mount, SimImage, SimNode, SimRegistry, SimRepository, simulate};
use lazuli_smoke::layers::{Item, noise, tar};
use lazuli_smoke::link::Profile;
use tokio::time::{Instant, sleep};

const MB: u64 = 1_000_000;
const STEP: u64 = 128 << 10;
/// A tenth of the reference link's rate, so that small images last long enough.
const LINK: Profile = Profile { connection_rate: 6e6, total_rate: 12.5e6, ..Profile::REFERENCE };

/// An image with one file, which is in its pack or not.
struct OneFile {
    content: Bytes,
    image: SimImage,
}

impl OneFile {
    fn new(seed: u64, size: u64, is_packed: bool) -> Self {
        let content = Bytes::from(noise(seed, size as usize));
        let mut image = SimImage::build(&[tar([Item::file("doc/file", &content)])], 256 << 10);
        if is_packed {
            image.pack("doc/file", content.clone());
        }
        Self { content, image }
    }

    async fn read_at(&self, mount: &Mount, offset: u64) -> std::io::Result<()> {
        let read = mount.read("doc/file", offset..offset + STEP).await?;
        assert!(!read.is_empty() && self.content[offset as usize..].starts_with(&read));
        Ok(())
    }

    /// Mounts it and reads all of it in order, and returns how long that took.
    async fn start(&self, node: &SimNode, repository: &Arc<SimRepository>) -> Duration {
        let began = Instant::now();
        let mount = node.mount(repository).await.unwrap();
        for offset in (0..self.content.len() as u64).step_by(STEP as usize) {
            self.read_at(&mount, offset).await.unwrap();
        }
        began.elapsed()
    }
}

fn on_new_node<T>(
    profile: Profile,
    scenario: impl AsyncFnOnce(&SimNode, &Arc<SimRegistry>) -> T,
) -> T {
    let folder = tempfile::tempdir().unwrap();
    simulate(async {
        let node = SimNode::start(folder.path(), Limit::Percent(100));
        scenario(&node, &SimRegistry::new("registry.test", profile)).await
    })
}

#[test]
fn a_start_passes_another_images_long_read_or_pack_which_still_ends() {
    let small = OneFile::new(1, 2 * MB, true);
    let alone = on_new_node(LINK, async |node, registry| {
        small.start(node, &registry.push("small", &small.image)).await
    });
    for (is_packed, host) in [(false, "registry.test"), (true, "registry.test"), (false, "b.test")]
    {
        let large = OneFile::new(2, 60 * MB, is_packed);
        let (long, beside) = on_new_node(LINK, async |node, registry| {
            let repositories = [
                registry.neighbour(host).push("large", &large.image),
                registry.push("small", &small.image),
            ];
            let later = async {
                sleep(Duration::from_secs(3)).await;
                small.start(node, &repositories[1]).await
            };
            tokio::join!(large.start(node, &repositories[0]), later)
        });
        assert!(beside < alone * 2, "{beside:?} against {alone:?}");
        assert!(long.as_secs_f64() < 1.2 * 62e6 / LINK.total_rate, "{long:?}");
    }
}

#[test]
fn packed_images_that_start_together_keep_the_link_full_and_share_it() {
    let images = Vec::from_iter((0..20).map(|seed| OneFile::new(seed, 2 * MB, true)));
    let times = on_new_node(LINK, async |node, registry| {
        let start = async |(number, one): (usize, &OneFile)| {
            one.start(node, &registry.push(&format!("app{number}"), &one.image)).await.as_secs_f64()
        };
        join_all(images.iter().enumerate().map(start)).await
    });
    let download = 40e6 / LINK.total_rate;
    assert!(times.iter().all(|time| (0.4 * download..1.1 * download).contains(time)), "{times:?}");
}

#[test]
fn a_slow_registry_does_not_slow_the_link_to_a_fast_one() {
    let fast = OneFile::new(1, 40 * MB, false);
    let slow = OneFile::new(2, 10 * MB, false);
    let alone = on_new_node(LINK, async |node, registry| {
        fast.start(node, &registry.push("fast", &fast.image)).await
    });
    let (beside, _) = on_new_node(LINK, async |node, registry| {
        let far = SimRegistry::new("far.test", Profile { total_rate: 1e6, ..LINK });
        let repositories = [registry.push("fast", &fast.image), far.push("slow", &slow.image)];
        let later = async {
            sleep(Duration::from_secs(3)).await;
            fast.start(node, &repositories[0]).await
        };
        tokio::join!(later, slow.start(node, &repositories[1]))
    });
    assert!(beside.as_secs_f64() < 1.2 * alone.as_secs_f64(), "{beside:?} against {alone:?}");
}

#[test]
fn an_image_whose_answers_trickle_takes_none_of_the_link() {
    let healthy = OneFile::new(1, 20 * MB, false);
    let hostile = OneFile::new(2, 40 * MB, false);
    let [alone, beside] = [false, true].map(|has_neighbour| {
        on_new_node(LINK, async |node, registry| {
            let repository = registry.push("hostile", &hostile.image);
            let mount = node.mount(&repository).await.unwrap();
            repository.set_faults(|| Some(Fault::Trickle));
            let readers = (0..100)
                .filter(|_| has_neighbour)
                .map(|number| hostile.read_at(&mount, number * 3 * STEP));
            let repository = registry.push("healthy", &healthy.image);
            tokio::select! {
                time = healthy.start(node, &repository) => time,
                _ = join_all(readers), if has_neighbour => panic!("the trickle ended"),
            }
        })
    });
    assert!(beside < alone + Duration::from_millis(1500), "{beside:?} against {alone:?}");
}

#[test]
fn a_read_waits_through_an_hour_of_each_fault_that_may_pass_and_asks_seldom() {
    const HOUR: Duration = Duration::from_secs(3600);
    let one = OneFile::new(1, 13 * MB, false);
    for fault in [Fault::Down, Fault::Stall, Fault::Break, Fault::Denied, Fault::Throttled] {
        on_new_node(LINK, async |node, registry| {
            let repository = registry.push("app", &one.image);
            let mount = node.mount_with(&repository, Prefetch::None, None).await.unwrap();
            let end = Instant::now() + HOUR;
            repository.set_faults(move || (Instant::now() < end).then_some(fault));
            let readers = (0..4).map(|number| one.read_at(&mount, number * 8 * STEP));
            assert!(join_all(readers).await.iter().all(Result::is_ok), "{fault:?}");
            assert!(end.elapsed() < Duration::from_secs(65), "{fault:?}");
            assert!(repository.requests.load(Relaxed) < 3 * HOUR.as_secs(), "{fault:?}");
        });
    }
}

#[test]
fn a_deadline_or_a_blob_that_is_gone_or_stays_wrong_ends_the_wait() {
    let one = OneFile::new(1, MB, false);
    let ten_seconds = Some(Duration::from_secs(10));
    for (fault, deadline) in [
        (Fault::Gone, None),
        (Fault::Corrupt, None),
        (Fault::Stall, ten_seconds),
        (Fault::Denied, ten_seconds),
    ] {
        on_new_node(LINK, async |node, registry| {
            let repository = registry.push("app", &one.image);
            let mount = node.mount_with(&repository, Prefetch::None, deadline).await.unwrap();
            repository.set_faults(move || Some(fault));
            let began = Instant::now();
            // The later ones wait for the first one's request, and must keep to the deadline too.
            let reads = join_all((0..3).map(|_| one.read_at(&mount, 0))).await;
            assert!(reads.iter().all(Result::is_err), "{fault:?}");
            assert!(began.elapsed() < Duration::from_secs(12), "{fault:?}");
            repository.set_faults(|| None);
            sleep(Duration::from_secs(30)).await;
            one.read_at(&mount, 0).await.unwrap();
        });
    }
}

#[test]
fn a_link_that_is_only_slow_fails_no_read_even_with_a_deadline() {
    let one = OneFile::new(1, 26 * MB, false);
    let slow = Profile { total_rate: 0.2e6, ..LINK };
    on_new_node(slow, async |node, registry| {
        let repository = registry.push("app", &one.image);
        let mount = node
            .mount_with(&repository, Prefetch::Auto, Some(Duration::from_secs(30)))
            .await
            .unwrap();
        let reads = join_all((0..198).map(|number| one.read_at(&mount, number * STEP))).await;
        assert!(reads.iter().all(Result::is_ok));
    });
}
