//! The manifest of a RAFS image, or of an ordinary one with its companion, and which of its layers is what.

use lazuli_rafs::oci::{BOOTSTRAP_ANNOTATION, PACK_ANNOTATION};
use lazuli_registry::oci::{Descriptor, Digest, ImageManifest};
use lazuli_registry::{Document, Manifest};

use crate::pack::{index_key, proof_key};
use crate::{Companion, Result};

pub const MAX_CONFIG_SIZE: u64 = 16 << 20;

/// An image manifest whose last layer is a bootstrap. A companion's layers count as its image's last.
#[derive(Debug, Clone)]
pub struct RafsManifest {
    /// The image's own manifest.
    pub document: Document,
    parsed: ImageManifest,
    companion: Option<Companion>,
}

/// The value of one of a layer's annotations.
pub fn annotation<'a>(layer: &'a Descriptor, key: &str) -> Option<&'a str> {
    layer.annotations().as_ref()?.get(key).map(String::as_str)
}

impl RafsManifest {
    /// Gives `None` for an index, and for the manifest of an ordinary image.
    pub fn parse(document: &Document) -> Result<Option<Self>> {
        let Manifest::Image(parsed) = document.parse()? else { return Ok(None) };
        let last = parsed.layers().last();
        let is_rafs = last.is_some_and(|layer| annotation(layer, BOOTSTRAP_ANNOTATION).is_some());
        Ok(is_rafs.then(|| Self { document: document.clone(), parsed, companion: None }))
    }

    /// Joins the manifest of an ordinary image and its companion.
    pub fn with_companion(document: &Document, companion: Companion) -> Result<Self> {
        let Manifest::Image(mut parsed) = document.parse()? else {
            let what = format!("manifest {}", document.descriptor.digest());
            let reason = "it is an index inside an index".into();
            return Err(lazuli_registry::Error::Unusable { what, reason }.into());
        };
        // The image's annotations must not make one of its layers a pack or a seal.
        for layer in parsed.layers_mut() {
            layer.set_annotations(None);
        }
        parsed.layers_mut().extend(companion.layers.iter().cloned());
        Ok(Self { document: document.clone(), parsed, companion: Some(companion) })
    }

    /// What makes an ordinary image lazy. A converted one has none.
    pub fn companion(&self) -> Option<&Companion> {
        self.companion.as_ref()
    }

    /// The layers that the image's own manifest lists.
    pub(crate) fn own_layers(&self) -> &[Descriptor] {
        let added = self.companion().map_or(0, |companion| companion.layers.len());
        &self.layers()[..self.layers().len() - added]
    }

    /// The image's id. With its companion's, it covers everything that can change a byte of the image.
    pub fn digest(&self) -> &Digest {
        self.document.descriptor.digest()
    }

    /// Describes the image's config.
    pub fn config(&self) -> &Descriptor {
        self.parsed.config()
    }

    /// All layers, lowest first.
    pub fn layers(&self) -> &[Descriptor] {
        self.parsed.layers()
    }

    /// The last layer.
    pub fn bootstrap_layer(&self) -> &Descriptor {
        &self.layers()[self.layers().len() - 1]
    }

    /// The layer of the start-up pack, and the annotation that describes its index.
    pub fn pack_layer(&self) -> Option<(&Descriptor, &str)> {
        self.layers().iter().find_map(|layer| Some((layer, annotation(layer, PACK_ANNOTATION)?)))
    }

    /// The [`crate::Category::Document`] keys of what the image needs to open without its source,
    /// besides each blob's [`crate::context_key`].
    pub fn document_keys(&self) -> Vec<String> {
        let mut keys = vec![self.digest().to_string(), self.config().digest().to_string()];
        keys.extend(self.companion().map(|companion| companion.digest().to_string()));
        if let Some((layer, annotation)) = self.pack_layer()
            && let Ok(location) = annotation.parse()
        {
            keys.extend([index_key(&location), proof_key(&location, layer.digest())]);
        }
        keys
    }

    /// The manifest that this one says it is about, if it is a referrer.
    pub(crate) fn subject(&self) -> Option<&Digest> {
        self.parsed.subject().as_ref().map(Descriptor::digest)
    }
}
