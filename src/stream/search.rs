//! When a stream looks for a lane, and when it stops looking.

use std::time::Duration;

use super::{Accounts, Kernel, Policy, Start, TcpOffsets};
use crate::durations;
use crate::sys::clock::Instant;
use crate::wire::Reason;

/// A peer that has never answered is given up on after this many searches.
const UNANSWERED_SEARCHES: u32 = 2;
/// A connection that has never had a lane is given up on after this many failures of any kind.
const FAILURES: u32 = 6;
/// How many times sooner than others an alert stream seeks, if it has had no traffic.
const ALERTNESS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Traffic starts a search, and so does the time `wake`.
    Resting {
        wake: Option<Instant>,
    },
    Seeking {
        until: Instant,
    },
    /// A lane is being set up, or is in use.
    Found,
    /// Nothing starts a search until [`Search::resume`].
    Drained,
    Over,
}

/// What starts the next search after a lane or a search has ended. The pause before it doubles with each failure.
enum Retry {
    Never,
    OnTraffic(Duration),
    /// The pause's end does too. Where this end has caused the trouble, the peer may be waiting with no traffic to show.
    OnTime(Duration),
}

impl Retry {
    fn after(reason: Reason, has_had_lane: bool, stall_time: Duration) -> Self {
        use Reason::*;
        let first_on_time = if has_had_lane { Self::OnTraffic } else { Self::OnTime };
        match reason {
            _ if reason.is_lasting() => Self::Never,
            NoAnswer | Idle | Drained => Self::OnTraffic(Duration::ZERO),
            Forked | Quiesced | Exec | Passed | Closed => Self::OnTime(durations::RETRY_AFTER_MOVE),
            NotDrained | UntrackedIo => first_on_time(durations::RETRY_AFTER_UNREAD),
            LinkDown => first_on_time(durations::RETRY_AFTER_LINK_DOWN),
            Stalled => Self::OnTraffic(stall_time.min(durations::RETRY_AFTER_TROUBLE)),
            _ => Self::OnTraffic(durations::RETRY_AFTER_TROUBLE),
        }
    }
}

pub struct Search {
    pub(super) phase: Phase,
    /// It turns lazy once first bytes no longer matter.
    pub(super) start: Start,
    /// Whether the first bytes have yet to be held for a lane. Until they are, no send is taken.
    pub(super) holds_first: bool,
    not_before: Instant,
    /// When the first search began.
    since: Option<Instant>,
    /// The traffic since the last search.
    bytes: u64,
    calls: u32,
    pub(super) failures: u32,
    /// Whether anything but silence has been in the way, so that the peer may well have Sidelane.
    has_met_obstacle: bool,
    is_postponed: bool,
    /// [`Kernel::reluctance`], from when it would first have sought a lane until it does.
    reluctance: Option<u32>,
    /// A hand-back that waits for a required lane to come up first.
    pub(super) deferred: Option<Reason>,
}

impl Search {
    pub(super) fn new(policy: &Policy, now: Instant) -> Self {
        let age = policy.switch_age / if policy.start == Start::Alert { ALERTNESS } else { 1 };
        Self {
            phase: Phase::Resting { wake: Some(now + age) },
            start: policy.start,
            holds_first: policy.start.holds_first_bytes(),
            not_before: now,
            since: None,
            bytes: 0,
            calls: 0,
            failures: 0,
            has_met_obstacle: false,
            is_postponed: false,
            reluctance: None,
            deferred: None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Resting { wake } => wake,
            Phase::Seeking { until } => Some(until),
            Phase::Found | Phase::Drained | Phase::Over => None,
        }
    }

    /// Whether a lane is wanted now, for [`super::Stream::handle_search_result`].
    pub fn is_seeking(&self) -> bool {
        matches!(self.phase, Phase::Seeking { .. })
    }

    /// Whether the stream will seek no lane again.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    #[inline]
    pub fn holds_first_bytes(&self) -> bool {
        self.holds_first
    }

    pub fn is_drained(&self) -> bool {
        self.phase == Phase::Drained
    }

    /// Whether it seeks a lane for first bytes that may also go by TCP.
    pub fn is_seeking_eagerly(&self) -> bool {
        self.start == Start::Eager && self.is_seeking()
    }

    /// Whether it has yet to seek a lane, because others on its port have not paid.
    pub fn is_reluctant(&self) -> bool {
        self.reluctance > Some(1)
    }

    /// Lets the usual traffic start the next search.
    pub fn end_reluctance(&mut self) {
        self.reluctance = Some(1);
    }

    fn reluctance(&mut self, kernel: &mut dyn Kernel) -> u32 {
        *self.reluctance.get_or_insert_with(|| kernel.reluctance())
    }

    /// Lets the first traffic start a search.
    pub fn begin_early(&mut self, policy: &Policy) {
        self.calls = policy.switch_calls;
    }

    /// When it first looked for a lane.
    pub fn since(&self) -> Option<Instant> {
        self.since
    }

    pub(super) fn end(&mut self) {
        self.phase = Phase::Over;
        self.holds_first = false;
    }

    /// Keeps a stream that is on TCP there for good. An earlier cause of that stands.
    pub fn pin(&mut self, reason: Reason, accounts: &mut Accounts) {
        accounts.set_reason(accounts.reason().filter(|_| self.is_over()).unwrap_or(reason));
        self.start = Start::Lazy;
        self.end();
    }

    /// Counts a call that has moved `bytes` by TCP. Returns whether that has earned a search.
    #[inline]
    pub(super) fn note_traffic(&mut self, kernel: &mut dyn Kernel, bytes: usize, policy: &Policy) -> bool {
        let Phase::Resting { .. } = self.phase else { return false };
        self.bytes += bytes as u64;
        self.calls += 1;
        let Self { bytes, calls, .. } = *self;
        let has_earned =
            |times| bytes / u64::from(times) >= policy.switch_bytes || calls / times >= policy.switch_calls;
        has_earned(1) && has_earned(self.reluctance(kernel))
    }

    /// Starts a search and returns true, or sets a time to try again. The stream `is_ready` once it is connected, and
    /// `is_tidy` once all business with an earlier lane is done.
    pub(super) fn begin(&mut self, policy: &Policy, is_ready: bool, is_tidy: bool, now: Instant) -> bool {
        self.bytes = 0;
        self.calls = 0;
        if is_ready && is_tidy && now >= self.not_before {
            self.phase = Phase::Seeking { until: now + policy.handshake_timeout };
            self.since.get_or_insert(now);
            self.end_reluctance();
            return true;
        }
        if !matches!(self.phase, Phase::Resting { wake: Some(set) } if set > now) {
            let pause = if is_tidy { durations::RETRY_WHILE_CONNECTING } else { durations::RETRY_WHILE_UNTIDY };
            self.phase = Phase::Resting { wake: Some((now + policy.switch_age.max(pause)).max(self.not_before)) };
        }
        false
    }

    /// Returns whether the time for a search has come. An alert stream that has had traffic waits as a lazy one does.
    pub(super) fn is_due(
        &mut self,
        kernel: &mut dyn Kernel,
        policy: &Policy,
        offsets: TcpOffsets,
        now: Instant,
    ) -> bool {
        let Phase::Resting { wake: Some(wake) } = self.phase else { return false };
        if now >= wake && self.start == Start::Alert && offsets != TcpOffsets::default() {
            self.start = Start::Lazy;
            self.phase = Phase::Resting { wake: Some(wake + policy.switch_age) };
            return false;
        } else if now >= wake && !self.is_postponed && offsets.read != 0 && self.reluctance(kernel) > 1 {
            self.is_postponed = true;
            self.phase = Phase::Resting { wake: Some(wake + durations::RELUCTANT_AGE) };
            return false;
        }
        now >= wake
    }

    /// Whether age alone is about to start the first search, and that may yet be put off.
    pub fn may_postpone(&self, now: Instant) -> bool {
        matches!(self.phase, Phase::Resting { wake: Some(wake) } if now >= wake)
            && self.since.is_none()
            && !self.is_postponed
    }

    /// Leaves the search to traffic. A peer that has sent nothing may be waiting for a lane, so it is asked later.
    pub fn postpone(&mut self, offsets: TcpOffsets, now: Instant) {
        self.is_postponed = true;
        self.phase = Phase::Resting { wake: (offsets.read == 0).then(|| now + durations::SEARCH_POSTPONEMENT) };
    }

    /// The search goes on, though this is in its way for now.
    pub fn note_trouble(&mut self, reason: Reason, accounts: &mut Accounts) {
        if self.is_seeking() {
            accounts.note_search_trouble(reason);
            if !reason.rules_out_transport() {
                self.has_met_obstacle = reason != Reason::NoAnswer && !reason.is_lasting();
            }
        }
    }

    /// A lane or a search has ended for this reason. Decides when to look again.
    pub(super) fn rest(&mut self, reason: Reason, has_had_lane: bool, stall_time: Duration, now: Instant) {
        use Reason::*;
        self.failures += u32::from(!matches!(reason, Idle | Quiesced | Exec | Passed | Drained));
        self.has_met_obstacle |= reason != NoAnswer;
        let most_failures = if self.has_met_obstacle { FAILURES } else { UNANSWERED_SEARCHES };
        let (pause, is_timed) = match Retry::after(reason, has_had_lane, stall_time) {
            _ if !has_had_lane && self.failures >= most_failures => return self.end(),
            Retry::Never => return self.end(),
            Retry::OnTraffic(pause) => (pause, false),
            Retry::OnTime(pause) => (pause, true),
        };
        self.bytes = 0;
        self.calls = 0;
        self.not_before = now + pause * (1 << self.failures.min(6));
        self.phase = Phase::Resting { wake: is_timed.then_some(self.not_before) };
    }

    /// Starts no search until [`Search::resume`], unless one is under way.
    pub(super) fn drain(&mut self, accounts: &mut Accounts) {
        if let Phase::Resting { .. } = self.phase {
            self.phase = Phase::Drained;
            self.has_met_obstacle = false;
            accounts.set_reason(Reason::Drained);
            accounts.set_peers_reason(None);
        }
    }

    /// Lets traffic start a search again.
    pub fn resume(&mut self) {
        if self.is_drained() {
            self.phase = Phase::Resting { wake: None };
        }
    }

    /// Makes a search due now, however many have failed.
    #[cfg(feature = "churn")]
    pub fn hasten(&mut self, now: Instant) {
        self.failures = 0;
        if let Phase::Resting { .. } = self.phase {
            self.not_before = now;
            self.phase = Phase::Resting { wake: Some(now) };
        }
    }
}
