//! epoll_wait and its relatives.

#![allow(unsafe_code, reason = "calls libc's own epoll waits")]

use std::sync::Arc;
use std::time::Duration;

use libc::{sigset_t, timespec};

use super::scan::{Found, answer_bells, nest, scan, settle_children};
use crate::connection::epoll::{Cookie, Look, Set, SetState};
use crate::connection::{self, Handle, Waiters, table};
use crate::next;
use crate::readiness::spin::spin;
use crate::readiness::{Patience, pace};
use crate::sys::epoll::EpollEvent;
use crate::sys::eventfd::sleep_on;
use crate::sys::fd::Fd;
use crate::sys::thread::{self};
use crate::sys::{Errno, Result, clock, epoll, poll, race_point};

/// One call gives at most this many of the kernel's events.
const LARGEST_INBOX: usize = 16 << 10;

/// The unit of the program's time-out. Older kernels have only the first.
#[derive(Clone, Copy)]
pub enum Clock {
    Milliseconds,
    Nanoseconds,
}

struct Wait<'a> {
    epoll: Fd,
    set: Arc<Set>,
    number: u64,
    events: &'a mut [EpollEvent],
    /// Where the kernel puts its events. It is no longer than `events`.
    inbox: Vec<EpollEvent>,
    /// Whether another thread, or a poll from outside, relies on the kernel's set to show all that is ready.
    is_watched: bool,
    expected_wait: Option<Duration>,
}

/// Counts a thread as asleep on a set, also if it is cancelled there.
struct Sleeper<'a>(&'a Set);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.with_state(|state| state.sleepers -= 1);
    }
}

impl Wait<'_> {
    fn scan(&mut self, from: usize, mode: Look) -> usize {
        let mode = if self.is_watched { Look::Arm } else { mode };
        let Found { count, expected_wait } = scan(&self.set, self.number, &mut self.events[from..], mode);
        self.expected_wait = expected_wait;
        count
    }

    /// Acts on the cookies in the inbox, and returns how many events it had for the program.
    fn translate(&mut self, count: usize) -> usize {
        let mut kept = 0;
        for &event in &self.inbox[..count] {
            let event = match Cookie::decode(event.data) {
                None => self.pass_on(event),
                Some(cookie) => self.redeem(cookie, event),
            };
            if let Some(event) = event {
                self.events[kept] = event;
                kept += 1;
            }
        }
        kept
    }

    /// Lets a socket see an event that has the program's own data.
    fn pass_on(&self, event: EpollEvent) -> Option<EpollEvent> {
        let set = &*self.set;
        let wait = self.number;
        let (owner, is_contested) = set.with_state(|state| (state.labels.owner(event.data), state.is_contested()));
        let take = |fd| match table::lock(fd)? {
            locked if is_contested => {
                locked.update_pollable(|waiters, _| waiters.memberships.note_labelled_event(set, fd, wait));
                None
            }
            locked => locked.claim_pollable(|Waiters { memberships, .. }, socket| {
                memberships
                    .owns_labelled_event(set, fd, wait)
                    .then(|| memberships.take_kernel_event(socket, set, fd, wait, event))
            })?,
        };
        let is_stale = || set.with_state(|state| state.labels.is_stale(event.data, wait));
        owner.and_then(take).unwrap_or_else(|| (!is_stale()).then_some(event))
    }

    /// A handler that interrupts a sleep may never return to it, and the hints that the kernel has just given are then
    /// lost. `returned` is how many of the interrupted sleeps are known to go on.
    fn clear_wake(&self, returned: u32) {
        if self.set.with_state(SetState::clear_wake) > returned {
            connection::update_all_pollable(|waiters, socket| waiters.recover_hints(socket, &self.set));
        }
    }

    fn redeem(&self, cookie: Cookie, event: EpollEvent) -> Option<EpollEvent> {
        match cookie {
            Cookie::Wake => self.clear_wake(0),
            Cookie::Bell(index) => Handle::at(index)?.lock()?.update_pollable(Waiters::answer_bell),
            Cookie::Detached(index) => Handle::at(index)?
                .lock()?
                .update_pollable(|waiters, socket| waiters.memberships.take_detached_hint(socket.mode())),
            Cookie::Socket(fd) => {
                return table::lock(fd)?.claim_pollable(|waiters, socket| {
                    waiters.memberships.take_kernel_event(socket, &self.set, fd, self.number, event)
                })?;
            }
        }
        None
    }

    /// Takes what the kernel has now. Cookies take up places, so one batch may not be all.
    fn ask_kernel(&mut self) -> Result<usize> {
        let mut had_wake = self.set.is_nested();
        loop {
            let count = epoll::wait(self.epoll, &mut self.inbox, Some(Duration::ZERO))?;
            // The wake of a nested set stays set, and so may another process's. It would come again and again.
            let has_wake = self.inbox[..count].iter().any(|event| Cookie::decode(event.data) == Some(Cookie::Wake));
            let kept = self.translate(count);
            if kept != 0 || count < self.inbox.len() || (has_wake && had_wake) {
                return Ok(kept);
            }
            had_wake |= has_wake;
        }
    }

    /// One look at the hot members, and at the kernel if `thorough`. After the kernel has filled the array, the members
    /// have a turn alone: one that the kernel took over between the two looks would be reported twice.
    fn look(&mut self, mode: Look, thorough: bool, lanes_first: bool) -> Result<usize> {
        if self.set.is_nested() {
            return self.look_in_nested_set();
        } else if !thorough {
            return Ok(self.scan(0, mode));
        }
        self.look_at_both(mode, lanes_first)
    }

    /// An outer wait may have promised an event, so none may be missed as it passes from a member to the kernel.
    #[cold]
    fn look_in_nested_set(&mut self) -> Result<usize> {
        loop {
            let (returns, lanes_first) = self.set.with_state(|state| (state.returns, state.lanes_first));
            let count = self.look_at_both(Look::Arm, lanes_first)?;
            if count != 0 || self.set.with_state(|state| state.returns) == returns {
                return Ok(count);
            }
        }
    }

    fn look_at_both(&mut self, mode: Look, lanes_first: bool) -> Result<usize> {
        let early = if lanes_first { self.scan(0, mode) } else { 0 };
        let from_kernel = if early == 0 { self.ask_kernel()? } else { 0 };
        if lanes_first != (from_kernel == self.events.len()) {
            self.set.with_state(|state| state.lanes_first = !lanes_first);
        }
        if early != 0 {
            return Ok(early);
        }
        let from_lanes = self.scan(from_kernel, mode);
        pace::note(from_kernel, from_lanes);
        Ok(from_kernel + from_lanes)
    }

    /// Sleeps in the kernel, unless a member is hot. The wake of a nested set speaks for its hot ones.
    fn sleep(&mut self, patience: &mut Patience, clock: Clock) -> Result<usize> {
        let set = self.set.clone();
        if set.is_nested() && !patience.is_instant() {
            nest(&set, true);
        }
        let lie_down = |state: &mut SetState| {
            (state.hot.is_empty() || set.is_nested()).then(|| {
                state.sleepers += 1;
                (state.wake(), Sleeper(&set))
            })
        };
        let Some((wake, sleeper)) = set.with_state(lie_down) else { return Ok(0) };
        let limit = patience.allowance();
        let count = sleep_on(wake, |_| {
            patience.guard(|| cancellable_wait(self.epoll, &mut self.inbox, limit, patience.mask, clock))
        });
        race_point();
        drop(sleeper);
        if patience.is_signalled() {
            self.clear_wake(1);
        }
        let count = count?;
        let mut from_kernel = self.translate(count);
        if from_kernel == 0 && count == self.inbox.len() && !set.is_nested() {
            // More bells may have rung. Members that turned hot later would come after those that have had their turn.
            from_kernel = self.ask_kernel()?;
        }
        pace::note(from_kernel, 0);
        // If every event was passed on, nothing has turned hot that the next call would not find.
        Ok(if from_kernel == count { count } else { from_kernel + self.scan(from_kernel, Look::Spin) })
    }

    fn run(&mut self, patience: &mut Patience, clock: Clock, hot: usize, lanes_first: bool) -> Result<usize> {
        let is_hot = hot != 0;
        if is_hot {
            let thorough = lanes_first || pace::is_due();
            let mut count = self.look(Look::first(hot), thorough, lanes_first)?;
            if count == 0 && patience.is_instant() && !thorough {
                count = self.look(Look::Spin, true, false)?;
            }
            // With a mask, even a call that does not wait must let the kernel deliver what is pending.
            if count != 0 || (patience.is_instant() && patience.mask.is_none()) {
                return Ok(count);
            }
        }
        let _masked = patience.hold_masked_signals();
        let expected_wait = self.expected_wait.filter(|_| !self.is_watched);
        let look = |has_yielded| Ok((self.look(Look::Spin, has_yielded || pace::is_due(), false)?, self.expected_wait));
        if let count @ 1.. = spin(patience, expected_wait, look)? {
            return Ok(count);
        }
        let mut may_be_hot = is_hot;
        loop {
            let mut count = if may_be_hot { self.scan(0, Look::Arm) } else { 0 };
            if count == 0 {
                count = self.sleep(patience, clock)?;
            }
            if count != 0 {
                return Ok(count);
            }
            if patience.has_run_out() {
                return self.look(Look::Spin, self.set.with_state(|state| !state.hot.is_empty()), false);
            }
            may_be_hot = true;
        }
    }
}

/// libc's own call, which pthread_cancel can end.
fn cancellable_wait(
    epoll: Fd,
    events: &mut [EpollEvent],
    limit: Option<Duration>,
    mask: Option<&sigset_t>,
    clock: Clock,
) -> Result<usize> {
    let start = events.as_mut_ptr();
    let len = events.len() as i32;
    // SAFETY: the types are those of the two functions, and all that is pointed to outlives the call.
    let count = unsafe {
        match clock {
            Clock::Milliseconds => {
                let wait = next!(epoll_pwait(Fd, *mut EpollEvent, i32, i32, Option<&sigset_t>) -> i32);
                wait(epoll, start, len, poll::milliseconds(limit), mask)
            }
            Clock::Nanoseconds => {
                let wait = next!(epoll_pwait2(Fd, *mut EpollEvent, i32, Option<&timespec>, Option<&sigset_t>) -> i32);
                wait(epoll, start, len, limit.map(clock::timespec).as_ref(), mask)
            }
        }
    };
    Errno::check(count as isize)
}

/// Gives `None` for an instance that the library does not follow.
pub fn wait(epoll: Fd, events: &mut [EpollEvent], patience: &mut Patience, clock: Clock) -> Option<Result<usize>> {
    thread::cancellation_point();
    let set = Set::find(epoll)?;
    if set.is_nested() {
        answer_bells(&set);
    }
    let (number, hot, has_sleepers, lanes_first, has_children, inbox) = set.with_state(|state| {
        state.waits += 1;
        state.enter();
        let inbox = state.inboxes.pop();
        (state.waits, state.hot.len(), state.sleepers != 0, state.lanes_first, !state.children.is_empty(), inbox)
    });
    if has_children {
        settle_children(&set);
    }
    let mut inbox = inbox.unwrap_or_default();
    inbox.resize(events.len().min(LARGEST_INBOX), EpollEvent::UNUSED);
    let is_watched = has_sleepers || set.is_nested();
    let mut wait = Wait { epoll, set, number, events, inbox, is_watched, expected_wait: None };
    let count = wait.run(patience, clock, hot, lanes_first);
    wait.set.with_state(|state| {
        state.inboxes.push(wait.inbox);
        // What this call leaves hot has no armed bell, so others who wait must be told of it.
        if !wait.set.is_nested() {
            state.wake_sleepers();
        }
    });
    Some(count)
}
