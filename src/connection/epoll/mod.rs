//! A connection's registrations in the program's epoll sets.
//!
//! The kernel's set holds the TCP socket all along. While the stream is plain, it has the program's own flags and data,
//! and the library only notes the events that pass. Otherwise it has a cookie, and its events are only hints, as is the
//! lane's bell, which joins the set too; the stream then says what is ready.
//!
//! A set that is itself waited on is *nested*, and a hint would make it look ready from outside. So there the background
//! thread takes the hints, and the set's wake is readable exactly while a member has an event to give.

mod cookie;
mod events;
mod labels;
mod registration;
mod report;
mod set;
mod sharing;

use std::sync::Arc;

pub use cookie::Cookie;
pub use events::Look;
pub use labels::Label;
use registration::{Change, Registration};
pub(crate) use set::{EverySet, SETS};
pub use set::{Member, Set, SetState};

use super::Connection;
use crate::setup;
use crate::stream::Needs;
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::Reason;

#[derive(Default)]
pub(super) struct Registrations {
    list: Vec<Registration>,
    /// Whether one has outlived its descriptor with the program's data, and so can never get a cookie.
    has_lost_one: bool,
}

/// The program's calls.
impl Connection {
    pub fn is_in_any_set(&self) -> bool {
        !self.registrations.list.is_empty()
    }

    /// Whether the library serves the registration of `fd` in `set`. It may still have to check an event after the kernel
    /// has taken the socket over.
    pub fn serves_in(&self, set: &Set, fd: Fd) -> bool {
        !self.is_left_to_kernel() || self.registrations.place(set, fd).is_some()
    }

    /// Whether the stream has no say, and can get none.
    fn is_left_to_kernel(&self) -> bool {
        !self.needs_stream() && !self.is_fresh()
    }

    fn prepare_registration(&mut self, set: &Set) {
        if self.is_managed() {
            self.engage();
        }
        self.answer_late_bell();
        if set.is_nested() {
            self.news.force();
        }
    }

    /// EPOLL_CTL_ADD.
    pub fn add_to_set(&mut self, set: Arc<Set>, fd: Fd, wanted: EpollEvent) -> Result<()> {
        self.prepare_registration(&set);
        let stream = self.is_managed().then_some(&self.stream);
        match self.registrations.list.iter_mut().find(|registration| registration.is(&set, fd)) {
            Some(parked) if parked.is_parked() => parked.modify(stream, wanted),
            Some(_) => return Err(Errno(libc::EEXIST)),
            None => {
                let registration = Registration::add(self.handle, stream, set, fd, wanted)?;
                self.registrations.forget_closed_sets();
                self.registrations.list.push(registration);
            }
        }
        Ok(())
    }

    /// EPOLL_CTL_MOD.
    pub fn modify_in_set(&mut self, set: &Set, fd: Fd, wanted: EpollEvent) -> Result<()> {
        self.prepare_registration(set);
        let stream = self.is_managed().then_some(&self.stream);
        let place = self.registrations.place(set, fd).ok_or(Errno(libc::ENOENT))?;
        let registration =
            Some(&mut self.registrations.list[place]).filter(|it| !it.is_exclusive()).ok_or(Errno::INVAL)?;
        registration.modify(stream, wanted);
        Ok(())
    }

    /// EPOLL_CTL_DEL. `None` leaves the kernel an entry for the program's own call to delete.
    pub fn remove_from_set(&mut self, set: &Set, fd: Fd) -> Option<Result<()>> {
        let place = self.registrations.list.iter().position(|registration| registration.is(set, fd))?;
        if self.registrations.list[place].is_parked() {
            return Some(Err(Errno(libc::ENOENT)));
        } else if self.stream.is_live() && self.registrations.list[place].park() {
            return Some(Ok(()));
        }
        self.registrations.list[place].remove_label();
        self.registrations.list.remove(place).leave_mute_entry();
        if set.is_nested() {
            self.news.force();
        }
        None
    }

    /// Goes to TCP for good if it is in a set that another process uses too.
    pub fn leave_shared_sets(&mut self) {
        if self.registrations.list.iter().any(|registration| registration.set().lock().is_contested()) {
            self.hand_back(Reason::Shared);
        }
    }

    /// A wait on `set` may have dropped this connection's hints.
    pub fn recover_hints(&mut self, set: &Set) {
        if self.registrations.list.iter().any(|it| std::ptr::eq(it.set(), set) && it.is_judged_by_stream()) {
            self.answer_bell();
        }
    }

    /// `set` has just become nested.
    pub fn note_nesting(&mut self, set: &Set) {
        if self.registrations.list.iter().any(|registration| std::ptr::eq(registration.set(), set)) {
            self.news.force();
        }
    }

    /// Takes the cookies of a socket that the kernel alone serves out of the sets that `is_escaping` picks. That may
    /// cost an edge, but code that knows nothing of the library is about to wait on them.
    pub fn leave_sets(&mut self, is_escaping: impl Fn(&Set) -> bool) {
        if self.is_left_to_kernel() {
            let is_meant = |it: &mut Registration| it.is_own() && !it.is_detached() && is_escaping(it.set());
            self.registrations.list.extract_if(.., is_meant).for_each(|registration| registration.give_back());
        }
    }
}

/// Following the stream.
impl Connection {
    /// For a look at a member that another process has just had.
    #[inline]
    fn catch_up_registrations(&mut self) {
        if self.has_news() {
            self.update_registrations();
        }
    }

    /// Brings the kernel's sets up to date. Returns what the background thread must watch for them.
    pub(super) fn update_registrations(&mut self) -> Needs {
        if !self.is_in_any_set() {
            return Needs::default();
        }
        loop {
            let revision = self.stream.revision();
            let needs = self.follow_stream(!self.stream.is_plain());
            // Looking at the stream may have moved it on.
            if revision == self.stream.revision() {
                return needs;
            }
        }
    }

    fn follow_stream(&mut self, needs_stream: bool) -> Needs {
        if !self.stream.is_live() {
            self.registrations.drop_parked();
        }
        let needs_stream = needs_stream && self.is_managed();
        for place in 0..self.registrations.list.len() {
            let stays = !needs_stream && self.would_show_change(place);
            let registration = &mut self.registrations.list[place];
            registration.set_judge(needs_stream || stays);
            if stays {
                registration.cool();
                registration.show(None);
            } else if registration.is_exposed() {
                registration.heat();
                self.show_readiness(place);
            }
            let stream = self.is_managed().then_some(&self.stream);
            if self.registrations.list[place].update_kernel(stream) == Change::SwallowedEdge {
                self.show_readiness(place);
            }
        }
        if !needs_stream && (self.is_left_to_kernel() || setup::is_drained()) {
            self.registrations.list.iter().for_each(|registration| registration.set().lock().drop_wake_if_unused());
        }
        let exposed = self.registrations.list.iter().filter(|registration| registration.is_exposed());
        let wanted: Events = exposed.map(|registration| registration.wanted() | Events::HUP).collect();
        Needs { tcp: wanted & (self.stream.delegated() | Events::HUP), bell: !wanted.is_empty(), ..Needs::default() }
    }

    /// Why its registrations could not serve a lane, if they could not.
    pub(super) fn obstacle_in_sets(&self) -> Option<(Reason, &'static str)> {
        let Registrations { list, has_lost_one } = &self.registrations;
        if *has_lost_one {
            Some((Reason::SocketOption, "an epoll entry whose descriptor is closed"))
        } else if list.iter().any(Registration::may_have_fired_unseen) {
            Some((Reason::SocketOption, "EPOLLET or EPOLLONESHOT with the same data as another entry"))
        } else {
            let is_contested = |registration: &Registration| registration.set().lock().is_contested();
            list.iter().any(is_contested).then_some((Reason::Shared, "an epoll set that another process uses"))
        }
    }

    /// Makes the registrations ready for a lane, before the peer can answer it by a record on TCP.
    pub(super) fn prepare_registrations_for_lane(&mut self) -> Result<(), Reason> {
        self.registrations.forget_closed_sets();
        for mut set in self.registrations.list.iter().map(|registration| registration.set().lock()) {
            set.enter().then_some(()).ok_or(Reason::Shared)?;
            set.prepare_wake().or(Err(Reason::NoResources))?;
        }
        self.follow_stream(true);
        Ok(())
    }
}

impl Registrations {
    #[inline]
    fn place(&self, set: &Set, fd: Fd) -> Option<usize> {
        self.list.iter().position(|registration| registration.is(set, fd) && !registration.is_parked())
    }

    /// Whether another program would inherit one of the sets.
    pub fn survive_exec(&self) -> bool {
        self.list.iter().any(|registration| registration.set().survives_exec())
    }

    fn forget_closed_sets(&mut self) {
        self.list.retain(|registration| !registration.set().lock().is_closed());
    }

    /// Makes the kernel's sets forget what the program has deleted.
    pub fn drop_parked(&mut self) {
        self.list.extract_if(.., |it| it.is_parked()).for_each(|registration| registration.remove_from_kernel());
    }

    pub fn heat(&mut self) {
        self.list.iter_mut().for_each(Registration::heat);
    }

    /// The socket has begun to connect, so what was reported of it before says nothing.
    pub fn forget_reports(&mut self) {
        self.list.iter_mut().for_each(Registration::forget_report);
    }

    /// `fd` is about to be closed. The kernel keeps a registration for as long as anything holds the socket.
    pub fn close_descriptor(&mut self, fd: Fd, fate: Fate) {
        self.drop_parked();
        if fate == Fate::StaysWithProgram {
            for registration in self.list.iter_mut().filter(|it| it.fd() == fd && it.is_own()) {
                if registration.is_judged_by_stream() { registration.detach() } else { self.has_lost_one = true }
            }
        }
        let is_gone = |registration: &mut Registration| registration.fd() == fd || fate != Fate::StaysWithProgram;
        for registration in self.list.extract_if(.., is_gone).filter(Registration::is_own) {
            registration.remove_label();
            match fate {
                Fate::StaysWithRelative if registration.can_change_silently() => registration.give_back(),
                Fate::Closes | Fate::StaysWithProgram | Fate::StaysWithRelative => {}
                Fate::StaysWithLibrary => registration.remove_from_kernel(),
            }
        }
    }

    /// Registers again after `replace` has put another socket behind the descriptors.
    pub fn across_replacement(&mut self, replace: impl FnOnce()) {
        self.list.iter().for_each(Registration::remove_from_kernel);
        replace();
        self.list.iter_mut().for_each(Registration::add_again);
    }

    /// Another process has had the socket, and may have changed a set that it shares with this one.
    pub fn forget_kernel_state(&mut self) {
        self.list.iter_mut().for_each(Registration::follow_relative);
    }

    /// A child that waits on an inherited set takes over its members. Until then it leaves the set alone.
    pub fn reset_in_child(&mut self, needs_stream: bool) {
        self.list.iter_mut().for_each(|registration| registration.reset_in_child(needs_stream));
    }
}

/// What becomes of a socket when one of its descriptors is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Closes,
    StaysWithProgram,
    /// A forked process may hold it.
    StaysWithRelative,
    StaysWithLibrary,
}
