//! What is left of some layers once their data is stored, and its form for a later build to load.

use lazuli_rafs::codec::Digest;
use lazuli_rafs::layer_index::Location;
use lazuli_rafs::layout::{BlobEntry, XATTR_HEADER_SIZE, blob_feature};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use crate::entry::{Entry, Kind, clean_path};
use crate::error::{Error, Fault};
use crate::listing::{self, Content};
use crate::tally::Tally;
use crate::{Builder, limits};

/// Layers that share a blob. Nothing in a part depends on any other layer.
///
/// It stays compressed until all layers are known to keep to the image's limits.
#[derive(Debug)]
pub struct Part {
    pub(crate) listing: Box<[u8]>,
    pub(crate) layer_count: usize,
    pub(crate) blob: Option<Blob>,
}

/// A position among the chunks of the part, or of the builder's base.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Place {
    Own(u32),
    Base(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Blob {
    /// Of what was written to the sink.
    pub digest: Digest,
    pub size: u64,
    #[serde(serialize_with = "serialize_entry", deserialize_with = "deserialize_entry")]
    pub(crate) entry: BlobEntry,
    /// An index has one for each chunk. They follow the part in its listing, so others' have none.
    #[serde(skip)]
    pub(crate) locations: Vec<Location>,
}

impl Blob {
    /// Whether it is a [`lazuli_rafs::layer_index`], and so is of no use without its layer.
    pub fn is_index(&self) -> bool {
        self.entry.features.get() & blob_feature::LAYER_INDEX != 0
    }
}

fn serialize_entry<S: serde::Serializer>(entry: &BlobEntry, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(entry.as_bytes())
}

fn deserialize_entry<'a, D: serde::Deserializer<'a>>(from: D) -> Result<BlobEntry, D::Error> {
    BlobEntry::read_from_bytes(Deserialize::deserialize(from)?).map_err(serde::de::Error::custom)
}

impl Part {
    /// `None` if the layers hold no file data of their own.
    pub fn blob(&self) -> Option<&Blob> {
        self.blob.as_ref()
    }

    pub fn layer_count(&self) -> usize {
        self.layer_count
    }

    /// All that [`Builder::load`] needs to make this part again.
    pub fn listing(&self) -> &[u8] {
        &self.listing
    }
}

impl Builder {
    /// Reads a [`Part::listing`] that was made with the same chunk size and base.
    ///
    /// It checks that a bootstrap can be written. Whether that is valid is for its reader to say.
    pub fn load(&self, listing: Vec<u8>) -> Result<Part, Error> {
        let mut tally = Tally::default();
        let read = listing::read(&listing, |_, entry| {
            tally.add(Tally::of(&entry, self.chunk_size));
            is_sound(&entry).ok()?.then_some(())
        });
        let (layer_count, content) =
            read.filter(|(_, content)| self.has_chunks(content, tally)).ok_or(Error::Listing)?;
        self.count(tally)?;
        Ok(Part { listing: listing.into(), layer_count, blob: content.blob })
    }

    fn has_chunks(&self, content: &Content, entries: Tally) -> bool {
        let Content { chunks, places, blob } = content;
        let exists = |place: &Place| match *place {
            Place::Own(position) => blob.is_some() && (position as usize) < chunks.len(),
            Place::Base(position) => (position as usize) < self.base.chunks.len(),
        };
        entries.chunks == places.len() as u64 && places.iter().all(exists)
    }
}

fn is_sound(entry: &Entry) -> Result<bool, Fault> {
    let xattrs = entry.attributes.xattrs.len();
    limits::XATTR_BYTES.check(xattrs as u64)?;
    Ok(clean_path(&entry.path)? == entry.path
        && (!entry.path.is_empty() || matches!(entry.kind, Kind::Directory))
        && (xattrs == 0 || xattrs > XATTR_HEADER_SIZE && xattrs.is_multiple_of(4)))
}
