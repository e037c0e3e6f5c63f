//! Runs a container on a mount that only it can see.

use std::path::Path;

use super::{Error, Options, Result, attach, pack_to_warm, warm};
use crate::container::{self, Outcome, Settings, Until};
use crate::service::{self, OpenImage};
use lazuli_engine::cache::create_private_folder;

/// The mount vanishes with the calling thread, which stays in a mount namespace of its own.
pub fn run(
    image: &mut OpenImage,
    cache: &Path,
    options: Options,
    settings: &Settings,
    until: &Until,
) -> Result<Outcome> {
    let config = serde_json::from_str(&image.info.config).map_err(Error::Config)?;
    let (root, scratch) = (cache.join("root"), cache.join("containers"));
    for folder in [&root, &scratch] {
        create_private_folder(folder).map_err(service::Error::from)?;
    }
    container::isolate()?;
    let mount = image.persist(|image| attach(image, &root, options, true))?;
    // Warming begins while runc sets up, and so stays ahead of the workload.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let pack = pack_to_warm(image, options)?;
            let root = mount.path.clone();
            // Nothing waits for this thread, since it may wait through an outage.
            Some(std::thread::spawn(move || warm(&root, &pack)))
        });
        Ok(container::run(&mount.path, &scratch, &config, settings, until)?)
    })
}
