//! One registration: what the program has asked for, who judges it, and what it has reported.

mod entry;

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use entry::Change;
use entry::{CHANGING, KernelEntry};

use super::labels::{Label, Latch};
use super::report::Report;
use super::{Cookie, Set};
use crate::connection::Handle;
use crate::connection::pollable::Route;
use crate::sys::Result;
use crate::sys::epoll::{EpollEvent, EpollFlags};
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::private::PrivateFd;

/// A member turns cold after this many waits in a row have returned without it.
const QUIET_WAITS: u32 = 256;
/// The least that an entry can ask for. The kernel still reports a hang-up or an error, once.
const MUTE: EpollFlags = EpollFlags::ONESHOT.union(EpollFlags::ET);

/// Who says what is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Judge {
    /// The kernel's events are passed on.
    Kernel,
    /// The stream has just left this to the kernel, whose next event may come of that change alone. It is checked.
    KernelAfterChange,
    /// The kernel's events are only hints.
    Library,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arming {
    Armed,
    /// A one-shot registration that has fired.
    Spent,
    /// Deleted by the program, and left in the kernel's set: event loops delete and add at every request.
    Parked,
}

/// Whether it is on the set's hot list.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Heat {
    Cold,
    /// So many waits in a row have found it not ready.
    Hot {
        quiet_waits: u32,
    },
}

/// What a kernel event is worth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    /// Only a reason to look at the stream.
    Hint,
    None,
    /// It may be out of date, or come of a change of path alone.
    Doubted,
    Whole,
}

pub(super) struct Registration {
    set: Arc<Set>,
    handle: Handle,
    /// Once the descriptor is closed, a negative number that no other registration has.
    fd: Fd,
    /// The program's flags and data.
    wanted: EpollEvent,
    /// For its label, from the first time that it has been added again after being parked.
    latch: Option<Latch>,
    judge: Judge,
    arming: Arming,
    heat: Heat,
    entry: KernelEntry,
    /// The last wait that began before the judge changed, or zero. What such a wait has fetched may be out of date.
    changed_in: u64,
    /// The last wait that passed on an event of the kernel's. That wait must not add another.
    passed_on_in: u64,
    /// The last event of an edge trigger. `None` makes any readiness an edge.
    reported: Option<Report>,
    /// The event for which it keeps a nested set readable.
    shown: Option<Report>,
    /// The number of the lane whose bell has been added, and whether the set was nested then.
    bell_of_lane: Option<(u32, bool)>,
    /// The bells of a nested set, if its own is among them.
    bells: Option<Arc<PrivateFd>>,
}

/// Questions.
impl Registration {
    #[inline]
    pub fn is(&self, set: &Set, fd: Fd) -> bool {
        self.fd == fd && std::ptr::eq(&*self.set, set)
    }

    pub fn set(&self) -> &Set {
        &self.set
    }

    pub fn fd(&self) -> Fd {
        self.fd
    }

    #[inline]
    pub fn wanted(&self) -> Events {
        Events::from_epoll(self.flags())
    }

    #[inline]
    fn flags(&self) -> EpollFlags {
        self.wanted.flags
    }

    #[inline]
    pub fn is_judged_by_library(&self) -> bool {
        self.judge == Judge::Library
    }

    /// Whether it is an edge trigger that can fire again by itself.
    #[inline]
    pub fn is_edge_triggered(&self) -> bool {
        self.flags() & MUTE == EpollFlags::ET
    }

    pub fn is_exclusive(&self) -> bool {
        self.flags().contains(EpollFlags::EXCLUSIVE)
    }

    #[inline]
    pub fn is_armed(&self) -> bool {
        self.arming == Arming::Armed
    }

    #[inline]
    pub fn is_parked(&self) -> bool {
        self.arming == Arming::Parked
    }

    pub fn is_detached(&self) -> bool {
        self.fd.is_none()
    }

    /// Whether it is this process that keeps the kernel's entry.
    pub fn is_own(&self) -> bool {
        !matches!(self.entry, KernelEntry::Inherited { .. })
    }

    fn is_absent(&self) -> bool {
        matches!(self.entry, KernelEntry::Absent | KernelEntry::Inherited { is_absent: true })
    }

    /// Whether the library must show its readiness to those who wait on the set from outside.
    #[inline]
    pub fn is_exposed(&self) -> bool {
        self.judge == Judge::Library && self.set.is_nested()
    }

    /// Whether the background thread must answer its bell.
    pub fn needs_thread(&self) -> bool {
        self.is_exposed() && (self.bells.is_none() || self.set.lock().needs_thread)
    }

    /// Whether a member of a nested set has no event, and its bell will tell when it may have one.
    pub fn can_rest(&self) -> bool {
        self.shown.is_none() && self.bells.is_some()
    }

    #[inline]
    pub fn is_news(&self, report: Report) -> bool {
        self.reported.is_none_or(|last| report.is_news_after(last))
    }

    /// Whether the kernel would report it again if its entry were changed now.
    pub fn would_repeat(&self) -> bool {
        self.reported.is_some()
    }

    /// Whether the kernel can be given the program's own flags and data with no event to come of that alone.
    pub fn can_change_silently(&self) -> bool {
        self.is_armed() && !self.would_repeat()
    }

    /// Whether an event with the program's data can be its own, in the wait of this number.
    pub fn may_have_sent_data_to(&self, wait: u64) -> bool {
        self.judge != Judge::Library || wait <= self.changed_in || !self.is_own()
    }

    /// Whether the library cannot tell what this one-shot or edge trigger has reported.
    pub fn may_have_fired_unseen(&self) -> bool {
        self.judge != Judge::Library && self.flags().intersects(MUTE) && self.set.lock().labels.is_ambiguous(self.fd)
    }

    #[inline]
    pub fn was_passed_on_in(&self, wait: u64) -> bool {
        self.passed_on_in == wait
    }
}

/// The program's calls.
impl Registration {
    /// EPOLL_CTL_ADD.
    pub fn add(handle: Handle, route: Route, set: Arc<Set>, fd: Fd, wanted: EpollEvent) -> Result<Self> {
        let mut registration = Self {
            set,
            handle,
            fd,
            wanted,
            latch: None,
            judge: if route.mode.is_judged_by_library() { Judge::Library } else { Judge::Kernel },
            arming: Arming::Armed,
            heat: Heat::Cold,
            entry: KernelEntry::Absent,
            changed_in: 0,
            passed_on_in: 0,
            reported: None,
            shown: None,
            bell_of_lane: None,
            bells: None,
        };
        if registration.is_judged_by_library() {
            registration.count_as_served(true);
        }
        // The data may have been an earlier entry's.
        registration.changed_in = registration.set.lock().labels.last_stale_wait(wanted.data, 0).unwrap_or(0);
        // Another thread's wait may get the first event at once.
        let old_label = registration.replace_label();
        // The kernel may refuse the registration, so it sees even one that is to have no entry.
        let added = registration.add_to_kernel(registration.kernel_flags(route).unwrap_or(MUTE));
        added.inspect_err(|_| _ = registration.set.lock().labels.replace(fd, old_label))?;
        registration.update_kernel(route);
        registration.heat();
        Ok(registration)
    }

    /// Gives the label that the descriptor had before.
    fn replace_label(&mut self) -> Option<Label> {
        self.latch = (self.latch.is_some() || self.is_parked()).then(Latch::default);
        let mut set = self.set.lock();
        if self.flags().contains(EpollFlags::ONESHOT) {
            // No other process would know that the entry is armed.
            set.enter();
        }
        set.labels
            .replace(self.fd, Some(Label::new(self.wanted.data, Some(self.handle)).with_latch(self.latch.clone())))
    }

    /// As [`Latch::set_present`].
    #[inline]
    fn latch_label(&self, is_present: bool) -> bool {
        self.latch.as_ref().is_some_and(|latch| latch.set_present(is_present))
    }

    /// The kernel's entry is about to go.
    pub fn remove_label(&self) {
        self.retire_label();
        self.set.lock().labels.replace(self.fd, None);
    }

    fn retire_label(&self) {
        if self.changed_in != 0 && self.flags().contains(EpollFlags::ONESHOT) {
            let mut set = self.set.lock();
            let last_wait = set.waits;
            set.labels.retire(self.wanted.data, last_wait);
        }
    }

    /// EPOLL_CTL_MOD.
    pub fn modify(&mut self, route: Route, wanted: EpollEvent) {
        let keeps_data = { wanted.data } == { self.wanted.data };
        if !keeps_data {
            self.retire_label();
        }
        self.wanted = wanted;
        if !(keeps_data && !self.flags().contains(EpollFlags::ONESHOT) && self.latch_label(true)) {
            self.replace_label();
        }
        self.arming = Arming::Armed;
        self.reported = None;
        if self.judge != Judge::Library || !self.is_own() {
            self.take_over();
        }
        if self.judge != Judge::Library && self.changed_in != 0 && self.flags().contains(EpollFlags::ONESHOT) {
            // The stream may have fired the last arming, while the kernel's event for it is still on its way.
            self.changed_in = CHANGING;
        }
        if !self.is_kernel_current(route) {
            self.set_judge(route.mode.is_judged_by_library());
            self.update_kernel(route);
        }
        self.heat();
    }

    /// EPOLL_CTL_DEL without a system call, if the kernel's entry gives nothing anyway. Returns whether that is so.
    pub fn park(&mut self) -> bool {
        if self.entry == KernelEntry::Known(EpollFlags::ET) {
            self.arming = Arming::Parked;
            if !self.latch_label(false) {
                self.set.lock().labels.replace(self.fd, None);
            }
            self.cool();
        }
        self.is_parked()
    }

    /// The descriptor is about to be closed, and the kernel's entry can never be changed again. So from here on that
    /// entry only gives hints. The stream must be the judge.
    pub fn detach(&mut self) {
        /// It only has to give different numbers.
        static LAST: AtomicI32 = AtomicI32::new(0);
        let flags = (self.flags() - EpollFlags::ONESHOT - EpollFlags::EXCLUSIVE) | EpollFlags::ET;
        let _ = self.write_entry(&self.set.lock(), flags, Cookie::Detached(self.handle.index()).encode());
        self.cool();
        self.fd = Fd(LAST.fetch_add(1, Relaxed) | i32::MIN);
        self.heat();
    }
}

/// Events.
impl Registration {
    /// The event for the program. A one-shot registration is spent by it.
    #[inline]
    pub fn fire(&mut self, report: Report) -> EpollEvent {
        if self.flags().contains(EpollFlags::ONESHOT) {
            self.arming = Arming::Spent;
        }
        self.reported = self.is_edge_triggered().then_some(report);
        if let Heat::Hot { quiet_waits } = &mut self.heat {
            *quiet_waits = 0;
        }
        EpollEvent { flags: report.events.to_epoll(), data: self.wanted.data }
    }

    /// Makes any readiness an edge.
    pub fn forget_report(&mut self) {
        self.reported = None;
    }

    /// Counts `waits` more in which it is hot. Returns whether it has been quiet for long enough to turn cold.
    #[inline]
    pub fn age(&mut self, waits: u32) -> bool {
        let Heat::Hot { quiet_waits } = &mut self.heat else { return false };
        *quiet_waits += waits;
        *quiet_waits > QUIET_WAITS
    }

    /// The kernel has given an event to the wait of this number.
    pub fn weigh_kernel_event(&mut self, wait: u64, has_cookie: bool) -> Trust {
        if self.set.is_nested() {
            // Such a set has no hints, so this is an edge of TCP's own, and an outer wait may have promised it.
            self.reported = None;
        }
        match self.judge {
            Judge::Library => Trust::Hint,
            // The library has never touched the entry. A relative may have armed it again.
            Judge::Kernel if self.changed_in == 0 && !has_cookie => Trust::Whole,
            // A cookie may be that of an earlier socket with the same number.
            Judge::Kernel if self.changed_in == 0 => Trust::None,
            _ if !self.is_armed() => Trust::None,
            _ if wait <= self.changed_in || has_cookie => Trust::Doubted,
            Judge::KernelAfterChange => {
                self.judge = Judge::Kernel;
                Trust::Doubted
            }
            Judge::Kernel => Trust::Whole,
        }
    }

    /// Gives what the kernel's event has come to.
    pub fn pass_on(&mut self, wait: u64, report: Option<Report>, trust: Trust) -> Option<EpollEvent> {
        self.cool();
        if report.is_some() {
            self.passed_on_in = wait;
        }
        let is_one_shot = self.flags().contains(EpollFlags::ONESHOT);
        if (report.is_none() && !self.would_repeat()) || (trust == Trust::Doubted && is_one_shot) {
            // A one-shot entry has been disarmed for nothing, or is still armed though an older event has spent it.
            self.forget_kernel_entry();
        }
        report.map(|report| self.fire(report))
    }

    /// The wait of this number has passed an event of the kernel's on unchecked.
    pub fn note_passed_on(&mut self, wait: u64) {
        self.cool();
        self.passed_on_in = wait;
    }

    /// The last look at a member that the kernel has taken over is done.
    pub fn end_last_look(&mut self, has_fired: bool) {
        if has_fired && self.would_repeat() {
            self.judge = Judge::KernelAfterChange;
        } else if !self.is_armed() {
            self.forget_kernel_entry();
        }
        self.cool();
    }

    /// Keeps a nested set readable while there is an event to give. Each new one is an edge for an outer set.
    pub fn show(&mut self, report: Option<Report>) {
        if self.shown != report {
            if report.is_some() {
                self.heat();
            }
            let was_shown = std::mem::replace(&mut self.shown, report).is_some();
            self.set.lock().count_ready(was_shown, report.is_some());
        }
    }

    /// Puts it on the hot list.
    pub fn heat(&mut self) {
        let was_cold = self.heat == Heat::Cold;
        if was_cold && !(self.judge == Judge::Library && self.is_armed()) {
            return;
        }
        self.heat = Heat::Hot { quiet_waits: 0 };
        if was_cold {
            let mut set = self.set.lock();
            set.hot.push_back((self.handle, self.fd));
            if !self.set.is_nested() {
                set.wake_sleepers();
            }
        }
    }

    /// Takes it off the hot list.
    pub fn cool(&mut self) {
        if std::mem::replace(&mut self.heat, Heat::Cold) != Heat::Cold {
            let hot = &mut self.set.lock().hot;
            hot.iter().position(|member| member.1 == self.fd).and_then(|place| hot.remove(place));
        }
    }
}

/// Releases its place on the hot list, and its share in the set's readiness.
impl Drop for Registration {
    fn drop(&mut self) {
        self.cool();
        self.show(None);
        if self.is_judged_by_library() {
            self.count_as_served(false);
        }
    }
}
