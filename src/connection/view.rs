//! A connection as the waits see it.

use std::time::Duration;

use super::descriptors::Descriptors;
use super::ownership::Ownership;
use super::pollable::Route;
use super::state::State;
use super::subscription::Subscription;
use super::{Connection, Io, Locked, Mode, Pollable, Sources, Waiters, update_all};
use crate::stream::Edges;
use crate::sys::fd::Fd;
use crate::sys::poll::{Events, PollEntry};
use crate::wire::Reason;

struct View<'a> {
    io: &'a mut Io,
    state: &'a State,
    descriptors: &'a Descriptors,
    ownership: &'a Ownership,
    subscription: &'a Subscription,
}

impl Connection {
    #[inline(always)]
    pub fn with_waiters<T>(&mut self, work: impl FnOnce(&mut Waiters, &mut dyn Pollable) -> T) -> T {
        let Self { io, state, descriptors, ownership, subscription, waiters, .. } = self;
        work(waiters, &mut View { io, state, descriptors, ownership, subscription })
    }
}

impl Locked {
    /// [`Locked::claim`], for the waits.
    #[inline(always)]
    pub fn claim_pollable<T>(self, work: impl FnOnce(&mut Waiters, &mut dyn Pollable) -> T) -> Option<T> {
        self.claim(|connection| connection.with_waiters(work))
    }

    /// [`Locked::update`], for the waits.
    #[inline(always)]
    pub fn update_pollable<T>(self, work: impl FnOnce(&mut Waiters, &mut dyn Pollable) -> T) -> T {
        self.update(|connection| connection.with_waiters(work))
    }
}

/// [`Locked::update_pollable`], for each socket in turn.
pub fn update_all_pollable(mut work: impl FnMut(&mut Waiters, &mut dyn Pollable)) {
    update_all(|connection| connection.with_waiters(&mut work));
}

impl Pollable for View<'_> {
    #[inline]
    fn mode(&self) -> Mode {
        match self.state {
            State::Managed(_) if self.io.stream.is_live() => Mode::OnLane,
            State::Managed(_) if self.io.stream.is_on_tcp() => Mode::OnTcp,
            State::Managed(_) => Mode::Changing,
            State::Fresh => Mode::Unconnected,
            State::Closing(_) => Mode::Closing,
            State::Listening | State::Direct(_) | State::Closed(_) => Mode::KernelOnly,
        }
    }

    fn route(&self) -> Route {
        let session = &self.io.stream.session;
        Route {
            mode: self.mode(),
            delegated: self.io.stream.delegated(),
            bell: session.lane_number().zip(session.bell()),
            has_direct_calls: self.descriptors.has_direct_calls(),
            can_be_watched: !(self.descriptors.has_escaped()
                || self.ownership.is_shared()
                || self.subscription.has_failed()),
        }
    }

    #[inline]
    fn revision(&mut self) -> u32 {
        self.io.stream.revision()
    }

    #[inline]
    fn engage(&mut self) {
        self.io.engage();
    }

    #[inline]
    fn poll(&mut self, wanted: Events) -> Events {
        self.io.poll(wanted)
    }

    fn edges(&mut self) -> Edges {
        self.io.stream.edges(&mut self.io.tcp)
    }

    fn note_refusal(&mut self) {
        self.io.note_refusal();
    }

    #[inline]
    fn expected_wait(&self) -> Option<Duration> {
        self.io.stream.session.expected_wait()
    }

    fn arm(&mut self, wanted: Events, can_be_woken: bool) {
        if !can_be_woken && self.io.stream.is_on_tcp() && !self.io.stream.lacks_required_lane() {
            self.io.pin(Reason::NoResources);
        }
        self.io.stream.arm(wanted);
    }

    fn begin_sleep(&mut self, events: Events) -> Sources {
        // The sleeper does the background thread's work, if there is none.
        let is_unserved = self.subscription.has_failed() && !self.io.stream.is_off_lane();
        if is_unserved {
            self.io.advance();
        }
        let delegated = self.io.stream.delegated();
        let socket = if delegated.is_empty() { Fd::NONE } else { self.io.fd() };
        Sources {
            bell: PollEntry::new(self.io.stream.session.bell().unwrap_or(Fd::NONE), Events::IN),
            kernel: PollEntry::new(socket, (delegated & events) - self.io.requests.events()),
            is_unserved,
        }
    }

    fn answer_bell(&mut self) {
        self.io.stream.handle_bell(&mut self.io.tcp);
        self.io.requests.recheck();
    }
}
