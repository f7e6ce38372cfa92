//! An shm lane's mapping, and what has been learned of it. It can serve one connection after another.

#![allow(unsafe_code, reason = "the header and the rings lie in shared memory")]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::footprint::Footprint;
use super::stores::Stores;
use crate::lane::ring::Ring;
use crate::sys::fd::Fd;
use crate::sys::memory::Mapping;
use crate::sys::{Errno, Result, net, process};
use crate::wire::shm::{HEADER_LEN, Header, Side};

/// What the rendezvous has found out of the two ends. See [`crate::lane::Traits`] for each.
#[derive(Clone, Copy)]
pub struct Ends {
    /// [`super::Shm::SERVER`] or [`super::Shm::CLIENT`].
    pub side: usize,
    /// The id of the reply socket, which both seals name.
    pub identity: u64,
    pub seals_second: bool,
    /// The process at the other end, or zero if it is in another pid namespace.
    pub peer: i32,
    pub are_in_one_process: bool,
}

impl Ends {
    /// `peers_socket` is one that the process at the other end has made.
    pub fn new(side: usize, identity: u64, seals_second: bool, peers_socket: Fd) -> Self {
        let peer = net::peer_process(peers_socket);
        Self { side, identity, seals_second, peer, are_in_one_process: peer == process::id() }
    }
}

pub struct Memory {
    pub(super) mapping: Arc<Mapping>,
    ring_size: usize,
    pub(super) footprint: Footprint,
    pub(super) stores: Stores,
    pub(super) ends: Ends,
}

impl Memory {
    /// `budget` is the shared memory that the process may hold.
    pub fn map(file: Fd, ring_size: usize, budget: usize, ends: Ends) -> Result<Self> {
        let footprint = Footprint::new(ring_size, budget).ok_or(Errno::NOMEM)?;
        let mapping = Arc::new(Mapping::of_file(file, HEADER_LEN + 2 * ring_size)?);
        Ok(Self { mapping, ring_size, footprint, stores: Stores::default(), ends })
    }

    pub(super) fn header(&self) -> &Header {
        // SAFETY: the mapping starts with the header, which is all atomics.
        unsafe { &*self.mapping.at(0).cast() }
    }

    /// The ring that this side writes to.
    ///
    /// # Safety
    /// The mapping outlives the ring.
    pub(super) unsafe fn ring(&self, side: usize) -> Ring {
        // SAFETY: the mapping has both rings after its header, and outlives the result.
        unsafe { Ring::new(&self.mapping, HEADER_LEN + side * self.ring_size, self.ring_size) }
    }

    /// Makes both sides of the header as on a new lane. Neither end may be using them.
    pub(super) fn clear_sides(&self) {
        const WORDS: usize = size_of::<[Side; 2]>() / size_of::<u64>();
        // SAFETY: the sides are aligned, and are atomics and padding that no thread of this process uses now.
        let words = unsafe { &*self.mapping.at(std::mem::offset_of!(Header, sides)).cast::<[AtomicU64; WORDS]>() };
        words.iter().for_each(|word| word.store(0, Relaxed));
    }
}
