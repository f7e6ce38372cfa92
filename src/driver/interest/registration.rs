//! One registration, and its entry in the kernel's set.
//!
//! The kernel takes every EPOLL_CTL_MOD as a new edge, and as re-arming. So the library remembers what it last reported
//! for a registration, and gives one back to the kernel only at a moment when that causes no event.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};

use super::events::Report;
use super::{Cookie, Set, State};
use crate::driver::Handle;
use crate::stream::Stream;
use crate::sys::Result;

const EDGE: u32 = libc::EPOLLET as u32;
const ONESHOT: u32 = libc::EPOLLONESHOT as u32;
/// The kernel never sees this flag on a cookie, since it forbids MOD. It allows more than one waiter to wake.
const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;
/// The least that an entry can ask for. The kernel still reports a hang-up or an error, once.
const MUTE: u32 = ONESHOT | EDGE;

/// In `changed_in`, until the kernel's entry has been changed.
const CHANGING: u64 = u64::MAX;

/// Who says what is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Judge {
    /// The kernel's events are passed on.
    Kernel,
    /// The stream has just left this to the kernel, whose next event may come of that change alone. It is checked.
    KernelAfterChange,
    /// The kernel's events are only hints.
    Stream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    Unseen,
    /// A nested set was readable for an edge of the kernel's, and an outer wait may have said so. The stream owes it now.
    SwallowedEdge,
}

pub struct Interest {
    pub(super) set: Arc<Set>,
    handle: Handle,
    /// Once the descriptor is closed, a negative number that no other registration has.
    pub(super) fd: RawFd,
    /// The program's events and data.
    pub(super) wanted: epoll_event,
    pub(super) judge: Judge,
    /// The last wait that began before the kernel became the judge. What such a wait has fetched may be out of date.
    pub(super) changed_in: u64,
    /// The last wait that passed on an event of the kernel's. That wait must not add another.
    pub(super) passed_on_in: u64,
    /// A one-shot registration that has fired.
    pub(super) is_spent: bool,
    /// Deleted by the program, and left in the kernel's set: event loops delete and add at every request.
    pub(super) is_parked: bool,
    /// Whether it is on the set's hot list.
    is_hot: bool,
    /// Calls in a row that have found it hot and not ready.
    pub(super) idle_calls: u32,
    /// The last event of an edge trigger. `None` makes any readiness an edge.
    pub(super) reported: Option<Report>,
    /// The event for which it keeps a nested set readable.
    shown: Option<Report>,
    /// The events in the kernel's set, if this process put them there.
    in_kernel: Option<u32>,
    /// The kernel's set has no entry for it.
    is_absent: bool,
    bell_of_lane: Option<u32>,
    /// The kernel's entry is the parent's, and is left alone.
    is_inherited: bool,
}

impl Interest {
    /// EPOLL_CTL_ADD. `stream` is `None` for a socket that is not connected yet.
    pub(super) fn add(
        handle: Handle,
        stream: Option<&Stream>,
        set: Arc<Set>,
        fd: RawFd,
        wanted: epoll_event,
    ) -> Result<Self> {
        let mut interest = Self {
            set,
            handle,
            fd,
            wanted,
            judge: if stream.is_none_or(Stream::is_plain) { Judge::Kernel } else { Judge::Stream },
            changed_in: 0,
            passed_on_in: 0,
            is_spent: false,
            is_parked: false,
            is_hot: false,
            idle_calls: 0,
            reported: None,
            shown: None,
            in_kernel: None,
            is_absent: true,
            bell_of_lane: None,
            is_inherited: false,
        };
        // The kernel may refuse the registration, so it sees even one that is to have no entry.
        interest.add_to_kernel(interest.kernel_events(stream).unwrap_or(MUTE))?;
        interest.update_kernel(stream);
        interest.heat();
        Ok(interest)
    }

    /// EPOLL_CTL_MOD.
    pub fn modify(&mut self, stream: Option<&Stream>, wanted: epoll_event) {
        (self.wanted, self.is_spent, self.is_parked, self.reported) = (wanted, false, false, None);
        if self.judge != Judge::Stream || self.is_inherited {
            self.take_over();
        }
        self.set_judge(stream.is_some_and(|stream| !stream.is_plain()));
        self.update_kernel(stream);
        self.heat();
    }

    #[inline]
    pub(super) fn is(&self, set: &Set, fd: RawFd) -> bool {
        self.fd == fd && std::ptr::eq(&*self.set, set)
    }

    /// Whether it is an edge trigger that can fire again by itself.
    #[inline]
    pub(super) fn is_edge_triggered(&self) -> bool {
        self.wanted.events & (EDGE | ONESHOT) == EDGE
    }

    pub fn is_exclusive(&self) -> bool {
        self.wanted.events & EXCLUSIVE != 0
    }

    pub(super) fn is_detached(&self) -> bool {
        self.fd < 0
    }

    /// Whether it is this process that keeps the kernel's entry.
    pub(super) fn is_own(&self) -> bool {
        !self.is_inherited
    }

    /// Whether the library must show its readiness to those who wait on the set from outside.
    #[inline]
    pub(super) fn is_exposed(&self) -> bool {
        self.judge == Judge::Stream && self.set.is_nested()
    }

    /// Whether the kernel would report it again if its entry were changed now.
    pub(super) fn would_repeat(&self) -> bool {
        self.reported.is_some()
    }

    /// Whether the kernel can be given the program's own events and data with no event to come of that alone.
    pub(super) fn can_change_silently(&self) -> bool {
        !self.is_spent && !self.would_repeat()
    }

    /// The event for the program. A one-shot registration is spent by it.
    #[inline]
    pub(super) fn fire(&mut self, report: Report) -> epoll_event {
        self.is_spent = self.wanted.events & ONESHOT != 0;
        (self.reported, self.idle_calls) = (self.is_edge_triggered().then_some(report), 0);
        epoll_event { events: report.events.into(), u64: self.wanted.u64 }
    }

    fn plain_events(&self) -> u32 {
        if self.is_spent { MUTE } else { self.wanted.events & !EXCLUSIVE }
    }

    /// `None` is for no entry at all: even a mute one could make a nested set readable.
    fn kernel_events(&self, stream: Option<&Stream>) -> Option<u32> {
        match self.judge {
            // The kernel has disarmed it.
            Judge::Kernel if self.is_spent && self.in_kernel.is_some_and(|old| old & ONESHOT != 0) => self.in_kernel,
            _ if (self.judge == Judge::Stream || self.is_spent) && self.set.is_nested() => None,
            Judge::Stream => Some(self.wanted.events & stream.map_or(0, Stream::delegated) as u32 | EDGE),
            Judge::Kernel | Judge::KernelAfterChange => Some(self.plain_events()),
        }
    }

    fn write_entry(&self, set: &State, events: u32, data: u64) -> Result<()> {
        let control = |operation| set.control(operation, self.fd, events, data);
        if self.is_absent { control(EPOLL_CTL_ADD).or_else(|_| control(EPOLL_CTL_MOD)) } else { control(EPOLL_CTL_MOD) }
    }

    fn add_to_kernel(&mut self, events: u32) -> Result<()> {
        self.set.lock().control(EPOLL_CTL_ADD, self.fd, events, Cookie::Socket(self.fd).encode())?;
        (self.in_kernel, self.is_absent) = (Some(events), false);
        Ok(())
    }

    /// Makes the next [`Interest::update_kernel`] change the kernel's entry, whatever that holds.
    pub(super) fn forget_kernel_entry(&mut self) {
        self.in_kernel = None;
    }

    /// This process is to use the set, which another may have changed.
    pub(super) fn take_over(&mut self) {
        (self.is_inherited, self.in_kernel, self.bell_of_lane) = (false, None, None);
    }

    /// Call [`Interest::update_kernel`] next. In this order no wait can find the member neither hot nor in the kernel.
    pub(super) fn set_judge(&mut self, needs_stream: bool) {
        match (self.judge == Judge::Stream, needs_stream || self.is_detached()) {
            (false, true) => {
                let _ = self.set.lock().prepare_wake();
                self.judge = Judge::Stream;
                self.heat();
            }
            (true, false) => {
                // In a nested set the moment has been chosen so that any event has a cause.
                let is_doubted = self.would_repeat() && !self.set.is_nested();
                self.judge = if is_doubted { Judge::KernelAfterChange } else { Judge::Kernel };
                (self.changed_in, self.in_kernel) = (CHANGING, None);
            }
            _ => {}
        }
    }

    pub(super) fn update_kernel(&mut self, stream: Option<&Stream>) -> Change {
        if self.is_inherited {
            return Change::Unseen;
        }
        let mut change = Change::Unseen;
        match self.kernel_events(stream) {
            _ if self.is_detached() => {}
            Some(events) if self.in_kernel != Some(events) => self.change_entry(events),
            None if !self.is_absent => change = self.withdraw_entry(),
            _ => {}
        }
        if self.judge == Judge::Stream {
            stream.into_iter().for_each(|stream| self.update_bell(stream));
        } else {
            self.show(None);
        }
        change
    }

    fn change_entry(&mut self, events: u32) {
        let mut set = self.set.lock();
        if self.write_entry(&set, events, Cookie::Socket(self.fd).encode()).is_ok() {
            (self.in_kernel, self.is_absent) = (Some(events), false);
        }
        if self.changed_in == CHANGING {
            self.changed_in = set.waits;
            set.returns += 1;
        }
    }

    fn withdraw_entry(&mut self) -> Change {
        let set = self.set.lock();
        let was_readable = self.would_repeat() && set.is_readable();
        let _ = set.control(EPOLL_CTL_DEL, self.fd, 0, 0);
        (self.in_kernel, self.is_absent) = (None, true);
        if !was_readable || set.is_readable() {
            return Change::Unseen;
        }
        self.reported = None;
        Change::SwallowedEdge
    }

    /// The bell stays in the set as long as the lane lives. It rings only for someone who has armed it. It also rings
    /// for news that the program has no event for, so a nested set must not hold it.
    fn update_bell(&mut self, stream: &Stream) {
        let lane = stream.lane_number().filter(|_| !self.set.is_nested());
        let old = std::mem::replace(&mut self.bell_of_lane, lane);
        if old.is_some() && old == lane {
            return;
        }
        let mut set = self.set.lock();
        let _ = set.prepare_wake();
        let Some(bell) = stream.bell().filter(|_| old != lane) else { return };
        let cookie = Cookie::Bell(self.handle.index()).encode();
        let control = |operation| set.control(operation, bell, libc::EPOLLIN as u32 | EDGE, cookie);
        let _ = if lane.is_some() {
            control(EPOLL_CTL_ADD).or_else(|_| control(EPOLL_CTL_MOD))
        } else {
            control(EPOLL_CTL_DEL)
        };
    }

    /// Keeps a nested set readable while there is an event to give. Each new one is an edge for an outer set.
    pub(super) fn show(&mut self, report: Option<Report>) {
        if self.shown != report {
            if report.is_some() {
                self.heat();
            }
            let was_shown = std::mem::replace(&mut self.shown, report).is_some();
            self.set.lock().count_ready(was_shown, report.is_some());
        }
    }

    /// Deletes it without a system call, if the kernel's entry gives nothing anyway.
    pub(super) fn park(&mut self) -> bool {
        if self.in_kernel == Some(EDGE) {
            (self.is_parked, self.is_spent) = (true, true);
            self.cool();
        }
        self.is_parked
    }

    /// Leaves the registration to the kernel, with the program's own data.
    pub(super) fn give_back(&self) {
        let _ = self.write_entry(&self.set.lock(), self.plain_events(), self.wanted.u64);
    }

    pub(super) fn leave_mute_entry(mut self) {
        if self.is_absent {
            let _ = self.add_to_kernel(MUTE);
        }
    }

    pub(super) fn remove_from_kernel(&self) {
        let _ = self.set.lock().control(EPOLL_CTL_DEL, self.fd, 0, 0);
    }

    /// Registers another socket that has been put behind the descriptor.
    pub(super) fn add_again(&mut self) {
        self.reported = None;
        let _ = self.add_to_kernel(self.plain_events());
    }

    /// The descriptor is about to be closed, and the kernel's entry can never be changed again. So from here on that
    /// entry only gives hints.
    pub(super) fn detach(&mut self) {
        /// It only has to give different numbers.
        static LAST: AtomicI32 = AtomicI32::new(0);
        let (events, cookie) =
            (self.wanted.events & !(ONESHOT | EXCLUSIVE) | EDGE, Cookie::Detached(self.handle.index()));
        let _ = self.write_entry(&self.set.lock(), events, cookie.encode());
        self.cool();
        (self.fd, self.judge) = (LAST.fetch_add(1, Relaxed) | RawFd::MIN, Judge::Stream);
        self.heat();
    }

    /// Puts it on the hot list.
    pub(super) fn heat(&mut self) {
        self.idle_calls = 0;
        if self.judge == Judge::Stream && !self.is_spent && !std::mem::replace(&mut self.is_hot, true) {
            let mut set = self.set.lock();
            set.hot.push_back((self.handle, self.fd));
            if !self.set.is_nested() {
                set.wake_sleepers();
            }
        }
    }

    /// Takes it off the hot list.
    pub(super) fn cool(&mut self) {
        if std::mem::take(&mut self.is_hot) {
            let hot = &mut self.set.lock().hot;
            hot.iter().position(|member| member.1 == self.fd).and_then(|place| hot.remove(place));
        }
    }

    /// The set has forgotten its hot members and what they showed.
    pub(super) fn reset_in_child(&mut self) {
        (self.is_hot, self.shown, self.in_kernel, self.is_inherited) = (false, None, None, true);
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.cool();
        self.show(None);
    }
}
