//! What TCP brings at the end of a lane, before it brings new payload: a marker, and bytes that the lane has had.

use super::close::Ending;
use super::{Kernel, Receiving, Stream};
use crate::sys::Errno;
use crate::sys::buffers::{SMALL_DISCARD, Sink};
use crate::sys::poll::Events;
use crate::wire::{Flags, Parting, Reason, Record};

impl Stream {
    /// Reads what TCP brings while it carries no payload for the program.
    pub(super) fn read_records(&mut self, kernel: &mut dyn Kernel) {
        if self.receiving == Receiving::Expecting {
            self.read_seal(kernel);
        }
        if self.receiving == Receiving::Lane {
            self.read_marker(kernel);
        }
        while let Receiving::Skipping(count @ 1..) = self.receiving {
            match kernel.receive(&mut Sink::discard(SMALL_DISCARD.min(count as usize)), 0) {
                Ok(skipped @ 1..) => {
                    self.tcp.read += skipped as u64;
                    self.set_receiving(Receiving::Skipping(count - skipped as u64));
                }
                Err(Errno::AGAIN) => break,
                Ok(0) if self.has_parted_quietly() => return self.end_unrepeated(kernel),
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
        // A FIN counts as a byte, and may have come just now.
        if (is_cut_off || repeated == 1) && self.has_parted_quietly() && len != 0 && !self.is_closing() {
            match kernel.receive(&mut Sink::new(&mut [0]), libc::MSG_PEEK) {
                Ok(0) => return self.end_unrepeated(kernel),
                Ok(_) | Err(Errno::AGAIN) => {}
                Err(error) => return self.end_with(kernel, Some(error)),
            }
        }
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

    pub(super) fn has_parted_quietly(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.quiet_from.is_some())
    }

    /// The peer has died before it could resend. Each send that it had completed is in the leftover.
    fn end_unrepeated(&mut self, kernel: &mut dyn Kernel) {
        let error = self.errors.pending;
        self.end_with(kernel, error);
    }

    fn read_marker(&mut self, kernel: &mut dyn Kernel) {
        if let Some(lane) = self.lane.as_mut().filter(|lane| lane.is_parting_open()) {
            // A peer parts before it writes, so only this order tells its payload from a marker.
            if !kernel.has(Events::IN) {
                return;
            } else if lane.part(false) != Parting::Marked {
                return self.follow_peer(kernel);
            }
        }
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
                Some(Some(Record::Marker { offset, reason, consumed, is_final })) => {
                    self.leave_once(kernel, reason);
                    let repeated = self.repeated_up_to(consumed);
                    self.totals.sent.shift_to_lane(repeated.unwrap_or(0));
                    self.answer_marker(kernel, is_final, repeated);
                    return self.resume_at(kernel, offset);
                }
                None if Record::may_start_with(&exchange.record, &exchange.theirs.nonce) => {}
                // A peer that has heard of our close sends its payload without a marker. Having been read, that would
                // draw no reset from the kernel.
                _ if exchange.ours.flags.contains(Flags::CLOSED) => {
                    self.peer_gone(kernel, None);
                    return kernel.reset();
                }
                _ => return self.abort(kernel, Reason::BadPeer),
            }
        }
    }

    /// How many of the recalled bytes the peer had read from the lane. There can be some, since credit lags.
    fn repeated_up_to(&self, consumed: u32) -> Option<usize> {
        let recalled = &self.exchange.as_ref()?.recalled;
        let repeated = consumed.wrapping_sub(recalled.start as u32);
        (u64::from(repeated) <= recalled.end - recalled.start).then_some(repeated as usize)
    }

    /// The peer's bytes go on by TCP from this lane offset.
    pub(super) fn resume_at(&mut self, kernel: &mut dyn Kernel, offset: u64) {
        // Without our seal the peer has put nothing on the lane. It still needs that, to hear that no seal is coming.
        if self.our_flags() & (Flags::SEALED | Flags::LEFT) != Flags::LEFT {
            self.drop_lane();
        }
        let Some(exchange) = self.exchange.as_ref().filter(|_| self.receiving == Receiving::Lane) else { return };
        let consumed = exchange.received - self.leftover.len() as u64;
        match consumed.checked_sub(offset) {
            Some(repeated) => self.set_receiving(Receiving::Skipping(repeated)),
            None => self.abort(kernel, Reason::BadPeer),
        }
    }
}
