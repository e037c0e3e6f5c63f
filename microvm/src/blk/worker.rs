//! The confined process that serves one VMM. It has one thread, which waits in one place.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lazuli_engine::socket;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use vhost::vhost_user::{self, BackendReqHandler};

use super::confine::confine;
use super::device::Device;
use super::upstream::Upstream;

/// While requests follow each other this closely, watching the queues is cheaper than being woken.
const WATCH: Duration = Duration::from_micros(50);

/// Why the worker ended before its VMM.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot confine the process with seccomp")]
    Confine(#[from] seccompiler::Error),
    #[error("cannot get the disk from the daemon")]
    Disk(#[from] io::Error),
    #[error("cannot follow the VMM")]
    Vmm(#[source] vhost_user::Error),
}

#[derive(Clone, Copy)]
enum Event {
    ParentLeft,
    Vmm,
    Answer,
    Kick(usize),
}

/// Serves one VMM until it or the parent leaves. Standard input is a socket to the parent, which
/// first sends the VMM's.
pub fn work() -> Result<(), Error> {
    _ = rustix::thread::set_name(c"lazuli-blk");
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let vmm = UnixStream::from(socket::receive_fd(&control)?);
    let messages = vmm.try_clone()?;
    confine()?;
    let shared = Arc::new(Mutex::new(Device::new(Upstream::new(control)?)));
    let mut handler = BackendReqHandler::from_stream(messages, shared.clone());
    let mut last_request = Instant::now();
    let mut is_watching = false;
    loop {
        let mut device = shared.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = last_request.elapsed();
        let was_busy = device.serve();
        is_watching = (is_watching || was_busy) && idle < WATCH;
        if was_busy {
            last_request = Instant::now();
        }
        let Device { rings, memory, upstream, .. } = &mut *device;
        let may_sleep = !is_watching && !was_busy && !rings.iter_mut().any(|ring| ring.arm(memory));

        let own = [(Event::ParentLeft, upstream.control()), (Event::Vmm, &vmm)];
        let sockets =
            own.into_iter().chain(upstream.daemon.iter().map(|daemon| (Event::Answer, daemon)));
        let kicks = rings.iter().enumerate().filter_map(|(index, ring)| {
            Some((Event::Kick(index), ring.kick.as_ref().filter(|_| may_sleep)?.as_fd()))
        });
        let (events, mut polled): (Vec<_>, Vec<_>) = sockets
            .map(|(event, socket)| (event, socket.as_fd()))
            .chain(kicks)
            .map(|(event, fd)| (event, PollFd::from_borrowed_fd(fd, PollFlags::IN)))
            .unzip();
        match poll(&mut polled, (!may_sleep).then_some(&Timespec::default())) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(Error::Disk(error.into())),
        }
        let happened = events.into_iter().zip(polled).filter(|(_, fd)| !fd.revents().is_empty());
        let mut has_message = false;
        for event in happened.map(|(event, _)| event).collect::<Vec<_>>() {
            match event {
                Event::ParentLeft => return Ok(()),
                Event::Vmm => has_message = true,
                Event::Answer => upstream.receive(memory),
                Event::Kick(index) => {
                    _ = rings[index].kick.as_mut().map(|kick| kick.read(&mut [0; 8]))
                }
            }
        }
        drop(device);
        match has_message.then(|| handler.handle_request()) {
            Some(Err(vhost_user::Error::Disconnected | vhost_user::Error::SocketBroken(_))) => {
                return Ok(());
            }
            Some(Err(error)) => return Err(Error::Vmm(error)),
            _ => {}
        }
    }
}
