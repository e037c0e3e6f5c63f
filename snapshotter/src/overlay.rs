//! From a snapshot to the mount that containerd makes of it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use lazuli_protocol::idmap::{self, IdMap};
use lazuli_protocol::job::TREE;

use super::api::{Kind, Mount, Mounts};
use super::database::{Content, LazyImage, Record, SnapshotDatabase};
use super::{Error, Result, Snapshotter, at, layers};

const UID_MAPPING: &str = "containerd.io/snapshot/uidmapping";
const GID_MAPPING: &str = "containerd.io/snapshot/gidmapping";
/// With an index, the kernel refuses an upper folder that another mount still holds.
const INDEX_PARAMETER: &str = "/sys/module/overlay/parameters/index";

/// What lies beneath a snapshot, from the top down.
#[derive(Default)]
pub struct Stack {
    folders: Vec<PathBuf>,
    image: Option<LazyImage>,
}

impl Stack {
    /// An overlay's root takes its owner from the upper folder.
    pub fn root_owner(&self) -> Result<(u32, u32)> {
        match self.folders.first() {
            Some(top) => top.metadata().map(|top| (top.uid(), top.gid())).map_err(at(top)),
            None => Ok(self.image.as_ref().map_or((0, 0), |image| image.root_owner)),
        }
    }
}

/// A layer's annotations become labels too, and must not change how it is unpacked.
pub fn idmap(record: &Record) -> Result<Option<IdMap>> {
    let ranges = |label| {
        let text = record.labels.get(label).filter(|_| !layers::is_being_unpacked(&record.name));
        let malformed =
            |problem| Error::Invalid(format!("the label {label} is malformed: {problem}"));
        text.map(|text| text.parse().map_err(malformed)).transpose()
    };
    Ok(idmap::Arguments { uidmap: ranges(UID_MAPPING)?, gidmap: ranges(GID_MAPPING)? }.idmap())
}

fn bind(source: &Path, kind: Kind) -> Mount {
    let options = vec![if kind == Kind::Active { "rw" } else { "ro" }.into(), "rbind".into()];
    Mount { r#type: "bind".into(), source: source.display().to_string(), options }
}

impl Snapshotter {
    pub(super) fn stack(&self, database: &SnapshotDatabase, record: &Record) -> Result<Stack> {
        let mut stack = Stack::default();
        // A bootstrap is unpacked on its own.
        for layer in database.lineage(record.parent.filter(|_| record.image().is_none())) {
            match &layer.content {
                Content::Lazy(image) => return Ok(Stack { image: Some(*image.clone()), ..stack }),
                Content::Skipped(image) => {
                    let chain = layers::chain_id(layer).into();
                    let image = image.clone();
                    return Err(Error::Skipped { chain, image });
                }
                Content::Files => stack.folders.push(self.files(layer.id)),
            }
        }
        Ok(stack)
    }

    /// Makes the mounts that the description refers to.
    pub(super) fn describe_mounts(&self, record: &Record) -> Result<Mounts> {
        let Stack { mut folders, image } = self.stack(&self.database.lock(), record)?;
        if let Some(LazyImage { reference, companions, .. }) = &image {
            self.mount_image(&record.plugin, reference, companions.as_ref())?;
            folders
                .push(self.image_folder(&record.plugin, reference, companions.as_ref()).join(TREE));
        }
        // containerd 1.7 knows no `uidmap` option, and 2.1's does not reach into a mount.
        if let Some(idmap) = idmap(record)?.filter(|_| !folders.is_empty()) {
            folders = self.map(record, folders, idmap)?;
        }
        let own = self.files(record.id);
        let work = self.folder(record.id).join("work");
        let mount = match (&folders[..], record.kind) {
            ([], kind) => bind(&own, kind),
            ([only], Kind::View) => bind(only, Kind::View),
            (_, kind) => {
                let mut options =
                    Vec::from_iter(Path::new(INDEX_PARAMETER).exists().then(|| "index=off".into()));
                if kind == Kind::Active {
                    options.push(format!("workdir={}", work.display()));
                    options.push(format!("upperdir={}", own.display()));
                }
                let lowers =
                    Vec::from_iter(folders.iter().map(|folder| folder.display().to_string()));
                options.push(format!("lowerdir={}", lowers.join(":")));
                Mount { r#type: "overlay".into(), source: "overlay".into(), options }
            }
        };
        Ok(Mounts { mounts: vec![mount] })
    }
}
