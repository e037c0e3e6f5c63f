//! Takes requests off /dev/cachefiles. All that may wait becomes a task, so it holds up no other.

use std::collections::HashMap;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lazuli_rafs::layout::BLOCK_SIZE;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};

use super::message::{self, Message, Request};
use super::mounts::DomainMounts;
use super::object::{Content, Object};
use crate::keeper::{Keeper, Kept};
use crate::sys;
use lazuli_engine::SessionHandle;
use lazuli_engine::cache::Cache;
use lazuli_engine::cache::kernel::Device;

/// The keeper holds each object under this prefix and its id.
pub const OBJECTS: &str = "fscache/objects/";
/// The kernel asks for room for as long as there is none, even if all that is left is in use.
const CULL_INTERVAL: Duration = Duration::from_secs(2);
/// The kernel starts to ask at 5% of free space, and stops at this much.
const FREE_PERCENT_AFTER_CULL: u64 = 7;

/// What the keeper holds beside an object's descriptor.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub key: String,
    /// A bootstrap's note says which session to reopen.
    pub image: Option<SessionHandle>,
}

/// A bound device, and all that the kernel has open through it.
pub struct Server {
    pub device: Device,
    pub domain: String,
    pub cache: Arc<Cache>,
    pub keeper: Arc<Keeper>,
    pub mounts: Arc<DomainMounts>,
    pub objects: Mutex<HashMap<u32, Arc<Object>>>,
}

impl Server {
    /// Answers the kernel until the other end of `stop` closes. Needs a runtime's context.
    pub fn run(&self, stop: &PipeReader) {
        let mut buffer = [0; message::MAX_SIZE];
        let mut culling: Option<(JoinHandle<()>, Instant)> = None;
        loop {
            culling.take_if(|(task, start)| task.is_finished() && start.elapsed() > CULL_INTERVAL);
            let (events, timeout) = match culling {
                Some(_) => (PollFlags::IN, Timespec::try_from(CULL_INTERVAL).ok()),
                None => (PollFlags::IN | PollFlags::OUT, None),
            };
            let mut polled = [PollFd::new(&self.device, events), PollFd::new(stop, PollFlags::IN)];
            _ = poll(&mut polled, timeout.as_ref());
            if !polled[1].revents().is_empty() {
                return;
            }
            if polled[0].revents().contains(PollFlags::OUT) {
                culling = Some((self.cull(), Instant::now()));
            }
            match rustix::io::read(&self.device, &mut buffer) {
                Ok(0) => {}
                Ok(len) => match message::parse(&buffer[..len]) {
                    Some(message) => self.dispatch(message),
                    None => tracing::error!("fscache sent a request that is not understood"),
                },
                // The kernel has failed that one request.
                Err(error) => tracing::error!("cannot take a request from fscache: {error}"),
            }
        }
    }

    fn dispatch(&self, Message { id, object, request }: Message<'_>) {
        match request {
            Request::Open { volume, key, descriptor } => {
                let is_ours = volume.strip_prefix(b"erofs,") == Some(self.domain.as_bytes());
                let key = String::from_utf8_lossy(key);
                let content = self.content(&key).filter(|_| is_ours);
                let descriptor = Arc::new(sys::adopt_cachefiles_descriptor(descriptor));
                let opened = match content {
                    Some(content) => self.open(id, object, descriptor, content),
                    None => self.device.opened(id, None),
                };
                if let Err(error) = opened {
                    tracing::warn!("fscache no longer wants {key}: {error}");
                    self.close(object);
                }
            }
            Request::Close => self.close(object),
            Request::Read(bytes) => {
                if let Some(object) = self.objects.lock().get(&object) {
                    tokio::spawn(object.clone().read(id, bytes, self.mounts.clone()));
                }
            }
        }
    }

    /// Gives their content to the inherited objects that a mount now has. Needs a runtime's context.
    pub fn match_inherited_objects(&self) {
        let objects = Vec::from_iter(self.objects.lock().values().cloned());
        for object in objects.into_iter().filter(|object| !object.has_content()) {
            if let Some(content) = self.content(&object.key) {
                object.set_content(content);
            }
        }
    }

    fn content(&self, key: &str) -> Option<Content> {
        self.mounts.list().into_iter().find_map(|served| match served.blob(key) {
            Some((blob, _)) => Some(Content::Blob(served.session.image.blobs[blob].store.clone())),
            None => (served.names.fsid == key).then_some(Content::Bootstrap(served)),
        })
    }

    /// Answers an OPEN. The keeper gets the descriptor first, so it has all that are open.
    fn open(
        &self,
        request: u32,
        id: u32,
        descriptor: Arc<OwnedFd>,
        content: Content,
    ) -> io::Result<()> {
        let image = match &content {
            Content::Bootstrap(served) => Some(served.session.handle.clone()),
            Content::Blob(_) => None,
        };
        let Some(file) = content.file() else { return self.device.opened(request, None) };
        let object = Object::new(descriptor, file.key.clone());
        self.keep(id, &object, image);
        self.device.opened(request, Some(u64::from(file.pages) * BLOCK_SIZE))?;
        self.objects.lock().insert(id, object.clone());
        object.set_content(content);
        Ok(())
    }

    /// Gives the keeper an object. The next daemon reopens `image`.
    pub fn keep(&self, id: u32, object: &Object, image: Option<SessionHandle>) {
        let note = Note { key: object.key.clone(), image };
        self.keeper.keep(&format!("{OBJECTS}{id}"), Kept::new([object.descriptor.clone()], note));
    }

    /// Lets go of an object, and has the keeper do so too.
    pub fn close(&self, id: u32) {
        let object = self.objects.lock().remove(&id);
        self.keeper.forget(&format!("{OBJECTS}{id}"));
        object.inspect(|object| object.close());
    }

    fn cull(&self) -> JoinHandle<()> {
        let cache = self.cache.clone();
        let device = self.device.clone();
        spawn_blocking(move || {
            let has_room = || cache.free_percent() > FREE_PERCENT_AFTER_CULL;
            match cache.evict(Some(&device), has_room) {
                Ok(removed) if removed.is_empty() => {}
                Ok(removed) => {
                    tracing::info!("the disk is nearly full: evicted {} files", removed.len())
                }
                Err(error) => tracing::error!("{}", lazuli_engine::describe(&error)),
            }
        })
    }
}
