//! From TCP to a lane.
//!
//! Each end shows a nonce on the lane, and how much it has read whenever it finds its socket empty. An end whose bytes
//! have all been read writes a seal on TCP. The seal starts with that nonce, and names the end as the lane sees it. So
//! it proves that the lane leads to the TCP peer, and to nobody in between. Nothing unread lies before it, so the peer
//! can always take it out of the stream.
//!
//! An end sends by the lane once it has sealed, has read the peer's seal, and has had all its bytes read. Until then it
//! goes on by TCP. Across a network it holds its bytes instead, since nothing but a marker may follow its seal there.
//!
//! An end announces its seal, and looks whether the peer has left once that has arrived. An end that leaves looks for the
//! announcement once its own news has arrived. At least one sees the other's, so a stopped peer's seal is not waited for.

use std::time::Duration;

use super::{Exchange, Kernel, Receiving, Sending, Stream, TcpState};
use crate::lane::{Lane, WakeFor};
use crate::sys::Errno;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::{Flags, Nonce, Reason, Record, Status};

/// An end seals within this time of finding its lane, or not at all. The peer relies on that, so no setting changes it.
pub(super) const SEAL_WINDOW: Duration = Duration::from_secs(2);
/// How long an end expects a seal that was announced on a lane which has failed since. The rest is for its journey.
pub(super) const SEAL_WAIT: Duration = SEAL_WINDOW.saturating_add(Duration::from_secs(3));

/// How far this end has come with the latest lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It has left the lane, or has never had one.
    Off,
    /// It has shown its nonce, and waits for the peer to read what went by TCP.
    Shown,
    /// The announcement of its seal is on its way.
    Announced,
    /// The peer has the announcement, so the seal is written as soon as the kernel takes it.
    Due,
    /// The seal ends at this offset on TCP.
    Sealed(u64),
    Live,
    /// Its own bytes have ended on TCP, and the peer's go on by the lane.
    HalfClosed,
}

impl Step {
    pub fn is_switching(self) -> bool {
        matches!(self, Self::Shown | Self::Announced | Self::Due | Self::Sealed(_))
    }
}

impl Stream {
    /// Takes a lane that claims to lead to the peer. Nothing goes on it until the peer has proved that.
    pub fn handle_lane(&mut self, kernel: &mut dyn Kernel, lane: Box<dyn Lane>) {
        if !self.search.is_seeking() {
            return;
        }
        match self.check_for_switch(kernel) {
            Ok(nonce) => self.begin_switch(kernel, lane, nonce),
            Err(reason) => self.give_up(kernel, reason),
        }
        self.advance(kernel);
    }

    fn check_for_switch(&mut self, kernel: &mut dyn Kernel) -> Result<Nonce, Reason> {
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

    fn begin_switch(&mut self, kernel: &mut dyn Kernel, mut lane: Box<dyn Lane>, nonce: Nonce) {
        let (traits, now) = (lane.traits(), kernel.now());
        if traits.kind.is_immediate {
            self.policy.patience = self.policy.patience_on_host;
        }
        // Another transport's trouble says nothing of this lane.
        self.reason = self.reason.map(|reason| if reason.is_lasting() { Reason::NoAnswer } else { reason });
        lane.limit(self.spool.send_limit);
        let (until, is_writable) = (now + self.policy.patience.drain_wait, kernel.has(Events::OUT));
        // A switch that holds no bytes can take its time.
        self.spool.extensions = if traits.kind.is_immediate { 3 } else { (1 << self.search.failures.min(2)) - 1 };
        // Across a network, a ring's worth takes about as long as the hold anyway.
        self.spool.is_back_pressure = !traits.kind.is_immediate || !is_writable;
        self.spool.hold_until = if self.is_holding() { self.spool.hold_until.max(until) } else { until };
        self.spool.limit = traits.capacity.min(self.policy.ring_size).min(self.spool.send_limit);
        if self.is_holding() || !traits.kind.is_immediate {
            self.spool.owes_room = self.has_own_room() || (self.sending == Sending::Tcp && is_writable);
            // What is held must fit in the kernel if the switch fails, behind what is there already.
            self.spool.limit = self.spool.limit.saturating_sub(kernel.unacknowledged());
            self.set_sending(Sending::Holding);
        }
        kernel.push();
        self.exchange = Some(Box::new(Exchange {
            traits,
            ours: Status {
                nonce,
                tcp_written: if self.is_holding() { u64::MAX } else { self.tcp.written },
                ..Status::default()
            },
            theirs: Status::default(),
            is_proven: false,
            pause_at: self.tcp.written + self.spool.limit as u64,
            seal_by: now + SEAL_WINDOW,
            expects_until: None,
            received: 0,
            resends_from: None,
            recalled: 0..0,
            record: Vec::new(),
        }));
        self.lane = Some(lane);
        self.totals.latest = Some(traits.kind);
        self.peers_reason = None;
        self.totals.lanes = self.totals.lanes.wrapping_add(1);
        self.stall = Default::default();
        self.search.found();
        self.set_step(Step::Shown);
        self.publish(Flags::SHOWN | if self.policy.has_other_holders { Flags::SHARED } else { Flags::empty() });
    }

    /// Copies the peer's status from the lane.
    pub(super) fn update_peer_status(&mut self) {
        let (Some(lane), Some(exchange)) = (&mut self.lane, &mut self.exchange) else { return };
        let (known, flags) = (exchange.theirs, exchange.theirs.flags | lane.refresh());
        let status = lane.peer_status();
        let nonce = if known.flags.contains(Flags::SHOWN) { known.nonce } else { status.nonce };
        exchange.theirs = Status { flags, nonce, ..status };
        let is_backed_up = lane.is_backed_up();
        if std::mem::replace(&mut self.stall.backed_up, is_backed_up) != is_backed_up || flags != known.flags {
            self.revise();
        }
    }

    pub(super) fn step_switch(&mut self, kernel: &mut dyn Kernel) {
        if self.minds_fin() && kernel.has(Events::RDHUP) {
            // The peer's news may have come since the last look.
            self.heed_peer(kernel);
            if self.minds_fin() {
                self.give_up(kernel, Reason::HalfClosed);
            }
        }
        self.show_drained(kernel);
        let Some(exchange) = self.exchange.as_deref().filter(|_| self.step != Step::Off) else { return };
        let (theirs, is_proven) = (exchange.theirs, exchange.is_proven);
        let read = theirs.flags.contains(Flags::DRAINED).then_some(theirs.tcp_read);
        let is_drained = read == Some(self.tcp.written) || self.step == Step::Sealed(self.tcp.written);
        match self.step {
            Step::Shown if read > Some(self.tcp.written) => self.give_up(kernel, Reason::UntrackedIo),
            Step::Shown if is_drained && self.may_seal() => {
                self.set_step(Step::Announced);
                self.publish(Flags::SEALING);
            }
            Step::Announced if self.lane.as_mut().is_some_and(|lane| lane.confirm()) => self.set_step(Step::Due),
            Step::Due if self.may_seal() => self.seal(kernel),
            Step::Sealed(_) if is_proven && is_drained => self.go_live(kernel),
            Step::Live if self.is_holding() => self.move_spool_to_lane(kernel),
            // Only the other direction is missing, and the program may have to send before it reads.
            _ if is_drained && self.sending == Sending::Paused => self.resume_sending(),
            _ => {}
        }
    }

    /// Whether a FIN would end the switch, or the wait for one.
    fn minds_fin(&self) -> bool {
        self.hold_deadline().is_some() && !(self.lane.is_some() && self.peer_flags().contains(Flags::HALF_CLOSED))
    }

    /// Across a network the first seal waits until both directions are drained, so that it is soon answered.
    fn may_seal(&self) -> bool {
        let Some(exchange) = &self.exchange else { return false };
        let is_ready = self.receiving == Receiving::Expecting || !self.needs_markers();
        exchange.is_proven || (is_ready && !exchange.traits.seals_second)
    }

    /// Tells the peer if the program has read all that has come, while the peer may still send by TCP.
    fn show_drained(&mut self, kernel: &mut dyn Kernel) {
        let is_awaited = self.peer_flags() & (Flags::SHOWN | Flags::LIVE | Flags::LEFT) == Flags::SHOWN;
        if self.step == Step::Off || self.receiving != Receiving::Tcp || !is_awaited || kernel.has(Events::IN) {
            return;
        }
        self.set_receiving(Receiving::Expecting);
        self.guard(kernel);
        if let Some(exchange) = &mut self.exchange {
            exchange.ours.tcp_read = self.tcp.read;
        }
        self.publish(Flags::DRAINED);
    }

    /// The program has sent by TCP. A sender that keeps ahead of its reader is refused for a moment, as by a full buffer.
    pub(super) fn note_send_in_switch(&mut self, is_refused: bool) {
        let Some(exchange) = self.exchange.as_mut().filter(|_| self.step.is_switching()) else { return };
        self.errors.unread_seal.take_if(|end| *end != self.tcp.written);
        exchange.ours.tcp_written = exchange.ours.tcp_written.max(self.tcp.written);
        if is_refused || self.tcp.written >= exchange.pause_at {
            self.spool.is_back_pressure |= is_refused;
            self.sending = Sending::Paused;
        }
        self.publish(Flags::empty());
    }

    fn resume_sending(&mut self) {
        if let Some(exchange) = &mut self.exchange {
            exchange.pause_at = self.tcp.written + self.spool.limit as u64;
        }
        self.set_sending(Sending::Tcp);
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
                self.set_step(Step::Sealed(self.tcp.written));
                self.spool.record_end = Some(self.tcp.written);
                self.errors.unread_seal = Some(self.tcp.written).filter(|_| !self.needs_markers());
                self.publish(Flags::SEALED);
            }
            // The peer's acknowledgements are still on their way. Only an end that holds its bytes can wait for them.
            Err(Errno::AGAIN) if self.sending != Sending::Tcp => {}
            Err(Errno::AGAIN) => self.give_up(kernel, Reason::NotDrained),
            // The send queue has nothing unsent, so the kernel takes all or nothing.
            Ok(_) => self.abort(kernel, Reason::NoResources),
            Err(error) => {
                self.latch(error);
                self.give_up(kernel, Reason::HalfClosed);
            }
        }
    }

    /// Finds out what follows the bytes that the program has read: a seal, more payload on TCP, or the lane.
    pub(super) fn read_seal(&mut self, kernel: &mut dyn Kernel) {
        let mut bytes = [0; Record::LEN];
        // The peer says on the lane what it is about to do on TCP, so TCP is looked at first.
        let peeked = self.receive_by_tcp(kernel, &mut Sink::new(&mut bytes), libc::MSG_PEEK);
        if let Some(error) = peeked.err().filter(|&error| error != Errno::AGAIN) {
            self.latch(error);
        }
        self.update_peer_status();
        let Some(exchange) = self.exchange.as_deref() else { return };
        let (theirs, traits) = (exchange.theirs, exchange.traits);
        if exchange.is_proven && theirs.flags.contains(Flags::LIVE) {
            return self.set_receiving(Receiving::Lane);
        }
        let may_be_seal = !exchange.is_proven && self.errors.pending.is_none();
        // A stranger may have shown a nonce that the payload of a plain peer starts with.
        let true_seal = Record::Seal { identity: traits.peer_identity };
        let record = Record::decode(&bytes, &theirs.nonce).filter(|&it| it == true_seal || !traits.seals_second);
        match (peeked, record) {
            (Err(Errno::AGAIN), _) => {}
            (Ok(Record::LEN), Some(Record::Seal { identity })) if !exchange.is_proven => {
                let _ = kernel.receive(&mut Sink::discard(Record::LEN), 0);
                self.tcp.read += Record::LEN as u64;
                self.accept_seal(kernel, identity == traits.peer_identity);
            }
            // A seal travels in one segment, so a part of one is worth waiting for only while the peer is at work.
            (Ok(count @ 1..Record::LEN), _)
                if may_be_seal
                    && self.lane.is_some()
                    && theirs.flags.contains(Flags::SEALING)
                    && Record::may_start_with(&bytes[..count], &theirs.nonce) => {}
            (Ok(1..), _) => self.expect_payload(),
            _ => {
                self.expect_payload();
                self.leave_once(kernel, theirs.reason.unwrap_or(Reason::HalfClosed));
            }
        }
    }

    fn accept_seal(&mut self, kernel: &mut dyn Kernel, is_true: bool) {
        let Some(exchange) = &mut self.exchange else { return };
        exchange.is_proven = is_true;
        if is_true && exchange.theirs.flags.contains(Flags::BROKEN) {
            return self.abort(kernel, Reason::BadPeer);
        }
        let receiving = match (exchange.traits.kind.is_immediate, is_true) {
            (false, _) => Receiving::Lane,
            (true, true) => Receiving::Expecting,
            (true, false) => Receiving::Tcp,
        };
        if !is_true {
            // Nothing that has come by this lane counts.
            exchange.theirs.flags = Flags::empty();
            exchange.received = 0;
            self.errors.unread_seal = None;
            self.give_up(kernel, Reason::Unproven);
            self.lane = None;
            self.stall = Default::default();
            self.leftover.clear();
        }
        self.set_receiving(receiving);
    }

    /// Stops expecting, once it is sure that TCP brings nothing but payload and that the lane has none.
    pub(super) fn stop_expecting(&mut self, kernel: &mut dyn Kernel) {
        if self.receiving != Receiving::Expecting || self.step != Step::Off {
            return;
        }
        let has_told_peer = self.lane.as_mut().is_none_or(|lane| lane.confirm());
        self.update_peer_status();
        let Some(exchange) = &mut self.exchange else { return };
        let flags = exchange.theirs.flags;
        let is_sure = match exchange.is_proven {
            true => !flags.contains(Flags::LIVE),
            false if flags & (Flags::LEFT | Flags::SEALED) == Flags::LEFT => true,
            // A lane that has failed may have lost the announcement.
            false if flags.contains(Flags::DOWN) && !exchange.traits.kind.is_immediate => false,
            false => has_told_peer && !flags.intersects(Flags::SEALING | Flags::SEALED),
        };
        if is_sure {
            self.expect_payload();
        } else if self.lane.is_none() && exchange.expects_until.is_none() && !flags.contains(Flags::SEALED) {
            // Nothing can tell any more whether the peer has heard that its announcement has arrived.
            exchange.expects_until = Some(kernel.now() + SEAL_WAIT);
            self.revise();
        }
    }

    /// When to stop expecting a seal.
    pub(super) fn seal_deadline(&self) -> Option<Instant> {
        self.exchange.as_ref().filter(|it| self.receiving == Receiving::Expecting && !it.is_proven)?.expects_until
    }

    pub(super) fn expect_payload(&mut self) {
        self.leftover.clear();
        self.set_receiving(Receiving::Tcp);
    }

    fn go_live(&mut self, kernel: &mut dyn Kernel) {
        self.totals.best = self.totals.latest;
        self.totals.switches += 1;
        self.reason = None;
        self.tcp_before_leaving = None;
        self.set_step(Step::Live);
        self.publish(Flags::LIVE);
        self.move_spool_to_lane(kernel);
    }

    /// The peer's ring can be smaller than ours. Then the held bytes move over as it drains.
    fn move_spool_to_lane(&mut self, kernel: &mut dyn Kernel) {
        let Some(lane) = &mut self.lane else { return };
        let moved = lane.write(&mut Source::new(self.spool.bytes.as_slice()));
        self.spool.bytes.pop(moved);
        self.totals.sent.shift_to_lane(moved);
        if !self.spool.is_empty() {
            lane.arm(WakeFor { data: false, room: true });
            if lane.is_writable() {
                self.revise();
            }
            return;
        }
        self.spool.owes_room = false;
        self.set_sending(Sending::Lane);
        self.start_link_check(kernel);
        // A peer that has left may have taken its last look at the ring before the held bytes were there.
        self.heed_peer(kernel);
        if let Some(reason) = self.search.deferred.take() {
            self.give_up(kernel, reason);
        }
    }

    /// The time for the switch, or for first bytes to wait, has run out.
    pub(super) fn end_hold(&mut self, kernel: &mut dyn Kernel) {
        let delays_sends = match self.sending {
            Sending::Tcp => false,
            Sending::Holding if self.spool.room() != 0 => !self.spool.is_empty(),
            _ => !self.spool.is_back_pressure,
        };
        if self.search.is_seeking() && !self.lacks_required_lane() {
            self.spool.owes_room = self.has_own_room();
            self.set_sending(Sending::Tcp);
        } else if self.lane.is_none() {
            self.give_up(kernel, self.reason.unwrap_or(Reason::NoAnswer));
        } else if !delays_sends && self.spool.extensions != 0 {
            self.spool.extensions -= 1;
            self.spool.hold_until = kernel.now() + self.policy.patience.drain_wait;
            self.revise();
        } else {
            let has_answered = self.peer_flags().contains(Flags::SHOWN);
            self.give_up(kernel, if has_answered { Reason::NotDrained } else { Reason::NoAnswer });
        }
    }
}
