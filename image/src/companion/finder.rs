//! Finds the companion of an ordinary manifest.

use lazuli_registry::oci::Digest;
use lazuli_registry::{Client, Reference, Repository};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Companion, CompanionPrefix, CompanionProblem};
use crate::names::{self, Freshness};
use crate::{Error, ImageSource, RafsManifest, Result, Storage, documents};

/// Which companion an ordinary image is opened with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Companions {
    pub prefix: CompanionPrefix,
    /// The digest of the companion that the image was opened with before. Without one, the
    /// companion is looked up as a tag is.
    pub pinned: Option<Digest>,
}

impl From<CompanionPrefix> for Companions {
    fn from(prefix: CompanionPrefix) -> Self {
        Self { prefix, pinned: None }
    }
}

/// Serves all attempts to open one image. It touches nothing until a manifest proves ordinary.
#[derive(Debug)]
pub struct CompanionFinder {
    companions: Companions,
    client: Client,
    /// It is kept between attempts, since it knows which mirrors have lied.
    repository: Mutex<Option<Repository>>,
}

impl CompanionFinder {
    /// `client` has the credentials of whoever asks for the image.
    pub fn new(companions: Companions, client: Client) -> Self {
        Self { companions, client, repository: Mutex::default() }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.companions.pinned.is_some()
    }

    /// Where the blobs are of a manifest that was resolved in `image` with this finder.
    pub fn source(&self, image: Repository, manifest: &RafsManifest) -> Result<ImageSource> {
        let Some(companion) = manifest.companion() else { return Ok(image.into()) };
        Ok(ImageSource::with_companion(image, self.open(&companion.reference)?, manifest))
    }

    /// The companion that the registry has now for `manifest`, which was just read from `image`.
    pub async fn find(
        &self,
        storage: &dyn Storage,
        image: &Reference,
        manifest: &Digest,
        notices: &mut Vec<String>,
    ) -> Result<Companion> {
        let mut name = self.companions.prefix.companion_of(image, manifest)?;
        if let Some(pinned) = &self.companions.pinned {
            name = name.with_digest(pinned.clone());
        }
        let repository = self.client.open(&name)?;
        let (document, _) = match names::look_up(storage, &repository, notices).await {
            Err(error) if !self.is_pinned() => return Err(explain(error, image, &name)),
            other => other?,
        };
        let companion = Companion::parse(&name, document, manifest)?;
        documents::put(storage, companion.digest(), &companion.document.bytes)?;
        Ok(companion)
    }

    /// The same for a manifest that may have come from the storage, which all askers share.
    ///
    /// A companion holds the image's content. So it is fetched only for an asker whom the image's
    /// registry has just answered, and in an outage only the one that was fetched before is used.
    pub(crate) async fn find_for_asker(
        &self,
        storage: &dyn Storage,
        image: &Repository,
        manifest: &Digest,
        freshness: Freshness,
        notices: &mut Vec<String>,
    ) -> Result<Companion> {
        let is_allowed = match freshness {
            _ if self.is_pinned() => true,
            Freshness::Answered => true,
            Freshness::NotAsked => names::ask_briefly(image, notices).await?.is_some(),
            Freshness::Unreachable => false,
        };
        if !is_allowed {
            let name = self.companions.prefix.companion_of(image.reference(), manifest)?;
            if let Some(document) = names::last_answer(storage, &name) {
                let companion = Companion::parse(&name, document, manifest)?;
                documents::put(storage, companion.digest(), &companion.document.bytes)?;
                return Ok(companion);
            }
            image.resolve().await?;
        }
        self.find(storage, image.reference(), manifest, notices).await
    }

    fn open(&self, name: &Reference) -> Result<Repository> {
        let mut kept = self.repository.lock();
        match &*kept {
            Some(repository) if repository.reference() == name => Ok(repository.clone()),
            _ => Ok(kept.insert(self.client.open(name)?).clone()),
        }
    }
}

/// Says what a failed look-up of a companion's tag means.
fn explain(error: Error, image: &Reference, name: &Reference) -> Error {
    let Error::Registry(cause) = &error else { return error };
    match **cause {
        lazuli_registry::Error::NotFound { .. } => {
            CompanionProblem::Missing(image.clone().into()).at(name)
        }
        lazuli_registry::Error::Denied { .. } => CompanionProblem::Denied(error.into()).at(name),
        _ => error.in_companion(name),
    }
}
