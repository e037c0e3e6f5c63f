//! The block device as a VMM sets it up. This is built on the vhost crate, because
//! vhost-user-backend refuses the in-flight region.

use std::fs::File;
use std::io;
use std::mem::offset_of;

use lazuli_engine::disk::wire::{MAX_READ, MAX_UNANSWERED};
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    virtio_blk_config,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap};

use super::inflight::{self, Inflight};
use super::request::{Request, SECTOR_SIZE, Status, Work};
use super::ring::{self, Ring};
use super::upstream::Upstream;

const MAX_QUEUES: usize = MAX_UNANSWERED / ring::MAX_SIZE as usize;
/// This many segments, with header and status, fit the smallest queue that VMMs make.
const MAX_SEGMENTS: u32 = 126;
const MAX_SEGMENT_SIZE: u32 = MAX_READ / MAX_SEGMENTS.next_power_of_two();
/// How many requests a queue gets in a row. The guest can refill it while the next are served.
const BATCH: usize = 16;
const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1
    | 1 << VIRTIO_BLK_F_RO
    | 1 << VIRTIO_BLK_F_MQ
    | 1 << VIRTIO_BLK_F_SEG_MAX
    | 1 << VIRTIO_BLK_F_SIZE_MAX
    | 1 << VIRTIO_RING_F_EVENT_IDX
    | 1 << VIRTIO_RING_F_INDIRECT_DESC
    | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// One VMM's disk, with its queues and its guest's memory.
pub struct Device {
    pub upstream: Upstream,
    pub memory: GuestMemoryMmap,
    pub rings: Vec<Ring>,
    regions: Vec<VhostUserMemoryRegion>,
    inflight: Vec<Inflight>,
    features: u64,
}

fn refused(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::ReqHandlerError(io::Error::other(cause))
}

impl Device {
    /// Makes a device that has no memory or queue yet.
    pub fn new(upstream: Upstream) -> Self {
        Self {
            upstream,
            memory: GuestMemoryMmap::default(),
            rings: Vec::new(),
            regions: Vec::new(),
            inflight: Vec::new(),
            features: 0,
        }
    }

    /// Gives each queue a turn, and returns whether any had a request.
    pub fn serve(&mut self) -> bool {
        let Self { upstream, memory, rings, .. } = self;
        let mut was_busy = false;
        for (index, ring) in rings.iter_mut().enumerate().filter(|(_, ring)| ring.is_running()) {
            for _ in 0..BATCH {
                let Some(head) = ring.take(memory) else { break };
                was_busy = true;
                match Request::take(memory, &ring.queue, head, upstream.size()) {
                    (request, Work::Done(status)) => ring.give_back(memory, &request, status),
                    (request, Work::Read(bytes)) => match request.slices(memory) {
                        None => ring.give_back(memory, &request, Status::Failed),
                        Some(buffers) if upstream.read_stored(&bytes, &buffers) => {
                            ring.give_back(memory, &request, Status::Ok)
                        }
                        Some(_) => upstream.ask(index, request, bytes),
                    },
                }
            }
            ring.notify(memory);
        }
        self.deliver();
        was_busy
    }

    /// Gives back what the daemon has answered.
    fn deliver(&mut self) {
        for (index, request, status) in self.upstream.finished.drain(..) {
            self.rings[index].give_back(&self.memory, &request, status);
            self.rings[index].notify(&self.memory);
        }
    }

    fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Ring> {
        let index = index.into() as usize;
        if index >= MAX_QUEUES {
            return Err(refused(format!("a disk has at most {MAX_QUEUES} queues")));
        }
        while self.rings.len() <= index {
            self.rings.push(Ring::new().map_err(refused)?);
        }
        Ok(&mut self.rings[index])
    }

    /// Stops a queue. Once this returns, nothing more is written for it.
    fn stop(&mut self, index: u32) -> Result<&mut Ring> {
        self.upstream.drain(index as usize, &self.memory);
        self.deliver();
        let ring = self.ring(index)?;
        ring.queue.set_ready(false);
        ring.kick = None;
        Ok(ring)
    }

    /// Finds a ring in the guest's memory. The VMM names it by where it has mapped it itself.
    fn translate(&self, address: u64) -> Result<GuestAddress> {
        let inside = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| GuestAddress(region.guest_phys_addr + offset))
        };
        self.regions.iter().find_map(inside).ok_or_else(|| refused("a queue lies outside memory"))
    }
}

/// Refuses the requests of features that are not offered.
macro_rules! not_offered {
    ($($name:ident($($argument:ty),*) -> $answer:ty;)+) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<$answer> {
            Err(Error::InvalidOperation(stringify!($name)))
        }
    )+};
}

impl VhostUserBackendReqHandlerMut for Device {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        (0..self.rings.len() as u32).try_for_each(|index| self.stop(index).map(drop))
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        use VhostUserProtocolFeatures as Protocol;
        Ok(Protocol::MQ | Protocol::CONFIG | Protocol::INFLIGHT_SHMFD)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(MAX_QUEUES as u64)
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let start = offset as usize;
        let end = offset as usize + size as usize;
        let mut config = vec![0; end.max(size_of::<virtio_blk_config>())];
        let mut put = |at: usize, bytes: &[u8]| config[at..][..bytes.len()].copy_from_slice(bytes);
        let sectors = self.upstream.size() / SECTOR_SIZE;
        put(offset_of!(virtio_blk_config, capacity), &sectors.to_le_bytes());
        put(offset_of!(virtio_blk_config, size_max), &MAX_SEGMENT_SIZE.to_le_bytes());
        put(offset_of!(virtio_blk_config, seg_max), &MAX_SEGMENTS.to_le_bytes());
        put(offset_of!(virtio_blk_config, num_queues), &(MAX_QUEUES as u16).to_le_bytes());
        Ok(config[start..end].to_vec())
    }

    /// Nothing in the configuration can change, and a guest's attempt must not end the connection.
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        let map = |(region, file): (&VhostUserMemoryRegion, File)| {
            let mapping = inflight::map(file, region.mmap_offset, region.memory_size);
            GuestRegionMmap::new(mapping.map_err(refused)?, GuestAddress(region.guest_phys_addr))
                .ok_or(Error::InvalidParam)
        };
        let mut mapped = regions.iter().zip(files).map(map).collect::<Result<Vec<_>>>()?;
        mapped.sort_by_key(vm_memory::GuestMemoryRegion::start_addr);
        self.memory = GuestMemoryMmap::from_regions(mapped).map_err(refused)?;
        self.regions = regions.to_vec();
        Ok(None)
    }

    fn get_inflight_fd(&mut self, shape: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        let (shape, file) = inflight::create(shape).map_err(refused)?;
        // A VMM need not send it back before it starts the queues.
        let copy = rustix::io::dup(&file).map_err(refused)?;
        self.set_inflight_fd(&shape, copy.into())?;
        Ok((shape, file))
    }

    fn set_inflight_fd(&mut self, shape: &VhostUserInflight, file: File) -> Result<()> {
        self.inflight = inflight::adopt(shape, file).map_err(refused)?;
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let queue = &mut self.stop(index)?.queue;
        queue.try_set_size(size.try_into().unwrap_or(0)).map_err(|_| {
            refused(format!("a queue's size must be a power of two up to {}", ring::MAX_SIZE))
        })
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let [descriptors, used, available] =
            [descriptors, used, available].map(|address| self.translate(address));
        let queue = &mut self.ring(index)?.queue;
        queue.try_set_desc_table_address(descriptors?).map_err(refused)?;
        queue.try_set_used_ring_address(used?).map_err(refused)?;
        queue.try_set_avail_ring_address(available?).map_err(refused)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.ring(index).map(|ring| ring.queue.set_next_avail(base as u16))
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        Ok(VhostUserVringState::new(index, self.stop(index)?.queue.next_avail().into()))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let kick = kick.ok_or_else(|| refused("a queue needs a descriptor for kicks"))?;
        self.stop(index.into())?.kick = Some(kick);
        let index = index.into();
        let event_index = self.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        let ring: &mut Ring = &mut self.rings[index];
        ring.start(&self.memory, self.inflight.get::<usize>(index), event_index);
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let ring = self.ring(index)?;
        ring.call = call;
        if ring.is_running() {
            ring.interrupt();
        }
        Ok(())
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.ring(index).map(|ring| ring.is_enabled = enable)
    }

    not_offered! {
        reset_device() -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<VhostUserMemoryRegionBase>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}
