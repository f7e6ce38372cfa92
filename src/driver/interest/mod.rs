//! A connection's registrations in the program's epoll sets.
//!
//! The kernel's set holds the TCP socket all along, under a cookie in place of the program's data. While the stream is
//! plain, the kernel's events are passed on. Otherwise they are only hints, as is the lane's bell, which joins the set
//! too; the stream then says what is ready. Once the kernel alone serves the socket, it gets the program's data back.

mod set;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
pub use set::{Member, Set};

use super::Handle;
use crate::stream::{Edges, Stream};
use crate::sys::Result;

const EDGE: u32 = libc::EPOLLET as u32;
const ONESHOT: u32 = libc::EPOLLONESHOT as u32;
/// The kernel never sees this flag on a cookie, since it forbids MOD. It allows more than one waiter to wake.
const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;

/// The data of an event that is the library's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cookie {
    Wake,
    Socket(RawFd),
    /// The connection's index.
    Bell(u32),
    /// The index of a connection whose registration has outlived its descriptor.
    Detached(u32),
}

impl Cookie {
    // Bits 22..64 the tag, which is no address and no small number; 20..22 the kind; 0..20 the value.
    const TAG: u64 = 0xa51d_e1a9_e5c0_0000;

    pub fn encode(self) -> u64 {
        Self::TAG
            | match self {
                Self::Wake => 0,
                Self::Socket(fd) => 1 << 20 | fd as u64,
                Self::Bell(index) => 2 << 20 | u64::from(index),
                Self::Detached(index) => 3 << 20 | u64::from(index),
            }
    }

    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let value = data as u32 & 0xf_ffff;
        match (data ^ Self::TAG) >> 20 {
            0 => Some(Self::Wake),
            1 => Some(Self::Socket(value as RawFd)),
            2 => Some(Self::Bell(value)),
            3 => Some(Self::Detached(value)),
            _ => None,
        }
    }
}

pub struct Interest {
    set: Arc<Set>,
    handle: Handle,
    /// Once the descriptor is closed, a negative number that no other registration has.
    fd: RawFd,
    /// The program's events and data.
    pub wanted: epoll_event,
    /// A one-shot registration that has fired.
    pub is_spent: bool,
    /// Whether the stream, and not the kernel, says what is ready.
    pub is_managed: bool,
    /// The last wait that passed on an event of the kernel's. If it has turned managed since, that wait must not add another.
    pub passed_on_in: u64,
    /// Deleted by the program, and left in the kernel's set: event loops delete and add at every request.
    is_parked: bool,
    /// Whether it is on the set's hot list.
    is_hot: bool,
    /// Calls in a row that have found it hot and not ready.
    pub idle_calls: u32,
    /// The edges that were last reported. `None` makes the next readiness an edge.
    pub reported: Option<Edges>,
    /// The events in the kernel's set, if this process put them there.
    in_kernel: Option<u32>,
    bell_of_lane: Option<u32>,
}

impl Interest {
    #[inline]
    fn is(&self, set: &Set, fd: RawFd) -> bool {
        self.fd == fd && std::ptr::eq(&*self.set, set)
    }

    pub fn is_edge_triggered(&self) -> bool {
        self.wanted.events & EDGE != 0
    }

    pub fn is_exclusive(&self) -> bool {
        self.wanted.events & EXCLUSIVE != 0
    }

    /// The event for the program. A one-shot registration is spent by it.
    pub fn fire(&mut self, events: u32) -> epoll_event {
        self.is_spent = self.wanted.events & ONESHOT != 0;
        epoll_event { events, u64: self.wanted.u64 }
    }

    fn plain_events(&self) -> u32 {
        if self.is_spent { ONESHOT | EDGE } else { self.wanted.events & !EXCLUSIVE }
    }

    fn kernel_events(&self, stream: Option<&Stream>) -> u32 {
        match stream.filter(|stream| !stream.is_plain()) {
            Some(stream) => self.wanted.events & stream.delegated() as u32 | EDGE,
            None => self.plain_events(),
        }
    }

    fn put_in_kernel(&mut self, operation: i32, events: u32) -> Result<()> {
        self.set.lock().control(operation, self.fd, events, Cookie::Socket(self.fd).encode())?;
        self.in_kernel = Some(events);
        Ok(())
    }

    /// Leaves the registration to the kernel, with the program's own data.
    fn give_back(&self) {
        let _ = self.set.lock().control(EPOLL_CTL_MOD, self.fd, self.plain_events(), self.wanted.u64);
    }

    fn follow(&mut self, stream: Option<&Stream>) {
        let events = self.kernel_events(stream);
        self.is_managed = self.is_detached() || stream.is_some_and(|stream| !stream.is_plain());
        if !self.is_detached()
            && self.in_kernel != Some(events)
            && !(self.is_spent && !self.is_managed && self.in_kernel.is_some_and(|old| old & ONESHOT != 0))
        {
            let _ = self.put_in_kernel(EPOLL_CTL_MOD, events);
        }
        let Some(stream) = stream.filter(|_| self.is_managed) else { return };
        if self.bell_of_lane.is_some() && self.bell_of_lane == stream.lane_number() {
            return;
        }
        let mut set = self.set.lock();
        let _ = set.prepare_wake();
        if std::mem::replace(&mut self.bell_of_lane, stream.lane_number()) != stream.lane_number()
            && let Some(bell) = stream.bell()
        {
            // The bell stays in the set as long as the lane lives. It rings only for someone who has armed it.
            let control = |operation| {
                set.control(operation, bell, libc::EPOLLIN as u32 | EDGE, Cookie::Bell(self.handle.index()).encode())
            };
            let _ = control(EPOLL_CTL_ADD).or_else(|_| control(EPOLL_CTL_MOD));
        }
    }

    fn is_detached(&self) -> bool {
        self.fd < 0
    }

    /// The descriptor is about to be closed, and the kernel's entry can never be changed again. So from here on that
    /// entry only gives hints.
    fn detach(&mut self) {
        /// It only has to give different numbers.
        static LAST: AtomicI32 = AtomicI32::new(0);
        let (events, cookie) =
            (self.wanted.events & !(ONESHOT | EXCLUSIVE) | EDGE, Cookie::Detached(self.handle.index()));
        let _ = self.set.lock().control(EPOLL_CTL_MOD, self.fd, events, cookie.encode());
        self.cool();
        (self.fd, self.is_managed) = (LAST.fetch_add(1, Relaxed) | RawFd::MIN, true);
        self.heat();
    }

    /// EPOLL_CTL_MOD.
    pub fn modify(&mut self, stream: Option<&Stream>, wanted: epoll_event) {
        (self.wanted, self.is_spent, self.reported) = (wanted, false, None);
        if !self.is_managed {
            // The kernel takes even an unchanged MOD as a new edge, and as re-arming.
            self.in_kernel = None;
        }
        self.follow(stream);
        self.heat();
    }

    /// The kernel has reported the socket. Gives the event for the program, unless it is only a hint.
    pub fn take_kernel_event(&mut self, events: u32) -> Option<epoll_event> {
        if self.is_managed {
            self.reported = None;
            self.heat();
        }
        (!self.is_managed && !self.is_spent).then(|| self.fire(events))
    }

    /// Puts it on the hot list.
    fn heat(&mut self) {
        self.idle_calls = 0;
        if self.is_managed && !self.is_spent && !std::mem::replace(&mut self.is_hot, true) {
            let mut set = self.set.lock();
            set.hot.push_back((self.handle, self.fd));
            set.wake_sleepers();
        }
    }

    /// Takes it off the hot list.
    pub fn cool(&mut self) {
        if std::mem::take(&mut self.is_hot) {
            let hot = &mut self.set.lock().hot;
            hot.iter().position(|member| member.1 == self.fd).and_then(|place| hot.remove(place));
        }
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.cool();
    }
}

#[derive(Default)]
pub struct Interests(Vec<Interest>);

impl Interests {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn find(&mut self, set: &Set, fd: RawFd) -> Option<&mut Interest> {
        self.0.iter_mut().find(|interest| interest.is(set, fd) && !interest.is_parked)
    }

    /// Deletes a registration on a live lane without a system call. Returns whether there was one.
    pub fn park(&mut self, set: &Set, fd: RawFd) -> bool {
        let Some(interest) = self.find(set, fd).filter(|interest| interest.in_kernel == Some(EDGE)) else {
            return false;
        };
        (interest.is_parked, interest.is_spent) = (true, true);
        interest.cool();
        true
    }

    /// Makes the kernel's sets forget what the program has deleted.
    pub(super) fn drop_parked(&mut self) {
        for interest in self.0.extract_if(.., |interest| interest.is_parked) {
            let _ = interest.set.lock().control(EPOLL_CTL_DEL, interest.fd, 0, 0);
        }
    }

    /// Whether every set that it is in can be woken, which a lane needs.
    pub fn prepare_wakes(&mut self) -> Result<()> {
        self.0.retain(|interest| !interest.set.lock().is_closed());
        self.0.iter().try_for_each(|interest| interest.set.lock().prepare_wake())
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
            parked.is_parked = false;
            parked.modify(stream, wanted);
            return Ok(());
        }
        let mut interest = Interest {
            set,
            handle,
            fd,
            wanted,
            is_spent: false,
            is_managed: false,
            passed_on_in: 0,
            is_parked: false,
            is_hot: false,
            idle_calls: 0,
            reported: None,
            in_kernel: None,
            bell_of_lane: None,
        };
        interest.put_in_kernel(EPOLL_CTL_ADD, interest.kernel_events(stream))?;
        interest.follow(stream);
        interest.heat();
        self.0.retain(|old| !old.set.lock().is_closed());
        self.0.push(interest);
        Ok(())
    }

    pub fn is_parked(&self, set: &Set, fd: RawFd) -> bool {
        self.0.iter().any(|interest| interest.is_parked && interest.is(set, fd))
    }

    /// Forgets a registration. The caller takes it out of the kernel's set.
    pub fn remove(&mut self, set: &Set, fd: RawFd) {
        self.0.retain(|interest| !interest.is(set, fd));
    }

    /// Brings the kernel's sets up to date. With no stream, the socket is either fresh or the kernel's for good.
    pub(super) fn follow(&mut self, stream: Option<&Stream>, is_fresh: bool) {
        if !stream.is_some_and(Stream::is_live) {
            self.drop_parked();
        }
        if stream.is_none() && !is_fresh {
            self.0.extract_if(.., |interest| !interest.is_detached()).for_each(|interest| interest.give_back());
        }
        self.0.iter_mut().for_each(|interest| interest.follow(stream));
    }

    pub(super) fn heat(&mut self) {
        self.0.iter_mut().for_each(Interest::heat);
    }

    /// `fd` is about to be closed. The kernel keeps a registration for as long as anything holds the socket.
    pub fn close_descriptor(&mut self, fd: RawFd, fate: Fate) {
        self.drop_parked();
        if fate == Fate::StaysWithProgram {
            self.0
                .iter_mut()
                .filter(|interest| interest.fd == fd && interest.in_kernel.is_some())
                .for_each(Interest::detach);
        }
        let is_gone = |interest: &mut Interest| interest.fd == fd || fate != Fate::StaysWithProgram;
        for interest in self.0.extract_if(.., is_gone).filter(|interest| interest.in_kernel.is_some()) {
            match fate {
                Fate::Closes | Fate::StaysWithProgram => {}
                Fate::StaysWithRelative => interest.give_back(),
                Fate::StaysWithLibrary => drop(interest.set.lock().control(EPOLL_CTL_DEL, interest.fd, 0, 0)),
            }
        }
    }

    /// The kernel has reported an entry of [`Cookie::Detached`].
    pub fn take_detached_hint(&mut self) {
        self.0
            .iter_mut()
            .filter(|interest| interest.is_detached())
            .for_each(|interest| _ = interest.take_kernel_event(0));
    }

    /// Registers again after `replace` has put another socket behind the descriptors.
    pub fn across_replacement(&mut self, replace: impl FnOnce()) {
        for interest in &self.0 {
            let _ = interest.set.lock().control(EPOLL_CTL_DEL, interest.fd, 0, 0);
        }
        replace();
        for interest in &mut self.0 {
            let _ = interest.put_in_kernel(EPOLL_CTL_ADD, interest.plain_events());
        }
    }

    /// Another process has had the socket, and may have changed a set that it shares with this one.
    pub(super) fn forget_kernel_state(&mut self) {
        self.0.iter_mut().for_each(|interest| (interest.in_kernel, interest.bell_of_lane) = (None, None));
    }

    /// A child that waits on an inherited set takes over its members. Until then it leaves the set alone.
    pub(super) fn reset_in_child(&mut self) {
        self.forget_kernel_state();
        for interest in &mut self.0 {
            (interest.is_managed, interest.is_hot) = (true, false);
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
