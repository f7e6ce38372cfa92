//! One end of an rdma lane before it has a peer.

#![allow(unsafe_code, reason = "the rings borrow from the memory beside them")]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::receives::{Receives, supports_direct_receives};
use super::resources::PooledResources;
use super::zcopy::{self, Transfers};
use super::{Rdma, kind, post};
use crate::device::{Device, LONGEST_CHAIN};
use crate::lane::{Lane, Traits};
use crate::link::Link;
use crate::sys::Result;
use crate::wire::rdma::{Capabilities, Remote, Sequence};
use crate::wire::{Flags, Status};

#[derive(Clone, Copy)]
pub struct Options {
    /// The most that all of the process's lanes may pin.
    pub locked_memory: usize,
    /// The largest packet that the port takes, as `enum ibv_mtu`.
    pub mtu: u8,
    pub spin: Duration,
    /// Whether the user has set the zcopy threshold, so that measured costs do not count.
    pub is_threshold_fixed: bool,
    /// A smaller buffer is not worth a round trip, unless it finishes the offer.
    pub smallest_target: usize,
    /// The most that is pinned for one offer or one target.
    pub largest_piece: usize,
    /// Tell this end's host and the peer's from others, where the lane's addresses are not the connection's. A device's
    /// numbers alone could be matched by a relay on a third host.
    pub hosts: [u32; 2],
    /// As [`Traits::seals_second`].
    pub seals_second: bool,
}

/// What one end must know of the other.
#[derive(Clone, Copy)]
pub struct Introduction {
    pub ring: Remote,
    /// Its [`Device::number`].
    pub number: u32,
    pub capabilities: Capabilities,
    /// As [`Options::mtu`].
    pub mtu: u8,
}

pub struct Unconnected<D: Device> {
    pub(super) resources: PooledResources<D>,
    options: Options,
}

impl<D: Device> Unconnected<D> {
    /// For a lane that [`Unconnected::connect`] makes. The receive queue must be empty.
    pub fn new(resources: PooledResources<D>, options: Options) -> Result<Self> {
        let receives = resources.device.grant().receives;
        for first in (0..receives).step_by(LONGEST_CHAIN) {
            // SAFETY: only the lane's own slots are posted, and they outlive the device.
            unsafe {
                resources.memory.post_receives(
                    &resources.device,
                    None,
                    first,
                    (receives - first).min(LONGEST_CHAIN as u32),
                )
            }?;
        }
        Ok(Self { resources, options })
    }

    pub fn device(&self) -> &D {
        &self.resources.device
    }

    pub fn device_mut(&mut self) -> &mut D {
        &mut self.resources.device
    }

    pub fn introduction(&self) -> Introduction {
        let device = &self.resources.device;
        let memory = &self.resources.memory;
        let room = zcopy::buffer_budget(self.options.locked_memory).saturating_sub(memory.pinned());
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::TAKES_OFFERS, room >= self.options.largest_piece && device.takes_buffers());
        capabilities.set(Capabilities::POSTS_DIRECT_RECEIVES, supports_direct_receives(device.grant()));
        Introduction { ring: memory.remote(), number: device.number(), capabilities, mtu: self.options.mtu }
    }

    /// The largest packet that both ports take, as `enum ibv_mtu`.
    pub fn common_mtu(&self, peer: Introduction) -> u8 {
        self.options.mtu.min(peer.mtu)
    }

    /// Makes the lane with no self-test, for a simulated device.
    pub fn connect(self, peer: Introduction, link: Arc<Link>, setup: Duration) -> Box<dyn Lane> {
        Box::new(self.into_rdma(peer, link, setup))
    }

    /// `setup` is how long connecting took. Both ends post the same number of receives.
    pub(super) fn into_rdma(self, peer: Introduction, link: Arc<Link>, setup: Duration) -> Rdma<D> {
        let Self { resources, options } = self;
        let device = &resources.device;
        let memory = &resources.memory;
        let capacity = memory.ring_size().min(peer.ring.len as usize);
        // SAFETY: the lane holds both the rings and their memory.
        let (outgoing, incoming) = unsafe { memory.rings(capacity) };
        let identity = u64::from(options.hosts[0]) << 32 | u64::from(device.number());
        let peer_identity = u64::from(options.hosts[1]) << 32 | u64::from(peer.number);
        let kind = kind(device.grant().fabric);
        device.ring_on_alarm();
        Rdma {
            since: device.now(),
            credits: device.grant().receives,
            credits_spent: 0,
            receives: Receives::new(device.grant()),
            resources,
            zcopy: Transfers::new(link, setup, options.locked_memory),
            outgoing,
            incoming,
            peer,
            traits: Traits {
                kind,
                capacity,
                identity,
                peer_identity,
                seals_second: options.seals_second,
                peer_process: None,
            },
            options,
            window: capacity,
            written: 0,
            posted: 0,
            peer_consumed: 0,
            arrived: 0,
            consumed: 0,
            credited: 0,
            own_sequence: Sequence::default(),
            peer_sequence: Sequence::default(),
            requests: post::Requests::default(),
            unanswered_writes: 0,
            short_writes: 0,
            is_checked: false,
            messages: VecDeque::with_capacity(4),
            silent_since: None,
            peer_status: Status::default(),
            fault: Flags::empty(),
            is_armed: false,
            is_stopped: false,
        }
    }
}
