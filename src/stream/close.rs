//! The end of this process's use of a stream: by the last close, or by giving the socket to someone else.

use super::stall::TICK;
use super::switch::SEAL_WAIT;
use super::{Fin, Kernel, Policy, Receiving, Sending, Start, Stream, TcpOffsets};
use crate::sys::Errno;
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::wire::{Flags, Parting, Reason, Record};

pub(super) enum Ending {
    None,
    /// Someone else is about to use the socket.
    Releasing(Timer),
    /// The peer is late, and the release goes on waiting for it with no timer.
    ReleaseOverdue(Timer),
    /// The socket is about to be closed for good.
    Closing(Timer),
    /// The close waits no longer, whatever is left to do.
    Abandoned,
}

#[derive(Clone, Copy)]
pub(super) struct Timer {
    /// When the ending began, or last left a lane.
    since: Instant,
    /// When to stop waiting for a peer that does not answer.
    until: Instant,
    has_enlarged_buffer: bool,
}

impl Ending {
    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Releasing(timer) | Self::Closing(timer) => Some(timer.until),
            Self::None | Self::ReleaseOverdue(_) | Self::Abandoned => None,
        }
    }

    pub fn is_release(&self) -> bool {
        matches!(self, Self::Releasing(_) | Self::ReleaseOverdue(_))
    }

    fn timer(&mut self) -> Option<&mut Timer> {
        match self {
            Self::Releasing(timer) | Self::ReleaseOverdue(timer) | Self::Closing(timer) => Some(timer),
            Self::None | Self::Abandoned => None,
        }
    }

    /// Whether the send buffer may now be raised, to be rid of the spool. It returns true only once in each ending.
    pub fn may_enlarge_buffer(&mut self) -> bool {
        self.timer().is_some_and(|timer| !std::mem::replace(&mut timer.has_enlarged_buffer, true))
    }

    fn stop_waiting(&mut self) {
        match *self {
            Self::Releasing(timer) => *self = Self::ReleaseOverdue(timer),
            Self::Closing(_) => *self = Self::Abandoned,
            _ => {}
        }
    }
}

/// What the next user of a socket must know, besides what the kernel does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Handover {
    pub tcp: TcpOffsets,
    /// Set if the connection must stay on TCP.
    pub pinned: Option<Reason>,
    /// Whether the stream ends after the leftover, whatever the kernel socket holds.
    pub ended: bool,
    pub leftover: Vec<u8>,
    pub error: Option<Errno>,
    /// What all holders together have read, as [`super::Edges::arrivals`] counts it.
    pub consumed: u64,
    pub debts: Debts,
}

bitflags::bitflags! {
    /// Where the kernel socket would answer a call otherwise than TCP alone would have.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Debts: u32 {
        /// The next send must not be refused.
        const ROOM = 1;
        /// The peer has closed, and a reset from it may be the library's own doing.
        const HIDDEN_RESET = 1 << 1;
        /// The program has shut its sending down, which such a reset hides too.
        const SHUTDOWN = 1 << 2;
        /// poll has said readable for bytes that are still on their way.
        const BYTES = 1 << 3;
    }
}

impl Handover {
    /// Bytes have been lost on the way, so the next user must get an error.
    pub fn note_loss(&mut self) {
        self.ended = true;
        self.error = Some(Errno::CONNRESET);
    }

    /// Whether the kernel socket alone gives the next user the right bytes, and the right end.
    pub fn is_only_counts(&self) -> bool {
        !self.ended && self.error.is_none() && self.leftover.is_empty()
    }
}

impl Stream {
    pub(super) fn is_closing(&self) -> bool {
        matches!(self.ending, Ending::Closing(_) | Ending::Abandoned)
    }

    fn begin_ending(&mut self, kernel: &mut dyn Kernel, ending: fn(Timer) -> Ending) {
        let since = kernel.now();
        self.ending = ending(Timer { since, until: since + self.policy.handshake_timeout, has_enlarged_buffer: false });
        self.revise();
    }

    /// The last descriptor of the last holder is being closed. Keep the socket open until [`Stream::is_settled`].
    pub fn close(&mut self, kernel: &mut dyn Kernel) {
        if self.is_off_lane() {
            if !self.leftover.is_empty() {
                kernel.set_abortive(true);
            }
            return self.end_search();
        }
        self.reject_stray_bytes(kernel);
        self.advance(kernel);
        self.begin_ending(kernel, Ending::Closing);
        let first_bytes_wait =
            self.policy.start.holds_first_bytes() && self.totals.best.is_none() && !self.spool.is_empty();
        // A program that asks for a reset gets it before close returns.
        let aborts = !self.is_live() && !self.lacks_required_lane() && kernel.program_aborts();
        let goes_on = self.is_live() || (self.is_holding() && first_bytes_wait && !aborts);
        if !goes_on {
            self.stop_seeking(kernel);
        }
        self.advance(kernel);
        if aborts {
            self.ending.stop_waiting();
        }
    }

    /// Gives up for a close, which is no cause to reset a connection that has nothing left to send.
    fn stop_seeking(&mut self, kernel: &mut dyn Kernel) {
        let reason = self.reason;
        self.policy.start = Start::Lazy;
        self.give_up(kernel, Reason::ShortLived);
        self.end_search();
        self.reason = reason;
    }

    /// Someone else is about to use the socket, or may later. They can once [`Stream::is_settled`].
    pub fn release(&mut self, kernel: &mut dyn Kernel, reason: Reason) {
        if let Ending::None = self.ending {
            self.begin_ending(kernel, Ending::Releasing);
        }
        if self.spool.is_empty() && reason == Reason::Forked {
            // Whoever comes next holds their own first bytes for the lane.
            self.policy.start = Start::Lazy;
        }
        self.hand_back(kernel, reason);
    }

    /// Whether a close or a release has done all that it can.
    pub fn is_settled(&self) -> bool {
        (self.is_off_lane() && !self.search.is_seeking()) || matches!(self.ending, Ending::Abandoned)
    }

    /// Ends a release. What only this process knows moves into the handover.
    pub fn pack(&mut self, kernel: &mut dyn Kernel) -> Handover {
        self.ending = Ending::None;
        self.shut_reading(kernel);
        let mut debts = Debts::empty();
        debts.set(Debts::ROOM, std::mem::take(&mut self.spool.owes_room));
        debts.set(Debts::BYTES, self.loans.promised_after.take() == Some(self.totals.received.total()));
        debts.set(Debts::HIDDEN_RESET, self.errors.hides_reset);
        debts.set(Debts::SHUTDOWN, self.errors.hides_reset && self.fin == Fin::Sent);
        Handover {
            consumed: self.totals.edges.arrivals + self.totals.received.total(),
            debts,
            tcp: self.tcp,
            pinned: self.reason.filter(|_| self.search.is_over()),
            ended: std::mem::replace(&mut self.receiving, Receiving::Tcp) == Receiving::Ended,
            leftover: self.leftover.take(),
            error: self.errors.pending.take(),
        }
    }

    /// Forgets all but the totals and the loans, since another process has used the socket meanwhile.
    pub fn restart(&mut self, policy: Policy, now: Instant) {
        let (loans, send_limit) = (std::mem::take(&mut self.loans), self.spool.send_limit);
        *self = Self { totals: self.totals, revision: self.revision, loans, ..Self::new(policy, now) };
        self.limit_sending(send_limit);
        self.revise();
    }

    /// Takes up a stream that this or another process has packed.
    pub fn unpack(&mut self, handover: Handover) {
        self.tcp = handover.tcp;
        self.leftover = handover.leftover.into();
        self.errors.pending = handover.error;
        self.totals.edges.arrivals = handover.consumed.saturating_sub(self.totals.received.total());
        self.spool.owes_room = handover.debts.contains(Debts::ROOM);
        self.loans.promised_after = handover.debts.contains(Debts::BYTES).then(|| self.totals.received.total());
        self.errors.hides_reset = handover.debts.contains(Debts::HIDDEN_RESET);
        if handover.debts.contains(Debts::SHUTDOWN) {
            self.fin = Fin::Sent;
        }
        self.revise();
        if handover.ended {
            self.end_search();
            self.set_receiving(Receiving::Ended);
        }
        if let Some(reason) = handover.pinned.filter(|_| !self.search.is_over()) {
            self.pin(reason);
        }
    }

    /// Other programs hold the socket too. `way` is how this process has just given it to one, if it has.
    pub fn note_other_holders(&mut self, way: Option<Reason>) {
        self.policy.has_other_holders = true;
        if way.is_some() || (self.totals.best.is_none() && matches!(self.reason, Some(Reason::Exec | Reason::Passed))) {
            self.reason = way.or(Some(Reason::ShortLived));
        }
    }

    /// Takes the kernel's word for what all holders together have written and read.
    pub fn recount(&mut self, tcp: TcpOffsets) {
        self.totals.edges.arrivals += tcp.read.saturating_sub(self.tcp.read);
        self.tcp = tcp;
    }

    /// Whether it has bytes or an error that the kernel socket would not give.
    pub fn has_news_for_program(&self) -> bool {
        !self.leftover.is_empty() || self.errors.pending.is_some()
    }

    /// Whether it will seek no lane again.
    pub fn is_pinned(&self) -> bool {
        self.search.is_over()
    }

    /// Keeps a stream that is still clear on TCP for good.
    pub fn pin(&mut self, reason: Reason) {
        self.policy.start = Start::Lazy;
        self.reason = Some(reason);
        self.end_search();
    }

    pub(super) fn ending_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        let is_closing = self.is_closing();
        let Some(timer) = self.ending.timer().filter(|timer| now >= timer.until) else { return };
        if is_closing && matches!(self.sending, Sending::Parting(_)) && self.spool.is_empty() {
            return self.ending.stop_waiting();
        } else if self.sending != Sending::Tcp {
            timer.since = now;
            timer.until = now + self.policy.handshake_timeout;
            return self.give_up(kernel, Reason::Stalled);
        }
        // A late answer would draw a reset from the closed socket, and with it would go all that is unacknowledged.
        if is_closing && (!self.spool.is_empty() || kernel.unacknowledged() != 0) {
            timer.until = now + TICK;
            return;
        }
        if self.receiving == Receiving::Expecting && now < timer.since + SEAL_WAIT {
            timer.until = timer.since + SEAL_WAIT;
            return;
        }
        self.ending.stop_waiting();
        self.reset_for_stray_bytes(kernel);
        if self.receiving == Receiving::Expecting && !self.peer_flags().contains(Flags::SEALED) {
            self.expect_no_seal();
        }
    }

    /// What a closed end has read as the start of a marker may have been payload, for which TCP owes a reset.
    fn reset_for_stray_bytes(&mut self, kernel: &mut dyn Kernel) {
        let is_partial =
            self.exchange.as_ref().is_some_and(|exchange| (1..Record::LEN).contains(&exchange.record.len()));
        if is_partial && self.our_flags().contains(Flags::CLOSED) {
            kernel.set_abortive(true);
        }
    }

    pub(super) fn step_ending(&mut self, kernel: &mut dyn Kernel) {
        if !self.is_closing() {
            return;
        }
        if self.is_live() && self.peer_flags().contains(Flags::SHARED) && !self.our_flags().contains(Flags::CLOSED) {
            self.give_up(kernel, Reason::Forked);
            self.reason = None;
        }
        if self.is_live() || self.return_spool_to_lane() {
            return self.close_lane(kernel);
        }
        if self.sending == Sending::Tcp && !self.search.is_over() {
            self.end_search();
        }
        // As in the kernel, payload that nobody will read resets the connection, and what is unsent goes with it.
        let mut peek = || kernel.receive(&mut Sink::new(&mut [0]), libc::MSG_PEEK) == Ok(1);
        if self.has_leftover() || (self.receiving == Receiving::Tcp && !self.is_off_lane() && peek()) {
            self.abort(kernel, self.reason.unwrap_or(Reason::HalfClosed));
        }
    }

    fn close_lane(&mut self, kernel: &mut dyn Kernel) {
        self.end_offer();
        // A receive that is under way gets its bytes first.
        self.gather_targets();
        if self.loans.open_targets != 0 {
            return;
        }
        // No system call lies between the parting and its news, so a signal can hardly stop this end there.
        let aborts = kernel.program_aborts();
        if self.part(false) != Parting::Marked {
            return self.follow_peer(kernel);
        } else if !self.our_flags().contains(Flags::CLOSED) {
            let unread = self.lane.as_mut().is_some_and(|lane| lane.unread().1 != 0);
            self.publish(Flags::CLOSED | if unread || aborts { Flags::RESET } else { Flags::ENDED });
            if unread {
                kernel.set_abortive(true);
            }
        }
        // The lane's bytes count only with the seal, which a reset could still overtake.
        let has_seal = self.peer_flags().contains(Flags::LIVE) || kernel.unacknowledged() == 0;
        if !has_seal {
            self.start_link_check(kernel);
        } else if self.lane.as_mut().is_some_and(|lane| lane.confirm()) {
            self.settle_zcopy();
            self.discard_spool();
            self.lane = None;
            self.end_search();
            self.sending = Sending::Tcp;
            self.receiving = Receiving::Ended;
            self.fin = Fin::Sent;
            self.guard(kernel);
            self.reset_for_stray_bytes(kernel);
            if self.exchange.take().is_some_and(|exchange| exchange.ours.flags.contains(Flags::RESET)) {
                kernel.set_abortive(true);
            }
            self.revise();
        }
    }
}
