//! Skips the layers of an ordinary image that has a companion.
//!
//! Other images will be put on top of any layer that is filed under its real chain ID. So a layer is
//! skipped only if the companion vouches for that chain ID, and only once the image is mounted.
//! The top layer stands for the whole image, and `lower_layers` gives files to the others on demand.
//! Whatever goes wrong here, containerd is left to unpack the image.

use std::collections::BTreeMap;
use std::io;

use lazuli_engine::{CompanionPrefix, CompanionProblem, Companions, describe};
use lazuli_registry::Reference;
use parking_lot::Mutex;

use super::api::{KeyRequest, Timestamp};
use super::database::{Content, LazyImage, Record, Voucher};
use super::{Snapshotter, at, layers};

/// A layer that is asked for this soon after its parent, for the same manifest, is part of its pull.
const SAME_PULL_SECONDS: i64 = 60;
/// The values of the metric's label.
const REASONS: [&str; 7] =
    ["missing", "denied", "other_manifest", "newer_version", "damaged", "registry", "mount"];

/// How many pulls containerd was left to unpack, by reason.
pub struct FallbackCounts(Mutex<BTreeMap<&'static str, u64>>);

impl Default for FallbackCounts {
    fn default() -> Self {
        Self(Mutex::new(REASONS.map(|reason| (reason, 0)).into()))
    }
}

/// Why containerd has to unpack an image.
#[derive(Debug, thiserror::Error)]
enum Fallback {
    #[error(transparent)]
    Lookup(#[from] lazuli_engine::Error),
    #[error(transparent)]
    Mount(#[from] super::Error),
    #[error("its companion does not vouch for the layer {0}")]
    NotVouched(String),
}

impl Fallback {
    fn reason(&self) -> &'static str {
        match self {
            Self::Lookup(error) => match error.companion_problem() {
                Some(CompanionProblem::Missing(_)) => "missing",
                Some(CompanionProblem::Denied(_)) => "denied",
                Some(CompanionProblem::OtherManifest(_)) => "other_manifest",
                Some(CompanionProblem::NewerVersion(_)) => "newer_version",
                Some(CompanionProblem::Damaged(_)) => "damaged",
                None => "registry",
            },
            Self::Mount(_) => "mount",
            Self::NotVouched(_) => "damaged",
        }
    }
}

/// What a skipped layer is recorded with.
pub type Skipped = (Content, Option<Voucher>);

impl Snapshotter {
    /// How many pulls of ordinary images were not lazy since the daemon started, for each reason.
    pub fn companion_fallbacks(&self) -> Vec<(&'static str, u64)> {
        self.fallbacks.0.lock().clone().into_iter().collect()
    }

    /// Gives `None` if containerd has to unpack this plain layer.
    pub(super) fn skip_by_companion(&self, request: &KeyRequest) -> Option<Skipped> {
        let prefix = self.settings.companions.as_ref()?;
        if !layers::is_being_unpacked(&request.key) {
            return None;
        }
        let (name, reference) = layers::source(&request.labels).ok()?;
        let chain = request.labels.get(layers::CHAIN_ID)?;
        // The first layer that containerd lacks decides for the whole pull.
        let parent = self.parent_in_same_pull(request, &reference);
        if parent.as_ref().is_some_and(|parent| matches!(parent.content, Content::Files)) {
            return None;
        }
        let known = parent.and_then(|parent| parent.voucher).map(|voucher| voucher.companions);
        let attempt = || {
            let companions = match known {
                Some(companions) => Some(companions),
                None => self.find_companion(&reference, prefix)?,
            };
            let voucher = companions.map(|companions| Voucher { reference, companions });
            voucher
                .map(|voucher| self.vouch(&request.snapshotter, &name, chain, voucher))
                .transpose()
        };
        attempt().unwrap_or_else(|fallback: Fallback| {
            let reason = fallback.reason();
            *self.fallbacks.0.lock().entry(reason).or_default() += 1;
            tracing::warn!(image = name, reason, "containerd unpacks it: {}", describe(&fallback));
            None
        })
    }

    fn parent_in_same_pull(&self, request: &KeyRequest, image: &Reference) -> Option<Record> {
        let parent = self.database.lock().get(&request.snapshotter, &request.parent).ok()?.clone();
        let is_recent = Timestamp::now().seconds - parent.created.seconds < SAME_PULL_SECONDS;
        let is_same_image = layers::source(&parent.labels).is_ok_and(|(_, of)| of == *image);
        (is_recent && is_same_image).then_some(parent)
    }

    /// Names the companion by digest. A converted image has none.
    fn find_companion(
        &self,
        image: &Reference,
        prefix: &CompanionPrefix,
    ) -> Result<Option<Companions>, Fallback> {
        let request = self.open_request(image, Some(&prefix.clone().into()));
        Ok(self.host.pin_request(&request)?.companions)
    }

    fn vouch(
        &self,
        plugin: &str,
        name: &str,
        chain: &str,
        voucher: Voucher,
    ) -> Result<Skipped, Fallback> {
        let image = self.mount_image(plugin, &voucher.reference, Some(&voucher.companions))?;
        // An image opens only if its companion vouches for the diff IDs in its config.
        let vouched = self.mounted_chain_ids(&voucher.reference);
        let position = vouched.iter().position(|id| id == chain);
        let position = position.ok_or_else(|| Fallback::NotVouched(chain.into()))?;
        if position + 1 < vouched.len() {
            return Ok((Content::Skipped(name.into()), Some(voucher)));
        }
        let synced = self.host.cache().sync_metadata().map_err(io::Error::other);
        synced.map_err(at(self.host.cache_folder()))?;
        tracing::info!(image = name, "pulled lazily through its companion");
        Ok((Content::Lazy(LazyImage { name: name.into(), ..image }.into()), None))
    }
}
