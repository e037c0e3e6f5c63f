//! An image that the daemon holds open for a command.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use lazuli_engine::disk::wire::Purpose;
use lazuli_engine::{Holder, OpenRequest, Progress, Summary};
use lazuli_rafs::Trace;

use super::client::ATTEMPTS;
use super::{Client, Error, Result};
use crate::mount;
use lazuli_protocol::{FscacheNames, Mount, Opened, Request, Transport, View};

/// The daemon keeps the image open until this is dropped, and after that while it serves a mount of it.
pub struct OpenImage {
    client: Client,
    /// This names the image and its companion by digest, because a tag may move.
    request: OpenRequest,
    transport: Transport,
    pub info: Summary,
    /// How to mount it with fscache, or why it is not in the kernel's store.
    pub(crate) fscache: std::result::Result<FscacheNames, String>,
}

impl Client {
    /// Opens an image in the store that `transport` reads.
    pub fn open(mut self, mut request: OpenRequest, transport: Transport) -> Result<OpenImage> {
        let Opened { summary, fscache } =
            self.ask_across_restarts(&Request::Open(request.clone().into(), transport))?;
        let digest = summary.digest.parse().map_err(io::Error::other)?;
        request = request.pinned(digest, summary.companion.as_ref());
        Ok(OpenImage { client: self, request, transport, info: summary, fscache })
    }
}

impl OpenImage {
    /// Repeats `action` with the next daemon, if this one was lost during it. It must undo what it began.
    pub fn retry_after_restart<T, E: From<Error>>(
        &mut self,
        mut action: impl FnMut(&Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        for _ in 1..ATTEMPTS {
            match action(self) {
                Err(_) if self.client.connection.is_lost() => {
                    let client = Client::connect(&self.client.cache)?;
                    *self = client.open(self.request.clone(), self.transport)?;
                }
                other => return other,
            }
        }
        action(self)
    }

    pub(crate) fn serve(&self, view: View, device: OwnedFd) -> Result<()> {
        self.client.ask_with(&Request::Serve(view), device)
    }

    /// Returns a socket on which the daemon speaks [`lazuli_engine::disk::wire`].
    pub fn new_disk_socket(&self, purpose: Purpose) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.client.ask_with(&Request::ServeDisk(purpose), theirs).map(|()| ours)
    }

    /// Has the daemon list a mount of this image.
    pub fn mounted(&self, mount: Mount) -> Result<()> {
        self.client.ask(&Request::Mounted(mount))
    }

    pub(crate) fn fetch_all(
        &self,
        keep: bool,
        report: &mut dyn FnMut(Progress),
    ) -> Result<Progress> {
        let mut progress: Progress = self.client.ask(&Request::Pull { keep })?;
        while !progress.done {
            report(progress);
            progress = self.client.answer()?;
        }
        Ok(progress)
    }

    /// Fetches the whole image, and keeps it in the cache until `lazuli cache rm`.
    pub fn pull_and_keep(&mut self, report: &mut dyn FnMut(Progress)) -> mount::Result<Progress> {
        self.retry_after_restart(|image| mount::pull(image, true, report))
    }

    /// What this mount read, or with `all`, what every mount of the image on this node did.
    pub fn trace(&self, all: bool) -> Result<Trace> {
        self.client.ask(&Request::Trace { all })
    }

    pub(crate) fn pack(&self) -> Result<Trace> {
        self.client.ask(&Request::PackContents)
    }
}

impl Holder for OpenImage {
    fn summary(&self) -> &Summary {
        &self.info
    }

    fn pack_contents(&mut self) -> io::Result<Trace> {
        self.retry_after_restart(Self::pack).map_err(io::Error::other)
    }

    fn pull(&mut self, report: &mut dyn FnMut(Progress)) -> io::Result<Progress> {
        self.retry_after_restart(|image| mount::pull(image, false, report))
            .map_err(io::Error::other)
    }

    fn link(&mut self, purpose: Purpose) -> io::Result<UnixStream> {
        self.retry_after_restart(|image| image.new_disk_socket(purpose)).map_err(io::Error::other)
    }
}
