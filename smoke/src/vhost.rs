//! A VMM and its guest's block driver in one: drives a vhost-user-blk server with no CPU to emulate.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

/// How many requests a queue can have at once. Each has four descriptors and a page of its own.
pub const SLOTS: u16 = 64;
pub const BUFFER_SIZE: u32 = 1 << 20;
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;
/// Until the server writes another.
pub const NO_STATUS: u8 = 0xFF;

const SIZE: u16 = SLOTS * 4;
const PAGE: u64 = 4096;
const AVAILABLE: u64 = PAGE;
const USED: u64 = 2 * PAGE;
const SLOT_SIZE: u64 = PAGE + BUFFER_SIZE as u64;
const QUEUE_SIZE: u64 = 3 * PAGE + SLOTS as u64 * SLOT_SIZE;
/// Version 1, protocol features, the event index and several queues.
const FEATURES: u64 = 1 << 32 | 1 << 30 | 1 << 29 | 1 << 12;
const PATIENCE_MS: i32 = 180_000;

/// An address, a length, flags, and the next one's position among those of the slot.
pub type Descriptor = (u64, u32, u16, u16);

pub struct Driver {
    pub queues: Vec<Queue>,
    /// Of the disk, in bytes.
    pub size: u64,
    memory: GuestMemoryMmap,
    inflight: Option<(VhostUserInflight, File)>,
    wants_inflight: bool,
    frontend: Option<Frontend>,
}

pub struct Queue {
    memory: GuestMemoryMmap,
    base: u64,
    kick: EventFd,
    call: EventFd,
    waiting: Epoll,
    offered: u16,
    announced: u16,
    seen: u16,
}

impl Driver {
    pub fn connect(socket: &Path, queues: u64) -> Result<Self> {
        Self::connect_with(socket, queues, true)
    }

    /// Some VMMs ask for no in-flight region.
    pub fn connect_with(socket: &Path, queues: u64, wants_inflight: bool) -> Result<Self> {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC)?);
        file.set_len(queues * QUEUE_SIZE)?;
        let range =
            (GuestAddress(0), (queues * QUEUE_SIZE) as usize, Some(FileOffset::new(file, 0)));
        let memory = GuestMemoryMmap::from_ranges_with_files([range])?;
        let queues = (0..queues).map(|index| Queue::new(&memory, index)).collect::<Result<_>>()?;
        let mut driver =
            Self { queues, size: 0, memory, inflight: None, wants_inflight, frontend: None };
        driver.reconnect(socket).map(|()| driver)
    }

    /// Carries on with the same queues, as QEMU does when a server has died.
    pub fn reconnect(&mut self, socket: &Path) -> Result<()> {
        let frontend = self.frontend.insert(Frontend::connect(socket, self.queues.len() as u64)?);
        let features = frontend.get_features()? & FEATURES;
        let mut wanted = Protocol::MQ | Protocol::CONFIG;
        wanted.set(Protocol::INFLIGHT_SHMFD, self.wants_inflight);
        let protocol = frontend.get_protocol_features()? & wanted;
        frontend.set_protocol_features(protocol)?;
        frontend.set_owner()?;
        frontend.set_features(features)?;
        let (_, config) = frontend.get_config(0, 8, VhostUserConfigFlags::empty(), &[0; 8])?;
        self.size = u64::from_le_bytes(config[..].try_into()?) * 512;
        if self.inflight.is_none() && protocol.contains(Protocol::INFLIGHT_SHMFD) {
            let shape = VhostUserInflight::new(0, 0, self.queues.len() as u16, SIZE);
            self.inflight = Some(frontend.get_inflight_fd(&shape)?);
        }
        if let Some((shape, file)) = &self.inflight {
            frontend.set_inflight_fd(shape, file.as_raw_fd())?;
        }
        let region = self.memory.iter().next().context("there is no memory")?;
        let region = VhostUserMemoryRegionInfo::from_guest_region(region)?;
        frontend.set_mem_table(&[region])?;
        for (index, queue) in self.queues.iter().enumerate() {
            let base = region.userspace_addr + queue.base;
            let addresses = VringConfigData {
                queue_max_size: SIZE,
                queue_size: SIZE,
                desc_table_addr: base,
                avail_ring_addr: base + AVAILABLE,
                used_ring_addr: base + USED,
                ..VringConfigData::default()
            };
            frontend.set_vring_num(index, SIZE)?;
            frontend.set_vring_base(index, queue.load(USED + 2)?)?;
            frontend.set_vring_addr(index, &addresses)?;
            frontend.set_vring_call(index, &queue.call)?;
            frontend.set_vring_kick(index, &queue.kick)?;
            frontend.set_vring_enable(index, true)?;
        }
        // The answer shows that the server has taken in all of the above.
        Ok(frontend.get_features().map(drop)?)
    }

    /// Stops each queue and starts it where it was, as a VMM does that pauses its guest.
    pub fn pause_and_resume(&mut self) -> Result<()> {
        let frontend = self.frontend.as_mut().context("there is no connection")?;
        for (index, queue) in self.queues.iter().enumerate() {
            let base = frontend.get_vring_base(index)?;
            frontend.set_vring_base(index, base.try_into()?)?;
            frontend.set_vring_kick(index, &queue.kick)?;
        }
        Ok(frontend.get_features().map(drop)?)
    }
}

impl Queue {
    fn new(memory: &GuestMemoryMmap, index: u64) -> Result<Self> {
        let (kick, call) = (EventFd::new(EFD_CLOEXEC)?, EventFd::new(EFD_CLOEXEC)?);
        let waiting = Epoll::new()?;
        waiting.ctl(ControlOperation::Add, call.as_raw_fd(), EpollEvent::new(EventSet::IN, 0))?;
        let (memory, base) = (memory.clone(), index * QUEUE_SIZE);
        Ok(Self { memory, base, kick, call, waiting, offered: 0, announced: 0, seen: 0 })
    }

    fn load(&self, at: u64) -> Result<u16> {
        Ok(self.memory.load(GuestAddress(self.base + at), Ordering::Acquire)?)
    }

    fn store(&self, at: u64, value: u16) -> Result<()> {
        Ok(self.memory.store(value, GuestAddress(self.base + at), Ordering::Release)?)
    }

    /// A slot's page begins with the header and the status, and its buffer follows the page.
    fn page(&self, slot: u16) -> u64 {
        self.base + 3 * PAGE + u64::from(slot) * SLOT_SIZE
    }

    /// The address of a slot's own descriptors.
    pub fn table(&self, slot: u16) -> u64 {
        self.base + u64::from(slot) * 64
    }

    /// Writes a header, and returns the chain of a read.
    pub fn prepare(&self, slot: u16, kind: u32, sector: u64, len: u32) -> Result<[Descriptor; 3]> {
        let page = self.page(slot);
        self.memory.write_obj([kind.into(), sector, NO_STATUS.into()], GuestAddress(page))?;
        Ok([
            (page, 16, NEXT, 1),
            (page + PAGE, len, NEXT | WRITABLE, 2),
            (page + 16, 1, WRITABLE, 0),
        ])
    }

    /// The server sees it after [`Self::announce`].
    pub fn offer(&mut self, slot: u16, chain: &[Descriptor]) -> Result<()> {
        for (position, &(address, len, flags, next)) in (0..).zip(chain) {
            let rest = u64::from(len) | u64::from(flags) << 32 | u64::from(slot * 4 + next) << 48;
            self.memory
                .write_obj([address, rest], GuestAddress(self.table(slot) + position * 16))?;
        }
        self.store(AVAILABLE + 4 + u64::from(self.offered % SIZE) * 2, slot * 4)?;
        self.offered = self.offered.wrapping_add(1);
        Ok(())
    }

    pub fn offer_read(&mut self, slot: u16, offset: u64, len: u32) -> Result<()> {
        self.offer(slot, &self.prepare(slot, 0, offset / 512, len)?)
    }

    /// Kicks the server if it has asked for that.
    pub fn announce(&mut self) -> Result<()> {
        self.store(AVAILABLE + 2, self.offered)?;
        fence(Ordering::SeqCst);
        let (wanted, new) = (self.load(USED + 4 + u64::from(SIZE) * 8)?, self.offered);
        if new.wrapping_sub(wanted).wrapping_sub(1) < new.wrapping_sub(self.announced) {
            self.kick.write(1)?;
        }
        self.announced = new;
        Ok(())
    }

    /// The slot and status of an answer that has arrived.
    pub fn answered(&mut self) -> Result<Option<(u16, u8)>> {
        if self.load(USED + 2)? == self.seen {
            return Ok(None);
        }
        let slot = self.load(USED + 4 + u64::from(self.seen % SIZE) * 8)? / 4;
        self.seen = self.seen.wrapping_add(1);
        Ok(Some((slot, self.memory.read_obj(GuestAddress(self.page(slot) + 16))?)))
    }

    /// Announces what was offered, and sleeps until the next answer's interrupt.
    pub fn wait(&mut self) -> Result<(u16, u8)> {
        self.announce()?;
        loop {
            self.store(AVAILABLE + 4 + u64::from(SIZE) * 2, self.seen)?;
            fence(Ordering::SeqCst);
            if let Some(answer) = self.answered()? {
                return Ok(answer);
            }
            let calls = self.waiting.wait(PATIENCE_MS, &mut [EpollEvent::default()])?;
            ensure!(calls > 0, "the server does not answer");
            self.call.read()?;
        }
    }

    pub fn buffer(&self, slot: u16, len: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(self.page(slot) + PAGE))?;
        Ok(bytes)
    }

    /// Uses the last slot, and expects no other answer meanwhile.
    pub fn read(&mut self, offset: u64, len: u32) -> Result<Vec<u8>> {
        self.offer_read(SLOTS - 1, offset, len)?;
        let answer = self.wait()?;
        ensure!(answer == (SLOTS - 1, 0), "the read at {offset} got slot and status {answer:?}");
        self.buffer(SLOTS - 1, len)
    }
}
