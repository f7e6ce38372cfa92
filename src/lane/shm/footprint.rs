//! How much of its file a lane has touched, and so charged to the process's shared memory.

use super::FRONT;
use crate::lane::budget::{Charge, SHARED};
use crate::sys::memory::page_size;
use crate::sys::shortage::Shortage;
use crate::wire::shm::HEADER_LEN;

/// The memory that a ring takes once it has been touched up to `end`. A page that is larger than the header is shared with
/// what lies before the ring.
fn pages_up_to(end: usize, page: usize) -> usize {
    (HEADER_LEN % page + end).next_multiple_of(page)
}

/// What a lane with only small messages touches.
fn smallest(page: usize) -> usize {
    HEADER_LEN - HEADER_LEN % page + 2 * pages_up_to(FRONT, page)
}

/// Whether a process that may hold `limit` bytes of shared memory can have one more lane.
pub fn has_room_for_lane(limit: usize) -> bool {
    !Shortage::SharedMemory.note_if(SHARED.left(limit) < smallest(page_size()))
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Out,
    In,
}

pub(super) struct Footprint {
    /// For each ring, the position up to which it is charged. It is `u64::MAX` for a whole ring.
    reach: [u64; 2],
    ring_size: u64,
    charge: Charge,
    limit: usize,
    is_over: bool,
}

impl Footprint {
    pub fn new(ring_size: usize, limit: usize) -> Option<Self> {
        let charge = SHARED.charge(smallest(page_size()), limit)?;
        Some(Self { reach: [FRONT as u64; 2], ring_size: ring_size as u64, charge, limit, is_over: false })
    }

    #[inline]
    pub fn covers(&self, direction: Direction, end: u64) -> bool {
        end <= self.reach[direction as usize]
    }

    /// A ring has been touched up to the position `end`. Returns false if that took the process past its limit.
    #[inline]
    pub fn extend(&mut self, direction: Direction, end: u64) -> bool {
        self.covers(direction, end) || self.grow(direction, end)
    }

    #[cold]
    fn grow(&mut self, direction: Direction, end: u64) -> bool {
        let end = end.min(self.ring_size).next_multiple_of(FRONT as u64);
        let reach = if end == self.ring_size { u64::MAX } else { end };
        let before = std::mem::replace(&mut self.reach[direction as usize], reach);
        let more = pages_up_to(end as usize, page_size()) - pages_up_to(before as usize, page_size());
        self.is_over |= !self.charge.grow(more, self.limit);
        !self.is_over
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_lane_is_charged_the_whole_pages_that_it_touches() {
        assert_eq!([4, 16, 64].map(|page| smallest(page << 10) >> 10), [12, 32, 128]);
    }
}
