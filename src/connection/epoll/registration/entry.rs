//! A registration's entry in the kernel's set.
//!
//! The kernel takes every EPOLL_CTL_MOD as a new edge, and as re-arming. So the library remembers what it last reported
//! for a registration, and gives one back to the kernel only at a moment when that causes no event.

use super::{Heat, Judge, MUTE, Registration};
use crate::connection::Mode;
use crate::connection::epoll::{Cookie, SetState};
use crate::connection::pollable::Route;
use crate::sys::epoll::EpollFlags;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::{Result, epoll};

/// In `changed_in`, until the kernel's entry has been changed.
pub(super) const CHANGING: u64 = u64::MAX;

/// What the kernel's set has for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KernelEntry {
    Absent,
    Known(EpollFlags),
    /// There is one, and the next update writes it anew.
    Stale,
    /// That is the parent's business, and is left alone.
    Inherited {
        is_absent: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Unseen,
    /// A nested set was readable for an edge of the kernel's, and an outer wait may have said so. The stream owes it now.
    SwallowedEdge,
}

impl Registration {
    fn plain_flags(&self) -> EpollFlags {
        if self.is_armed() { self.flags() } else { MUTE }
    }

    /// The kernel has the program's own data for as long as it is the judge, unless the stream has spent a
    /// one-shot entry. The kernel would still report a hang-up for that.
    fn kernel_data(&self) -> u64 {
        if self.judge == Judge::Library || !self.is_armed() {
            Cookie::Socket(self.fd).encode()
        } else {
            self.wanted.data
        }
    }

    /// `None` is for no entry at all: even a mute one could make a nested set readable.
    pub(super) fn kernel_flags(&self, route: Route) -> Option<EpollFlags> {
        match (self.judge, self.entry) {
            // The kernel has disarmed it.
            (Judge::Kernel, KernelEntry::Known(old)) if !self.is_armed() && old.contains(EpollFlags::ONESHOT) => {
                Some(old)
            }
            _ if (self.judge == Judge::Library || !self.is_armed()) && self.set.is_nested() => None,
            (Judge::Library, _) => {
                let delegated = if route.mode.is_managed() { route.delegated } else { Events::empty() };
                Some((self.wanted() & delegated).to_epoll() | EpollFlags::ET)
            }
            (Judge::Kernel | Judge::KernelAfterChange, _) => Some(self.plain_flags()),
        }
    }

    pub(super) fn write_entry(&self, set: &SetState, flags: EpollFlags, data: u64) -> Result<()> {
        // The kernel allows no change to or from EPOLLEXCLUSIVE.
        if self.is_exclusive() {
            epoll::remove(set.fd(), self.fd);
        }
        let write = if self.is_absent() || self.is_exclusive() { epoll::add_or_modify } else { epoll::modify };
        write(set.fd(), self.fd, flags, data)
    }

    pub(super) fn add_to_kernel(&mut self, flags: EpollFlags) -> Result<()> {
        epoll::add(self.set.lock().fd(), self.fd, flags, self.kernel_data())?;
        self.entry =
            if self.is_own() { KernelEntry::Known(flags) } else { KernelEntry::Inherited { is_absent: false } };
        Ok(())
    }

    pub(super) fn forget_kernel_entry(&mut self) {
        if let KernelEntry::Known(_) = self.entry {
            self.entry = KernelEntry::Stale;
        }
    }

    /// This process is to use the set, which another may have changed.
    pub fn take_over(&mut self) {
        self.entry = if self.is_absent() { KernelEntry::Absent } else { KernelEntry::Stale };
        self.bell_of_lane = None;
        self.bells = None;
    }

    /// Another process has had the socket. It has changed the entry only as the program has, unless there were cookies.
    pub fn follow_relative(&mut self) {
        let set = self.set.lock();
        // In a set that both use, only the kernel knows what is armed.
        let is_the_kernels = set.is_contested() && self.is_own() && self.judge != Judge::Library;
        let may_be_changed = set.has_had_cookies() && !is_the_kernels;
        drop(set);
        if may_be_changed || self.is_absent() {
            self.set_judge(true);
            self.take_over();
            // The other may have put the program's own data there, and a wait may have fetched that already.
            self.changed_in = CHANGING;
        } else if !self.is_own() {
            self.set_judge(false);
            self.cool();
            self.judge = Judge::Kernel;
            self.changed_in = 0;
            self.entry = KernelEntry::Known(self.flags());
        }
    }

    /// Call [`Registration::update_kernel`] next. In this order no wait can find the member neither hot nor in the kernel.
    pub fn set_judge(&mut self, needs_library: bool) {
        match (self.judge == Judge::Library, needs_library || self.is_detached()) {
            (false, true) => {
                let _ = self.set.lock().prepare_wake();
                self.change_judge(Judge::Library);
                self.heat();
            }
            (true, false) => {
                // In a nested set the moment has been chosen so that any event has a cause.
                let is_doubted = self.would_repeat() && !self.set.is_nested();
                self.change_judge(if is_doubted { Judge::KernelAfterChange } else { Judge::Kernel });
            }
            _ => {}
        }
    }

    /// The judge passes between the kernel and the stream.
    fn change_judge(&mut self, judge: Judge) {
        self.count_as_served(judge == Judge::Library);
        self.judge = judge;
        self.changed_in = CHANGING;
        self.forget_kernel_entry();
    }

    pub(super) fn count_as_served(&self, is_served: bool) {
        // Closing the set forgets the count.
        let served = &mut self.set.lock().served;
        *served = if is_served { *served + 1 } else { served.saturating_sub(1) };
    }

    /// Whether the kernel's set has all that a lane needs, whatever the program asks for.
    #[inline]
    pub(super) fn is_kernel_current(&self, route: Route) -> bool {
        (self.judge, self.entry, route.mode) == (Judge::Library, KernelEntry::Known(EpollFlags::ET), Mode::OnLane)
            && self.kernel_flags(route) == Some(EpollFlags::ET)
            && route.bell.is_some_and(|(lane, _)| self.bell_of_lane == Some((lane, false)))
    }

    pub fn update_kernel(&mut self, route: Route) -> Change {
        if !self.is_own() {
            return Change::Unseen;
        }
        if self.judge == Judge::Library {
            self.set.lock().note_cookies();
        }
        let mut change = Change::Unseen;
        match self.kernel_flags(route) {
            _ if self.is_detached() => {}
            Some(flags) if self.entry != KernelEntry::Known(flags) => self.change_entry(flags),
            None if !self.is_absent() => change = self.withdraw_entry(),
            _ => {}
        }
        if self.judge == Judge::Library && route.mode.is_managed() {
            self.update_bell(route.bell);
        } else {
            self.bells = None;
        }
        if self.judge != Judge::Library {
            self.show(None);
        }
        change
    }

    fn change_entry(&mut self, flags: EpollFlags) {
        let mut set = self.set.lock();
        if self.write_entry(&set, flags, self.kernel_data()).is_ok() {
            self.entry = KernelEntry::Known(flags);
        }
        if self.changed_in == CHANGING {
            self.changed_in = set.waits.max(1);
            set.returns += 1;
        }
    }

    fn withdraw_entry(&mut self) -> Change {
        let set = self.set.lock();
        let was_readable = self.would_repeat() && set.is_readable();
        epoll::remove(set.fd(), self.fd);
        self.entry = KernelEntry::Absent;
        if !was_readable || set.is_readable() {
            return Change::Unseen;
        }
        self.reported = None;
        Change::SwallowedEdge
    }

    /// The bell stays in the set as long as the lane lives. It rings only for someone who has armed it. It also rings
    /// for news that the program has no event for, so a nested set keeps it apart.
    fn update_bell(&mut self, bell: Option<(u32, Fd)>) {
        let is_nested = self.set.is_nested();
        let lane = bell.map(|bell| (bell.0, is_nested));
        if std::mem::replace(&mut self.bell_of_lane, lane) == lane && lane.is_some() {
            return;
        }
        let mut set = self.set.lock();
        let _ = set.prepare_wake();
        let cookie = Cookie::Bell(self.handle.index()).encode();
        self.bells = bell.and_then(|(_, bell)| {
            if is_nested {
                epoll::remove(set.fd(), bell);
                set.listen_to(bell, cookie)
            } else {
                let _ = epoll::add_or_modify(set.fd(), bell, EpollFlags::IN | EpollFlags::ET, cookie);
                None
            }
        });
    }

    /// Leaves the registration to the kernel, with the program's own data.
    pub fn give_back(&self) {
        if self.judge == Judge::Library || !matches!(self.entry, KernelEntry::Known(flags) if flags != MUTE) {
            let _ = self.write_entry(&self.set.lock(), self.plain_flags(), self.wanted.data);
        }
    }

    pub fn leave_mute_entry(mut self) {
        if self.is_absent() {
            let _ = self.add_to_kernel(MUTE);
        }
    }

    pub fn remove_from_kernel(&self) {
        epoll::remove(self.set.lock().fd(), self.fd);
    }

    /// Registers another socket that has been put behind the descriptor.
    pub fn add_again(&mut self) {
        self.reported = None;
        let _ = self.add_to_kernel(self.plain_flags());
    }

    /// The set has forgotten its hot members and what they showed.
    pub fn reset_in_child(&mut self, needs_library: bool) {
        self.heat = Heat::Cold;
        self.shown = None;
        self.bells = None;
        self.entry = KernelEntry::Inherited { is_absent: self.is_absent() };
        if needs_library && self.judge != Judge::Library {
            self.change_judge(Judge::Library);
        }
        self.heat();
    }
}
