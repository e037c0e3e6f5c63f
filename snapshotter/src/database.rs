//! The snapshots' records: in memory for reading, and in a database that each change reaches first.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use lazuli_engine::Companions;
use lazuli_engine::cache::{Cache, Pin};
use lazuli_registry::Reference;
use redb::{Database, ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};

use super::api::{Info, Kind, Labels, Timestamp, Usage};
use super::{Error, Result};

/// The version of the database's format.
pub const VERSION: u64 = 1;
/// This table has each record as JSON, under its id.
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records");
const NUMBERS: TableDefinition<&str, u64> = TableDefinition::new("numbers");
const DATABASE_CACHE_SIZE: usize = 1 << 20;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// One snapshot, as the database stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    /// The id names the snapshot's folder, and is never used again.
    pub id: u64,
    /// containerd's name for this snapshotter. Each name has snapshots of its own.
    pub plugin: String,
    pub name: String,
    pub parent: Option<u64>,
    pub kind: Kind,
    pub labels: Labels,
    pub created: Timestamp,
    pub updated: Timestamp,
    pub content: Content,
    /// This is set for a [`Content::Skipped`] layer whose chain id is known to be true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub voucher: Option<Voucher>,
    /// This is known once the snapshot is committed.
    pub usage: Usage,
}

/// Where a snapshot's files come from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Content {
    /// Its folder is a layer of an overlay.
    Files,
    /// A layer of this image that nobody downloaded or checked. It is valid only beneath a bootstrap,
    /// unless it has a [`Voucher`].
    Skipped(String),
    /// A bootstrap, or a layer of an ordinary image. It stands for all layers beneath it too.
    Lazy(Box<LazyImage>),
}

/// The image that has a skipped layer, and the companion that vouched for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Voucher {
    /// This names the image by its manifest's digest.
    pub reference: Reference,
    pub companions: Companions,
}

/// An image that was pulled without its data.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LazyImage {
    /// This is the name that it was pulled by.
    pub name: String,
    /// This names it by its manifest's digest.
    pub reference: Reference,
    /// This names the companion of an ordinary image by its digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub companions: Option<Companions>,
    pub bootstrap: PathBuf,
    /// These are all of its files in the cache, the bootstrap included.
    pub files: Vec<PathBuf>,
    /// It needs these of its files to open without its registry.
    #[serde(default)]
    pub metadata: Vec<PathBuf>,
    pub root_owner: (u32, u32),
    pub had_secret: bool,
}

impl LazyImage {
    /// Keeps the image's metadata from being evicted.
    pub fn pin(&self, cache: &Cache) -> Vec<Pin> {
        self.metadata.iter().chain([&self.bootstrap]).map(|file| cache.pin(file)).collect()
    }
}

impl Record {
    /// The lazy image whose bootstrap this snapshot is.
    pub fn image(&self) -> Option<&LazyImage> {
        match &self.content {
            Content::Lazy(image) => Some(image),
            _ => None,
        }
    }
}

/// All snapshots. The snapshotter's lock around it is never held while anything is mounted.
pub struct SnapshotDatabase {
    path: PathBuf,
    /// The database is closed after a failure, since it would refuse all further changes.
    redb: Option<Database>,
    pub failure: Option<String>,
    pub records: BTreeMap<u64, Record>,
    ids: HashMap<(String, String), u64>,
    pub next_id: u64,
}

fn open_database(path: &Path) -> std::result::Result<Database, Cause> {
    Ok(Database::builder().set_cache_size(DATABASE_CACHE_SIZE).create(path)?)
}

impl SnapshotDatabase {
    /// The repositories that snapshots may still be read from.
    pub fn repositories(&self) -> HashSet<String> {
        let vouchers = self.records.values().filter_map(|record| record.voucher.as_ref());
        let skipped = vouchers.map(|voucher| &voucher.reference);
        self.images()
            .map(|image| &image.reference)
            .chain(skipped)
            .map(Reference::repository)
            .collect()
    }

    /// Opens or creates the database, and refuses a newer format.
    pub fn open(path: &Path) -> Result<Self> {
        let mut database = Self {
            path: path.into(),
            redb: None,
            failure: None,
            records: BTreeMap::new(),
            ids: HashMap::new(),
            next_id: 1,
        };
        database.load().map_err(|cause| Error::Database(path.into(), cause))?;
        Ok(database)
    }

    fn load(&mut self) -> std::result::Result<(), Cause> {
        let database = open_database(&self.path)?;
        let transaction = database.begin_write()?;
        let numbers = transaction.open_table(NUMBERS)?;
        if let Some(found) = numbers.get("version")?.map(|n| n.value()).filter(|&n| n != VERSION) {
            return Err(
                format!("it has format {found} and this Lazuli reads {VERSION}; upgrade").into()
            );
        }
        self.next_id = numbers.get("next")?.map_or(1, |number| number.value());
        for entry in transaction.open_table(RECORDS)?.iter()? {
            self.remember(serde_json::from_slice(entry?.1.value())?);
        }
        drop(numbers);
        transaction.abort()?;
        self.redb = Some(database);
        Ok(())
    }

    /// Finds a snapshot by containerd's name for it.
    pub fn get(&self, plugin: &str, name: &str) -> Result<&Record> {
        let id = self.ids.get(&(plugin.into(), name.into()));
        id.and_then(|id| self.records.get(id)).ok_or_else(|| Error::NotFound(name.into()))
    }

    /// Fails unless a new snapshot may have this name.
    pub fn check_is_free(&self, plugin: &str, name: &str) -> Result<()> {
        match self.get(plugin, name) {
            Ok(_) => Err(Error::Exists(name.into())),
            Err(_) if name.is_empty() => Err(Error::Invalid("a snapshot needs a name".into())),
            Err(_) => Ok(()),
        }
    }

    /// Walks from the record `first` down through its parents.
    pub fn lineage(&self, first: Option<u64>) -> impl Iterator<Item = &Record> {
        let get = |id: Option<u64>| self.records.get(&id?);
        std::iter::successors(get(first), move |record| get(record.parent))
    }

    /// The lazy images of all snapshots.
    pub fn images(&self) -> impl Iterator<Item = &LazyImage> {
        self.records.values().filter_map(Record::image)
    }

    /// Describes a record as containerd wants it.
    pub fn info(&self, record: &Record) -> Info {
        let Record { name, kind, created, updated, labels, .. } = record.clone();
        let parent = self.lineage(record.parent).next().map(|parent| parent.name.clone());
        Info {
            name,
            parent: parent.unwrap_or_default(),
            kind: kind.into(),
            created,
            updated,
            labels,
        }
    }

    /// Adds or replaces the record with this id.
    pub fn put(&mut self, record: Record) -> Result<()> {
        self.next_id = self.next_id.max(record.id + 1);
        self.write(record.id, Some(&record))?;
        self.forget(record.id);
        self.remember(record);
        Ok(())
    }

    /// Deletes the record with this id.
    pub fn remove(&mut self, id: u64) -> Result<()> {
        self.write(id, None).map(|()| self.forget(id))
    }

    fn remember(&mut self, record: Record) {
        self.ids.insert((record.plugin.clone(), record.name.clone()), record.id);
        self.records.insert(record.id, record);
    }

    fn forget(&mut self, id: u64) {
        if let Some(record) = self.records.remove(&id) {
            self.ids.remove(&(record.plugin, record.name));
        }
    }

    fn write(&mut self, id: u64, record: Option<&Record>) -> Result<()> {
        let mut write = || {
            let database = self.redb.take().map_or_else(|| open_database(&self.path), Ok)?;
            let transaction = database.begin_write()?;
            let mut numbers = transaction.open_table(NUMBERS)?;
            let mut records = transaction.open_table(RECORDS)?;
            numbers.insert("version", VERSION)?;
            numbers.insert("next", self.next_id)?;
            match record {
                Some(record) => records.insert(id, serde_json::to_vec(record)?.as_slice())?,
                None => records.remove(id)?,
            };
            drop((numbers, records));
            transaction.commit()?;
            self.redb = Some(database);
            Ok(())
        };
        let written = write().map_err(|cause| Error::Database(self.path.clone(), cause));
        self.failure = written.as_ref().err().map(|error| lazuli_engine::describe(error));
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("db");
        let database = open_database(&path).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(NUMBERS).unwrap().insert("version", VERSION + 1).unwrap();
        transaction.commit().unwrap();
        drop(database);
        assert!(
            lazuli_engine::describe(&SnapshotDatabase::open(&path).err().unwrap())
                .contains("has format 2")
        );
    }
}
