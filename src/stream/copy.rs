//! Sends and receives that copy. None blocks: each says what to wait for instead.

use super::loans::Offer;
use super::{Attempt, Fin, Kernel, RECEIVE_TROUBLE, Receiving, Sending, Stop, Stream, TROUBLE, Tracked};
use crate::lane::{Lane, ShortRead, ShortWrite};
use crate::sys::Errno;
use crate::sys::buffers::{Piece, Readable, Sink, Source, Writable};
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason};

/// The short cuts. They change no state, so nobody need hear of them.
impl Tracked {
    /// Sends all of a short message in the fewest steps, or does nothing. If it was the lane's last, call
    /// [`Stream::advance`] before the program hears of it.
    #[inline]
    pub fn send_short(&mut self, message: Piece<Readable>) -> ShortWrite {
        let Stream { session, output, accounts, loans, .. } = &mut self.stream;
        // Another thread's offer comes before all that is written after it.
        let is_free = output.path == Sending::Lane && output.fin == Fin::Open && loans.offer == Offer::None;
        let lane = session.lane.as_mut().filter(|_| is_free);
        let write = lane.map_or(ShortWrite::NotTried, |lane| lane.write_short(message, TROUBLE));
        if write != ShortWrite::NotTried {
            accounts.sent.bcopy += message.size() as u64;
            accounts.calls_on_lanes += 1;
        }
        write
    }

    /// Receives a few bytes in the fewest steps, or none. If they were the lane's last, as for [`Tracked::send_short`].
    #[inline(always)]
    pub fn receive_short(&mut self, into: Piece<Writable>) -> ShortRead {
        let Stream { session, input, accounts, .. } = &mut self.stream;
        let lane = session.lane.as_mut().filter(|_| input.path == Receiving::Lane);
        let read = lane.map(|lane| lane.read_short(into, RECEIVE_TROUBLE)).unwrap_or_default();
        if read.count == 0 {
            return ShortRead::default();
        }
        accounts.received.bcopy += read.count as u64;
        accounts.calls_on_lanes += 1;
        read
    }

    /// Whether a receive would surely have to wait for the lane.
    #[inline]
    pub fn is_silent(&mut self) -> bool {
        let Stream { session, input, .. } = &mut self.stream;
        let is_reading = input.path == Receiving::Lane && !input.is_shut();
        session.lane.as_mut().is_some_and(|lane| is_reading && lane.is_silent(RECEIVE_TROUBLE))
    }

    /// Counts calls that went straight to the kernel, once the stream stays on TCP.
    #[inline]
    pub fn count_direct(&mut self, sent: usize, received: usize) {
        let Stream { tcp, accounts, .. } = &mut self.stream;
        tcp.count_sent(sent, accounts);
        tcp.count_received(received, accounts);
    }
}

impl Stream {
    /// Brings the state up to date for a call that is off the fast path.
    #[cold]
    pub(super) fn catch_up(&mut self, kernel: &mut dyn Kernel) {
        self.engage(kernel);
        if !self.is_off_lane() {
            self.advance(kernel);
        }
    }

    /// Takes what there is room for. `flags` matter only to the kernel.
    #[inline]
    pub(super) fn send(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Attempt<usize> {
        let count = if self.output.refresh_lane(&mut self.session).is_some() && self.output.fin == Fin::Open {
            self.send_on_lane(kernel, from)
        } else {
            self.send_otherwise(kernel, from, flags)?
        };
        if from.has_faulted() && count == 0 {
            Err(Errno::FAULT.into())
        } else if from.has_faulted() || from.remaining() == 0 {
            Ok(count)
        } else {
            self.accounts.note_refusal();
            if count == 0 { Err(Stop::NO_ROOM) } else { Ok(count) }
        }
    }

    /// Moves up to `len` bytes from a pipe straight into the ring, if the lane can do that now.
    pub fn send_from_pipe(&mut self, kernel: &mut dyn Kernel, pipe: Fd, len: usize) -> usize {
        let is_open = self.output.refresh_lane(&mut self.session).is_some() && self.output.fin == Fin::Open;
        if is_open { self.write_lane(kernel, |lane| lane.write_from_pipe(pipe, len)) } else { 0 }
    }

    /// Copies up to `len` of the next bytes straight from the ring to a pipe, if the lane can do that now.
    pub fn peek_into_pipe(&mut self, pipe: Fd, len: usize) -> usize {
        let is_reading = self.is_reading_lane();
        self.session.lane.as_mut().filter(|_| is_reading).map_or(0, |lane| lane.peek_into_pipe(pipe, len))
    }

    /// The program has had `count` bytes by a peek, and a release has since left them to the peer's resend.
    pub fn skip_peeked(&mut self, kernel: &mut dyn Kernel, count: usize) {
        if !matches!(self.input.path, Receiving::Skipping(_)) {
            self.input.path = Receiving::Skipping(0);
        }
        self.input.consume_leftover(count, &mut self.accounts);
        self.advance(kernel);
    }

    #[inline]
    fn send_on_lane(&mut self, kernel: &mut dyn Kernel, from: &mut Source) -> usize {
        let count = self.write_lane(kernel, |lane| lane.write(from));
        if from.remaining() != 0 && !from.has_faulted() && self.loans.offer == Offer::None {
            self.note_full_ring(kernel);
        }
        count
    }

    #[inline]
    fn write_lane(&mut self, kernel: &mut dyn Kernel, write: impl FnOnce(&mut dyn Lane) -> usize) -> usize {
        let needs_markers = self.session.needs_markers();
        let (Some(lane), Offer::None) = (&mut self.session.lane, self.loans.offer) else { return 0 };
        let count = write(&mut **lane);
        self.accounts.sent.bcopy += count as u64;
        self.accounts.calls_on_lanes += u64::from(count != 0);
        if needs_markers {
            self.watch_backlog(kernel);
            self.watch_link(kernel);
        } else if lane.refresh().contains(Flags::LEFT) || lane.is_over_budget() {
            // A peer that has left may have taken its last look at the ring before these bytes were there.
            self.advance(kernel);
        }
        count
    }

    /// The program has found no room.
    #[inline]
    pub(super) fn note_full_ring(&mut self, kernel: &mut dyn Kernel) {
        if self.output.path == Sending::Lane && !self.stall.renew_full_ring(&self.accounts) {
            self.stall.watch_full_ring(&mut self.session, &self.accounts, self.policy.timeouts.stall, kernel.now());
        }
    }

    fn send_otherwise(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> Result<usize, Errno> {
        self.catch_up(kernel);
        // The peer's FIN has ended the search for a required lane.
        if self.lacks_required_lane() && self.search.is_over() && kernel.poll(Events::empty()).is_empty() {
            self.abort(kernel, Reason::HalfClosed);
            self.advance(kernel);
        }
        if let Some(error) = self.tcp.take_error() {
            return Err(error);
        }
        match self.output.path {
            _ if self.output.fin != Fin::Open => return Err(Errno::PIPE),
            _ if self.search.holds_first => return Ok(0),
            Sending::Lane => return Ok(self.send_on_lane(kernel, from)),
            Sending::Paused => return Ok(0),
            Sending::Tcp if self.output.spool.is_empty() => match self.send_on_tcp(kernel, from, flags) {
                (Err(Errno::CONNRESET), _) if self.input.path == Receiving::Lane && self.session.needs_markers() => {
                    // Our own marker may have drawn it just now. That is settled where records are read.
                    self.tcp.latch(Errno::CONNRESET);
                    return self.send_otherwise(kernel, from, flags);
                }
                (Err(Errno::AGAIN), _) if self.output.owes_room => {
                    if self.switch.is_under_way() {
                        self.leave(kernel, Reason::NotDrained);
                    }
                }
                (sent, is_refused) => {
                    if let Ok(count) = sent {
                        self.tcp.count_sent(count, &mut self.accounts);
                        self.output.owes_room &= count == 0;
                        // Nagle's algorithm would hold these bytes behind the seal, and a reset would then drop them.
                        if self.switch.is_sealed() {
                            kernel.push();
                        }
                        if self.search.note_traffic(kernel, count, &self.policy) {
                            self.seek(kernel);
                        }
                    }
                    self.switch.note_send(&mut self.session, &mut self.output, &mut self.tcp, is_refused);
                    if self.tcp.unread_seal.is_some() && !self.switch.is_under_way() {
                        // The lane was kept only for a seal that had nothing behind it.
                        self.advance(kernel);
                    }
                    return if sent == Err(Errno::AGAIN) { Ok(0) } else { sent.map_err(|error| self.tcp.show(error)) };
                }
            },
            Sending::Tcp | Sending::Holding | Sending::Parting(_) => {}
        }
        let count = self.output.hold(from);
        self.accounts.sent.tcp += count as u64;
        if count != 0 {
            self.advance(kernel);
        }
        Ok(count)
    }

    /// Also gives whether the kernel has refused any bytes.
    fn send_on_tcp(&mut self, kernel: &mut dyn Kernel, from: &mut Source, flags: i32) -> (Result<usize, Errno>, bool) {
        let is_refused = |rest: &Source| rest.remaining() != 0 && !rest.has_faulted();
        let Some(most) = self.switch.announce_send(&mut self.session, &self.tcp, from.remaining()) else {
            return (kernel.send(from, flags), is_refused(from));
        };
        let mut sent = 0;
        loop {
            let mut head = from.head(most - sent);
            let count = match kernel.send(&mut head, flags) {
                Err(error) if sent == 0 => return (Err(error), true),
                outcome => outcome.inspect_err(|&error| self.tcp.keep_error(error)).unwrap_or(0),
            };
            from.advance(count);
            sent += count;
            if count == 0 || head.remaining() != 0 || sent == most {
                return (Ok(sent), is_refused(&head));
            }
        }
    }

    /// Takes in the peer's news. Returns whether its bytes come by the lane, and all is well with that.
    #[inline]
    pub(super) fn is_reading_lane(&mut self) -> bool {
        self.is_live() && self.input.refresh_lane(&mut self.session)
    }

    /// Gives what has arrived, or 0 at the end of the stream. Of `flags`, only MSG_PEEK counts.
    #[inline]
    pub(super) fn receive(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, flags: i32) -> Attempt<usize> {
        let peek = flags & libc::MSG_PEEK != 0;
        if !self.is_reading_lane() {
            return self.receive_otherwise(kernel, into, peek);
        }
        let received = self.input.read_lane(&mut self.session, &mut self.accounts, into, peek);
        // A peer that has left an shm lane meanwhile may send these bytes again.
        let may_be_repeated = received.is_ok() && !self.session.needs_markers() && !self.is_reading_lane();
        if may_be_repeated || self.session.is_over_budget() {
            self.advance(kernel);
        }
        received
    }

    /// What a receive gives when the kernel has given no bytes.
    fn end_of_tcp(&mut self, kernel: &mut dyn Kernel, into: &Sink) -> Attempt<usize> {
        if into.remaining() != 0 && !self.input.is_shut() && self.tcp.has_lost_resend(kernel) {
            self.tcp.latch(Errno::CONNRESET);
        }
        self.tcp.take_error().map_or(Ok(0), |error| Err(error.into()))
    }

    fn receive_otherwise(&mut self, kernel: &mut dyn Kernel, into: &mut Sink, peek: bool) -> Attempt<usize> {
        self.catch_up(kernel);
        let count = match self.input.path {
            _ if self.input.leftover_len() != 0 => {
                let count = self.input.leftover.peek(into);
                if into.has_faulted() {
                    return Err(Errno::FAULT.into());
                } else if peek {
                    return Ok(count);
                }
                self.input.consume_leftover(count, &mut self.accounts);
                count
            }
            Receiving::Lane => self.input.read_lane(&mut self.session, &mut self.accounts, into, peek)?,
            Receiving::Expecting => return self.input.nothing(),
            Receiving::Skipping(_) => {
                // The program now waits for a new edge, though it may have had one for the hidden leftover.
                self.accounts.edges.arrivals += u64::from(self.input.hides_leftover());
                return self.input.nothing();
            }
            Receiving::Tcp => {
                let count =
                    match self.tcp.receive(kernel, &mut self.session, into, if peek { libc::MSG_PEEK } else { 0 }) {
                        Ok(0) => return self.end_of_tcp(kernel, into),
                        Ok(count) if peek => return Ok(count),
                        Ok(count) => count,
                        Err(Errno::AGAIN) => return self.input.nothing(),
                        Err(error) => return Err(self.tcp.show(error).into()),
                    };
                self.tcp.count_received(count, &mut self.accounts);
                if self.search.note_traffic(kernel, count, &self.policy) {
                    self.seek(kernel);
                }
                if self.session.lane.is_none() {
                    return Ok(count);
                }
                count
            }
        };
        self.advance(kernel);
        Ok(count)
    }
}
