//! A private node: Lazuli's daemon, and a containerd that is configured by the shipped snippet.

mod cri;
pub mod rpc;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lazuli_client::Client;
use lazuli_protocol::Status;
use lazuli_smoke::layers::{Item, Layer, Layout, tar};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub use self::cri::{Container, Pod};
pub use self::rpc::Snapshots;

const SNIPPET: &str = include_str!("../../../misc/containerd/lazuli.toml");
const RUNTIME: &str = "runtime_type = \"io.containerd.runc.v2\"\n";
pub const SANDBOX_IMAGE: &str = "localhost/sandbox:latest";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn wait_until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match probe() {
            Some(found) => return Ok(found),
            None => ensure!(start.elapsed() < PATIENCE, "gave up waiting until {what}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// A layer with a shell.
pub fn busybox() -> Result<Layer> {
    let program = Item::file("bin/busybox", fs::read("/bin/busybox")?).mode(0o755);
    Ok(Layer::plain(&tar([Item::dir("bin"), program, Item::symlink("bin/sh", "busybox")])))
}

/// Stops its programs and removes their mounts when dropped. They also die with the thread that started them.
pub struct Node {
    lazuli: PathBuf,
    daemon: Option<Child>,
    containerd: Option<Child>,
    pods: AtomicU32,
    folder: TempDir,
    /// In memory, as /run is.
    sockets: TempDir,
}

impl Node {
    /// Starts the daemon in a new folder under `parent`. `config` continues its `[snapshotter]` table.
    pub fn new(lazuli: &Path, parent: &Path, config: &str) -> Result<Self> {
        let (folder, sockets) = (tempfile::tempdir_in(parent)?, tempfile::tempdir_in("/dev/shm")?);
        // The root of a user namespace must reach its container's bundle.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o711))?;
        let (daemon, containerd, pods) = Default::default();
        let mut node = Self { lazuli: lazuli.into(), daemon, containerd, pods, folder, sockets };
        let (hosts, docker) = (node.path("certs.d"), node.path("config.json"));
        let (socket, images) = (node.socket("snapshotter.sock"), node.socket("images.sock"));
        let containerd = node.path("containerd.sock");
        let text = format!(
            "[registry]\nhosts_dir = {hosts:?}\ndocker_config = {docker:?}\n[snapshotter]\n\
             socket = {socket:?}\nimage_service = {images:?}\ncontainerd = {containerd:?}\n{config}"
        );
        fs::write(node.path("lazuli.toml"), text)?;
        node.start_daemon()?;
        Ok(node)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        self.sockets.path().join(name)
    }

    pub fn daemon_pid(&self) -> Option<u32> {
        self.daemon.as_ref().map(Child::id)
    }

    /// The report of a command such as `status`.
    pub fn report(&self, command: &[&str]) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.lazuli(&[command, &["--json"]].concat())?)?)
    }

    pub fn lazuli(&self, command: &[&str]) -> Result<String> {
        output(Command::new(&self.lazuli).args(command).arg("--cache").arg(self.path("cache")))
    }

    pub fn ctr(&self, arguments: &[&str]) -> Result<String> {
        let mut ctr = Command::new("ctr");
        output(
            ctr.arg("--address")
                .arg(self.path("containerd.sock"))
                .args(["-n", "k8s.io"])
                .args(arguments),
        )
    }

    /// What a script prints in a container of ctr's, whose IDs begin at `first_id` if that is given.
    pub fn run_in_range(&self, image: &str, first_id: Option<u32>, script: &str) -> Result<String> {
        let number = self.pods.fetch_add(1, Ordering::Relaxed);
        let name = format!("c{}-{number}", self.daemon_pid().unwrap_or_default());
        let place = |flag: &str| format!("--{flag}={}", self.path(flag).display());
        let mut arguments =
            vec!["run".into(), "--rm".into(), place("runc-root"), place("fifo-dir")];
        if let Some(id) = first_id {
            arguments.extend(["uidmap", "gidmap"].map(|flag| format!("--{flag}=0:{id}:65536")));
            arguments.push("--remap-labels".into());
        }
        let rest = ["--snapshotter=lazuli", image, &name, "/bin/sh", "-c", script];
        self.ctr(&Vec::from_iter(arguments.iter().map(String::as_str).chain(rest)))
    }

    /// The snapshotter as containerd calls it.
    pub fn snapshotter(&self) -> Snapshots {
        Snapshots { socket: self.socket("snapshotter.sock"), plugin: "lazuli".into() }
    }

    /// The snapshotter as containerd's clients see it.
    pub fn snapshots(&self) -> Snapshots {
        Snapshots { socket: self.path("containerd.sock"), plugin: "lazuli".into() }
    }

    fn spawn(
        &self,
        program: &Path,
        name: &str,
        more: &[&Path],
        is_up: impl Fn(u32) -> bool,
    ) -> Result<Child> {
        let log = self.path(&format!("{name}.log"));
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program).args(more);
        command
            .arg("--config")
            .arg(self.path(&format!("{name}.toml")))
            .env("LAZULI_CACHE", self.path("cache"));
        let file = File::options().create(true).append(true).open(&log)?;
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(file).spawn()?;
        wait_until("it listens", || {
            (is_up(child.id()) || !matches!(child.try_wait(), Ok(None))).then_some(())
        })?;
        ensure!(child.try_wait()?.is_none(), "{name} has ended: {}", fs::read_to_string(log)?);
        Ok(child)
    }

    pub fn start_daemon(&mut self) -> Result<()> {
        let is_up = |pid| self.status().is_some_and(|status| status.pid == pid);
        self.daemon = Some(self.spawn(&self.lazuli, "lazuli", &[Path::new("daemon")], is_up)?);
        // containerd reconnects after a pause.
        let is_back = || self.containerd.is_none() || self.snapshots().list(&[]).is_ok();
        wait_until("containerd has reconnected", || is_back().then_some(()))
    }

    /// Of whichever daemon runs.
    pub fn status(&self) -> Option<Status> {
        Client::connect_if_running(&self.path("cache"))?.status().ok()
    }

    /// Kills the daemon and its keeper, so that all mounts die.
    pub fn kill_all(&mut self) {
        if let Some(Status { pid, keeper, .. }) = self.status() {
            // Either would replace the other.
            for (pid, signal) in
                [(Some(pid), Signal::STOP), (keeper, Signal::KILL), (Some(pid), Signal::KILL)]
            {
                _ = pid
                    .and_then(|pid| Pid::from_raw(pid.cast_signed()))
                    .map(|pid| kill_process(pid, signal));
            }
        }
        self.stop_daemon(Signal::KILL);
    }

    /// Its keeper then starts another, if anything is mounted.
    pub fn stop_daemon(&mut self, signal: Signal) {
        stop(self.daemon.take(), signal);
    }

    /// Starts or restarts it. `edit` may change the shipped snippet.
    pub fn start_containerd(&mut self, edit: impl FnOnce(String) -> String) -> Result<()> {
        stop(self.containerd.take(), Signal::TERM);
        let (root, state, socket) =
            (self.path("root"), self.path("state"), self.path("containerd.sock"));
        let (runc, cni) = (self.path("runc"), self.path("cni"));
        let own = format!(
            "version = 2\nroot = {root:?}\nstate = {state:?}\n\
             disabled_plugins = ['io.containerd.internal.v1.opt']\n\
             [grpc]\naddress = {socket:?}\n\
             [plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = {SANDBOX_IMAGE:?}\n\
             restrict_oom_score_adj = true\ndisable_apparmor = true\ndisable_hugetlb_controller = true\n\
             cni = {{ bin_dir = {cni:?}, conf_dir = {cni:?} }}\n"
        );
        let runtime = format!("{RUNTIME}options = {{ Root = {runc:?} }}\n");
        let snippet = SNIPPET.replace("version = 2\n", "").replace(RUNTIME, &runtime);
        let snippet = snippet.replace("/run/lazuli", &self.sockets.path().display().to_string());
        fs::write(self.path("containerd.toml"), own + &edit(snippet))?;
        self.containerd =
            Some(self.spawn(Path::new("containerd"), "containerd", &[], |_| self.is_cri_ready())?);
        if !self.path("sandbox.tar").exists() {
            self.import_sandbox_image()?;
        }
        Ok(())
    }

    fn import_sandbox_image(&self) -> Result<()> {
        let (layout, archive) = (Layout::create(self.path("sandbox")), self.path("sandbox.tar"));
        // Its own first layer keeps it from sharing a chain with any other image.
        let layers = [Layer::of([Item::file("sandbox", "")]), busybox()?];
        let image = layout.put_image(&layers, |_, config| {
            config["config"]["Cmd"] = serde_json::json!(["/bin/busybox", "sleep", "1200"]);
        });
        layout.tag("latest", image);
        output(Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(&layout.path).arg("."))?;
        let archive = archive.display().to_string();
        self.ctr(&[
            "images",
            "import",
            "--no-unpack",
            "--base-name",
            "localhost/sandbox",
            &archive,
        ])?;
        wait_until("CRI knows the sandbox image", || {
            self.ctr(&["images", "ls", "-q"])
                .ok()
                .filter(|names| names.contains("sha256:"))
                .map(drop)
        })
    }

    /// Below the node's folder, innermost first.
    pub fn mount_points(&self) -> Vec<PathBuf> {
        let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap_or_default();
        let points =
            table.lines().rev().filter_map(|line| line.split(' ').nth(4)).map(PathBuf::from);
        points.filter(|point| point.starts_with(self.folder.path())).collect()
    }

    /// Ends both programs, and removes what a reboot would.
    pub fn power_off(&mut self) {
        stop(self.containerd.take(), Signal::KILL);
        self.kill_all();
        self.mount_points().iter().for_each(|point| _ = unmount(point, UnmountFlags::DETACH));
        _ = fs::remove_file(self.socket("snapshotter.sock.secrets-1"));
    }
}

fn stop(child: Option<Child>, signal: Signal) {
    if let Some(mut child) = child {
        _ = kill_process(Pid::from_child(&child), signal);
        _ = child.wait();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.power_off();
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.path("lazuli.log")).unwrap_or_default());
        }
    }
}
