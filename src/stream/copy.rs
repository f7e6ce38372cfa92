//! Sends and receives that copy. None blocks: each gives EAGAIN instead.

use super::close::Ending;
use super::loans::Offer;
use super::{Fin, Kernel, RECEIVE_TROUBLE, Receiving, Sending, Stream, Successor, TROUBLE};
use crate::lane::{ShortRead, ShortWrite};
use crate::sys::buffers::{Piece, Readable, Sink, Source, Writable};
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::{Flags, Reason};

const SMALLEST_LIMIT: usize = 64 << 10;

impl Stream {
    /// Takes in the peer's news. Gives its flags, if the lane is in use and all is well with it.
    #[inline]
    pub(super) fn refresh_live_lane(&mut self) -> Option<Flags> {
        let lane = self.lane.as_mut().filter(|_| self.sending == Sending::Lane)?;
        Some(lane.refresh()).filter(|flags| !flags.intersects(TROUBLE))
    }

    /// Brings the state up to date for a call that is off the fast path.
    #[cold]
    pub(super) fn catch_up(&mut self, kernel: &mut dyn Kernel) {
        self.engage(kernel);
        if !self.is_off_lane() {
            self.advance(kernel);
        }
    }

    /// Sends all of a short message in the fewest steps, or does nothing. If it was the lane's last, call
    /// [`Stream::advance`] before the program hears of it.
    #[inline]
    pub fn send_short(&mut self, message: Piece<Readable>) -> ShortWrite {
        let lane = self.lane.as_mut().filter(|_| self.sending == Sending::Lane && self.fin == Fin::Open);
        let write = lane.map_or(ShortWrite::NotTried, |lane| lane.write_short(message, TROUBLE));
        self.totals.sent.bcopy += if write == ShortWrite::NotTried { 0 } else { message.size() as u64 };
        write
    }

    /// Receives a few bytes in the fewest steps, or none. If they were the lane's last, as for [`Stream::send_short`].
    #[inline]
    pub fn receive_short(&mut self, into: Piece<Writable>) -> ShortRead {
        let lane = self.lane.as_mut().filter(|_| self.receiving == Receiving::Lane);
        let read = lane.map(|lane| lane.read_short(into, RECEIVE_TROUBLE)).unwrap_or_default();
        self.totals.received.bcopy += read.count as u64;
        read
    }

    /// Whether a receive would surely have to wait for the lane.
    #[inline]
    pub fn is_silent(&mut self) -> bool {
        let is_reading = self.receiving == Receiving::Lane && !self.is_read_shut();
        self.lane.as_mut().is_some_and(|lane| is_reading && lane.is_silent(RECEIVE_TROUBLE))
    }

    /// The program has set its send buffer to `limit`, and wants to feel back-pressure that early.
    pub fn limit_sending(&mut self, limit: usize) {
        self.spool.send_limit = limit.max(SMALLEST_LIMIT);
        self.spool.limit = self.spool.limit.min(self.spool.send_limit);
        if let Some(lane) = &mut self.lane {
            lane.limit(self.spool.send_limit);
        }
        self.revise();
    }

    /// Takes what there is room for. `flags` matter only to the kernel.
    #[inline]
    pub(super) fn send(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize> {
        if self.refresh_live_lane().is_some() && self.fin == Fin::Open {
            self.send_on_lane(kernel, from)
        } else {
            self.send_otherwise(kernel, from, flags)
        }
    }

    #[inline]
    fn send_on_lane(&mut self, kernel: &mut dyn Kernel, from: &mut Source) -> Result<usize> {
        let (Some(lane), Some(exchange), Offer::None) = (&mut self.lane, &self.exchange, self.loans.offer) else {
            return self.refuse(0, from);
        };
        let count = lane.write(from);
        self.totals.sent.bcopy += count as u64;
        if !exchange.traits.kind.is_immediate {
            self.watch_backlog(kernel);
            self.start_link_check(kernel);
        } else if lane.refresh().contains(Flags::LEFT) || lane.is_over_budget() {
            // A peer that has left may have taken its last look at the ring before these bytes were there.
            self.advance(kernel);
        }
        if from.remaining() != 0 && !from.has_faulted() && self.sending == Sending::Lane {
            self.note_full_ring(kernel);
        }
        self.refuse(count, from)
    }

    /// The result of a send that took `count` bytes, and left the rest of `from`.
    #[inline]
    fn refuse(&mut self, count: usize, from: &Source) -> Result<usize> {
        if from.has_faulted() && count == 0 {
            return Err(Errno::FAULT);
        } else if from.has_faulted() || from.remaining() == 0 {
            return Ok(count);
        }
        self.note_refusal();
        if count == 0 { Err(Errno::AGAIN) } else { Ok(count) }
    }

    fn send_otherwise(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize> {
        self.catch_up(kernel);
        if self.lacks_required_lane()
            && self.reason == Some(Reason::HalfClosed)
            && kernel.poll(Events::empty()).is_empty()
        {
            self.abort(kernel, Reason::HalfClosed);
            self.advance(kernel);
        }
        if let Some(error) = self.take_error() {
            return Err(error);
        }
        let count = match self.sending {
            _ if self.fin != Fin::Open => return Err(Errno::PIPE),
            _ if self.is_too_early() => 0,
            Sending::Lane => return self.send_on_lane(kernel, from),
            Sending::Paused => 0,
            Sending::Tcp if self.spool.is_empty() => match self.send_by_tcp(kernel, from, flags) {
                Err(Errno::AGAIN) if self.spool.owes_room => {
                    if self.step.is_switching() {
                        self.give_up(kernel, Reason::NotDrained);
                    }
                    self.send_to_spool(from)
                }
                sent => {
                    self.note_send_in_switch(from.remaining() != 0 && !from.has_faulted());
                    return sent;
                }
            },
            Sending::Tcp | Sending::Holding | Sending::Parting(_) => self.send_to_spool(from),
        };
        self.totals.sent.tcp += count as u64;
        if count != 0 {
            self.advance(kernel);
        }
        self.refuse(count, from)
    }

    fn send_by_tcp(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize> {
        let sent = kernel.send(from, flags);
        if sent == Err(Errno::CONNRESET) && self.receiving == Receiving::Lane && self.needs_markers() {
            // Our own marker may have drawn it just now. That is settled where records are read.
            self.latch(Errno::CONNRESET);
            return self.send_otherwise(kernel, from, flags);
        }
        if from.remaining() != 0 {
            self.note_refusal();
        }
        let count = sent.map_err(|error| self.show(error))?;
        self.tcp.written += count as u64;
        self.totals.sent.tcp += count as u64;
        if count != 0 {
            self.owe_no_room();
        }
        self.note_traffic(kernel, count);
        Ok(count)
    }

    fn send_to_spool(&mut self, from: &mut Source) -> usize {
        let held = if self.is_holding() { self.spool.room() } else { self.room_while_parting() };
        let room = if self.spool.owes_room { held.max(self.promised_room()) } else { held };
        let count = self.spool.bytes.push(from, room);
        if count != 0 {
            self.owe_no_room();
        }
        count
    }

    pub(super) fn owe_no_room(&mut self) {
        if std::mem::take(&mut self.spool.owes_room) {
            self.revise();
        }
    }

    /// Gives what has arrived, or 0 at the end of the stream. Of `flags`, only MSG_PEEK counts.
    #[inline]
    pub(super) fn receive(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, flags: i32) -> Result<usize> {
        let peek = flags & libc::MSG_PEEK != 0;
        if !self.is_reading_lane() {
            return self.receive_otherwise(kernel, into, peek);
        }
        let received = self.receive_from_lane(into, peek);
        if self.is_over_budget() || (received.is_ok() && !self.needs_markers() && !self.is_reading_lane()) {
            // A peer that has left meanwhile may send these bytes again.
            self.advance(kernel);
        }
        received
    }

    /// Takes in the peer's news. Returns whether its bytes come by the lane, and all is well with that.
    #[inline]
    pub(super) fn is_reading_lane(&mut self) -> bool {
        let is_on = self.receiving == Receiving::Lane && self.is_live();
        self.lane.as_mut().is_some_and(|lane| is_on && !lane.refresh().intersects(RECEIVE_TROUBLE))
    }

    #[inline]
    fn receive_from_lane(&mut self, into: &mut Sink, peek: bool) -> Result<usize> {
        if let Some(lane) = &mut self.lane {
            if into.remaining() == 0 {
                if lane.unread().1 != 0 {
                    return Ok(0);
                }
            } else if let count @ 1.. = lane.read(into, peek) {
                self.totals.received.bcopy += if peek { 0 } else { count as u64 };
                return Ok(count);
            } else if into.has_faulted() {
                return Err(Errno::FAULT);
            } else if lane.zcopy().is_some_and(|zcopy| zcopy.is_offered()) {
                return Err(Errno::AGAIN);
            }
        }
        if self.is_read_shut() { Ok(0) } else { Err(Errno::AGAIN) }
    }

    fn receive_otherwise(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, peek: bool) -> Result<usize> {
        self.catch_up(kernel);
        if self.has_leftover() {
            let count = self.leftover.peek(into);
            if into.has_faulted() {
                return Err(Errno::FAULT);
            } else if !peek {
                self.consume_leftover(kernel, count);
            }
            return Ok(count);
        }
        match self.receiving {
            Receiving::Lane => {
                let received = self.receive_from_lane(into, peek);
                if received.is_ok() {
                    self.advance(kernel);
                }
                received
            }
            Receiving::Expecting | Receiving::Skipping(_) if self.is_read_shut() => Ok(0),
            Receiving::Expecting | Receiving::Skipping(_) => Err(Errno::AGAIN),
            Receiving::Tcp => match self.receive_by_tcp(kernel, into, if peek { libc::MSG_PEEK } else { 0 }) {
                Ok(count @ 1..) if !peek => {
                    self.tcp.read += count as u64;
                    self.totals.received.tcp += count as u64;
                    self.note_traffic(kernel, count);
                    if self.lane.is_some() {
                        self.advance(kernel);
                    }
                    Ok(count)
                }
                Ok(0) => self.take_error().map_or(Ok(0), Err),
                Err(Errno::AGAIN) if self.is_read_shut() => Ok(0),
                other => other.map_err(|error| self.show(error)),
            },
        }
    }

    fn consume_leftover(&mut self, kernel: &mut dyn Kernel, count: usize) {
        self.leftover.pop(count);
        self.revise();
        if let Receiving::Skipping(repeated) = &mut self.receiving {
            *repeated += count as u64;
            // The sender counts them so.
            self.totals.received.tcp += count as u64;
        } else {
            self.totals.received.bcopy += count as u64;
        }
        self.advance(kernel);
    }

    /// Whether bytes from a lane that is gone come next. They count only once the peer's seal vouches for them. Nor do
    /// they while another holder may read their repeat from the kernel.
    pub(super) fn has_leftover(&self) -> bool {
        let is_given_away = matches!(self.ending, Ending::Releasing(Successor::Other, _));
        match self.receiving {
            Receiving::Expecting => false,
            Receiving::Skipping(_) if is_given_away => false,
            _ => !self.leftover.is_empty(),
        }
    }
}
