//! What this process has done with a stream, over all lanes and changes of owner, and why bytes have gone by TCP.

use crate::lane::{Kind, Sent};
use crate::observe::Counts;
use crate::observe::totals::Tally;
use crate::wire::Reason;

/// Counters that move whenever the kernel would wake an edge-triggered waiter. A change of path moves none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edges {
    /// Grows with each byte that arrives, with each offer, and with the end of the stream.
    pub arrivals: u64,
    /// How often the program has found the socket full. Each is an edge once it is writable again.
    pub refusals: u32,
    /// How often a call of the program's own has woken all waiters, as shutdown does.
    pub wakes: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Accounts {
    pub sent: Counts,
    pub received: Counts,
    /// The sends and receives that have moved those bytes.
    pub calls_on_tcp: u64,
    pub calls_on_lanes: u64,
    best: Option<&'static Kind>,
    /// The latest lane, though it may never have been live.
    latest: Option<&'static Kind>,
    pub(super) switches: u64,
    hand_backs: u64,
    /// Its `arrivals` are only those that `received` and the unread bytes leave out: earlier lanes' offers, and what
    /// other processes have read.
    pub(super) edges: Edges,
    cause: Cause,
}

/// Why the stream is on TCP. It is for people, and steers nothing.
#[derive(Clone, Copy)]
struct Cause {
    reason: Option<Reason>,
    /// Why the peer has left the latest lane, if it was the first to.
    peers_reason: Option<Reason>,
    /// The bytes that had gone by TCP when a direction first left the latest lane.
    tcp_before_leaving: Option<u64>,
}

impl Default for Cause {
    fn default() -> Self {
        Self { reason: Some(Reason::ShortLived), peers_reason: None, tcp_before_leaving: None }
    }
}

/// Counts.
impl Accounts {
    pub(super) fn without_reason(self) -> Self {
        Self { cause: Cause::default(), ..self }
    }

    pub(super) fn for_child(&self) -> Self {
        Self { edges: Edges { arrivals: self.edges.arrivals + self.received.total(), ..self.edges }, ..Self::default() }
    }

    /// Returns how many bytes that is.
    pub(super) fn count_offered(&mut self, sent: Sent) -> usize {
        self.sent.zcopy += sent.zcopy as u64;
        self.sent.bcopy += sent.bcopy as u64;
        sent.zcopy + sent.bcopy
    }

    pub fn tally(&self) -> Tally {
        let Self { sent, received, switches, hand_backs, .. } = *self;
        Tally { sent, received, switches, hand_backs }
    }

    /// The bytes that have moved in both directions, by any path.
    pub fn traffic(&self) -> u64 {
        self.sent.total() + self.received.total()
    }

    pub fn traffic_on_lanes(&self) -> u64 {
        self.sent.on_lane() + self.received.on_lane()
    }

    pub fn traffic_on_tcp(&self) -> u64 {
        self.sent.tcp + self.received.tcp
    }

    /// The latest lane that has been live.
    #[inline]
    pub fn best_lane(&self) -> Option<&'static Kind> {
        self.best
    }

    pub fn latest_lane(&self) -> Option<&'static Kind> {
        self.latest
    }

    /// The program has been told that the socket is full.
    #[inline]
    pub fn note_refusal(&mut self) {
        self.edges.refusals = self.edges.refusals.wrapping_add(1);
    }

    /// The program has made a call that wakes all waiters.
    pub fn note_wake(&mut self) {
        self.edges.wakes = self.edges.wakes.wrapping_add(1);
    }

    pub(super) fn note_lane(&mut self, kind: &'static Kind) {
        self.latest = Some(kind);
        // Another transport's trouble says nothing of this lane.
        self.cause.reason = self.cause.reason.map(|reason| if reason.is_lasting() { Reason::NoAnswer } else { reason });
        self.cause.peers_reason = None;
    }

    pub(super) fn note_switch(&mut self) {
        self.best = self.latest;
        self.switches += 1;
        self.cause.reason = None;
        self.cause.tcp_before_leaving = None;
    }

    pub(super) fn note_hand_back(&mut self, reason: Reason) {
        self.hand_backs += u64::from(!is_end(reason));
        self.note_last_of_lane();
    }

    /// A direction leaves the lane.
    pub(super) fn note_last_of_lane(&mut self) {
        self.cause.tcp_before_leaving = self.cause.tcp_before_leaving.or(Some(self.traffic_on_tcp()));
    }

    /// A peer that was sending by the lane has died.
    pub(super) fn note_death_on_lane(&mut self) {
        self.best = self.latest;
        self.cause.reason = self.cause.reason.filter(|&reason| reason != Reason::LinkDown).or(Some(Reason::Closed));
    }
}

fn is_end(reason: Reason) -> bool {
    matches!(reason, Reason::Closed | Reason::HalfClosed)
}

/// Reasons.
impl Accounts {
    /// Why it is on TCP, if it is. The end of a stream is no reason unless it has put bytes there.
    pub fn reason(&self) -> Option<Reason> {
        let is_whole = self.cause.tcp_before_leaving.is_some_and(|before| self.traffic_on_tcp() <= before);
        self.cause.reason.filter(|&reason| !(is_whole && is_end(reason)))
    }

    /// Whether the peer has given that reason.
    pub fn has_peers_reason(&self) -> bool {
        self.cause.reason.is_some() && self.cause.reason == self.cause.peers_reason
    }

    pub fn set_reason(&mut self, reason: Reason) {
        self.cause.reason = Some(reason);
    }

    /// The reason as it was last set, whether or not it has put bytes on TCP.
    pub(super) fn last_reason(&self) -> Option<Reason> {
        self.cause.reason
    }

    pub(super) fn set_peers_reason(&mut self, reason: Option<Reason>) {
        self.cause.peers_reason = reason;
    }

    /// Sets the reason, unless the present one says more. An unanswered search and the stream's end say little.
    pub(super) fn add_reason(&mut self, reason: Reason, lacks_required_lane: bool) {
        let says_more = match reason {
            Reason::NoAnswer => false,
            Reason::Closed => self.best.is_none(),
            Reason::HalfClosed => self.cause.reason == Some(Reason::ShortLived) || lacks_required_lane,
            _ => true,
        };
        if says_more || self.cause.reason.is_none() {
            self.set_reason(reason);
        }
    }

    /// The peer's reason has come after the lane's failure, which it has caused.
    pub(super) fn add_late_reason(&mut self, reason: Reason) {
        if self.cause.reason == Some(Reason::LinkDown) {
            self.cause.reason = Some(reason);
            self.cause.peers_reason = Some(reason);
        }
    }

    pub(super) fn note_search(&mut self) {
        match self.cause.reason {
            Some(Reason::ShortLived) => self.set_reason(Reason::NoAnswer),
            Some(Reason::Drained) if !self.has_peers_reason() => self.set_reason(Reason::NoAnswer),
            _ => {}
        }
    }

    /// That one transport cannot reach the peer says less than anything that another has met.
    pub(super) fn note_search_trouble(&mut self, reason: Reason) {
        if !reason.rules_out_transport() || self.cause.reason == Some(Reason::NoAnswer) {
            self.set_reason(reason);
        }
    }
}
