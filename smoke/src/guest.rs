//! A QEMU guest that runs the host's programs on another kernel.
//!
//! It sees the host's files read-only, and has an ext4 disk at [`DISK`]. It has no network, so a
//! registry must run inside it. The CPU is emulated, since few CI machines have KVM.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::lab;

/// Also `$HOME` and `$TMPDIR`.
pub const DISK: &str = "/run/disk";
pub const UNITS: &str = "/run/units";
const DISK_SIZE: u64 = 16 << 30;
const INIT: &str = include_str!("../guest-init.sh");
/// On a busy host the timer's ticks come late, and a kernel that checks them at boot panics.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check";
const SUCCESS: &str = "guest status 0";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernel {
    /// Linux 6.12 with `guest.config`.
    Fscache,
    /// Debian's Linux 6.1, which has no fscache for EROFS.
    Stock,
}

impl Kernel {
    /// The folder with its `vmlinuz`. The first call downloads or builds it.
    pub fn folder(self) -> Result<PathBuf> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels.sh");
        let name = format!("{self:?}").to_lowercase();
        let folder = output(Command::new(script).arg(lab::dir()?).arg(name))?;
        Ok(folder.trim_end().into())
    }
}

/// Its disk lasts from one boot to the next.
#[derive(Debug)]
pub struct Guest {
    kernel: PathBuf,
    work: TempDir,
    /// More arguments for QEMU, such as devices. The guest's memory can be shared with vhost-user.
    pub qemu_arguments: Vec<OsString>,
    /// One by default: several waste much of their time on each other when the host is busy.
    pub processors: u32,
    pub timeout: Duration,
    /// Whether the host's systemd is the first process. It knows only the units in [`UNITS`].
    pub has_systemd: bool,
}

impl Guest {
    pub fn new(kernel: Kernel) -> Result<Self> {
        let (kernel, work) = (kernel.folder()?, tempfile::tempdir()?);
        let disk = work.path().join("disk");
        File::create(&disk)?.set_len(DISK_SIZE)?;
        // Otherwise the guest would spend its first minute on zeroing inode tables.
        let options = ["-q", "-b", "4096", "-m", "0", "-E", "assume_storage_prezeroed=1"];
        output(Command::new("mkfs.ext4").args(options).arg(disk))?;
        Ok(Self {
            kernel,
            work,
            qemu_arguments: Vec::new(),
            processors: 1,
            timeout: Duration::from_secs(1200),
            has_systemd: false,
        })
    }

    /// Boots, runs `command` as root with its arguments and the variables set on it, and then cuts
    /// the power. The console goes to standard error, and is returned if the command succeeds.
    pub fn run(&self, command: &Command) -> Result<String> {
        self.make_initrd(command)?;
        let mut qemu = Command::new("timeout");
        qemu.arg("--foreground").arg(self.timeout.as_secs().to_string());
        qemu.args("qemu-system-x86_64 -M q35,memory-backend=ram -accel tcg -m 2G".split(' '));
        qemu.arg("-smp").arg(self.processors.to_string());
        // Emulated AVX gains nothing.
        qemu.args(["-cpu", "Westmere,+rdrand"]);
        qemu.args(["-object", "memory-backend-memfd,id=ram,size=2G,share=on"]);
        qemu.args("-nodefaults -display none -serial stdio -no-reboot -initrd initrd".split(' '));
        qemu.arg("-kernel").arg(self.kernel.join("vmlinuz"));
        qemu.args(["-append", KERNEL_OPTIONS]);
        let host = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
        // The host does not stop when the guest does, so it need not sync for it.
        let disk = "file=disk,format=raw,if=virtio,cache=unsafe";
        qemu.args(["-virtfs", host, "-drive", disk]).args(&self.qemu_arguments);
        qemu.current_dir(&self.work).stdin(Stdio::null()).stdout(Stdio::piped());

        let mut qemu = qemu.spawn().context("cannot run QEMU")?;
        let mut console = String::new();
        for line in BufReader::new(qemu.stdout.take().context("there is no pipe")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            eprintln!("{line}");
            console += &(line + "\n");
        }
        let status = qemu.wait()?;
        ensure!(console.contains(SUCCESS), "the guest's command failed (QEMU: {status})");
        Ok(console)
    }

    fn make_initrd(&self, command: &Command) -> Result<()> {
        let root = tempfile::tempdir_in(&self.work)?;
        fs::create_dir(root.path().join("bin"))?;
        fs::copy("/bin/busybox", root.path().join("bin/busybox")).context("/bin/busybox")?;
        fs::write(root.path().join("init"), INIT)?;
        fs::set_permissions(root.path().join("init"), fs::Permissions::from_mode(0o755))?;
        fs::write(root.path().join("command"), shell_line(command))?;
        if self.has_systemd {
            fs::write(root.path().join("systemd"), "")?;
        }
        let mut pack = Command::new("sh");
        pack.args([
            "-ec",
            r#"[ ! -d "$0" ] || cp -r "$0" .; find . | cpio -o -H newc --quiet >../initrd"#,
        ]);
        output(pack.arg(self.kernel.join("lib")).current_dir(&root)).map(drop)
    }
}

/// In a guest: ends its run as a success, at once and with nothing synced.
pub fn cut_power() -> ! {
    println!("\n{SUCCESS}");
    // The console is slow.
    std::thread::sleep(Duration::from_millis(100));
    let failure = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    panic!("cannot cut the power: {failure:?}")
}

fn shell_line(command: &Command) -> String {
    let quote = |word: &str| format!("'{}' ", word.replace('\'', r"'\''"));
    let path = std::env::var("PATH").unwrap_or_default();
    let defaults = [format!("PATH={path}"), format!("HOME={DISK}"), format!("TMPDIR={DISK}")];
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some(format!("{}={}", name.display(), value?.display())));
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let words = words.map(|word| Path::new(word).display().to_string());
    let line: String =
        defaults.into_iter().chain(variables).chain(words).map(|word| quote(&word)).collect();
    format!("exec /usr/bin/env -i {line}\n")
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
