//! The calls of the snapshots API.

use std::os::unix::fs::{PermissionsExt, chown};
use std::sync::Arc;
use std::{fs, io};

use super::api::{
    CommitRequest, Info, Infos, KeyRequest, Kind, Labels, ListRequest, Mounts, Timestamp,
    UpdateRequest, Usage,
};
use super::companions::Skipped;
use super::database::{Content, Record, SnapshotDatabase};
use super::filter::Filters;
use super::{Error, Result, Snapshotter, at, layers, overlay, usage};

/// A label without a value is none.
fn without_empty(mut labels: Labels) -> Labels {
    labels.retain(|_, value| !value.is_empty());
    labels
}

impl Snapshotter {
    pub(super) fn prepare(self: &Arc<Self>, request: KeyRequest) -> Result<Mounts> {
        match self.content_of_layer(&request)? {
            content @ Content::Skipped(_) => Err(self.skip(request, (content, None))?),
            Content::Files => match self.skip_by_companion(&request) {
                Some(skipped) => Err(self.skip(request, skipped)?),
                None => self.begin(request, Kind::Active, Content::Files),
            },
            content => self.begin(request, Kind::Active, content),
        }
    }

    pub(super) fn view(self: &Arc<Self>, request: KeyRequest) -> Result<Mounts> {
        self.begin(request, Kind::View, Content::Files)
    }

    /// The answer tells containerd to look for the layer among the committed ones.
    fn skip(&self, request: KeyRequest, (content, voucher): Skipped) -> Result<Error> {
        let mut database = self.database.lock();
        let record = new_record(&database, request, Kind::Committed, content)?;
        let answer = Error::Exists(layers::chain_id(&record).into());
        let id = record.id;
        let pins = record.image().map(|image| image.pin(self.host.cache()));
        database.put(Record { voucher, ..record })?;
        self.pins.lock().extend(pins.map(|pins| (id, pins)));
        Ok(answer)
    }

    fn begin(&self, request: KeyRequest, kind: Kind, content: Content) -> Result<Mounts> {
        if matches!(content, Content::Files) {
            self.fetch_skipped_parent(&request)?;
        }
        let mut database = self.database.lock();
        let record = new_record(&database, request, kind, content)?;
        let mut owner = self.stack(&database, &record)?.root_owner()?;
        if let Some(idmap) = overlay::idmap(&record)? {
            owner = idmap.on_host(owner);
        }
        // The id is taken now, so that no later snapshot finds what a failure leaves here.
        database.next_id += 1;
        let folder = self.folder(record.id);
        let files = self.files(record.id);
        let create = || {
            fs::create_dir(&folder)?;
            fs::create_dir(folder.join("work"))?;
            fs::create_dir(&files)?;
            fs::set_permissions(&files, fs::Permissions::from_mode(0o755))?;
            chown(&files, Some(owner.0), Some(owner.1))
        };
        create().map_err(at(&folder))?;
        database.put(record.clone())?;
        drop(database);
        self.sweep_soon();
        if let Some(image) = record.image() {
            self.pins.lock().insert(record.id, image.pin(self.host.cache()));
        }
        // containerd forgets a snapshot whose Prepare failed.
        self.describe_mounts(&record)
            .inspect_err(|_| _ = self.discard(&record.plugin, &record.name))
    }

    fn find(&self, plugin: &str, key: &str) -> Result<Record> {
        self.database.lock().get(plugin, key).cloned()
    }

    pub(super) fn mounts(self: &Arc<Self>, request: &KeyRequest) -> Result<Mounts> {
        match self.find(&request.snapshotter, &request.key)? {
            Record { kind: Kind::Committed, name, .. } => {
                Err(Error::State(name, "is committed; prepare or view it to get mounts"))
            }
            record => self.describe_mounts(&record),
        }
    }

    pub(super) fn commit(self: &Arc<Self>, request: CommitRequest) -> Result<()> {
        let CommitRequest { snapshotter: plugin, name, key, labels, parent } = request;
        let check = |database: &SnapshotDatabase| {
            database.check_is_free(&plugin, &name)?;
            match database.get(&plugin, &key)? {
                record if record.kind != Kind::Active => {
                    Err(Error::State(key.clone(), "is not active"))
                }
                record if !parent.is_empty() && parent != database.info(record).parent => {
                    Err(Error::Invalid("a snapshot cannot be given another parent".into()))
                }
                record => Ok(record.clone()),
            }
        };
        let record = check(&self.database.lock())?;
        let usage = match record.image() {
            Some(image) => {
                self.accept_bootstrap(&record, image)?;
                self.host
                    .cache()
                    .sync_metadata()
                    .map_err(io::Error::other)
                    .map_err(at(self.host.cache_folder()))?;
                Usage::default()
            }
            None => self.sync_layers().and_then(|()| usage::of_folder(&self.files(record.id)))?,
        };
        let mut database = self.database.lock();
        if check(&database)?.id != record.id {
            return Err(Error::State(key, "was replaced during its commit"));
        }
        let kind = Kind::Committed;
        let labels = without_empty(labels);
        let now = Timestamp::now();
        database.put(Record { name, kind, labels, created: now, updated: now, usage, ..record })?;
        self.sweep_soon();
        Ok(())
    }

    pub(super) fn remove(self: &Arc<Self>, request: &KeyRequest) -> Result<()> {
        self.discard(&request.snapshotter, &request.key)
    }

    fn discard(&self, plugin: &str, key: &str) -> Result<()> {
        let mut database = self.database.lock();
        let record = database.get(plugin, key)?.clone();
        if database.records.values().any(|other| other.parent == Some(record.id)) {
            return Err(Error::State(record.name, "has children, which must be removed first"));
        }
        database.remove(record.id)?;
        self.pins.lock().remove(&record.id);
        _ = self.sweeper.send(record.image().map(|image| image.files.clone()).unwrap_or_default());
        Ok(())
    }

    pub(super) fn stat(self: &Arc<Self>, request: &KeyRequest) -> Result<Infos> {
        let database = self.database.lock();
        Ok(Infos { infos: vec![database.info(database.get(&request.snapshotter, &request.key)?)] })
    }

    pub(super) fn update(self: &Arc<Self>, request: UpdateRequest) -> Result<Infos> {
        let UpdateRequest { snapshotter, info, mask } = request;
        let mut database = self.database.lock();
        let mut record = database.get(&snapshotter, &info.name)?.clone();
        if mask.paths.is_empty() {
            record.labels = info.labels.clone();
        }
        for path in &mask.paths {
            match path.strip_prefix("labels.") {
                Some(key) => {
                    let value = info.labels.get(key).cloned().unwrap_or_default();
                    record.labels.insert(key.into(), value);
                }
                None if path == "labels" => record.labels = info.labels.clone(),
                None => return Err(Error::Invalid(format!("a snapshot's {path:?} cannot change"))),
            }
        }
        let record =
            Record { labels: without_empty(record.labels), updated: Timestamp::now(), ..record };
        let infos = vec![database.info(&record)];
        database.put(record).map(|()| Infos { infos })
    }

    pub(super) fn list(self: &Arc<Self>, request: &ListRequest) -> Result<Vec<Info>> {
        let filters = Filters::parse(&request.filters)?;
        let database = self.database.lock();
        let records =
            database.records.values().filter(|record| record.plugin == request.snapshotter);
        Ok(records
            .map(|record| database.info(record))
            .filter(|info| filters.accept(info))
            .collect())
    }

    pub(super) fn usage(self: &Arc<Self>, request: &KeyRequest) -> Result<Usage> {
        let record = self.find(&request.snapshotter, &request.key)?;
        match record.image() {
            Some(image) => self.usage_of_image(image, record.usage),
            None if record.kind == Kind::Committed => Ok(record.usage),
            None => usage::of_folder(&self.files(record.id)),
        }
    }
}

fn new_record(
    database: &SnapshotDatabase,
    request: KeyRequest,
    kind: Kind,
    content: Content,
) -> Result<Record> {
    let KeyRequest { snapshotter: plugin, key: name, parent, labels } = request;
    let parent = match database.get(&plugin, &parent) {
        _ if parent.is_empty() => None,
        Ok(record) if record.kind == Kind::Committed => Some(record.id),
        Ok(_) => return Err(Error::Invalid(format!("the parent {parent:?} is not committed"))),
        Err(_) => return Err(Error::NoParent(parent)),
    };
    database.check_is_free(&plugin, &name)?;
    let id = database.next_id;
    let labels = without_empty(labels);
    let now = Timestamp::now();
    let usage = Usage::default();
    Ok(Record {
        id,
        plugin,
        name,
        parent,
        kind,
        labels,
        created: now,
        updated: now,
        content,
        voucher: None,
        usage,
    })
}
