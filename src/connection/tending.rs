//! What the background thread does to a connection. Each method passes over a stream that another process has.

use super::admission::{Stage, admit};
use super::agenda::{AGENDA, Topic};
use super::subscription::Subscription;
use super::{Connection, Waiters};
use crate::lane::Lane;
use crate::setup;
use crate::stream::Stream;
use crate::sys::clock::Instant;
use crate::sys::poll;
use crate::sys::poll::Events;
use crate::transport::Endpoints;
use crate::wire::Reason;

/// What the process can spare for connections that have little traffic.
pub trait Budget {
    /// Whether a descriptor is worth more than an idle lane.
    fn are_descriptors_tight(&mut self) -> bool;
    /// Returns whether there is time for a search that only age has asked for.
    fn try_acquire_search(&mut self, now: Instant) -> bool;
}

impl Connection {
    /// Returns whether the thread may drive the stream.
    fn begin_tending(&mut self) -> bool {
        self.news.recheck();
        let may_work = self.state.needs_stream() && self.check_socket() && self.is_ours();
        if may_work {
            // A wait that does not block must not miss an event while the connection changes. Hot members make it wait
            // for the lock.
            self.waiters.memberships.recheck();
        }
        may_work
    }

    /// One of the descriptors that the connection has subscribed to is ready.
    pub fn handle_event(&mut self, topic: Topic) {
        if !self.begin_tending() {
            return;
        }
        match topic {
            Topic::Bell => self.with_waiters(Waiters::answer_bell),
            Topic::Stream => {
                self.io.advance();
                if self.state.is_managed() {
                    self.ownership.answer_knock(&mut self.io, !self.waiters.is_in_any_set());
                }
            }
            Topic::HangUp => self.io.stream.handle_hang_up(&mut self.io.tcp),
            // The event may be for an earlier lane's alarm.
            _ if self.io.stream.session.alarm().is_none_or(|alarm| poll::now(alarm, Events::IN).is_empty()) => {}
            _ => self.io.drop_lane(),
        }
    }

    pub fn handle_timer(&mut self, time: Instant, budget: &mut dyn Budget) {
        if !(self.subscription.take_timer(time) && self.begin_tending()) {
            return;
        }
        // A knock wakes nobody while the socket has no room.
        if self.ownership.is_owner() && self.state.is_managed() {
            self.ownership.answer_knock(&mut self.io, false);
        }
        let now = Instant::now();
        let Stream { search, tcp, .. } = &mut *self.io.stream;
        if search.may_postpone(now) && !budget.try_acquire_search(now) {
            search.postpone(tcp.offsets(), now);
        }
        if self.io.stream.needs().deadline.is_some_and(|deadline| deadline <= now) {
            let was_waiting = self.io.awaits_eager_answer();
            self.io.stream.handle_timeout(&mut self.io.tcp);
            if was_waiting
                && !self.io.awaits_eager_answer()
                && let Some(peer) = self.state.eager_peer()
            {
                peer.note_silence();
            }
        }
        self.idleness.check(&mut self.io, now, &mut || budget.are_descriptors_tight());
    }

    /// The connection that a lane is wanted for, if one is.
    pub fn sought_endpoints(&self) -> Option<Endpoints> {
        self.state.endpoints().filter(|_| self.subscription.is_seeking())
    }

    /// The NUMA node on which the program uses it, if that matters.
    pub fn numa_node(&self) -> Option<u32> {
        self.subscription.node
    }

    /// The search goes on. If it times out, this says more than that nobody has answered.
    pub fn note_search_trouble(&mut self, reason: Reason) {
        let Stream { search, accounts, .. } = &mut *self.io.stream;
        search.note_trouble(reason, accounts);
        self.journal.note_shortage(&self.io);
    }

    /// The search has ended, with a lane or with the reason why there is none.
    pub fn handle_search_result(&mut self, result: Result<Box<dyn Lane>, Reason>) {
        if !self.begin_tending() {
            return;
        }
        self.subscription.note_search_over(self.handle);
        if !self.io.stream.search.is_seeking() {
            return;
        } else if setup::is_drained() {
            return self.io.stream.drain(&mut self.io.tcp);
        }
        let result = result.and_then(|lane| {
            admit(Stage::Lane(self))?;
            self.with_waiters(|waiters, socket| waiters.memberships.prepare_for_lane(socket))?;
            self.ownership.take_socket_for_lane(&mut self.io).map(|()| lane)
        });
        if let Ok(lane) = &result {
            if !lane.traits().kind.is_immediate && !self.io.options.is_path_judged {
                // The stream is still seeking, so a new search judges the new path.
                return;
            } else if let Some(peer) = self.state.eager_peer() {
                peer.note_answer();
            }
            self.journal.forget_explanation();
        }
        self.io.end_search(result);
    }

    /// The thread has been stopped. If the stream needs one, this update starts another.
    pub fn resubscribe(&mut self) {
        self.subscription = Subscription::default();
        self.news.recheck();
        if self.io.stream.search.is_drained() {
            self.stay_reachable();
        }
    }

    /// The process has been drained, or resumed. A stream that another process has is drained when it next seeks here.
    pub fn heed_drain(&mut self) {
        if !setup::is_drained() {
            self.io.stream.search.resume();
        } else if self.state.is_managed() && self.begin_tending() {
            self.io.stream.drain(&mut self.io.tcp);
        }
    }

    /// Starts the thread for a stream that has no need of it, so that `stat` and `resume` find someone to call.
    pub(super) fn stay_reachable(&self) {
        use Reason::*;
        if let Some(
            Drained | Forked | IoUring | OtherLibc | ProtectedPath | RawCalls | SocketOption | Stdio | UntrackedIo,
        ) = self.io.stream.accounts.reason()
        {
            let _ = AGENDA.lock().start();
        }
    }

    /// Lets churn change the stream's state.
    #[cfg(feature = "churn")]
    pub fn disturb(&mut self, change: impl FnOnce(&mut Stream, &mut dyn crate::stream::Kernel)) {
        if self.state.is_managed() && self.begin_tending() {
            change(&mut self.io.stream, &mut self.io.tcp);
        }
    }
}
