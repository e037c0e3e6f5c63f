//! Manifests, indexes and configs in the storage.
//!
//! All images share the documents that are named by digest. So such a document is stored as its
//! bytes alone, and is checked against its name on every read. Its media type comes from its
//! content, which the digest covers and an index's claim does not.

use bytes::Bytes;
use lazuli_registry::oci::Digest;
use lazuli_registry::{Document, sha256};

use crate::{Category, Error, Result, Storage};

/// The bytes that have this digest, if the storage holds them.
pub fn get(storage: &dyn Storage, digest: &Digest) -> Option<Bytes> {
    let stored = storage.get(Category::Document, digest.as_ref())?;
    // Version 0.1 stored every manifest after its media type.
    let without_type = after_first_line(&stored);
    [stored].into_iter().chain(without_type).find(|bytes| sha256(bytes) == *digest)
}

/// Stores bytes that were checked against `digest`.
pub fn put(storage: &dyn Storage, digest: &Digest, bytes: &[u8]) -> Result<()> {
    if get(storage, digest).is_none() {
        storage.put(Category::Document, digest.as_ref(), bytes).map_err(Error::Storage)?;
    }
    Ok(())
}

/// The manifest or index that has this digest, if the storage holds it.
pub fn get_manifest(storage: &dyn Storage, digest: &Digest) -> Option<Document> {
    Document::from_content(get(storage, digest)?).ok()
}

/// What a repository last answered to the question `key`, which names that repository.
pub fn get_answer(storage: &dyn Storage, category: Category, key: &str) -> Option<Document> {
    Document::from_content(after_first_line(&storage.get(category, key)?)?).ok()
}

/// An answer is stored as its media type, a newline and its bytes.
pub fn put_answer(
    storage: &dyn Storage,
    category: Category,
    key: &str,
    document: &Document,
) -> Result<()> {
    let media_type = document.descriptor.media_type().to_string().replace('\n', " ");
    let content = [media_type.as_bytes(), b"\n", &document.bytes].concat();
    if storage.get(category, key).is_none_or(|known| known != content) {
        storage.put(category, key, &content).map_err(Error::Storage)?;
    }
    Ok(())
}

fn after_first_line(content: &Bytes) -> Option<Bytes> {
    let newline = content.iter().position(|&byte| byte == b'\n')?;
    Some(content.slice(newline + 1..))
}
