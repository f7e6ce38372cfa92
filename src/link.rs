//! What is known of the path to one peer. All lanes to that peer share it, so a new one need not find it out again.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::device::verbs::PathRecord;
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::lock::{Lock, Rank};

const UNKNOWN: u64 = u64::MAX;
/// Until a round trip has been timed this often, the figure says more of the set-up than of the network.
const ENOUGH_SAMPLES: u32 = 8;
/// A peer counts as refusing after this many refused dials in a row. That is more than one whole search meets, whose
/// dials often come before the listener.
const LASTING_REFUSALS: u32 = 40;
/// How many peers are remembered that no search or lane is using.
const MOST_IDLE: usize = 1024;

/// Each time is the least seen, since a greater one only says that a program was busy. No field guards other memory.
pub struct Link {
    round_trip_nanoseconds: AtomicU64,
    round_trip_samples: AtomicU32,
    nanoseconds_per_kib: AtomicU64,
    /// The path for dials with this type of service. Only the thread that dials takes the lock.
    path: Lock<Option<(u8, Arc<PathRecord>)>>,
    /// How many dials in a row have found no listener.
    refusals: AtomicU32,
    /// How many lanes have failed one after another, and when the last did.
    failures: AtomicU32,
    last_failure: AtomicU64,
    /// How many lanes or dials have failed since its last answer, and when the last did.
    doubts: AtomicU32,
    last_doubt: AtomicU64,
    /// Each lane that counts as being on it has a clone.
    uses: Arc<()>,
}

/// Counts as one lane on a link, until it is dropped.
pub struct LinkUse {
    _count: Arc<()>,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            round_trip_nanoseconds: UNKNOWN.into(),
            round_trip_samples: 0.into(),
            nanoseconds_per_kib: UNKNOWN.into(),
            path: Lock::new(Rank::Path, None),
            refusals: 0.into(),
            failures: 0.into(),
            last_failure: 0.into(),
            doubts: 0.into(),
            last_doubt: 0.into(),
            uses: Arc::default(),
        }
    }
}

/// Lowers `figure` to `sample`. Loading first keeps lanes on different cores from contending for the cache line.
fn lower(figure: &AtomicU64, sample: u64) {
    if sample < figure.load(Relaxed) {
        figure.fetch_min(sample, Relaxed);
    }
}

impl Link {
    #[inline]
    pub fn round_trip(&self) -> Duration {
        Duration::from_nanos(self.round_trip_nanoseconds())
    }

    #[inline]
    pub fn round_trip_nanoseconds(&self) -> u64 {
        self.round_trip_nanoseconds.load(Relaxed)
    }

    #[inline]
    pub fn is_round_trip_known(&self) -> bool {
        self.round_trip_samples.load(Relaxed) >= ENOUGH_SAMPLES
    }

    pub fn note_round_trip(&self, time: Duration) {
        lower(&self.round_trip_nanoseconds, time.as_nanos() as u64);
        if !self.is_round_trip_known() {
            self.round_trip_samples.fetch_add(1, Relaxed);
        }
    }

    /// The nanoseconds that a KiB takes on the wire.
    #[inline]
    pub fn rate(&self) -> Option<u64> {
        Some(self.nanoseconds_per_kib.load(Relaxed)).filter(|&rate| rate != UNKNOWN)
    }

    pub fn note_rate(&self, nanoseconds_per_kib: u64) {
        lower(&self.nanoseconds_per_kib, nanoseconds_per_kib);
    }

    /// The path has failed a lane that was begun at `since`. Lanes that fail together count once.
    pub fn note_failure(&self, since: Instant, now: Instant) {
        let is_fresh = now > self.rests_until() + durations::PATH_PROBATION;
        if self.last_failure.fetch_update(Relaxed, Relaxed, |last| (last <= since.0).then_some(now.0)).is_ok() {
            self.failures.store(if is_fresh { 1 } else { self.failures.load(Relaxed).saturating_add(1) }, Relaxed);
        }
        self.note_doubt(now);
    }

    /// A lane or a dial has failed. Those that fail together count once.
    pub fn note_doubt(&self, now: Instant) {
        self.doubts.fetch_add(self.doubt_age(now).is_none().into(), Relaxed);
        self.last_doubt.store(now.0, Relaxed);
    }

    /// The time since its last failure, while other paths to the same host should come first.
    pub fn doubt_age(&self, now: Instant) -> Option<Duration> {
        let limit = (durations::PATH_DOUBT_UNIT * self.doubts.load(Relaxed)).min(durations::LONGEST_PATH_DOUBT);
        Some(now.since(Instant(self.last_doubt.load(Relaxed)))).filter(|&age| age < limit)
    }

    pub fn begin_use(&self) -> LinkUse {
        LinkUse { _count: self.uses.clone() }
    }

    pub fn uses(&self) -> usize {
        Arc::strong_count(&self.uses) - 1
    }

    /// No lane should be tried before this.
    pub fn rests_until(&self) -> Instant {
        let units = self.failures.load(Relaxed).saturating_pow(2).saturating_sub(1);
        Instant(self.last_failure.load(Relaxed)) + (durations::PATH_REST_UNIT * units).min(durations::LONGEST_PATH_REST)
    }

    pub fn path(&self, type_of_service: u8) -> Option<Arc<PathRecord>> {
        self.path.lock().as_ref().filter(|kept| kept.0 == type_of_service).map(|kept| kept.1.clone())
    }

    pub fn set_path(&self, path: Option<(u8, PathRecord)>) {
        *self.path.lock() = path.map(|(type_of_service, path)| (type_of_service, Arc::new(path)));
    }

    pub fn note_answer(&self) {
        self.refusals.store(0, Relaxed);
        self.doubts.store(0, Relaxed);
    }

    pub fn note_refusal(&self) {
        self.refusals.store((self.refusals.load(Relaxed) + 1).min(LASTING_REFUSALS), Relaxed);
    }

    /// Whether the next dial is likely to find nobody.
    pub fn is_refusing(&self) -> bool {
        self.refusals.load(Relaxed) == LASTING_REFUSALS
    }
}

/// The links of one process. Only the thread that makes lanes takes the lock.
pub struct Links(Lock<Known>);

#[derive(Default)]
struct Known {
    /// By the local address and the peer's, since each local address can be on another device. Each has the number of
    /// its last use.
    known: BTreeMap<(IpAddr, IpAddr), (Arc<Link>, usize)>,
    uses: usize,
}

impl Default for Links {
    fn default() -> Self {
        Self(Lock::new(Rank::Links, Known::default()))
    }
}

impl Links {
    pub fn between(&self, local: IpAddr, peer: IpAddr) -> Arc<Link> {
        self.0.lock().between(local, peer)
    }
}

impl Known {
    fn between(&mut self, local: IpAddr, peer: IpAddr) -> Arc<Link> {
        self.uses += 1;
        if self.uses.is_multiple_of(MOST_IDLE / 2) {
            self.known.retain(|_, (link, used)| Arc::strong_count(link) > 1 || self.uses - *used < MOST_IDLE / 2);
        }
        let (link, used) = self.known.entry((local, peer)).or_default();
        *used = self.uses;
        link.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u32) -> IpAddr {
        std::net::Ipv4Addr::from_bits(number).into()
    }

    #[test]
    fn lanes_to_one_peer_share_what_they_measure_and_no_other_peer_gets_it() {
        let links = Links::default();
        links.between(address(0), address(1)).note_rate(80);
        links.between(address(0), address(1)).note_rate(900);
        assert_eq!(links.between(address(0), address(1)).rate(), Some(80));
        assert_eq!(links.between(address(0), address(2)).rate(), None);
    }

    #[test]
    fn peers_that_are_long_gone_are_forgotten_and_one_in_use_is_not() {
        let links = Links::default();
        let in_use = links.between(address(1), address(1));
        (0..10_000).for_each(|peer| drop(links.between(address(0), address(peer))));
        assert!(links.0.lock().known.len() <= MOST_IDLE + 1);
        assert!(Arc::ptr_eq(&in_use, &links.between(address(1), address(1))));
    }

    /// Fails a lane as soon as the path may be tried, and gives the rest that follows.
    fn fail(link: &Link, after: Duration) -> Duration {
        let since = link.rests_until() + after;
        let now = since + Duration::from_millis(500);
        link.note_failure(since, now);
        link.note_failure(since, now + Duration::from_millis(1));
        link.rests_until().since(now)
    }

    #[test]
    fn a_path_rests_longer_after_each_failure_and_starts_afresh_after_a_good_spell() {
        let link = Link::default();
        let rests: Vec<_> = (0..200).map(|_| fail(&link, Duration::ZERO)).collect();
        assert_eq!(rests[..3], [0, 90, 240].map(Duration::from_millis));
        assert!(rests.is_sorted() && rests[199] == durations::LONGEST_PATH_REST);
        assert_eq!(fail(&link, durations::PATH_PROBATION), Duration::ZERO);
    }

    #[test]
    fn a_path_is_doubted_for_longer_after_each_failure_until_it_answers() {
        let link = Link::default();
        let at = |units| Instant::default() + durations::PATH_DOUBT_UNIT * units;
        link.note_doubt(at(0));
        link.note_doubt(at(0));
        assert!(link.doubt_age(at(0)).is_some() && link.doubt_age(at(1)).is_none());
        link.note_doubt(at(1));
        assert!(link.doubt_age(at(2)).is_some() && link.doubt_age(at(3)).is_none());
        link.note_answer();
        assert!(link.doubt_age(at(2)).is_none());
    }

    #[test]
    fn one_answer_outweighs_any_run_of_refusals() {
        let link = Link::default();
        assert!(!link.is_refusing());
        (0..100).for_each(|_| link.note_refusal());
        assert!(link.is_refusing());
        link.note_answer();
        link.note_refusal();
        assert!(!link.is_refusing());
    }
}
