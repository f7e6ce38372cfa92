//! From TCP to a lane: pause, drain, seal.
//!
//! Each end stops sending and says on the lane how much it has written. Once both programs have read that much, each
//! end writes a seal on TCP. The seal starts with the nonce that the end showed on the lane, and names the end as the
//! lane sees it. So it proves that the lane leads to the TCP peer, and to nobody in between.
//!
//! An end announces its seal, and looks whether the peer has left once that has arrived. An end that leaves looks for the
//! announcement once its own news has arrived. At least one sees the other's, so a stopped peer's seal is not waited for.

use std::time::Duration;

use super::{Exchange, Kernel, Receiving, Sending, Stream, TcpState};
use crate::lane::Lane;
use crate::sys::Errno;
use crate::sys::buffers::{Sink, Source};
use crate::sys::poll::Events;
use crate::wire::{Flags, Parting, Reason, Record, Status};

/// An end seals within this time of its pause, or not at all. The peer relies on that, so no setting changes it.
pub(super) const SEAL_WINDOW: Duration = Duration::from_secs(2);
/// How long an end expects a seal when the lane no longer says whether one is coming. The rest is for its journey.
pub(super) const SEAL_WAIT: Duration = SEAL_WINDOW.saturating_add(Duration::from_secs(3));

impl Stream {
    /// Takes a lane that claims to lead to the peer. Nothing goes on it until the peer has proved that.
    pub fn handle_lane(&mut self, kernel: &mut dyn Kernel, lane: Box<dyn Lane>) {
        if !self.search.is_seeking() {
            return;
        }
        self.read_records(kernel);
        match self.check_for_pause(kernel) {
            Ok(nonce) if self.search.is_seeking() => self.pause(kernel, lane, nonce),
            Ok(_) => {}
            Err(reason) => self.give_up(kernel, reason),
        }
        self.advance(kernel);
    }

    fn check_for_pause(&mut self, kernel: &mut dyn Kernel) -> Result<[u8; 16], Reason> {
        if kernel.state() != TcpState::Open {
            Err(Reason::HalfClosed)
        } else if !self.is_done_with_last_lane() {
            Err(Reason::NotDrained)
        } else if kernel.written() != Some(self.tcp.written) {
            Err(Reason::UntrackedIo)
        } else {
            kernel.nonce().ok_or(Reason::NoResources)
        }
    }

    fn pause(&mut self, kernel: &mut dyn Kernel, mut lane: Box<dyn Lane>, nonce: [u8; 16]) {
        self.spool.owes_room = self.has_own_room() || (self.sending == Sending::Tcp && kernel.has(Events::OUT));
        let traits = lane.traits();
        if traits.kind.is_immediate {
            self.policy.patience = self.policy.patience_on_host;
        }
        // Another transport's trouble says nothing of this lane.
        self.reason = self.reason.map(|reason| if reason.is_lasting() { Reason::NoAnswer } else { reason });
        lane.limit(self.spool.send_limit);
        let until = kernel.now() + self.policy.patience.drain_wait;
        self.spool.extensions = (1 << self.search.failures.min(2)) - 1;
        // Across a network, a ring's worth takes about as long as the hold anyway.
        self.spool.is_back_pressure = !traits.kind.is_immediate || !kernel.has(Events::OUT);
        self.spool.hold_until = if self.is_holding() { self.spool.hold_until.max(until) } else { until };
        // What is held must fit in the kernel if the switch fails, behind what is there already.
        self.spool.limit = traits
            .capacity
            .min(self.policy.ring_size)
            .min(self.spool.send_limit)
            .saturating_sub(kernel.unacknowledged());
        kernel.push();
        // A seal from an earlier try may still be on its way, and only that try's nonce can tell.
        let earlier = self.exchange.take().filter(|_| self.receiving == Receiving::Expecting);
        // This lane's seal must not vouch for what came by an unproven one.
        self.leftover.clear();
        let theirs =
            Status { nonce: earlier.map(|exchange| exchange.theirs.nonce).unwrap_or_default(), ..Status::default() };
        let ours = Status { nonce, tcp_written: self.tcp.written, ..Status::default() };
        let seal_by = kernel.now() + SEAL_WINDOW;
        let (recalled, record) = (0..0, Vec::new());
        let exchange = Exchange {
            traits,
            ours,
            theirs,
            seal_by,
            received: 0,
            recalled,
            record,
            quiet_from: None,
            is_announced: false,
        };
        self.exchange = Some(Box::new(exchange));
        self.lane = Some(lane);
        self.totals.latest = Some(traits.kind);
        self.peers_reason = None;
        self.totals.lanes = self.totals.lanes.wrapping_add(1);
        self.stall = Default::default();
        self.search.found();
        self.set_sending(Sending::Holding);
        self.publish(Flags::PAUSED);
    }

    /// Copies the peer's status from the lane.
    pub(super) fn update_peer_status(&mut self) {
        let (Some(lane), Some(exchange)) = (&mut self.lane, &mut self.exchange) else { return };
        let flags = exchange.theirs.flags | lane.refresh();
        let status = lane.peer_status();
        if flags.contains(Flags::PAUSED) && !exchange.theirs.flags.contains(Flags::PAUSED) {
            // A count that matches ours shows that no earlier seal is on its way.
            let doubtful = self.receiving == Receiving::Expecting && status.tcp_written != self.tcp.read;
            exchange.theirs.tcp_written = if doubtful { u64::MAX } else { status.tcp_written };
            exchange.theirs.nonce = if doubtful { exchange.theirs.nonce } else { status.nonce };
        }
        exchange.theirs.reason = status.reason;
        let changed = std::mem::replace(&mut exchange.theirs.flags, flags) != flags;
        if std::mem::replace(&mut self.stall.backed_up, lane.is_backed_up()) != self.stall.backed_up || changed {
            self.revise();
        }
    }

    pub(super) fn is_seal_due(&self) -> bool {
        self.may_seal() && self.exchange.as_ref().is_some_and(|exchange| exchange.is_announced)
    }

    fn may_seal(&self) -> bool {
        let may_be_first = self.exchange.as_ref().is_some_and(|exchange| !exchange.traits.seals_second);
        let is_peer_ready =
            (may_be_first && self.peer_flags().contains(Flags::DRAINED)) || self.receiving == Receiving::Lane;
        self.sending == Sending::Holding
            && self.lane.is_some()
            && self.our_flags() - (Flags::SEALING | Flags::SHARED) == Flags::PAUSED | Flags::DRAINED
            && is_peer_ready
    }

    pub(super) fn step_switch(&mut self, kernel: &mut dyn Kernel) {
        if self.sending == Sending::Holding && kernel.has(Events::RDHUP) {
            return self.give_up(kernel, Reason::HalfClosed);
        }
        let Some(exchange) = self.exchange.as_deref().filter(|_| self.is_holding() && self.lane.is_some()) else {
            return;
        };
        if exchange.ours.flags == Flags::PAUSED && exchange.theirs.flags.contains(Flags::PAUSED) {
            // No seal can come before this end is drained. So more bytes are payload, from a peer that has given up.
            let mut has_more = || self.receiving == Receiving::Tcp && kernel.has(Events::IN);
            if self.tcp.read > exchange.theirs.tcp_written {
                return self.give_up(kernel, Reason::UntrackedIo);
            } else if self.tcp.read == exchange.theirs.tcp_written && !has_more() {
                self.set_receiving(Receiving::Expecting);
                self.publish(Flags::DRAINED);
            }
        }
        if self.may_seal() && !self.is_seal_due() {
            self.announce_seal(kernel);
        }
        if self.is_seal_due() {
            self.seal(kernel);
        }
        if self.sending == Sending::Sealed && self.receiving == Receiving::Lane {
            self.go_live(kernel);
            // A peer that has left may have taken its last look at the ring before the held bytes were there.
            self.heed_peer(kernel);
        }
    }

    fn announce_seal(&mut self, kernel: &mut dyn Kernel) {
        if !self.our_flags().contains(Flags::SEALING) {
            self.publish(Flags::SEALING | if self.policy.has_other_holders { Flags::SHARED } else { Flags::empty() });
        }
        let (Some(lane), Some(exchange)) = (&mut self.lane, &mut self.exchange) else { return };
        if lane.confirm() {
            exchange.is_announced = true;
            self.revise();
            self.heed_peer(kernel);
        }
    }

    /// Whether a switch is past this end's drain and not over.
    pub(super) fn may_leave_switch_alone(&self) -> bool {
        self.our_flags().contains(Flags::DRAINED)
            && !(self.our_flags() & self.peer_flags()).contains(Flags::LIVE)
            && self.lane.is_some()
    }

    /// Stops expecting a seal, if the peer has had the news that this end has left, and has announced none.
    pub(super) fn call_seal_off(&mut self) {
        if self.receiving == Receiving::Expecting
            && self.our_flags().contains(Flags::LEFT)
            && self.may_leave_switch_alone()
            && self.lane.as_mut().is_some_and(|lane| lane.confirm())
        {
            self.update_peer_status();
            if !self.peer_flags().intersects(Flags::SEALING | Flags::SEALED | Flags::DOWN) {
                self.expect_no_seal();
            }
        }
    }

    fn seal(&mut self, kernel: &mut dyn Kernel) {
        let Some(exchange) = &self.exchange else { return };
        if kernel.now() >= exchange.seal_by {
            return self.leave_once(kernel, Reason::NotDrained);
        }
        let seal = Record::Seal { identity: exchange.traits.identity }.encode(&exchange.ours.nonce);
        match kernel.send(&mut Source::new(&seal), 0) {
            Ok(Record::LEN) => {
                kernel.push();
                self.tcp.written += Record::LEN as u64;
                self.set_sending(Sending::Sealed);
                self.publish(Flags::SEALED);
            }
            Err(Errno::AGAIN) => {}
            // The send queue is empty, so the kernel takes all or nothing.
            Ok(_) => self.abort(kernel, Reason::NoResources),
            Err(error) => {
                self.latch(error);
                self.give_up(kernel, Reason::HalfClosed);
            }
        }
    }

    /// Looks for the peer's seal, and consumes nothing else.
    pub(super) fn read_seal(&mut self, kernel: &mut dyn Kernel) {
        let Some(exchange) = &self.exchange else { return };
        let mut bytes = [0; Record::LEN];
        let peeked = kernel.receive(&mut Sink::new(&mut bytes), libc::MSG_PEEK);
        // A stranger may have shown a nonce that the payload of a plain peer starts with.
        let true_seal = Record::Seal { identity: exchange.traits.peer_identity };
        let record = Record::decode(&bytes, &exchange.theirs.nonce)
            .filter(|&record| peeked == Ok(Record::LEN) && (record == true_seal || !exchange.traits.seals_second));
        match (peeked, record) {
            (Err(Errno::AGAIN), _) => {}
            (_, Some(Record::Seal { identity })) => {
                let current = exchange.ours.flags.contains(Flags::DRAINED);
                let proven = identity == exchange.traits.peer_identity;
                let _ = kernel.receive(&mut Sink::discard(Record::LEN), 0);
                self.tcp.read += Record::LEN as u64;
                self.set_receiving(Receiving::Lane);
                if !(current && proven) {
                    self.disown_lane();
                    self.give_up(kernel, if current { Reason::Unproven } else { Reason::LinkDown });
                }
                self.resume_quietly(kernel);
            }
            // A seal travels in one segment, so a part of one is worth waiting for only while the peer is at work.
            (Ok(count @ 1..Record::LEN), _)
                if self.lane.is_some()
                    && self.errors.pending.is_none()
                    && Record::may_start_with(&bytes[..count], &exchange.theirs.nonce) => {}
            (outcome, _) => {
                if let Err(error) = outcome {
                    self.latch(error);
                }
                self.update_peer_status();
                let reason = self.exchange.as_ref().and_then(|exchange| exchange.theirs.reason);
                self.expect_no_seal();
                let fallback = if matches!(outcome, Ok(1..)) { Reason::NotDrained } else { Reason::HalfClosed };
                self.leave_once(kernel, reason.unwrap_or(fallback));
            }
        }
    }

    pub(super) fn expect_no_seal(&mut self) {
        self.leftover.clear();
        self.set_receiving(Receiving::Tcp);
    }

    /// Drops a lane that the peer's seal does not vouch for, with all that came by it. The peer may have parted quietly
    /// before it could read our seal, and would then take a marker for payload.
    fn disown_lane(&mut self) {
        let is_quiet = self.part(false) != Parting::Marked;
        self.lane = None;
        self.leftover.clear();
        if let Some(exchange) = &mut self.exchange {
            exchange.quiet_from = is_quiet.then_some(0);
            exchange.theirs.flags = Flags::empty();
            exchange.received = 0;
        }
    }

    fn go_live(&mut self, kernel: &mut dyn Kernel) {
        let (Some(lane), Some(exchange)) = (&mut self.lane, &self.exchange) else { return };
        // The peer's ring can be smaller than ours. Then the held bytes move over as it drains.
        let moved = lane.write(&mut Source::new(self.spool.bytes.as_slice()));
        self.spool.bytes.pop(moved);
        self.totals.sent.shift_to_lane(moved);
        self.totals.best = Some(exchange.traits.kind);
        self.reason = None;
        if !self.spool.is_empty() {
            lane.arm(crate::lane::WakeFor { data: false, room: true });
            if lane.is_writable() {
                self.revise();
            }
            return;
        }
        self.spool.owes_room = false;
        self.totals.switches += 1;
        self.set_sending(Sending::Lane);
        self.publish(Flags::LIVE | self.shutdown_flags());
        self.start_link_check(kernel);
        if let Some(reason) = self.search.deferred.take() {
            self.give_up(kernel, reason);
        }
    }

    /// The time that sends may wait for a lane has run out.
    pub(super) fn end_hold(&mut self, kernel: &mut dyn Kernel) {
        if self.search.is_seeking() && !self.lacks_required_lane() {
            self.spool.owes_room = self.has_own_room();
            self.set_sending(Sending::Tcp);
        } else if self.lane.is_none() {
            self.give_up(kernel, self.reason.unwrap_or(Reason::NoAnswer));
        } else if self.spool.extend_hold(kernel.now() + self.policy.patience.drain_wait) {
            self.revise();
        } else {
            let answered = self.peer_flags().contains(Flags::PAUSED);
            self.give_up(kernel, if answered { Reason::NotDrained } else { Reason::NoAnswer });
        }
    }
}
