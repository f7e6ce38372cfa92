//! The receive queue: slots for the peer's messages, and direct receives. A direct receive is one of the program's
//! buffers, posted as a receive for zero copy.
//!
//! Receives complete in order, so the sender must use up all slots that lie before a direct receive. The lane therefore keeps
//! few posted after one, and more again as payload comes through the ring.

#![allow(unsafe_code, reason = "lends the program's buffers to the device")]

use std::ops::Range;

use super::{PAYLOAD_RESERVE, Rdma, Violation};
use crate::device::{Device, Grant};
use crate::wire::Flags;
use crate::wire::rdma::{Capabilities, Immediate, OFFERS};

/// The slots behind a direct receive. With them the sender can go on, and close, though this process has stopped.
const SLOTS_BEHIND: u32 = PAYLOAD_RESERVE + 4;
/// The most receives that direct receives add to the usual number.
pub const ROOM_FOR_DIRECT_RECEIVES: u32 = OFFERS as u32 * (1 + SLOTS_BEHIND);
/// How many more slots are kept posted after each write to the ring.
const GROWTH: u32 = 4;

pub(super) struct Receives {
    /// How many slots should be posted, and how many are.
    level: u32,
    slots: u32,
    /// The slot that completes next.
    pub next_slot: u32,
    /// The numbers of the receive that is posted next, and of the one that completes next. They wrap.
    posted: u32,
    pub completed: u32,
    /// Posted receives for which the peer has not been given credit yet.
    pub unreported: u32,
}

impl Receives {
    pub fn new(Grant { receives, .. }: Grant) -> Self {
        Self { level: receives, slots: receives, next_slot: 0, posted: receives, completed: 0, unreported: 0 }
    }

    /// Whether so many are unreported that their credit is worth a message of its own.
    #[inline]
    pub fn has_batch(&self) -> bool {
        self.unreported >= (self.level / 4).min((self.level - PAYLOAD_RESERVE) / 2)
    }
}

/// Whether a device with this grant can take zero-copy transfers by direct receives.
pub(super) fn supports_direct_receives(grant: Grant) -> bool {
    // A repeated request would use up a receive, and so shift the sender's fill past its direct receive.
    grant.extra_receives >= ROOM_FOR_DIRECT_RECEIVES && !grant.is_software && !grant.fabric.is_iwarp()
}

impl<D: Device> Rdma<D> {
    pub(super) fn posts_direct_receives(&self) -> bool {
        supports_direct_receives(self.resources.device.grant())
    }

    /// Whether the message that names a direct receive would go at once, and bring the credit for it. The peer must not
    /// get that credit before the message.
    pub(super) fn can_post_direct_receive(&self) -> bool {
        let grant = self.resources.device.grant();
        let receives = &self.receives;
        receives.posted.wrapping_sub(receives.completed) + 1 + SLOTS_BEHIND <= grant.receives + grant.extra_receives
            && receives.unreported + 1 + SLOTS_BEHIND <= Immediate::MOST_RECEIVES
            && self.would_send_at_once()
    }

    /// Returns its number.
    ///
    /// # Safety
    /// As for [`Device::post_receives`].
    pub(super) unsafe fn post_direct_receive(&mut self, range: Range<usize>, local_key: u32) -> u32 {
        let number = self.receives.posted;
        // SAFETY: the caller keeps the buffer writable and registered until the receive completes.
        unsafe { self.post_behind(Some((range, local_key)), SLOTS_BEHIND) };
        self.count_posted(1 + SLOTS_BEHIND);
        self.receives.level = SLOTS_BEHIND;
        number
    }

    /// # Safety
    /// As for [`Device::post_receives`], for the direct receive.
    #[inline]
    unsafe fn post_behind(&mut self, direct_receive: Option<(Range<usize>, u32)>, slots: u32) {
        let memory = &self.resources.memory;
        let first = self.receives.next_slot + self.receives.slots;
        if self.fault.is_empty()
            // SAFETY: the caller keeps the direct receive's buffer writable and registered until it completes.
            && unsafe { memory.post_receives(&self.resources.device, direct_receive, first, slots) }.is_err()
        {
            self.fault |= Flags::DOWN;
        }
        self.receives.slots += slots;
    }

    fn post_slot(&mut self) {
        // SAFETY: only the lane's own slots are posted, and they outlive the device.
        unsafe { self.post_behind(None, 1) };
    }

    fn count_posted(&mut self, count: u32) {
        self.receives.posted = self.receives.posted.wrapping_add(count);
        self.receives.unreported += count;
    }

    fn pass_slot(&mut self) {
        self.receives.next_slot = self.resources.memory.wrap(self.receives.next_slot + 1);
        self.receives.slots -= 1;
    }

    /// A repeated request has used a slot, and the peer has spent no credit on it.
    pub(super) fn replace_slot(&mut self) {
        self.pass_slot();
        self.post_slot();
    }

    pub(super) fn note_ring_write(&mut self) {
        self.receives.level = (self.receives.level + GROWTH).min(self.resources.device.grant().receives);
    }

    /// Counts a completed receive, posts what is now lacking, and takes the credit that came with it.
    pub(super) fn take_receive(&mut self, credit: Immediate, is_direct: bool) -> Result<(), Violation> {
        self.receives.completed = self.receives.completed.wrapping_add(1);
        if !is_direct {
            self.pass_slot();
        }
        while self.receives.slots < self.receives.level {
            self.post_slot();
            self.count_posted(1);
        }
        let grant = self.resources.device.grant();
        let peer_consumed = self.peer_consumed + u64::from(credit.bytes);
        let credits = self.credits + credit.receives;
        let peer_posts_direct = self.peer.capabilities.contains(Capabilities::POSTS_DIRECT_RECEIVES);
        let most_credits = grant.receives + if peer_posts_direct { ROOM_FOR_DIRECT_RECEIVES } else { 0 };
        let is_overdrawn = self.receives.unreported > self.receives.posted.wrapping_sub(self.receives.completed);
        if peer_consumed > self.posted || credits > most_credits || is_overdrawn {
            return Err(Violation::TooMuchCredit);
        }
        self.peer_consumed = peer_consumed;
        self.credits = credits;
        Ok(())
    }
}
