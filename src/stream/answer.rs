//! Holds back the marker that answers a peer's own, while that peer may be dead.
//!
//! A peer that has handed back, closed and ended leaves its last bytes to its kernel. A marker would draw a reset from
//! there, and with it would go all that is still unsent. The peer may also be alive behind a dead link, and then it
//! needs the marker. So that is written once TCP has nothing more to bring, or the program needs it out of the way.

use std::time::Duration;

use super::stall::TICK;
use super::{Kernel, Sending, Stream};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::Record;

/// How long a program may leave bytes unread, with none arriving, before a peer that may be waiting gets its answer.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) struct Withheld {
    pub next_check: Instant,
    /// The bytes that had arrived on TCP and been read from it, and since when that is so.
    progress: (u64, u64),
    since: Instant,
}

impl Stream {
    /// Call this when the answer has just gone into the spool.
    pub(super) fn withhold_answer(&mut self, kernel: &mut dyn Kernel) {
        let (now, progress) = (kernel.now(), (kernel.arrived(), self.tcp.read));
        self.spool.withheld = Some(Withheld { next_check: now + TICK, progress, since: now });
        self.revise();
    }

    /// Only an answer that has nothing behind it is held back.
    pub(super) fn withheld_answer(&self) -> Option<Withheld> {
        let is_alone = self.spool.bytes.len() == Record::LEN && self.sending == Sending::Tcp;
        self.spool.withheld.filter(|_| is_alone && self.is_at_leisure())
    }

    pub(super) fn answer_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        let Some(answer) = self.withheld_answer().filter(|answer| now >= answer.next_check) else { return };
        let progress = (kernel.arrived(), self.tcp.read);
        let since = if progress == answer.progress { answer.since } else { now };
        let is_drained = progress.0 == progress.1 && since != now;
        let is_due = is_drained || now >= since + PATIENCE || kernel.has(Events::RDHUP);
        self.spool.withheld = (!is_due).then_some(Withheld { next_check: now + TICK, progress, since });
    }
}
