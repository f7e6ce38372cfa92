//! Leaves a lane across a network with no answer from the peer's process, which may be stopped.
//!
//! The end that leaves gives notice on the lane. Once the peer's device has acknowledged that, it stops the lane and
//! writes a final marker. The peer then resends with no marker of its own, so TCP brings nothing but payload.
//!
//! A stopped lane acknowledges nothing, and each end stops its lane and looks for a notice before it writes a marker.
//! So an end whose notice is acknowledged knows that the peer will see it in time. An end that sees a notice writes
//! nothing until the peer's marker has come, unless its own notice is acknowledged too. Then both write ordinary markers.

use std::time::Duration;

use super::{Kernel, Session, TROUBLE};
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::Flags;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Parting {
    /// This end has given notice, which counts if it is acknowledged by then.
    Announced(Instant),
    /// This end has given no notice, since the peer has left first or the lane has failed.
    Following,
    /// Both have given notice, and ours got no acknowledgement. If no marker comes by then, nor did the peer's.
    Crossed(Instant),
    /// The lane has failed with nothing on its way. A peer that has died would answer a marker with a reset, so its FIN
    /// may come first until then.
    Failed(Instant),
}

/// What follows once the lane has been stopped.
pub(super) enum Next {
    Wait(Parting),
    WriteMarker { is_final: bool },
}

impl Parting {
    /// How an end parts whose peer has these `flags`. For [`Parting::Announced`], the caller publishes the notice.
    pub fn begin(flags: Flags, is_link_in_doubt: bool, stall_time: Duration, now: Instant) -> Self {
        if flags & (TROUBLE | Flags::LIVE) == Flags::LIVE {
            Self::Announced(now + durations::SEAL_WINDOW)
        } else if flags & TROUBLE == Flags::DOWN && !is_link_in_doubt {
            Self::Failed(now + stall_time / 4)
        } else {
            Self::Following
        }
    }

    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Announced(until) | Self::Crossed(until) | Self::Failed(until) => Some(until),
            Self::Following => None,
        }
    }

    /// Once it is time to stop the lane, gives whether this end's notice has been acknowledged.
    pub fn poll(self, session: &mut Session, now: Instant, is_program_idle: bool) -> Option<bool> {
        match self {
            Self::Announced(until) if now < until => match &mut session.lane {
                Some(lane) => lane.confirm().then_some(true),
                None => Some(false),
            },
            // The peer's device may not have had the acknowledgement yet, so the lane stays.
            Self::Following if session.theirs.flags.contains(Flags::PARTING) => None,
            Self::Crossed(until) if now < until => None,
            Self::Failed(until) if now < until && is_program_idle => None,
            _ => Some(false),
        }
    }

    /// The lane has been stopped, and the peer's last status read.
    pub fn next(self, session: &Session, is_acknowledged: bool, now: Instant) -> Next {
        let has_notice = session.theirs.flags.contains(Flags::PARTING);
        match self {
            Self::Following | Self::Failed(_) if has_notice => Next::Wait(Self::Following),
            Self::Announced(_) if has_notice && !is_acknowledged => {
                Next::Wait(Self::Crossed(now + durations::SEAL_WAIT))
            }
            _ => Next::WriteMarker { is_final: is_acknowledged && !has_notice },
        }
    }
}

/// A marker that answers the peer's own, and is held back while that peer may be dead.
///
/// A peer that has handed back, closed and ended leaves its last bytes to its kernel. A marker would draw a reset from
/// there, and with it would go all that is still unsent. The peer may also be alive behind a dead link, and then it
/// needs the marker. So that is written once TCP has nothing more to bring, or the program needs it out of the way.
#[derive(Clone, Copy)]
pub(super) struct WithheldAnswer {
    pub next_check: Instant,
    /// The bytes that had arrived on TCP and been read from it, and since when that is so.
    progress: (u64, u64),
    since: Instant,
}

impl WithheldAnswer {
    /// `read` is how much has been read from TCP.
    pub fn new(kernel: &mut dyn Kernel, read: u64) -> Self {
        let now = kernel.now();
        Self { next_check: now + durations::TICK, progress: (kernel.arrived(), read), since: now }
    }

    /// Gives `None` once the marker is due.
    pub fn check(self, kernel: &mut dyn Kernel, read: u64, now: Instant) -> Option<Self> {
        if now < self.next_check {
            return Some(self);
        }
        let progress = (kernel.arrived(), read);
        let since = if progress == self.progress { self.since } else { now };
        let has_read_all = progress.0 == progress.1 && since != now;
        let is_due = has_read_all || now >= since + durations::ANSWER_WAIT || kernel.has(Events::RDHUP);
        (!is_due).then_some(Self { next_check: now + durations::TICK, progress, since })
    }
}
