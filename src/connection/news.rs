//! Passes a connection's changes on: to its asynchronous requests, the socket's other holders, its epoll sets,
//! the background thread and sleeping threads, in that order.

use super::Connection;
use crate::stream::Needs;
use crate::wire::Reason;

pub(super) struct News {
    /// The stream's revision that all of them know of.
    known_revision: u32,
    /// Whether something outside the stream has changed.
    is_forced: bool,
}

impl News {
    pub fn after(known_revision: u32) -> Self {
        Self { known_revision, is_forced: false }
    }

    #[inline]
    pub fn force(&mut self) {
        self.is_forced = true;
    }
}

impl Connection {
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.news.is_forced || self.stream.revision() != self.news.known_revision
    }

    pub(super) fn spread_news(&mut self) {
        self.news.is_forced = false;
        let seen_by_caller = self.stream.revision();
        self.date_transfers();
        self.note_shortage();
        let is_at_work = self.needs_stream() && self.is_ours();
        let needs = if is_at_work { self.serve_requests() } else { Needs::default() };
        if self.is_closed() && !self.is_unsettled() {
            self.finish();
            self.news = News::after(self.stream.revision());
            return;
        }
        if is_at_work {
            self.follow_low_water();
            self.follow_holders();
        }
        if is_at_work && self.is_ours() {
            self.go_direct_if_possible();
            self.update_subscription(needs);
            self.log_changes();
        } else if !self.needs_stream() {
            self.update_subscription(needs);
        }
        if std::mem::replace(&mut self.news.known_revision, self.stream.revision()) != self.stream.revision() {
            self.notify();
        }
        if self.stream.revision() != seen_by_caller {
            // It may have decided to sleep already.
            self.sleepers.wake_caller();
        }
    }

    /// Has all who wait for the connection look at it again.
    pub(super) fn notify(&mut self) {
        self.sleepers.wake();
        self.registrations.heat();
    }

    /// Brings the epoll sets and the background thread up to date. `needs` are those of the asynchronous requests.
    fn update_subscription(&mut self, needs: Needs) {
        let of_registrations = if self.is_closed() { Needs::default() } else { self.update_registrations() };
        let needs = needs.and(of_registrations).and(Needs {
            deadline: self.next_idle_check(),
            tcp: self.knock_events(),
            ..Needs::default()
        });
        if !self.needs_stream() && needs.tcp.is_empty() {
            self.subscription.cancel(self.handle);
        } else if self.subscription.update(self.handle, &self.stream, self.tcp.fd(), needs).is_err() {
            self.go_unserved();
            self.go_direct_if_possible();
            self.update_registrations();
        }
    }

    /// There is no background thread to be had, so there can be no lane.
    fn go_unserved(&mut self) {
        self.stream.engage(&mut self.tcp);
        self.stream.handle_no_lane(&mut self.tcp, Reason::NoResources);
        self.stream.hand_back(&mut self.tcp, Reason::NoResources);
        self.abandon_requests(|_| true);
        self.recall_loans();
        if self.stream.is_plain() {
            self.stream.pin(Reason::NoResources);
        }
        self.note_shortage();
        self.sleepers.wake_caller();
    }

    /// Gets the program's buffers back at once, at the cost of the lane.
    pub(super) fn recall_loans(&mut self) {
        if self.stream.has_loans() {
            self.drop_lane();
            self.serve_requests();
        }
    }
}
