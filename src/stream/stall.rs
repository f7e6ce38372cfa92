//! Looks after sent bytes while the program is busy elsewhere: a ring that stalls, and a link that dies.

use std::time::Duration;

use super::{Kernel, Stream};
use crate::sys::clock::Instant;
use crate::wire::Reason;

pub(super) const TICK: Duration = Duration::from_millis(250);
/// Ticks fall on multiples of this, so that one wake-up serves many connections.
const GRID: Duration = Duration::from_millis(50);
/// A full ring that has not moved for this many ticks is handed back: TCP would have buffered more.
const STALL_TICKS: u32 = 4;

#[derive(Default)]
pub(super) struct StallCheck {
    next: Option<Instant>,
    /// Whether the program has found the ring full since it last had room.
    pub refused: bool,
    pub backed_up: bool,
    peer_consumed: u64,
    consumed: u64,
    sent: u64,
    still_ticks: u32,
}

impl StallCheck {
    pub fn deadline(&self) -> Option<Instant> {
        self.next
    }
}

fn next_tick(now: Instant) -> Instant {
    (now + (TICK - GRID / 2)).round_up(GRID)
}

impl Stream {
    #[inline]
    pub(super) fn start_stall_check(&mut self, kernel: &mut dyn Kernel) {
        if self.stall.next.is_none() {
            self.stall.next = Some(next_tick(kernel.now()));
            self.stall.still_ticks = 0;
            self.stall.sent = self.totals.sent.on_lane();
            self.stall.peer_consumed = self.lane.as_mut().map_or(0, |lane| lane.unconsumed().0);
            self.stall.consumed = self.lane.as_mut().map_or(0, |lane| lane.unread().0);
            self.revise();
        }
    }

    /// What the lane cannot send yet must not wait for the program's next call.
    #[inline]
    pub(super) fn watch_backlog(&mut self, kernel: &mut dyn Kernel) {
        if !self.stall.backed_up && self.lane.as_ref().is_some_and(|lane| lane.is_backed_up()) {
            self.advance(kernel);
        }
    }

    pub(super) fn stall_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        if self.stall.next.take_if(|next| now >= *next).is_none() || !self.is_live() {
            return;
        }
        let Some(lane) = &mut self.lane else { return };
        let stall = &mut self.stall;
        stall.refused &= !lane.is_writable();
        let peer_consumed = lane.unconsumed().0;
        let moved = std::mem::replace(&mut stall.peer_consumed, peer_consumed) != peer_consumed;
        stall.still_ticks = if stall.refused && !moved { stall.still_ticks + 1 } else { 0 };
        // With both rings full and neither read, each program is probably waiting for the other.
        let (consumed, unread) = lane.unread();
        let is_reading = std::mem::replace(&mut stall.consumed, consumed) != consumed;
        let mutual = !is_reading && unread > lane.traits().capacity - lane.traits().low_water();
        // A dead link fails any request, so only the last before a silence needs a packet to confirm it.
        let is_sending = std::mem::replace(&mut stall.sent, self.totals.sent.on_lane()) != stall.sent;
        if stall.still_ticks >= if mutual { 1 } else { STALL_TICKS } {
            self.give_up(kernel, Reason::Stalled);
        } else if is_sending || !lane.confirm() || stall.refused {
            stall.next = Some(next_tick(now));
        }
    }
}
