//! From a lane back to TCP.
//!
//! A sender keeps every byte until the other program has consumed it. To hand back, it writes a marker on TCP and then
//! those bytes. The receiver drops what its program has had, and answers with its own marker. This needs nothing from
//! the lane, so it works over a dead one.

use super::close::Ending;
use super::stall::StallCheck;
use super::{Fin, Kernel, Receiving, Sending, Start, Stream, TROUBLE};
use crate::sys::Errno;
use crate::sys::buffers::{Sink, Source};
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason, Record};

impl Stream {
    /// Moves the stream to TCP. It has arrived when [`Stream::is_off_lane`].
    pub fn hand_back(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        self.advance(kernel);
        self.engage_if_required(kernel);
        if self.lacks_required_lane() && self.is_holding() {
            self.search.deferred = self.search.deferred.filter(|earlier| earlier.is_lasting()).or(Some(reason));
        } else if reason.is_lasting() || self.search.is_seeking() || self.sending != Sending::Tcp {
            self.give_up(kernel, reason);
        }
        self.advance(kernel);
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

    /// Leaves the lane or the search for one, and sends by TCP from here on.
    pub(super) fn give_up(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.sending == Sending::Sealed && reason != Reason::Unproven {
            // The peer may have used the lane already, so this is a hand-back, which even a required lane allows.
            self.policy.start = Start::Lazy;
        } else if self.lacks_required_lane() && !self.search.is_over() {
            return self.fail_required(kernel, reason);
        }
        self.spool.owes_room = self.has_own_room() && !self.errors.hides_reset;
        if matches!(self.sending, Sending::Sealed | Sending::Lane) {
            self.recall(Some(reason));
        }
        self.set_sending(Sending::Tcp);
        self.say_left(reason);
        self.rest(kernel.now(), reason);
    }

    /// As [`Stream::give_up`], for news from the peer, which may repeat what this end has acted on.
    pub(super) fn leave_once(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if self.our_flags().contains(Flags::LEFT) {
            if reason.is_lasting() && !self.lacks_required_lane() {
                self.rest(kernel.now(), reason);
            }
        } else if self.lacks_required_lane() && self.sending == Sending::Holding && !reason.is_lasting() {
            self.say_left(reason);
            self.rest(kernel.now(), reason);
        } else {
            self.give_up(kernel, reason);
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

    /// Puts what the peer has not consumed in front of the spool, behind a marker if there is a reason for one.
    fn recall(&mut self, marker: Option<Reason>) {
        self.end_offer();
        let Some(exchange) = &mut self.exchange else { return };
        let mut held = Vec::new();
        let offset = self.lane.as_mut().map_or(0, |lane| lane.recall(&mut held));
        exchange.recalled = offset..offset + held.len() as u64;
        let consumed = self.lane.as_mut().map_or(0, |lane| lane.unread().0 as u32);
        self.totals.sent.shift_to_tcp(held.len());
        let marker = marker.map(|reason| Record::Marker { offset, reason, consumed }.encode(&exchange.ours.nonce));
        self.spool.bytes =
            [marker.as_ref().map_or(&[][..], |bytes| bytes), &held, self.spool.bytes.as_slice()].concat().into();
    }

    /// Gives the kernel what the spool holds, and then any FIN that is owed.
    pub(super) fn flush(&mut self, kernel: &mut dyn Kernel) {
        if self.sending == Sending::Tcp && !self.spool.is_empty() {
            self.spool.guard(kernel);
            self.write_spool(kernel);
            if !self.spool.is_empty() && self.ending.may_enlarge_buffer() {
                kernel.enlarge();
                self.write_spool(kernel);
            }
            kernel.push();
        }
        self.spool.guard(kernel);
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
                    self.spool.bytes.clear();
                }
            }
        }
        self.revise();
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
        if self.lane.is_some() && (failed || !self.our_flags().contains(Flags::CLOSED)) {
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
            let mut bytes = vec![0; count];
            let count = lane.read(&mut Sink::new(&mut bytes), true);
            bytes.truncate(count);
            exchange.received = consumed + count as u64;
            self.leftover = bytes.into();
            let is_promised = lane.zcopy().is_some_and(|zcopy| zcopy.take_promise());
            self.loans.promised_after = is_promised.then(|| self.totals.received.total() + count as u64);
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

    /// Reads what TCP brings while it carries no payload for the program.
    pub(super) fn read_records(&mut self, kernel: &mut dyn Kernel) {
        if self.receiving == Receiving::Expecting {
            self.read_seal(kernel);
        }
        if self.receiving == Receiving::Lane {
            self.read_marker(kernel);
        }
        while let Receiving::Skipping(count @ 1..) = self.receiving {
            match kernel.receive(&mut Sink::discard(count as usize), 0) {
                Ok(skipped @ 1..) => {
                    self.tcp.read += skipped as u64;
                    self.set_receiving(Receiving::Skipping(count - skipped as u64));
                }
                Err(Errno::AGAIN) => break,
                end => {
                    self.latch(end.err().unwrap_or(Errno::CONNRESET));
                    self.set_receiving(Receiving::Tcp);
                }
            }
        }
        if self.receiving == Receiving::Skipping(0) {
            self.leave_reading_to_kernel(kernel);
        }
    }

    /// Drops the leftover once the kernel has its repeat, since an escape needs the bytes there. Dropping it sooner
    /// would take back what poll and FIONREAD have told the program.
    fn leave_reading_to_kernel(&mut self, kernel: &mut dyn Kernel) {
        let is_cut_off = kernel.has(Events::RDHUP);
        let (repeated, len) = (kernel.arrived().saturating_sub(self.tcp.read), self.leftover.len() as u64);
        let due = len + u64::from(self.awaits_only_repeats() && !is_cut_off);
        let needed = match self.ending {
            Ending::None => due,
            Ending::Closing(_) | Ending::Abandoned => 0,
            // The kernel may have no room for it all, and nobody reads meanwhile.
            Ending::Releasing(_) | Ending::ReleaseOverdue(_) => due.min(1),
        };
        if repeated >= needed {
            self.leftover.clear();
            self.set_receiving(Receiving::Tcp);
        } else if is_cut_off {
            self.set_receiving(Receiving::Skipping(len));
            self.read_records(kernel);
        }
    }

    fn read_marker(&mut self, kernel: &mut dyn Kernel) {
        let mut bytes = [0; Record::LEN];
        while let Some(exchange) = &mut self.exchange {
            let count = match kernel.receive(&mut Sink::new(&mut bytes[exchange.record.len()..]), 0) {
                Ok(count @ 1..) => count,
                Err(Errno::AGAIN) => return,
                end => return self.peer_gone(kernel, end.err()),
            };
            self.tcp.read += count as u64;
            exchange.record.extend_from_slice(&bytes[exchange.record.len()..][..count]);
            let whole = <&[u8; Record::LEN]>::try_from(exchange.record.as_slice()).ok();
            match whole.map(|whole| Record::decode(whole, &exchange.theirs.nonce)) {
                Some(Some(Record::Marker { offset, reason, consumed })) => {
                    self.resume_at(kernel, offset, reason);
                    return self.correct_counts(consumed);
                }
                None if Record::may_start_with(&exchange.record, &exchange.theirs.nonce) => {}
                // A peer that has heard of our close sends its payload without a marker.
                _ if exchange.ours.flags.contains(Flags::CLOSED) => return self.peer_gone(kernel, None),
                _ => return self.abort(kernel, Reason::BadPeer),
            }
        }
    }

    /// Credit lags, so bytes that the peer had read from the lane may have been recalled, and counted for TCP.
    fn correct_counts(&mut self, consumed: u32) {
        let Some(recalled) = self.exchange.as_ref().map(|exchange| exchange.recalled.clone()) else { return };
        let repeated = u64::from(consumed.wrapping_sub(recalled.start as u32));
        if repeated <= recalled.end - recalled.start {
            self.totals.sent.shift_to_lane(repeated as usize);
        }
    }

    fn resume_at(&mut self, kernel: &mut dyn Kernel, offset: u64, reason: Reason) {
        self.leave_once(kernel, reason);
        self.drop_lane();
        let Some(exchange) = self.exchange.as_ref().filter(|_| self.receiving == Receiving::Lane) else { return };
        let consumed = exchange.received - self.leftover.len() as u64;
        match consumed.checked_sub(offset) {
            Some(repeated) => self.set_receiving(Receiving::Skipping(repeated)),
            None => self.abort(kernel, Reason::BadPeer),
        }
    }

    /// The peer has closed its socket, or died, without a marker.
    fn peer_gone(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        let wrote_marker = self.sending == Sending::Tcp;
        self.update_peer_status();
        if !wrote_marker {
            self.recall(None);
        }
        let has_failed = self.lane.as_mut().is_none_or(|lane| lane.refresh().contains(Flags::DOWN));
        self.drop_lane();
        let Some(exchange) = &self.exchange else { return };
        let flags = exchange.theirs.flags;
        let immediate = exchange.traits.kind.is_immediate;
        // Our own marker draws a reset from a closed socket, so after one a reset says nothing.
        let error = error.or(self.errors.pending.take()).filter(|&error| !wrote_marker || error != Errno::CONNRESET);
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
            self.reason = self.reason.filter(|&reason| wrote_marker && reason != Reason::LinkDown);
        }
        // Only bytes that the peer surely never read may draw a reset.
        let is_sure = !wrote_marker && (immediate || !has_failed);
        self.errors.hides_reset = error.is_none() && !is_sure;
        // On TCP, a FIN each way would have ended the connection before the peer left its bytes unread.
        let had_ended = self.fin != Fin::Open && flags.contains(Flags::ENDED) && !self.is_closing();
        let was_over = had_ended && flags & (Flags::CLOSED | Flags::RESET) != Flags::CLOSED;
        if was_over {
            kernel.reset();
        }
        if self.errors.hides_reset || self.is_closing() || was_over {
            self.spool.bytes.clear();
        }
        self.end_with(kernel, error);
    }

    /// Nothing more will arrive. Without an error, what the peer never read goes to the kernel, and draws its reset.
    fn end_with(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        if error.is_some() {
            self.spool.bytes.clear();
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
