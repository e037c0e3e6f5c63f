//! Image names, registries, OCI layouts and archives.
//!
//! Parse a [`Reference`], hand it to a [`Client`], and use the [`Repository`] that comes back. It
//! behaves the same whether the image lies in a registry, a folder or a tar file.

mod attached;
mod backend;
mod body;
mod client;
mod digest;
mod document;
mod error;
mod local;
mod platform;
mod reference;
mod remote;
mod repository;
mod source;
mod upload;

pub use oci_spec::image as oci;

pub use attached::fallback_tag;
pub use body::Body;
pub use client::{Client, Options};
pub use digest::{Hasher, sha256};
pub use document::{
    DOCKER_INDEX, DOCKER_MANIFEST, Document, MAX_MANIFEST_SIZE, Manifest, parse_bounded_json,
};
pub use error::{Error, Result, describe};
pub use platform::{format_platform, host_platform, parse_platform, platform_matches};
pub use reference::Reference;
pub use remote::{
    Challenge, Credential, CredentialProviders, Proxies, PullSecrets, SpoolAllowance, SpoolSpace,
    read_toml,
};
pub use repository::{Lane, Repository};
pub use source::BlobSource;
pub use upload::Upload;
