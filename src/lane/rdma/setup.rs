//! One end of an rdma lane before it has a peer.

#![allow(unsafe_code, reason = "the rings borrow from the memory beside them")]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::memory::Memory;
use super::zcopy::{self, Transfers};
use super::{KIND, Rdma, post};
use crate::device::Device;
use crate::lane::{Lane, Traits};
use crate::link::Link;
use crate::sys::Result;
use crate::wire::rdma::{Capabilities, Remote};
use crate::wire::{Flags, Status};

#[derive(Clone, Copy)]
pub struct Options {
    pub ring_size: usize,
    /// The most that all of the process's lanes may pin.
    pub locked_memory: usize,
    pub spin: Duration,
    /// Whether the user has set the zcopy threshold, so that measured costs do not count.
    pub is_threshold_fixed: bool,
    /// A smaller buffer is not worth a round trip, unless it finishes the offer.
    pub smallest_target: usize,
    /// The most that is pinned for one offer or one target.
    pub largest_piece: usize,
}

/// What one end must know of the other.
#[derive(Clone, Copy)]
pub struct Introduction {
    pub ring: Remote,
    pub queue_pair: u32,
    pub capabilities: Capabilities,
}

/// The fields drop in this order.
pub struct Unconnected<D: Device> {
    device: D,
    memory: Memory<D>,
    options: Options,
}

impl<D: Device> Unconnected<D> {
    pub fn new(device: D, options: Options) -> Result<Self> {
        // SAFETY: here and in the lane, the device is the first field.
        let memory = unsafe { Memory::new(&device, options.ring_size, options.locked_memory) }?;
        let end = Self { device, memory, options };
        (0..end.device.grant().receives).try_for_each(|slot| end.memory.post_receive(&end.device, slot))?;
        Ok(end)
    }

    pub fn device(&self) -> &D {
        &self.device
    }

    pub fn introduction(&self) -> Introduction {
        let room = zcopy::buffer_budget(self.options.locked_memory).saturating_sub(self.memory.pinned());
        let mut capabilities = Capabilities::COUNTS_TURNS | Capabilities::HEEDS_NOTICE;
        capabilities.set(Capabilities::TAKES_OFFERS, room >= self.options.largest_piece);
        Introduction { ring: self.memory.remote(), queue_pair: self.device.number(), capabilities }
    }

    /// `setup` is how long connecting took. Both ends post the same number of receives.
    pub fn connect(self, peer: Introduction, link: Arc<Link>, setup: Duration) -> Box<dyn Lane> {
        let Self { device, memory, options } = self;
        let capacity = memory.ring_size().min(peer.ring.len as usize);
        // SAFETY: the memory lives beside the rings.
        let (outgoing, incoming) = unsafe { memory.rings(capacity) };
        let (identity, peer_identity) = (device.number().into(), peer.queue_pair.into());
        let gives_notice = peer.capabilities.contains(Capabilities::HEEDS_NOTICE);
        Box::new(Rdma {
            credits: device.grant().receives,
            device,
            zcopy: Transfers::new(link, setup, options.locked_memory),
            outgoing,
            incoming,
            memory,
            peer,
            traits: Traits { kind: &KIND, capacity, identity, peer_identity, gives_notice },
            options,
            window: capacity,
            written: 0,
            posted: 0,
            peer_consumed: 0,
            arrived: 0,
            consumed: 0,
            credited: 0,
            reposted: 0,
            next_slot: 0,
            turns: peer.capabilities.contains(Capabilities::COUNTS_TURNS).then(Default::default),
            requests: post::Requests::default(),
            unanswered_writes: 0,
            short_writes: 0,
            messages: VecDeque::with_capacity(4),
            peer_status: Status::default(),
            fault: Flags::empty(),
            is_armed: false,
            is_stopped: false,
        })
    }
}
