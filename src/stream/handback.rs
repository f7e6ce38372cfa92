//! From a lane back to TCP.
//!
//! A sender keeps every byte until the other program has consumed it. To hand back, it resends those bytes on TCP, and
//! the receiver drops what its program has had. There are two ways to say where the resent bytes start.
//!
//! Where the lane lets one end decide for both, the ends part quietly: the lane carries both offsets, and TCP only
//! payload. That needs no answer, so a stopped peer holds nobody up. Otherwise each end writes a marker on TCP first.
//! That needs nothing from the lane, so it works over a dead one. With [`super::notice`], one marker is enough.

use super::close::Ending;
use super::loans::Offer;
use super::stall::StallCheck;
use super::{Fin, Kernel, Receiving, Sending, Start, Stream, TROUBLE};
use crate::lane::Lane;
use crate::sys::Errno;
use crate::sys::allocator::make_room;
use crate::sys::buffers::{Sink, Source};
use crate::sys::poll::Events;
use crate::wire::{Flags, Parting, Reason, Record};

impl Stream {
    /// Moves the stream to TCP. It has arrived when [`Stream::is_off_lane`].
    pub fn hand_back(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.advance(kernel);
        self.engage_if_required(kernel);
        if self.lacks_required_lane() && self.is_holding() {
            self.search.deferred = self.search.deferred.filter(|earlier| earlier.is_lasting()).or(Some(reason));
        } else if self.our_flags().contains(Flags::CLOSED) {
            // It is leaving the lane already.
        } else if reason.is_lasting() || self.search.is_seeking() || self.sending != Sending::Tcp {
            self.give_up(kernel, reason);
        }
        self.advance(kernel);
    }

    /// Resets the connection if bytes have passed the hooks by while ours went another way, since nothing can say where
    /// they belong. Returns whether it has.
    pub(super) fn reject_stray_bytes(&mut self, kernel: &mut dyn Kernel) -> bool {
        let has_diverted = match self.sending {
            Sending::Sealed | Sending::Lane => true,
            Sending::Holding => self.lane.is_some() && !self.spool.is_empty(),
            Sending::Tcp | Sending::Parting(_) => false,
        };
        let has_some = has_diverted && kernel.has_written_beyond(self.tcp.written);
        if has_some {
            self.abort(kernel, Reason::UntrackedIo);
        }
        has_some
    }

    fn engage_if_required(&mut self, kernel: &mut dyn Kernel) {
        if self.lacks_required_lane() && matches!(self.ending, Ending::None) {
            self.engage(kernel);
        }
    }

    /// The lane has failed in a way that only its owner could see.
    pub fn handle_lane_down(&mut self, kernel: &mut dyn Kernel) {
        if let (Some(_), Some(exchange)) = (&self.lane, &mut self.exchange) {
            exchange.theirs.flags |= Flags::DOWN;
            self.advance(kernel);
        }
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
        } else if self.sending == Sending::Sealed && reason != Reason::Unproven {
            // The peer may have used the lane already, so this is a hand-back, which even a required lane allows.
            self.policy.start = Start::Lazy;
        } else if self.lacks_required_lane() && !self.search.is_over() {
            return self.fail_required(kernel, reason);
        }
        self.spool.owes_room = self.may_have_shown_room() && !self.errors.hides_reset;
        self.totals.hand_backs += u64::from(self.is_live() && !self.is_closing());
        self.forgive_failures();
        if self.gives_notice() {
            self.begin_parting(kernel, reason);
        }
        if self.is_parting() {
            return self.rest(kernel.now(), reason);
        }
        let has_sealed = matches!(self.sending, Sending::Sealed | Sending::Lane);
        let peer_may_seal = self.is_holding() && self.our_flags().contains(Flags::DRAINED);
        let parting = (has_sealed || peer_may_seal).then(|| self.part(true));
        if has_sealed {
            self.recall();
        }
        if has_sealed && parting == Some(Parting::Marked) {
            let consumed = self.lane.as_mut().map_or(0, |lane| lane.unread().0);
            self.add_marker(reason, consumed, false);
        }
        self.set_sending(Sending::Tcp);
        self.say_left(reason);
        self.rest(kernel.now(), reason);
        if let (Some(Parting::Quiet { peer_resends_from }), Some(exchange)) = (parting, &mut self.exchange) {
            exchange.quiet_from = Some(peer_resends_from);
            self.resume_quietly(kernel);
        }
    }

    /// After a quiet parting, TCP brings payload as soon as the peer's seal has been read.
    pub(super) fn resume_quietly(&mut self, kernel: &mut dyn Kernel) {
        let offset = self.exchange.as_ref().and_then(|exchange| exchange.quiet_from);
        if let (Some(offset), Receiving::Lane) = (offset, self.receiving) {
            self.resume_at(kernel, offset);
        }
    }

    /// Whether a send may count on room that poll has shown it. One that has only made an offer so far has used none.
    fn may_have_shown_room(&mut self) -> bool {
        (self.is_live() && self.loans.offer != Offer::None) || self.has_own_room()
    }

    /// Whether the peer is on the lane, knows that it leads here, and has shown no trouble.
    pub(super) fn is_sound(&mut self) -> bool {
        !self.peer_flags().intersects(TROUBLE)
            && self.refresh_live_lane().is_some_and(|peer| peer.contains(Flags::LIVE))
    }

    /// Settles how the lane is left.
    pub(super) fn part(&mut self, prefers_quiet: bool) -> Parting {
        let is_switching = self.may_leave_switch_alone() && !self.peer_flags().intersects(TROUBLE);
        let prefers_quiet = prefers_quiet && (is_switching || self.is_sound());
        match (&mut self.lane, self.exchange.as_ref().and_then(|exchange| exchange.quiet_from)) {
            (Some(lane), _) => lane.part(prefers_quiet),
            (None, Some(peer_resends_from)) => Parting::Quiet { peer_resends_from },
            (None, None) => Parting::Marked,
        }
    }

    /// The peer has parted quietly, and may not have given its reason yet.
    pub(super) fn follow_peer(&mut self, kernel: &mut dyn Kernel) {
        self.update_peer_status();
        let reason = self.exchange.as_ref().and_then(|exchange| exchange.theirs.reason);
        self.peers_reason = reason;
        self.give_up(kernel, reason.unwrap_or(Reason::LinkDown));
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
        } else if self.lacks_required_lane() && self.sending == Sending::Holding && !reason.is_lasting() {
            self.say_left(reason);
            self.rest(kernel.now(), reason);
        } else {
            // A lane that was sound when the peer left it, and has failed since, may have ended with its process.
            let may_be_dead = reason != Reason::LinkDown
                && self.is_live()
                && self.lane.as_mut().is_some_and(|lane| lane.has_failed());
            self.peers_reason = Some(reason);
            self.give_up(kernel, reason);
            if may_be_dead && !self.has_parted_quietly() {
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
            self.rest(kernel.now(), reason);
        } else {
            self.abort(kernel, reason);
        }
    }

    /// Resets the connection. The program gets ECONNRESET, so no loss is silent.
    pub(super) fn abort(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.end_offer();
        // A peer that has written a marker expects a reset, and would take this one for a clean end.
        self.say_left(reason);
        self.lane = None;
        self.leftover.clear();
        self.reason = Some(reason);
        self.end_with(kernel, Some(Errno::CONNRESET));
    }

    /// Puts what the peer has not consumed in front of the spool.
    pub(super) fn recall(&mut self) {
        self.end_offer();
        let Some(exchange) = &mut self.exchange else { return };
        exchange.recalled = 0..0;
        let Some(lane) = &mut self.lane else { return };
        let (most, before) = (lane.recallable(), self.spool.bytes.len());
        let mut offset = 0;
        self.errors.lacks_memory |= !self.spool.bytes.put_first(most, |bytes| offset = lane.recall(bytes));
        let count = self.spool.bytes.len() - before;
        exchange.recalled = offset..offset + count as u64;
        self.totals.sent.shift_to_tcp(count);
    }

    /// Puts a marker in front of what has been recalled.
    pub(super) fn add_marker(&mut self, reason: Reason, consumed: u64, is_final: bool) {
        let Some(exchange) = &self.exchange else { return };
        let marker = Record::Marker { offset: exchange.recalled.start, reason, consumed: consumed as u32, is_final };
        self.errors.lacks_memory |= !self.spool.bytes.put_record_first(marker.encode(&exchange.ours.nonce));
    }

    /// While accepted bytes may exist only in this process, its death must show as a reset, and not as a clean end. A
    /// peer that has left with notice expects no marker, and could not tell otherwise.
    pub(super) fn guard(&mut self, kernel: &mut dyn Kernel) {
        let is_needed = !self.spool.is_empty() || self.gives_notice();
        if std::mem::replace(&mut self.spool.is_guarded, is_needed) != is_needed {
            kernel.set_abortive(is_needed);
        }
    }

    /// Gives the kernel what the spool holds, and then any FIN that is owed.
    pub(super) fn flush(&mut self, kernel: &mut dyn Kernel) {
        if std::mem::take(&mut self.errors.lacks_memory) {
            self.abort(kernel, Reason::NoResources);
        }
        self.spool.withheld = self.withheld_answer();
        if self.spool.withheld.is_some() {
            return;
        }
        if self.sending == Sending::Tcp && !self.spool.is_empty() {
            self.guard(kernel);
            self.write_spool(kernel);
            if !self.spool.is_empty() && self.ending.may_enlarge_buffer() {
                kernel.enlarge();
                self.write_spool(kernel);
            }
            kernel.push();
        }
        self.guard(kernel);
        if self.sending == Sending::Tcp && self.spool.is_empty() && self.fin == Fin::Owed {
            let _ = kernel.shutdown(libc::SHUT_WR);
            self.fin = Fin::Sent;
            self.revise();
        }
        if self.spool.owes_room && self.sending == Sending::Tcp && self.spool.is_empty() && kernel.has(Events::OUT) {
            self.owe_no_room();
        }
    }

    fn write_spool(&mut self, kernel: &mut dyn Kernel) {
        while !self.spool.is_empty() {
            match kernel.send(&mut Source::new(self.spool.bytes.as_slice()), 0) {
                Ok(count) => {
                    self.tcp.written += count as u64;
                    self.spool.bytes.pop(count);
                }
                Err(Errno::AGAIN) => return,
                Err(error) => {
                    self.latch(error);
                    self.discard_spool();
                }
            }
        }
        self.revise();
    }

    /// Recalled bytes that never reach TCP count for the lane again.
    pub(super) fn discard_spool(&mut self) {
        let recalled = self.exchange.as_ref().map_or(0, |exchange| exchange.recalled.end - exchange.recalled.start);
        self.totals.sent.shift_to_lane(self.spool.bytes.len().min(recalled as usize));
        self.spool.bytes.clear();
    }

    /// Acts on the peer's status, and on the lane's own faults.
    pub(super) fn heed_peer(&mut self, kernel: &mut dyn Kernel) {
        self.update_peer_status();
        let Some(exchange) = &self.exchange else { return };
        let (flags, reason) = (exchange.theirs.flags, exchange.theirs.reason.unwrap_or(Reason::LinkDown));
        if !flags.intersects(TROUBLE) {
            return;
        }
        let proven = self.receiving == Receiving::Lane;
        if flags.contains(Flags::BROKEN) && proven {
            return self.abort(kernel, Reason::BadPeer);
        }
        if flags & (Flags::CLOSED | Flags::LEFT) == Flags::CLOSED && proven {
            return self.peer_gone(kernel, None);
        }
        if self.receiving == Receiving::Expecting
            && flags & (Flags::LEFT | Flags::SEALED) == Flags::LEFT
            && exchange.ours.flags.contains(Flags::DRAINED)
        {
            self.expect_no_seal();
        }
        let failed = flags.intersects(Flags::DOWN | Flags::BROKEN);
        // An end that has said CLOSED only waits for that to arrive.
        let has_closed = self.our_flags().contains(Flags::CLOSED) && self.is_live();
        let may_arrive = |lane: &mut Box<dyn Lane>| !failed || (flags.contains(Flags::LIVE) && lane.confirm());
        if self.lane.is_some() && !(has_closed && self.lane.as_mut().is_some_and(may_arrive)) {
            self.leave_once(kernel, reason);
            if failed {
                self.drop_lane();
            }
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
        let (Some(mut lane), Some(exchange)) = (self.lane.take(), &mut self.exchange) else { return };
        if matches!(self.receiving, Receiving::Expecting | Receiving::Lane)
            && exchange.ours.flags.contains(Flags::DRAINED)
        {
            let (consumed, count) = lane.unread();
            let mut bytes = Vec::new();
            self.errors.lacks_memory |= !make_room(&mut bytes, count);
            bytes.resize(count.min(bytes.capacity()), 0);
            let count = lane.read(&mut Sink::new(&mut bytes), true);
            bytes.truncate(count);
            exchange.received = consumed + count as u64;
            self.leftover = bytes.into();
        }
        self.stall = StallCheck::default();
        self.revise();
    }

    /// Drops a lane that neither direction uses, once the peer no longer needs our status.
    pub(super) fn retire_lane(&mut self) {
        let flags = self.our_flags();
        let unused = flags.contains(Flags::LEFT) && !matches!(self.receiving, Receiving::Expecting | Receiving::Lane);
        if unused && self.lane.as_mut().is_some_and(|lane| flags.contains(Flags::SEALED) || lane.confirm()) {
            self.drop_lane();
        }
    }

    /// The peer has closed its socket, or died, without a marker.
    pub(super) fn peer_gone(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        let has_resent = self.sending == Sending::Tcp;
        let had_left = has_resent || self.is_parting();
        self.update_peer_status();
        let had_room = self.may_have_shown_room();
        if !had_left {
            self.recall();
        }
        let has_failed = self.lane.as_mut().is_none_or(|lane| lane.refresh().contains(Flags::DOWN));
        self.drop_lane();
        let Some(exchange) = &self.exchange else { return };
        let flags = exchange.theirs.flags;
        let immediate = exchange.traits.kind.is_immediate;
        // Our own marker draws a reset from a closed socket, so after one a reset says nothing.
        let error = error.or(self.errors.pending.take()).filter(|&error| !has_resent || error != Errno::CONNRESET);
        let died_whole = immediate && flags & (Flags::LIVE | Flags::LEFT | Flags::CLOSED) == Flags::LIVE;
        let error = match error.filter(|&error| error != Errno::PIPE) {
            _ if self.is_closing() => None,
            // A reset after a FIN fails only sends.
            _ if flags.contains(Flags::ENDED | Flags::RESET) && self.fin == Fin::Open => Some(Errno::PIPE),
            _ if flags.contains(Flags::ENDED) => None,
            None if died_whole && exchange.recalled.is_empty() => None,
            error => Some(error.unwrap_or(Errno::CONNRESET)),
        };
        if flags.contains(Flags::LIVE) {
            self.totals.best = Some(exchange.traits.kind);
            self.reason = self.reason.filter(|&reason| had_left && reason != Reason::LinkDown);
        }
        // Only bytes that the peer surely never read may draw a reset. Its close can overtake the news of a transfer.
        let has_count = immediate || !has_failed || flags.contains(Flags::CLOSED);
        let is_sure = !had_left && has_count && !matches!(self.loans.offer, Offer::Over(1..));
        self.errors.hides_reset = error.is_none() && !is_sure;
        // On TCP, a FIN each way would have ended the connection before the peer left its bytes unread.
        let had_ended = self.fin != Fin::Open && flags.contains(Flags::ENDED) && !self.is_closing();
        let was_over = had_ended && flags & (Flags::CLOSED | Flags::RESET) != Flags::CLOSED;
        if was_over {
            kernel.reset();
        }
        if self.errors.hides_reset || self.is_closing() || was_over {
            self.discard_spool();
        }
        self.end_with(kernel, error);
        // The recalled bytes may fill the kernel's buffer until their reset comes.
        self.spool.owes_room = had_room && !self.spool.is_empty();
    }

    /// Nothing more will arrive. Without an error, what the peer never read goes to the kernel, and draws its reset.
    pub(super) fn end_with(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        if error.is_some() {
            self.discard_spool();
            kernel.reset();
        }
        self.errors.pending = error.filter(|_| !self.errors.has_shown_reset);
        self.spool.owes_room = false;
        self.end_search();
        self.stall = StallCheck::default();
        if let Some(exchange) = &mut self.exchange {
            exchange.ours.flags |= Flags::LEFT;
        }
        self.sending = Sending::Tcp;
        self.receiving = Receiving::Ended;
        self.revise();
    }
}
