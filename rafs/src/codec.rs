//! The compressors and digests that a blob may use.

use std::cell::RefCell;
use std::io::Read;

use sha2::{Digest as _, Sha256};

use crate::{Error, Result};

pub type Digest = [u8; 32];

/// The discriminants are the blob table's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Compressor {
    None = 0,
    Lz4 = 1,
    Gzip = 2,
    Zstd = 3,
}

/// The discriminants are the blob table's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Digester {
    Blake3 = 0,
    Sha256 = 1,
}

thread_local! {
    // Making a context costs more than decoding a small chunk.
    static ZSTD: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

impl Compressor {
    pub(crate) fn from_code(code: u32) -> Result<Self> {
        let known = [Self::None, Self::Lz4, Self::Gzip, Self::Zstd];
        known
            .get(code as usize)
            .copied()
            .ok_or_else(|| Error::Unsupported(format!("compressor {code}")))
    }

    /// Decodes `stored`, which must fill `decoded` exactly.
    pub fn decompress(self, stored: &[u8], decoded: &mut [u8]) -> Result<()> {
        let written = match self {
            Self::None if stored.len() == decoded.len() => {
                decoded.copy_from_slice(stored);
                Ok(stored.len())
            }
            Self::None => Ok(stored.len()),
            Self::Lz4 => {
                lz4_flex::block::decompress_into(stored, decoded).map_err(std::io::Error::other)
            }
            Self::Gzip => {
                flate2::bufread::GzDecoder::new(stored).read_exact(decoded).map(|()| decoded.len())
            }
            Self::Zstd => ZSTD.with_borrow_mut(|zstd| zstd.decompress_to_buffer(stored, decoded)),
        };
        match written {
            Ok(written) if written == decoded.len() => Ok(()),
            Ok(written) => Err(Error::Decompress(format!(
                "it gives {written} bytes instead of {}",
                decoded.len()
            ))),
            Err(error) => Err(Error::Decompress(error.to_string())),
        }
    }
}

impl Digester {
    pub(crate) fn from_code(code: u32) -> Result<Self> {
        let known = [Self::Blake3, Self::Sha256];
        known
            .get(code as usize)
            .copied()
            .ok_or_else(|| Error::Unsupported(format!("digest algorithm {code}")))
    }

    /// Hashes `data`.
    pub fn digest(self, data: &[u8]) -> Digest {
        match self {
            Self::Blake3 => blake3::hash(data).into(),
            Self::Sha256 => Sha256::digest(data).into(),
        }
    }

    /// Fails with [`Error::DigestMismatch`] unless `data` has this digest.
    pub fn verify(self, data: &[u8], expected: &Digest) -> Result<()> {
        if self.digest(data) == *expected { Ok(()) } else { Err(Error::DigestMismatch) }
    }
}
