//! Manifests and indexes, kept as the exact bytes that their digest covers.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::oci::{Descriptor, ImageIndex, ImageManifest, MediaType};
use crate::{Error, Result, sha256};

pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
/// Twice what registries are expected to accept.
pub const MAX_MANIFEST_SIZE: u64 = 8 << 20;
/// A value of two bytes can take hundreds once it is parsed. A layer's descriptor has about ten.
const MAX_JSON_VALUES: usize = 1 << 16;

/// Platform keys as the specification spells them, and as oci-spec's serde derive does.
const PLATFORM_KEYS: [(&str, &str); 2] =
    [("os.version", "os_version"), ("os.features", "os_features")];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    pub descriptor: Descriptor,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "matched and taken apart at once")]
pub enum Manifest {
    Image(ImageManifest),
    Index(ImageIndex),
}

impl Document {
    pub fn new(media_type: MediaType, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { descriptor: Descriptor::new(media_type, bytes.len() as u64, sha256(&bytes)), bytes }
    }

    /// Serializes a manifest or an index with sorted keys, so that equal values get equal digests.
    pub fn from_json(media_type: MediaType, value: &impl Serialize) -> Result<Self> {
        let mut value = serde_json::to_value(value)
            .map_err(|source| Error::Json { what: "the new manifest".into(), source })?;
        rename_platform_keys(&mut value, PLATFORM_KEYS.map(|(spec, derived)| (derived, spec)));
        value.sort_all_objects();
        Ok(Self::new(media_type, value.to_string()))
    }

    /// Takes the media type from the content, which the digest covers and a header does not.
    pub fn from_content(bytes: Bytes) -> Result<Self> {
        let value: Value = parse_bounded_json("the manifest", &bytes)?;
        let media_type = match value["mediaType"].as_str() {
            Some(name) => name.into(),
            None if value["manifests"].is_array() => MediaType::ImageIndex,
            None => MediaType::ImageManifest,
        };
        Ok(Self::new(media_type, bytes))
    }

    pub fn parse(&self) -> Result<Manifest> {
        let what = format!("manifest {}", self.descriptor.digest());
        let mut value: Value = parse_bounded_json(&what, &self.bytes)?;
        if value["schemaVersion"] != 2 {
            return Err(Error::unusable(what, "only schema version 2 is supported"));
        }
        rename_platform_keys(&mut value, PLATFORM_KEYS);
        let media_type = self.descriptor.media_type();
        let parsed = if *media_type == MediaType::ImageManifest
            || *media_type == DOCKER_MANIFEST.into()
        {
            serde_json::from_value(value).map(Manifest::Image)
        } else if *media_type == MediaType::ImageIndex || *media_type == DOCKER_INDEX.into() {
            serde_json::from_value(value).map(Manifest::Index)
        } else {
            let reason = format!("{:?} is neither an image nor an index", media_type.to_string());
            return Err(Error::unusable(what, reason));
        };
        parsed.map_err(|source| Error::Json { what, source })
    }
}

fn rename_platform_keys(index: &mut Value, renames: [(&str, &str); 2]) {
    let entries = index.get_mut("manifests").and_then(Value::as_array_mut).into_iter().flatten();
    for platform in entries.filter_map(|entry| entry.get_mut("platform")?.as_object_mut()) {
        for (from, to) in renames {
            if let Some(value) = platform.remove(from) {
                platform.insert(to.into(), value);
            }
        }
    }
}

/// Parses JSON, skipping the byte order mark that some editors add.
pub(crate) fn parse_json<T: DeserializeOwned>(what: impl Display, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|source| Error::Json { what: what.to_string(), source })
}

/// Parses JSON that an image's author wrote, in little memory whatever its shape.
pub fn parse_bounded_json<T: DeserializeOwned>(what: impl Display, bytes: &[u8]) -> Result<T> {
    if count_values(bytes) > MAX_JSON_VALUES {
        let reason = format!("it exceeds the limit of {MAX_JSON_VALUES} JSON values");
        return Err(Error::unusable(what, reason));
    }
    parse_json(what, bytes)
}

/// Each value but the outermost follows a comma or an opening bracket that is outside any string.
fn count_values(json: &[u8]) -> usize {
    let mut count = 1;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn punctuation_in_strings_is_not_counted() {
        assert_eq!(super::count_values(br#"{"a,\"[": [1, "{\\", {"b": 2}]}"#), 6);
    }
}
