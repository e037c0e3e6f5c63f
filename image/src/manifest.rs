//! The manifest of a RAFS image, and which of its layers is what.

use lazuli_rafs::oci::{BOOTSTRAP_ANNOTATION, PACK_ANNOTATION};
use lazuli_registry::oci::{Descriptor, Digest, ImageManifest};
use lazuli_registry::{Document, Manifest};

use crate::Result;
use crate::pack::{index_key, proof_key};

pub const MAX_CONFIG_SIZE: u64 = 16 << 20;

/// An image manifest whose last layer is a bootstrap.
#[derive(Debug, Clone)]
pub struct RafsManifest {
    pub document: Document,
    parsed: ImageManifest,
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
        Ok(is_rafs.then(|| Self { document: document.clone(), parsed }))
    }

    /// The image's id. It covers everything that can change a byte of the image.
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
