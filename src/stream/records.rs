//! What TCP brings at the end of a lane, before it brings new payload: a marker, and bytes that the lane has had.

use super::close::Ending;
use super::switch::Step;
use super::{Kernel, Receiving, Stream, TROUBLE};
use crate::sys::Errno;
use crate::sys::buffers::{SMALL_DISCARD, Sink};
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason, Record};

impl Stream {
    /// Reads what TCP brings while it carries no payload for the program.
    pub(super) fn read_records(&mut self, kernel: &mut dyn Kernel) {
        if self.receiving == Receiving::Expecting {
            self.read_seal(kernel);
        }
        match self.receiving {
            Receiving::Lane if self.needs_markers() => self.read_marker(kernel),
            Receiving::Lane => self.follow_sender(kernel),
            _ => {}
        }
        self.skip_repeats(kernel);
        if self.receiving == Receiving::Skipping(0) {
            self.leave_reading_to_kernel(kernel);
        }
    }

    fn skip_repeats(&mut self, kernel: &mut dyn Kernel) {
        while let Receiving::Skipping(count @ 1..) = self.receiving {
            match kernel.receive(&mut Sink::discard(SMALL_DISCARD.min(count as usize)), 0) {
                Ok(skipped @ 1..) => {
                    self.tcp.read += skipped as u64;
                    self.set_receiving(Receiving::Skipping(count - skipped as u64));
                }
                Err(Errno::AGAIN) => break,
                // The peer has died before it could resend them all. Unless its kernel says otherwise, the leftover has the rest.
                end => {
                    end.err().into_iter().for_each(|error| self.latch(error));
                    self.set_receiving(Receiving::Tcp);
                }
            }
        }
    }

    /// Drops the leftover once the kernel has its repeat, since other holders need the bytes there. Dropping it sooner
    /// would take back what poll and FIONREAD have told the program.
    fn leave_reading_to_kernel(&mut self, kernel: &mut dyn Kernel) {
        let len = self.leftover.len() as u64;
        if len == 0 {
            return self.set_receiving(Receiving::Tcp);
        }
        let mut repeated = kernel.arrived().saturating_sub(self.tcp.read);
        let is_cut_off = kernel.has(Events::RDHUP);
        let needed = match self.ending {
            // A FIN counts as a byte.
            _ if is_cut_off => len + 1,
            // The kernel may have no room for it all, and nobody reads meanwhile.
            Ending::Releasing(..) => 1,
            _ => len,
        };
        if is_cut_off {
            repeated = kernel.arrived().saturating_sub(self.tcp.read);
        }
        if repeated >= needed {
            self.expect_payload();
        } else if is_cut_off {
            self.set_receiving(Receiving::Skipping(len));
            self.skip_repeats(kernel);
            self.set_receiving(Receiving::Tcp);
        }
    }

    /// Goes on by TCP once the peer's bytes no longer come by an immediate lane.
    fn follow_sender(&mut self, kernel: &mut dyn Kernel) {
        if let Some(lane) = &mut self.lane {
            // The peer says that it leaves before it writes, so only this order tells its bytes from others'.
            let input = kernel.poll(Events::IN | Events::RDHUP);
            let is_cut_off = !input.is_empty() && (input != Events::IN || lane.has_failed());
            let is_empty = lane.unread().1 == 0;
            self.update_peer_status();
            let Some(exchange) = &mut self.exchange else { return };
            let flags = exchange.theirs.flags;
            if flags.intersects(TROUBLE) {
                return;
            } else if flags.contains(Flags::HALF_CLOSED) {
                self.note_last_of_lane();
                self.reason.get_or_insert(Reason::HalfClosed);
                self.keep_unread();
            } else if is_cut_off {
                exchange.theirs.flags |= Flags::DOWN;
                return;
            } else if input.is_empty() {
                // A write that crosses this end's leaving is sent again before its call returns.
                return if is_empty && self.step == Step::Off {
                    self.set_receiving(Receiving::Tcp)
                };
            } else if flags.contains(Flags::SHARED) {
                // Another holder may have noticed the peer's death before its bell has hung up.
                return self.leave_once(kernel, Reason::UntrackedIo);
            } else {
                return self.abort(kernel, Reason::BadPeer);
            }
        }
        match self.exchange.as_ref().and_then(|exchange| exchange.resends_from) {
            Some(offset) => self.resume_at(kernel, offset),
            None => self.set_receiving(Receiving::Tcp),
        }
    }

    fn read_marker(&mut self, kernel: &mut dyn Kernel) {
        let mut bytes = [0; Record::LEN];
        while let Some(exchange) = &mut self.exchange {
            let count = match kernel.receive(&mut Sink::new(&mut bytes[exchange.record.len()..]), 0) {
                Ok(count @ 1..) => count,
                Err(Errno::AGAIN) => return,
                end => return self.end_without_marker(kernel, end.err()),
            };
            self.tcp.read += count as u64;
            exchange.record.extend_from_slice(&bytes[exchange.record.len()..][..count]);
            let whole = <&[u8; Record::LEN]>::try_from(exchange.record.as_slice()).ok();
            match whole.map(|whole| Record::decode(whole, &exchange.theirs.nonce)) {
                Some(Some(Record::Marker { offset, reason, consumed, is_final })) => {
                    self.leave_once(kernel, reason);
                    let repeated = self.repeated_up_to(consumed);
                    self.totals.sent.shift_to_lane(repeated.unwrap_or(0));
                    self.answer_marker(kernel, is_final, repeated);
                    return self.resume_after_marker(kernel, offset);
                }
                None if Record::may_start_with(&exchange.record, &exchange.theirs.nonce) => {}
                _ => return self.abort(kernel, Reason::BadPeer),
            }
        }
    }

    /// The peer has died, or has reset the connection. Its kernel gives a clean end only if all its bytes have arrived.
    fn end_without_marker(&mut self, kernel: &mut dyn Kernel, error: Option<Errno>) {
        if self.step != Step::Off {
            self.spool.owes_room = false;
            self.note_last_of_lane();
        }
        self.drop_lane();
        if self.peer_flags().contains(Flags::LIVE) {
            self.totals.best = self.totals.latest;
            self.reason = self.reason.filter(|&reason| reason != Reason::LinkDown).or(Some(Reason::Closed));
        }
        let error = error.or(self.errors.pending.take()).filter(|&error| error != Errno::PIPE);
        self.end_with(kernel, error);
    }

    /// How many of the recalled bytes the peer had read from the lane. There can be some, since credit lags.
    fn repeated_up_to(&self, consumed: u32) -> Option<usize> {
        let recalled = &self.exchange.as_ref()?.recalled;
        let repeated = consumed.wrapping_sub(recalled.start as u32);
        (u64::from(repeated) <= recalled.end - recalled.start).then_some(repeated as usize)
    }

    pub(super) fn resume_after_marker(&mut self, kernel: &mut dyn Kernel, offset: u64) {
        // Without our seal the peer has put nothing on the lane. It still needs that, to hear that no seal is coming.
        if self.our_flags() & (Flags::SEALED | Flags::LEFT) != Flags::LEFT {
            self.drop_lane();
        }
        self.resume_at(kernel, offset);
    }

    /// The peer's bytes go on by TCP from this lane offset.
    fn resume_at(&mut self, kernel: &mut dyn Kernel, offset: u64) {
        let Some(exchange) = self.exchange.as_ref().filter(|_| self.receiving == Receiving::Lane) else { return };
        let consumed = exchange.received - self.leftover.len() as u64;
        match consumed.checked_sub(offset) {
            Some(repeated) => self.set_receiving(Receiving::Skipping(repeated)),
            None => self.abort(kernel, Reason::BadPeer),
        }
    }
}
