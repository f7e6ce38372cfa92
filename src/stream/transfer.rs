//! The program's sends, receives and shutdowns. None blocks: each gives EAGAIN instead.

use std::mem::MaybeUninit;

use super::offer::Offer;
use super::{Fin, Kernel, Receiving, Sending, Stream, TROUBLE};
use crate::sys::buffers::{Sink, Source};
use crate::sys::{Errno, Result};
use crate::wire::{Flags, Reason};

const SMALLEST_LIMIT: usize = 64 << 10;

impl Stream {
    /// The peer's flags, if the lane is in use and all is well with it.
    #[inline]
    pub(super) fn on_fast_path(&mut self) -> Option<Flags> {
        let lane = self.lane.as_mut().filter(|_| self.sending == Sending::Lane)?;
        Some(lane.refresh()).filter(|flags| !flags.intersects(TROUBLE))
    }

    /// Brings the state up to date for a call that is off the fast path.
    #[cold]
    pub(super) fn catch_up(&mut self, kernel: &mut dyn Kernel) {
        self.engage(kernel);
        if !self.is_clear() {
            self.advance(kernel);
        }
    }

    /// Sends all of a short message in the fewest steps, or does nothing.
    #[inline]
    pub fn send_short(&mut self, message: &[u8]) -> bool {
        let is_free = self.sending == Sending::Lane && self.fin == Fin::Open;
        let is_sent = is_free && self.lane.as_mut().is_some_and(|lane| lane.write_short(message, TROUBLE));
        self.sent.bcopy += if is_sent { message.len() as u64 } else { 0 };
        is_sent
    }

    /// Receives a few bytes in the fewest steps, or none.
    #[inline]
    pub fn receive_short(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        let lane = self.lane.as_mut().filter(|_| self.sending == Sending::Lane);
        let count = lane.map_or(0, |lane| lane.read_short(into, TROUBLE));
        self.received.bcopy += count as u64;
        count
    }

    /// The program has set its send buffer to `limit`, and wants to feel back-pressure that early.
    pub fn limit_sending(&mut self, limit: usize) {
        self.send_limit = limit.max(SMALLEST_LIMIT);
        self.spool_limit = self.spool_limit.min(self.send_limit);
        if let Some(lane) = &mut self.lane {
            lane.limit(self.send_limit);
        }
        self.revise();
    }

    /// Takes what there is room for. `flags` matter only to the kernel.
    #[inline]
    pub fn send(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize> {
        if self.on_fast_path().is_some() && self.fin == Fin::Open {
            self.send_on_lane(kernel, from)
        } else {
            self.send_otherwise(kernel, from, flags)
        }
    }

    #[inline]
    fn send_on_lane(&mut self, kernel: &mut dyn Kernel, from: &mut Source) -> Result<usize> {
        let (Some(lane), Some(link), Offer::None) = (&mut self.lane, &self.link, self.offer) else {
            return self.refuse(0, from);
        };
        if from.is_null() {
            return Err(Errno::FAULT);
        }
        let count = lane.write(from);
        self.sent.bcopy += count as u64;
        if !link.traits.kind.is_immediate {
            if lane.is_backed_up() && !self.watch.backed_up {
                self.advance(kernel);
            }
            self.start_watch(kernel);
        }
        if from.remaining() != 0 {
            self.watch.refused = true;
            self.start_watch(kernel);
        }
        self.refuse(count, from)
    }

    /// The result of a send that took `count` bytes, and left the rest of `from`.
    #[inline]
    fn refuse(&mut self, count: usize, from: &Source) -> Result<usize> {
        if from.remaining() == 0 {
            return Ok(count);
        }
        self.note_refusal();
        if count == 0 { Err(Errno::AGAIN) } else { Ok(count) }
    }

    fn send_otherwise(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize> {
        self.catch_up(kernel);
        if self.lacks_required_lane() && self.reason == Some(Reason::HalfClosed) && kernel.poll(0) == 0 {
            self.abort(kernel, Reason::HalfClosed);
        }
        if let Some(error) = self.take_error() {
            return Err(error);
        }
        let count = match self.sending {
            _ if self.fin != Fin::Open => return Err(Errno::PIPE),
            _ if self.is_too_early() => 0,
            Sending::Lane => return self.send_on_lane(kernel, from),
            Sending::Tcp if self.hides_reset => self.send_to_closed(kernel, from),
            Sending::Tcp if self.spool.is_empty() => match self.send_by_tcp(kernel, from, flags) {
                Err(Errno::AGAIN) if self.owes_room => self.send_to_spool(from)?,
                sent => return sent,
            },
            Sending::Tcp | Sending::Holding | Sending::Sealed => self.send_to_spool(from)?,
        };
        self.sent.tcp += count as u64;
        self.guard_spool(kernel);
        self.refuse(count, from)
    }

    fn send_by_tcp(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize> {
        let sent = kernel.send(from, flags);
        if from.remaining() != 0 {
            self.note_refusal();
        }
        let count = sent.map_err(|error| self.show_from_kernel(error))?;
        self.tcp_written += count as u64;
        self.sent.tcp += count as u64;
        if count != 0 {
            self.owe_no_room();
        }
        self.note_traffic(kernel, count);
        Ok(count)
    }

    fn send_to_spool(&mut self, from: &mut Source) -> Result<usize> {
        let held = if self.is_holding() { self.spool_room() } else { 0 };
        let room = if self.owes_room { held.max(self.promised_room()) } else { held };
        if from.is_null() && room != 0 {
            return Err(Errno::FAULT);
        }
        let count = self.spool.push(from, room);
        if count != 0 {
            self.owe_no_room();
        }
        Ok(count)
    }

    pub(super) fn owe_no_room(&mut self) {
        if std::mem::take(&mut self.owes_room) {
            self.revise();
        }
    }

    /// As on plain TCP, the first send to a closed socket succeeds, and draws the reset.
    fn send_to_closed(&mut self, kernel: &mut dyn Kernel, from: &mut Source) -> usize {
        let count = from.remaining();
        if count != 0 {
            from.advance(count);
            kernel.reset();
            self.hides_reset = false;
            self.revise();
        }
        count
    }

    pub(super) fn spool_room(&self) -> usize {
        self.spool_limit.saturating_sub(self.spool.len())
    }

    /// Gives what has arrived, or 0 at the end of the stream. Of `flags`, only MSG_PEEK counts.
    #[inline]
    pub fn receive(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, flags: i32) -> Result<usize> {
        let peek = flags & libc::MSG_PEEK != 0;
        match self.on_fast_path() {
            Some(peer) => self.receive_from_lane(into, peek, peer),
            None => self.receive_otherwise(kernel, into, peek),
        }
    }

    #[inline]
    fn receive_from_lane(&mut self, into: &mut Sink, peek: bool, peer: Flags) -> Result<usize> {
        if let Some(lane) = &mut self.lane {
            if into.remaining() == 0 || into.is_null() {
                if lane.unread().1 != 0 {
                    return if into.is_null() { Err(Errno::FAULT) } else { Ok(0) };
                }
            } else if let count @ 1.. = lane.read(into, peek) {
                self.received.bcopy += if peek { 0 } else { count as u64 };
                return Ok(count);
            } else if let Some(zcopy) = lane.zcopy().filter(|zcopy| zcopy.is_offered()) {
                let count = zcopy.take(into, peek);
                let copied = if count == 0 { lane.read(into, peek) } else { 0 };
                self.received.zcopy += count as u64;
                self.received.bcopy += if peek { 0 } else { copied as u64 };
                self.revise();
                return if count + copied == 0 { Err(Errno::AGAIN) } else { Ok(count + copied) };
            }
        }
        if peer.contains(Flags::ENDED) || self.is_read_shut() { Ok(0) } else { Err(Errno::AGAIN) }
    }

    fn receive_otherwise(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, peek: bool) -> Result<usize> {
        self.catch_up(kernel);
        if self.has_leftover() {
            if into.is_null() {
                return Err(Errno::FAULT);
            }
            let count = into.fill(self.leftover.as_slice());
            if !peek {
                self.consume_leftover(kernel, count);
            }
            return Ok(count);
        }
        match self.receiving {
            Receiving::Lane => self.receive_from_lane(into, peek, self.peer_flags()),
            Receiving::Expecting | Receiving::Skipping(_) if self.is_read_shut() || self.awaits_only_repeats() => Ok(0),
            Receiving::Expecting | Receiving::Skipping(_) => Err(Errno::AGAIN),
            Receiving::Ended if self.error == Some(Errno::PIPE) => Ok(0),
            Receiving::Ended => self.take_error().map_or(Ok(0), Err),
            Receiving::Tcp => match kernel.receive(into, if peek { libc::MSG_PEEK } else { 0 }) {
                Ok(count @ 1..) if !peek => {
                    self.tcp_read += count as u64;
                    self.received.tcp += count as u64;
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
            self.received.tcp += count as u64;
            self.advance(kernel);
        } else {
            self.received.bcopy += count as u64;
        }
    }

    /// Whether the stream ended on the lane, so that a hand-back brings nothing new.
    pub(super) fn awaits_only_repeats(&self) -> bool {
        matches!(self.receiving, Receiving::Skipping(_)) && self.peer_flags().contains(Flags::ENDED)
    }

    /// Whether bytes from a lane that is gone come next. They count only once the peer's seal vouches for them.
    pub(super) fn has_leftover(&self) -> bool {
        !self.leftover.is_empty() && self.receiving != Receiving::Expecting
    }

    /// The error that the library's own calls took from the kernel, or that a lane's end caused.
    pub fn take_error(&mut self) -> Option<Errno> {
        let error = self.error.take()?;
        self.revise();
        Some(self.show(error))
    }

    /// Takes back an error that a call could not report, since it had moved bytes already.
    pub fn keep_error(&mut self, error: Errno) {
        // EPIPE comes again by itself, and the others are about the call, not the connection.
        if !matches!(error, Errno::PIPE | Errno::AGAIN | Errno::INTR | Errno::FAULT | Errno::BADF) {
            self.has_shown_reset &= error != Errno::CONNRESET;
            self.error = Some(error);
            self.revise();
        }
    }

    /// Whether the peer's close came by the lane, so that the kernel may not have heard of it.
    pub fn has_ended(&self) -> bool {
        self.receiving == Receiving::Ended
    }

    /// Whether an error that the kernel socket has may be the library's own doing.
    pub fn hides_reset(&self) -> bool {
        self.hides_reset
    }

    /// The peer's FIN follows its close on the lane, and our bytes may draw a reset first. After a FIN that is EPIPE.
    pub fn show_from_kernel(&mut self, error: Errno) -> Errno {
        self.show(if self.has_ended() && error == Errno::CONNRESET { Errno::PIPE } else { error })
    }

    fn show(&mut self, error: Errno) -> Errno {
        self.has_shown_reset |= error == Errno::CONNRESET;
        error
    }

    pub fn shutdown(&mut self, kernel: &mut dyn Kernel, how: i32) -> Result<()> {
        let (reading, writing) = match how {
            libc::SHUT_RD => (true, false),
            libc::SHUT_WR => (false, true),
            libc::SHUT_RDWR => (true, true),
            _ => return Err(Errno::INVAL),
        };
        if !self.is_clear() {
            self.advance(kernel);
        }
        if self.is_clear() {
            kernel.shutdown(how).or_else(|error| if self.hides_reset { Ok(()) } else { Err(error) })?;
            self.fin = if writing { Fin::Sent } else { self.fin };
            self.read_fin = if reading { Fin::Sent } else { self.read_fin };
            self.give_up(kernel, Reason::HalfClosed);
        } else {
            // The kernel must not know yet: it would report an end of stream where a record is still to come.
            if reading && self.read_fin == Fin::Open {
                self.read_fin = Fin::Owed;
            }
            if writing && self.fin == Fin::Open {
                self.fin = Fin::Owed;
                if self.is_live() {
                    self.end_offer();
                    self.publish(Flags::ENDED);
                    self.start_watch(kernel);
                }
            }
            self.advance(kernel);
        }
        self.note_wake();
        Ok(())
    }

    /// Tells the kernel of a SHUT_RD, once no record can come.
    pub(super) fn shut_reading(&mut self, kernel: &mut dyn Kernel) {
        if self.read_fin == Fin::Owed && self.is_clear() {
            let _ = kernel.shutdown(libc::SHUT_RD);
            self.read_fin = Fin::Sent;
            self.give_up(kernel, Reason::HalfClosed);
        }
    }

    /// FIONREAD: the bytes that the library holds, and whether those in the kernel are the program's too.
    pub fn unread(&mut self, kernel: &mut dyn Kernel) -> (usize, bool) {
        if self.on_fast_path().is_none() {
            self.catch_up(kernel);
        }
        let on_lane =
            self.lane.as_mut().filter(|_| self.receiving == Receiving::Lane).map_or(0, |lane| lane.unread().1);
        (on_lane + if self.has_leftover() { self.leftover.len() } else { 0 }, self.receiving == Receiving::Tcp)
    }

    /// SIOCOUTQ: as [`Stream::unread`]. Bytes in the peer's ring count as acknowledged.
    pub fn unsent(&self) -> (usize, bool) {
        (self.spool.len(), matches!(self.sending, Sending::Tcp | Sending::Holding))
    }
}
