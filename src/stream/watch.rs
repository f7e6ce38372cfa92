//! Looks after sent bytes while the program is busy elsewhere: a ring that stalls, and a link that dies.

use std::time::Duration;

use super::{Kernel, Stream};
use crate::sys::clock::Instant;
use crate::wire::Reason;

pub(super) const TICK: Duration = Duration::from_millis(250);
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
    still_ticks: u32,
}

impl Watch {
    pub fn deadline(&self) -> Option<Instant> {
        self.next
    }
}

impl Stream {
    #[inline]
    pub(super) fn start_watch(&mut self, kernel: &mut dyn Kernel) {
        if self.watch.next.is_none() {
            self.watch.next = Some(kernel.now() + TICK);
            self.watch.still_ticks = 0;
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
        if watch.still_ticks >= if mutual { 1 } else { STALL_TICKS } {
            self.give_up(kernel, Reason::Stalled);
        } else if !lane.confirm() || watch.refused {
            watch.next = Some(now + TICK);
        }
    }
}
