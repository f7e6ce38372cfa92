//! The end of this process's use of a stream: by the last close, or by giving the socket to someone else.

use super::switch::SEAL_WAIT;
use super::watch::TICK;
use super::{Fin, Kernel, Policy, Receiving, Sending, Start, Stream};
use crate::sys::Errno;
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::wire::{Flags, Reason};

pub(super) struct Ending {
    /// Whether the socket is about to be closed for good.
    closing: bool,
    /// When it began, or last left a lane.
    since: Instant,
    /// When to stop waiting for a peer that does not answer.
    until: Instant,
    overdue: bool,
    enlarged: bool,
}

impl Ending {
    pub fn deadline(&self) -> Option<Instant> {
        (!self.overdue).then_some(self.until)
    }

    /// True once: the send buffer may now be raised, to be rid of the spool.
    pub fn first_enlargement(&mut self) -> bool {
        !std::mem::replace(&mut self.enlarged, true)
    }
}

/// What the next user of a socket must know, besides what the kernel does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Handover {
    pub tcp_written: u64,
    pub tcp_read: u64,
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
    /// Where the kernel socket would answer a send otherwise than TCP alone would have.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Debts: u32 {
        /// The next send must not be refused.
        const ROOM = 1;
        /// The peer has closed, and a reset from it may be the library's own doing.
        const HIDDEN_RESET = 1 << 1;
        /// The program has shut its sending down, which such a reset hides too.
        const SHUTDOWN = 1 << 2;
    }
}

impl Handover {
    /// Whether the kernel socket alone gives the next user the right bytes, and the right end.
    pub fn is_only_counts(&self) -> bool {
        !self.ended && self.error.is_none() && self.leftover.is_empty()
    }
}

impl Stream {
    pub(super) fn is_closing(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.closing)
    }

    fn begin_ending(&mut self, kernel: &mut dyn Kernel, closing: bool) {
        let since = kernel.now();
        let until = since + self.policy.handshake_timeout;
        self.ending = Some(Ending { closing, since, until, overdue: false, enlarged: false });
        self.revise();
    }

    /// The last descriptor of the last holder is being closed. Keep the socket open until [`Stream::is_settled`].
    pub fn close(&mut self, kernel: &mut dyn Kernel) {
        if self.is_clear() {
            if !self.leftover.is_empty() {
                kernel.set_abortive(true);
            }
            return self.end_search();
        }
        self.advance(kernel);
        self.begin_ending(kernel, true);
        let first_bytes_wait = self.policy.start != Start::Lazy && self.best.is_none() && !self.spool.is_empty();
        // A program that asks for a reset gets it before close returns.
        let aborts = !self.is_live() && !self.lacks_required_lane() && kernel.program_aborts();
        let goes_on = self.is_live() || (self.is_holding() && first_bytes_wait && !aborts);
        if !goes_on {
            self.stop_seeking(kernel);
        }
        self.advance(kernel);
        if let Some(ending) = self.ending.as_mut().filter(|_| aborts) {
            ending.overdue = true;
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
        if self.ending.is_none() {
            self.begin_ending(kernel, false);
        }
        if self.spool.is_empty() && reason == Reason::Forked {
            // Whoever comes next holds their own first bytes for the lane.
            self.policy.start = Start::Lazy;
        }
        self.hand_back(kernel, reason);
    }

    /// Whether a close or a release has done all that it can.
    pub fn is_settled(&self) -> bool {
        let overdue = self.ending.as_ref().is_some_and(|ending| ending.closing && ending.overdue);
        (self.is_clear() && !self.search.is_seeking()) || overdue
    }

    /// Ends a release. What only this process knows moves into the handover.
    pub fn pack(&mut self, kernel: &mut dyn Kernel) -> Handover {
        self.ending = None;
        self.shut_reading(kernel);
        let mut debts = Debts::empty();
        debts.set(Debts::ROOM, std::mem::take(&mut self.owes_room));
        debts.set(Debts::HIDDEN_RESET, self.hides_reset);
        debts.set(Debts::SHUTDOWN, self.hides_reset && self.fin == Fin::Sent);
        Handover {
            consumed: self.edges.arrivals + self.received.total(),
            debts,
            tcp_written: self.tcp_written,
            tcp_read: self.tcp_read,
            pinned: self.reason.filter(|_| self.search.is_over()),
            ended: std::mem::replace(&mut self.receiving, Receiving::Tcp) == Receiving::Ended,
            leftover: std::mem::take(&mut self.leftover).as_slice().to_vec(),
            error: self.error.take(),
        }
    }

    /// Forgets all but the totals, since another process has used the socket meanwhile.
    pub fn restart(&mut self, policy: Policy, now: Instant) {
        let (fresh, send_limit) = (Self::new(policy, now), self.send_limit);
        let (sent, received, best, lanes, edges) = (self.sent, self.received, self.best, self.lanes, self.edges);
        *self = Self { sent, received, best, lanes, edges, revision: self.revision, offer: self.offer, ..fresh };
        self.limit_sending(send_limit);
        self.revise();
    }

    /// Takes up a stream that this or another process has packed.
    pub fn unpack(&mut self, handover: Handover) {
        (self.tcp_written, self.tcp_read) = (handover.tcp_written, handover.tcp_read);
        (self.leftover, self.error) = (handover.leftover.into(), handover.error);
        self.edges.arrivals = handover.consumed.saturating_sub(self.received.total());
        self.owes_room = handover.debts.contains(Debts::ROOM);
        self.hides_reset = handover.debts.contains(Debts::HIDDEN_RESET);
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

    /// Keeps a stream that is still clear on TCP for good.
    pub fn pin(&mut self, reason: Reason) {
        self.policy.start = Start::Lazy;
        self.reason = Some(reason);
        self.end_search();
    }

    pub(super) fn ending_timeout(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        let Some(ending) = self.ending.as_mut().filter(|ending| now >= ending.until) else { return };
        if self.sending != Sending::Tcp {
            (ending.since, ending.until) = (now, now + self.policy.handshake_timeout);
            return self.give_up(kernel, Reason::Stalled);
        }
        // A late answer would draw a reset from the closed socket, and with it would go all that is unacknowledged.
        if ending.closing && (!self.spool.is_empty() || kernel.unacknowledged() != 0) {
            ending.until = now + TICK;
            return;
        }
        if self.receiving == Receiving::Expecting && now < ending.since + SEAL_WAIT {
            ending.until = ending.since + SEAL_WAIT;
            return;
        }
        ending.overdue = true;
        if self.receiving == Receiving::Expecting && !self.peer_flags().contains(Flags::SEALED) {
            self.expect_no_seal();
        }
    }

    pub(super) fn step_ending(&mut self, kernel: &mut dyn Kernel) {
        if !self.is_closing() {
            return;
        }
        if self.is_live() {
            return self.close_lane(kernel);
        }
        if self.sending == Sending::Tcp && !self.search.is_over() {
            self.end_search();
        }
        // As in the kernel, payload that nobody will read resets the connection, and what is unsent goes with it.
        let mut peek = || kernel.receive(&mut Sink::new(&mut [0]), libc::MSG_PEEK) == Ok(1);
        if self.has_leftover() || (self.receiving == Receiving::Tcp && !self.is_clear() && peek()) {
            self.abort(kernel, self.reason.unwrap_or(Reason::HalfClosed));
        }
    }

    fn close_lane(&mut self, kernel: &mut dyn Kernel) {
        self.end_offer();
        if !self.our_flags().contains(Flags::CLOSED) {
            let unread = self.lane.as_mut().is_some_and(|lane| lane.unread().1 != 0);
            if unread {
                kernel.set_abortive(true);
            }
            let resets = unread || kernel.program_aborts();
            self.publish(Flags::CLOSED | if resets { Flags::RESET } else { Flags::ENDED });
        }
        // The lane's bytes count only with the seal, which a reset could still overtake.
        let has_seal = self.peer_flags().contains(Flags::LIVE) || kernel.unacknowledged() == 0;
        if !has_seal {
            self.start_watch(kernel);
        } else if self.lane.as_mut().is_some_and(|lane| lane.confirm()) {
            self.settle_zcopy();
            self.lane = None;
            self.end_search();
            (self.sending, self.receiving, self.fin) = (Sending::Tcp, Receiving::Ended, Fin::Sent);
            self.link = None;
            self.revise();
        }
    }
}
