//! Runs the binary as a user would, each test with a cache and a daemon of its own.
#![allow(dead_code, reason = "each test program uses a part")]
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

pub mod prepared;
pub mod vm;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use lazuli_smoke::layers::{Item, Layer, Layout};
use lazuli_smoke::link::{Link, Profile};
use lazuli_smoke::registry::Registry;
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = match option_env!("LAZULI_TEST_BINARY") {
    Some(given) => given,
    None => env!("CARGO_BIN_EXE_lazuli"),
};
/// Those that every kernel has.
pub const TRANSPORTS: [&str; 2] = ["erofs", "fuse"];
/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Set in a guest, to what it is to do.
pub const GUEST: &str = "LAZULI_TEST_GUEST";

/// The transports to test on this kernel.
pub fn transports() -> &'static [&'static str] {
    match std::env::var(GUEST).as_deref() {
        Ok("fscache") => &["fscache", "erofs", "fuse"],
        _ => &TRANSPORTS,
    }
}

pub fn signal(name: &str, pid: &Value) {
    use rustix::process::{Pid, Signal, kill_process};
    let signal = match name {
        "TERM" => Signal::TERM,
        "KILL" => Signal::KILL,
        "STOP" => Signal::STOP,
        "CONT" => Signal::CONT,
        other => panic!("there is no signal {other}"),
    };
    // It may have left by itself.
    _ = kill_process(Pid::from_raw(pid.as_i64().unwrap() as i32).unwrap(), signal);
}

/// A machine with an empty cache. Dropping it stops its daemon.
pub struct Node {
    pub folder: TempDir,
    pub cache: PathBuf,
}

/// Unmounts when dropped.
pub struct Mounted<'a> {
    pub node: &'a Node,
    pub path: PathBuf,
}

/// A real registry behind a link that counts and can misbehave.
pub struct Remote {
    pub link: Link,
    pub registry: Registry,
    folder: TempDir,
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn is_mounted(path: &Path) -> bool {
    std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&format!(" {} ", text(path)))
}

impl Node {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { cache: folder.path().join("cache"), folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn new_folder(&self) -> PathBuf {
        tempfile::tempdir_in(&self.folder).unwrap().keep()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", "--kill-after=5", &PATIENCE.as_secs().to_string(), BINARY])
            .args(args);
        command.env("LAZULI_CACHE", &self.cache).env("DOCKER_CONFIG", self.folder.path());
        command
    }

    pub fn output(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    /// Standard output of a command that must succeed.
    pub fn ok(&self, args: &[&str]) -> String {
        let output = self.output(args);
        assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, args: &[&str]) -> Value {
        let (command, rest) = args.split_at(if args[0] == "cache" { 2 } else { 1 });
        serde_json::from_str(&self.ok(&[command, &["--json"], rest].concat())).unwrap()
    }

    /// The one line that a command must fail with.
    pub fn fails(&self, args: &[&str]) -> String {
        let output = self.output(args);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (output.status.code(), message.lines().count()),
            (Some(1), 1),
            "{args:?}: {message}"
        );
        message
    }

    /// Converts these layers into an OCI layout, and returns the image's name.
    pub fn image(&self, layers: &[Layer]) -> String {
        let image = format!("oci:{}:rafs", text(&self.new_folder()));
        self.ok(&[
            "convert",
            &Layout::create(self.new_folder()).add_image("source", layers),
            &image,
        ]);
        image
    }

    pub fn mount(&self, image: &str, flags: &[&str]) -> Mounted<'_> {
        let path = self.new_folder();
        self.ok(&[&["mount", image, text(&path)], flags].concat());
        Mounted { node: self, path }
    }

    /// Starts `lazuli daemon`, and returns once it serves.
    pub fn foreground(&self, flags: &[&str]) -> std::process::Child {
        let mut command = Command::new(BINARY);
        let mut daemon =
            command.arg("daemon").args(flags).env("LAZULI_CACHE", &self.cache).spawn().unwrap();
        wait_until("it serves", || {
            assert_eq!(daemon.try_wait().unwrap(), None);
            let client = lazuli_client::Client::connect_if_running(&self.cache);
            client.is_some_and(|mut client| client.status().unwrap().pid == daemon.id())
        });
        daemon
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.cache.join("daemon.log")).unwrap()
    }

    pub fn has_daemon(&self) -> bool {
        std::fs::File::open(&self.cache).is_ok_and(|folder| folder.try_lock().is_err())
    }

    /// Sends the daemon `TERM`, or it and its keeper `KILL`, and waits until they are gone.
    pub fn stop_daemon(&self, name: &str) {
        if !self.has_daemon() {
            return;
        }
        let status = self.json(&["status"]);
        let (daemon, keeper) = (&status["pid"], &status["keeper"]);
        if name == "KILL" && !keeper.is_null() {
            // Either would replace the other.
            signal("STOP", daemon);
            signal("KILL", keeper);
        }
        signal(name, daemon);
        wait_until("the daemon is gone", || !self.has_daemon());
        if !keeper.is_null() {
            let is_busy = |error: std::io::Error| error.kind() == std::io::ErrorKind::ResourceBusy;
            let is_ours = self.cache.join("fscache/cache").exists();
            wait_until("the device is free", || {
                !is_ours || !std::fs::File::open("/dev/cachefiles").is_err_and(is_busy)
            });
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop_daemon("KILL");
    }
}

impl Mounted<'_> {
    pub fn read(&self, name: &str) -> std::io::Result<Vec<u8>> {
        std::fs::read(self.path.join(name))
    }

    pub fn status(&self) -> Value {
        let status = self.node.json(&["status"]);
        status["mounts"]
            .as_array()
            .unwrap()
            .iter()
            .find(|mount| mount["path"] == text(&self.path))
            .unwrap()
            .clone()
    }
}

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        // A child that another test is just starting holds this process's open files for a moment.
        wait_until("the mount is gone", || {
            self.node.output(&["umount", text(&self.path)]).status.success()
                || !is_mounted(&self.path)
        });
    }
}

impl Remote {
    pub fn new(profile: Profile) -> Self {
        Self::in_folder(tempfile::tempdir().unwrap(), profile)
    }

    /// Serves what a registry stored in `storage`, which may be read-only.
    pub fn serving(storage: &Path, profile: Profile) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(storage.join("docker"), folder.path().join("docker")).unwrap();
        Self::in_folder(folder, profile)
    }

    fn in_folder(folder: TempDir, profile: Profile) -> Self {
        let registry = Registry::start(folder.path()).unwrap();
        Self { link: Link::start(registry.address(), profile).unwrap(), registry, folder }
    }

    /// The name of an image as seen through the link.
    pub fn name(&self, image: &str) -> String {
        format!("{}/{image}", self.link.address())
    }

    /// Converts `source` to `image`, and returns the report on it. The link sees none of that.
    pub fn convert(&self, source: &str, image: &str) -> Value {
        Node::new().json(&["convert", source, &format!("{}/{image}", self.registry.address())])["images"][0].take()
    }

    pub fn push(&self, image: &str, layers: &[Layer]) -> Value {
        let layout = Layout::create(tempfile::tempdir_in(&self.folder).unwrap().keep());
        self.convert(&layout.add_image("source", layers), image)
    }

    /// Flips one bit of a blob in the registry's storage. Doing it again repairs the blob.
    pub fn flip(&self, digest: &Value, offset: usize) {
        flip(&self.registry, digest, offset);
    }

    /// The ranges of one blob that were asked for since the last call.
    pub fn ranges(&self, digest: &Value) -> Vec<std::ops::Range<u64>> {
        let requests = self.link.take_requests().into_iter();
        requests
            .filter(|request| request.path.ends_with(digest.as_str().unwrap()))
            .filter_map(|request| request.range)
            .collect()
    }
}

fn flip(registry: &Registry, digest: &Value, offset: usize) {
    let path = registry.blob_path(digest.as_str().unwrap());
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[offset] ^= 1;
    std::fs::write(path, bytes).unwrap();
}

/// The layout of an image that [`Node::image`] made.
pub fn layout_of(image: &str) -> Layout {
    Layout { path: image.split(':').nth(1).unwrap().into() }
}

/// Tags a copy of such an image whose manifest `edit` has changed, and returns its name.
pub fn with_manifest(image: &str, edit: impl FnOnce(&Layout, &mut Value)) -> String {
    let layout = layout_of(image);
    let mut manifest = layout.json(&layout.tagged(image.rsplit(':').next().unwrap()).unwrap());
    edit(&layout, &mut manifest);
    let descriptor = layout.put_json(manifest["mediaType"].as_str().unwrap(), &manifest);
    let tag = descriptor["digest"].as_str().unwrap()[7..].to_owned();
    layout.tag(&tag, descriptor)
}

/// The same for a bootstrap. Every digest above it is right.
pub fn with_bootstrap(image: &str, edit: impl FnOnce(&mut Vec<u8>)) -> String {
    with_manifest(image, |layout, manifest| {
        let layer = manifest["layers"].as_array_mut().unwrap().last_mut().unwrap();
        let mut unpack = Command::new("tar");
        let mut bootstrap =
            unpack.arg("-xzOf").arg(layout.blob_path(layer)).output().unwrap().stdout;
        edit(&mut bootstrap);
        let stored =
            layout.put_blob("", &Layer::of([Item::file("image/image.boot", bootstrap)]).blob);
        (layer["digest"], layer["size"]) = (stored["digest"].clone(), stored["size"].clone());
    })
}

/// The content of a forged pack: `len` times this byte.
pub fn all(byte: u8, len: usize) -> impl Fn(u64, u64, &mut [u8]) -> std::io::Result<()> {
    move |_, _, buffer| {
        buffer[..len].fill(byte);
        Ok(())
    }
}

/// Runs this test program in a guest. /dev/cachefiles opens once on a machine, so tests take turns.
/// An emulated CPU is slow, so `LAZULI_GUEST_BINARY` may name an optimized binary for it.
pub fn run_in_guest(guest: &lazuli_smoke::guest::Guest, task: &str, arguments: &[&str]) {
    let mut tests = Command::new("sh");
    let script =
        r#"[ -z "$LAZULI_GUEST_BINARY" ] || mount --bind "$LAZULI_GUEST_BINARY" "$0"; exec "$@""#;
    tests.args(["-ec", script, BINARY]).arg(std::env::current_exe().unwrap());
    tests.envs(std::env::vars().filter(|(name, _)| name.starts_with("LAZULI_"))).env(GUEST, task);
    tests.args(["--test-threads=1", "--nocapture", "--color=never"]).args(arguments);
    let more = std::env::var("LAZULI_GUEST_ARGS").unwrap_or_default();
    guest.run(tests.args(more.split_whitespace())).unwrap();
}

/// The pid of the newest child with this name.
pub fn child_of(parent: u32, name: &str) -> Value {
    vm::stdout(Command::new("pgrep").args(["-n", "-x", "-P", &parent.to_string(), name]))
        .parse()
        .unwrap()
}
