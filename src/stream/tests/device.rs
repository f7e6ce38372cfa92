//! A simulated RDMA device under the real rdma lane. It fails the run where a card would give an error.

#![allow(unsafe_code, reason = "implements the device trait")]

use std::ops::Range;
use std::time::Duration;

use super::cable::{Cable, Port};
use super::fabric::{Job, QueuePair};
use super::random::Random;
use crate::device::{Access, Completion, Device, Fabric, Grant, Keys, LONGEST_CHAIN, Monitored, Region, WorkRequest};
use crate::lane::rdma::{LaneSize, Options, PooledResources, ROOM_FOR_DIRECT_RECEIVES, Resources, Unconnected};
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;

/// What one end's device can do, and how its lane is set up.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    grant: Grant,
    has_windows: bool,
    /// Whether registrations can be kept for later calls.
    can_monitor: bool,
    is_threshold_fixed: bool,
    largest_piece: usize,
}

impl Card {
    /// The smaller queues are so short that a run uses them up.
    pub fn random_pair(random: &mut Random) -> [Self; 2] {
        let receives = random.pick(&[24, 24, 128]);
        let fabric = random.pick(&[Fabric::InfiniBand, Fabric::Roce, Fabric::Iwarp]);
        [(); 2].map(|()| Self {
            grant: Grant {
                fabric,
                sends: random.pick(&[64, 72, 256]),
                receives,
                extra_receives: random.pick(&[0, ROOM_FOR_DIRECT_RECEIVES, ROOM_FOR_DIRECT_RECEIVES]),
                inline: random.pick(if fabric.is_iwarp() { &[40, 48, 80] } else { &[0, 64, 256] }),
                is_software: random.one_in(3),
            },
            has_windows: !random.one_in(3) && !fabric.is_iwarp(),
            can_monitor: !random.one_in(3),
            is_threshold_fixed: !random.one_in(3),
            largest_piece: random.pick(&[60, 200, 4096]),
        })
    }

    pub fn fabric(self) -> Fabric {
        self.grant.fabric
    }

    /// Only such a device repeats a request.
    pub fn is_soft_roce(self) -> bool {
        self.grant.is_software && !self.grant.fabric.is_iwarp()
    }

    pub fn make_soft_roce(&mut self) {
        (self.grant.fabric, self.grant.is_software) = (Fabric::Roce, true);
    }

    pub fn end(self, cable: Cable, side: usize, ring_size: usize, seals_second: bool) -> Unconnected<Simulated> {
        let lane_size = LaneSize { ring_size, queues: self.grant, queue_bytes: 0 };
        let options = self.options(seals_second);
        let parts = Resources::new(Simulated { cable, side, card: self }, lane_size, options.locked_memory)
            .expect("there is memory");
        Unconnected::new(PooledResources::new(parts, drop), options).expect("the queue has room")
    }

    fn options(self, seals_second: bool) -> Options {
        Options {
            // Runs in other threads draw on the same budget, and must not change this one's course.
            locked_memory: usize::MAX / 2,
            mtu: 5,
            spin: Duration::ZERO,
            is_threshold_fixed: self.is_threshold_fixed,
            // Tails begin at sixteen times this, so pieces of 200 bytes have them too.
            smallest_target: if self.largest_piece == 200 { 12 } else { 16 },
            largest_piece: self.largest_piece,
            hosts: [0; 2],
            seals_second,
        }
    }
}

pub struct Simulated {
    cable: Cable,
    side: usize,
    card: Card,
}

/// A region, or a window's binding.
pub struct Registered {
    cable: Cable,
    side: usize,
    key: u32,
}

impl Region for Registered {
    fn keys(&self) -> Keys {
        Keys { local: self.key, remote: self.key }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.cable.wire().ports[self.side].pair.keys.remove(&self.key);
    }
}

/// The programs' buffers never move.
pub struct Unchanging;

impl Monitored for Unchanging {
    fn is_void(&self) -> bool {
        false
    }

    fn is_valid(&self) -> bool {
        true
    }
}

impl Simulated {
    fn with<T>(&self, action: impl FnOnce(&mut Port) -> T) -> T {
        action(&mut self.cable.wire().ports[self.side])
    }

    fn new_key(&self) -> Registered {
        Registered { cable: self.cable.clone(), side: self.side, key: self.with(|port| port.pair.new_key()) }
    }

    fn enqueue(&self, id: u64, is_signalled: bool, job: Job) {
        self.with(|port| port.post(id, is_signalled, job, self.card.grant.send_depth()));
    }
}

impl Device for Simulated {
    type Region = Registered;
    type Window = Option<Registered>;
    type Monitored = Unchanging;

    fn grant(&self) -> Grant {
        self.card.grant
    }

    fn number(&self) -> u32 {
        self.side as u32
    }

    fn now(&self) -> Instant {
        self.cable.wire().now
    }

    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<Registered> {
        let region = self.new_key();
        self.with(|port| port.pair.keys.insert(region.key, (range, access)));
        Ok(region)
    }

    fn monitor(&mut self, _: Range<usize>) -> Option<Unchanging> {
        self.card.can_monitor.then_some(Unchanging)
    }

    fn takes_buffers(&self) -> bool {
        true
    }

    fn can_pin(&self, _: &Range<usize>) -> bool {
        true
    }

    fn new_window(&self) -> Option<Self::Window> {
        self.card.has_windows.then_some(None)
    }

    unsafe fn post(&self, requests: &[WorkRequest]) -> Result<()> {
        assert!(requests.len() <= LONGEST_CHAIN, "too many requests for one doorbell");
        for &request in requests {
            let is_iwarp = self.card.fabric().is_iwarp();
            assert!(if is_iwarp { request.immediate.is_none() } else { !request.is_read }, "an unknown operation");
            // SAFETY: a request's memory is readable while it is being posted.
            let inline = (request.len <= self.card.grant.inline).then(|| unsafe { QueuePair::read(&request) });
            self.enqueue(request.id, request.is_signalled, Job::Transfer { request, inline });
        }
        Ok(())
    }

    unsafe fn bind(&self, id: u64, window: &mut Self::Window, to: &Registered, range: Range<usize>) -> Result<u32> {
        let is_bound = |old: &Registered| self.with(|port| port.pair.keys.contains_key(&old.key));
        assert!(!window.as_ref().is_some_and(is_bound), "a window is bound twice");
        let key = window.insert(self.new_key()).key;
        self.enqueue(id, false, Job::Bind { key, region: to.key, range });
        Ok(key)
    }

    fn invalidate(&self, id: u64, key: u32) -> Result<()> {
        self.enqueue(id, true, Job::Invalidate { key });
        Ok(())
    }

    unsafe fn post_receives(&self, buffers: impl Iterator<Item = (Range<usize>, u32)>) -> Result<()> {
        let (buffers, depth): (Vec<_>, _) =
            (buffers.collect(), self.card.grant.receives + self.card.grant.extra_receives);
        assert!(buffers.len() <= LONGEST_CHAIN, "too many receives for one call");
        self.with(|port| {
            port.pair.receives.extend(buffers);
            assert!(port.pair.receives.len() <= depth as usize, "the receive queue overflows");
        });
        Ok(())
    }

    fn poll(&self) -> impl ExactSizeIterator<Item = Completion> + use<> {
        self.with(|port| port.pair.take_completions()).into_iter()
    }

    fn bell(&self) -> Fd {
        Fd::NONE
    }

    fn arm(&self) {
        self.with(|port| port.pair.is_armed = true);
    }

    fn take_bell_event(&self) -> bool {
        self.with(|port| std::mem::take(&mut port.bell).level)
    }

    fn alarm(&self) -> Fd {
        Fd::NONE
    }

    fn is_alarmed(&self) -> bool {
        self.cable.wire().ports[self.side].alarm.level
    }

    fn stop(&self) {
        self.with(Port::fail);
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.with(|port| {
            port.fail();
            port.is_dropped = true;
        });
    }
}
