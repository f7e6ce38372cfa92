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
pub(super) struct Watch {
    next: Option<Instant>,
    /// Whether the program has found the ring full since it last had room.
    pub refused: bool,
    pub backed_up: bool,
    peer_consumed: u64,
    consumed: u64,
    sent: u64,
    still_ticks: u32,
}

impl Watch {
    pub fn deadline(&self) -> Option<Instant> {
        self.next
    }
}

fn next_tick(now: Instant) -> Instant {
    (now + (TICK - GRID / 2)).round_up(GRID)
}

impl Stream {
    #[inline]
    pub(super) fn start_watch(&mut self, kernel: &mut dyn Kernel) {
        if self.watch.next.is_none() {
            self.watch.next = Some(next_tick(kernel.now()));
            (self.watch.still_ticks, self.watch.sent) = (0, self.sent.on_lane());
            (self.watch.peer_consumed, self.watch.consumed) =
                self.lane.as_mut().map_or((0, 0), |lane| (lane.unconsumed().0, lane.unread().0));
            self.revise();
        }
    }

    pub(super) fn watch_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        if self.watch.next.take_if(|next| now >= *next).is_none() || !self.is_live() {
            return;
        }
        let Some(lane) = &mut self.lane else { return };
        let watch = &mut self.watch;
        watch.refused &= !lane.is_writable();
        let peer_consumed = lane.unconsumed().0;
        let moved = std::mem::replace(&mut watch.peer_consumed, peer_consumed) != peer_consumed;
        watch.still_ticks = if watch.refused && !moved { watch.still_ticks + 1 } else { 0 };
        // With both rings full and neither read, each program is probably waiting for the other.
        let (consumed, unread) = lane.unread();
        let is_reading = std::mem::replace(&mut watch.consumed, consumed) != consumed;
        let mutual = !is_reading && unread > lane.traits().capacity - lane.traits().low_water();
        // A dead link fails any request, so only the last before a silence needs a packet to confirm it.
        let is_sending = std::mem::replace(&mut watch.sent, self.sent.on_lane()) != watch.sent;
        if watch.still_ticks >= if mutual { 1 } else { STALL_TICKS } {
            self.give_up(kernel, Reason::Stalled);
        } else if is_sending || !lane.confirm() || watch.refused {
            watch.next = Some(next_tick(now));
        }
    }
}
