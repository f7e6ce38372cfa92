//! How large a new lane is. The first ones get full rings, and the rest of the budget serves as many as it can.

use rustix::process::Resource;

use super::ROOM_FOR_DIRECT_RECEIVES;
use crate::device::{Fabric, Grant};
use crate::lane::budget::PINNED;
use crate::sys::{memory, process};
use crate::wire::is_ring_size;
use crate::wire::iwarp::Envelope;
use crate::wire::rdma::{Message, RECEIVES};

/// The send queue holds every receive that the peer has, and requests that wait for a signalled one. Over about 220
/// inline bytes, mlx5 can no longer write a request to the card in one go.
const FULL_QUEUES: Grant = Grant {
    fabric: Fabric::InfiniBand,
    sends: 256,
    receives: RECEIVES,
    extra_receives: ROOM_FOR_DIRECT_RECEIVES,
    inline: 220,
    is_software: false,
};
const SMALL_QUEUES: Grant = Grant { sends: 64, extra_receives: 0, inline: 60, ..FULL_QUEUES };

/// The room that one receive needs for its message.
pub(super) fn slot_len(fabric: Fabric) -> usize {
    if fabric.is_iwarp() { Envelope::LEN } else { Message::LEN }
}

/// What all of a process's lanes may pin.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub bytes: usize,
    /// Whether the card's own queues come out of it. The kernel's limit counts them, and the user's setting does not.
    pub counts_queues: bool,
}

impl Allowance {
    /// Without a setting, a quarter of the kernel's limit is left to the program.
    pub fn new(setting: Option<usize>) -> Self {
        let limit = if process::may_lock_any_amount() { u64::MAX } else { process::limit(Resource::Memlock) };
        Self { bytes: setting.unwrap_or(limit as usize / 4 * 3), counts_queues: setting.is_none() }
    }

    /// How many lanes it holds if none is ever freed: those with full rings, and all.
    pub fn lanes(self, ring_size: usize) -> (usize, usize) {
        let full = LaneSize::new(ring_size, FULL_QUEUES, self).cost();
        let count = self.bytes / 3 / full;
        let mut held = count * full;
        let mut all = count;
        loop {
            let lane_size = LaneSize::beside(held, ring_size, self, FULL_QUEUES.fabric);
            if lane_size.queues.extra_receives == 0 {
                return (count, all + (self.bytes - held) / lane_size.cost());
            }
            held += lane_size.cost();
            all += 1;
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LaneSize {
    pub ring_size: usize,
    /// What to ask the device for.
    pub queues: Grant,
    /// The share of the allowance that the queues take.
    pub queue_bytes: usize,
}

/// No call tells how much a card pins for its queues. This is mlx5's figure, which is the largest.
fn queue_bytes(grant @ Grant { fabric, inline, .. }: Grant) -> usize {
    let sends = grant.send_depth() as usize;
    let receives = grant.receive_depth() as usize;
    // An iWARP card's requests have a far smaller head.
    let head = if fabric.is_iwarp() { 36 } else { 196 };
    let sizes = [sends * (head + inline as usize).next_multiple_of(64), receives * 16, (sends + receives + 1) * 64];
    sizes.map(|size| size.next_power_of_two().max(memory::page_size())).iter().sum()
}

impl LaneSize {
    fn new(ring_size: usize, queues: Grant, allowance: Allowance) -> Self {
        Self { ring_size, queues, queue_bytes: if allowance.counts_queues { queue_bytes(queues) } else { 0 } }
    }

    /// For the next lane, with rings of at most `ring_size`.
    pub fn next(ring_size: usize, allowance: Allowance, fabric: Fabric) -> Self {
        Self::beside(allowance.bytes - PINNED.left(allowance.bytes), ring_size, allowance, fabric)
    }

    /// The largest size that keeps all lanes, with `held` bytes so far, within a third of the allowance. If there is
    /// none, the smallest.
    fn beside(held: usize, ring_size: usize, allowance: Allowance, fabric: Fabric) -> Self {
        let [full, small] = [FULL_QUEUES, SMALL_QUEUES].map(|queues| Grant { fabric, ..queues });
        let sizes = std::iter::successors(Some(ring_size), |size| Some(size / 2).filter(|&half| is_ring_size(half)));
        let mut candidates = sizes.clone().map(|size| Self::new(size, full, allowance));
        let fitting = candidates.find(|lane_size| held + lane_size.cost() <= allowance.bytes / 3);
        fitting.unwrap_or_else(|| Self::new(sizes.last().unwrap_or(ring_size), small, allowance))
    }

    pub fn is_full(self, ring_size: usize) -> bool {
        self.ring_size == ring_size && self.queues.extra_receives != 0
    }

    pub fn fits(self, allowance: Allowance) -> bool {
        self.cost() <= PINNED.left(allowance.bytes)
    }

    /// What it pins, on a device that sends messages inline.
    pub fn cost(self) -> usize {
        let slots = (self.queues.receives + self.queues.extra_receives) as usize * slot_len(self.queues.fabric);
        self.queue_bytes + memory::whole_pages(&(0..self.ring_size)) + memory::whole_pages(&(0..self.ring_size + slots))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RING: usize = 256 << 10;

    #[test]
    fn the_usual_limit_of_8_mib_gives_a_few_full_lanes_and_over_fifty_in_all() {
        let (full, all) = Allowance { bytes: 6 << 20, counts_queues: true }.lanes(RING);
        assert!(full >= 2 && all > 52, "{full} and {all}");
    }

    #[test]
    fn a_setting_of_64_kib_still_holds_one_lane() {
        assert_eq!(Allowance { bytes: 64 << 10, counts_queues: false }.lanes(RING), (0, 1));
        assert_eq!(Allowance { bytes: 48 << 10, counts_queues: true }.lanes(RING), (0, 0));
    }
}
