//! The end of this process's use of a stream: by the last close, or by leaving the socket to someone else.
//!
//! A stream never ends on its lane. It waits a moment for its reader, and then hands back. So the kernel has what is
//! unread, whoever reads it, and the FINs go in TCP's order.

use std::time::Duration;

use super::stall::TICK;
use super::switch::Step;
use super::{Fin, Kernel, Policy, Receiving, Sending, Start, Stream, TcpOffsets, Wait};
use crate::sys::Errno;
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason};

/// How long the FIN of a peer that has died may take to follow the hang-up of its bell.
const FIN_WAIT: Duration = Duration::from_millis(250);

/// Who uses the socket after a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Successor {
    /// This stream, which keeps what the kernel lacks.
    Itself,
    /// Code that knows only what the kernel does.
    Other,
}

pub(super) enum Ending {
    None,
    /// Someone else is about to use the socket. A release has no time limit, only a time to look again.
    Releasing(Successor, Option<Instant>),
    /// The socket is about to be closed for good. A peer that does not answer is waited for until then.
    Closing(Instant),
    /// The close waits no longer, whatever is left to do.
    Abandoned,
}

impl Ending {
    pub fn deadline(&self) -> Option<Instant> {
        match *self {
            Self::Releasing(_, until) => until,
            Self::Closing(until) => Some(until),
            Self::None | Self::Abandoned => None,
        }
    }

    pub fn is_release(&self) -> bool {
        matches!(self, Self::Releasing(..))
    }
}

impl Stream {
    pub(super) fn is_closing(&self) -> bool {
        matches!(self.ending, Ending::Closing(_) | Ending::Abandoned)
    }

    fn set_ending(&mut self, ending: Ending) {
        self.ending = ending;
        self.revise();
    }

    /// The program has sent its last byte. Gives what to wait for, so that its bytes need not go by TCP.
    pub fn await_reader(&mut self, kernel: &mut dyn Kernel) -> Option<Wait> {
        if self.is_holding() && self.policy.start.holds_first_bytes() && !self.has_had_lane_before() {
            let is_needed = !self.spool.is_empty() || (self.fin == Fin::Owed && !self.is_closing());
            return is_needed.then_some(Wait::Change(None));
        }
        self.refresh_live_lane()?;
        (self.lane.as_mut()?.unconsumed().1 != 0).then_some(())?;
        if self.stall.reader.is_none() {
            self.stall.reader = Some(kernel.now() + self.policy.patience.end_wait);
            self.revise();
            if self.needs_markers() {
                self.publish(Flags::ENDING);
            }
        }
        self.stall.reader.filter(|&until| kernel.now() < until).map(Wait::Reader)
    }

    fn has_had_lane_before(&self) -> bool {
        self.totals.switches > u64::from(self.step == Step::Live)
    }

    /// The last descriptor of the only holder is being closed. Keep the socket open until [`Stream::is_settled`].
    pub fn close(&mut self, kernel: &mut dyn Kernel) {
        if self.is_off_lane() {
            if !self.leftover.is_empty() {
                kernel.set_abortive(true);
            }
            return self.end_search();
        }
        self.reject_stray_bytes(kernel);
        self.set_ending(Ending::Closing(kernel.now() + self.policy.handshake_timeout));
        // A program that asks for a reset gets it before close returns, unless its bytes are still crossing a network.
        let is_delivering = self.is_live() && self.needs_markers();
        let aborts = !is_delivering && !self.lacks_required_lane() && kernel.program_aborts();
        if aborts {
            self.stop_for_close(kernel);
        }
        self.advance(kernel);
        if aborts {
            self.abandon();
        }
    }

    /// Gives up for a close, which is no cause to reset a connection that has nothing left to send.
    fn stop_for_close(&mut self, kernel: &mut dyn Kernel) {
        let (reason, was_live) = (self.reason, self.is_live());
        self.policy.start = Start::Lazy;
        self.give_up(kernel, if was_live { Reason::Closed } else { Reason::ShortLived });
        self.end_search();
        self.reason = reason.or(self.reason);
    }

    /// The socket is closed now, whatever is left to do.
    pub fn abandon(&mut self) {
        self.set_ending(Ending::Abandoned);
    }

    /// Someone else is about to use the socket, or may later. They can once [`Stream::is_clear`], and have all that
    /// the peer has sent once [`Stream::is_settled`].
    pub fn release(&mut self, kernel: &mut dyn Kernel, successor: Successor, reason: Reason) {
        if self.spool.is_empty() && matches!(reason, Reason::Forked | Reason::Closed) {
            // Whoever comes next holds their own first bytes for the lane.
            self.policy.start = Start::Lazy;
        }
        if self.lacks_required_lane() && reason != Reason::Quiesced {
            self.engage(kernel);
        }
        match &mut self.ending {
            Ending::None => self.set_ending(Ending::Releasing(successor, None)),
            Ending::Releasing(earlier, _) => *earlier = successor.max(*earlier),
            Ending::Closing(_) | Ending::Abandoned => {}
        }
        self.hand_back(kernel, reason);
        if self.receiving == Receiving::Lane && !self.needs_markers() {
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
        let is_sending_by_tcp = self.step == Step::Off && self.sending == Sending::Tcp && self.fin != Fin::Owed;
        is_sending_by_tcp && self.receiving != Receiving::Expecting && !self.is_indispensable()
    }

    /// Forgets all but the totals and the loans, since another process may have used the socket meanwhile. `tcp` is
    /// what all holders together have written and read.
    pub fn restart(&mut self, policy: Policy, tcp: TcpOffsets, now: Instant) {
        self.recount(tcp);
        let (loans, send_limit) = (std::mem::take(&mut self.loans), self.spool.send_limit);
        *self = Self { totals: self.totals, revision: self.revision, tcp, loans, ..Self::new(policy, now) };
        self.limit_sending(send_limit);
    }

    /// The stream of a forked child, with none of this one's counts.
    pub fn for_child(&self, policy: Policy) -> Self {
        let mut child = Self { tcp: self.tcp, ..Self::new(policy, Instant::default()) };
        child.totals.edges = self.totals.edges;
        child.totals.edges.arrivals += self.totals.received.total();
        child
    }

    /// Takes the kernel's word for what all holders together have written and read.
    pub fn recount(&mut self, tcp: TcpOffsets) {
        self.totals.edges.arrivals += tcp.read.saturating_sub(self.tcp.read);
        self.tcp = tcp;
    }

    pub fn tcp_offsets(&self) -> TcpOffsets {
        self.tcp
    }

    /// Other processes hold the socket too.
    pub fn note_other_holders(&mut self) {
        if !std::mem::replace(&mut self.policy.has_other_holders, true) && self.step != Step::Off {
            self.publish(Flags::SHARED);
        }
    }

    /// Another holder has died with something that the kernel lacked.
    pub fn note_loss(&mut self, kernel: &mut dyn Kernel) {
        self.abort(kernel, Reason::Shared);
        self.guard(kernel);
    }

    /// Says why a stream that is on TCP has had no lane so far.
    pub fn set_reason(&mut self, reason: Reason) {
        self.reason = Some(reason);
    }

    /// Whether it has bytes or an error that the kernel socket would not give.
    pub fn has_news_for_program(&self) -> bool {
        !self.leftover.is_empty() || self.errors.pending.is_some()
    }

    /// Whether the peer has died, and the end of its stream is only here.
    pub fn has_rest_of_dead_peer(&self, kernel: &mut dyn Kernel) -> bool {
        self.is_off_lane() && !self.leftover.is_empty() && kernel.has(Events::RDHUP)
    }

    /// Whether it will seek no lane again.
    pub fn is_pinned(&self) -> bool {
        self.search.is_over()
    }

    /// Keeps a stream that is on TCP there for good. An earlier cause of that stands.
    pub fn pin(&mut self, reason: Reason) {
        self.policy.start = Start::Lazy;
        self.reason = self.reason().filter(|_| self.search.is_over()).or(Some(reason));
        self.end_search();
    }

    pub(super) fn ending_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        let Ending::Closing(until) = self.ending else { return };
        if now < until {
        } else if self.is_parting() && self.spool.is_empty() {
            self.abandon();
        } else if self.sending != Sending::Tcp {
            self.ending = Ending::Closing(now + self.policy.handshake_timeout);
            self.give_up(kernel, Reason::Stalled);
        } else if !self.spool.is_empty() || kernel.unacknowledged() != 0 {
            // A late answer would draw a reset from the closed socket, and with it would go all that is unacknowledged.
            self.ending = Ending::Closing(now + TICK);
        } else {
            self.abandon();
        }
    }

    pub(super) fn step_ending(&mut self, kernel: &mut dyn Kernel) {
        match self.ending {
            Ending::Releasing(successor, fin_due) => self.step_release(kernel, successor, fin_due),
            Ending::Closing(_) => self.step_close(kernel),
            Ending::None | Ending::Abandoned => {}
        }
    }

    fn step_close(&mut self, kernel: &mut dyn Kernel) {
        if self.step != Step::Off || !self.search.is_over() {
            self.end_offer();
            if self.await_reader(kernel).is_some() {
                return;
            }
            self.stop_for_close(kernel);
            self.flush(kernel);
        }
        // As in the kernel, payload that nobody will read resets the connection, and what is unsent goes with it.
        let has_unread = match self.receiving {
            Receiving::Lane if self.lane.is_some() => self.lane.as_mut().is_some_and(|lane| lane.unread().1 != 0),
            Receiving::Tcp if self.leftover.is_empty() && !self.is_off_lane() => {
                kernel.receive(&mut Sink::new(&mut [0]), libc::MSG_PEEK) == Ok(1)
            }
            _ => self.has_leftover(),
        };
        // A notice that is on its way shows that this end's bytes have arrived.
        if has_unread && self.notice_deadline().is_none() {
            kernel.reset();
            self.abandon();
        }
    }

    fn step_release(&mut self, kernel: &mut dyn Kernel, successor: Successor, fin_due: Option<Instant>) {
        if !self.is_off_lane() || self.search.is_seeking() {
            return;
        }
        if successor == Successor::Other && self.has_news_for_program() {
            let has_ended = kernel.has(Events::RDHUP);
            match fin_due {
                None if !has_ended => {
                    return self.set_ending(Ending::Releasing(successor, Some(kernel.now() + FIN_WAIT)));
                }
                Some(due) if !has_ended && kernel.now() < due => return,
                _ => self.refill_kernel(kernel, has_ended),
            }
        }
        if successor == Successor::Other {
            self.spool.owes_room = false;
        }
        self.set_ending(Ending::None);
    }

    /// The peer has died, and cannot resend. If another process goes on in its place, nothing can get the leftover in
    /// front of that one's bytes, and the connection must end in a reset.
    fn refill_kernel(&mut self, kernel: &mut dyn Kernel, has_ended: bool) {
        let is_whole = self.errors.pending.take().is_none_or(|error| error == Errno::PIPE) && has_ended;
        let leftover = std::mem::take(&mut self.leftover);
        kernel.refill(&leftover, is_whole);
        if self.fin == Fin::Sent {
            let _ = kernel.shutdown(libc::SHUT_WR);
        }
        self.tcp = TcpOffsets::default();
        self.end_search();
    }
}
