//! The names by which an image's user tells it from other images.

use lazuli_registry::oci::Digest;
use lazuli_registry::{parse_bounded_json, sha256};
use serde::{Deserialize, Serialize};

/// What stands for an image in the eyes of whoever opens it. Nothing that this does not cover may
/// change a byte that is read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Identity {
    /// The manifest's digest, which covers everything.
    #[default]
    ManifestDigest,
    /// The chain ID, as for containerd. It covers the config's diff IDs, and nothing in the
    /// manifest: whichever manifest with those diff IDs was pulled first serves all the others.
    ChainId,
}

/// The diff IDs that an image's config lists, lowest first.
pub fn diff_ids(config: &[u8]) -> lazuli_registry::Result<Vec<Digest>> {
    #[derive(Deserialize)]
    struct Config {
        rootfs: RootFs,
    }
    #[derive(Deserialize)]
    struct RootFs {
        diff_ids: Vec<Digest>,
    }
    let config: Config = parse_bounded_json("the image's config", config)?;
    Ok(config.rootfs.diff_ids)
}

/// The chain ID of each layer that an image's config lists, lowest first. A malformed one lists none.
pub fn chain_ids(config: &[u8]) -> Vec<String> {
    chain_ids_of(diff_ids(config).unwrap_or_default().iter().map(Digest::to_string))
}

/// The chain ID of each layer with these diff IDs, lowest first.
pub fn chain_ids_of(diff_ids: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut chain_ids: Vec<String> = Vec::new();
    for diff_id in diff_ids {
        chain_ids.push(match chain_ids.last() {
            Some(below) => sha256(format!("{below} {diff_id}").as_bytes()).to_string(),
            None => diff_id,
        });
    }
    chain_ids
}
