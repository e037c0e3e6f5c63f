//! Converts only the lowest layers of an image.

use std::time::Instant;

use lazuli_image::chain_ids_of;
use lazuli_registry::Repository;
use lazuli_registry::oci::Digest;

use crate::source::SourceImage;
use crate::{Error, Job, Options, Purpose, Tally};

/// Makes an image with no settings of those layers of the manifest `source` that have this chain ID.
/// Each is checked against its diff ID. Returns the digest of the new manifest.
pub async fn convert_lowest_layers(
    source: &Repository,
    chain_id: &str,
    destination: &Repository,
) -> Result<Digest, Error> {
    let started = Instant::now();
    let SourceImage { platform, mut layers, .. } =
        SourceImage::read(source, &source.resolve().await?).await?;
    let chain_ids = chain_ids_of(layers.iter().map(|layer| layer.diff_id.clone()));
    let top = chain_ids.iter().position(|id| id == chain_id);
    layers.truncate(top.ok_or_else(|| Error::NoChain(chain_id.into()))? + 1);

    let job = Job {
        destination,
        options: &Options::default(),
        progress: &|_| (),
        tally: &Tally::default(),
        bases: &[],
        purpose: Purpose::Image,
    };
    let built = job.build_layers(source, &layers, None).await?;
    let lowest = SourceImage { layers, ..SourceImage::blank(platform) };
    let (document, image) = job.assemble(source, lowest, built, None, started).await?;
    Ok(job.publish(&document, vec![image], started).await?.digest)
}
