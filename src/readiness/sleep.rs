//! Sleeping in the kernel on behalf of a call, with that call's time-out and its way with signals.

#![allow(unsafe_code, reason = "calls libc's own ppoll")]

use std::time::Duration;

use libc::{sigset_t, timespec};

use crate::connection::waker;
use crate::durations;
use crate::next;
use crate::sys::clock::{self, Instant};
use crate::sys::eventfd::sleep_on;
use crate::sys::poll::{Events, PollEntry};
use crate::sys::signal::BlockedSignals;
use crate::sys::thread::Thread;
use crate::sys::{Errno, Result, poll, race_point};

/// What a sleep waits for, beside the time-out and signals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    /// Only the descriptors.
    Ready,
    /// Also another thread's news of a connection.
    Woken,
    /// Also a moment's passing.
    Soon,
}

/// A call's time-out. `None` is for ever.
#[derive(Clone, Copy)]
pub struct Limit(pub Option<Duration>);

impl Limit {
    pub fn from_milliseconds(milliseconds: i32) -> Self {
        Self(u64::try_from(milliseconds).ok().map(Duration::from_millis))
    }

    pub fn from_timeval(limit: Option<&libc::timeval>) -> Result<Self> {
        match limit {
            None => Ok(Self(None)),
            Some(&libc::timeval { tv_sec: seconds @ 0.., tv_usec: microseconds @ 0.. }) => Ok(Self(Some(
                Duration::from_secs(seconds as u64).saturating_add(Duration::from_micros(microseconds as u64)),
            ))),
            Some(_) => Err(Errno::INVAL),
        }
    }

    pub fn from_timespec(limit: Option<&timespec>) -> Result<Self> {
        match limit {
            None => Ok(Self(None)),
            Some(&timespec { tv_sec: seconds @ 0.., tv_nsec: nanoseconds @ 0..1_000_000_000 }) => {
                Ok(Self(Some(Duration::new(seconds as u64, nanoseconds as u32))))
            }
            Some(_) => Err(Errno::INVAL),
        }
    }
}

/// What ends a wait, apart from the event.
pub struct Patience<'a> {
    limit: Option<Duration>,
    /// Fixed at first need, so that a call that does not wait reads no clock.
    deadline: Option<Instant>,
    pub(super) mask: Option<&'a sigset_t>,
    thread: &'static Thread,
    handlers: u32,
    interruptions: u32,
}

impl<'a> Patience<'a> {
    #[inline]
    pub fn new(Limit(limit): Limit, mask: Option<&'a sigset_t>) -> Self {
        let thread = Thread::current();
        let handlers = thread.handlers.get();
        let interruptions = thread.interruptions.get();
        Self { limit, deadline: None, mask, thread, handlers, interruptions }
    }

    #[inline]
    pub(super) fn is_instant(&self) -> bool {
        self.limit == Some(Duration::ZERO)
    }

    #[inline]
    pub(super) fn deadline(&mut self) -> Option<Instant> {
        let limit = self.limit?;
        Some(*self.deadline.get_or_insert_with(|| Instant::now() + limit))
    }

    /// Puts the true limit in place of a guess.
    pub(super) fn correct(&mut self, Limit(limit): Limit) {
        if self.limit != limit {
            self.limit = limit;
            self.deadline = None;
        }
    }

    /// The time left.
    pub fn remaining(&self) -> Option<Duration> {
        self.deadline.map(Instant::remaining).or(self.limit)
    }

    /// How long a sleep that starts now may last.
    pub(super) fn allowance(&mut self) -> Option<Duration> {
        let remaining = self.remaining();
        self.deadline();
        remaining
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    /// Whether a signal handler has run since the call began, or is waiting to.
    #[inline]
    pub(super) fn is_signalled(&self) -> bool {
        self.thread.handlers.get() != self.handlers || self.thread.has_deferred_signals()
    }

    /// Whether a call that SA_RESTART applies to goes on. If so, the handlers so far are forgotten.
    pub(super) fn restart(&mut self) -> bool {
        self.handlers = self.thread.handlers.get();
        self.limit.is_none() && self.thread.interruptions.get() == self.interruptions
    }

    /// Keeps the signals in the call's mask blocked until the guard goes. The kernel does so only for one sleep, and a
    /// call may sleep many times. A handler that has run so far counts as having run before the call.
    #[inline]
    pub(super) fn hold_masked_signals(&mut self) -> Option<BlockedSignals> {
        let blocked = BlockedSignals::of(self.mask?)?;
        self.handlers = self.thread.handlers.get();
        Some(blocked)
    }

    /// Runs `sleep` unless a handler has run. One that runs just too late to be seen here sets the wake instead.
    pub(super) fn guard(&self, sleep: impl FnOnce() -> Result<usize>) -> Result<usize> {
        race_point();
        if self.is_signalled() { Err(Errno::INTR) } else { sleep() }
    }

    /// Sleeps on `entries`, whose last is overwritten with the thread's waker.
    pub(super) fn sleep(&mut self, entries: &mut [PollEntry], until: Until) -> Result<()> {
        let limit = self.allowance();
        sleep_with_waker(entries, until, limit, |entries, limit| {
            self.guard(|| cancellable_poll(entries, limit, self.mask))
        })
    }
}

/// As [`Patience::sleep`], for a wait that TCP does not have. Cancellation does not end it, nor does an earlier signal.
pub(super) fn sleep_deaf(entries: &mut [PollEntry], until: Until, deadline: Option<Instant>) {
    race_point();
    let _ = sleep_with_waker(entries, until, deadline.map(Instant::remaining), poll::wait);
    race_point();
}

fn sleep_with_waker(
    entries: &mut [PollEntry],
    until: Until,
    limit: Option<Duration>,
    sleep: impl Fn(&mut [PollEntry], Option<Duration>) -> Result<usize>,
) -> Result<()> {
    let last = entries.len() - 1;
    let shortened = |naps: bool| [limit, naps.then_some(durations::NAP)].into_iter().flatten().min();
    sleep_on((until != Until::Ready).then(waker::wake).flatten(), |waker| {
        entries[last] = PollEntry::new(waker, Events::IN);
        match sleep(entries, shortened(until == Until::Soon || (until == Until::Woken && waker.is_none()))) {
            // The program's own list is as long as RLIMIT_NOFILE allows, and leaves no place for the waker.
            Err(Errno::INVAL) => sleep(&mut entries[..last], shortened(until != Until::Ready)),
            woken => woken,
        }
    })?;
    race_point();
    if !entries[last].found.is_empty() {
        waker::wake().map(|wake| wake.clear());
    }
    Ok(())
}

/// libc's own ppoll, which pthread_cancel can end.
fn cancellable_poll(entries: &mut [PollEntry], limit: Option<Duration>, mask: Option<&sigset_t>) -> Result<usize> {
    let limit = limit.map(clock::timespec);
    // SAFETY: the type is ppoll's, and all that is pointed to outlives the call.
    let count = unsafe {
        let ppoll = next!(ppoll(*mut PollEntry, usize, Option<&timespec>, Option<&sigset_t>) -> i32);
        ppoll(entries.as_mut_ptr(), entries.len(), limit.as_ref(), mask)
    };
    Errno::check(count as isize)
}
