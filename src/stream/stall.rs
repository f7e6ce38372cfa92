//! Looks after sent bytes while the program is busy elsewhere: a ring that stalls, and a link that dies.

use std::time::Duration;

use super::{Kernel, Sending, Stream};
use crate::sys::clock::Instant;
use crate::wire::Reason;

pub(super) const TICK: Duration = Duration::from_millis(250);
/// Ticks fall on multiples of this, so that one wake-up serves many connections.
const GRID: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct StallCheck {
    /// When to see whether the link works, and what had been sent at the last such look.
    link: Option<(Instant, u64)>,
    full: Option<FullRing>,
    pub backed_up: bool,
    /// Until when the last bytes may wait for their reader.
    pub reader: Option<Instant>,
}

/// A ring that the program has found full. TCP would have buffered more, so it must drain quickly.
#[derive(Clone, Copy)]
struct FullRing {
    next_check: Instant,
    due: Instant,
    /// What the peer had consumed when the time began, and this end at the last check.
    peer_consumed: u64,
    consumed: u64,
    /// What the program had sent when it was last refused.
    sent: u64,
}

impl StallCheck {
    pub fn deadline(&self) -> Option<Instant> {
        Instant::earliest([self.link.map(|link| link.0), self.full.map(|full| full.next_check)])
    }

    /// Whether bytes have been sent that are not known to have arrived.
    pub fn is_link_in_doubt(&self) -> bool {
        self.link.is_some()
    }
}

fn next_tick(now: Instant) -> Instant {
    (now + (TICK - GRID / 2)).round_up(GRID)
}

impl Stream {
    #[inline]
    pub(super) fn start_link_check(&mut self, kernel: &mut dyn Kernel) {
        if self.stall.link.is_none() {
            self.check_link_at(next_tick(kernel.now()), kernel);
        }
    }

    #[cold]
    fn check_link_at(&mut self, time: Instant, kernel: &mut dyn Kernel) {
        self.stall.link = Some((time, self.totals.sent.on_lane()));
        self.guard(kernel);
        self.revise();
    }

    /// The program has found the ring full.
    #[inline]
    pub(super) fn note_full_ring(&mut self, kernel: &mut dyn Kernel) {
        match &mut self.stall.full {
            Some(full) => full.sent = self.totals.sent.total(),
            None => self.time_full_ring(kernel.now()),
        }
    }

    #[cold]
    fn time_full_ring(&mut self, now: Instant) {
        self.stall.full = self.lane.as_mut().map(|lane| FullRing {
            next_check: now + self.policy.patience.stall_time.min(TICK),
            due: now + self.policy.patience.stall_time,
            peer_consumed: lane.unconsumed().0,
            consumed: lane.unread().0,
            sent: self.totals.sent.total(),
        });
        self.revise();
    }

    /// What the lane cannot send yet must not wait for the program's next call.
    #[inline]
    pub(super) fn watch_backlog(&mut self, kernel: &mut dyn Kernel) {
        if !self.stall.backed_up && self.lane.as_ref().is_some_and(|lane| lane.is_backed_up()) {
            self.advance(kernel);
        }
    }

    /// Whether the program may be waiting for something that only a deadline will end.
    pub fn is_held_up(&self) -> bool {
        !self.is_plain() && (!self.is_live() || self.stall.full.is_some()) && self.needs().deadline.is_some()
    }

    /// Does all that [`Stream::needs`] and the alarm could have called for by `now`.
    pub fn handle_overdue(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        if self.lane.as_mut().is_some_and(|lane| lane.has_failed()) {
            if self.needs_markers() { self.handle_lane_down(kernel) } else { self.advance(kernel) }
        }
        if self.needs().deadline.is_some_and(|deadline| deadline <= now) {
            self.handle_timeout(kernel);
        } else {
            self.advance(kernel);
        }
    }

    pub(super) fn stall_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        if let Some((_, sent)) = self.stall.link.take_if(|link| now >= link.0)
            && self.look_at_link(sent)
        {
            // A sender that has fallen silent only waits for an acknowledgement.
            let is_silent = sent == self.totals.sent.on_lane() && self.spool.is_guarded;
            self.check_link_at(if is_silent { now + GRID } else { next_tick(now) }, kernel);
        }
        if let Some(full) =
            self.stall.full.take_if(|full| now >= full.next_check).filter(|_| self.sending == Sending::Lane)
        {
            self.check_full_ring(kernel, full, now);
        }
    }

    /// Returns whether the link is still in doubt. `sent` is what had been sent at the last look.
    fn look_at_link(&mut self, sent: u64) -> bool {
        let (is_live, is_busy) = (self.is_live(), self.is_live() && sent != self.totals.sent.on_lane());
        let Some(lane) = &mut self.lane else { return false };
        if lane.traits().kind.fails_silently {
            lane.handle_timeout();
            return !lane.confirm() || is_busy;
        }
        // A dead link fails any request, so only the last before a silence needs a packet to confirm it.
        is_busy || (is_live && !lane.confirm())
    }

    fn check_full_ring(&mut self, kernel: &mut dyn Kernel, full: FullRing, now: Instant) {
        let is_closing = self.is_closing();
        let Some(lane) = &mut self.lane else { return };
        if full.sent != self.totals.sent.total() || lane.is_writable() || is_closing {
            return;
        }
        let (traits, (consumed, unread)) = (lane.traits(), lane.unread());
        let drained = lane.unconsumed().0 - full.peer_consumed;
        // With both rings full and neither read, each program is probably waiting for the other.
        let is_mutual = drained == 0 && consumed == full.consumed && unread > traits.capacity - traits.low_water();
        let most_of_ring = traits.capacity.min(self.spool.send_limit) / 4 * 3;
        if drained >= most_of_ring as u64 {
            self.time_full_ring(now);
        } else if now >= full.due || is_mutual {
            self.give_up(kernel, Reason::Stalled);
        } else {
            self.stall.full = Some(FullRing { next_check: full.due.min(now + TICK), consumed, ..full });
        }
    }
}
