//! Which events a socket has for its registrations. A change of path neither adds one nor loses one.

use super::registration::Trust;
use super::report::Report;
use super::{Cookie, Memberships, Set};
use crate::connection::{Mode, Pollable};
use crate::stream::Edges;
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;

/// How a wait looks at a hot member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// The first look of a wait, which ages quiet members by so many waits.
    First(u32),
    Spin,
    /// Every member is armed, and only those that are ready stay hot.
    Arm,
}

impl Look {
    /// The first look at so many hot members. Many no longer fit the cache, and a look at each then costs several times
    /// as much. So they turn cold sooner.
    pub fn first(members: usize) -> Self {
        Self::First(if members <= 100 { 1 } else { 4 })
    }
}

impl Memberships {
    /// What the registration at `place` has to report now.
    #[inline]
    fn pending(&mut self, socket: &mut dyn Pollable, place: usize) -> Option<Report> {
        let registration = &self.list[place];
        let counts_edges = registration.is_edge_triggered() || registration.is_exposed();
        let events = if registration.is_armed() { socket.poll(registration.wanted()) } else { Events::empty() };
        if events.is_empty() {
            return None;
        }
        let edges = if counts_edges { socket.edges() } else { Edges::default() };
        // A call that is in the kernel by itself has yet to say whether it was refused.
        Some(Report { events, edges })
            .filter(|&report| self.list[place].is_news(report) || socket.route().has_direct_calls)
    }

    fn arm_for(&mut self, socket: &mut dyn Pollable, place: usize) {
        let registration = &self.list[place];
        let wanted = registration.wanted();
        // Room that is there already is no news, and a send that finds none makes the member hot again.
        let has_room =
            registration.is_edge_triggered() && socket.poll(wanted & Events::WRITABLE).intersects(Events::WRITABLE);
        socket.arm(wanted - Events::WRITABLE.when(has_room), true);
    }

    /// Looks at a hot member for the wait of this number. The event that it gives counts as reported.
    #[inline]
    pub fn take_event(
        &mut self,
        socket: &mut dyn Pollable,
        set: &Set,
        fd: Fd,
        wait: u64,
        look: Look,
    ) -> Option<EpollEvent> {
        self.catch_up(socket);
        let place = self.place(set, fd)?;
        let registration = &mut self.list[place];
        if registration.was_passed_on_in(wait) {
            return None;
        } else if !registration.is_judged_by_library() || set.is_nested() {
            return self.take_event_otherwise(socket, place);
        }
        let arms = registration.age(if let Look::First(waits) = look { waits } else { 0 }) || look == Look::Arm;
        if arms {
            self.arm_for(socket, place);
        }
        let report = self.pending(socket, place);
        let registration = &mut self.list[place];
        let event = report.map(|report| registration.fire(report));
        if !registration.is_armed() || (arms && (event.is_none() || registration.is_edge_triggered())) {
            registration.cool();
        }
        event
    }

    /// For a member of a nested set, and for one that the kernel has taken over. That gets a last look, since this
    /// wait may have asked the kernel before.
    #[cold]
    fn take_event_otherwise(&mut self, socket: &mut dyn Pollable, place: usize) -> Option<EpollEvent> {
        let registration = &self.list[place];
        // The kernel's copy of an event that was given here would leave a nested set readable.
        let is_left_to_kernel = !registration.is_judged_by_library() && registration.set().is_nested();
        let report = if is_left_to_kernel { None } else { self.pending(socket, place) };
        let registration = &mut self.list[place];
        let event = report.map(|report| registration.fire(report));
        if registration.is_judged_by_library() {
            self.show_readiness(socket, place);
        } else {
            registration.end_last_look(event.is_some());
            self.is_stale = true;
        }
        event
    }

    /// Whether an event with the data that the program has given `fd` can be this socket's.
    pub fn owns_labelled_event(&self, set: &Set, fd: Fd, wait: u64) -> bool {
        self.place(set, fd).is_some_and(|place| self.list[place].may_have_sent_data_to(wait))
    }

    /// The kernel has reported an event in a set that another process uses too. There it is always right.
    pub fn note_labelled_event(&mut self, set: &Set, fd: Fd, wait: u64) {
        if let Some(place) = self.place(set, fd) {
            self.list[place].note_passed_on(wait);
        }
    }

    /// The kernel has reported `event` to the wait of this number. Gives the event for the program, if there is one.
    pub fn take_kernel_event(
        &mut self,
        socket: &mut dyn Pollable,
        set: &Set,
        fd: Fd,
        wait: u64,
        event: EpollEvent,
    ) -> Option<EpollEvent> {
        let events = Events::from_epoll(event.flags);
        let has_cookie = Cookie::decode(event.data).is_some();
        self.catch_up(socket);
        let place = self.place(set, fd)?;
        let trust = self.list[place].weigh_kernel_event(wait, has_cookie);
        let report = match trust {
            Trust::Hint => {
                self.recheck();
                return None;
            }
            Trust::None => return None,
            Trust::Doubted => self.pending(socket, place),
            Trust::Whole => {
                // Only a stream that may yet become the judge needs to know what this event has covered.
                let counts_edges = self.list[place].is_edge_triggered() && socket.mode().is_managed();
                let edges = if counts_edges { socket.edges() } else { Edges::default() };
                Some(Report { events, edges })
            }
        };
        let event = self.list[place].pass_on(wait, report, trust);
        // Forgotten at another time, its cookie could still be on its way to a wait that would not know it.
        // So could a second event for a one-shot entry that is still armed.
        if socket.mode() == Mode::KernelOnly && event.is_some() && self.list[place].can_change_silently() {
            self.list.remove(place).give_back();
        }
        if event.is_none() || trust == Trust::Doubted {
            self.is_stale = true;
        }
        event
    }

    /// The kernel has reported an entry of [`Cookie::Detached`].
    pub fn take_detached_hint(&mut self, mode: Mode) {
        if mode == Mode::KernelOnly {
            self.list.iter_mut().filter(|it| it.is_detached()).for_each(|it| it.forget_report());
        }
        self.recheck();
    }

    pub(super) fn show_readiness(&mut self, socket: &mut dyn Pollable, place: usize) {
        self.arm_for(socket, place);
        let report = self.pending(socket, place);
        let registration = &mut self.list[place];
        registration.show(report);
        if registration.can_rest() && socket.mode() == Mode::OnLane {
            registration.cool();
        }
        registration.set().lock().expected_wait = socket.expected_wait();
    }

    /// Makes a nested set's readiness true, as far as this member has a part in it.
    pub fn expose(&mut self, socket: &mut dyn Pollable, set: &Set, fd: Fd) {
        self.catch_up(socket);
        match self.place(set, fd) {
            Some(place) if self.list[place].is_judged_by_library() => self.show_readiness(socket, place),
            Some(place) => self.list[place].cool(),
            None => {}
        }
    }

    /// Whether leaving a registration to the kernel now would make a nested set ready with nothing to give. Until that
    /// changes the background thread watches the socket for it, if there is one that can.
    pub(super) fn would_show_change(&mut self, socket: &mut dyn Pollable, place: usize) -> bool {
        let registration = &self.list[place];
        registration.is_exposed()
            && socket.route().can_be_watched
            && registration.would_repeat()
            && !socket.poll(registration.wanted()).is_empty()
            && self.pending(socket, place).is_none()
    }
}
