//! One virtqueue: takes heads from the guest and gives them back, each exactly once.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering;

use virtio_queue::{Error, Queue, QueueOwnedT, QueueT};
use vm_memory::GuestMemoryMmap;

use super::inflight::Inflight;
use super::request::{Request, Status};

/// A queue has at most this many descriptors.
pub const MAX_SIZE: u16 = 1024;

/// A virtqueue, and the events through which guest and server wake each other.
pub struct Ring {
    pub queue: Queue,
    pub kick: Option<File>,
    pub call: Option<File>,
    pub is_enabled: bool,
    inflight: Option<Inflight>,
    /// This says of each head whether it is taken.
    is_taken: Vec<bool>,
    /// These heads were taken and not answered, by an earlier server or before a stop.
    recovered: Vec<u16>,
    has_news: bool,
}

impl Ring {
    /// Makes a queue that is stopped.
    pub fn new() -> Result<Self, Error> {
        Ok(Self {
            queue: Queue::new(MAX_SIZE)?,
            kick: None,
            call: None,
            // QEMU before 7.2 never enables a disk's queues.
            is_enabled: true,
            inflight: None,
            is_taken: vec![false; MAX_SIZE.into()],
            recovered: Vec::new(),
            has_news: false,
        })
    }

    /// Starts the queue. One that the guest has put outside its memory stays stopped.
    pub fn start(
        &mut self,
        memory: &GuestMemoryMmap,
        inflight: Option<&Inflight>,
        event_index: bool,
    ) {
        let queue = &mut self.queue;
        let Ok(used) = queue.used_idx(memory, Ordering::Acquire).map(|used| used.0) else { return };
        queue.set_next_used(used);
        queue.set_event_idx(event_index);
        self.inflight = inflight.filter(|inflight| inflight.queue_size >= queue.size()).cloned();
        if let Some(inflight) = &self.inflight {
            self.recovered = inflight.recover(used);
            queue.set_next_avail(used.wrapping_add(self.recovered.len() as u16));
        } else {
            // These heads were left unanswered when the queue stopped. They are void unless the
            // VMM goes on from there, which a reset of the device does not.
            self.recovered.extend((0..MAX_SIZE).filter(|&head| self.is_taken[usize::from(head)]));
            if usize::from(queue.next_avail().wrapping_sub(used)) != self.recovered.len() {
                self.recovered.clear();
            }
        }
        self.is_taken.fill(false);
        queue.set_ready(true);
        queue.set_ready(queue.is_valid(memory));
        // An earlier server may have died between an answer and its interrupt.
        self.interrupt();
    }

    /// Whether requests are taken from it.
    pub fn is_running(&self) -> bool {
        self.queue.ready() && self.is_enabled
    }

    /// Takes the next head. A guest that offers what cannot be given back loses the queue until it
    /// resets.
    pub fn take(&mut self, memory: &GuestMemoryMmap) -> Option<u16> {
        let offered = match self.recovered.pop() {
            Some(head) => Some(head),
            None => match self.queue.iter(memory) {
                Ok(mut chains) => Some(chains.next()?.head_index()),
                Err(_) => None,
            },
        };
        let is_free = |&head: &u16| head < self.queue.size() && !self.is_taken[usize::from(head)];
        let Some(head) = offered.filter(is_free) else {
            self.queue.set_ready(false);
            return None;
        };
        self.is_taken[usize::from(head)] = true;
        self.inflight.iter().for_each(|inflight| inflight.taken(head));
        Some(head)
    }

    /// Writes a request's status, and puts its head in the used ring.
    pub fn give_back(&mut self, memory: &GuestMemoryMmap, request: &Request, status: Status) {
        let head = request.head;
        let written = request.conclude(memory, status);
        self.inflight.iter().for_each(|inflight| inflight.answering(head));
        if self.queue.add_used(memory, head, written).is_err() {
            self.queue.set_ready(false);
        }
        self.inflight.iter().for_each(|inflight| inflight.answered(head, self.queue.next_used()));
        self.is_taken[usize::from(head)] = false;
        self.has_news = true;
    }

    /// Tells the guest of what was given back, if it wants to know.
    pub fn notify(&mut self, memory: &GuestMemoryMmap) {
        if std::mem::take(&mut self.has_news)
            && self.queue.needs_notification(memory).unwrap_or(true)
        {
            self.interrupt();
        }
    }

    /// Wakes the guest, whether or not it has asked for that.
    pub fn interrupt(&self) {
        // It fails only if the VMM is gone, which its socket says too.
        _ = self.call.as_ref().map(|mut call| call.write(&1u64.to_ne_bytes()));
    }

    /// Asks the guest for a kick, and returns whether it has offered more meanwhile.
    pub fn arm(&mut self, memory: &GuestMemoryMmap) -> bool {
        self.is_running() && self.queue.enable_notification(memory).unwrap_or(false)
    }
}
