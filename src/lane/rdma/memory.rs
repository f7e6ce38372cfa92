//! A lane's pinned memory: the incoming ring, the outgoing ring, and slots for messages.

#![allow(unsafe_code, reason = "the device writes to this memory")]

use std::ops::Range;

use super::ROOM_FOR_DIRECT_RECEIVES;
use super::receives::supports_direct_receives;
use super::size::{LaneSize, slot_len};
use crate::device::{Access, Device, Region};
use crate::lane::budget::{Charge, PINNED};
use crate::lane::ring::Ring;
use crate::sys::memory::{Mapping, whole_pages};
use crate::sys::{Errno, Result};
use crate::wire::iwarp::Envelope;
use crate::wire::rdma::{Message, Remote};

pub(super) struct Memory<D: Device> {
    /// The incoming ring. The peer can reach only this and `scratch`.
    incoming: D::Region,
    /// The region and the address of the scratch byte. An iWARP device needs remote write access to store a read's
    /// result.
    scratch: Option<(D::Region, usize)>,
    local: D::Region,
    mapping: Mapping,
    ring_size: usize,
    /// The number of slots for receives. `staged` more follow, for outgoing messages that the device cannot send
    /// inline.
    receives: u32,
    staged: u32,
    slot_len: usize,
    pin: Charge,
}

impl<D: Device> Memory<D> {
    /// # Safety
    /// The device is dropped before the memory.
    pub unsafe fn new(device: &D, LaneSize { ring_size, queue_bytes, .. }: LaneSize, budget: usize) -> Result<Self> {
        let grant = device.grant();
        let receives = grant.receives + grant.extra_receives;
        // The peer's credit is never more than this, whatever this end's queue holds.
        let staged = if grant.inline as usize >= Message::LEN { 0 } else { grant.receives + ROOM_FOR_DIRECT_RECEIVES };
        if grant.fabric.is_iwarp() && (grant.inline as usize) < Envelope::LEAST_INLINE {
            return Err(Errno(libc::EOPNOTSUPP));
        }
        let slot_len = slot_len(grant.fabric);
        let len = 2 * ring_size + (receives + staged) as usize * slot_len;
        let scratch = len..len + usize::from(grant.fabric.is_iwarp());
        let scratch_pages = if scratch.is_empty() { 0 } else { whole_pages(&scratch) };
        let pinned = whole_pages(&(0..ring_size)) + whole_pages(&(ring_size..len)) + scratch_pages + queue_bytes;
        let pin = PINNED.charge(pinned, budget).ok_or(Errno::NOMEM)?;
        let mapping = Mapping::anonymous(scratch.end)?;
        let [start, middle, end] = [0, ring_size, len].map(|offset| mapping.at(offset) as usize);
        // SAFETY: the mapping outlives the regions, and is reached only through raw pointers.
        let register = |range, access| unsafe { device.register(range, access) };
        let incoming = register(start..middle, if scratch.is_empty() { Access::RemoteWrite } else { Access::Remote })?;
        // The self-test binds a window to this region, if the lane will use windows.
        let local =
            register(middle..end, if supports_direct_receives(grant) { Access::LocalWrite } else { Access::Windows })?;
        let scratch = if scratch.is_empty() { None } else { Some((register(end..end + 1, Access::RemoteWrite)?, end)) };
        Ok(Self { incoming, scratch, local, mapping, ring_size, receives, staged, slot_len, pin })
    }

    /// Zeroes all that the last peer could write. The next peer could claim a write that it has not made, and the
    /// program would then read old bytes.
    pub fn wipe(&mut self) {
        // SAFETY: both parts lie inside the mapping, and nothing else reaches it meanwhile.
        unsafe {
            self.mapping.at(0).write_bytes(0, self.ring_size);
            self.mapping.at(2 * self.ring_size).write_bytes(0, self.receives as usize * self.slot_len);
        }
    }

    pub fn ring_size(&self) -> usize {
        self.ring_size
    }

    pub fn pinned(&self) -> usize {
        self.pin.bytes()
    }

    /// The outgoing and the incoming ring, each cut down to `size`.
    ///
    /// # Safety
    /// The memory outlives the rings.
    pub unsafe fn rings(&self, size: usize) -> (Ring, Ring) {
        // SAFETY: `self` owns the mapping, and the caller keeps `self` alive for longer than the rings.
        unsafe { (Ring::new(&self.mapping, self.ring_size, size), Ring::new(&self.mapping, 0, size)) }
    }

    /// The incoming ring, as the peer names it.
    pub fn remote(&self) -> Remote {
        Remote { address: self.mapping.at(0) as u64, key: self.incoming.keys().remote, len: self.ring_size as u32 }
    }

    pub fn local(&self) -> &D::Region {
        &self.local
    }

    pub fn local_key(&self) -> u32 {
        self.local.keys().local
    }

    /// The address and the key of a scratch byte: the target of the read that confirms delivery on iWARP.
    pub fn scratch(&self) -> (usize, u32) {
        self.scratch.as_ref().map_or((0, 0), |(region, address)| (*address, region.keys().local))
    }

    fn slot(&self, slot: u32) -> Range<usize> {
        let end = self.mapping.at(2 * self.ring_size + (slot as usize + 1) * self.slot_len) as usize;
        end - self.slot_len..end
    }

    /// Posts `count` slots from `first` on, behind a direct receive if there is one.
    ///
    /// # Safety
    /// As for [`Device::post_receives`], for the direct receive.
    #[inline]
    pub unsafe fn post_receives(
        &self,
        device: &D,
        direct_receive: Option<(Range<usize>, u32)>,
        first: u32,
        count: u32,
    ) -> Result<()> {
        let slots = (first..first + count).map(|slot| (self.slot(self.wrap(slot)), self.local_key()));
        // SAFETY: the slots are registered, and outlive the device. The caller ensures that for the direct receive.
        unsafe { device.post_receives(direct_receive.into_iter().chain(slots)) }
    }

    /// Wraps a slot's index, which must be less than twice the number of receives.
    #[inline]
    pub fn wrap(&self, slot: u32) -> u32 {
        if slot < self.receives { slot } else { slot - self.receives }
    }

    pub fn message(&self, slot: u32) -> [u8; Message::LEN] {
        let head = if self.slot_len == Envelope::LEN { Envelope::HEAD } else { 0 };
        // SAFETY: the slot lies inside the mapping.
        unsafe { ((self.slot(slot).start + head) as *const [u8; Message::LEN]).read_volatile() }
    }

    pub fn envelope(&self, slot: u32) -> Envelope {
        assert_eq!(self.slot_len, Envelope::LEN);
        // SAFETY: the slot lies inside the mapping, and any bytes make an envelope.
        unsafe { (self.slot(slot).start as *const Envelope).read_volatile() }
    }

    /// Copies the message of this number to registered memory, and gives its address. Each message spends a credit, so
    /// the slot's previous message has arrived by now.
    pub fn stage(&self, number: u64, message: [u8; Message::LEN]) -> usize {
        let start = self.slot(self.receives + (number % u64::from(self.staged)) as u32).start;
        // SAFETY: the slot lies inside the mapping.
        unsafe { (start as *mut [u8; Message::LEN]).write_volatile(message) };
        start
    }
}
