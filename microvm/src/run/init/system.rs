//! The guest's devices, mounts and loopback interface.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move, mount_remount};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};
use zerocopy::IntoBytes;

use super::{Error, MODULE_PREFIX, Result};

/// Drivers find their devices in the background.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(10);
/// This flag lets the kernel unpack a compressed module.
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
const MAX_OPEN_FILES: u64 = 1 << 20;

fn mount(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> io::Result<()> {
    fs::create_dir_all(target)?;
    rustix::mount::mount(source, target, kind, flags, options).map_err(|error| match error {
        Errno::NODEV => io::Error::other(format!("the kernel has no {kind}")),
        other => other.into(),
    })
}

fn wait_for<T>(mut find: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match find() {
            None if start.elapsed() < DEVICE_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(2))
            }
            found => return found,
        }
    }
}

/// Loads the modules, and opens the serial port to the host.
pub fn open_port() -> Result<OwnedFd> {
    let modules =
        (0..).map_while(|position| File::open(format!("/{MODULE_PREFIX}{position}")).ok());
    for (module, place) in modules.zip(1..) {
        let load = |flags| rustix::system::finit_module(&module, c"", flags);
        load(0)
            .or_else(|error| load(MODULE_INIT_COMPRESSED_FILE).map_err(|_| error))
            .map_err(|error| Error::Module(place, error.into()))?;
    }
    mount("dev", "/dev", "devtmpfs", MountFlags::empty(), c"")
        .map_err(|e| Error::Mount("/dev", e))?;
    let open = || {
        let names = fs::read_dir("/dev")
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        let name = names.filter(|name| name.starts_with("vport") && name.ends_with("p1")).min()?;
        File::options().read(true).write(true).open(Path::new("/dev").join(name)).ok()
    };
    Ok(wait_for(open).ok_or(Error::Device("serial port", "virtio_pci and virtio_console"))?.into())
}

/// Makes the overlay this process's root, and returns the scratch disk's top folder.
pub fn enter_image() -> Result<File> {
    let plain = MountFlags::empty();
    wait_for(|| fs::metadata("/dev/vdb").ok()).ok_or(Error::Device("disk", "virtio_blk"))?;
    mount("/dev/vda", "/image", "erofs", MountFlags::RDONLY, c"")
        .map_err(|e| Error::Mount("the image, which needs Linux 6.4 or later", e))?;
    mount("/dev/vdb", "/scratch", "ext4", MountFlags::NOATIME, c"")
        .map_err(|e| Error::Mount("the scratch disk, which `lazuli scratch` makes", e))?;
    let scratch = File::open("/scratch")?;
    // The overlay's root takes its attributes from `upper`, which knows no image until its first use.
    if fs::read_dir("/scratch/work").is_ok_and(|mut work| work.next().is_none()) {
        let root = fs::metadata("/image")?;
        chown("/scratch/upper", Some(root.uid()), Some(root.gid()))?;
        fs::set_permissions("/scratch/upper", root.permissions())?;
    }
    let layers = c"lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work";
    mount("overlay", "/new", "overlay", plain, layers)
        .map_err(|e| Error::Mount("the overlay", e))?;
    std::env::set_current_dir("/new")?;
    mount_move(".", "/").and_then(|()| rustix::process::chroot(".")).map_err(io::Error::from)?;

    for (target, kind, options) in [
        ("/proc", "proc", c""),
        ("/sys", "sysfs", c""),
        ("/dev", "devtmpfs", c""),
        ("/dev/pts", "devpts", c"ptmxmode=0666"),
        ("/dev/shm", "tmpfs", c""),
    ] {
        mount(kind, target, kind, MountFlags::NOSUID, options)
            .map_err(|e| Error::Mount(target, e))?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), Path::new("/dev").join(name))?;
    }
    let limit = Some(MAX_OPEN_FILES);
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    // A kernel without a network has no loopback either.
    _ = raise_loopback();
    Ok(scratch)
}

fn raise_loopback() -> rustix::io::Result<usize> {
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let len = 32u32;
    let loopback = 1;
    let up = libc::IFF_UP as u32;
    let kind = [libc::RTM_NEWLINK, libc::NLM_F_REQUEST as u16];
    // An nlmsghdr, and an ifinfomsg.
    let body = [0, 0, 0, loopback, up, up];
    let request = [len.as_bytes(), kind.as_bytes(), body.as_bytes()];
    rustix::io::write(socket, &request.concat())
}

/// Leaves the scratch disk clean, or at least with everything in its journal.
pub fn close(scratch: &File) -> io::Result<()> {
    rustix::fs::syncfs(scratch)?;
    rustix::process::fchdir(scratch)?;
    _ = mount_remount(".", MountFlags::RDONLY, "");
    Ok(())
}
