//! One connection's state machine. It has no descriptors and no clock: all goes through [`Kernel`] and [`crate::lane::Lane`].
//!
//! The two directions move on their own:
//!
//! ```text
//! sending    Tcp -> (Paused or Holding) -> Lane -> (Parting, across a network) -> Tcp
//! receiving  Tcp <-> Expecting -> Lane -> (Skipping, unless the peer has died) -> Tcp
//! ```
//!
//! Each part of a [`Stream`] has its own data, and is given the other parts that it needs. None calls back into the
//! stream: a part that cannot go on returns an [`Exit`], and the stream leaves the lane.
//!
//! Whoever owns a stream calls it for the program, and between calls watches what [`Stream::needs`] names.

mod accounts;
mod backlog;
mod copy;
mod ending;
mod events;
mod exit;
mod hand_back;
mod input;
mod kernel;
mod loans;
mod output;
mod parting;
mod policy;
mod readiness;
mod receive;
mod revision;
mod search;
mod send;
mod session;
mod spool;
mod stall;
mod switch;
mod tcp_side;
#[cfg(test)]
mod tests;
mod wait;

pub use accounts::{Accounts, Edges};
pub use backlog::Backlog;
use ending::Ending;
pub use ending::Successor;
pub use events::Needs;
use exit::Exit;
use input::{Input, Receiving};
pub use kernel::{Kernel, TcpState};
use loans::Loans;
use output::{Output, Sending};
pub use policy::{Policy, Start};
pub use receive::Receiver;
pub use revision::Tracked;
use search::Search;
pub use send::{LARGE, SendTerms, Sender, Writes};
use session::Session;
use stall::StallCheck;
use switch::{Step, Switch};
pub use tcp_side::TcpOffsets;
use tcp_side::TcpSide;
pub use wait::{Attempt, Stop, Wait};

use crate::observe::totals::Tally;
use crate::sys::clock::Instant;
use crate::wire::Flags;

/// How far the shutdown of one direction has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Fin {
    #[default]
    Open,
    /// The program has asked for it. The kernel hears later, since nothing can be resent after that.
    Owed,
    Sent,
}

pub struct Stream {
    pub policy: Policy,
    pub search: Search,
    switch: Switch,
    pub session: Session,
    pub input: Input,
    pub output: Output,
    pub loans: Loans,
    stall: StallCheck,
    pub ending: Ending,
    pub tcp: TcpSide,
    pub accounts: Accounts,
}

/// Any of these takes a call off the fast path.
const TROUBLE: Flags = Flags::LEFT.union(Flags::PARTING).union(Flags::DOWN).union(Flags::BROKEN);
/// Any of these takes a receive off the fast path.
const RECEIVE_TROUBLE: Flags = TROUBLE.union(Flags::HALF_CLOSED);

impl Stream {
    pub fn new(policy: Policy, now: Instant) -> Self {
        Self {
            policy,
            search: Search::new(&policy, now),
            switch: Switch::default(),
            session: Session::default(),
            input: Input::default(),
            output: Output::new(policy.ring_size),
            loans: Loans::default(),
            stall: StallCheck::default(),
            ending: Ending::None,
            tcp: TcpSide::default(),
            accounts: Accounts::default(),
        }
    }

    /// Forgets all but the counts and the loans, since another process may have used the socket meanwhile. `offsets` are
    /// what all holders together have written and read.
    pub fn restart(&mut self, policy: Policy, offsets: TcpOffsets, now: Instant) {
        self.tcp.recount(offsets, &mut self.accounts);
        let old = std::mem::replace(self, Self::new(policy, now));
        self.accounts = old.accounts.without_reason();
        self.session = old.session.forgotten();
        self.loans = old.loans;
        self.tcp = TcpSide::at(offsets);
        self.output.set_limit(&mut self.session, old.output.send_limit);
    }

    /// The stream of a forked child, with none of this one's counts.
    pub fn for_child(&self, policy: Policy) -> Self {
        Self {
            tcp: TcpSide::at(self.tcp.offsets),
            accounts: self.accounts.for_child(),
            ..Self::new(policy, Instant::default())
        }
    }

    /// Whether it is on the lane, in each direction that has not ended.
    #[inline]
    pub fn is_live(&self) -> bool {
        matches!(self.switch.step, Step::Live | Step::HalfClosed)
    }

    /// Whether the kernel socket carries nothing of ours, and we owe it nothing.
    pub fn is_off_lane(&self) -> bool {
        self.output.is_flushed()
            && self.input.path == Receiving::Tcp
            && self.session.lane.is_none()
            && self.tcp.unread_seal.is_none()
    }

    /// Whether the kernel socket alone gives the program the right answers.
    pub fn is_on_tcp(&self) -> bool {
        self.is_off_lane()
            && !self.has_news_for_program()
            && !self.output.owes_room
            && !self.loans.has_promise(&self.accounts)
    }

    /// Whether it is on TCP, and can be left to the kernel for good. A call that ends a loan may yet keep an error.
    pub fn stays_on_tcp(&self) -> bool {
        self.search.is_over() && self.is_on_tcp() && !self.loans.are_open() && !self.tcp.awaits_resend()
    }

    /// Whether it has bytes or an error that the kernel socket would not give.
    pub fn has_news_for_program(&self) -> bool {
        !self.input.leftover.is_empty() || self.tcp.error.is_some()
    }

    /// Whether payload may not go by TCP yet.
    pub fn lacks_required_lane(&self) -> bool {
        self.search.start == Start::Required && self.accounts.best_lane().is_none()
    }

    /// Whether another holder of the socket could not go on if this process died now. On shm it mostly could, since the
    /// peer keeps what it has been sent, and resends what was not read.
    fn is_indispensable(&self) -> bool {
        let owes_marker = self.switch.is_sealed() && self.session.needs_markers();
        self.input.is_indispensable(&self.session)
            || self.output.is_indispensable()
            || self.tcp.error.is_some()
            || owes_marker
    }

    /// Tells the kernel what this process's death would mean now.
    fn guard(&mut self, kernel: &mut dyn Kernel) {
        let may_be_undelivered = self.is_live() && self.session.needs_markers() && self.stall.is_link_in_doubt();
        self.output.guard(kernel, may_be_undelivered);
        kernel.set_indispensable(self.is_indispensable());
    }

    /// The totals, without the sent bytes that a switch or a hand-back could still move to another path.
    pub fn settled_tally(&mut self) -> Tally {
        let recalled = if self.input.path == Receiving::Tcp { 0 } else { self.output.recalled_len() };
        let mut tally = self.accounts.tally();
        let tcp = tally.sent.tcp.saturating_sub((self.output.spool.len() + recalled) as u64);
        let lane = self.session.lane.as_mut().filter(|_| self.output.path != Sending::Tcp);
        tally.sent.shift_to_tcp(lane.map_or(0, |lane| lane.recallable()));
        tally.sent.tcp = tcp;
        tally
    }
}
