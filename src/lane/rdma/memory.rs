//! A lane's pinned memory: the incoming ring, the outgoing ring, and slots for messages.

#![allow(unsafe_code, reason = "the device writes to this memory")]

use std::ops::Range;

use super::ROOM_FOR_LANDINGS;
use super::shape::Shape;
use crate::device::{Access, Device, Region};
use crate::lane::budget::{Charge, PINNED};
use crate::lane::ring::Ring;
use crate::sys::memory::{Mapping, whole_pages};
use crate::sys::{Errno, Result};
use crate::wire::rdma::{Message, Remote};

pub(super) struct Memory<D: Device> {
    /// The only part that the peer can write to.
    incoming: D::Region,
    local: D::Region,
    mapping: Mapping,
    ring_size: usize,
    /// Each receive has a slot. More follow for messages to the peer, if the device cannot send them inline.
    receives: u32,
    staged: u32,
    pin: Charge,
}

impl<D: Device> Memory<D> {
    /// # Safety
    /// The device is dropped before the memory.
    pub unsafe fn new(device: &D, Shape { ring_size, queue_bytes, .. }: Shape, budget: usize) -> Result<Self> {
        let grant = device.grant();
        let receives = grant.receives + grant.extra_receives;
        // The peer's credit is never more than this, whatever this end's queue holds.
        let staged = if grant.inline as usize >= Message::LEN { 0 } else { grant.receives + ROOM_FOR_LANDINGS };
        let len = 2 * ring_size + (receives + staged) as usize * Message::LEN;
        let pinned = whole_pages(&(0..ring_size)) + whole_pages(&(ring_size..len)) + queue_bytes;
        let pin = PINNED.charge(pinned, budget).ok_or(Errno::NOMEM)?;
        let mapping = Mapping::anonymous(len)?;
        let [start, middle, end] = [0, ring_size, len].map(|offset| mapping.at(offset) as usize);
        // SAFETY: the mapping outlives both regions, and is reached only through raw pointers.
        let (incoming, local) = unsafe {
            (device.register(start..middle, Access::RemoteWrite)?, device.register(middle..end, Access::LocalWrite)?)
        };
        Ok(Self { incoming, local, mapping, ring_size, receives, staged, pin })
    }

    /// A peer can claim to have written where it has not, and the program would then read what lies there.
    pub fn wipe(&mut self) {
        // SAFETY: both parts lie inside the mapping, and nothing else reaches it meanwhile.
        unsafe {
            self.mapping.at(0).write_bytes(0, self.ring_size);
            self.mapping.at(2 * self.ring_size).write_bytes(0, self.receives as usize * Message::LEN);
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
        // SAFETY: the caller's promise.
        unsafe { (Ring::new(&self.mapping, self.ring_size, size), Ring::new(&self.mapping, 0, size)) }
    }

    /// The incoming ring, as the peer names it.
    pub fn remote(&self) -> Remote {
        Remote { address: self.mapping.at(0) as u64, key: self.incoming.keys().remote, len: self.ring_size as u32 }
    }

    pub fn local_key(&self) -> u32 {
        self.local.keys().local
    }

    fn slot(&self, slot: u32) -> Range<usize> {
        let end = self.mapping.at(2 * self.ring_size + (slot as usize + 1) * Message::LEN) as usize;
        end - Message::LEN..end
    }

    /// Posts `count` slots from `first` on, behind a landing if there is one.
    ///
    /// # Safety
    /// As for [`Device::post_receives`], for the landing.
    #[inline]
    pub unsafe fn post_receives(
        &self,
        device: &D,
        landing: Option<(Range<usize>, u32)>,
        first: u32,
        count: u32,
    ) -> Result<()> {
        let slots = (first..first + count).map(|slot| (self.slot(self.wrap(slot)), self.local_key()));
        // SAFETY: the slots are registered, and outlive the device.
        unsafe { device.post_receives(landing.into_iter().chain(slots)) }
    }

    /// `slot` is less than twice their number.
    #[inline]
    pub fn wrap(&self, slot: u32) -> u32 {
        if slot < self.receives { slot } else { slot - self.receives }
    }

    pub fn message(&self, slot: u32) -> [u8; Message::LEN] {
        // SAFETY: the slot lies inside the mapping.
        unsafe { (self.slot(slot).start as *const [u8; Message::LEN]).read_volatile() }
    }

    /// Copies the message of this number to registered memory, and gives its address. Each message spends a credit,
    /// so the one that had the slot before has arrived.
    pub fn stage(&self, number: u64, message: [u8; Message::LEN]) -> usize {
        let start = self.slot(self.receives + (number % u64::from(self.staged)) as u32).start;
        // SAFETY: the slot lies inside the mapping.
        unsafe { (start as *mut [u8; Message::LEN]).write_volatile(message) };
        start
    }
}
