//! An idle connection gives its lane up, unless keeping it costs next to nothing.

use std::time::Duration;

use super::Connection;
use crate::lane::Kind;
use crate::sys::clock::Instant;
use crate::sys::private;
use crate::wire::Reason;

/// All checks fall on multiples of this, so that one wake-up serves every connection.
const PERIOD: Duration = Duration::from_secs(5);
/// An shm lane that has carried no more than this has touched under 64 KiB, with its header and partly used pages.
const SMALL: u64 = 48 << 10;

pub(super) struct Idleness {
    next: Instant,
    /// The bytes that the connection had carried when the lane came up, and at the last check.
    first: u64,
    last: Option<u64>,
}

fn next_check() -> Instant {
    Instant((Instant::now().0 + 1).next_multiple_of(PERIOD.as_nanos() as u64))
}

impl Connection {
    fn carried(&self) -> u64 {
        let (sent, received) = self.stream.counts();
        sent.bcopy + sent.zcopy + received.bcopy + received.zcopy
    }

    pub(super) fn next_idle_check(&mut self) -> Option<Instant> {
        if !self.stream.is_live() {
            self.idleness = None;
        } else if self.idleness.is_none() {
            let first = if self.stream.lane_number() == Some(1) { 0 } else { self.carried() };
            self.idleness = Some(Idleness { next: next_check(), first, last: None });
        }
        self.idleness.as_ref().map(|idleness| idleness.next)
    }

    /// `is_tight` says whether a descriptor is worth more than an idle lane.
    pub(super) fn check_idleness(&mut self, now: Instant, is_tight: &mut dyn FnMut() -> bool) {
        let carried = self.carried();
        let Some(idleness) = self.idleness.as_mut().filter(|idleness| now >= idleness.next) else { return };
        idleness.next = next_check();
        let is_dear = self.stream.best_lane() == Some(Kind::Rdma) || carried.saturating_sub(idleness.first) > SMALL;
        if idleness.last.replace(carried) == Some(carried) && (is_dear || is_tight()) {
            self.stream.hand_back(&mut self.tcp, Reason::Idle);
        }
    }
}

/// Whether lanes have taken much of their share of the program's descriptors.
pub(super) fn are_descriptors_tight() -> bool {
    private::count_below_limit() as u64 > crate::sys::task::limit(libc::RLIMIT_NOFILE).rlim_cur / 8
}
