//! The receive queue: slots for the peer's messages, and landings.
//!
//! Receives complete in order, so the sender must use up all slots that lie before a landing. The lane therefore keeps
//! few posted after one, and more again as payload comes through the ring.

#![allow(unsafe_code, reason = "lends the program's buffers to the device")]

use std::ops::Range;

use super::{PAYLOAD_RESERVE, Rdma, Violation};
use crate::device::{Device, Grant};
use crate::wire::Flags;
use crate::wire::rdma::{Capabilities, Immediate, OFFERS};

/// The slots behind a landing. With them the sender can go on, and close, though this process has stopped.
const SLOTS_BEHIND: u32 = PAYLOAD_RESERVE + 4;
/// The most receives that landings add to the usual number.
pub const ROOM_FOR_LANDINGS: u32 = OFFERS as u32 * (1 + SLOTS_BEHIND);
/// How many more slots are kept posted after each write to the ring.
const GROWTH: u32 = 4;

pub(super) struct Receives {
    /// How many slots are kept posted, and how many are.
    level: u32,
    slots: u32,
    /// The slot that completes next.
    pub next_slot: u32,
    /// The numbers of the receive that is posted next, and of the one that completes next. They wrap.
    posted: u32,
    pub completed: u32,
    /// Receives that the peer has not been told of.
    pub untold: u32,
}

impl Receives {
    pub fn new(Grant { receives, .. }: Grant) -> Self {
        Self { level: receives, slots: receives, next_slot: 0, posted: receives, completed: 0, untold: 0 }
    }

    /// Whether so many are untold that they deserve a message of their own.
    #[inline]
    pub fn has_batch(&self) -> bool {
        self.untold >= (self.level / 4).min((self.level - PAYLOAD_RESERVE) / 2)
    }
}

/// Whether a device with this grant has its targets be landings.
pub(super) fn suits_landings(grant: Grant) -> bool {
    // A repeated request would use up a receive, and so shift the sender's fill past its landing.
    grant.extra_receives >= ROOM_FOR_LANDINGS && !grant.is_software && !grant.fabric.is_plain()
}

impl<D: Device> Rdma<D> {
    pub(super) fn opens_landings(&self) -> bool {
        suits_landings(self.kit.device.grant())
    }

    /// Whether the message that names a landing would go at once, and bring the credit for it. The peer must not get that
    /// any sooner.
    pub(super) fn can_post_landing(&self) -> bool {
        let (grant, receives) = (self.kit.device.grant(), &self.receives);
        receives.posted.wrapping_sub(receives.completed) + 1 + SLOTS_BEHIND <= grant.receives + grant.extra_receives
            && receives.untold + 1 + SLOTS_BEHIND <= Immediate::MOST_RECEIVES
            && self.would_send_at_once()
    }

    /// Returns its number.
    ///
    /// # Safety
    /// As for [`Device::post_receives`].
    pub(super) unsafe fn post_landing(&mut self, range: Range<usize>, local_key: u32) -> u32 {
        let number = self.receives.posted;
        // SAFETY: the caller's promise.
        unsafe { self.post_behind(Some((range, local_key)), SLOTS_BEHIND) };
        self.count_posted(1 + SLOTS_BEHIND);
        self.receives.level = SLOTS_BEHIND;
        number
    }

    /// # Safety
    /// As for [`Device::post_receives`], for the landing.
    #[inline]
    unsafe fn post_behind(&mut self, landing: Option<(Range<usize>, u32)>, slots: u32) {
        let (memory, first) = (&self.kit.memory, self.receives.next_slot + self.receives.slots);
        // SAFETY: the caller's promise.
        if self.fault.is_empty() && unsafe { memory.post_receives(&self.kit.device, landing, first, slots) }.is_err() {
            self.fault |= Flags::DOWN;
        }
        self.receives.slots += slots;
    }

    fn post_slot(&mut self) {
        // SAFETY: there is no landing.
        unsafe { self.post_behind(None, 1) };
    }

    fn count_posted(&mut self, count: u32) {
        self.receives.posted = self.receives.posted.wrapping_add(count);
        self.receives.untold += count;
    }

    fn pass_slot(&mut self) {
        self.receives.next_slot = self.kit.memory.wrap(self.receives.next_slot + 1);
        self.receives.slots -= 1;
    }

    /// A repeated request has used a slot, and the peer has spent no credit on it.
    pub(super) fn replace_slot(&mut self) {
        self.pass_slot();
        self.post_slot();
    }

    pub(super) fn note_ring_write(&mut self) {
        self.receives.level = (self.receives.level + GROWTH).min(self.kit.device.grant().receives);
    }

    /// Counts a completed receive, posts what is now lacking, and takes the credit that came with it.
    pub(super) fn take_receive(&mut self, credit: Immediate, is_landing: bool) -> Result<(), Violation> {
        self.receives.completed = self.receives.completed.wrapping_add(1);
        if !is_landing {
            self.pass_slot();
        }
        while self.receives.slots < self.receives.level {
            self.post_slot();
            self.count_posted(1);
        }
        let grant = self.kit.device.grant();
        let (peer_consumed, credits) = (self.peer_consumed + u64::from(credit.bytes), self.credits + credit.receives);
        let has_landings = self.peer.capabilities.contains(Capabilities::OPENS_LANDINGS);
        let most_credits = grant.receives + if has_landings { ROOM_FOR_LANDINGS } else { 0 };
        let is_overdrawn = self.receives.untold > self.receives.posted.wrapping_sub(self.receives.completed);
        if peer_consumed > self.posted || credits > most_credits || is_overdrawn {
            return Err(Violation::TooMuchCredit);
        }
        self.peer_consumed = peer_consumed;
        self.credits = credits;
        Ok(())
    }
}
