//! The snapshotter under containerd: a start through CRI, containers in ID ranges, and density.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use lazuli_node::Node;
use lazuli_smoke::layers::{Item, Layer, Layout, noise};
use lazuli_smoke::link::{Link, Profile};
use lazuli_smoke::registry::Registry;

use crate::catalog::{Contender, Format};
use crate::process::{Running, Usage, output, proc_number};
use crate::report::{figure, median};
use crate::rig::{self, Rig};
use crate::subject::{OPTIMIZED, Subject, reference};

const IMAGES: usize = 20;
const CONTAINERS_PER_IMAGE: usize = 10;
const OWN_BYTES: usize = 1 << 20;
const RANGES: u32 = 10;
/// Long enough for background fill, and for the sync that follows it.
const SETTLING: Duration = Duration::from_secs(25);
const IDLE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Start,
    Ranges,
    Density,
}

#[derive(clap::Args)]
pub struct Plan {
    #[arg(long, value_delimiter = ',', default_value = "start,ranges,density")]
    parts: Vec<Part>,
    /// The reference image that is started
    #[arg(long, default_value = "cuda")]
    image: String,
    /// Take it from this registry, as image:optimized, instead of preparing it
    #[arg(long, value_name = "ADDRESS")]
    registry: Option<SocketAddr>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

pub fn measure(rig: &Rig, plan: &Plan, out: &Path) -> Result<()> {
    let parts = plan.parts.iter().map(|part| match part {
        Part::Start => start(rig, plan),
        Part::Ranges => ranges(rig, plan.rounds),
        Part::Density => density(rig),
    });
    crate::report::publish_lines(parts, &out.join("node.txt"))
}

fn new_node(rig: &Rig, work: &Path) -> Result<Node> {
    let mut node = Node::new(Path::new(rig.lazuli().get_program()), work, "")?;
    node.start_containerd(|snippet| snippet)?;
    Ok(node)
}

/// The median, and the words for it with its range.
fn summary(seconds: &[f64]) -> (f64, String) {
    (median(seconds), format!("{} s", figure(seconds, 2, |&seconds| Some(seconds))))
}

fn start(rig: &Rig, plan: &Plan) -> Result<String> {
    let mut subject = Subject::new(rig, &plan.image)?;
    let registry = match plan.registry {
        Some(address) => address,
        None => {
            subject.prepare(Contender::LazuliPack)?;
            rig::load(&subject.dir(Format::Lazuli))?;
            subject.registry(Format::Lazuli)?
        }
    };
    let (mut alone, mut pulls, mut starts) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..plan.rounds {
        let (work, link) = (rig.work_dir()?, Link::start(registry, Profile::REFERENCE)?);
        let image = reference(link.address(), OPTIMIZED);
        let mut node = Node::new(Path::new(rig.lazuli().get_program()), work.path(), "")?;
        let mut run = rig.lazuli();
        run.args(["run", &image, "--cache"]).arg(node.path("cache"));
        rig.sync()?;
        let started = Instant::now();
        let container = Running::until_ready(&mut run, work.path())?;
        alone.push(started.elapsed().as_secs_f64());
        container.finish()?;
        node.kill_all();

        // kubelet makes a pod's sandbox before it pulls.
        let node = new_node(rig, work.path())?;
        let pod = node.pod()?;
        rig.sync()?;
        let started = Instant::now();
        node.pull(&image)?;
        pulls.push(started.elapsed().as_secs_f64());
        pod.start(&image, &[])?.wait_for_line(|line| line == "ready")?;
        starts.push(started.elapsed().as_secs_f64());
    }
    let [alone, pull, start] = [&alone[..], &pulls, &starts].map(summary);
    Ok(format!(
        "{} with a pack, on the reference link\n  lazuli run        {}\n  \
         CRI pull          {}; target: under 1 s\n  CRI pull and run  {}: {:+.2} s; target: +0.5 s\n",
        plan.image,
        alone.1,
        pull.1,
        start.1,
        start.0 - alone.0
    ))
}

/// A registry with `family:N`: the python image, and a layer of each member's own.
pub fn family(rig: &Rig, work: &Path, members: usize, own_bytes: usize) -> Result<Registry> {
    let (registry, layout) =
        (Registry::start(&work.join("registry"))?, Layout::create(work.join("oci")));
    let copy = [
        "copy",
        "--insecure-policy",
        &lazuli_smoke::lab::image("python")?,
        &layout.reference("base"),
    ];
    output(Command::new("skopeo").args(copy))?;
    let base = layout.json(&layout.tagged("base").context("the base is missing")?);
    for member in 0..members {
        let layer = Layer::of([Item::file("own", noise(member as u64, own_bytes))]);
        let (mut manifest, mut config) = (base.clone(), layout.json(&base["config"]));
        config["rootfs"]["diff_ids"]
            .as_array_mut()
            .context("no layers")?
            .push(layer.diff_id.into());
        config["history"] = serde_json::Value::Null;
        manifest["layers"]
            .as_array_mut()
            .context("no layers")?
            .push(layout.put_blob(&layer.media_type, &layer.blob));
        manifest["config"] = layout.put_json("application/vnd.oci.image.config.v1+json", &config);
        let source = layout.tag(
            &member.to_string(),
            layout.put_json("application/vnd.oci.image.manifest.v1+json", &manifest),
        );
        output(rig.lazuli().args([
            "convert",
            &source,
            &format!("{}/family:{member}", registry.address()),
        ]))?;
    }
    Ok(registry)
}

/// Runs `work` for each number below `count`, all at once.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter((0..count).map(|number| scope.spawn(move || work(number))));
        threads.into_iter().map(|thread| thread.join().ok().context("a thread failed")?).collect()
    })
}

fn ranges(rig: &Rig, rounds: u32) -> Result<String> {
    // The root of a user namespace must reach it, and a home folder may be closed.
    let work = tempfile::tempdir()?;
    fs::set_permissions(&work, std::os::unix::fs::PermissionsExt::from_mode(0o711))?;
    let (registry, node) = (family(rig, work.path(), 1, OWN_BYTES)?, new_node(rig, work.path())?);
    let image = format!("{}/family:0", registry.address());
    node.pull(&image)?;
    let time = |is_mapped: bool| {
        let started = Instant::now();
        let script = "python3 -c 'import os; print(os.stat(\"/own\").st_uid)'";
        let first_id = |number: usize| is_mapped.then(|| 100_000 * (number as u32 + 1));
        let owners =
            at_once(RANGES as usize, |number| node.run_in_range(&image, first_id(number), script))?;
        ensure!(owners.iter().all(|owner| owner == "0\n"), "the owners are {owners:?}");
        Ok(started.elapsed().as_secs_f64())
    };
    // The first round fetches what all of them read.
    time(false)?;
    let samples =
        (0..rounds).map(|_| Ok((time(false)?, time(true)?))).collect::<Result<Vec<_>>>()?;
    let (plain, mapped): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
    let (plain, mapped) = (summary(&plain), summary(&mapped));
    Ok(format!(
        "{RANGES} containers at once\n  unmapped          {}\n  in {RANGES} ID ranges   {}: {:.2}x; target: 1.2x\n",
        plain.1,
        mapped.1,
        mapped.0 / plain.0
    ))
}

fn density(rig: &Rig) -> Result<String> {
    let work = rig.work_dir()?;
    let (registry, node) =
        (family(rig, work.path(), IMAGES, OWN_BYTES)?, new_node(rig, work.path())?);
    let link = Link::start(registry.address(), Profile::NEAR)?;
    let images =
        Vec::from_iter((0..IMAGES).map(|member| format!("{}/family:{member}", link.address())));
    let layers = crate::subject::layer_bytes(&format!("docker://{}/family:0", registry.address()))?;
    let pods =
        at_once(IMAGES, |member| Ok(node.pull(&images[member]).and_then(|()| node.pod())?))?;
    let pid = node.daemon_pid().context("the daemon is gone")?;
    let mut report =
        format!("{IMAGES} images that share a base; one has {:.1} MB\n", layers as f64 / 1e6);
    let (mut running, mut fetched) = (0, 0);
    for each in [1, CONTAINERS_PER_IMAGE - 1] {
        let command = ["/bin/sh", "-c", "cat /own >/dev/null && echo ready && exec sleep 1200"];
        let start = |member: usize| {
            pods[member].start(&images[member], &command)?.wait_for_line(|l| l == "ready")
        };
        let started = Instant::now();
        at_once(IMAGES, |member| (0..each).try_for_each(|_| start(member).map(drop)))?;
        let seconds = started.elapsed().as_secs_f64();
        std::thread::sleep(SETTLING);
        let before = Usage::of(pid)?;
        std::thread::sleep(IDLE);
        let (after, status) = (Usage::of(pid)?, format!("/proc/{pid}/status"));
        (running, fetched) = (running + each * IMAGES, fetched + link.take_stats().bytes);
        report += &format!(
            "  {running:3} containers    added in {seconds:.1} s; fetched {:.1} MB; daemon RSS {:.0} MB (peak {:.0}; \
             target: 150), {} threads, {:.2} s of CPU in {IDLE:?} idle\n",
            fetched as f64 / 1e6,
            proc_number(&status, "VmRSS:")? * 1024.0 / 1e6,
            after.peak_rss_bytes / 1e6,
            proc_number(&status, "Threads:")?,
            after.cpu_seconds - before.cpu_seconds,
        );
    }
    std::thread::scope(|scope| pods.into_iter().for_each(|pod| _ = scope.spawn(move || drop(pod))));
    Ok(report)
}
