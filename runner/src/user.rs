//! Turns `USER[:GROUP]` into numbers, with the image's own /etc/passwd and /etc/group.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

const MAX_TABLE_BYTES: u64 = 16 << 20;

/// Why the container's user cannot be found.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the image's {0}")]
    Read(&'static str, #[source] io::Error),
    #[error("the image's /etc/passwd has no user {0:?}; name another, or a number, with --user")]
    UnknownUser(String),
    #[error("the image's /etc/group has no group {0:?}; name another, or a number, with --user")]
    UnknownGroup(String),
}

/// Whom the command runs as.
#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// This is unknown if /etc/passwd was not needed or lacks the user; runc then supplies one.
    pub home: Option<String>,
}

/// Follows the OCI image specification: naming a group leaves out the supplementary ones.
/// Reads a table only if the answer depends on it, since each read may wait for the network.
pub fn resolve(root: &Path, text: &str) -> Result<Identity, Error> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let mut identity = Identity { uid: 0, gid: 0, groups: Vec::new(), home: None };
    let mut name = None;
    let uid = user.parse::<u32>().ok();
    if user.is_empty() {
        identity.home = Some("/root".into());
    } else if let Some(uid) = uid.filter(|_| !group.is_empty()) {
        identity.uid = uid;
    } else {
        let passwd = read_table(root, "/etc/passwd")?;
        let entry = rows(&passwd).find_map(|row| {
            let id = row.get(2)?.parse().ok()?;
            let gid = row.get(3)?.parse().ok()?;
            uid.map_or(row[0] == user, |uid| uid == id).then_some((id, gid, row))
        });
        if let Some((uid, gid, row)) = entry {
            identity.uid = uid;
            identity.gid = gid;
            identity.home = row.get(5).filter(|home| !home.is_empty()).map(|&home| home.into());
            name = Some(row[0].to_owned());
        } else {
            identity.uid = uid.ok_or_else(|| Error::UnknownUser(user.into()))?;
        }
    }

    if let Ok(gid) = group.parse() {
        identity.gid = gid;
    } else if !group.is_empty() {
        identity.gid = rows(&read_table(root, "/etc/group")?)
            .find_map(|row| row.get(2).filter(|_| row[0] == group)?.parse().ok())
            .ok_or_else(|| Error::UnknownGroup(group.into()))?;
    } else if let Some(name) = name {
        identity.groups = rows(&read_table(root, "/etc/group")?)
            .filter(|row| row.get(3).is_some_and(|all| all.split(',').any(|m| m.trim() == name)))
            .filter_map(|row| row[2].parse().ok())
            .collect();
    }
    // Without its primary group here, a process could shed it by running a setgid program.
    identity.groups.push(identity.gid);
    Ok(identity)
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = table.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter(|line| !line.starts_with('#')).map(|line| line.splitn(7, ':').collect())
}

/// A missing table is an empty one.
fn read_table(root: &Path, path: &'static str) -> Result<String, Error> {
    match read_in_root(root, path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(Error::Read(path, error)),
    }
}

fn read_in_root(root: &Path, path: &str) -> io::Result<Vec<u8>> {
    // The first open uses O_PATH, because merely opening a device or a pipe has effects.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let root = File::open(root)?;
    let handle = loop {
        match openat2(&root, path, flags, Mode::empty(), resolve) {
            // A mount or rename anywhere on the host raced with a `..` in a link.
            Err(rustix::io::Errno::AGAIN) => {}
            handle => break File::from(handle?),
        }
    };
    let metadata = handle.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_TABLE_BYTES {
        let limit = MAX_TABLE_BYTES >> 20;
        return Err(io::Error::other(format!("it is not a regular file of at most {limit} MiB")));
    }
    let mut bytes = Vec::new();
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn root() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("etc")).unwrap();
        root
    }

    #[test]
    fn names_and_numbers_resolve() {
        let root = root();
        let passwd = "\u{feff}app:x:7:8::/srv:/bin/sh\r\n\r\nbroken\r\n";
        fs::write(root.path().join("users"), passwd).unwrap();
        std::os::unix::fs::symlink("/../users", root.path().join("etc/passwd")).unwrap();
        fs::write(root.path().join("etc/group"), "a:x:20:b,app\r\nc:x:21:apple\n").unwrap();
        for (text, uid, gid, groups, home) in [
            ("", 0, 0, vec![0], Some("/root")),
            ("app", 7, 8, vec![20, 8], Some("/srv")),
            ("7", 7, 8, vec![20, 8], Some("/srv")),
            ("app:c", 7, 21, vec![21], Some("/srv")),
            ("9", 9, 0, vec![0], None),
            ("7:5", 7, 5, vec![5], None),
        ] {
            let expected = Identity { uid, gid, groups, home: home.map(Into::into) };
            assert_eq!(resolve(root.path(), text).unwrap(), expected, "{text}");
        }
        assert!(matches!(resolve(root.path(), "root"), Err(Error::UnknownUser(_))));
        assert!(matches!(resolve(root.path(), "app:z"), Err(Error::UnknownGroup(_))));
    }

    #[test]
    fn odd_tables_are_refused_only_when_needed() {
        let root = root();
        rustix::fs::mkfifoat(rustix::fs::CWD, root.path().join("etc/passwd"), Mode::RUSR).unwrap();
        File::create(root.path().join("etc/group")).unwrap().set_len(MAX_TABLE_BYTES + 1).unwrap();
        assert!(matches!(resolve(root.path(), "app"), Err(Error::Read("/etc/passwd", _))));
        assert!(matches!(resolve(root.path(), "1:app"), Err(Error::Read("/etc/group", _))));
        assert_eq!(resolve(root.path(), "").unwrap().uid, 0);
        assert_eq!(resolve(root.path(), "1:2").unwrap().gid, 2);
    }
}
