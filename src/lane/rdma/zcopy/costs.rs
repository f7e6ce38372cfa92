//! What zero copy and copying cost on this lane, as measured, and so which of them a buffer gets.

use std::sync::Arc;
use std::time::Duration;

use crate::lane::rate::Rate;
use crate::link::Link;
use crate::sys::clock::Instant;

/// From this size up, the handshake is lost in the transfer on any network.
const ALWAYS_WORTH: usize = 512 << 10;
/// Shorter copies are not worth a look at the clock.
const SHORTEST_SAMPLE: usize = 32 << 10;

pub(in crate::lane::rdma) struct Costs {
    setup: Duration,
    link: Arc<Link>,
    copy: Rate,
    registration: Rate,
}

impl Costs {
    pub(super) fn new(link: Arc<Link>, setup: Duration) -> Self {
        link.note_round_trip(setup);
        Self { setup, link, copy: Rate(None), registration: Rate(None) }
    }

    pub fn round_trip(&self) -> Duration {
        self.link.round_trip()
    }

    pub fn note_round_trip(&mut self, time: Duration) {
        self.link.note_round_trip(time);
    }

    fn wire(&self) -> Rate {
        Rate(self.link.rate())
    }

    pub(super) fn note_transfer(&mut self, len: usize, time: Duration) {
        self.link.note_rate(Rate::of(len, time.saturating_sub(self.round_trip()).max(time / 4)));
    }

    pub(super) fn note_registration(&mut self, len: usize, time: Duration) {
        self.registration.average(Rate::of(len, time));
    }

    /// Makes a copy of `len` bytes, and times it if it is long.
    #[inline]
    pub fn time_copy(&mut self, len: usize, now: impl Fn() -> Instant, copy: impl FnOnce()) {
        let start = (len >= SHORTEST_SAMPLE).then(&now);
        copy();
        if let Some(start) = start {
            self.copy.average(Rate::of(len, now().since(start)));
        }
    }

    /// Whether registering a buffer for one use beats copying it. Until a copy has been timed, it does not.
    pub(super) fn is_registering_cheaper(&self) -> bool {
        self.copy.0.is_some() && self.registration.0 < self.copy.0
    }

    /// Whether `len` bytes are worth the two round trips in which the link is idle: because the copies at both ends
    /// would take longer, or because the transfer dwarfs them. What is not known yet gets a try.
    pub(super) fn repays_handshake(&self, len: usize) -> bool {
        len >= ALWAYS_WORTH
            || self.wire().time(len).is_none_or(|wire| wire >= 16 * self.round_trip())
            || self.copy.time(len).is_some_and(|copy| copy >= self.round_trip())
    }

    /// How long a blocked sender waits for a target.
    pub(super) fn patience(&self) -> Duration {
        (self.setup * 8).clamp(Duration::from_millis(2), Duration::from_millis(200))
    }

    /// How long a non-blocking sender does, with `backlog` bytes ahead of its offer.
    pub(super) fn brief_patience(&self, backlog: usize) -> Duration {
        let backlog = self.wire().time(backlog).unwrap_or(self.setup);
        (self.round_trip() * 16 + backlog).max(Duration::from_micros(100)).min(self.patience())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: usize = 1024;

    fn measured(round_trip_ns: u64, wire: u64, copy: u64) -> Costs {
        let link = Arc::new(Link::default());
        link.note_rate(wire);
        Costs { copy: Rate(Some(copy)), ..Costs::new(link, Duration::from_nanos(round_trip_ns)) }
    }

    #[test]
    fn a_fast_network_takes_small_buffers_and_a_slow_one_only_large() {
        assert!(measured(3_000, 80, 100).repays_handshake(64 * KIB));
        let slow = measured(1_500_000, 36_000, 1_000);
        assert!(!slow.repays_handshake(128 * KIB));
        assert!(slow.repays_handshake(1024 * KIB));
    }

    #[test]
    fn registration_must_be_measured_cheaper_than_a_copy() {
        let mut costs = Costs::new(Arc::default(), Duration::from_millis(1));
        costs.note_registration(KIB, Duration::from_nanos(50));
        assert!(!costs.is_registering_cheaper());
        costs.copy.average(100);
        assert!(costs.is_registering_cheaper());
        (0..20).for_each(|_| costs.note_registration(KIB, Duration::from_nanos(500)));
        assert!(!costs.is_registering_cheaper());
    }
}
