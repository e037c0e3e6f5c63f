//! Shows a file as a block device, for kernels whose EROFS cannot read files (before 6.12).

use std::fs::File;
use std::io;

use lazuli_rafs::layout::BLOCK_SIZE;

use crate::sys;

const READ_ONLY: u32 = 1;
/// The device lets go of the file when its last user closes it.
const AUTOCLEAR: u32 = 4;
/// Without direct I/O, the driver reads one page at a time.
const DIRECT_IO: u32 = 16;
/// Other programs may take a free device first.
const ATTEMPTS: usize = 1000;

/// Returns a read-only loop device of `file`, which goes away with its last user.
pub fn attach(file: &File) -> io::Result<File> {
    let attach = || {
        let control = File::options().read(true).write(true).open("/dev/loop-control")?;
        for _ in 0..ATTEMPTS {
            let device = File::open(format!("/dev/loop{}", sys::free_loop_device(&control)?))?;
            match sys::configure_loop_device(
                &device,
                file,
                BLOCK_SIZE as u32,
                READ_ONLY | AUTOCLEAR | DIRECT_IO,
            ) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                other => return other.map(|()| device),
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    };
    attach().map_err(|error: io::Error| {
        io::Error::new(error.kind(), format!("cannot set up a loop device: {error}"))
    })
}
