//! From a lane back to TCP.
//!
//! A sender keeps every byte until the other program has consumed it. To hand back, it resends those bytes on TCP, and
//! the receiver drops what its program has had. So the receiver must learn where they start.
//!
//! On an immediate lane that offset lies in shared memory, and TCP carries only payload. An end says that it has left
//! before it resends. One that is gone without a word has died, and what TCP brings then follows the lane's last byte.
//! Across a network a marker on TCP gives the offset, as [`super::notice`] arranges.

use super::close::Ending;
use super::loans::Offer;
use super::stall::StallCheck;
use super::switch::Step;
use super::{Kernel, Receiving, Sending, Start, Stream, TROUBLE};
use crate::sys::Errno;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason};

impl Stream {
    /// Moves the stream to TCP. It has arrived when [`Stream::is_off_lane`].
    pub fn hand_back(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.advance(kernel);
        if self.lacks_required_lane() && matches!(self.ending, Ending::None) {
            self.engage(kernel);
        }
        if self.lacks_required_lane() && self.is_holding() {
            self.search.deferred = self.search.deferred.filter(|earlier| earlier.is_lasting()).or(Some(reason));
        } else if reason.is_lasting() || self.search.is_seeking() || self.step != Step::Off || self.is_holding() {
            self.give_up(kernel, reason);
        }
        self.advance(kernel);
    }

    /// Resets the connection if bytes have passed the hooks by while ours went another way, since nothing can say where
    /// they belong. Returns whether it has.
    pub(super) fn reject_stray_bytes(&mut self, kernel: &mut dyn Kernel) -> bool {
        let has_diverted = match self.step {
            Step::Sealed(_) if self.needs_markers() => true,
            Step::Live => true,
            step => step.is_switching() && !self.spool.is_empty(),
        };
        let has_some = has_diverted && kernel.has_written_beyond(self.tcp.written);
        if has_some {
            self.abort(kernel, Reason::UntrackedIo);
        }
        has_some
    }

    /// The lane has failed in a way that only its owner could see, or must go at once.
    pub fn handle_lane_down(&mut self, kernel: &mut dyn Kernel) {
        let (Some(_), Some(exchange)) = (&self.lane, &mut self.exchange) else { return };
        if exchange.traits.kind.is_immediate {
            self.handle_hang_up(kernel);
            self.leave_once(kernel, Reason::LinkDown);
            self.drop_lane();
        } else {
            exchange.theirs.flags |= Flags::DOWN;
        }
        self.advance(kernel);
    }

    /// The bell may have hung up.
    pub fn handle_hang_up(&mut self, kernel: &mut dyn Kernel) {
        if let Some(lane) = &mut self.lane {
            lane.has_failed();
        }
        self.advance(kernel);
    }

    /// A closing stream is about to free its lane anyway.
    pub(super) fn heed_budget(&mut self, kernel: &mut dyn Kernel) {
        if self.is_over_budget() && self.is_live() && !self.is_closing() {
            self.give_up(kernel, Reason::NoResources);
        }
    }

    #[inline]
    pub(super) fn is_over_budget(&self) -> bool {
        self.lane.as_ref().is_some_and(|lane| lane.is_over_budget())
    }

    /// Leaves the lane or the search for one, and sends by TCP from here on.
    pub(super) fn give_up(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.reject_stray_bytes(kernel) {
            return;
        } else if matches!(self.step, Step::Sealed(_)) && reason != Reason::Unproven {
            // The peer may have used the lane already, so this is a hand-back, which even a required lane allows.
            self.policy.start = Start::Lazy;
        } else if self.lacks_required_lane() && !self.search.is_over() {
            return self.fail_required(kernel, reason);
        }
        self.spool.owes_room = self.may_have_shown_room();
        if self.step == Step::Live {
            self.totals.hand_backs += u64::from(!matches!(reason, Reason::Closed | Reason::HalfClosed));
            self.note_last_of_lane();
            self.forgive_failures();
        }
        match self.step {
            Step::Live if self.needs_markers() => self.begin_parting(kernel, reason),
            Step::Live => self.resend(kernel, |stream| stream.say_left(reason)),
            Step::Sealed(_) if self.needs_markers() => self.add_marker(reason, 0, false),
            _ => {}
        }
        if !self.is_parting() {
            self.set_sending(Sending::Tcp);
            self.say_left(reason);
        }
        self.set_step(Step::Off);
        self.rest(kernel.now(), reason);
    }

    /// Ends this end's direction on TCP, and leaves the peer's on the lane.
    pub(super) fn half_close(&mut self, kernel: &mut dyn Kernel) {
        if !self.reject_stray_bytes(kernel) {
            self.note_last_of_lane();
            self.reason = Some(Reason::HalfClosed);
            self.resend(kernel, |stream| stream.publish(Flags::HALF_CLOSED));
            self.set_step(Step::HalfClosed);
        }
    }

    /// Gives the kernel what the peer has not read from an immediate lane. From `tell_peer` on, the peer would take
    /// another holder's bytes for those. So no system call, at which a kill would strike, comes before the send.
    fn resend(&mut self, kernel: &mut dyn Kernel, tell_peer: impl FnOnce(&mut Self)) {
        let most = self.lane.as_mut().map_or(0, |lane| lane.recallable()) as u64;
        // A send would take the error of a reset from the kernel, where the program must find it.
        let is_reset = most != 0 && kernel.poll(Events::empty()).contains(Events::ERR | Events::HUP);
        kernel.set_owed(Some(self.tcp.written + most).filter(|_| most != 0));
        tell_peer(self);
        self.recall();
        if is_reset {
            self.discard_spool();
        }
        self.set_sending(Sending::Tcp);
        self.flush(kernel);
        self.guard(kernel);
        kernel.set_owed(None);
    }

    /// Whether a send may count on room that poll has shown it. One that has only made an offer so far has used none.
    fn may_have_shown_room(&mut self) -> bool {
        (self.sending == Sending::Lane && self.loans.offer != Offer::None) || self.has_own_room()
    }

    /// As [`Stream::give_up`], for news from the peer, which may repeat what this end has acted on.
    pub(super) fn leave_once(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.our_flags().contains(Flags::LEFT) || self.is_parting() {
            if reason.is_lasting() && !self.lacks_required_lane() {
                self.rest(kernel.now(), reason);
            } else if self.reason == Some(Reason::LinkDown) {
                // The lane's end has overtaken the news of its cause.
                self.reason = Some(reason);
                self.peers_reason = Some(reason);
            }
        } else if self.lacks_required_lane() && !matches!(self.step, Step::Sealed(_)) && !reason.is_lasting() {
            // The bytes stay held for the next lane.
            self.say_left(reason);
            self.set_step(Step::Off);
            self.rest(kernel.now(), reason);
        } else {
            // A lane that was sound when the peer left it, and has failed since, may have ended with its process.
            let may_be_dead = reason != Reason::LinkDown
                && self.is_live()
                && self.needs_markers()
                && self.lane.as_mut().is_some_and(|lane| lane.has_failed());
            self.peers_reason = Some(reason);
            self.give_up(kernel, reason);
            if may_be_dead {
                self.withhold_answer(kernel);
            }
        }
    }

    fn say_left(&mut self, reason: Reason) {
        if let Some(exchange) = self.exchange.as_mut().filter(|exchange| !exchange.ours.flags.contains(Flags::LEFT)) {
            exchange.ours.reason = Some(reason);
            self.publish(Flags::LEFT);
        }
    }

    fn fail_required(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if reason == Reason::HalfClosed && self.spool.is_empty() {
            // What the peer sent before its FIN can still be read. A send resets the connection.
            self.set_sending(Sending::Tcp);
            self.say_left(reason);
            self.set_step(Step::Off);
            self.rest(kernel.now(), reason);
        } else {
            self.abort(kernel, reason);
        }
    }

    /// Resets the connection. The program gets ECONNRESET, so no loss is silent.
    pub(super) fn abort(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.end_offer();
        if let Some(exchange) = &mut self.exchange {
            exchange.ours.reason.get_or_insert(reason);
        }
        // The lane's bytes may be whole even so, unless some have gone past them.
        self.publish(Flags::LEFT | if reason == Reason::UntrackedIo { Flags::RESET } else { Flags::empty() });
        self.lane = None;
        self.leftover.clear();
        self.reason = Some(reason);
        self.end_with(kernel, Some(Errno::CONNRESET));
    }

    /// Puts what the peer has not consumed in front of the spool.
    pub(super) fn recall(&mut self) {
        self.end_offer();
        let (Some(lane), Some(exchange)) = (&mut self.lane, &mut self.exchange) else { return };
        let (most, before) = (lane.recallable(), self.spool.bytes.len());
        let mut offset = 0;
        self.errors.lacks_memory |= !self.spool.bytes.put_first(most, |bytes| offset = lane.recall(bytes));
        let count = self.spool.bytes.len() - before;
        exchange.recalled = offset..offset + count as u64;
        self.totals.sent.shift_to_tcp(count);
    }

    /// Acts on the peer's status, and on the lane's own faults.
    pub(super) fn heed_peer(&mut self, kernel: &mut dyn Kernel) {
        self.update_peer_status();
        let Some(exchange) = self.exchange.as_deref().filter(|_| self.lane.is_some()) else { return };
        let (flags, is_immediate) = (exchange.theirs.flags, exchange.traits.kind.is_immediate);
        if flags.contains(Flags::HALF_CLOSED) && self.step == Step::HalfClosed {
            self.give_up(kernel, Reason::HalfClosed);
        }
        let Some(exchange) = self.exchange.as_deref().filter(|_| flags.intersects(TROUBLE)) else { return };
        let has_died = is_immediate && flags & (Flags::DOWN | Flags::LEFT) == Flags::DOWN;
        let unsaid = if has_died && flags.contains(Flags::LIVE) { Reason::Closed } else { Reason::LinkDown };
        let reason = exchange.theirs.reason.unwrap_or(unsaid);
        if exchange.is_proven && flags.intersects(Flags::BROKEN | Flags::RESET) {
            return self.abort(kernel, if flags.contains(Flags::BROKEN) { Reason::BadPeer } else { reason });
        }
        let was_live = self.step == Step::Live;
        self.leave_once(kernel, reason);
        if is_immediate || flags.intersects(Flags::DOWN | Flags::BROKEN) {
            self.drop_lane();
        }
        if has_died && was_live && self.exchange.as_ref().is_some_and(|exchange| !exchange.recalled.is_empty()) {
            self.reset_if_refused(kernel);
        }
    }

    /// The peer has died with bytes unread. On TCP its kernel would have sent a reset in place of the FIN.
    fn reset_if_refused(&mut self, kernel: &mut dyn Kernel) {
        if kernel.poll(Events::empty()).contains(Events::ERR) && !self.peer_flags().contains(Flags::SHARED) {
            kernel.reset();
            self.latch(if self.peer_flags().contains(Flags::HALF_CLOSED) { Errno::PIPE } else { Errno::CONNRESET });
        }
    }

    /// Lets the lane go, and keeps its unread bytes. What it held for sending must have been recalled.
    pub(super) fn drop_lane(&mut self) {
        self.end_offer();
        if let Some(lane) = &mut self.lane {
            lane.stop();
        }
        self.settle_zcopy();
        self.update_peer_status();
        if matches!(self.receiving, Receiving::Expecting | Receiving::Lane) {
            self.keep_unread();
        }
        if self.lane.take().is_some() {
            self.stall = StallCheck::default();
            self.revise();
        }
    }

    /// Reads no more from the lane itself.
    pub(super) fn keep_unread(&mut self) {
        let (Some(lane), Some(exchange)) = (&mut self.lane, &mut self.exchange) else { return };
        let has_died = exchange.theirs.flags & (Flags::DOWN | Flags::LEFT | Flags::HALF_CLOSED) == Flags::DOWN;
        exchange.resends_from = (exchange.traits.kind.is_immediate && !has_died).then(|| lane.peer_resends_from());
        let unread = lane.take_unread();
        self.errors.lacks_memory |= unread.is_none();
        self.leftover = unread.unwrap_or_default();
        exchange.received = lane.unread().0 + self.leftover.len() as u64;
    }

    /// Drops a lane that neither direction uses, once the peer no longer needs our status.
    pub(super) fn retire_lane(&mut self) {
        let flags = self.our_flags();
        let unused = flags.contains(Flags::LEFT) && !matches!(self.receiving, Receiving::Expecting | Receiving::Lane);
        if unused && self.lane.as_mut().is_some_and(|lane| flags.contains(Flags::SEALED) || lane.confirm()) {
            self.drop_lane();
        } else if let Some(lane) = self.lane.as_mut().filter(|_| flags.contains(Flags::LEFT)) {
            lane.hang_up();
        }
    }

    /// Nothing more can be sent, and only the leftover can still be read.
    pub(super) fn end_with(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        self.discard_spool();
        if error.is_some() {
            kernel.reset();
            self.spool.owes_room = false;
        }
        self.errors.pending = error.filter(|_| !self.errors.has_shown_reset);
        self.end_search();
        self.stall = StallCheck::default();
        if let Some(exchange) = &mut self.exchange {
            exchange.ours.flags |= Flags::LEFT;
        }
        self.step = Step::Off;
        self.sending = Sending::Tcp;
        self.set_receiving(Receiving::Tcp);
    }
}
