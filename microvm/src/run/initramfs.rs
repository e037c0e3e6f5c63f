//! The guest's initramfs: this program and the libraries that it has loaded, so the host needs no other.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Result, init, unusable};

const OWN_FILE: &str = "/proc/self/exe";

/// Returns the archive, and the end of the kernel's command line, which starts it.
pub fn build(modules: &[PathBuf]) -> Result<(File, String)> {
    let archive =
        File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    let add = |name: &str, path: &Path, limit: u64| {
        let copy = || {
            let file = File::open(path)?;
            let size = file.metadata()?.len().min(limit).try_into().map_err(io::Error::other)?;
            let mut entry =
                NewcBuilder::new(name).mode(libc::S_IFREG | 0o755).write(&archive, size);
            io::copy(&mut file.take(limit), &mut entry)?;
            entry.finish().map(drop)
        };
        copy().map_err(unusable(path))
    };
    let own_path = fs::read_link(OWN_FILE)?;
    let mut loader = None;
    let mut libraries = Vec::new();
    for (position, (path, mapped)) in mapped_files()?.into_iter().enumerate() {
        let name = format!("/library{position}");
        if path == own_path {
            add("lazuli", Path::new(OWN_FILE), mapped)?;
        } else if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-")) {
            add(&name[1..], &path, mapped)?;
            loader = Some(name);
        } else {
            add(&name[1..], &path, mapped)?;
            libraries.push(name);
        }
    }
    for (position, module) in modules.iter().enumerate() {
        add(&format!("{}{position}", init::MODULE_PREFIX), module, u64::MAX)?;
    }
    cpio::newc::trailer(&archive)?;
    let start = match loader {
        Some(loader) => format!("LD_PRELOAD={} rdinit={loader} -- /lazuli", libraries.join(":")),
        None => "rdinit=/lazuli --".into(),
    };
    Ok((archive, format!("{start} {}", init::COMMAND)))
}

/// The files that hold this process's code, each with the end of what is mapped. Symbols lie behind it.
fn mapped_files() -> io::Result<BTreeMap<PathBuf, u64>> {
    let maps = fs::read("/proc/self/maps")?;
    let parse = |line: &[u8]| {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let mut fields = str::from_utf8(fields).ok()?.split(' ');
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.next()?.split_once('-')?;
        let is_code = fields.next()?.contains('x');
        let offset = number(fields.next()?)?;
        Some((
            PathBuf::from(OsStr::from_bytes(path)),
            offset + number(end)? - number(start)?,
            is_code,
        ))
    };
    let mappings: Vec<_> = maps.split(|&byte| byte == b'\n').filter_map(parse).collect();
    let code = mappings.iter().filter(|(_, _, is_code)| *is_code);
    let end = |file: &PathBuf| mappings.iter().filter(|(path, ..)| path == file).map(|m| m.1).max();
    Ok(code.filter_map(|(path, ..)| Some((path.clone(), end(path)?))).collect())
}
