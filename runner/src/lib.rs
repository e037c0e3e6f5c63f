//! Runs a command from a mounted image with runc.
//!
//! runc is the first process of a PID namespace of its own and dies with the thread that started
//! it. So the kernel takes the container and its mounts down however this process ends.
//!
//! `spec` says what runc is to run, `bundle` is the container's folder, and `supervise` follows it.
//! The image's config and files are untrusted, so its paths are resolved inside its root.
//! [`doctor`] tries out what this machine supports.

mod bundle;
mod devices;
pub mod doctor;
mod image;
mod output;
mod settings;
mod signals;
mod spec;
mod supervise;
mod sys;
mod user;

use std::io;
use std::path::{Path, PathBuf};

use oci_spec::image::ImageConfiguration;
use oci_spec::runtime::Process;

use self::bundle::Bundle;
pub use self::image::run_image;
pub use self::settings::{Settings, Until, Volume};
pub use self::signals::{CaughtSignals, ENDING};

/// Why a container cannot be run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("running a container needs root; try again with sudo")]
    NotRoot,
    #[error("runc is not on PATH; install it (Debian and Ubuntu: apt install runc)")]
    NoRunc,
    #[error("the image has no command; give one after `--`")]
    NoCommand,
    #[error("cannot create the container's namespaces, which needs CAP_SYS_ADMIN")]
    Namespace(#[source] io::Error),
    #[error("cannot prepare the container's folder in {}", .0.display())]
    Scratch(PathBuf, #[source] io::Error),
    #[error("cannot use {} as the container's root", .0.display())]
    Root(PathBuf, #[source] io::Error),
    #[error(
        "cannot mount a writable overlay in {}, which needs Linux 5.10 and a local file system \
         that is not itself an overlay",
        .0.display()
    )]
    Overlay(PathBuf, #[source] io::Error),
    #[error("cannot use {} as a volume", .0.display())]
    Volume(PathBuf, #[source] io::Error),
    #[error("the value of ${0} is not UTF-8, so it cannot be passed to the container")]
    Environment(String),
    #[error("port {0} is open before the container starts; stop what listens on it")]
    PortInUse(u16),
    #[error("cannot run runc")]
    Runc(#[source] io::Error),
    #[error("the image's config is malformed")]
    Config(#[source] serde_json::Error),
    #[error(transparent)]
    Cache(#[from] lazuli_engine::cache::Error),
    #[error(transparent)]
    Mount(#[from] lazuli_client::mount::Error),
    #[error(transparent)]
    IdMap(#[from] lazuli_client::idmap::Error),
    #[error(transparent)]
    User(#[from] user::Error),
    #[error(transparent)]
    Device(#[from] devices::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// How a container ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The exit code as shells give it: 128 plus the number of a fatal signal, 127 for a command
    /// that is missing and 126 for one that cannot be run. 125 means that runc failed, and said why.
    Exited(u8),
    /// A condition of [`Until`] was met, and the container was killed if it still ran.
    Stopped,
}

/// Moves the calling thread, and the threads and processes that it starts later, into a mount
/// namespace of their own. What they mount is invisible to others and vanishes with them.
pub fn isolate() -> Result<()> {
    require_root()?;
    sys::enter_mount_namespace().map_err(Error::Namespace)
}

/// Runs a container on a writable overlay over `image_root`, whose changes live in a new folder
/// under `scratch` until it ends. Standard input, output and signals are passed on meanwhile.
pub fn run(
    image_root: &Path,
    scratch: &Path,
    config: &ImageConfiguration,
    settings: &Settings,
    until: &Until,
) -> Result<Outcome> {
    require_root()?;
    let image_root = image_root.canonicalize().map_err(|e| Error::Root(image_root.into(), e))?;
    let spec = spec::build(&image_root, &config.config().clone().unwrap_or_default(), settings)?;
    // Signals are caught before there is anything to clean up, and until that is done.
    let mut signals = signals::CaughtSignals::new().map_err(Error::Runc)?;
    let bundle = Bundle::create(scratch, &image_root, &spec, settings.ids.idmap())
        .map_err(|e| Error::Scratch(scratch.into(), e))?;
    std::thread::scope(|scope| {
        scope.spawn(|| bundle::sweep(scratch));
        supervise::run(&bundle, until, &mut signals)
    })
}

/// What a container would run, for a caller that starts it without runc.
pub fn process(root: &Path, config: &ImageConfiguration, settings: &Settings) -> Result<Process> {
    spec::process(root, &config.config().clone().unwrap_or_default(), settings, &[])
}

fn require_root() -> Result<()> {
    rustix::process::geteuid().is_root().then_some(()).ok_or(Error::NotRoot)
}
