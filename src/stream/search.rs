//! When a stream looks for a lane, and when it stops looking.

use std::time::Duration;

use super::{Fin, Kernel, Policy, Receiving, Sending, Start, Stream, TcpOffsets, TcpState};
use crate::sys::clock::Instant;
use crate::wire::Reason;

/// A peer that has never answered is given up on after this many searches.
const UNANSWERED_SEARCHES: u32 = 2;
/// A connection that has never had a lane is given up on after this many failures of any kind.
const FAILURES: u32 = 6;
/// How much sooner than others an alert stream seeks, if it has had no traffic.
const ALERTNESS: u32 = 4;
/// A peer that requires a lane waits longer than this by default.
const POSTPONEMENT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Traffic starts a search, and so does the time `wake`.
    Resting {
        wake: Option<Instant>,
    },
    Seeking {
        until: Instant,
    },
    /// A lane is being set up, or is in use.
    Found,
    /// Nothing starts a search until [`Stream::resume_search`].
    Drained,
    Over,
}

pub(super) struct Search {
    phase: Phase,
    /// Whether the first bytes have yet to be held for a lane.
    holds_first: bool,
    not_before: Instant,
    /// When the first search began.
    since: Option<Instant>,
    bytes: u64,
    calls: u32,
    pub failures: u32,
    is_postponed: bool,
    /// A hand-back that waits for a required lane to come up first.
    pub deferred: Option<Reason>,
}

impl Search {
    pub fn new(policy: &Policy, now: Instant) -> Self {
        Self {
            phase: Phase::Resting {
                wake: Some(now + policy.switch_age / if policy.start == Start::Alert { ALERTNESS } else { 1 }),
            },
            holds_first: policy.start.holds_first_bytes(),
            not_before: now,
            since: None,
            bytes: 0,
            calls: 0,
            failures: 0,
            is_postponed: false,
            deferred: None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Resting { wake } => wake,
            Phase::Seeking { until } => Some(until),
            Phase::Found | Phase::Drained | Phase::Over => None,
        }
    }

    pub fn is_seeking(&self) -> bool {
        matches!(self.phase, Phase::Seeking { .. })
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    pub fn found(&mut self) {
        self.phase = Phase::Found;
    }
}

impl Stream {
    pub(super) fn end_search(&mut self) {
        self.search.phase = Phase::Over;
        self.search.holds_first = false;
        self.revise();
    }

    /// The program is using the socket. If first bytes wait for a lane, the search starts now.
    #[inline]
    pub fn engage(&mut self, kernel: &mut dyn Kernel) {
        if self.search.holds_first {
            self.seek(kernel);
        }
    }

    /// Whether the first bytes must wait, and the connection is not even made yet.
    pub(super) fn is_too_early(&self) -> bool {
        self.search.holds_first
    }

    /// Whether payload may not go by TCP yet.
    pub fn lacks_required_lane(&self) -> bool {
        self.policy.start == Start::Required && self.totals.best.is_none()
    }

    /// Whether an eager stream holds its first bytes for a peer that has yet to answer.
    pub fn awaits_eager_answer(&self) -> bool {
        self.policy.start == Start::Eager && self.is_holding() && self.search.is_seeking()
    }

    pub(super) fn note_traffic(&mut self, kernel: &mut dyn Kernel, bytes: usize) {
        let search = &mut self.search;
        if let Phase::Resting { .. } = search.phase {
            search.bytes += bytes as u64;
            search.calls += 1;
            if search.bytes >= self.policy.switch_bytes || search.calls >= self.policy.switch_calls {
                self.seek(kernel);
            }
        }
    }

    /// Whether all business with an earlier lane is done.
    pub(super) fn is_done_with_last_lane(&self) -> bool {
        let has_all_from_tcp = self.receiving == Receiving::Tcp && self.leftover.is_empty();
        self.lane.is_none() && has_all_from_tcp && (self.spool.is_empty() || self.is_holding())
    }

    fn seek(&mut self, kernel: &mut dyn Kernel) {
        let now = kernel.now();
        self.search.bytes = 0;
        self.search.calls = 0;
        let state = kernel.state();
        if state == TcpState::Ending || (self.fin != Fin::Open && !self.is_holding()) {
            self.give_up(kernel, Reason::HalfClosed);
            return self.advance(kernel);
        }
        let tidy = self.is_done_with_last_lane() && (!self.ending.is_release() || self.lacks_required_lane());
        if state == TcpState::Connecting || !tidy || now < self.search.not_before {
            let pause = self.policy.switch_age.max(Duration::from_millis(if tidy { 1 } else { 100 }));
            let wake = Some((now + pause).max(self.search.not_before));
            if !matches!(self.search.phase, Phase::Resting { wake: Some(set) } if set > now) {
                self.search.phase = Phase::Resting { wake };
                self.revise();
            }
            return;
        }
        if std::mem::take(&mut self.search.holds_first) {
            self.spool.hold_until = now + self.policy.first_wait;
            self.set_sending(Sending::Holding);
        }
        self.search.phase = Phase::Seeking { until: now + self.policy.handshake_timeout };
        self.search.since.get_or_insert(now);
        if self.reason == Some(Reason::ShortLived) || (self.reason == Some(Reason::Drained) && !self.has_peers_reason())
        {
            self.reason = Some(Reason::NoAnswer);
        }
        self.revise();
    }

    /// When it first looked for a lane.
    pub fn seeking_since(&self) -> Option<Instant> {
        self.search.since
    }

    /// Goes to TCP, and seeks no lane until [`Stream::resume_search`]. That holds for a stream that requires one too,
    /// unless its switch has begun. Such a stream hands back once the lane is up, and must be drained again when it seeks.
    pub fn drain(&mut self, kernel: &mut dyn Kernel) {
        if self.lane.is_none() {
            self.policy.start = Start::Lazy;
            self.search.holds_first = false;
        }
        self.hand_back(kernel, Reason::Drained);
        if let Phase::Resting { .. } = self.search.phase {
            self.search.phase = Phase::Drained;
            self.reason = Some(Reason::Drained);
            self.peers_reason = None;
            self.revise();
        }
    }

    pub fn is_drained(&self) -> bool {
        self.search.phase == Phase::Drained
    }

    /// Lets traffic start a search again.
    pub fn resume_search(&mut self) {
        if self.is_drained() {
            self.search.phase = Phase::Resting { wake: None };
        }
    }

    /// Starts a search now, however many have failed.
    #[cfg(feature = "churn")]
    pub fn seek_early(&mut self, kernel: &mut dyn Kernel) {
        self.search.failures = 0;
        if let Phase::Resting { .. } = self.search.phase {
            self.search.not_before = kernel.now();
            self.seek(kernel);
        }
    }

    /// Whether age alone is about to start the first search, and that may yet be put off.
    pub fn may_postpone_search(&self, now: Instant) -> bool {
        matches!(self.search.phase, Phase::Resting { wake: Some(wake) } if now >= wake)
            && self.reason == Some(Reason::ShortLived)
            && !self.search.is_postponed
    }

    /// Leaves the search to traffic. A peer that has sent nothing may be waiting for a lane, so it is asked later.
    pub fn postpone_search(&mut self, now: Instant) {
        self.search.is_postponed = true;
        self.search.phase = Phase::Resting { wake: (self.tcp.read == 0).then(|| now + POSTPONEMENT) };
        self.revise();
    }

    pub(super) fn search_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        match self.search.phase {
            Phase::Resting { wake: Some(wake) } if now >= wake => {
                if self.policy.start == Start::Alert && self.tcp != TcpOffsets::default() {
                    self.policy.start = Start::Lazy;
                    self.search.phase = Phase::Resting { wake: Some(wake + self.policy.switch_age) };
                } else {
                    self.seek(kernel);
                }
            }
            Phase::Seeking { until } if now >= until => self.give_up(kernel, Reason::NoAnswer),
            _ => {}
        }
    }

    pub fn note_search_trouble(&mut self, reason: Reason) {
        // That one transport is not for the peer says less than anything that another has met.
        if self.search.is_seeking() && (!reason.rules_out_transport() || self.reason == Some(Reason::NoAnswer)) {
            self.reason = Some(reason);
        }
    }

    /// The search that [`super::Needs::seeking`] asked for has failed.
    pub fn handle_no_lane(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.search.is_seeking() {
            // A device that has been there may come back.
            let was_there = self.totals.best.is_some() && matches!(reason, Reason::NoRdmaDevice | Reason::NoRdmaRoute);
            self.give_up(kernel, if was_there { Reason::LinkDown } else { reason });
            self.advance(kernel);
        }
    }

    /// A lane that has carried much was worth having, so the next is sought as soon as a first one would be.
    pub(super) fn forgive_failures(&mut self) {
        const RINGS: u64 = 256;
        if let Some(lane) = &mut self.lane
            && lane.unconsumed().0 + lane.unread().0 >= RINGS * lane.traits().capacity as u64
        {
            self.search.failures = 0;
        }
    }

    /// Records why there is no lane, and decides when to look again.
    pub(super) fn rest(&mut self, now: Instant, reason: Reason) {
        if self.search.is_over() {
            return;
        }
        // An unanswered search, or the stream's end, says less than whatever went before it.
        let says_more = match reason {
            Reason::NoAnswer => false,
            Reason::Closed => self.totals.best.is_none(),
            Reason::HalfClosed => self.reason == Some(Reason::ShortLived) || self.lacks_required_lane(),
            _ => true,
        };
        if says_more || self.reason.is_none() {
            self.reason = Some(reason);
        }
        let search = &mut self.search;
        if !matches!(reason, Reason::Idle | Reason::Quiesced | Reason::Exec | Reason::Passed | Reason::Drained) {
            search.failures += 1;
        }
        let is_unanswered = self.reason.is_some_and(|reason| reason == Reason::NoAnswer || reason.is_lasting());
        let hopeless =
            self.totals.best.is_none() && search.failures >= if is_unanswered { UNANSWERED_SEARCHES } else { FAILURES };
        if reason.is_lasting() || hopeless {
            return self.end_search();
        }
        let backed_off = |milliseconds: u64| Duration::from_millis(milliseconds << search.failures.min(6));
        // Where this end caused the trouble by waiting too little, the peer may be waiting with no traffic to show.
        let (pause, timed) = match reason {
            Reason::NoAnswer | Reason::Idle | Reason::Drained => (Duration::ZERO, false),
            Reason::Forked | Reason::Quiesced | Reason::Exec | Reason::Passed | Reason::Closed => (backed_off(2), true),
            Reason::NotDrained | Reason::UntrackedIo => (backed_off(25), self.totals.best.is_none()),
            Reason::LinkDown => (backed_off(15), self.totals.best.is_none()),
            Reason::Stalled => (backed_off(self.policy.patience.stall_time.as_millis().min(250) as u64), false),
            _ => (backed_off(250), false),
        };
        search.bytes = 0;
        search.calls = 0;
        search.not_before = now + pause;
        search.phase = Phase::Resting { wake: timed.then_some(search.not_before) };
        self.revise();
    }
}
