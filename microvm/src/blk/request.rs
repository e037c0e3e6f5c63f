//! One virtio-blk request. All of it comes from the guest, which may change it at any time, so
//! each field is read once.

use std::ops::Range;

use lazuli_engine::disk::wire::MAX_READ;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, transmute};

/// virtio-blk counts in these, whatever the disk's block size.
pub const SECTOR_SIZE: u64 = 512;
/// This limit also ends a chain that loops.
const MAX_DESCRIPTORS: usize = 1024;
const DESCRIPTOR_SIZE: u64 = size_of::<Descriptor>() as u64;
const SERIAL: &[u8; VIRTIO_BLK_ID_BYTES as usize] = b"lazuli\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// What the guest is told of a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Ok = VIRTIO_BLK_S_OK as u8,
    Failed = VIRTIO_BLK_S_IOERR as u8,
    Unsupported = VIRTIO_BLK_S_UNSUPP as u8,
}

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    _priority: U32,
    sector: U64,
}

/// What a request still needs once it is parsed.
pub enum Work {
    /// These bytes of the disk go into the request's buffers.
    Read(Range<u64>),
    Done(Status),
}

/// A chain of descriptors that was taken from a queue.
#[derive(Debug)]
pub struct Request {
    pub head: u16,
    /// What the device may write, but for the status.
    buffers: Vec<(GuestAddress, usize)>,
    status: Option<GuestAddress>,
}

impl Request {
    /// virtio-queue cannot start a chain at a given head, as a restart needs, and hides why one ends.
    pub fn take(
        memory: &GuestMemoryMmap,
        queue: &Queue,
        head: u16,
        disk_size: u64,
    ) -> (Self, Work) {
        let mut request = Self { head, buffers: Vec::new(), status: None };
        let header = request.walk(memory, queue);
        if let Some((address, len)) = request.buffers.last_mut() {
            *len -= 1;
            request.status = address.checked_add(*len as u64);
        }
        let work = header.and_then(|header| request.interpret(memory, &header, disk_size));
        (request, work.unwrap_or(Work::Done(Status::Failed)))
    }

    /// Collects the buffers, and returns the header unless the chain is malformed.
    fn walk(&mut self, memory: &GuestMemoryMmap, queue: &Queue) -> Option<Header> {
        let mut table = GuestAddress(queue.desc_table());
        let mut entries = u64::from(queue.size());
        let mut index = u64::from(self.head);
        let mut is_indirect = false;
        let mut is_sound = true;
        let mut header = [0; size_of::<Header>()];
        let mut filled = 0;
        for _ in 0..MAX_DESCRIPTORS {
            let place = table.checked_add(index * DESCRIPTOR_SIZE).filter(|_| index < entries)?;
            let descriptor: Descriptor = memory.read_obj(place).ok()?;
            let address = descriptor.addr();
            let len = descriptor.len() as usize;
            if descriptor.refers_to_indirect_table() {
                if is_indirect {
                    return None;
                }
                table = address;
                entries = len as u64 / DESCRIPTOR_SIZE;
                index = 0;
                is_indirect = true;
                continue;
            }
            if descriptor.is_write_only() {
                self.buffers.extend((len > 0).then_some((address, len)));
            } else {
                let part = &mut header[filled..(filled + len).min(size_of::<Header>())];
                is_sound &= self.buffers.is_empty() && memory.read_slice(part, address).is_ok();
                filled += part.len();
            }
            if !descriptor.has_next() {
                return (is_sound && filled == header.len()).then(|| transmute!(header));
            }
            index = descriptor.next().into();
        }
        None
    }

    fn interpret(&self, memory: &GuestMemoryMmap, header: &Header, disk_size: u64) -> Option<Work> {
        let len = self.len();
        self.status?;
        Some(match header.kind.get() {
            VIRTIO_BLK_T_IN if len == 0 => Work::Done(Status::Ok),
            VIRTIO_BLK_T_IN => {
                let start = header.sector.get().checked_mul(SECTOR_SIZE)?;
                let end = start.checked_add(len).filter(|&end| end <= disk_size)?;
                (len.is_multiple_of(SECTOR_SIZE) && len <= MAX_READ.into())
                    .then_some(Work::Read(start..end))?
            }
            VIRTIO_BLK_T_GET_ID if len == SERIAL.len() as u64 => {
                let mut rest = &SERIAL[..];
                for slice in self.slices(memory)? {
                    slice.copy_from(rest.split_off(..slice.len())?);
                }
                Work::Done(Status::Ok)
            }
            VIRTIO_BLK_T_FLUSH if len == 0 => Work::Done(Status::Ok),
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_GET_ID | VIRTIO_BLK_T_FLUSH => return None,
            _ => Work::Done(Status::Unsupported),
        })
    }

    fn len(&self) -> u64 {
        self.buffers.iter().map(|&(_, len)| len as u64).sum()
    }

    /// The buffers, unless one lies outside the guest's memory.
    pub fn slices<'a>(&self, memory: &'a GuestMemoryMmap) -> Option<Vec<VolatileSlice<'a>>> {
        let slices =
            self.buffers.iter().flat_map(|&(address, len)| memory.get_slices(address, len));
        slices.collect::<Result<_, _>>().ok()
    }

    /// Writes the status, and returns how many bytes the guest got.
    pub fn conclude(&self, memory: &GuestMemoryMmap, status: Status) -> u32 {
        match self.status.map(|address| memory.write_obj(status as u8, address)) {
            Some(Ok(())) if status == Status::Ok => self.len() as u32 + 1,
            Some(Ok(())) => 1,
            _ => 0,
        }
    }
}
