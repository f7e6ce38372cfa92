//! A socket's registrations in the program's epoll sets.
//!
//! The kernel's set holds the TCP socket all along. While the stream is on TCP, it has the program's own flags and data,
//! and the library only notes the events that pass. Otherwise it has a cookie, and its events are only hints, as is the
//! lane's bell, which joins the set too; the stream then says what is ready.
//!
//! A set that is itself waited on is *nested*, and a hint would make it look ready from outside. So its wake is readable
//! exactly while a member has an event to give, and its bells are in an instance of the library's own. A thread in poll
//! sleeps on that too. For any other waiter, the background thread takes the hints.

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

use super::pollable::Route;
use super::{Handle, Mode, Pollable};
use crate::setup;
use crate::stream::Needs;
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::Reason;

#[derive(Default)]
pub struct Memberships {
    list: Vec<Registration>,
    /// Whether one has outlived its descriptor with the program's data, and so can never get a cookie.
    has_lost_one: bool,
    /// The socket's revision that the kernel's sets know of.
    revision: u32,
    /// Whether they need an update even at that revision.
    is_stale: bool,
}

/// The program's calls.
impl Memberships {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Whether the library serves the registration of `fd` in `set`. It may still have to check an event after the kernel
    /// has taken the socket over.
    pub fn serves(&self, mode: Mode, set: &Set, fd: Fd) -> bool {
        mode != Mode::KernelOnly || self.place(set, fd).is_some()
    }

    /// Whether `fd` is registered in `set`, or has been left there after the program deleted it.
    #[inline]
    pub fn has_entry(&self, set: &Set, fd: Fd) -> bool {
        self.list.iter().any(|registration| registration.is(set, fd))
    }

    /// EPOLL_CTL_ADD.
    pub(super) fn add(
        &mut self,
        handle: Handle,
        route: Route,
        set: &Arc<Set>,
        fd: Fd,
        wanted: EpollEvent,
    ) -> Result<()> {
        self.is_stale |= set.is_nested();
        match self.list.iter_mut().find(|registration| registration.is(set, fd)) {
            Some(parked) if parked.is_parked() => parked.modify(route, wanted),
            Some(_) => return Err(Errno(libc::EEXIST)),
            None => {
                let registration = Registration::add(handle, route, set.clone(), fd, wanted)?;
                self.forget_closed_sets();
                self.list.push(registration);
            }
        }
        Ok(())
    }

    /// EPOLL_CTL_MOD.
    pub(super) fn modify(&mut self, route: Route, set: &Set, fd: Fd, wanted: EpollEvent) -> Result<()> {
        self.is_stale |= set.is_nested();
        let place = self.place(set, fd).ok_or(Errno(libc::ENOENT))?;
        let registration = Some(&mut self.list[place]).filter(|it| !it.is_exclusive()).ok_or(Errno::INVAL)?;
        registration.modify(route, wanted);
        Ok(())
    }

    /// EPOLL_CTL_DEL. `None` leaves the kernel an entry for the program's own call to delete.
    pub fn remove(&mut self, mode: Mode, set: &Set, fd: Fd) -> Option<Result<()>> {
        let place = self.list.iter().position(|registration| registration.is(set, fd))?;
        if self.list[place].is_parked() {
            return Some(Err(Errno(libc::ENOENT)));
        } else if mode == Mode::OnLane && self.list[place].park() {
            return Some(Ok(()));
        }
        self.list[place].remove_label();
        self.list.remove(place).leave_mute_entry();
        self.is_stale |= set.is_nested();
        None
    }

    /// Whether one of the sets is used by another process too.
    pub fn has_shared_set(&self) -> bool {
        self.list.iter().any(|registration| registration.set().lock().is_contested())
    }

    pub(super) fn takes_hints_from(&self, set: &Set) -> bool {
        self.list.iter().any(|it| std::ptr::eq(it.set(), set) && it.is_judged_by_library())
    }

    /// `set` has just become nested, or has come to need the background thread.
    pub fn note_nesting(&mut self, set: &Set) {
        self.is_stale |= self.list.iter().any(|registration| std::ptr::eq(registration.set(), set));
    }

    /// Takes the cookies of a socket that the kernel alone serves out of the sets that `is_escaping` picks. That may
    /// cost an edge, but code that knows nothing of the library is about to wait on them.
    pub fn leave(&mut self, mode: Mode, is_escaping: impl Fn(&Set) -> bool) {
        if mode == Mode::KernelOnly {
            let is_meant = |it: &mut Registration| it.is_own() && !it.is_detached() && is_escaping(it.set());
            self.list.extract_if(.., is_meant).for_each(|registration| registration.give_back());
        }
    }
}

/// Following the socket.
impl Memberships {
    #[inline]
    pub(super) fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The caller updates them next, unless another process has the socket.
    pub(super) fn forget_staleness(&mut self) {
        self.is_stale = false;
    }

    /// For a look at a member that another process has just had.
    #[inline]
    fn catch_up(&mut self, socket: &mut dyn Pollable) {
        if self.is_stale || self.revision != socket.revision() {
            self.update(socket);
        }
    }

    /// Brings the kernel's sets up to date. Returns what the background thread must watch for them.
    pub(super) fn update(&mut self, socket: &mut dyn Pollable) -> Needs {
        loop {
            self.revision = socket.revision();
            let needs = if self.is_empty() { Needs::default() } else { self.follow(socket, false) };
            // Looking at the socket may have moved it on.
            if self.revision == socket.revision() {
                return needs;
            }
        }
    }

    fn follow(&mut self, socket: &mut dyn Pollable, expects_lane: bool) -> Needs {
        let mode = socket.mode();
        if mode != Mode::OnLane {
            self.drop_parked();
        }
        let needs_library = mode.is_judged_by_library() || (expects_lane && mode.is_managed());
        for place in 0..self.list.len() {
            let stays = !needs_library && self.would_show_change(socket, place);
            let registration = &mut self.list[place];
            registration.set_judge(needs_library || stays);
            if stays {
                registration.cool();
                registration.show(None);
            } else if registration.is_exposed() {
                registration.heat();
                self.show_readiness(socket, place);
            }
            if self.list[place].update_kernel(socket.route()) == Change::SwallowedEdge {
                self.show_readiness(socket, place);
            }
        }
        if !needs_library && (mode == Mode::KernelOnly || setup::is_drained()) {
            self.list.iter().for_each(|registration| registration.set().lock().drop_wake_if_unused());
        }
        let exposed = self.list.iter().filter(|registration| registration.is_exposed());
        let wanted: Events = exposed.map(|registration| registration.wanted() | Events::HUP).collect();
        Needs {
            tcp: wanted & (socket.route().delegated | Events::HUP),
            bell: self.list.iter().any(Registration::needs_thread),
            ..Needs::default()
        }
    }

    /// Why they could not serve a lane, if they could not.
    pub(super) fn obstacle(&self) -> Option<(Reason, &'static str)> {
        if self.has_lost_one {
            Some((Reason::SocketOption, "an epoll entry whose descriptor is closed"))
        } else if self.list.iter().any(Registration::may_have_fired_unseen) {
            Some((Reason::SocketOption, "EPOLLET or EPOLLONESHOT with the same data as another entry"))
        } else {
            self.has_shared_set().then_some((Reason::Shared, "an epoll set that another process uses"))
        }
    }

    /// Makes them ready for a lane, before the peer can answer it by a record on TCP.
    pub(super) fn prepare_for_lane(&mut self, socket: &mut dyn Pollable) -> Result<(), Reason> {
        self.forget_closed_sets();
        for mut set in self.list.iter().map(|registration| registration.set().lock()) {
            set.enter().then_some(()).ok_or(Reason::Shared)?;
            set.prepare_wake().or(Err(Reason::NoResources))?;
        }
        self.follow(socket, true);
        Ok(())
    }
}

/// The socket's life.
impl Memberships {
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

    pub(super) fn heat(&mut self) {
        self.list.iter_mut().for_each(Registration::heat);
    }

    /// Has every registration looked at again, also those of nested sets.
    pub(super) fn recheck(&mut self) {
        self.heat();
        self.is_stale |= self.list.iter().any(Registration::is_exposed);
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
                if registration.is_judged_by_library() { registration.detach() } else { self.has_lost_one = true }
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

    /// This process uses the socket again. If another has had it meanwhile, that may have changed a set which both have.
    pub(super) fn note_wake(&mut self, has_other_used_it: bool) {
        self.is_stale = true;
        if has_other_used_it {
            self.list.iter_mut().for_each(Registration::follow_relative);
        }
    }

    /// A child that waits on an inherited set takes over its members. Until then it leaves the set alone.
    pub fn reset_in_child(&mut self, needs_library: bool) {
        self.list.iter_mut().for_each(|registration| registration.reset_in_child(needs_library));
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
