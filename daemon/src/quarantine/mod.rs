//! Sets aside an image that brings the daemon down.
//!
//! A restart reopens every image and replays every read, and commands retry too, so whatever killed
//! one daemon would kill the next. Each daemon therefore writes down which images it has admitted,
//! and the next one reads that:
//!
//! - `cause` tells a crash or an OOM kill from an orderly exit and from a kill by somebody else.
//!   Only the first two count against an image.
//! - `search` narrows the suspects down to one, by holding some of them back at each start.
//!
//! The record is the file `quarantine` in the cache folder, since a daemon without mounts has no
//! keeper. Its first byte says how the daemon ended, and JSON follows. It is never synced, and a
//! damaged one counts as empty, as does one of another version.

mod cause;
mod search;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use lazuli_protocol::SetAside;
use lazuli_registry::Reference;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::cause::{Ending, OomKills};
use self::search::{Life, Search, Step};

const FILE_NAME: &str = "quarantine";
const VERSION: u32 = 1;
/// After this long an image gets another chance, as the daemon or its limits may have changed.
const SET_ASIDE_TIME: Duration = Duration::from_secs(600);
const MAX_POSTPONEMENTS: usize = 3;

/// Times count from the Unix epoch.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    life: Life,
    /// The count when the last image was admitted.
    oom_kills: OomKills,
    search: Option<Search>,
    /// Each image is refused until its time.
    set_aside: BTreeMap<String, Duration>,
}

/// This daemon's record, which it writes through to the file at each change.
pub struct Quarantine {
    file: File,
    record: Mutex<Record>,
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Quarantine {
    /// Judges how the folder's last daemon ended, and begins this one's record.
    pub fn open(cache: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        // A full disk must not keep the daemon from serving, even if it then leaves no record.
        let file = options.open(cache.join(FILE_NAME));
        let file = file.or_else(|_| lazuli_engine::sys::memory_file())?;

        let mut stored = BufReader::new(&file);
        let ending = Ending::read(&mut stored);
        let mut json = serde_json::Deserializer::from_reader(stored);
        let stored = Record::deserialize(&mut json).ok().filter(|record| record.version == VERSION);
        let mut record = stored.unwrap_or_else(|| Record { version: VERSION, ..Record::default() });
        let search = record.search.take();
        if let Some(cause) = ending.fault(&record.oom_kills) {
            tracing::warn!("the last daemon {cause}");
            match Search::after_death(search, &record.life, now()) {
                Step::Continue(search) => record.search = Some(search),
                Step::Found(image) => {
                    tracing::error!("{image} brings the daemon down, and is set aside");
                    record.set_aside.insert(image, now() + SET_ASIDE_TIME);
                }
            }
        }
        record.life = Life::new(now());
        record.set_aside.retain(|_, until| *until > now());

        cause::record_crashes_in(&file)?;
        let quarantine = Self { file, record: Mutex::new(record) };
        quarantine.change(|_| {});
        Ok(quarantine)
    }

    /// Must come before any work on an image. It waits while the image is held back as a suspect.
    pub async fn admit(&self, image: &Reference) -> Result<(), SetAside> {
        let image = image.to_string();
        if let Some(refusal) = self.list().into_iter().find(|refused| refused.image == image) {
            return Err(refusal);
        }
        // Another image may be admitted meanwhile, which puts the release off.
        for delay in (0..MAX_POSTPONEMENTS).map_while(|_| self.delay_of(&image)) {
            tracing::warn!("holding {image} back for {delay:.1?}, to see if it kills the daemon");
            tokio::time::sleep(delay).await;
        }
        self.change(|record| record.life.admit(image.clone(), now()));
        Ok(())
    }

    /// Admits the digest that a tag has led to, which takes the tag's place in the record.
    pub async fn admit_resolved(
        &self,
        asked: &Reference,
        resolved: &Reference,
    ) -> Result<(), SetAside> {
        if asked == resolved {
            return Ok(());
        }
        self.record.lock().life.forget(&asked.to_string());
        self.admit(resolved).await
    }

    /// The images that are set aside now.
    pub fn list(&self) -> Vec<SetAside> {
        let describe = |(image, until): (&String, &Duration)| {
            let left = until.checked_sub(now())?;
            Some(SetAside { image: image.clone(), seconds_left: left.as_secs() + 1 })
        };
        self.record.lock().set_aside.iter().filter_map(describe).collect()
    }

    /// Tells the next daemon that this one left of its own accord.
    pub fn note_orderly_exit(&self) {
        _ = self.file.write_at(&[Ending::Orderly as u8], 0);
    }

    fn delay_of(&self, image: &String) -> Option<Duration> {
        let record = self.record.lock();
        record.search.as_ref()?.release_of(image, &record.life)?.checked_sub(now())
    }

    fn change(&self, change: impl FnOnce(&mut Record)) {
        let mut record = self.record.lock();
        change(&mut record);
        record.oom_kills = OomKills::count();
        // The reader stops at the end of the JSON, so the rest of a longer record may stay.
        let mut bytes = vec![Ending::Unknown as u8];
        if serde_json::to_writer(&mut bytes, &*record).is_ok() {
            _ = self.file.write_all_at(&bytes, 0);
        }
    }
}
