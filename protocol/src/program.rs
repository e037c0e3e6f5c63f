//! Starting this program again, in another role.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub use crate::sys::close_inherited_on_exec;

/// This very program, even if its file has been replaced since.
pub const OWN: &str = "/proc/self/exe";

/// A command that starts this program, in `/` and with no descriptor but the standard ones.
pub fn own_command() -> Command {
    command(OWN.as_ref())
}

fn command(binary: &Path) -> Command {
    close_inherited_on_exec();
    let mut command = Command::new(binary);
    command.arg0("lazuli").current_dir("/");
    command
}

/// A command that runs `binary daemon` for `cache`, with the flag `role`.
pub fn daemon_command(binary: impl AsRef<Path>, cache: &Path, role: &str) -> Command {
    let mut command = command(binary.as_ref());
    command.args(["daemon", role, "--cache"]).arg(cache);
    command
}

/// Whether both paths lead to one file that exists.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    identity(first).is_some_and(|first| Some(first) == identity(second))
}
