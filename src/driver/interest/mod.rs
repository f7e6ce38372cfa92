//! A connection's registrations in the program's epoll sets.
//!
//! The kernel's set holds the TCP socket all along, under a cookie in place of the program's data. While the stream is
//! plain, the kernel's events are passed on. Otherwise they are only hints, as is the lane's bell, which joins the set
//! too; the stream then says what is ready. Once the kernel alone serves the socket, it gets the program's data back at
//! the next event, unless it is edge-triggered or one-shot.
//!
//! A set that is itself waited on is *nested*, and a hint would make it look ready from outside. So there the background
//! thread takes the hints, and the set's wake is readable exactly while a member has an event to give.

mod cookie;
mod events;
mod registration;
mod set;

use std::os::fd::RawFd;
use std::sync::Arc;

pub use cookie::Cookie;
pub use events::Look;
use libc::{POLLHUP, epoll_event};
use registration::{Change, Interest, Judge};
pub use set::{Member, Set, State};

use super::{Connection, Handle};
use crate::stream::{Needs, Stream};
use crate::sys::Result;

#[derive(Default)]
pub struct Interests(Vec<Interest>);

impl Connection {
    /// Brings the kernel's sets up to date. Returns what the background thread must watch for them.
    pub(super) fn update_interests(&mut self) -> Needs {
        if self.interests.is_empty() {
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
            self.interests.drop_parked();
        }
        let needs_stream = needs_stream && self.is_open();
        for place in 0..self.interests.0.len() {
            let stays = !needs_stream && self.would_show_change(place);
            let interest = &mut self.interests.0[place];
            interest.set_judge(needs_stream || stays);
            if stays {
                interest.cool();
                interest.show(None);
            } else if interest.is_exposed() {
                interest.heat();
                self.show_readiness(place);
            }
            let stream = self.is_open().then_some(&self.stream);
            if self.interests.0[place].update_kernel(stream) == Change::SwallowedEdge {
                self.show_readiness(place);
            }
        }
        let exposed = self.interests.0.iter().filter(|interest| interest.is_exposed());
        let wanted = exposed.fold(0, |all, interest| all | interest.wanted.events as i16 | POLLHUP);
        Needs { tcp: wanted & (self.stream.delegated() | POLLHUP), bell: wanted != 0, ..Needs::default() }
    }

    /// Makes the registrations ready for a lane, before the peer can answer it by a record on TCP.
    pub(super) fn prepare_interests_for_lane(&mut self) -> Result<()> {
        self.interests.0.retain(|interest| !interest.set.lock().is_closed());
        self.interests.0.iter().try_for_each(|interest| interest.set.lock().prepare_wake())?;
        if self.interests.0.iter().any(|interest| interest.set.is_nested()) {
            self.follow_stream(true);
        }
        Ok(())
    }
}

impl Interests {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    fn place(&self, set: &Set, fd: RawFd) -> Option<usize> {
        self.0.iter().position(|interest| interest.is(set, fd) && !interest.is_parked)
    }

    pub fn find(&mut self, set: &Set, fd: RawFd) -> Option<&mut Interest> {
        self.place(set, fd).map(|place| &mut self.0[place])
    }

    pub fn has(&self, set: &Set, fd: RawFd) -> bool {
        self.place(set, fd).is_some()
    }

    pub fn is_in(&self, set: &Set) -> bool {
        self.0.iter().any(|interest| std::ptr::eq(&*interest.set, set))
    }

    /// Deletes a registration on a live lane without a system call. Returns whether there was one.
    pub fn park(&mut self, set: &Set, fd: RawFd) -> bool {
        self.find(set, fd).is_some_and(Interest::park)
    }

    pub fn is_parked(&self, set: &Set, fd: RawFd) -> bool {
        self.0.iter().any(|interest| interest.is_parked && interest.is(set, fd))
    }

    /// Makes the kernel's sets forget what the program has deleted.
    pub(super) fn drop_parked(&mut self) {
        self.0.extract_if(.., |interest| interest.is_parked).for_each(|interest| interest.remove_from_kernel());
    }

    /// `stream` is `None` for a socket that is not connected yet.
    pub fn add(
        &mut self,
        handle: Handle,
        stream: Option<&Stream>,
        set: Arc<Set>,
        fd: RawFd,
        wanted: epoll_event,
    ) -> Result<()> {
        if let Some(parked) = self.0.iter_mut().find(|interest| interest.is(&set, fd)) {
            parked.modify(stream, wanted);
            return Ok(());
        }
        let interest = Interest::add(handle, stream, set, fd, wanted)?;
        self.0.retain(|old| !old.set.lock().is_closed());
        self.0.push(interest);
        Ok(())
    }

    /// Forgets a registration, and leaves the kernel an entry for the program's own call to delete.
    pub fn remove(&mut self, set: &Set, fd: RawFd) {
        self.0.extract_if(.., |interest| interest.is(set, fd)).for_each(Interest::leave_mute_entry);
    }

    /// Takes the cookies of a socket that the kernel alone serves out of the sets that `is_escaping` picks. That may
    /// cost an edge, but code that knows nothing of the library is about to wait on them.
    pub fn leave_sets(&mut self, is_escaping: impl Fn(&Set) -> bool) {
        let is_meant = |it: &mut Interest| it.is_own() && !it.is_detached() && is_escaping(&it.set);
        self.0.extract_if(.., is_meant).for_each(|interest| interest.give_back());
    }

    pub(super) fn heat(&mut self) {
        self.0.iter_mut().for_each(Interest::heat);
    }

    /// The socket has begun to connect, so what was reported of it before says nothing.
    pub(super) fn forget_reports(&mut self) {
        self.0.iter_mut().for_each(|interest| interest.reported = None);
    }

    /// `fd` is about to be closed. The kernel keeps a registration for as long as anything holds the socket.
    pub fn close_descriptor(&mut self, fd: RawFd, fate: Fate) {
        self.drop_parked();
        if fate == Fate::StaysWithProgram {
            let closed = self.0.iter_mut().filter(|interest| interest.fd == fd && interest.is_own());
            closed.for_each(Interest::detach);
        }
        let is_gone = |interest: &mut Interest| interest.fd == fd || fate != Fate::StaysWithProgram;
        for interest in self.0.extract_if(.., is_gone).filter(Interest::is_own) {
            match fate {
                Fate::StaysWithRelative if interest.can_change_silently() => interest.give_back(),
                Fate::Closes | Fate::StaysWithProgram | Fate::StaysWithRelative => {}
                Fate::StaysWithLibrary => interest.remove_from_kernel(),
            }
        }
    }

    /// Registers again after `replace` has put another socket behind the descriptors.
    pub fn across_replacement(&mut self, replace: impl FnOnce()) {
        self.0.iter().for_each(Interest::remove_from_kernel);
        replace();
        self.0.iter_mut().for_each(Interest::add_again);
    }

    /// Another process has had the socket, and may have changed a set that it shares with this one.
    pub(super) fn forget_kernel_state(&mut self) {
        for interest in &mut self.0 {
            interest.set_judge(true);
            interest.take_over();
        }
    }

    /// A child that waits on an inherited set takes over its members. Until then it leaves the set alone.
    pub(super) fn reset_in_child(&mut self, is_open: bool) {
        for interest in &mut self.0 {
            interest.reset_in_child();
            if is_open {
                interest.judge = Judge::Stream;
            }
            interest.heat();
        }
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
