//! Finds what `--device` asks for, in /dev or in Container Device Interface (CDI) files.

use std::collections::{BTreeSet, HashMap};
use std::error::Error as StdError;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use oci_spec::runtime::{Hook, LinuxDevice, LinuxDeviceType};
use serde::Deserialize;

const DEFAULT_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Why a `--device` cannot be added.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is neither a path in /dev nor a CDI name such as nvidia.com/gpu=all")]
    Name(String),
    #[error("no CDI file in {dirs:?} has the device {name} (they have {known:?}); see --cdi-dir")]
    Unknown { name: String, dirs: Vec<PathBuf>, known: BTreeSet<String> },
    #[error("both {} and {} define the CDI device {name}; remove one", .first.display(), .second.display())]
    Conflict { name: String, first: PathBuf, second: PathBuf },
    #[error("cannot read the CDI file or folder {}", .0.display())]
    File(PathBuf, #[source] Box<dyn StdError + Send + Sync>),
    #[error("cannot use the device {}", .0.display())]
    Node(PathBuf, #[source] io::Error),
    #[error("a CDI file names the unknown hook {0:?}")]
    Hook(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CdiFile {
    cdi_version: String,
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

/// What a device adds to a container. An edit that is not listed is refused rather than dropped.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<Node>,
    pub mounts: Vec<Mount>,
    pub hooks: Vec<NamedHook>,
    pub additional_gids: Vec<u32>,
}

/// A device node, as a CDI file gives it.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    path: PathBuf,
    host_path: Option<PathBuf>,
    r#type: Option<LinuxDeviceType>,
    major: Option<i64>,
    minor: Option<i64>,
    file_mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    pub permissions: Option<String>,
}

/// A mount, as a CDI file gives it.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    pub r#type: Option<String>,
    pub options: Option<Vec<String>>,
}

/// A hook, with the name of the moment at which it runs.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NamedHook {
    pub hook_name: String,
    #[serde(flatten)]
    pub hook: Hook,
}

impl Node {
    /// Takes what the file leaves out from the host's node. The container's user owns it by default.
    pub fn to_device(&self, uid: u32, gid: u32) -> Result<LinuxDevice, Error> {
        let mut device = LinuxDevice::default();
        device.set_path(self.path.clone()).set_file_mode(self.file_mode);
        device.set_uid(self.uid.or(Some(uid))).set_gid(self.gid.or(Some(gid)));
        if let Some(kind) = self.r#type
            && (self.major.is_some() || kind == LinuxDeviceType::P)
        {
            device.set_typ(kind).set_major(self.major.unwrap_or(0));
            device.set_minor(self.minor.unwrap_or(0));
            return Ok(device);
        }
        let path = self.host_path.as_ref().unwrap_or(&self.path);
        let host = path.metadata().map_err(|e| Error::Node(path.clone(), e))?;
        device.set_typ(match host.file_type() {
            kind if kind.is_char_device() => LinuxDeviceType::C,
            kind if kind.is_block_device() => LinuxDeviceType::B,
            kind if kind.is_fifo() => LinuxDeviceType::P,
            _ => return Err(Error::Node(path.clone(), io::Error::other("it is no device node"))),
        });
        device.set_major(rustix::fs::major(host.rdev()).into());
        device.set_minor(rustix::fs::minor(host.rdev()).into());
        device.set_file_mode(self.file_mode.or(Some(host.mode() & 0o777)));
        Ok(device)
    }
}

/// The edits for all of `names`, with those that a file's devices have in common given once.
pub fn edits(names: &[String], dirs: &[PathBuf]) -> Result<Vec<Edits>, Error> {
    let dirs = if dirs.is_empty() { &DEFAULT_DIRS.map(PathBuf::from)[..] } else { dirs };
    let (paths, names): (BTreeSet<_>, BTreeSet<_>) =
        names.iter().partition(|name| name.starts_with('/'));
    let device_nodes = paths.iter().map(|path| Node { path: path.into(), ..Node::default() });
    let mut edits = vec![Edits { device_nodes: device_nodes.collect(), ..Edits::default() }];
    if names.is_empty() {
        return Ok(edits);
    }

    let (files, mut unreadable) = read_dirs(dirs);
    let mut catalog: HashMap<String, Vec<(&Path, &CdiFile, &Device)>> = HashMap::new();
    for (path, file) in &files {
        for device in &file.devices {
            let name = format!("{}={}", file.kind, device.name);
            catalog.entry(name).or_default().push((path, file, device));
        }
    }
    let mut used_files = BTreeSet::new();
    for name in names {
        match catalog.get(name).map(Vec::as_slice) {
            Some([.., (first, ..), (second, ..)]) if first.parent() == second.parent() => {
                let name = name.clone();
                let first = first.into();
                let second = second.into();
                return Err(Error::Conflict { name, first, second });
            }
            Some([.., (path, file, device)]) => {
                if used_files.insert(path) {
                    edits.push(file.container_edits.clone());
                }
                edits.push(device.container_edits.clone());
            }
            _ if !name.contains('=') => return Err(Error::Name(name.clone())),
            // Another vendor's broken file matters only if it may be the one that was meant.
            _ => {
                return Err(unreadable.pop().unwrap_or_else(|| Error::Unknown {
                    name: name.clone(),
                    dirs: dirs.to_vec(),
                    known: catalog.keys().cloned().collect(),
                }));
            }
        }
    }
    unreadable.iter().for_each(|error| tracing::warn!("{error}, so it is left out"));
    Ok(edits)
}

fn read_dirs(dirs: &[PathBuf]) -> (Vec<(PathBuf, CdiFile)>, Vec<Error>) {
    let mut files = Vec::new();
    let mut unreadable = Vec::new();
    for dir in dirs {
        let listing = fs::read_dir(dir).and_then(|all| all.map(|e| Ok(e?.path())).collect());
        let paths: BTreeSet<PathBuf> = listing.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                unreadable.push(Error::File(dir.clone(), error.into()));
            }
            BTreeSet::new()
        });
        for path in paths {
            if ["json", "yaml", "yml"].iter().any(|ending| has_extension(&path, ending)) {
                match read_file(&path) {
                    Ok(file) => files.push((path, file)),
                    Err(error) => unreadable.push(Error::File(path, error)),
                }
            }
        }
    }
    (files, unreadable)
}

fn read_file(path: &Path) -> Result<CdiFile, Box<dyn StdError + Send + Sync>> {
    let text = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20).into());
    }
    let text = text.trim_start_matches('\u{feff}');
    let file: CdiFile = if has_extension(path, "json") {
        serde_json::from_str(text)?
    } else {
        serde_yaml_ng::from_str(text)?
    };
    match file.cdi_version.trim_start_matches('v').split('.').next() {
        Some("0" | "1") => Ok(file),
        _ => {
            Err(format!("its version is {:?}, and 1.x is the newest known", file.cdi_version)
                .into())
        }
    }
}

fn has_extension(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(ending))
}
