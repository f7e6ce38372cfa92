//! What a thread does before and after it sleeps on a connection.

use super::Connection;
use crate::sys::fd::Fd;
use crate::sys::poll::{Events, PollEntry};
use crate::wire::Reason;

/// What a thread sleeps on, beside its waker. Either entry may be unused.
#[derive(Clone, Copy)]
pub struct Sources {
    pub bell: PollEntry,
    pub tcp: PollEntry,
    /// Whether the connection lacks the background thread, so that the sleeper must look again soon.
    pub is_unserved: bool,
}

impl Connection {
    /// Arranges for the calling thread to be woken for `events`, or any change. It must look once more before it sleeps.
    pub fn prepare_sleep(&mut self, events: Events) {
        self.answer_late_bell();
        let is_wakeable = !self.needs_stream() || self.sleepers.add_current();
        if !is_wakeable && self.stream.is_plain() && !self.stream.lacks_required_lane() {
            self.stream.pin(Reason::NoResources);
        }
        self.stream.arm(events);
    }

    /// The calling thread is about to sleep in a call of the program's, which keeps the socket open.
    pub fn enter_call(&mut self) {
        self.sleepers.enter_call(self.handle);
    }

    /// The last step before a sleep for `events`. It does the background thread's work, if there is none.
    pub fn begin_sleep(&mut self, events: Events) -> Sources {
        let is_unserved = self.subscription.has_failed() && self.is_ours() && !self.stream.is_off_lane();
        if is_unserved {
            self.stream.advance(&mut self.tcp);
        }
        let delegated = self.stream.delegated();
        let tcp = if delegated.is_empty() { Fd::NONE } else { self.tcp.fd() };
        Sources {
            bell: PollEntry::new(self.stream.bell().unwrap_or(Fd::NONE), Events::IN),
            tcp: PollEntry::new(tcp, (delegated & events) - self.behind_requests()),
            is_unserved,
        }
    }

    /// The bell has woken a call. The call leaves it to the next sleep, so that its answer goes out one system call
    /// sooner. But an epoll set gets no new edge from a bell that is still readable.
    pub fn note_bell(&mut self) {
        self.sleepers.owe_answer();
        if self.is_in_any_set() {
            self.answer_bell();
        }
    }

    pub(super) fn answer_late_bell(&mut self) {
        if self.sleepers.take_owed_answer() {
            self.answer_bell();
        }
    }

    /// The lane's bell is readable. Draining it hides it from all other waiters, so they are woken.
    pub fn answer_bell(&mut self) {
        self.sleepers.take_owed_answer();
        // Until the members are hot, only the bell shows that they may be ready.
        self.heat_registrations();
        if self.is_ours() {
            self.stream.handle_bell(&mut self.tcp);
        }
        if self.requests.is_some() {
            self.news.force();
        }
        self.sleepers.wake();
    }
}
