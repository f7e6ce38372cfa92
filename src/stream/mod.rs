//! One connection's state machine. It has no descriptors and no clock: all goes through [`Kernel`] and [`Lane`].
//!
//! The two directions move on their own:
//!
//! ```text
//! sending    Tcp -> (Paused or Holding) -> Lane -> (Parting, across a network) -> Tcp
//! receiving  Tcp <-> Expecting -> Lane -> (Skipping, unless the peer has died) -> Tcp
//! ```
//!
//! Whoever owns a stream calls it for the program, and between calls watches what [`Stream::needs`] names.

mod answer;
mod close;
mod copy;
mod errors;
mod flush;
mod handback;
mod kernel;
mod loans;
mod notice;
mod readiness;
mod receive;
mod records;
mod room;
mod search;
mod send;
mod shutdown;
mod spool;
mod stall;
mod switch;
#[cfg(test)]
mod tests;
mod wait;

use std::time::Duration;

use close::Ending;
pub use close::Successor;
use errors::Errors;
pub use kernel::{Kernel, TcpState};
use loans::Loans;
use notice::Notice;
pub use readiness::{Backlog, Edges};
pub use receive::Receiver;
use search::Search;
pub use send::{LARGE, SendTerms, Sender, Writes};
use spool::Spool;
use stall::StallCheck;
use switch::Step;
pub use wait::{Progress, Wait};

use crate::lane::{Kind, Lane, Leftover, Traits, WakeFor};
use crate::observe::Counts;
use crate::observe::totals::Tally;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason, Status};

/// When a stream seeks a lane, and how long it waits for one.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub start: Start,
    /// How long the first bytes wait for the lane, when they do.
    pub first_wait: Duration,
    pub patience: Patience,
    /// What takes its place once a lane has shown that the peer is on this host.
    pub patience_on_host: Patience,
    pub handshake_timeout: Duration,
    pub ring_size: usize,
    pub switch_bytes: u64,
    pub switch_calls: u32,
    pub switch_age: Duration,
    /// Whether other processes hold the socket too.
    pub has_other_holders: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// How long a switch waits for both programs to read what went by TCP.
    pub drain_wait: Duration,
    /// How long the peer may take to drain a full ring.
    pub stall_time: Duration,
    /// How long a close or a shutdown waits for the reader, before the kernel gets what is unread.
    pub end_wait: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// On TCP, until there is some traffic or age.
    Lazy,
    /// As `Lazy`, but a peer that says nothing is soon asked whether its first bytes wait for a lane.
    Alert,
    /// The first bytes wait for a lane, and then go by TCP.
    Eager,
    /// The first bytes wait for a lane, and without one the connection is reset.
    Required,
}

impl Start {
    pub fn holds_first_bytes(self) -> bool {
        matches!(self, Self::Eager | Self::Required)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sending {
    /// To the kernel, after whatever the spool holds.
    Tcp,
    /// Nowhere, until the peer has read what went by TCP or `hold_until`. The socket looks full.
    Paused,
    /// Into the spool, until the lane is up or `hold_until`.
    Holding,
    Lane,
    /// Into the spool, until it is known whether a marker must go before it.
    Parting(Notice),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Receiving {
    /// From the kernel, after any leftover of a peer that has died.
    Tcp,
    /// The peer has been told that all has been read. Next comes its seal, more payload, or the lane.
    Expecting,
    /// From the lane, or from what was left in it. TCP brings a marker, bytes that are sent again, or the end.
    Lane,
    /// This many bytes on TCP repeat what the program has had. Those after them repeat the leftover, which serves the
    /// program until they have all arrived.
    Skipping(u64),
}

/// How far the shutdown of one direction has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fin {
    Open,
    /// The program has asked for it. The kernel hears later, since nothing can be resent after that.
    Owed,
    Sent,
}

/// What the two ends have told each other of the latest lane. It outlives the lane, until the peer's last record has been read.
struct Exchange {
    traits: Traits,
    ours: Status,
    theirs: Status,
    /// Whether the peer's seal has shown that the lane leads to it.
    is_proven: bool,
    /// The offset on TCP at which a sender pauses for the switch.
    pause_at: u64,
    /// No seal is written after this, since the peer may have stopped expecting one.
    seal_by: Instant,
    /// Until when a seal may come that was announced on a lane which is gone.
    expects_until: Option<Instant>,
    /// The stream offset of the leftover's end, once the lane is gone.
    received: u64,
    /// The lane offset from which the peer resends with no marker.
    resends_from: Option<u64>,
    /// What the peer was not known to have read when this side left the lane.
    recalled: std::ops::Range<u64>,
    /// The part of a marker that has come so far.
    record: Vec<u8>,
}

pub struct Stream {
    step: Step,
    sending: Sending,
    receiving: Receiving,
    fin: Fin,
    read_fin: Fin,
    search: Search,
    ending: Ending,
    lane: Option<Box<dyn Lane>>,
    exchange: Option<Box<Exchange>>,
    spool: Spool,
    leftover: Leftover,
    loans: Loans,
    stall: StallCheck,
    errors: Errors,
    tcp: TcpOffsets,
    totals: Totals,
    policy: Policy,
    reason: Option<Reason>,
    /// Why the peer has left the latest lane, if it was the first to.
    peers_reason: Option<Reason>,
    /// The bytes that had gone by TCP when a direction first left the latest lane.
    tcp_before_leaving: Option<u64>,
    revision: u32,
}

/// Bytes through the kernel socket, records included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpOffsets {
    pub written: u64,
    pub read: u64,
}

/// What this process has done with the stream, over all lanes and changes of owner.
#[derive(Clone, Copy, Default)]
struct Totals {
    sent: Counts,
    received: Counts,
    best: Option<&'static Kind>,
    /// The latest lane, though it may never have been live.
    latest: Option<&'static Kind>,
    lanes: u32,
    switches: u64,
    hand_backs: u64,
    /// Its `arrivals` are only those that `received` and the unread bytes leave out: earlier lanes' offers, and what
    /// other processes have read.
    edges: Edges,
}

/// What must be watched for a stream between the program's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Call [`Stream::advance`] on any of these poll events of the TCP socket.
    pub tcp: Events,
    /// Call [`Stream::handle_bell`] when the bell rings. Otherwise call [`Stream::handle_hang_up`] when it hangs up.
    pub bell: bool,
    /// Look for a lane, for [`Stream::handle_lane`] or [`Stream::handle_no_lane`].
    pub seeking: bool,
    /// Call [`Stream::handle_timeout`] then.
    pub deadline: Option<Instant>,
}

impl Needs {
    pub fn and(self, other: Self) -> Self {
        Self {
            tcp: self.tcp | other.tcp,
            bell: self.bell || other.bell,
            seeking: self.seeking || other.seeking,
            deadline: Instant::earliest([self.deadline, other.deadline]),
        }
    }
}

/// Any of these takes a call off the fast path.
const TROUBLE: Flags = Flags::LEFT.union(Flags::PARTING).union(Flags::DOWN).union(Flags::BROKEN);
/// And any of these a receive.
const RECEIVE_TROUBLE: Flags = TROUBLE.union(Flags::HALF_CLOSED);

impl Stream {
    pub fn new(policy: Policy, now: Instant) -> Self {
        Self {
            step: Step::Off,
            sending: Sending::Tcp,
            receiving: Receiving::Tcp,
            fin: Fin::Open,
            read_fin: Fin::Open,
            search: Search::new(&policy, now),
            ending: Ending::None,
            lane: None,
            exchange: None,
            spool: Spool::new(policy.ring_size),
            leftover: Leftover::default(),
            loans: Loans::default(),
            stall: StallCheck::default(),
            errors: Errors::default(),
            tcp: TcpOffsets::default(),
            totals: Totals::default(),
            policy,
            reason: Some(Reason::ShortLived),
            peers_reason: None,
            tcp_before_leaving: None,
            revision: 1,
        }
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, kernel: &mut dyn Kernel) {
        loop {
            let (revision, armed) = (self.revision, self.wants_bell());
            if let (true, Some(lane)) = (armed, &mut self.lane) {
                lane.arm(WakeFor { data: false, room: self.stall.reader.is_some() && self.sending == Sending::Lane });
            }
            self.follow_unread_seal(kernel);
            self.read_records(kernel);
            self.heed_peer(kernel);
            self.step_switch(kernel);
            self.stop_expecting(kernel);
            self.heed_budget(kernel);
            self.step_shutdown(kernel);
            self.step_parting(kernel);
            self.flush(kernel);
            self.retire_lane();
            self.shut_reading(kernel);
            self.step_ending(kernel);
            if revision == self.revision && armed == self.wants_bell() {
                break;
            }
        }
        if self.lane.as_ref().is_some_and(|lane| lane.awaits_answer()) {
            self.start_link_check(kernel);
        }
        self.guard(kernel);
    }

    /// Call this when the bell's descriptor is readable, and then wake all others who wait for it.
    pub fn handle_bell(&mut self, kernel: &mut dyn Kernel) {
        let Some(lane) = &mut self.lane else { return };
        lane.clear_bell();
        if lane.refresh().intersects(TROUBLE) || self.wants_bell() {
            self.advance(kernel);
        }
    }

    pub fn handle_timeout(&mut self, kernel: &mut dyn Kernel) {
        self.advance(kernel);
        let now = kernel.now();
        if self.hold_deadline().is_some_and(|until| now >= until) {
            self.end_hold(kernel);
        }
        if self.seal_deadline().is_some_and(|until| now >= until) {
            self.expect_payload();
        }
        self.search_timeout(kernel, now);
        self.stall_timeout(kernel, now);
        self.ending_timeout(kernel, now);
        self.answer_timeout(kernel, now);
        self.revise();
        self.advance(kernel);
    }

    pub fn needs(&self) -> Needs {
        let answer_check = self.withheld_answer().map(|answer| answer.next_check);
        let awaits_room =
            self.sending == Sending::Tcp && (!self.spool.is_empty() || self.spool.owes_room) && answer_check.is_none();
        let deadlines = [
            self.hold_deadline(),
            self.seal_deadline(),
            self.search.deadline(),
            self.stall.deadline(),
            self.stall.reader.filter(|_| self.sending == Sending::Lane && (self.fin != Fin::Open || self.is_closing())),
            self.ending.deadline(),
            self.notice_deadline(),
            answer_check,
        ];
        Needs {
            tcp: Events::IN.when(self.reads_records() || self.is_closing())
                | Events::RDHUP.when(
                    self.hold_deadline().is_some()
                        || self.ending.deadline().is_some()
                        || self.errors.unread_seal.is_some(),
                )
                | Events::OUT.when(awaits_room || self.step == Step::Due),
            bell: self.wants_bell(),
            seeking: self.search.is_seeking(),
            deadline: Instant::earliest(deadlines),
        }
    }

    /// Changes whenever [`Stream::needs`] does, or the program's view for any cause but traffic on the lane.
    #[inline]
    pub fn revision(&self) -> u32 {
        self.revision
    }

    /// Whether it is on the lane, in each direction that has not ended.
    #[inline]
    pub fn is_live(&self) -> bool {
        matches!(self.step, Step::Live | Step::HalfClosed)
    }

    /// As [`Lane::expected_wait`]. `None` too while there is no live lane.
    #[inline]
    pub fn expected_wait(&self) -> Option<Duration> {
        self.lane.as_ref().filter(|_| self.is_live())?.expected_wait()
    }

    /// Whether the kernel socket carries nothing of ours, and we owe it nothing.
    pub fn is_off_lane(&self) -> bool {
        self.sending == Sending::Tcp
            && !self.reads_records()
            && self.lane.is_none()
            && self.spool.is_empty()
            && self.fin != Fin::Owed
            && self.errors.unread_seal.is_none()
    }

    /// Whether the kernel socket alone gives the program the right answers.
    pub fn is_plain(&self) -> bool {
        let holds_nothing = self.leftover.is_empty() && self.errors.pending.is_none() && !self.spool.owes_room;
        self.is_off_lane() && self.receiving == Receiving::Tcp && holds_nothing && !self.has_promise()
    }

    /// Whether it is plain, and will stay so.
    pub fn is_kernel_only(&self) -> bool {
        self.search.is_over() && self.is_plain()
    }

    /// Tells one lane from the next, whose descriptors may have the same numbers.
    pub fn lane_number(&self) -> Option<u32> {
        self.lane.as_ref().map(|_| self.totals.lanes)
    }

    pub fn lane_count(&self) -> u32 {
        self.totals.lanes
    }

    pub fn bell(&self) -> Option<Fd> {
        self.lane.as_ref().map(|lane| lane.bell())
    }

    /// Call [`Stream::handle_lane_down`] when this is readable.
    pub fn alarm(&self) -> Option<Fd> {
        self.lane.as_ref().and_then(|lane| lane.alarm())
    }

    /// The bytes sent and received so far.
    pub fn counts(&self) -> (Counts, Counts) {
        (self.totals.sent, self.totals.received)
    }

    pub fn tally(&self) -> Tally {
        let Totals { sent, received, switches, hand_backs, .. } = self.totals;
        Tally { sent, received, switches, hand_backs }
    }

    /// As [`Stream::tally`], without the sent bytes that a switch or a hand-back could still move to another path.
    pub fn settled_tally(&mut self) -> Tally {
        let recalled = self.exchange.as_ref().filter(|_| self.reads_records()).map_or(0..0, |it| it.recalled.clone());
        let mut tally = self.tally();
        let tcp = tally.sent.tcp.saturating_sub(self.spool.bytes.len() as u64 + (recalled.end - recalled.start));
        let may_recall = self.sending != Sending::Tcp;
        tally.sent.shift_to_tcp(self.lane.as_mut().filter(|_| may_recall).map_or(0, |lane| lane.recallable()));
        tally.sent.tcp = tcp;
        tally
    }

    /// Counts a send that went straight to the kernel, once the stream is kernel-only.
    pub fn count_direct_send(&mut self, count: usize) {
        self.totals.sent.tcp += count as u64;
        self.tcp.written += count as u64;
    }

    /// As [`Stream::count_direct_send`].
    pub fn count_direct_receive(&mut self, count: usize) {
        self.totals.received.tcp += count as u64;
        self.tcp.read += count as u64;
    }

    /// The best lane that it has had.
    pub fn best_lane(&self) -> Option<&'static Kind> {
        self.totals.best
    }

    pub fn latest_lane(&self) -> Option<&'static Kind> {
        self.totals.latest
    }

    /// Why it is on TCP, if it is. The end of a stream is no reason unless it has put bytes there.
    pub fn reason(&self) -> Option<Reason> {
        let is_whole = self.tcp_before_leaving.is_some_and(|before| self.payload_on_tcp() <= before);
        self.reason.filter(|reason| !(is_whole && matches!(reason, Reason::Closed | Reason::HalfClosed)))
    }

    fn payload_on_tcp(&self) -> u64 {
        self.totals.sent.tcp + self.totals.received.tcp
    }

    fn note_last_of_lane(&mut self) {
        self.tcp_before_leaving = self.tcp_before_leaving.or(Some(self.payload_on_tcp()));
    }

    /// Whether the latest lane crosses a network, so that only a marker on TCP can say where a stream goes on.
    pub fn needs_markers(&self) -> bool {
        self.totals.latest.is_some_and(|kind| !kind.is_immediate)
    }

    pub fn stall_time(&self) -> Duration {
        self.policy.patience.stall_time
    }

    /// Whether the peer has given that reason.
    pub fn has_peers_reason(&self) -> bool {
        self.reason.is_some() && self.reason == self.peers_reason
    }

    #[inline]
    fn is_read_shut(&self) -> bool {
        self.read_fin != Fin::Open
    }

    fn reads_records(&self) -> bool {
        self.receiving != Receiving::Tcp
    }

    fn is_holding(&self) -> bool {
        self.sending == Sending::Holding
    }

    fn hold_deadline(&self) -> Option<Instant> {
        (self.is_holding() || self.step.is_switching()).then_some(self.spool.hold_until)
    }

    fn wants_bell(&self) -> bool {
        let is_steady = self.sending == Sending::Lane && self.receiving == Receiving::Lane;
        self.lane.is_some() && (!is_steady || self.stall.backed_up || self.fin != Fin::Open || self.is_closing())
    }

    /// Makes all who wait look again.
    pub fn revise(&mut self) {
        self.revision = self.revision.wrapping_add(1);
    }

    fn set_step(&mut self, step: Step) {
        self.step = step;
        self.revise();
    }

    fn set_sending(&mut self, sending: Sending) {
        self.sending = sending;
        self.revise();
    }

    fn set_receiving(&mut self, receiving: Receiving) {
        self.receiving = receiving;
        self.revise();
    }

    /// Adds to this end's status, and shows it to the peer if the lane is still there.
    fn publish(&mut self, flags: Flags) {
        let Some(exchange) = &mut self.exchange else { return };
        exchange.ours.flags |= flags;
        if let Some(lane) = &mut self.lane {
            lane.publish(exchange.ours);
            self.stall.backed_up = lane.is_backed_up();
        }
        self.revise();
    }

    fn our_flags(&self) -> Flags {
        self.exchange.as_ref().map_or(Flags::empty(), |exchange| exchange.ours.flags)
    }

    /// The peer's flags, as last seen off the fast path.
    fn peer_flags(&self) -> Flags {
        self.exchange.as_ref().map_or(Flags::empty(), |exchange| exchange.theirs.flags)
    }
}
