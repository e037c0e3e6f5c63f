//! The `lazuli` binary: arguments, progress and messages.

mod args;
mod check;
mod convert;
mod disks;
mod index;
mod look;
mod manual;
#[cfg(target_os = "linux")]
mod node;
mod progress;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

/// Starts containers from large images without pulling them.
///
/// Images are named HOST/REPO:TAG, HOST/REPO@DIGEST, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE.
#[derive(Parser)]
#[command(name = "lazuli", version)]
enum Command {
    /// Convert an OCI image to a RAFS v6 image
    Convert(convert::Convert),
    /// Give an ordinary image a companion, so that it starts lazily by its own name
    Index(index::Index),
    /// Make a RAFS v6 image of a folder
    Build(convert::Build),
    /// Turn a RAFS v6 image back into an ordinary one
    Export(check::Export),
    /// Verify every structure and chunk of an image, and compare it with its source
    Check(check::Check),
    /// Describe an image
    Inspect(look::Inspect),
    /// List an image's files
    Ls(look::Ls),
    /// Print one of an image's files
    Cat(look::Cat),
    /// Make a disk file of an image, for a VMM without vhost-user
    Disk(disks::Disk),
    /// Make a writable ext4 disk for a microVM's changes
    Scratch(disks::Scratch),
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Node(node::Command),
    /// Write the manual pages and shell completions
    #[command(hide = true)]
    Manual(manual::Manual),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    let done = match command {
        #[cfg(target_os = "linux")]
        Command::Node(command) => return command.run(),
        Command::Convert(convert) => convert.run(),
        Command::Index(index) => index.run(),
        Command::Build(build) => build.run(),
        Command::Export(export) => export.run(),
        Command::Check(check) => check.run(),
        Command::Inspect(inspect) => inspect.run(),
        Command::Ls(ls) => ls.run(),
        Command::Cat(cat) => cat.run(),
        Command::Disk(disk) => disk.run(),
        Command::Scratch(scratch) => scratch.run(),
        Command::Manual(manual) => manual.run(),
    };
    done.map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    dispatch(Command::parse()).unwrap_or_else(|error| {
        // The reader of our output has seen enough, as `head` does.
        let reader_left = error.is::<std::io::Error>()
            && error
                .chain()
                .next()
                .and_then(|outermost| outermost.downcast_ref())
                .map(std::io::Error::kind)
                == Some(ErrorKind::BrokenPipe);
        if !reader_left {
            eprintln!("lazuli: {}", progress::printable(&format!("{error:#}")));
        }
        ExitCode::FAILURE
    })
}
