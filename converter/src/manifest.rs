//! Which blobs an image's manifest lists, and the history that goes with them.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use lazuli_rafs::oci::{BLOB_ANNOTATION, BLOB_MEDIA_TYPE, ORIGIN_ANNOTATION, REFERENCE_ANNOTATION};
use lazuli_registry::Repository;
use lazuli_registry::oci::Descriptor;
use serde_json::{Value, json};

use crate::base::BaseImage;
use crate::layers::Built;
use crate::records::blob_descriptor;
use crate::source::{self, Object, SourceLayer};
use crate::{Error, Job};

const COPIES_AT_ONCE: usize = 4;
const CREATED_BY: &str = "lazuli convert";

#[derive(Debug)]
pub struct Blobs {
    /// For each source layer, the blob that takes its place. There is none for a layer without file
    /// data, one that is folded into the layer below, or one whose blob is listed already.
    pub per_layer: Vec<Option<Value>>,
    /// The base's blobs and the indexed gzip layers. Listing them keeps a registry from collecting
    /// them, and makes every tool copy them with the image.
    pub borrowed: Vec<Value>,
}

impl Job<'_> {
    pub(crate) fn own_blobs(self, built: &Built, mut layers: &[SourceLayer]) -> Blobs {
        let mut listed = HashSet::new();
        let mut per_layer = Vec::new();
        for (part, history) in built.parts.iter().zip(&built.histories) {
            let blob = blob_descriptor(part).filter(|blob| listed.insert(blob.digest().clone()));
            per_layer.push(blob.map(|blob| {
                let mut layer = blob_layer(&blob);
                if let Some(origin) = &history.origin {
                    layer["annotations"][ORIGIN_ANNOTATION] = origin.to_string().into();
                }
                if let Some(source) = layers.first().filter(|_| self.options.index_only) {
                    layer["annotations"][REFERENCE_ANNOTATION] = json!(source.descriptor.digest());
                }
                layer
            }));
            per_layer.extend((1..part.layer_count()).map(|_| None));
            layers = layers.get(part.layer_count()..).unwrap_or_default();
        }
        Blobs { per_layer, borrowed: Vec::new() }
    }

    /// Brings those blobs of `used` to the destination that are not the image's own.
    pub(crate) async fn borrow(
        self,
        blobs: &mut Blobs,
        used: Vec<String>,
        (source, layers): (&Repository, &[SourceLayer]),
        base: Option<&BaseImage<'_>>,
    ) -> Result<(), Error> {
        let mut copies = Vec::new();
        for id in used {
            if blobs.all().any(|own| own["digest"] == format!("sha256:{id}")) {
                continue;
            }
            let indexed = layers.iter().find(|layer| layer.descriptor.digest().digest() == id);
            let (from, layer) = match base {
                Some(base) => (base.repository, base.image.layer(&id).cloned()),
                None => (source, indexed.map(|layer| blob_layer(&layer.descriptor))),
            };
            let layer = layer.ok_or(Error::Unlisted(id))?;
            copies.push((source::descriptor(&layer)?, from));
            blobs.borrowed.push(layer);
        }
        let copies = stream::iter(0..copies.len())
            .map(|number| self.destination.copy_blob(&copies[number].0, copies[number].1));
        Ok(copies.buffer_unordered(COPIES_AT_ONCE).try_collect().await?)
    }
}

impl Blobs {
    pub fn all(&self) -> impl Iterator<Item = &Value> {
        self.per_layer.iter().flatten().chain(&self.borrowed)
    }

    /// Keeps every step, and one step that is not marked empty for each layer, as Docker demands.
    pub fn update_history(&self, config: &mut Object) {
        let Some(Value::Array(history)) = config.get_mut("history") else { return };
        let steps = history.iter_mut().filter(|step| step["empty_layer"] != true);
        for (step, blob) in steps.filter_map(Value::as_object_mut).zip(&self.per_layer) {
            if blob.is_none() {
                step.insert("empty_layer".into(), true.into());
            }
        }
        let step = |comment| json!({ "created_by": CREATED_BY, "comment": comment });
        history.extend(self.borrowed.iter().map(|_| step("shared data")));
        history.push(step("RAFS v6 bootstrap"));
    }
}

pub fn blob_layer(blob: &Descriptor) -> Value {
    json!({
        "mediaType": BLOB_MEDIA_TYPE,
        "digest": blob.digest(),
        "size": blob.size(),
        "annotations": { BLOB_ANNOTATION: "true" },
    })
}
