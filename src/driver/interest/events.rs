//! Which events a connection has for its registrations. A change of path neither adds one nor loses one.

use std::os::fd::RawFd;

use libc::{POLLIN, POLLOUT, POLLPRI, POLLRDNORM, POLLWRNORM, epoll_event};

use super::Set;
use super::registration::Judge;
use crate::driver::{Connection, Stage};
use crate::stream::Edges;

/// A member turns cold after this many waits in a row have returned without it.
const QUIET_CALLS: u32 = 256;
const READABLE: u16 = (POLLIN | POLLRDNORM | POLLPRI) as u16;
const WRITABLE: u16 = (POLLOUT | POLLWRNORM) as u16;

/// An event, and the edges that it uses up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Report {
    pub events: u16,
    edges: Edges,
}

impl Report {
    /// Whether the kernel would have had a new edge since the `last` event.
    #[inline]
    fn is_news_after(self, last: Self) -> bool {
        self.events & !last.events != 0
            || self.edges.wakes != last.edges.wakes
            || (self.edges.arrivals > last.edges.arrivals && self.events & READABLE != 0)
            || (self.edges.refusals != last.edges.refusals && self.events & WRITABLE != 0)
    }
}

/// How a wait looks at a hot member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// The first look of a wait, which ages quiet members.
    First,
    Spin,
    /// Every member is armed, and only those that are ready stay hot.
    Arm,
}

impl Connection {
    /// What the registration at `place` has to report now.
    #[inline]
    fn pending(&mut self, place: usize) -> Option<Report> {
        let interest = &self.interests.0[place];
        let (wanted, last) = (interest.wanted.events as i16, interest.reported);
        let counts_edges = interest.is_edge_triggered() || interest.is_exposed();
        let events = if interest.is_spent { 0 } else { self.poll(wanted) as u16 };
        if events == 0 {
            return None;
        }
        let edges = if counts_edges { self.stream.edges(&mut self.tcp) } else { Edges::default() };
        // A call that is in the kernel by itself has yet to say whether it was refused.
        Some(Report { events, edges })
            .filter(|report| self.direct_calls != 0 || last.is_none_or(|last| report.is_news_after(last)))
    }

    fn arm_for(&mut self, place: usize) {
        let interest = &self.interests.0[place];
        let (wanted, writable) = (interest.wanted.events as i16, WRITABLE as i16);
        // Room that is there already is no news, and a send that finds none makes the member hot again.
        let has_room = interest.is_edge_triggered() && self.poll(wanted & writable) & writable != 0;
        self.stream.arm(if has_room { wanted & !writable } else { wanted });
    }

    /// Looks at a hot member for the wait of this number. The event that it gives counts as reported.
    #[inline]
    pub fn take_event(&mut self, set: &Set, fd: RawFd, wait: u64, look: Look) -> Option<epoll_event> {
        let place = self.interests.place(set, fd)?;
        let interest = &mut self.interests.0[place];
        if interest.passed_on_in == wait {
            return None;
        } else if interest.judge != Judge::Stream || set.is_nested() {
            return self.take_event_otherwise(place);
        }
        interest.idle_calls += u32::from(look == Look::First);
        let arms = look == Look::Arm || interest.idle_calls > QUIET_CALLS;
        if arms {
            self.arm_for(place);
        }
        let (report, interest) = (self.pending(place), &mut self.interests.0[place]);
        let event = report.map(|report| interest.fire(report));
        if interest.is_spent || (arms && (event.is_none() || interest.is_edge_triggered())) {
            interest.cool();
        }
        event
    }

    /// A member of a nested set stays hot. One that the kernel has taken over gets a last look, since this wait may
    /// have asked the kernel before that.
    #[cold]
    fn take_event_otherwise(&mut self, place: usize) -> Option<epoll_event> {
        let interest = &self.interests.0[place];
        // The kernel's copy of an event that was given here would leave a nested set readable.
        let is_left_to_kernel = interest.judge != Judge::Stream && interest.set.is_nested();
        let report = if is_left_to_kernel { None } else { self.pending(place) };
        let interest = &mut self.interests.0[place];
        let event = report.map(|report| interest.fire(report));
        if interest.judge == Judge::Stream {
            self.show_readiness(place);
            return event;
        }
        if event.is_some() && interest.would_repeat() {
            interest.judge = Judge::KernelAfterChange;
        } else if interest.is_spent {
            interest.forget_kernel_entry();
        }
        interest.cool();
        self.touch();
        event
    }

    /// The kernel has reported `events` to the wait of this number. Gives the event for the program, if there is one.
    pub fn take_kernel_event(&mut self, set: &Set, fd: RawFd, wait: u64, events: u32) -> Option<epoll_event> {
        let place = self.interests.place(set, fd)?;
        let interest = &mut self.interests.0[place];
        if set.is_nested() {
            // Such a set has no hints, so this is an edge of TCP's own, and an outer wait may have promised it.
            interest.reported = None;
        }
        let report = match interest.judge {
            Judge::Stream => {
                self.heat_interests();
                return None;
            }
            _ if interest.is_spent => return None,
            _ if wait <= interest.changed_in => self.pending(place),
            Judge::KernelAfterChange => {
                interest.judge = Judge::Kernel;
                self.pending(place)
            }
            Judge::Kernel => {
                // Only a stream that may yet become the judge needs to know what this event has covered.
                let counts_edges = interest.is_edge_triggered() && self.is_open();
                let edges = if counts_edges { self.stream.edges(&mut self.tcp) } else { Edges::default() };
                Some(Report { events: events as u16, edges })
            }
        };
        let interest = &mut self.interests.0[place];
        interest.cool();
        let event = report.map(|report| interest.fire(report));
        if event.is_some() {
            interest.passed_on_in = wait;
        } else if !interest.would_repeat() {
            // A one-shot entry has been disarmed for nothing.
            interest.forget_kernel_entry();
        }
        // Given back at another time, its cookie could already be on its way to a wait that would not know it.
        let is_settled = self.is_direct() && self.stage != Stage::Fresh;
        if is_settled && self.interests.0[place].can_change_silently() {
            self.interests.0.remove(place).give_back();
        }
        self.dirty |= event.is_none();
        event
    }

    /// The kernel has reported an entry of [`super::Cookie::Detached`].
    pub fn take_detached_hint(&mut self) {
        if self.is_direct() {
            self.interests.0.iter_mut().filter(|it| it.is_detached()).for_each(|interest| interest.reported = None);
        }
        self.heat_interests();
    }

    /// Has every registration looked at again.
    pub fn heat_interests(&mut self) {
        for interest in &mut self.interests.0 {
            interest.heat();
            self.dirty |= interest.is_exposed();
        }
    }

    pub(super) fn show_readiness(&mut self, place: usize) {
        self.arm_for(place);
        let report = self.pending(place);
        self.interests.0[place].show(report);
    }

    /// Makes a nested set's readiness true, as far as this member has a part in it.
    pub fn expose(&mut self, set: &Set, fd: RawFd) {
        match self.interests.place(set, fd) {
            Some(place) if self.interests.0[place].judge == Judge::Stream => self.show_readiness(place),
            Some(place) => self.interests.0[place].cool(),
            None => {}
        }
    }

    /// Whether leaving a registration to the kernel now would make a nested set ready with nothing to give. Until that
    /// changes the background thread watches the socket for it, if there is one that can.
    pub(super) fn would_show_change(&mut self, place: usize) -> bool {
        let interest = &self.interests.0[place];
        let wanted = interest.wanted.events as i16;
        let can_watch = !self.has_escaped && self.share.is_none() && !self.watched.has_failed;
        can_watch
            && interest.is_exposed()
            && interest.would_repeat()
            && self.poll(wanted) != 0
            && self.pending(place).is_none()
    }
}
