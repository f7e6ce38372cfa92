//! A connection's registrations in the program's epoll sets.
//!
//! The kernel's set holds the TCP socket all along, under a cookie in place of the program's data. While the stream is
//! plain, the kernel's events are passed on. Otherwise they are only hints, as is the lane's bell, which joins the set
//! too; the stream then says what is ready. Once the kernel alone serves the socket, it gets the program's data back.

mod set;

use std::os::fd::RawFd;
use std::sync::Arc;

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
            }
    }

    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        let value = data as u32 & 0xf_ffff;
        match (data ^ Self::TAG) >> 20 {
            0 => Some(Self::Wake),
            1 => Some(Self::Socket(value as RawFd)),
            2 => Some(Self::Bell(value)),
            _ => None,
        }
    }
}

pub struct Interest {
    set: Arc<Set>,
    fd: RawFd,
    /// The program's events and data.
    pub wanted: epoll_event,
    /// A one-shot registration that has fired.
    pub is_spent: bool,
    /// Whether the stream, and not the kernel, says what is ready.
    pub is_managed: bool,
    /// Whether it is on the set's hot list, or in the hands of a thread that took it from there.
    pub is_hot: bool,
    /// Calls in a row that have found it hot and not ready.
    pub idle_calls: u32,
    /// The edges that were last reported. `None` makes the next readiness an edge.
    pub reported: Option<Edges>,
    /// The events in the kernel's set, if this process put them there.
    in_kernel: Option<u32>,
    bell_of_lane: Option<u32>,
}

impl Interest {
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

    fn follow(&mut self, handle: Handle, stream: Option<&Stream>) {
        let events = self.kernel_events(stream);
        self.is_managed = stream.is_some_and(|stream| !stream.is_plain());
        if self.in_kernel != Some(events)
            && !(self.is_spent && !self.is_managed && self.in_kernel.is_some_and(|old| old & ONESHOT != 0))
        {
            let _ = self.put_in_kernel(EPOLL_CTL_MOD, events);
        }
        let Some(stream) = stream.filter(|_| self.is_managed) else { return };
        let mut set = self.set.lock();
        let _ = set.prepare_wake();
        if std::mem::replace(&mut self.bell_of_lane, stream.lane_number()) != stream.lane_number()
            && let Some(bell) = stream.bell()
        {
            // The bell stays in the set as long as the lane lives. It rings only for someone who has armed it.
            let control = |operation| {
                set.control(operation, bell, libc::EPOLLIN as u32 | EDGE, Cookie::Bell(handle.index()).encode())
            };
            let _ = control(EPOLL_CTL_ADD).or_else(|_| control(EPOLL_CTL_MOD));
        }
    }

    /// Puts it on the hot list.
    pub fn heat(&mut self, handle: Handle) {
        self.idle_calls = 0;
        if self.is_managed && !self.is_spent && !std::mem::replace(&mut self.is_hot, true) {
            let mut set = self.set.lock();
            set.hot.push_back((handle, self.fd));
            set.wake_sleepers();
        }
    }
}

#[derive(Default)]
pub struct Interests(Vec<Interest>);

impl Interests {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find(&mut self, set: &Set, fd: RawFd) -> Option<&mut Interest> {
        self.0.iter_mut().find(|interest| interest.fd == fd && std::ptr::eq(&*interest.set, set))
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
        let mut interest = Interest {
            set,
            fd,
            wanted,
            is_spent: false,
            is_managed: false,
            is_hot: false,
            idle_calls: 0,
            reported: None,
            in_kernel: None,
            bell_of_lane: None,
        };
        interest.put_in_kernel(EPOLL_CTL_ADD, interest.kernel_events(stream))?;
        interest.follow(handle, stream);
        interest.heat(handle);
        self.0.retain(|old| !old.set.lock().is_closed());
        self.0.push(interest);
        Ok(())
    }

    /// Returns `None` if there is no such registration.
    pub fn modify(
        &mut self,
        handle: Handle,
        stream: Option<&Stream>,
        set: &Set,
        fd: RawFd,
        wanted: epoll_event,
    ) -> Option<()> {
        let interest = self.find(set, fd)?;
        (interest.wanted, interest.is_spent, interest.reported) = (wanted, false, None);
        if !interest.is_managed {
            // The kernel takes even an unchanged MOD as a new edge, and as re-arming.
            interest.in_kernel = None;
        }
        interest.follow(handle, stream);
        interest.heat(handle);
        Some(())
    }

    /// Forgets a registration. The caller takes it out of the kernel's set.
    pub fn remove(&mut self, set: &Set, fd: RawFd) {
        self.0.retain(|interest| interest.fd != fd || !std::ptr::eq(&*interest.set, set));
    }

    /// Brings the kernel's sets up to date. With no stream, the socket is either fresh or the kernel's for good.
    pub(super) fn follow(&mut self, handle: Handle, stream: Option<&Stream>, is_fresh: bool) {
        if stream.is_none() && !is_fresh {
            self.0.drain(..).for_each(|interest| interest.give_back());
        }
        self.0.iter_mut().for_each(|interest| interest.follow(handle, stream));
    }

    pub(super) fn heat(&mut self, handle: Handle) {
        self.0.iter_mut().for_each(|interest| interest.heat(handle));
    }

    pub fn has_descriptor(&self, fd: RawFd) -> bool {
        self.0.iter().any(|interest| interest.fd == fd && interest.in_kernel.is_some())
    }

    /// `fd` is about to be closed. The kernel keeps a registration for as long as anything holds the socket.
    pub fn close_descriptor(&mut self, fd: RawFd, fate: Fate) {
        for interest in
            self.0.extract_if(.., |interest| interest.fd == fd).filter(|interest| interest.in_kernel.is_some())
        {
            match fate {
                Fate::Closes => {}
                Fate::StaysWithProgram => interest.give_back(),
                Fate::StaysWithLibrary => drop(interest.set.lock().control(EPOLL_CTL_DEL, fd, 0, 0)),
            }
        }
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
    pub(super) fn reset_in_child(&mut self, handle: Handle) {
        self.forget_kernel_state();
        for interest in &mut self.0 {
            (interest.is_managed, interest.is_hot) = (true, false);
            interest.heat(handle);
        }
    }
}

/// What becomes of a socket when one of its descriptors is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Closes,
    StaysWithProgram,
    StaysWithLibrary,
}
