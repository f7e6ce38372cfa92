//! A lane's pinned memory: the incoming ring, the outgoing ring, and slots for messages.

#![allow(unsafe_code, reason = "the device writes to this memory")]

use std::ops::Range;

use crate::device::{Access, Device, Region};
use crate::lane::budget::{Charge, PINNED};
use crate::lane::ring::Ring;
use crate::sys::memory::Mapping;
use crate::sys::{Errno, Result};
use crate::wire::is_ring_size;
use crate::wire::rdma::{Message, Remote};

pub(super) struct Memory<D: Device> {
    /// The only part that the peer can write to.
    incoming: D::Region,
    local: D::Region,
    mapping: Mapping,
    ring_size: usize,
    /// Each receive has a slot. As many follow for messages to the peer, if the device cannot send them inline.
    receives: u32,
    pin: Charge,
}

impl<D: Device> Memory<D> {
    /// Rings shrink as the budget runs out, so that it serves more connections.
    ///
    /// # Safety
    /// The device is dropped before the memory.
    pub unsafe fn new(device: &D, mut ring_size: usize, budget: usize) -> Result<Self> {
        let (grant, left) = (device.grant(), PINNED.left(budget));
        let slots = if grant.inline as usize >= Message::LEN { grant.receives } else { 2 * grant.receives };
        let total_len = |ring_size: usize| 2 * ring_size + slots as usize * Message::LEN;
        while total_len(ring_size) > left / 4 && is_ring_size(ring_size / 2) {
            ring_size /= 2;
        }
        let pin = PINNED.charge(total_len(ring_size), budget).ok_or(Errno::NOMEM)?;
        let mapping = Mapping::anonymous(pin.bytes())?;
        let [start, middle, end] = [0, ring_size, pin.bytes()].map(|offset| mapping.at(offset) as usize);
        // SAFETY: the mapping outlives both regions, and is reached only through raw pointers.
        let (incoming, local) = unsafe {
            (device.register(start..middle, Access::RemoteWrite)?, device.register(middle..end, Access::LocalWrite)?)
        };
        Ok(Self { incoming, local, mapping, ring_size, receives: grant.receives, pin })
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

    pub fn post_receive(&self, device: &D, slot: u32) -> Result<()> {
        // SAFETY: the slot is registered, and outlives the device.
        unsafe { device.post_receive(self.slot(slot), self.local_key()) }
    }

    pub fn message(&self, slot: u32) -> [u8; Message::LEN] {
        // SAFETY: the slot lies inside the mapping.
        unsafe { (self.slot(slot).start as *const [u8; Message::LEN]).read_volatile() }
    }

    /// Copies the message of this number to registered memory, and gives its address. Each message spends a credit,
    /// so the one that had the slot before has arrived.
    pub fn stage(&self, number: u64, message: [u8; Message::LEN]) -> usize {
        let start = self.slot(self.receives + (number % u64::from(self.receives)) as u32).start;
        // SAFETY: the slot lies inside the mapping.
        unsafe { (start as *mut [u8; Message::LEN]).write_volatile(message) };
        start
    }
}
