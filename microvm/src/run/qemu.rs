//! QEMU's command line, and its process.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, PipeReader};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use lazuli_engine::sys::path_of;

use super::{Error, Result, initramfs, unusable};
use crate::sys;

/// On a busy host the timer's ticks come late, and a kernel that checks them at boot panics.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 cryptomgr.notests no_timer_check";
const MAX_LINE_SIZE: u64 = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Accelerator {
    Kvm,
    /// An emulated CPU
    Tcg,
}

/// The guest's hardware and kernel.
#[derive(Debug, Clone, clap::Args)]
#[group(id = "machine", multiple = true, requires = "vm")]
pub struct Machine {
    /// The guest's kernel: Linux 6.4 or later with virtio, EROFS, ext4 and overlayfs
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Load this kernel module first; give them in the order of loading
    #[arg(long = "module", value_name = "FILE")]
    pub modules: Vec<PathBuf>,
    /// Keep the guest's changes on this disk from `lazuli scratch` [default: discard them]
    #[arg(long, value_name = "FILE")]
    pub scratch: Option<PathBuf>,
    /// The guest's memory [default: 2048]
    #[arg(long, value_name = "MIB")]
    pub memory: Option<NonZero<u32>>,
    /// The guest's processors [default: 2]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub cpus: Option<u8>,
    /// How the guest's code runs [default: kvm where it works]
    #[arg(long, value_enum)]
    pub accel: Option<Accelerator>,
    /// Pass an argument to QEMU, for example to add a network
    #[arg(long = "qemu-arg", value_name = "ARG", allow_hyphen_values = true)]
    pub qemu_arguments: Vec<OsString>,
}

/// QEMU dies with the thread that started it.
pub struct Guest {
    qemu: Child,
    console: JoinHandle<String>,
}

/// Without the processor's help, a /dev/kvm such as PVM's accepts an ordinary kernel and then hangs.
fn kvm_works() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

impl Machine {
    /// Files go to QEMU as descriptors, so no name is ever parsed as a list of options.
    pub(super) fn start(
        &self,
        scratch: &File,
        disk: UnixStream,
        port: UnixStream,
    ) -> Result<Guest> {
        let kernel = self.kernel.clone().unwrap_or_default();
        let kernel = File::open(&kernel).map_err(unusable(&kernel))?;
        let (initramfs, start) = initramfs::build(&self.modules)?;
        let memory = self.memory.map_or(2048, NonZero::get);
        let cpus = self.cpus.unwrap_or(2);
        let processor = match self.accel.map_or_else(kvm_works, |given| given == Accelerator::Kvm) {
            true => "-accel kvm -cpu host",
            // Emulated vector and string instructions are slower than the plain code they replace.
            false => "-accel tcg -cpu Westmere,+rdrand",
        };
        let cache = if self.scratch.is_some() { "writeback" } else { "unsafe" };
        // All devices share the first slot, so that a disk of the user's comes after them.
        let arguments = format!(
            "-M q35,memory-backend=ram,sata=off,smbus=off {processor} -smp {cpus} -m {memory}M \
             -object memory-backend-memfd,id=ram,size={memory}M,share=on \
             -nodefaults -no-user-config -display none -serial stdio -no-reboot \
             -kernel {} -initrd {} \
             -chardev socket,id=image,fd={} -device vhost-user-blk-pci,chardev=image,addr=1.0,multifunction=on \
             -drive file={},id=scratch,if=none,format=raw,cache={cache},discard=unmap \
             -device virtio-blk-pci,drive=scratch,addr=1.1 \
             -chardev socket,id=port,fd={} -device virtio-serial-pci,max_ports=2,addr=1.2 \
             -device virtserialport,chardev=port,nr=1",
            path_of(&kernel).display(),
            path_of(&initramfs).display(),
            disk.as_raw_fd(),
            path_of(scratch).display(),
            port.as_raw_fd(),
        );
        let (console, writer) = std::io::pipe()?;
        let mut command = Command::new("qemu-system-x86_64");
        command.args(arguments.split(' ')).arg("-append");
        command.arg(format!("{KERNEL_OPTIONS} {start}"));
        // QEMU gets a process group of its own, because Ctrl-C is for the guest's command.
        command.args(&self.qemu_arguments).process_group(0);
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let inherited =
            [kernel.as_fd(), initramfs.as_fd(), scratch.as_fd(), disk.as_fd(), port.as_fd()];
        let qemu = sys::spawn_with(command, &inherited).map_err(Error::Qemu)?;
        drop((disk, port));
        Ok(Guest { qemu, console: std::thread::spawn(|| last_words(console)) })
    }
}

impl Guest {
    /// Kills QEMU, and returns the line of the console that best says why the guest ended.
    pub fn stop(mut self) -> String {
        _ = self.qemu.kill();
        _ = self.qemu.wait();
        self.console.join().unwrap_or_default()
    }
}

fn last_words(console: PipeReader) -> String {
    let mut console = BufReader::new(console);
    let mut line = Vec::new();
    let mut best = (0, "it ended without a word".to_owned());
    while std::io::Read::take(&mut console, MAX_LINE_SIZE).read_until(b'\n', &mut line).unwrap_or(0)
        > 0
    {
        let text = String::from_utf8_lossy(&line);
        let (rank, text) = match text.trim() {
            own if own.starts_with("lazuli: ") => (2, &own["lazuli: ".len()..]),
            panic if panic.contains("Kernel panic") => (1, panic),
            other => (0, other),
        };
        if rank >= best.0 && !text.is_empty() {
            best = (rank, text.to_owned());
        }
        line.clear();
    }
    best.1
}
