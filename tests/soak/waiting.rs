//! Reads that wait through an outage, and readers that are killed meanwhile.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use lazuli_smoke::guest::{Guest, Kernel};
use lazuli_smoke::layers::{Item, Layer, noise, read_mapped, tar};
use lazuli_smoke::link::{Fault, Link, Profile};
use lazuli_smoke::vhost::Driver;
use tempfile::TempDir;

use crate::common::vm::{busybox, stdout};
use crate::common::{BINARY, Node, Remote, is_mounted, signal, text, wait_until};
use crate::restarts::is_done_in;
use crate::times;

const SIZE: usize = 2 << 20;
const LAZY: [&str; 2] = ["--prefetch", "none"];
/// The daemon looks for abandoned reads each second.
const SEVERAL_SCANS: Duration = Duration::from_secs(3);

/// The script reads its own program first, so that only `/data` is missing during the outage.
const WAIT_AND_READ: &str =
    "/busybox cat /busybox >/dev/null; echo up; read line; /busybox cat /data";

/// Maps `/data`, says so, waits for a line, and then prints the sum of its bytes.
const MAPPER: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
int main(void) {
    int file = open("/data", O_RDONLY);
    long size = lseek(file, 0, SEEK_END), sum = 0;
    unsigned char *data = mmap(0, size, PROT_READ, MAP_PRIVATE, file, 0);
    puts("up");
    fflush(stdout);
    getchar();
    while (size--) sum += data[size];
    printf("%ld\n", sum);
}"#;

/// A node, and the way in which it mounts.
struct Setup {
    node: Node,
    flags: Vec<&'static str>,
    _memory: Option<TempDir>,
}

impl Setup {
    /// `way` is a transport, `loop` for EROFS on loop devices, or `record` for FUSE without
    /// read-ahead, where a reader waits for its own request and not for a page.
    fn new(way: &'static str) -> Self {
        let mut node = Node::new();
        let memory = (way == "loop").then(|| tempfile::tempdir_in("/dev/shm").unwrap());
        if let Some(memory) = &memory {
            node.cache = memory.path().into();
        }
        let flags = match way {
            "loop" => vec!["--transport", "erofs"],
            "record" => vec!["--record"],
            transport => vec!["--transport", transport],
        };
        Self { node, flags: [&flags[..], &LAZY].concat(), _memory: memory }
    }

    /// Starts a container, and returns once it has printed "up".
    fn run(&self, image: &str, command: &[&str]) -> Child {
        let mut run = Command::new(BINARY);
        run.args(["run", image]).args(&self.flags).arg("--").args(command);
        wait_until_up(run.env("LAZULI_CACHE", &self.node.cache))
    }

    fn wait_until_the_daemon_leaves(&self) {
        wait_until("nothing keeps the daemon", || !self.node.has_daemon());
    }
}

fn wait_until_up(command: &mut Command) -> Child {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "up\n", "{command:?}");
    child
}

fn data() -> Vec<u8> {
    noise(1, SIZE)
}

/// Pushes `files` and `/data` in layers of their own.
fn push(remote: &Remote, files: impl IntoIterator<Item = Item>) -> String {
    let layers = [tar(files), tar([Item::file("data", data())])].map(|tar| Layer::plain(&tar));
    remote.push("a:1", &layers);
    remote.name("a:1")
}

/// Cuts the link, calls `begin`, and returns once a read has run into the outage.
fn during_outage<T>(link: &Link, begin: impl FnOnce() -> T) -> T {
    link.set_fault(|_| Some(Fault::Status(503)));
    link.take_requests();
    let begun = begin();
    wait_until("a read waits", || link.take_requests().iter().any(|asked| asked.range.is_some()));
    begun
}

fn go_on(container: &mut Child) {
    container.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
}

/// Returns the exit code as a shell gives it.
fn end_with(name: &str, child: &mut Child) -> i32 {
    signal(name, &child.id().into());
    wait_until("the process has ended", || child.try_wait().unwrap().is_some());
    let status = child.wait().unwrap();
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap()
}

fn is_blocked(child: &Child) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap().contains(") D ")
}

fn start_reader(file: &Path) -> Child {
    Command::new("cat").arg(file).stdout(Stdio::null()).spawn().unwrap()
}

#[test]
fn a_container_with_a_mapped_file_outlives_an_outage_and_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mapper.c"), MAPPER).unwrap();
    stdout(Command::new("cc").args(["-static", "-o", "mapper", "mapper.c"]).current_dir(&folder));
    let program = std::fs::read(folder.path().join("mapper")).unwrap();
    let sum: u64 = data().into_iter().map(u64::from).sum();

    let outlive = |way| {
        let remote = Remote::new(Profile::UNLIMITED);
        let image = push(&remote, [Item::file("mapper", &program).mode(0o755)]);
        let setup = Setup::new(way);
        let mut survivor = setup.run(&image, &["/mapper"]);
        let mut victim = setup.run(&image, &["/mapper"]);
        during_outage(&remote.link, || [&mut survivor, &mut victim].map(go_on));
        signal("KILL", &setup.node.json(&["status"])["pid"]);
        assert_eq!(end_with("TERM", &mut victim), 143, "{way}");

        std::thread::sleep(Duration::from_secs(times(600, 4) as u64));
        assert_eq!(survivor.try_wait().unwrap(), None, "{way}");
        remote.link.clear_fault();
        let output = survivor.wait_with_output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{sum}\n"), "{way}");
        assert!(output.status.success(), "{way}");
    };
    std::thread::scope(|scope| {
        for way in ["erofs", "loop", "fuse"] {
            scope.spawn(move || outlive(way));
        }
    });
}

fn a_waiting_container_ends(way: &'static str) {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [busybox()]);
    let setup = Setup::new(way);
    for (name, code) in [("TERM", 143), ("KILL", 137)] {
        let mut container = setup.run(&image, &["/busybox", "sh", "-c", WAIT_AND_READ]);
        during_outage(&remote.link, || go_on(&mut container));
        assert_eq!(end_with(name, &mut container), code, "{way}");
        setup.wait_until_the_daemon_leaves();
        remote.link.clear_fault();
    }
}

fn a_waiting_reader_dies_alone(way: &'static str) {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [Item::file("other", noise(2, SIZE))]);
    let setup = Setup::new(way);
    let mount = setup.node.mount(&image, &setup.flags);
    let file = mount.path.join("data");
    let mut victim = during_outage(&remote.link, || start_reader(&file));
    std::thread::scope(|scope| {
        // These two wait for the page that the victim has asked for.
        let reading = scope.spawn(|| std::fs::read(&file).unwrap());
        let mapping = scope.spawn(|| read_mapped(&file));
        std::thread::sleep(Duration::from_millis(300));
        assert_eq!(end_with("KILL", &mut victim), 137, "{way}");

        // The unmount of another mount must cost this one no read.
        let other = setup.node.mount(&image, &setup.flags);
        let mut victim = start_reader(&other.path.join("other"));
        std::thread::sleep(SEVERAL_SCANS);
        assert_eq!(end_with("TERM", &mut victim), 143, "{way}");
        let path = other.path.clone();
        drop(other);
        assert!(!is_mounted(&path) && !reading.is_finished() && !mapping.is_finished(), "{way}");

        remote.link.clear_fault();
        assert!(reading.join().unwrap() == data() && mapping.join().unwrap() == data(), "{way}");
    });
}

fn kill_those_that_wait(ways: &[&'static str]) {
    std::thread::scope(|scope| {
        for &way in ways {
            scope.spawn(move || {
                a_waiting_container_ends(way);
                a_waiting_reader_dies_alone(way);
            });
        }
    });
}

#[test]
fn those_that_wait_can_be_killed() {
    kill_those_that_wait(&["erofs", "loop", "fuse", "record"]);
}

/// A loop device takes 128 requests, and whoever comes after them waits uninterruptibly.
#[test]
fn more_readers_than_a_loop_device_takes_can_be_killed() {
    const READERS: u64 = 300;
    const FILE_SIZE: usize = 16 << 10;
    let remote = Remote::new(Profile::UNLIMITED);
    let files = (0..READERS).map(|seed| Item::file(seed.to_string(), noise(seed, FILE_SIZE)));
    let image = push(&remote, files);
    let setup = Setup::new("loop");
    let mount = setup.node.mount(&image, &setup.flags);
    let file = |seed: u64| mount.path.join(seed.to_string());
    std::thread::scope(|scope| {
        let survivor = during_outage(&remote.link, || scope.spawn(|| read_mapped(&file(0))));
        let mut victims = Vec::from_iter((1..READERS).map(|seed| start_reader(&file(seed))));
        wait_until("all readers wait", || victims.iter().all(is_blocked));
        victims.iter_mut().for_each(|victim| victim.kill().unwrap());
        assert!(victims.iter_mut().all(|victim| end_with("KILL", victim) == 137));
        assert!(!survivor.is_finished());
        remote.link.clear_fault();
        assert!(survivor.join().unwrap() == noise(0, FILE_SIZE));
    });
    assert!((0..READERS).all(|seed| std::fs::read(file(seed)).unwrap() == noise(seed, FILE_SIZE)));
}

/// Its EROFS always reads loop devices.
#[test]
fn killing_with_debians_kernel() {
    if !is_done_in(|| Guest::new(Kernel::Stock).unwrap(), "killing_with_debians_kernel") {
        kill_those_that_wait(&["erofs"]);
    }
}

#[test]
fn a_microvm_that_waits_ends_on_a_signal() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [busybox()]);
    let node = Node::new();
    let mut run = node.vm(&image, &LAZY, WAIT_AND_READ);
    let mut guest = wait_until_up(&mut run);
    during_outage(&remote.link, || go_on(&mut guest));
    assert_eq!(end_with("TERM", &mut guest), 143);
    wait_until("nothing keeps the daemon", || !node.has_daemon());
}

#[test]
fn killing_and_hedging_with_fscache() {
    if is_done_in(|| Guest::new(Kernel::Fscache).unwrap(), "killing_and_hedging_with_fscache") {
        return;
    }
    kill_those_that_wait(&["fscache"]);

    // Both images have the blob, and the kernel does not say which of them is read.
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [Item::file("other", "x")]);
    let dead = Link::start(remote.registry.address(), Profile::UNLIMITED).unwrap();
    let setup = Setup::new("fscache");
    let older = setup.node.mount(&image, &setup.flags);
    let _newer = setup.node.mount(&format!("{}/a:1", dead.address()), &setup.flags);
    dead.set_fault(|_| Some(Fault::Stall { after: 0 }));
    assert!(older.read("data").unwrap() == data());
}

#[test]
fn a_container_that_waits_for_its_program_ends_on_a_signal() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [busybox()]);
    let setup = Setup::new("erofs");
    let _keeps_it_open = setup.node.mount(&image, &setup.flags);
    let mut run = Command::new(BINARY);
    run.args(["run", &image]).args(&setup.flags).args(["--", "/busybox", "true"]);
    run.env("LAZULI_CACHE", &setup.node.cache);
    // Only the blobs' data is out of reach.
    remote.link.set_fault(|request| request.range.as_ref().map(|_| Fault::Status(503)));
    remote.link.take_requests();
    let mut container = run.spawn().unwrap();
    wait_until("it waits", || remote.link.take_requests().iter().any(|r| r.range.is_some()));
    assert_eq!(end_with("TERM", &mut container), 143);
}

#[test]
fn a_reader_of_a_lazy_disk_can_be_killed() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [Item::file("other", "x")]);
    let node = Node::new();
    let disk = node.path("disk");
    node.ok(&[&["disk", &image, text(&disk)], &LAZY[..]].concat());
    let mut reader = during_outage(&remote.link, || start_reader(&disk));
    assert_eq!(end_with("KILL", &mut reader), 137);
    node.ok(&["umount", text(&disk)]);
    wait_until("nothing keeps the daemon", || !node.has_daemon());
}

#[test]
fn a_vmm_stops_and_resumes_a_queue_whose_read_waits() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [Item::file("other", "x")]);
    for has_inflight_region in [true, false] {
        remote.link.clear_fault();
        let node = Node::new();
        let mut blk = node.blk_with(&image, "disk.sock", &LAZY);
        let mut driver = Driver::connect_with(&blk.socket, 1, has_inflight_region).unwrap();
        let raw = Node::new();
        raw.ok(&["disk", &image, text(&raw.path("raw")), "--format", "raw"]);
        let disk = std::fs::read(raw.path("raw")).unwrap();
        let start = disk.chunks(4096).position(|page| page == &data()[..4096]).unwrap() * 4096;
        let ask = |driver: &mut Driver, offset: usize| {
            driver.queues[0].offer_read(0, (start + offset) as u64, 4096).unwrap();
            driver.queues[0].announce().unwrap();
        };

        during_outage(&remote.link, || ask(&mut driver, 0));
        driver.pause_and_resume().unwrap();
        signal("KILL", &node.json(&["status"])["pid"]);
        remote.link.clear_fault();
        assert_eq!(driver.queues[0].wait().unwrap(), (0, 0));
        assert!(driver.queues[0].buffer(0, 4096).unwrap() == data()[..4096]);

        during_outage(&remote.link, || ask(&mut driver, SIZE - 4096));
        assert_eq!(driver.queues[0].answered().unwrap(), None);
        assert_eq!(end_with("TERM", &mut blk.process), 0);
        wait_until("nothing keeps the daemon", || !node.has_daemon());
    }
}

#[test]
fn a_reader_that_retries_does_not_flood_the_log() {
    let remote = Remote::new(Profile::UNLIMITED);
    let image = push(&remote, [Item::file("other", "x")]);
    let node = Node::new();
    let mount = node.mount(&image, &["--prefetch", "none"]);
    remote.link.set_fault(|_| Some(Fault::Status(404)));
    assert!((0..20).all(|_| mount.read("data").is_err()));
    drop(mount);
    wait_until("the rest is counted", || node.log().contains("more reads failed"));
    let log = node.log();
    assert_eq!(log.matches("a read failed").count(), 5, "{log}");
    let before_count = log.split_once(" more reads failed").unwrap().0;
    assert!(before_count.rsplit(' ').next().unwrap().parse::<u32>().unwrap() >= 15, "{log}");
}
