//! An idle connection gives its lane up, unless keeping it costs next to nothing.

use std::time::Duration;

use super::Connection;
use crate::sys::clock::Instant;
use crate::wire::Reason;

/// All checks fall on multiples of this, so that one wake-up serves every connection.
const PERIOD: Duration = Duration::from_secs(5);
/// An shm lane that has carried no more than this has touched under 64 KiB, with its header and partly used pages.
const SMALL: u64 = 48 << 10;

/// A busy connection may take the lane of one that has been quiet this long.
pub const EVICTION_AGE: Duration = Duration::from_millis(100);

pub(super) struct Idleness {
    next: Instant,
    /// The bytes that the connection had carried when the lane came up, and at the last check.
    first: u64,
    last: Option<u64>,
    /// What it had carried when an eviction first found it so.
    quiet_since: Option<(u64, Instant)>,
}

fn next_check() -> Instant {
    (Instant::now() + Duration::from_nanos(1)).round_up(PERIOD)
}

impl Connection {
    fn carried(&self) -> u64 {
        let (sent, received) = self.stream.counts();
        sent.on_lane() + received.on_lane()
    }

    /// The bytes that it has moved by any path.
    pub fn traffic(&self) -> u64 {
        let (sent, received) = self.stream.counts();
        sent.total() + received.total()
    }

    /// Returns whether it was quiet, and has given its lane up.
    pub fn evict(&mut self, now: Instant) -> bool {
        let carried = self.carried();
        let Some(idleness) = &mut self.idleness else { return false };
        let since = idleness.quiet_since.filter(|quiet| quiet.0 == carried).map_or(now, |quiet| quiet.1);
        idleness.quiet_since = Some((carried, since));
        let is_quiet = now.since(since) >= EVICTION_AGE;
        if is_quiet {
            self.stream.hand_back(&mut self.tcp, Reason::Idle);
        }
        is_quiet
    }

    pub(super) fn next_idle_check(&mut self) -> Option<Instant> {
        if !self.stream.is_live() {
            self.idleness = None;
        } else if self.idleness.is_none() {
            let first = if self.stream.lane_number() == Some(1) { 0 } else { self.carried() };
            self.idleness = Some(Idleness { next: next_check(), first, last: None, quiet_since: None });
        }
        self.idleness.as_ref().map(|idleness| idleness.next)
    }

    /// `is_tight` says whether a descriptor is worth more than an idle lane.
    pub(super) fn check_idleness(&mut self, now: Instant, is_tight: &mut dyn FnMut() -> bool) {
        let carried = self.carried();
        let Some(idleness) = self.idleness.as_mut().filter(|idleness| now >= idleness.next) else { return };
        idleness.next = next_check();
        let is_dear = self.stream.best_lane().is_some_and(|kind| kind.pins_memory)
            || carried.saturating_sub(idleness.first) > SMALL;
        if idleness.last.replace(carried) == Some(carried) && (is_dear || is_tight()) {
            self.stream.hand_back(&mut self.tcp, Reason::Idle);
        }
    }
}
