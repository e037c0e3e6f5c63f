//! The kernel's table of mounts. Reading it touches none of them.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Mount;

/// One line of a mountinfo file.
#[derive(Debug)]
pub struct MountEntry {
    pub device: String,
    escaped_path: Vec<u8>,
    pub filesystem: String,
}

/// Lists the mounts that the calling thread sees, in the order of mounting.
pub fn read() -> io::Result<Vec<MountEntry>> {
    of_thread("/proc/thread-self".as_ref())
}

/// As [`read`], for the thread with this folder in /proc.
pub fn of_thread(folder: &Path) -> io::Result<Vec<MountEntry>> {
    let parse = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let device = String::from_utf8_lossy(fields.nth(2)?).into_owned();
        let escaped_path = fields.nth(1)?.to_vec();
        let filesystem =
            String::from_utf8_lossy(fields.skip_while(|field| field != b"-").nth(1)?).into_owned();
        Some(MountEntry { device, escaped_path, filesystem })
    };
    Ok(std::fs::read(folder.join("mountinfo"))?
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

/// The topmost mount at a canonical path.
pub fn at(path: &Path) -> io::Result<Option<MountEntry>> {
    Ok(read()?.into_iter().rfind(|entry| entry.is_at(path)))
}

impl MountEntry {
    fn is_at(&self, path: &Path) -> bool {
        let escape = |&byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![byte],
        };
        path.as_os_str().as_bytes().iter().flat_map(escape).eq(self.escaped_path.iter().copied())
    }

    /// Whether this is that very mount, and not a later one at its path.
    pub fn is(&self, mount: &Mount) -> bool {
        self.device == mount.device && self.is_at(&mount.path)
    }
}
