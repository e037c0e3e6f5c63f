//! The names of companions: that of `HOST/REPO@sha256:D` is `PREFIX/HOST/REPO:sha256-D`.

use std::fmt;
use std::str::FromStr;

use lazuli_registry::oci::Digest;
use lazuli_registry::{Reference, fallback_tag};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Stands for `/HOST/REPO` while a prefix is checked.
const PLACEHOLDER: &str = "/h/r";

/// `HOST` or `HOST/PATH`, under which the companions of all images lie.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CompanionPrefix(String);

impl CompanionPrefix {
    /// Names the companion of the manifest with this digest in the repository of `image`.
    pub fn companion_of(&self, image: &Reference, manifest: &Digest) -> Result<Reference> {
        let repository = image.repository();
        let repository = repository.strip_prefix("docker://").unwrap_or(&repository);
        let parts = repository.split_once('/').filter(|_| !image.is_local());
        let (host, path) = parts.ok_or_else(|| Error::LocalCompanion(image.clone().into()))?;
        Ok(format!("{self}/{}/{path}:{}", spell_host(host), fallback_tag(manifest)).parse()?)
    }
}

/// Spells `HOST[:PORT]` as one component of a repository's path. No two hosts are spelled alike,
/// since access to a companion is meant to follow access to its image.
fn spell_host(host: &str) -> String {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    match host.split(['.', ':']).all(is_label) {
        true => host.replace(':', "_"),
        false => format!("hex__{}", hex::encode(host)),
    }
}

impl FromStr for CompanionPrefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let trimmed = text.trim().trim_end_matches('/');
        // A bare name would mean Docker Hub, where it may belong to anyone.
        let host = trimmed.split('/').next().unwrap_or_default();
        let has_host = host.contains(['.', ':']) || host == "localhost";
        let example = format!("{trimmed}{PLACEHOLDER}").parse::<Reference>().ok();
        let example = example.filter(|example| has_host && !example.is_local());
        let repository = example.map(|example| example.repository()).unwrap_or_default();
        match repository.strip_suffix(PLACEHOLDER) {
            Some(prefix) if !prefix.contains("://") => Ok(Self(prefix.into())),
            _ => Err(Error::CompanionPrefix(text.into())),
        }
    }
}

impl fmt::Display for CompanionPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl TryFrom<String> for CompanionPrefix {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<CompanionPrefix> for String {
    fn from(prefix: CompanionPrefix) -> Self {
        prefix.0
    }
}

#[cfg(test)]
mod tests {
    use lazuli_registry::sha256;

    use super::*;

    #[test]
    fn each_host_has_a_path_of_its_own() {
        let prefix: CompanionPrefix = " Registry.example:5000/lazy/ ".parse().unwrap();
        let digest = sha256(b"manifest");
        for (image, path) in [
            ("python:3", "docker.io/library/python"),
            ("localhost:5000/a/b", "localhost_5000/a/b"),
            ("a.b:1/c", "a.b_1/c"),
            ("a.b_1/c", "hex__612e625f31/c"),
            ("[::1]:80/c", "hex__5b3a3a315d3a3830/c"),
        ] {
            let name = prefix.companion_of(&image.parse().unwrap(), &digest).unwrap();
            let expected = format!("registry.example:5000/lazy/{path}:sha256-{}", digest.digest());
            assert_eq!(name.to_string(), expected);
        }
    }

    #[test]
    fn a_prefix_is_a_registry_and_a_path_and_nothing_else() {
        for text in ["", "team", "a.b/c:1", "a.b/../c", "a.b/c?d", "https://a.b", "oci:/tmp/x"] {
            assert!(text.parse::<CompanionPrefix>().is_err(), "{text}");
        }
    }
}
