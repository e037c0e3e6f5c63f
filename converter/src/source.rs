//! Reads the source's documents. They are kept as JSON, so that unknown fields survive.

use lazuli_image::MAX_CONFIG_SIZE;
use lazuli_rafs::oci::{BLOB_MEDIA_TYPE, BOOTSTRAP_ANNOTATION};
use lazuli_registry::oci::{Descriptor, Digest, MediaType, Platform};
use lazuli_registry::{DOCKER_MANIFEST, Document, Repository, format_platform, platform_matches};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::index::is_index;
use crate::{Error, NotAnImage};

pub const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
const TAR_MEDIA_TYPES: [&str; 4] = [
    "application/vnd.oci.image.layer.v1.tar",
    "application/vnd.oci.image.layer.nondistributable.v1.tar",
    "application/vnd.docker.image.rootfs.diff.tar",
    "application/vnd.docker.image.rootfs.foreign.diff.tar",
];

pub type Object = Map<String, Value>;

#[derive(Debug)]
pub struct SourceImage {
    /// The manifest's descriptor; `None` for a folder.
    pub descriptor: Option<Descriptor>,
    pub manifest: Object,
    pub config: Object,
    pub platform: Platform,
    pub layers: Vec<SourceLayer>,
}

#[derive(Clone, Debug)]
pub struct SourceLayer {
    pub descriptor: Descriptor,
    pub diff_id: String,
}

impl SourceLayer {
    pub fn sha256(&self) -> Result<[u8; 32], Error> {
        let digest = self.descriptor.digest();
        let bytes = digest.as_ref().strip_prefix("sha256:").map(hex::FromHex::from_hex);
        bytes.and_then(Result::ok).ok_or_else(|| Error::Algorithm.in_layer(digest))
    }
}

impl SourceImage {
    /// An image with no layers and no settings.
    pub fn blank(platform: Platform) -> Self {
        let mut config = Object::from_iter([
            ("architecture".into(), json!(platform.architecture())),
            ("os".into(), json!(platform.os())),
            ("config".into(), json!({})),
        ]);
        config.extend(platform.variant().iter().map(|name| ("variant".into(), json!(name))));
        Self { descriptor: None, manifest: Object::new(), config, platform, layers: Vec::new() }
    }

    pub async fn read(repository: &Repository, document: &Document) -> Result<Self, Error> {
        let manifest = parse_object("manifest", &document.bytes)?;
        let layers: Option<Vec<Value>> = field("list of layers", manifest.get("layers"))?;
        let layers = layers.unwrap_or_default();
        let config = manifest.get("config").unwrap_or(&Value::Null);
        check_is_image(document, config, &layers)?;

        let config = repository.read_blob(&descriptor(config)?, MAX_CONFIG_SIZE).await?;
        let config = parse_object("config", &config)?;
        let platform = platform(&config)?;
        let diff_ids = config.get("rootfs").and_then(|rootfs| rootfs.get("diff_ids"));
        let diff_ids =
            field::<Option<Vec<String>>>("list of diff IDs", diff_ids)?.unwrap_or_default();
        if diff_ids.len() != layers.len() {
            return Err(Error::LayerCount { layers: layers.len(), diff_ids: diff_ids.len() });
        }
        let layers = layers
            .iter()
            .zip(diff_ids)
            .map(|(layer, diff_id)| Ok(SourceLayer { descriptor: descriptor(layer)?, diff_id }));
        let layers = layers.collect::<Result<_, Error>>()?;
        Ok(Self {
            descriptor: Some(document.descriptor.clone()),
            manifest,
            config,
            platform,
            layers,
        })
    }

    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.descriptor.size()).fold(0, u64::saturating_add)
    }
}

fn check_is_image(document: &Document, config: &Value, layers: &[Value]) -> Result<(), NotAnImage> {
    let is_rafs = |layer: &Value| {
        media_type(layer) == BLOB_MEDIA_TYPE || layer["annotations"][BOOTSTRAP_ANNOTATION] == "true"
    };
    if layers.iter().any(is_rafs) {
        return Err(NotAnImage::Converted);
    }
    match media_type(config) {
        "" => return Err(NotAnImage::Artifact(document.descriptor.media_type().to_string())),
        name if name == DOCKER_CONFIG || MediaType::ImageConfig == name.into() => {}
        name => return Err(NotAnImage::Artifact(name.into())),
    }
    let is_tar = |name: &str| {
        let compression = TAR_MEDIA_TYPES.iter().find_map(|tar| name.strip_prefix(tar));
        matches!(compression, Some("" | "+gzip" | "+zstd" | ".gzip" | ".zstd"))
    };
    match layers.iter().map(media_type).find(|name| !is_tar(name)) {
        Some(name) => Err(NotAnImage::Artifact(name.into())),
        None => Ok(()),
    }
}

pub fn media_type(descriptor: &Value) -> &str {
    descriptor["mediaType"].as_str().unwrap_or_default()
}

pub fn is_manifest_or_index(descriptor: &Value) -> bool {
    let media_type = media_type(descriptor).into();
    is_index(&media_type)
        || [MediaType::ImageManifest, DOCKER_MANIFEST.into()].contains(&media_type)
}

/// Fails unless each of `wanted` is among `offered`.
pub fn require_platforms(wanted: &[Platform], offered: &[Platform]) -> Result<(), Error> {
    let missing =
        wanted.iter().find(|one| !offered.iter().any(|other| platform_matches(one, other)));
    missing.map_or(Ok(()), |missing| Err(no_platform(missing, offered)))
}

pub fn no_platform(wanted: &Platform, offered: &[Platform]) -> Error {
    let offered: Vec<_> = offered.iter().map(format_platform).collect();
    Error::Platform { wanted: format_platform(wanted), offered: offered.join(", ") }
}

/// Reads only what it takes to fetch the content, so that no other field can be in the way.
pub fn descriptor(value: &Value) -> Result<Descriptor, Error> {
    let digest: Digest = field("digest", value.get("digest"))?;
    Ok(Descriptor::new(media_type(value).into(), field("size", value.get("size"))?, digest))
}

/// The Linux platform that a config or an index entry's `platform` names.
pub fn platform(object: &Object) -> Result<Platform, Error> {
    let text = |key| field::<Option<String>>("platform", object.get(key));
    if let Some(system) = text("os")?.filter(|name| !matches!(&**name, "" | "linux")) {
        return Err(NotAnImage::System(system).into());
    }
    let mut platform = Platform::default();
    platform.set_os("linux".into()).set_variant(text("variant")?.filter(|name| !name.is_empty()));
    platform.set_architecture(text("architecture")?.as_deref().unwrap_or("unknown").into());
    Ok(platform)
}

pub fn parse_object(what: &'static str, bytes: &[u8]) -> Result<Object, Error> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).map_err(|source| Error::Json { what, source })
}

/// A missing field reads as null.
pub fn field<'a, T: Deserialize<'a>>(
    what: &'static str,
    value: Option<&'a Value>,
) -> Result<T, Error> {
    T::deserialize(value.unwrap_or(&Value::Null)).map_err(|source| Error::Json { what, source })
}
