//! epoll_wait and its relatives.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use libc::{epoll_event, sigset_t, timespec};

use super::scan::{Found, Mode, scan, settle, settle_children};
use crate::driver::interest::{Cookie, Set};
use crate::driver::{Handle, Held, table};
use crate::next;
use crate::readiness::spin::{Spinner, Step};
use crate::readiness::waiter::answer_bell;
use crate::readiness::{Patience, pace};
use crate::sys::task::{self, Section};
use crate::sys::{Errno, Result, clock, poll};

/// The unit of the program's time-out. Older kernels have only the first.
#[derive(Clone, Copy)]
pub enum Clock {
    Milliseconds,
    Nanoseconds,
}

struct Wait<'a> {
    epoll: RawFd,
    set: Arc<Set>,
    number: u64,
    events: &'a mut [epoll_event],
    /// Whether another thread, or a poll from outside, relies on the kernel's set to show all that is ready.
    is_watched: bool,
    has_lane: bool,
}

/// Counts a thread as asleep on a set, also if it is cancelled there.
struct Sleeper<'a>(&'a Set);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let _section = Section::enter();
        self.0.lock().sleepers -= 1;
    }
}

impl Wait<'_> {
    fn scan(&mut self, from: usize, mode: Mode) -> usize {
        let mode = if self.is_watched { Mode::Arm } else { mode };
        let Found { count, has_lane } = scan(&self.set, self.number, &mut self.events[from..], mode);
        self.has_lane = has_lane;
        count
    }

    /// Acts on the cookies among the kernel's events, and returns how many events are left for the program.
    fn translate(&mut self, count: usize) -> usize {
        let mut kept = 0;
        for index in 0..count {
            let event = self.events[index];
            let event = match Cookie::decode(event.u64) {
                None => Some(event),
                Some(cookie) => self.redeem(cookie, event.events),
            };
            if let Some(event) = event {
                self.events[kept] = event;
                kept += 1;
            }
        }
        kept
    }

    fn redeem(&self, cookie: Cookie, events: u32) -> Option<epoll_event> {
        match cookie {
            Cookie::Wake => {
                let _section = Section::enter();
                self.set.lock().clear_wake();
            }
            Cookie::Bell(index) => answer_bell(Handle::at(index)?),
            Cookie::Detached(index) => Handle::at(index)?.lock()?.interests.take_detached_hint(),
            Cookie::Socket(fd) => {
                let mut held = table::lock(fd).and_then(Held::claimed)?;
                held.follow_interests();
                let interest = held.interests.find(&self.set, fd)?;
                return interest.take_kernel_event(events).inspect(|_| interest.passed_on_in = self.number);
            }
        }
        None
    }

    /// Takes what the kernel has now. Cookies take up places, so one batch may not be all.
    fn ask_kernel(&mut self) -> Result<usize> {
        loop {
            let count = poll::epoll_wait(self.epoll, self.events, Some(Duration::ZERO))?;
            let kept = self.translate(count);
            if kept != 0 || count < self.events.len() {
                return Ok(kept);
            }
        }
    }

    /// One look at the hot members, and at the kernel if `thorough`. After the kernel has filled the array, the members
    /// have a turn alone: one that the kernel took over between the two looks would be reported twice.
    fn look(&mut self, mode: Mode, thorough: bool, lanes_first: bool) -> Result<usize> {
        if !thorough {
            return Ok(self.scan(0, mode));
        }
        let early = if lanes_first { self.scan(0, mode) } else { 0 };
        let from_kernel = if early == 0 { self.ask_kernel()? } else { 0 };
        if lanes_first != (from_kernel == self.events.len()) {
            let _section = Section::enter();
            self.set.lock().lanes_first = !lanes_first;
        }
        if early != 0 {
            return Ok(early);
        }
        let from_lanes = self.scan(from_kernel, mode);
        pace::note(from_kernel, from_lanes);
        Ok(from_kernel + from_lanes)
    }

    /// Sleeps in the kernel, unless a member is hot.
    fn sleep(&mut self, patience: &mut Patience, clock: Clock) -> Result<usize> {
        let set = self.set.clone();
        let (alarm, sleeper) = {
            let _section = Section::enter();
            let mut state = set.lock();
            if !state.hot.is_empty() {
                return Ok(0);
            }
            state.sleepers += 1;
            (state.wake_fd(), Sleeper(&set))
        };
        let limit = patience.allowance();
        let count = patience.guard(alarm, || cancellable_wait(self.epoll, self.events, limit, patience.mask, clock))?;
        drop(sleeper);
        let from_kernel = self.translate(count);
        pace::note(from_kernel, 0);
        // With no cookie among the events, nothing has turned hot that the next call would not find.
        Ok(if from_kernel == count { count } else { from_kernel + self.scan(from_kernel, Mode::Spin) })
    }

    fn run(&mut self, patience: &mut Patience, clock: Clock, is_hot: bool, lanes_first: bool) -> Result<usize> {
        if is_hot {
            let thorough = lanes_first || pace::is_due();
            let mut count = self.look(Mode::First, thorough, lanes_first)?;
            if count == 0 && patience.is_instant() && !thorough {
                count = self.look(Mode::Spin, true, false)?;
            }
            if count != 0 || patience.is_instant() {
                return Ok(count);
            }
            let mut spinner = Spinner::default();
            while self.has_lane && !self.is_watched && !patience.is_signalled() {
                let step = spinner.step(patience.deadline());
                if step == Step::Over {
                    break;
                }
                if let count @ 1.. = self.look(Mode::Spin, step == Step::Yielded || pace::is_due(), false)? {
                    return Ok(count);
                }
            }
        }
        let mut may_be_hot = is_hot;
        loop {
            let mut count = if may_be_hot { self.scan(0, Mode::Arm) } else { 0 };
            if count == 0 {
                count = self.sleep(patience, clock)?;
            }
            if count != 0 {
                return Ok(count);
            }
            if patience.has_run_out() {
                return self.look(Mode::Spin, self.is_hot(), false);
            }
            may_be_hot = true;
        }
    }

    fn is_hot(&self) -> bool {
        let _section = Section::enter();
        !self.set.lock().hot.is_empty()
    }
}

/// libc's own call, which pthread_cancel can end.
fn cancellable_wait(
    epoll: RawFd,
    events: &mut [epoll_event],
    limit: Option<Duration>,
    mask: Option<&sigset_t>,
    clock: Clock,
) -> Result<usize> {
    let (start, len) = (events.as_mut_ptr(), events.len() as i32);
    // SAFETY: the types are those of the two functions, and all that is pointed to outlives the call.
    let count = unsafe {
        match clock {
            Clock::Milliseconds => {
                let wait = next!(epoll_pwait(i32, *mut epoll_event, i32, i32, Option<&sigset_t>) -> i32);
                wait(epoll, start, len, poll::milliseconds(limit), mask)
            }
            Clock::Nanoseconds => {
                let wait = next!(epoll_pwait2(i32, *mut epoll_event, i32, Option<&timespec>, Option<&sigset_t>) -> i32);
                wait(epoll, start, len, limit.map(clock::timespec).as_ref(), mask)
            }
        }
    };
    Errno::check(count as isize)
}

/// Gives `None` for an instance that the library does not follow.
pub fn wait(epoll: RawFd, events: &mut [epoll_event], patience: &mut Patience, clock: Clock) -> Option<Result<usize>> {
    task::cancellation_point();
    let set = Set::find(epoll)?;
    let (number, is_hot, is_watched, lanes_first, has_children) = {
        let _section = Section::enter();
        let mut state = set.lock();
        state.waits += 1;
        (state.waits, !state.hot.is_empty(), state.is_watched(), state.lanes_first, !state.children.is_empty())
    };
    if has_children {
        settle_children(&set);
    }
    let mut wait = Wait { epoll, set, number, events, is_watched, has_lane: false };
    let count = wait.run(patience, clock, is_hot, lanes_first);
    // What this call leaves hot has no armed bell, so others who wait must be told of it.
    let is_nested = {
        let _section = Section::enter();
        let mut state = wait.set.lock();
        state.wake_sleepers();
        state.is_nested
    };
    if is_nested {
        settle(&wait.set);
    }
    Some(count)
}
