//! Gives each layer a part: one from an earlier run, or one streamed through the builder.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::try_join;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use lazuli_builder::{Builder, Part, PartWriter, Storage, limits};
use lazuli_registry::Repository;
use serde_json::json;

use crate::base::BaseImage;
use crate::pipe::{BlobWriter, LayerReader, oci_digest};
use crate::records::{Listed, Origin, fingerprint};
use crate::source::SourceLayer;
use crate::{Error, Job, LayerReport, Progress, Purpose, blocking};

const LOOKUPS_AT_ONCE: usize = 8;

/// An image's parts, lowest first, whose blobs are all in the destination.
#[derive(Debug)]
pub struct Built {
    pub builder: Arc<Builder>,
    pub parts: Vec<Part>,
    /// One for each part.
    pub histories: Vec<History>,
}

#[derive(Debug, Default)]
pub struct History {
    pub reused: bool,
    /// If the blob depends on its layers alone.
    pub origin: Option<Origin>,
}

/// How the layers of one image are converted.
#[derive(Clone, Copy)]
struct Plan<'a> {
    builder: &'a Arc<Builder>,
    source: &'a Repository,
    base: Option<&'a BaseImage<'a>>,
}

/// The layers of one part.
struct Group<'a> {
    layers: &'a [SourceLayer],
    storage: Storage,
    /// Of their content and of how it is converted.
    fingerprint: String,
    /// That of their record.
    tag: String,
}

impl Job<'_> {
    pub(crate) async fn build_folder(
        self,
        folder: &Path,
        base: Option<&BaseImage<'_>>,
    ) -> Result<Built, Error> {
        let builder = self.builder(base)?;
        let folder = folder.to_owned();
        let fill = move |part: &mut PartWriter<_>| Ok(part.add_folder(&folder)?);
        let part = self.build_part(&builder, Storage::Difference, fill).await?.part;
        Ok(Built { builder, parts: vec![part], histories: vec![History::default()] })
    }

    fn builder(self, base: Option<&BaseImage>) -> Result<Arc<Builder>, Error> {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        crate::malloc::map_large_allocations();
        let chunks = base.map(|base| base.chunks.clone()).unwrap_or_default();
        Ok(Builder::new(&self.options.builder, chunks)?.into())
    }

    /// Each layer gets a part of its own, until only one blob is left for all the rest.
    pub(crate) async fn build_layers(
        self,
        source: &Repository,
        mut layers: &[SourceLayer],
        base: Option<&BaseImage<'_>>,
    ) -> Result<Built, Error> {
        let builder = self.builder(base)?;
        let plan = Plan { builder: &builder, source, base };
        let mut made = Vec::new();
        let mut free =
            limits::BLOBS.most as usize - base.map_or(0, |base| base.chunks.blob_count());
        while !layers.is_empty() {
            // Whether a layer needs a blob shows only once it is built, hence the rounds.
            let (count, per_part) = match free {
                _ if layers.len() <= free => (layers.len(), 1),
                1 => (layers.len(), layers.len()),
                _ => (free - 1, 1),
            };
            let round;
            (round, layers) = layers.split_at(count);
            let groups = round.chunks(per_part).map(|layers| self.group(plan, layers));
            let built = self.build_groups(plan, &groups.collect::<Result<Vec<_>, _>>()?).await?;
            free -= built.iter().filter_map(|(part, _)| part.blob()).count();
            made.extend(built);
        }
        let (parts, histories) = made.into_iter().unzip();
        Ok(Built { builder, parts, histories })
    }

    fn group<'g>(self, plan: Plan, layers: &'g [SourceLayer]) -> Result<Group<'g>, Error> {
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
        let content = fingerprint(&json!([self.options.builder.recipe(), diff_ids]));
        let (storage, variant) = match plan.base {
            _ if self.purpose == Purpose::Comparison => (Storage::Nowhere, "nowhere"),
            // An index is for one layer, so layers that must share a blob are converted.
            _ if self.purpose == Purpose::Companion && layers.len() == 1 => {
                let digest = layers[0].sha256()?;
                let size = layers[0].descriptor.size();
                (Storage::LayerIndex { digest, size }, "layer index")
            }
            _ if self.options.index_only => {
                let digest = layers[0].sha256()?;
                let size = layers[0].descriptor.size();
                (Storage::Layer { digest, size }, "index")
            }
            // A layer that the base has as a whole is best shared as a whole.
            Some(base) if base.listing(&content).is_none() => {
                (Storage::Difference, base.identity.as_str())
            }
            _ => (Storage::Blob, "blob"),
        };
        let stored =
            layers.iter().map(|layer| (layer.descriptor.digest(), layer.descriptor.size()));
        let key = fingerprint(&json!([content, variant, stored.collect::<Vec<_>>()]));
        Ok(Group { layers, storage, fingerprint: content, tag: format!("lazuli-{key}") })
    }

    /// Makes a part of each group, several at once. The largest start first so as not to end last.
    async fn build_groups(
        self,
        plan: Plan<'_>,
        groups: &[Group<'_>],
    ) -> Result<Vec<(Part, History)>, Error> {
        let lookups = stream::iter(0..groups.len()).map(|number| {
            let group = &groups[number];
            let in_base = plan
                .base
                .and_then(|base| Some((base.repository, base.listing(&group.fingerprint)?)));
            self.recall(plan.builder, &group.tag, in_base)
        });
        let recalled: Vec<_> = lookups.buffered(LOOKUPS_AT_ONCE).collect().await;
        let mut order: Vec<_> = recalled.into_iter().enumerate().collect();
        order.sort_by_key(|(number, _)| Reverse(groups[*number].layers[0].descriptor.size()));
        let parts = stream::iter(order).map(|(number, recalled)| {
            self.complete(plan, &groups[number], recalled).map_ok(move |made| (number, made))
        });
        let at_once = self.options.builder.threads.get().clamp(3, 6);
        let mut parts: Vec<_> = parts.buffer_unordered(at_once).try_collect().await?;
        parts.sort_by_key(|(number, _)| *number);
        Ok(parts.into_iter().map(|(_, made)| made).collect())
    }

    async fn complete(
        self,
        plan: Plan<'_>,
        group: &Group<'_>,
        recalled: Option<Listed>,
    ) -> Result<(Part, History), Error> {
        let reused = recalled.is_some();
        let Listed { part, listing } = match recalled {
            Some(listed) => {
                for layer in group.layers {
                    self.count(Progress::Reused(layer.descriptor.size()));
                }
                listed
            }
            None => {
                let listed = match self.build_group(plan, group.layers, group.storage).await {
                    Err(error)
                        if self.purpose == Purpose::Companion && error.is_not_indexable() =>
                    {
                        self.build_group(plan, group.layers, Storage::Blob).await?
                    }
                    other => other?,
                };
                self.record(&group.tag, &listed).await;
                listed
            }
        };
        let origin = Origin { fingerprint: group.fingerprint.clone(), listing };
        Ok((part, History { reused, origin: (group.storage == Storage::Blob).then_some(origin) }))
    }

    async fn build_group(
        self,
        plan: Plan<'_>,
        layers: &[SourceLayer],
        storage: Storage,
    ) -> Result<Listed, Error> {
        let (senders, readers): (Vec<_>, Vec<_>) =
            layers.iter().map(|layer| LayerReader::new(&layer.descriptor)).unzip();
        let download = async {
            for (SourceLayer { descriptor, .. }, pieces) in layers.iter().zip(senders) {
                let download = self.download(plan.source, descriptor, pieces).await;
                download.map_err(|error| Error::from(error).in_layer(descriptor.digest()))?;
            }
            Ok(())
        };
        let layers = layers.to_vec();
        let build = self.build_part(plan.builder, storage, move |part| {
            layers.iter().zip(readers).try_for_each(|(layer, reader)| {
                add_layer(part, layer, reader)
                    .map_err(|error| error.in_layer(layer.descriptor.digest()))
            })
        });
        Ok(try_join(download, build).await?.1)
    }

    /// Runs `fill` on a thread of its own, and uploads the blob as it grows.
    async fn build_part(
        self,
        builder: &Arc<Builder>,
        storage: Storage,
        fill: impl FnOnce(&mut PartWriter<BlobWriter>) -> Result<(), Error> + Send + 'static,
    ) -> Result<Listed, Error> {
        let builder = builder.clone();
        let (sink, messages) = BlobWriter::new();
        let build = blocking(move || {
            let mut part = builder.part(storage, sink);
            fill(&mut part)?;
            Ok(Listed::new(part.finish()?))
        });
        Ok(try_join(self.upload(messages).err_into(), build).await?.1)
    }
}

impl Built {
    /// Says which of these layers, of which the parts were made, were not read.
    pub fn layer_reports(&self, layers: &[SourceLayer]) -> Vec<LayerReport> {
        let reused = self.parts.iter().zip(&self.histories);
        let reused = reused.flat_map(|(part, history)| vec![history.reused; part.layer_count()]);
        let reports = layers.iter().zip(reused).map(|(layer, reused)| LayerReport {
            digest: layer.descriptor.digest().clone(),
            size: layer.descriptor.size(),
            reused,
        });
        reports.collect()
    }

    /// Merges the parts of these layers.
    pub fn bootstrap(self, layers: &[SourceLayer]) -> Result<Vec<u8>, Error> {
        self.builder.bootstrap(self.parts).map_err(|error| match error {
            lazuli_builder::Error::Merge { layer, source } if layer < layers.len() => {
                Error::from(*source).in_layer(layers[layer].descriptor.digest())
            }
            other => other.into(),
        })
    }
}

fn add_layer(
    part: &mut PartWriter<BlobWriter>,
    layer: &SourceLayer,
    reader: LayerReader,
) -> Result<(), Error> {
    let actual = oci_digest(part.add_tar(reader)?);
    if actual.as_ref() != layer.diff_id {
        return Err(Error::DiffId { expected: layer.diff_id.clone(), actual });
    }
    Ok(())
}
