//! What a stream needs watched between the program's calls, and what it does when that happens.

use std::time::Duration;

use super::revision::State;
use super::search::Phase;
use super::{Fin, Kernel, Receiving, Sending, StallCheck, Step, Stream, TROUBLE, TcpState};
use crate::lane::Lane;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::{Flags, Reason};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Call [`Stream::advance`] on any of these poll events of the TCP socket.
    pub tcp: Events,
    /// Call [`Stream::handle_bell`] when the bell rings. Otherwise call [`Stream::handle_hang_up`] when it hangs up.
    pub bell: bool,
    /// Look for a lane, for [`Stream::handle_search_result`].
    pub seeking: bool,
    /// Call [`Stream::handle_timeout`] then.
    pub deadline: Option<Instant>,
}

impl Needs {
    pub fn and(self, other: Self) -> Self {
        Self {
            tcp: self.tcp | other.tcp,
            bell: self.bell || other.bell,
            seeking: self.seeking || other.seeking,
            deadline: Instant::earliest([self.deadline, other.deadline]),
        }
    }
}

impl Stream {
    pub fn needs(&self) -> Needs {
        let Self { search, switch, session, input, output, stall, ending, tcp, .. } = self;
        let is_ending = output.fin != Fin::Open || ending.is_closing();
        let answer_check = output.answer.map(|answer| answer.next_check);
        let awaits_room =
            output.path == Sending::Tcp && (!output.spool.is_empty() || output.owes_room) && answer_check.is_none();
        let minds_fin = switch.due(output).is_some() || ending.deadline().is_some() || tcp.unread_seal.is_some();
        Needs {
            tcp: Events::IN.when(input.path != Receiving::Tcp || ending.is_closing())
                | Events::RDHUP.when(minds_fin)
                | Events::OUT.when(awaits_room || switch.step == Step::Due),
            bell: self.wants_bell(),
            seeking: search.is_seeking(),
            deadline: Instant::earliest([
                switch.due(output),
                input.seal_deadline(session),
                search.deadline(),
                stall.deadline(),
                stall.reader.filter(|_| output.path == Sending::Lane && is_ending),
                ending.deadline(),
                output.parting().and_then(|parting| parting.deadline()),
                answer_check,
            ]),
        }
    }

    /// Whether the bell rings for all that a call could be waiting for, apart from the [`Stream::delegated`] events.
    pub fn is_served_by_bell(&self) -> bool {
        let is_simple = !matches!(self.input.path, Receiving::Skipping(_)) && !self.needs().tcp.contains(Events::OUT);
        self.switch.step != Step::Off && !self.session.needs_markers() && is_simple
    }

    /// As [`Lane::expected_wait`], during a switch on this host. The peer takes each of its steps in a few system calls.
    pub fn expected_wait_in_switch(&self) -> Option<Duration> {
        (self.switch.is_under_way() && !self.session.needs_markers()).then_some(Duration::ZERO)
    }

    fn wants_bell(&self) -> bool {
        let is_steady = self.output.path == Sending::Lane && self.input.path == Receiving::Lane;
        let is_ending = self.output.fin != Fin::Open || self.ending.is_closing();
        self.session.lane.is_some() && (!is_steady || self.session.is_backed_up || is_ending)
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, kernel: &mut dyn Kernel) {
        let mut state = State::of(self);
        loop {
            if self.wants_bell() {
                self.session.arm(Events::OUT.when(self.stall.reader.is_some() && self.output.path == Sending::Lane));
            }
            self.tcp.follow_unread_seal(kernel, &mut self.session);
            self.read_records(kernel);
            self.heed_peer(kernel);
            self.step_switch(kernel);
            if self.input.path == Receiving::Expecting && self.switch.step == Step::Off {
                self.input.stop_expecting(kernel, &mut self.session);
            }
            // A closing stream is about to free its lane anyway.
            if self.session.is_over_budget() && self.is_live() && !self.ending.is_closing() {
                self.leave(kernel, Reason::NoResources);
            }
            self.step_shutdown(kernel);
            self.step_parting(kernel);
            self.flush(kernel);
            self.retire_lane(kernel);
            self.step_ending(kernel);
            if std::mem::replace(&mut state, State::of(self)) == state {
                break;
            }
        }
        if self.session.lane.as_ref().is_some_and(|lane| lane.awaits_answer()) {
            self.watch_link(kernel);
        }
        self.guard(kernel);
    }

    /// Call this when the bell's descriptor is readable, and then wake all others who wait for it.
    pub fn handle_bell(&mut self, kernel: &mut dyn Kernel) {
        let Some(lane) = &mut self.session.lane else { return };
        lane.clear_bell();
        if lane.refresh().intersects(TROUBLE) || self.wants_bell() {
            self.advance(kernel);
        }
    }

    /// The bell may have hung up.
    pub fn handle_hang_up(&mut self, kernel: &mut dyn Kernel) {
        self.session.has_failed();
        self.advance(kernel);
    }

    /// The lane has failed in a way that only its owner could see, or must go at once.
    pub fn handle_lane_down(&mut self, kernel: &mut dyn Kernel) {
        if self.session.lane.is_none() {
            return;
        } else if self.session.needs_markers() {
            self.session.theirs.flags |= Flags::DOWN;
        } else {
            self.handle_hang_up(kernel);
            self.follow_peer(kernel, Reason::LinkDown);
            self.drop_lane();
        }
        self.advance(kernel);
    }

    pub fn handle_timeout(&mut self, kernel: &mut dyn Kernel) {
        self.advance(kernel);
        let now = kernel.now();
        let is_past = |deadline: Option<Instant>| deadline.is_some_and(|deadline| now >= deadline);
        if is_past(self.switch.due(&self.output)) {
            if self.search.is_seeking() && !self.lacks_required_lane() {
                // The first bytes go by TCP, and the search goes on.
                self.output.owes_room = self.output.has_room_off_lane();
                self.output.path = Sending::Tcp;
            } else if self.session.lane.is_none() {
                self.leave(kernel, self.accounts.last_reason().unwrap_or(Reason::NoAnswer));
            } else {
                let outcome = self.switch.time_out(&self.session, &self.output, now, self.policy.timeouts.switch);
                self.exit_on(kernel, outcome);
            }
        }
        if is_past(self.input.seal_deadline(&self.session)) {
            self.input.expect_payload();
        }
        if self.search.is_due(kernel, &self.policy, self.tcp.offsets, now) {
            self.seek(kernel);
        } else if self.search.is_seeking() && is_past(self.search.deadline()) {
            self.leave(kernel, Reason::NoAnswer);
        }
        let is_live = self.is_live();
        let Self { session, output, stall, accounts, .. } = self;
        stall.check_link(session, accounts, is_live, now);
        let outcome = stall.check_full_ring(session, output, accounts, self.policy.timeouts.stall, now);
        self.exit_on(kernel, outcome);
        let outcome = self.ending.time_out(kernel, &self.output, self.policy.handshake_timeout, now);
        self.exit_on(kernel, outcome);
        self.output.answer = self.output.answer.and_then(|answer| answer.check(kernel, self.tcp.offsets.read, now));
        self.advance(kernel);
    }

    /// Does all that [`Stream::needs`] and the alarm could have called for by `now`.
    pub fn handle_overdue(&mut self, kernel: &mut dyn Kernel, now: Instant) {
        if self.session.has_failed() && self.session.needs_markers() {
            self.handle_lane_down(kernel);
        }
        if self.needs().deadline.is_some_and(|deadline| deadline <= now) {
            self.handle_timeout(kernel);
        } else {
            self.advance(kernel);
        }
    }

    /// Whether the program may be waiting for something that only a deadline will end.
    pub fn is_held_up(&self) -> bool {
        !self.is_on_tcp() && (!self.is_live() || self.stall.is_ring_full()) && self.needs().deadline.is_some()
    }

    /// The program is using the socket. If first bytes wait for a lane, the search starts now.
    #[inline]
    pub fn engage(&mut self, kernel: &mut dyn Kernel) {
        if self.search.holds_first {
            self.seek(kernel);
        }
    }

    /// Starts a search now, if the stream is ready for one.
    #[cold]
    pub fn seek(&mut self, kernel: &mut dyn Kernel) {
        let now = kernel.now();
        let state = kernel.state();
        if state == TcpState::Ending || (self.output.fin != Fin::Open && !self.output.is_holding()) {
            self.leave(kernel, Reason::HalfClosed);
            return self.advance(kernel);
        }
        let is_tidy = self.is_done_with_last_lane() && (!self.ending.is_release() || self.lacks_required_lane());
        if self.search.begin(&self.policy, state == TcpState::Open, is_tidy, now) {
            self.accounts.note_search();
            if std::mem::take(&mut self.search.holds_first) {
                self.switch.deadline = now + self.policy.first_wait;
                self.output.path = Sending::Holding;
            }
        }
    }

    fn is_done_with_last_lane(&self) -> bool {
        let has_all_from_tcp = self.input.path == Receiving::Tcp && self.input.leftover.is_empty();
        self.session.lane.is_none() && has_all_from_tcp && (self.output.spool.is_empty() || self.output.is_holding())
    }

    /// The search has ended, with a lane that claims to lead to the peer or with the reason why there is none.
    pub fn handle_search_result(&mut self, kernel: &mut dyn Kernel, result: Result<Box<dyn Lane>, Reason>) {
        if !self.search.is_seeking() {
            return;
        }
        let found = match result {
            // A device that has been there may come back.
            Err(Reason::NoRdmaDevice | Reason::NoRdmaRoute) if self.accounts.best_lane().is_some() => {
                Err(Reason::LinkDown)
            }
            Err(reason) => Err(reason),
            Ok(lane) if kernel.state() != TcpState::Open => {
                lane.retire();
                Err(Reason::HalfClosed)
            }
            Ok(_) if !self.is_done_with_last_lane() => Err(Reason::NotDrained),
            Ok(_) if kernel.written() != Some(self.tcp.offsets.written) => Err(Reason::UntrackedIo),
            Ok(lane) => kernel.nonce().map(|nonce| (lane, nonce)).ok_or(Reason::NoResources),
        };
        match found {
            Ok(found) => {
                let kind = found.0.traits().kind;
                if kind.is_immediate {
                    self.policy.timeouts = self.policy.timeouts_on_host;
                }
                self.accounts.note_lane(kind);
                self.search.phase = Phase::Found;
                self.stall = StallCheck::default();
                self.input.prepare_for_lane();
                // A switch that holds no bytes can take its time.
                self.switch.extensions = if kind.is_immediate { 3 } else { (1 << self.search.failures.min(2)) - 1 };
                self.switch.begin(kernel, found, &self.policy, &mut self.session, &mut self.output, &self.tcp);
            }
            Err(reason) => self.leave(kernel, reason),
        }
        self.advance(kernel);
    }

    fn step_switch(&mut self, kernel: &mut dyn Kernel) {
        if self.switch.minds_fin(&self.session, &self.output) && kernel.has(Events::RDHUP) {
            // The peer's news may have come since the last look.
            self.heed_peer(kernel);
            if self.switch.minds_fin(&self.session, &self.output) {
                self.leave(kernel, Reason::HalfClosed);
            }
        }
        if self.switch.must_show_progress(kernel, &self.session, &self.input) {
            self.input.path = Receiving::Expecting;
            self.guard(kernel);
            self.session.ours.tcp_read = self.tcp.offsets.read;
            self.session.publish(Flags::DRAINED);
        }
        if self.ending.is_release() && !self.output.is_holding() && !self.lacks_required_lane() {
            // The lane is about to be left. A seal would only draw a reset from a peer that is dying.
            return;
        }
        match self.switch.advance(kernel, &mut self.session, &self.input, &mut self.output, &mut self.tcp) {
            Ok(true) => self.accounts.note_switch(),
            Ok(false) if self.switch.step == Step::Live && self.output.is_holding() => {}
            outcome => return self.exit_on(kernel, outcome.map(drop)),
        }
        if self.output.move_to_lane(&mut self.session, &mut self.accounts) {
            self.watch_link(kernel);
            // A peer that has left may have taken its last look at the ring before the held bytes were there.
            self.heed_peer(kernel);
            if let Some(reason) = self.search.deferred.take() {
                self.leave(kernel, reason);
            }
        }
    }

    /// Something has been sent by the lane, so the link must be checked.
    #[inline]
    pub(super) fn watch_link(&mut self, kernel: &mut dyn Kernel) {
        if !self.stall.is_link_in_doubt() {
            self.stall.watch_link(&self.accounts, kernel.now());
            self.guard(kernel);
        }
    }

    /// What the lane cannot send yet must not wait for the program's next call.
    #[inline]
    pub(super) fn watch_backlog(&mut self, kernel: &mut dyn Kernel) {
        if !self.session.is_backed_up && self.session.lane.as_ref().is_some_and(|lane| lane.is_backed_up()) {
            self.advance(kernel);
        }
    }
}
