//! What zero copy and copying cost on this lane, as measured, and so which of them a buffer gets.

use std::sync::Arc;
use std::time::Duration;

use crate::durations;
use crate::lane::Caller;
use crate::lane::rate::Rate;
use crate::link::Link;
use crate::sys::clock::Instant;

/// From this size up, zero copy is always used. On a quick link, where copies can fill the wire, it takes twice this.
pub(super) const ALWAYS_WORTH: usize = 512 << 10;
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

    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn round_trip(&self) -> Duration {
        self.link.round_trip()
    }

    /// Whether a round trip takes no longer than `limit`. That is assumed until it has been timed a few times.
    #[inline]
    pub fn is_within(&self, limit: Duration) -> bool {
        self.round_trip() <= limit || !self.is_round_trip_known()
    }

    #[inline]
    pub fn is_round_trip_known(&self) -> bool {
        self.link.is_round_trip_known()
    }

    /// How long an answer takes with `backlog` bytes ahead of it, if the peer is quick.
    #[inline]
    pub fn answer_time(&self, backlog: usize) -> Duration {
        let wire = self.link.rate().unwrap_or(0).saturating_mul(backlog as u64 / 1024);
        Duration::from_nanos(self.link.round_trip_nanoseconds().saturating_mul(2).saturating_add(wire))
    }

    pub fn note_round_trip(&mut self, time: Duration) {
        self.link.note_round_trip(time);
    }

    fn wire(&self) -> Rate {
        Rate(self.link.rate())
    }

    pub(super) fn note_transfer(&mut self, len: usize, time: Duration) {
        // The link keeps its best rate for good, and a guessed round trip would make that too good.
        let round_trip = if self.is_round_trip_known() { self.round_trip() } else { Duration::ZERO };
        self.link.note_rate(Rate::of(len, time.saturating_sub(round_trip).max(time / 4)));
        // No copy is timed while zero copy serves, so without this decay one slow spell would rule copying out for
        // ever.
        if len < self.always_worth() && self.is_copy_slower(len) {
            self.copy.decay();
        }
    }

    pub(super) fn note_registration(&mut self, len: usize, time: Duration) {
        self.registration.average(Rate::of(len, time));
    }

    /// Makes a copy of `len` bytes, and times it if it is long. Returns whether it has succeeded.
    #[inline]
    pub fn time_copy(&mut self, len: usize, now: impl Fn() -> Instant, copy: impl FnOnce() -> bool) -> bool {
        let start = (len >= SHORTEST_SAMPLE).then(&now);
        let is_copied = copy();
        if let Some(start) = start.filter(|_| is_copied) {
            self.copy.average(Rate::of(len, now().since(start)));
        }
        is_copied
    }

    /// Whether registering a buffer for one use beats copying it. Until a copy has been timed, it does not.
    pub(super) fn is_registering_cheaper(&self) -> bool {
        self.copy.0.is_some() && self.registration.0 < self.copy.0
    }

    /// Whether `len` bytes are worth the round trips in which the link is idle. Copies overlap with the wire and with
    /// each other, so the transfer must dwarf the handshake, or a copy be slower than both. While the wire's rate is
    /// unknown, zero copy is tried.
    pub(super) fn repays_handshake(&self, len: usize) -> bool {
        len >= self.always_worth()
            || self.wire().time(len).is_none_or(|wire| wire >= 28 * self.round_trip())
            || self.is_copy_slower(len)
    }

    fn always_worth(&self) -> usize {
        if self.round_trip() <= durations::QUICK_ROUND_TRIP { 2 * ALWAYS_WORTH } else { ALWAYS_WORTH }
    }

    /// Whether a copy keeps up with the wire. Each refusal lowers its figure, so that it is timed again in the end.
    pub(super) fn try_copying(&mut self, len: usize) -> bool {
        let lags = self.copy.time(len).zip(self.wire().time(len)).is_some_and(|(copy, wire)| copy > wire);
        if lags {
            self.copy.decay();
        }
        !lags
    }

    fn is_copy_slower(&self, len: usize) -> bool {
        self.copy.time(len).zip(self.wire().time(len)).is_some_and(|(copy, wire)| copy >= wire + self.round_trip() * 2)
    }

    /// How long a blocked sender waits for a target.
    pub(super) fn patience(&self) -> Duration {
        (self.round_trip() * 128).min(self.setup * 8).clamp(durations::SHORTEST_OFFER, durations::LONGEST_OFFER)
    }

    /// How long an offer of `len` bytes waits for its target. Before the peer can open one, it must take `backlog` bytes
    /// from the ring, and may have to register its buffer. A write that `overflows` the ring waits for the reader in any
    /// case, and gains nothing by giving up early.
    pub(super) fn patience_for(&self, caller: Caller, backlog: usize, len: usize, overflows: bool) -> Duration {
        let catch_up = self.wire().time(backlog).unwrap_or(self.setup).max(self.copy.time(backlog).unwrap_or_default());
        let work = catch_up + self.registration.time(len).unwrap_or_default() * 2;
        let patience = match caller {
            Caller::NonBlocking => (self.round_trip() * 16).max(durations::SHORTEST_NONBLOCKING_OFFER) + work,
            _ if overflows => self.patience().max(work * 2).max(durations::SCHEDULING_DELAY),
            Caller::Blocking | Caller::Asynchronous => self.patience().max(work * 2),
        };
        patience.min(durations::LONGEST_OFFER)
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
    fn a_middling_buffer_is_copied_unless_that_is_slower_than_the_wire_and_the_handshake() {
        let card = measured(3_000, 80, 100);
        assert!(!card.repays_handshake(64 * KIB) && !card.repays_handshake(256 * KIB));
        assert!(!measured(3_000, 80, 50).repays_handshake(768 * KIB));
        assert!(card.repays_handshake(1024 * KIB));
        assert!(measured(3_000, 20, 200).repays_handshake(64 * KIB));
        let slow = measured(1_500_000, 36_000, 1_000);
        assert!(!slow.repays_handshake(128 * KIB));
        assert!(slow.repays_handshake(512 * KIB));
    }

    #[test]
    fn copying_gets_another_try_after_a_slow_spell() {
        let mut costs = measured(3_000, 80, 200);
        let transfers = (0..1000).take_while(|_| {
            costs.note_transfer(256 * KIB, Duration::from_micros(24));
            costs.repays_handshake(256 * KIB)
        });
        assert!((20..100).contains(&transfers.count()));
    }

    #[test]
    fn a_transfer_soon_after_a_slow_set_up_does_not_flatter_the_wire() {
        let mut costs = Costs::new(Arc::default(), Duration::from_millis(2));
        costs.note_transfer(256 * KIB, Duration::from_micros(24));
        assert_eq!(costs.wire().0, Some(24_000 / 256));
    }

    #[test]
    fn a_slow_set_up_makes_a_sender_no_more_patient() {
        let mut costs = Costs::new(Arc::default(), Duration::from_millis(20));
        costs.note_round_trip(Duration::from_micros(3));
        assert_eq!(costs.patience(), Duration::from_millis(1));
    }

    #[test]
    fn only_a_call_that_would_block_in_any_case_waits_for_a_busy_reader() {
        let patience = |caller, overflows| measured(3_000, 80, 100).patience_for(caller, 0, 1024 * KIB, overflows);
        assert_eq!(patience(Caller::Blocking, true), durations::SCHEDULING_DELAY);
        assert_eq!(patience(Caller::Blocking, false), Duration::from_millis(1));
        assert_eq!(patience(Caller::NonBlocking, true), Duration::from_micros(100));
    }

    #[test]
    fn a_link_counts_as_near_until_timed_and_again_after_one_quick_round_trip() {
        let slow = Duration::from_millis(2);
        let limit = Duration::from_micros(200);
        let mut costs = Costs::new(Arc::default(), slow);
        assert!(costs.is_within(limit));
        (0..10).for_each(|_| costs.note_round_trip(slow));
        assert!(!costs.is_within(limit));
        costs.note_round_trip(Duration::from_micros(30));
        assert!(costs.is_within(limit));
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
