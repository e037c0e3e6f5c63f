//! Runs a container on a mount that only it can see.

use std::path::Path;

use lazuli_client::OpenImage;
use lazuli_client::mount::{Options, mount_privately, pack_to_warm, warm};
use lazuli_engine::cache::create_private_folder;

use crate::{Error, Outcome, Result, Settings, Until};

/// Mounts the image and runs a container on it. The calling thread stays in a mount namespace of
/// its own, with which the mount vanishes.
pub fn run_image(
    image: &mut OpenImage,
    cache: &Path,
    options: Options,
    settings: &Settings,
    until: &Until,
) -> Result<Outcome> {
    let config = serde_json::from_str(&image.info.config).map_err(Error::Config)?;
    let root = cache.join("root");
    let scratch = cache.join("containers");
    for folder in [&root, &scratch] {
        create_private_folder(folder)?;
    }
    crate::isolate()?;
    let mount = mount_privately(image, &root, options)?;
    // Warming begins while runc sets up, and so stays ahead of the workload.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let pack = pack_to_warm(image, options)?;
            let root = mount.path.clone();
            // Nothing waits for this thread, since it may wait through an outage.
            Some(std::thread::spawn(move || warm(&root, &pack)))
        });
        crate::run(&mount.path, &scratch, &config, settings, until)
    })
}
