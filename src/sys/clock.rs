//! Monotonic time as a plain number, which a simulator can make up.

#![allow(unsafe_code, reason = "reads the clock through libc's vDSO")]

use std::ops::Add;
use std::time::Duration;

/// rustix would look for the vDSO by itself, and crash under valgrind, which unmaps it.
#[inline]
fn read(clock: libc::clockid_t) -> libc::timespec {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time
}

/// Nanoseconds on the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub u64);

impl Instant {
    #[inline]
    pub fn now() -> Self {
        let time = read(libc::CLOCK_MONOTONIC);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// The time from `earlier` to this instant, or zero.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The time left until this instant, or zero.
    pub fn remaining(self) -> Duration {
        self.since(Self::now())
    }

    /// The first multiple of `period` from this instant on.
    pub fn round_up(self, period: Duration) -> Self {
        Self(self.0.next_multiple_of(period.as_nanos() as u64))
    }

    /// The earliest of some optional deadlines.
    pub fn earliest(deadlines: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        // Left to itself, the compiler compares the payload of a `None`, and memcheck reports that.
        deadlines.into_iter().flatten().map(std::hint::black_box).min()
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

pub fn timespec(span: Duration) -> libc::timespec {
    libc::timespec { tv_sec: span.as_secs().min(i64::MAX as u64) as _, tv_nsec: span.subsec_nanos() as _ }
}

/// A signal may end it early.
pub fn sleep(span: Duration) {
    let _ = span.try_into().map(|span| rustix::thread::nanosleep(&span));
}
