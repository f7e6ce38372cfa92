//! A lane's pinned memory: the incoming ring, the outgoing ring, and a slot for each receive.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::lane::ring::Ring;
use crate::sys::memory::Mapping;
use crate::sys::verbs::{Domain, QueuePair, Region};
use crate::sys::{Errno, Result};
use crate::wire::is_ring_size;
use crate::wire::rdma::{Message, RECEIVES, Remote};

const SLOTS_LEN: usize = RECEIVES as usize * Message::LEN;

/// What all of this process's lanes have pinned. It is a budget, and guards no memory.
static PINNED: AtomicUsize = AtomicUsize::new(0);

/// A forked child has none of its parent's lanes.
pub(crate) fn forget_pinned() {
    PINNED.store(0, Relaxed);
}

/// A share of the budget.
pub(super) struct Pin(usize);

impl Pin {
    /// `None` if the process would then have more than `limit` pinned.
    pub fn new(len: usize, limit: usize) -> Option<Self> {
        PINNED
            .fetch_update(Relaxed, Relaxed, |pinned| pinned.checked_add(len).filter(|&sum| sum <= limit))
            .ok()
            .map(|_| Self(len))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.0, Relaxed);
    }
}

fn total_len(ring_size: usize) -> usize {
    2 * ring_size + SLOTS_LEN
}

pub(super) struct Memory {
    /// The only part that the peer can write to.
    incoming: Region,
    local: Region,
    mapping: Mapping,
    ring_size: usize,
    pub domain: Arc<Domain>,
    _pin: Pin,
}

impl Memory {
    /// Rings shrink as the budget runs out, so that it serves more connections.
    pub fn new(domain: &Arc<Domain>, mut ring_size: usize, budget: usize) -> Result<Self> {
        let left = budget.saturating_sub(PINNED.load(Relaxed));
        while total_len(ring_size) > left / 4 && is_ring_size(ring_size / 2) {
            ring_size /= 2;
        }
        let pin = Pin::new(total_len(ring_size), budget).ok_or(Errno::NOMEM)?;
        let mapping = Mapping::anonymous(total_len(ring_size))?;
        // SAFETY: the mapping outlives both regions, and is reached only through raw pointers.
        let (incoming, local) = unsafe {
            (
                Region::new(domain, mapping.at(0), ring_size, Region::TARGET)?,
                Region::new(domain, mapping.at(ring_size), ring_size + SLOTS_LEN, Region::INBOX)?,
            )
        };
        Ok(Self { incoming, local, mapping, ring_size, domain: domain.clone(), _pin: pin })
    }

    pub fn ring_size(&self) -> usize {
        self.ring_size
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
        Remote { address: self.mapping.at(0) as u64, key: self.incoming.remote_key(), len: self.ring_size as u32 }
    }

    pub fn local_key(&self) -> u32 {
        self.local.local_key()
    }

    fn slot(&self, slot: u32) -> *mut u8 {
        assert!(slot < RECEIVES);
        self.mapping.at(2 * self.ring_size + slot as usize * Message::LEN)
    }

    pub fn post_receive(&self, pair: &QueuePair, slot: u32) -> Result<()> {
        // SAFETY: the slot is registered, and its owners drop the queue pair before the memory.
        unsafe { pair.post_receive(self.slot(slot), Message::LEN as u32, self.local_key()) }
    }

    pub fn message(&self, slot: u32) -> [u8; Message::LEN] {
        // SAFETY: the slot lies inside the mapping.
        unsafe { self.slot(slot).cast::<[u8; Message::LEN]>().read_volatile() }
    }
}
