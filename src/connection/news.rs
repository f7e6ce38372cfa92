//! The one place where a connection's changes are passed on: to its asynchronous requests, the socket's other holders,
//! its epoll sets, the background thread and sleeping threads, in that order.

use std::mem::{Discriminant, discriminant};

use super::Connection;
use super::ownership::Standing;
use super::state::State;
use crate::stream::Needs;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::wire::Reason;

/// What those others depend on. It is compared after each update, so a change to it needs no announcement.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Outline {
    /// The stream's revision, and the events that asynchronous requests take. Sleepers are woken for these.
    readiness: (u32, Events),
    state: Discriminant<State>,
    standing: Standing,
    is_shared_and_in_set: bool,
    fd: Fd,
    has_descriptors: bool,
}

#[derive(Default)]
pub(super) struct News {
    /// What all of them know.
    known: Option<Outline>,
    is_due: bool,
}

impl News {
    /// What the background thread was asked for has been cancelled or used up, so it must be asked again.
    pub fn recheck(&mut self) {
        self.is_due = true;
    }
}

impl Connection {
    #[inline]
    fn outline(&mut self) -> Outline {
        Outline {
            readiness: (self.io.stream.revision(), self.io.requests.events()),
            state: discriminant(&self.state),
            standing: self.ownership.standing(),
            is_shared_and_in_set: self.ownership.is_shared() && self.waiters.is_in_any_set(),
            fd: self.io.fd(),
            has_descriptors: !self.descriptors.is_empty(),
        }
    }

    #[inline]
    pub(super) fn has_news(&mut self) -> bool {
        if self.io.needs_look {
            self.io.needs_look = false;
            self.waiters.memberships.recheck();
        }
        Some(self.outline()) != self.news.known
            || self.news.is_due
            || self.io.requests.are_due()
            || self.waiters.memberships.is_stale()
    }

    pub(super) fn spread_news(&mut self) {
        let seen_by_caller = self.io.stream.revision();
        self.follow_reuse();
        self.news.is_due = false;
        self.waiters.memberships.forget_staleness();
        self.activity.date_transfers(&mut self.io);
        self.journal.note_shortage(&self.io);
        let is_at_work = self.state.needs_stream() && self.is_ours();
        let needs = if is_at_work { self.io.serve_requests() } else { Needs::default() };
        if self.state.is_closed() && !self.is_unsettled() {
            self.finish();
            self.news.known = Some(self.outline());
            return;
        }
        if is_at_work {
            self.io.options.follow_low_water(self.io.fd(), self.io.stream.delegated());
            self.ownership.follow_stream(&mut self.io, self.state.is_managed() && !self.waiters.is_in_any_set());
            self.ownership.follow_sets(&self.io, self.waiters.is_in_any_set());
            if self.state.is_managed() && self.ownership.must_tell_of_pin(&self.io) {
                let reason = self.journal.reason(&self.io, &self.ownership);
                self.ownership.tell_of_pin(&self.io, reason.unwrap_or(Reason::Shared));
            }
        }
        if !self.is_ours() {
            self.subscription.cancel(self.handle);
        } else {
            self.go_direct_if_possible();
            self.update_subscription(needs);
            if is_at_work {
                self.journal.log_changes(&self.io, &self.ownership);
            }
        }
        let outline = self.outline();
        if self.news.known.replace(outline).is_none_or(|known| known.readiness != outline.readiness) {
            self.waiters.notify();
        }
        if outline.readiness.0 != seen_by_caller {
            // It may have decided to sleep already.
            self.waiters.sleepers.wake_caller();
        }
    }

    /// Brings the epoll sets and the background thread up to date. `needs` are those of the asynchronous requests.
    fn update_subscription(&mut self, needs: Needs) {
        let update_sets = |this: &mut Self| match this.state.is_closed() {
            true => Needs::default(),
            false => this.with_waiters(|waiters, socket| waiters.memberships.update(socket)),
        };
        let sits_out = self.sits_out();
        let needs = needs.and(update_sets(self));
        let sits_out = sits_out && needs == Needs::default();
        let needs = needs.and(Needs {
            deadline: Instant::earliest([self.idleness.next_check(&self.io.stream), self.ownership.deadline()]),
            tcp: self.ownership.knock_events(&self.io, self.state.needs_stream() && !self.waiters.is_in_any_set()),
            ..Needs::default()
        });
        if sits_out || (!self.state.needs_stream() && needs.tcp.is_empty()) {
            self.subscription.cancel(self.handle);
        } else if self.subscription.update(self.handle, &self.io.stream, self.io.fd(), needs).is_err() {
            // There is no background thread to be had, so there can be no lane.
            self.io.engage();
            self.io.end_search(Err(Reason::NoResources));
            self.io.hand_back(Reason::NoResources);
            self.io.abandon_requests(|_| true);
            self.io.recall_loans();
            if self.io.stream.is_on_tcp() {
                self.io.pin(Reason::NoResources);
            }
            self.journal.note_shortage(&self.io);
            self.waiters.sleepers.wake_caller();
            self.go_direct_if_possible();
            update_sets(self);
        }
    }
}
