//! The media types, annotations and file names that mark a RAFS image in a registry.

use std::io::{self, Read};

use crate::check_limit;
use crate::layout::MAX_BOOTSTRAP_SIZE;

pub const BLOB_MEDIA_TYPE: &str = "application/vnd.oci.image.layer.nydus.blob.v1";
/// On a RAFS manifest's descriptor, in an index that also holds the ordinary image.
pub const MANIFEST_ARTIFACT_TYPE: &str = "application/vnd.nydus.image.manifest.v1+json";
/// The older form of [`MANIFEST_ARTIFACT_TYPE`], in the platform's `os.features`.
pub const OS_FEATURE: &str = "nydus.remoteimage.v1";

pub const BLOB_ANNOTATION: &str = "containerd.io/snapshot/nydus-blob";
pub const BOOTSTRAP_ANNOTATION: &str = "containerd.io/snapshot/nydus-bootstrap";
pub const FS_VERSION_ANNOTATION: &str = "containerd.io/snapshot/nydus-fs-version";
pub const SOURCE_DIGEST_ANNOTATION: &str = "containerd.io/snapshot/nydus-source-digest";
/// On a layer that indexes a gzip layer. Its value is that layer's digest.
pub const REFERENCE_ANNOTATION: &str = "containerd.io/snapshot/nydus-ref";
/// On a blob that depends on one source layer alone. Equal values mean equal blobs.
pub const ORIGIN_ANNOTATION: &str = "lazuli.origin";
/// On the layer that is a start-up pack. Its value is a [`crate::pack::IndexLocation`].
pub const PACK_ANNOTATION: &str = "containerd.io/snapshot/lazuli-pack";
/// On the layer whose content is a [`crate::pack::seal`].
pub const SEAL_ANNOTATION: &str = "lazuli.seal";

/// Where a container finds its command if the image sets no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The bootstrap's path in the last layer.
pub const BOOTSTRAP_PATH: &str = "image/image.boot";
pub const MAX_BOOTSTRAP_LAYER_SIZE: u64 = 1 << 30;

/// The most that `stored` bytes of an image's metadata may unpack to.
///
/// Real bootstraps and context tables shrink to a third or a tenth. The bound keeps the work of
/// opening an image in proportion to what its author had to send.
pub fn max_unpacked_size(stored: u64) -> u64 {
    stored.saturating_mul(64).saturating_add(256 << 20)
}

/// Fails if a bootstrap of `size` bytes may not come out of a layer of `layer_size` bytes.
fn check_bootstrap_size(size: u64, layer_size: u64) -> crate::Result<()> {
    check_limit("the bootstrap's size", size, MAX_BOOTSTRAP_SIZE)?;
    check_limit("the bootstrap's size, for so small a layer,", size, max_unpacked_size(layer_size))
}

/// Finds the bootstrap in its gzip layer, and lets `read` have it.
pub fn with_bootstrap<T>(layer: &[u8], read: impl FnOnce(&mut dyn Read) -> T) -> io::Result<T> {
    let tar = flate2::bufread::MultiGzDecoder::new(layer);
    for entry in tar::Archive::new(tar).entries()?.raw(true) {
        let mut entry = entry?;
        // Other files may precede the bootstrap, and passing over them takes as long as reading.
        let end = entry.raw_file_position().saturating_add(entry.size());
        check_bootstrap_size(end, layer.len() as u64).map_err(io::Error::other)?;
        if entry.path_bytes().as_ref() == BOOTSTRAP_PATH.as_bytes() {
            return Ok(read(&mut entry));
        }
    }
    Err(io::Error::other(format!("it holds no {BOOTSTRAP_PATH}")))
}
