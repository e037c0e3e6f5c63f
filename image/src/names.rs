//! What a tag or a digest names, with or without the registry.

use std::time::Duration;

use lazuli_registry::{Document, Reference, Repository};

use crate::{Category, Result, Storage, documents};

/// How long a registry may take over a tag before its last answer is used.
const TAG_TIMEOUT: Duration = Duration::from_secs(5);

/// What the registry had to do with the result of a look-up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// It gave the document just now, to this asker.
    Answered,
    /// The document was known by its digest.
    NotAsked,
    /// The document is its last answer.
    Unreachable,
}

/// The manifest or index that the reference names. A digest needs no registry once it is known.
pub async fn look_up(
    storage: &dyn Storage,
    repository: &Repository,
    notices: &mut Vec<String>,
) -> Result<(Document, Freshness)> {
    let reference = repository.reference();
    let last_answer = last_answer(storage, reference);
    let known = match reference.digest() {
        None => last_answer,
        Some(pinned) => last_answer
            .filter(|document| document.descriptor.digest() == pinned)
            .or_else(|| documents::get_manifest(storage, pinned)),
    };
    let (document, freshness) = match known {
        None => (repository.resolve().await?, Freshness::Answered),
        Some(known) if reference.digest().is_some() => (known, Freshness::NotAsked),
        Some(known) => match ask_briefly(repository, notices).await? {
            Some(document) => (document, Freshness::Answered),
            None => (known, Freshness::Unreachable),
        },
    };
    match documents::put_answer(storage, Category::Tag, &reference.to_string(), &document) {
        // A restart opens each image by digest, and must do so on a full disk too.
        Err(error) if error.is_full() && reference.digest().is_some() => {}
        other => other?,
    }
    Ok((document, freshness))
}

/// What the last look-up of this name gave.
pub fn last_answer(storage: &dyn Storage, name: &Reference) -> Option<Document> {
    documents::get_answer(storage, Category::Tag, &name.to_string())
}

/// Asks for what the reference names, on behalf of a caller who has an earlier answer.
/// Gives `None` and a notice if the registry cannot be reached.
pub async fn ask_briefly(
    repository: &Repository,
    notices: &mut Vec<String>,
) -> Result<Option<Document>> {
    match tokio::time::timeout(TAG_TIMEOUT, repository.resolve()).await {
        Ok(Ok(document)) => Ok(Some(document)),
        Ok(Err(error)) if !error.is_unreachable() => Err(error.into()),
        _ => {
            let name = repository.reference();
            notices
                .push(format!("the registry cannot be reached; using {name} as it was last seen"));
            Ok(None)
        }
    }
}
