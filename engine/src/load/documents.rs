//! Manifests, indexes and configs in the cache.
//!
//! All images share the documents that are named by digest. So such a document is stored as its
//! bytes alone, and is checked against its name on every read. Its media type comes from its
//! content, which the digest covers and an index's claim does not.

use bytes::Bytes;
use lazuli_registry::oci::Digest;
use lazuli_registry::{Document, sha256};

use crate::Result;
use crate::cache::{Cache, Shelf};

/// The bytes that have this digest, if the cache holds them.
pub fn get(cache: &Cache, digest: &Digest) -> Option<Bytes> {
    let stored = cache.get(Shelf::Documents, digest.as_ref())?;
    // Version 0.1 stored every manifest after its media type.
    let without_type = after_first_line(&stored);
    [stored].into_iter().chain(without_type).find(|bytes| sha256(bytes) == *digest)
}

/// Stores bytes that were checked against `digest`.
pub fn put(cache: &Cache, digest: &Digest, bytes: &[u8]) -> Result<()> {
    if get(cache, digest).is_none() {
        cache.put(Shelf::Documents, digest.as_ref(), bytes)?;
    }
    Ok(())
}

/// The manifest or index that has this digest, if the cache holds it.
pub fn get_manifest(cache: &Cache, digest: &Digest) -> Option<Document> {
    Document::from_content(get(cache, digest)?).ok()
}

/// What a repository last answered to the question `key`, which names that repository.
pub fn get_answer(cache: &Cache, shelf: Shelf, key: &str) -> Option<Document> {
    Document::from_content(after_first_line(&cache.get(shelf, key)?)?).ok()
}

/// An answer is stored as its media type, a newline and its bytes.
pub fn put_answer(cache: &Cache, shelf: Shelf, key: &str, document: &Document) -> Result<()> {
    let media_type = document.descriptor.media_type().to_string().replace('\n', " ");
    let content = [media_type.as_bytes(), b"\n", &document.bytes].concat();
    if cache.get(shelf, key).is_none_or(|known| known != content) {
        cache.put(shelf, key, &content)?;
    }
    Ok(())
}

fn after_first_line(content: &Bytes) -> Option<Bytes> {
    let newline = content.iter().position(|&byte| byte == b'\n')?;
    Some(content.slice(newline + 1..))
}
