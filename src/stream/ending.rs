//! The end of this process's use of a stream: by shutdown, by the last close, or by leaving the socket to someone else.
//!
//! A stream never ends on its lane. It waits a moment for its reader, and then hands back. So the kernel has what is
//! unread, whoever reads it, and the FINs go in TCP's order.

use std::time::Duration;

use super::{Exit, Fin, Kernel, Output, Receiving, Sending, Start, Step, Stream, Wait};
use crate::durations;
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason};

/// Who uses the socket after a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Successor {
    /// This stream, which keeps what the kernel lacks.
    Itself,
    /// Code that knows only what the kernel does.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    None,
    /// Someone else is about to use the socket. A release has no time limit, only a time to look again.
    Releasing(Successor, Option<Instant>),
    /// The socket is about to be closed for good. A peer that does not answer is waited for until then.
    Closing(Instant),
    /// The close waits no longer, whatever is left to do.
    Abandoned,
}

impl Ending {
    pub(super) fn deadline(self) -> Option<Instant> {
        match self {
            Self::Releasing(_, until) => until,
            Self::Closing(until) => Some(until),
            Self::None | Self::Abandoned => None,
        }
    }

    pub(super) fn is_release(self) -> bool {
        matches!(self, Self::Releasing(..))
    }

    pub(super) fn is_closing(self) -> bool {
        matches!(self, Self::Closing(_) | Self::Abandoned)
    }

    /// The socket is closed now, whatever is left to do.
    pub fn abandon(&mut self) {
        *self = Self::Abandoned;
    }

    fn begin_release(&mut self, successor: Successor) {
        match self {
            Self::None => *self = Self::Releasing(successor, None),
            Self::Releasing(earlier, _) => *earlier = successor.max(*earlier),
            Self::Closing(_) | Self::Abandoned => {}
        }
    }

    /// Whether there is time to wait for the peer to read a seal.
    pub(super) fn may_await_peer(&mut self, kernel: &mut dyn Kernel) -> bool {
        match self {
            Self::None => true,
            Self::Releasing(_, due) => kernel.now() < *due.get_or_insert(kernel.now() + durations::RESEND_WAIT),
            Self::Closing(_) | Self::Abandoned => false,
        }
    }

    /// A release has bytes of a peer that has died. Once it may go on, gives whether that peer's FIN has come.
    fn await_fin(&mut self, kernel: &mut dyn Kernel) -> Option<bool> {
        let Self::Releasing(_, due) = self else { return None };
        let has_ended = kernel.has(Events::RDHUP);
        (has_ended || kernel.now() >= *due.get_or_insert(kernel.now() + durations::FIN_WAIT)).then_some(has_ended)
    }

    /// Gives a close more time while waiting can still save bytes, and otherwise abandons it.
    pub(super) fn time_out(
        &mut self,
        kernel: &mut dyn Kernel,
        output: &Output,
        timeout: Duration,
        now: Instant,
    ) -> Result<(), Exit> {
        match *self {
            Self::Closing(until) if now >= until => {}
            _ => return Ok(()),
        }
        if output.parting().is_some() && output.spool.is_empty() {
            self.abandon();
        } else if output.path != Sending::Tcp {
            *self = Self::Closing(now + timeout);
            return Err(Exit::Leave(Reason::Stalled));
        } else if !output.spool.is_empty() || kernel.unacknowledged() != 0 {
            // A late answer would draw a reset from the closed socket, and with it would go all that is unacknowledged.
            *self = Self::Closing(now + durations::TICK);
        } else {
            self.abandon();
        }
        Ok(())
    }
}

impl Stream {
    /// Nothing can be written after a FIN, so the kernel hears of a shutdown once it has this end's unread bytes.
    pub fn shutdown(&mut self, kernel: &mut dyn Kernel, how: i32) -> Result<(), Errno> {
        let (reading, writing) = match how {
            libc::SHUT_RD => (true, false),
            libc::SHUT_WR => (false, true),
            libc::SHUT_RDWR => (true, true),
            _ => return Err(Errno::INVAL),
        };
        if !self.is_off_lane() {
            self.reject_stray_bytes(kernel);
            self.advance(kernel);
        }
        self.accounts.note_wake();
        if self.is_off_lane() {
            kernel.shutdown(how)?;
            self.output.fin = if writing { Fin::Sent } else { self.output.fin };
            self.input.fin = if reading { Fin::Sent } else { self.input.fin };
            self.leave(kernel, Reason::HalfClosed);
            return Ok(());
        }
        let is_over = self.output.fin != Fin::Open && self.input.path == Receiving::Tcp && kernel.has(Events::RDHUP);
        // The kernel must not know yet: it would report an end of stream where a record is still to come.
        if reading && self.input.fin == Fin::Open {
            self.input.fin = Fin::Owed;
        }
        if writing && self.output.fin == Fin::Open {
            self.output.fin = Fin::Owed;
        }
        self.advance(kernel);
        if is_over { Err(Errno(libc::ENOTCONN)) } else { Ok(()) }
    }

    /// The last descriptor of the only holder is being closed. Keep the socket open until [`Stream::is_settled`].
    pub fn close(&mut self, kernel: &mut dyn Kernel) {
        if self.is_off_lane() {
            if !self.input.leftover.is_empty() {
                kernel.set_abortive(true);
            }
            return self.search.end();
        }
        self.reject_stray_bytes(kernel);
        self.ending = Ending::Closing(kernel.now() + self.policy.handshake_timeout);
        self.input.is_given_away = false;
        self.stall.forget_full_ring();
        // A program that asks for a reset gets it before close returns, unless its bytes are still crossing a network.
        let is_delivering = self.is_live() && self.session.needs_markers();
        let aborts = !is_delivering && !self.lacks_required_lane() && kernel.program_aborts();
        if aborts {
            self.leave_for_close(kernel);
        }
        self.advance(kernel);
        if aborts {
            self.ending.abandon();
        }
    }

    /// Someone else is about to use the socket, or may later. They can once [`Stream::is_clear`], and have all that
    /// the peer has sent once [`Stream::is_settled`].
    pub fn release(&mut self, kernel: &mut dyn Kernel, successor: Successor, reason: Reason) {
        if self.output.spool.is_empty() && matches!(reason, Reason::Forked | Reason::Closed) {
            // Whoever comes next holds their own first bytes for the lane.
            self.search.start = Start::Lazy;
        }
        if self.lacks_required_lane() && reason != Reason::Quiesced {
            self.engage(kernel);
        }
        self.ending.begin_release(successor);
        self.input.is_given_away = matches!(self.ending, Ending::Releasing(Successor::Other, _));
        self.hand_back(kernel, reason);
        if self.input.path == Receiving::Lane && !self.session.needs_markers() {
            self.handle_hang_up(kernel);
        }
    }

    /// Whether a close or a release has done all that it can.
    pub fn is_settled(&self) -> bool {
        match self.ending {
            Ending::None | Ending::Closing(_) => self.is_off_lane() && !self.search.is_seeking(),
            Ending::Releasing(..) => false,
            Ending::Abandoned => true,
        }
    }

    /// Whether anyone may use the kernel socket. The peer may have yet to resend what was unread.
    pub fn is_clear(&self) -> bool {
        self.switch.step == Step::Off
            && self.output.is_flushed()
            && self.input.path != Receiving::Expecting
            && !self.is_indispensable()
    }

    /// For a stream that is being released: the offset on TCP at which the peer is to resend what is unread, if anything is.
    pub fn resend_offset(&mut self) -> Option<u64> {
        let (repeated, unread) = match self.input.path {
            Receiving::Lane if !self.session.needs_markers() => (0, self.session.unread()),
            Receiving::Skipping(repeated) => (repeated, self.input.leftover.len()),
            _ => return None,
        };
        (unread != 0).then_some(self.tcp.offsets.read + repeated)
    }

    /// The program has sent its last byte. Gives what to wait for, so that its bytes need not go by TCP.
    pub fn await_reader(&mut self, kernel: &mut dyn Kernel) -> Option<Wait> {
        let is_first_lane = self.accounts.switches <= u64::from(self.switch.step == Step::Live);
        if self.output.is_holding() && self.search.start.holds_first_bytes() && is_first_lane {
            let is_needed = !self.output.spool.is_empty() || (self.output.owes_fin() && !self.ending.is_closing());
            return is_needed.then_some(Wait::Change(None));
        }
        self.output.refresh_lane(&mut self.session)?;
        (self.session.lane.as_mut()?.unconsumed().1 != 0).then_some(())?;
        if self.stall.reader.is_none() {
            self.stall.reader = Some(kernel.now() + self.policy.timeouts.end);
            if self.session.needs_markers() {
                self.session.publish(Flags::ENDING);
            }
        }
        self.stall.reader.filter(|&until| kernel.now() < until).map(Wait::Reader)
    }

    /// Takes the sending direction off the lane, once the program has shut it down.
    pub(super) fn step_shutdown(&mut self, kernel: &mut dyn Kernel) {
        let has_use_for_lane = !self.input.is_shut() && !self.session.theirs.flags.contains(Flags::HALF_CLOSED);
        match self.switch.step {
            _ if self.output.fin == Fin::Open => return,
            Step::Off if !self.output.is_holding() => return,
            Step::HalfClosed if has_use_for_lane => return,
            Step::HalfClosed => return self.leave(kernel, Reason::HalfClosed),
            _ => self.loans.end_offer(&mut self.session, &mut self.accounts),
        }
        if self.await_reader(kernel).is_some() {
        } else if self.switch.step != Step::Live || !has_use_for_lane || self.session.needs_markers() {
            // Across a network, an end that can write no marker could never leave the lane. So both directions do now.
            self.leave(kernel, Reason::HalfClosed);
        } else if !self.reject_stray_bytes(kernel) {
            self.accounts.note_last_of_lane();
            self.accounts.set_reason(Reason::HalfClosed);
            self.resend(kernel, Flags::HALF_CLOSED, None);
            self.switch.step = Step::HalfClosed;
        }
    }

    pub(super) fn step_ending(&mut self, kernel: &mut dyn Kernel) {
        // The kernel hears of a SHUT_RD once no record can come.
        if self.input.fin == Fin::Owed && self.is_off_lane() {
            let _ = kernel.shutdown(libc::SHUT_RD);
            self.input.fin = Fin::Sent;
            self.leave(kernel, Reason::HalfClosed);
        }
        match self.ending {
            Ending::Releasing(successor, _) => self.step_release(kernel, successor),
            Ending::Closing(_) => self.step_close(kernel),
            Ending::None | Ending::Abandoned => {}
        }
    }

    fn step_close(&mut self, kernel: &mut dyn Kernel) {
        if self.switch.step != Step::Off || !self.search.is_over() {
            self.loans.end_offer(&mut self.session, &mut self.accounts);
            if self.await_reader(kernel).is_some() {
                return;
            }
            self.leave_for_close(kernel);
            self.flush(kernel);
        }
        // As in the kernel, payload that nobody will read resets the connection, and what is unsent goes with it.
        let is_off_lane = self.is_off_lane();
        let has_unread = self.input.has_unread(kernel, &mut self.session, is_off_lane);
        // A notice that is on its way shows that this end's bytes have arrived.
        if has_unread && self.output.parting().is_none_or(|parting| parting.deadline().is_none()) {
            kernel.reset();
            self.ending.abandon();
        }
    }

    /// A close is no cause to reset a connection that lacks its required lane and has nothing left to send.
    fn leave_for_close(&mut self, kernel: &mut dyn Kernel) {
        let earlier = self.accounts.last_reason();
        self.search.start = Start::Lazy;
        self.leave(kernel, if self.is_live() { Reason::Closed } else { Reason::ShortLived });
        self.search.end();
        if let Some(reason) = earlier {
            self.accounts.set_reason(reason);
        }
    }

    fn step_release(&mut self, kernel: &mut dyn Kernel, successor: Successor) {
        if !self.is_off_lane() || self.search.is_seeking() {
            if self.tcp.unread_seal.is_none() {
                self.ending = Ending::Releasing(successor, None);
            }
            return;
        }
        if successor == Successor::Other {
            if self.has_news_for_program() {
                let Some(has_ended) = self.ending.await_fin(kernel) else { return };
                self.input.refill_kernel(kernel, &mut self.tcp, has_ended);
                if self.output.fin == Fin::Sent {
                    let _ = kernel.shutdown(libc::SHUT_WR);
                }
                self.search.end();
            }
            self.output.owes_room = false;
        }
        self.input.is_given_away = false;
        self.ending = Ending::None;
    }
}
