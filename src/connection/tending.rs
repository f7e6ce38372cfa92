//! What the background thread does to a connection. Each method passes over a stream that another process has.

use super::Connection;
use super::admission::{Stage, admit};
use super::agenda::{AGENDA, Topic};
use super::peers::Peer;
use super::subscription::Subscription;
use crate::lane::Lane;
use crate::setup;
use crate::sys::clock::Instant;
use crate::sys::poll;
use crate::sys::poll::Events;
use crate::transport::Endpoints;
use crate::wire::Reason;

/// What the process can spare for connections that have little traffic.
pub trait Means {
    /// Whether a descriptor is worth more than an idle lane.
    fn are_descriptors_tight(&mut self) -> bool;
    /// Returns whether there is time for a search that only age has asked for.
    fn spend_on_search(&mut self, now: Instant) -> bool;
}

impl Connection {
    /// Returns whether the thread may drive the stream.
    fn begin_tending(&mut self) -> bool {
        self.news.force();
        let may_work = self.needs_stream() && self.check_socket() && self.is_ours();
        if may_work {
            // A wait that does not block must not miss an event while the connection changes. Hot members make it wait
            // for the lock.
            self.heat_registrations();
        }
        may_work
    }

    /// One of the descriptors that the connection has subscribed to is ready.
    pub fn handle_event(&mut self, topic: Topic) {
        if !self.begin_tending() {
            return;
        }
        match topic {
            Topic::Bell => self.answer_bell(),
            Topic::Stream => {
                self.advance();
                self.answer_holders();
            }
            Topic::HangUp => self.stream.handle_hang_up(&mut self.tcp),
            // The event may be for an earlier lane's alarm.
            _ if self.stream.alarm().is_none_or(|alarm| poll::now(alarm, Events::IN).is_empty()) => {}
            _ => self.drop_lane(),
        }
    }

    pub fn handle_timer(&mut self, time: Instant, means: &mut dyn Means) {
        if !(self.subscription.take_timer(time) && self.begin_tending()) {
            return;
        }
        // A knock wakes nobody while the socket has no room.
        if self.owns_shared_socket() {
            self.answer_holders();
        }
        let now = Instant::now();
        if self.stream.may_postpone_search(now) && !means.spend_on_search(now) {
            self.stream.postpone_search(now);
        }
        if self.stream.needs().deadline.is_some_and(|deadline| deadline <= now) {
            let was_waiting = self.stream.awaits_eager_answer();
            self.stream.handle_timeout(&mut self.tcp);
            if was_waiting && !self.stream.awaits_eager_answer() {
                self.eager_peer().into_iter().for_each(Peer::note_silence);
            }
        }
        self.check_idleness(now, &mut || means.are_descriptors_tight());
    }

    /// The connection that a lane is wanted for, if one is.
    pub fn sought_endpoints(&self) -> Option<Endpoints> {
        self.endpoints().filter(|_| self.subscription.is_seeking())
    }

    /// The search goes on. If it times out, this says more than that nobody has answered.
    pub fn note_search_trouble(&mut self, reason: Reason) {
        self.stream.note_search_trouble(reason);
        self.note_shortage();
    }

    /// The search has ended, with a lane or with the reason why there is none.
    pub fn handle_search_result(&mut self, result: Result<Box<dyn Lane>, Reason>) {
        if !self.begin_tending() {
            return;
        }
        self.subscription.note_search_over(self.handle);
        if !self.stream.needs().seeking {
            return;
        } else if setup::is_drained() {
            return self.stream.drain(&mut self.tcp);
        }
        match result.and_then(|lane| self.prepare_for_lane().map(|()| lane)) {
            // The stream is still seeking, so a new search judges the new path.
            Ok(lane) if !lane.traits().kind.is_immediate && !self.options.is_path_judged() => {}
            Ok(lane) => {
                self.eager_peer().into_iter().for_each(Peer::note_answer);
                self.journal.explanation = None;
                self.stream.handle_lane(&mut self.tcp, lane);
            }
            Err(reason) => self.stream.handle_no_lane(&mut self.tcp, reason),
        }
    }

    fn prepare_for_lane(&mut self) -> Result<(), Reason> {
        admit(Stage::Lane(self))?;
        self.prepare_registrations_for_lane()?;
        self.take_socket_for_lane()
    }

    /// The thread has been stopped. If the stream needs one, this update starts another.
    pub fn resubscribe(&mut self) {
        self.subscription = Subscription::default();
        self.news.force();
        if self.stream.is_drained() {
            self.stay_reachable();
        }
    }

    /// The process has been drained, or resumed. A stream that another process has is drained when it next seeks here.
    pub fn heed_drain(&mut self) {
        if !setup::is_drained() {
            self.stream.resume_search();
        } else if self.is_managed() && self.begin_tending() {
            self.stream.drain(&mut self.tcp);
        }
    }

    /// Starts the thread for a stream that has no need of it, so that `stat` and `resume` find someone to call.
    pub(super) fn stay_reachable(&self) {
        use Reason::*;
        if let Some(
            Drained | Forked | IoUring | OtherLibc | ProtectedPath | RawCalls | SocketOption | Stdio | UntrackedIo,
        ) = self.stream.reason()
        {
            let _ = AGENDA.lock().start();
        }
    }

    /// Lets churn change the stream's state.
    #[cfg(feature = "churn")]
    pub fn disturb(&mut self, change: impl FnOnce(&mut crate::stream::Stream, &mut dyn crate::stream::Kernel)) {
        if self.is_managed() && self.begin_tending() {
            change(&mut self.stream, &mut self.tcp);
        }
    }
}
