//! A futex mutex that a fork handler can take before the fork and release on both sides of it.
//!
//! A thread that unlocks and locks again at once would always beat a waiter, who must first wake up. So once a waiter
//! has waited long, whoever unlocks yields until that waiter has got the lock.

#![allow(unsafe_code, reason = "a lock guards an UnsafeCell")]

mod order;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::durations;
pub use order::Rank;
use rustix::thread::{futex, sched_yield};

use super::clock::Instant;
use super::race_point;

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;
const OVERDUE: u32 = 3;

/// Taking the lock (`Acquire`) pairs with the `Release` in [`Lock::release`].
pub struct Lock<T> {
    #[cfg(feature = "churn")]
    rank: Rank,
    state: AtomicU32,
    /// Counts the overdue waiters that have got the lock. It guards no other memory.
    handoffs: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    #[cfg_attr(not(feature = "churn"), expect(unused_variables, reason = "only the build with churn checks it"))]
    pub const fn new(rank: Rank, value: T) -> Self {
        Self {
            #[cfg(feature = "churn")]
            rank,
            state: AtomicU32::new(FREE),
            handoffs: AtomicU32::new(0),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        #[cfg(feature = "churn")]
        self.rank.note_locking();
        if self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            self.lock_contended();
        }
        Guard(self, PhantomData)
    }

    #[cold]
    fn lock_contended(&self) {
        for _ in 0..100 {
            std::hint::spin_loop();
            if self.state.load(Relaxed) == FREE && self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok() {
                return;
            }
        }
        let due = Instant::now() + durations::LOCK_FAIRNESS;
        let mut mark = CONTENDED;
        while self.state.swap(mark, Acquire) != FREE {
            wait(&self.state, mark, None);
            mark = if Instant::now() < due { CONTENDED } else { OVERDUE };
        }
        if mark == OVERDUE {
            self.state.store(CONTENDED, Relaxed);
            self.handoffs.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    fn release(&self) {
        #[cfg(feature = "churn")]
        self.rank.note_release();
        if let state @ CONTENDED.. = self.state.swap(FREE, Release) {
            self.pass_on(state);
        }
        race_point();
    }

    #[cold]
    fn pass_on(&self, state: u32) {
        let handoffs = self.handoffs.load(Relaxed);
        wake(&self.state, 1);
        if state == OVERDUE {
            let until = Instant::now() + durations::LOCK_FAIRNESS;
            while self.handoffs.load(Relaxed) == handoffs && Instant::now() < until {
                sched_yield();
            }
        }
    }

    /// Takes the lock without a guard, until [`Lock::resume`].
    #[inline]
    pub fn hold(&self) {
        std::mem::forget(self.lock());
    }

    /// As [`Lock::hold`], if the lock is free.
    #[inline]
    pub fn try_hold(&self) -> bool {
        let is_taken = self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok();
        #[cfg(feature = "churn")]
        if is_taken {
            self.rank.note_locking();
        }
        is_taken
    }

    /// Leaves a lock that this thread holds to whichever calls [`Lock::take_over`].
    pub fn leave_held(&self) {
        #[cfg(feature = "churn")]
        self.rank.note_release();
    }

    /// # Safety
    /// No other thread has taken the lock over since [`Lock::leave_held`], and that has happened before this call.
    pub unsafe fn take_over(&self) -> Guard<'_, T> {
        #[cfg(feature = "churn")]
        self.rank.note_locking();
        Guard(self, PhantomData)
    }

    /// The value, for one who holds the lock through [`Lock::hold`].
    #[inline]
    pub fn value(&self) -> *mut T {
        self.value.get()
    }

    /// Returns the guard that [`Lock::hold`] gave up.
    ///
    /// # Safety
    /// This thread, or the one that it was forked from, holds the lock through `hold`.
    #[inline]
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self, PhantomData)
    }
}

/// One lock, or all of one rank, as a fork holds them.
pub trait Hold {
    /// # Safety
    /// The caller holds the locks of every earlier rank, until after [`Hold::let_go`].
    unsafe fn hold(&self);

    /// # Safety
    /// This thread, or the one that it was forked from, has called [`Hold::hold`].
    unsafe fn let_go(&self);
}

impl<T> Hold for Lock<T> {
    unsafe fn hold(&self) {
        Self::hold(self);
    }

    unsafe fn let_go(&self) {
        // SAFETY: the caller has held it, and `hold` has left no guard.
        drop(unsafe { self.resume() });
    }
}

/// The marker lets threads share a guard only where they could share the value.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.release();
    }
}

/// Sleeps while `word` holds `expected`. It may return early, and works across processes.
pub fn wait(word: &AtomicU32, expected: u32, limit: Option<Duration>) {
    times_out(word, expected, limit);
}

/// As [`wait`]. Returns whether the whole of `limit` has passed.
pub fn times_out(word: &AtomicU32, expected: u32, limit: Option<Duration>) -> bool {
    race_point();
    let limit = limit.and_then(|limit| futex::Timespec::try_from(limit).ok());
    futex::wait(word, futex::Flags::empty(), expected, limit.as_ref()) == Err(rustix::io::Errno::TIMEDOUT)
}

/// Wakes up to `count` threads in [`wait`].
#[cold]
pub fn wake(word: &AtomicU32, count: i32) {
    let _ = futex::wake(word, futex::Flags::empty(), count as u32);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_waiter_gets_in_between_the_turns_of_a_thread_that_always_wants_the_lock() {
        let lock = Lock::new(Rank::Pool, ());
        let turns = AtomicU32::new(0);
        let is_done = AtomicBool::new(false);
        let take_turn = || {
            let _guard = lock.lock();
            let until = Instant::now() + durations::LOCK_FAIRNESS;
            turns.fetch_add(1, Relaxed);
            while Instant::now() < until {}
        };
        let turns_missed = || {
            std::thread::sleep(4 * durations::LOCK_FAIRNESS);
            let before = turns.load(Relaxed);
            let _guard = lock.lock();
            turns.load(Relaxed) - before
        };
        let mut missed = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    take_turn()
                }
            });
            let missed = [(); 41].map(|()| turns_missed());
            is_done.store(true, Relaxed);
            missed
        });
        missed.sort_unstable();
        assert!(missed[missed.len() * 3 / 4] <= 100, "{missed:?}");
    }
}
