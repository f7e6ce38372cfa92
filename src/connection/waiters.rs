//! All who wait for one socket: sleeping threads, and epoll sets.

use std::sync::Arc;

use super::epoll::{Memberships, Set};
use super::waker::Sleepers;
use super::{Handle, Mode, Pollable};
use crate::sys::Result;
use crate::sys::epoll::EpollEvent;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;

#[derive(Default)]
pub struct Waiters {
    pub sleepers: Sleepers,
    pub memberships: Memberships,
    /// Whether the bell has woken a thread, and is still readable.
    owes_answer: bool,
}

impl Waiters {
    #[inline]
    pub fn is_in_any_set(&self) -> bool {
        !self.memberships.is_empty()
    }

    /// Has all of them look at the socket again.
    pub(super) fn notify(&mut self) {
        self.sleepers.wake();
        self.memberships.heat();
    }

    /// Arranges for the calling thread to be woken for `events`, or any change. It must look once more before it sleeps.
    pub fn prepare_sleep(&mut self, socket: &mut dyn Pollable, events: Events) {
        self.answer_late_bell(socket);
        let can_be_woken = matches!(socket.mode(), Mode::Unconnected | Mode::KernelOnly) || self.sleepers.add_current();
        socket.arm(events, can_be_woken);
    }

    /// The bell has woken a call. The call leaves it to the next sleep, so that its answer goes out one system call
    /// sooner. But an epoll set gets no new edge from a bell that is still readable.
    pub fn note_bell(&mut self, socket: &mut dyn Pollable) {
        self.owes_answer = true;
        if self.is_in_any_set() {
            self.answer_bell(socket);
        }
    }

    fn answer_late_bell(&mut self, socket: &mut dyn Pollable) {
        if self.owes_answer {
            self.answer_bell(socket);
        }
    }

    /// The bell is readable. Answering it hides it from all other waiters, so they are woken.
    pub fn answer_bell(&mut self, socket: &mut dyn Pollable) {
        self.owes_answer = false;
        // Until the members are hot, only the bell shows that they may be ready.
        self.memberships.recheck();
        socket.answer_bell();
        self.sleepers.wake();
    }

    /// EPOLL_CTL_ADD if there is a `handle` for a new member, and otherwise EPOLL_CTL_MOD.
    pub fn register(
        &mut self,
        socket: &mut dyn Pollable,
        handle: Option<Handle>,
        (set, fd): (&Arc<Set>, Fd),
        wanted: EpollEvent,
    ) -> Result<()> {
        if socket.mode().is_managed() {
            socket.engage();
        }
        self.answer_late_bell(socket);
        match handle {
            Some(handle) => self.memberships.add(handle, socket.route(), set, fd, wanted),
            None => self.memberships.modify(socket.route(), set, fd, wanted),
        }
    }

    /// A wait on `set` may have dropped this socket's hints.
    pub fn recover_hints(&mut self, socket: &mut dyn Pollable, set: &Set) {
        if self.memberships.takes_hints_from(set) {
            self.answer_bell(socket);
        }
    }

    pub(super) fn reset_in_child(&mut self, needs_library: bool) {
        self.sleepers = Sleepers::default();
        self.owes_answer = false;
        self.memberships.reset_in_child(needs_library);
    }
}
