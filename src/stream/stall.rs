//! Looks after sent bytes while the program is busy elsewhere: a ring that stalls, and a link that dies.

use std::time::Duration;

use super::{Accounts, Exit, Output, Sending, Session};
use crate::durations;
use crate::sys::clock::Instant;
use crate::wire::Reason;

#[derive(Default)]
pub(super) struct StallCheck {
    /// When to see whether the link works, and what had been sent at the last such look.
    link: Option<(Instant, u64)>,
    full: Option<FullRing>,
    /// Until when the last bytes may wait for their reader.
    pub reader: Option<Instant>,
}

/// A ring that the program has found full. TCP would have buffered more, so the peer must read it quickly.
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

fn next_tick(now: Instant) -> Instant {
    (now + (durations::TICK - durations::TICK_GRID / 2)).round_up(durations::TICK_GRID)
}

impl StallCheck {
    pub fn deadline(&self) -> Option<Instant> {
        Instant::earliest([self.link.map(|link| link.0), self.full.map(|full| full.next_check)])
    }

    /// Whether bytes have been sent that are not known to have arrived.
    #[inline]
    pub fn is_link_in_doubt(&self) -> bool {
        self.link.is_some()
    }

    pub fn watch_link(&mut self, accounts: &Accounts, now: Instant) {
        self.link = Some((next_tick(now), accounts.sent.on_lane()));
    }

    /// Looks at the link, if that is due.
    pub fn check_link(&mut self, session: &mut Session, accounts: &Accounts, is_live: bool, now: Instant) {
        let Some((_, sent)) = self.link.take_if(|link| now >= link.0) else { return };
        let is_silent = sent == accounts.sent.on_lane();
        let is_busy = is_live && !is_silent;
        let needs_markers = session.needs_markers();
        let Some(lane) = &mut session.lane else { return };
        let is_in_doubt = if lane.traits().kind.fails_silently {
            lane.handle_timeout();
            !lane.confirm() || is_busy
        } else {
            // A dead link fails any request, so only the last before a silence needs a packet to confirm it.
            is_busy || (is_live && !lane.confirm())
        };
        // A sender that has fallen silent only waits for an acknowledgement.
        let next = if is_silent && is_live && needs_markers { now + durations::TICK_GRID } else { next_tick(now) };
        self.link = is_in_doubt.then_some((next, accounts.sent.on_lane()));
    }

    pub fn is_ring_full(&self) -> bool {
        self.full.is_some()
    }

    /// The program has found the ring full again. Returns false if this is the first time.
    #[inline]
    pub fn renew_full_ring(&mut self, accounts: &Accounts) -> bool {
        self.full.as_mut().map(|full| full.sent = accounts.sent.total()).is_some()
    }

    #[cold]
    pub fn watch_full_ring(&mut self, session: &mut Session, accounts: &Accounts, stall_time: Duration, now: Instant) {
        self.full = session.lane.as_mut().map(|lane| FullRing {
            next_check: now + stall_time.min(durations::TICK),
            due: now + stall_time,
            peer_consumed: lane.unconsumed().0,
            consumed: lane.unread().0,
            sent: accounts.sent.total(),
        });
    }

    /// Looks at a full ring, if that is due. The peer has `stall_time` to read three quarters of it.
    pub fn check_full_ring(
        &mut self,
        session: &mut Session,
        output: &Output,
        accounts: &Accounts,
        stall_time: Duration,
        now: Instant,
    ) -> Result<(), Exit> {
        let Some(full) = self.full.take_if(|full| now >= full.next_check) else { return Ok(()) };
        let Some(lane) = session.lane.as_mut().filter(|_| output.path == Sending::Lane) else { return Ok(()) };
        if full.sent != accounts.sent.total() || lane.is_writable() {
            return Ok(());
        }
        let traits = lane.traits();
        let (consumed, unread) = lane.unread();
        let taken = lane.unconsumed().0 - full.peer_consumed;
        // With both rings full and neither read, each program is probably waiting for the other.
        let is_mutual = taken == 0 && consumed == full.consumed && unread > traits.capacity - traits.low_water();
        if taken >= (traits.capacity.min(output.send_limit) / 4 * 3) as u64 {
            self.watch_full_ring(session, accounts, stall_time, now);
        } else if now >= full.due || is_mutual {
            return Err(Exit::Leave(Reason::Stalled));
        } else {
            self.full = Some(FullRing { next_check: full.due.min(now + durations::TICK), consumed, ..full });
        }
        Ok(())
    }

    /// No send waits for room any more.
    pub fn forget_full_ring(&mut self) {
        self.full = None;
    }
}
