//! A registry that holds an ordinary image, and a companion of it under each of two prefixes.
//!
//! A companion's name has its image's host and port, and each link has a new port. So in the
//! registry's folder, each such name is a symlink to one repository.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::output;
use crate::rig::Rig;
use crate::subject::{PLAIN, REPOSITORY, layer_bytes, reference};

const ANY_HOST: &str = "any-host";

/// The companions under one prefix, in the registry that keeps its data in `dir`.
pub struct Companions<'a> {
    pub dir: &'a Path,
    pub registry: SocketAddr,
    pub prefix: &'a str,
}

impl Companions<'_> {
    /// `lazuli VERB` for the image in the registry at `host`, with these companions.
    pub fn command(&self, rig: &Rig, verb: &str, host: SocketAddr) -> Result<Command> {
        let hosts = self.dir.join("docker/registry/v2/repositories").join(self.prefix);
        let name = hosts.join(host.to_string().replace(':', "_"));
        fs::create_dir_all(hosts.join(ANY_HOST))?;
        if !name.exists() {
            symlink(ANY_HOST, name)?;
        }
        let mut command = rig.lazuli();
        command.args([verb, &reference(host, PLAIN), "--companions"]);
        command.arg(format!("{}/{}", self.registry, self.prefix));
        Ok(command)
    }

    /// The size of the companion's layers.
    pub fn bytes(&self) -> Result<u64> {
        let name = format!("docker://{}/{}/{ANY_HOST}/{REPOSITORY}", self.registry, self.prefix);
        let list = output(Command::new("skopeo").args(["list-tags", "--tls-verify=false", &name]))?;
        let list: serde_json::Value = serde_json::from_slice(&list)?;
        let mut tags = list["Tags"].as_array().into_iter().flatten().filter_map(|tag| tag.as_str());
        let tag = tags.find(|tag| tag.starts_with("sha256-")).context("there is no companion")?;
        layer_bytes(&format!("{name}:{tag}"))
    }
}
