//! A futex mutex that a fork handler can take before the fork and release on both sides of it.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::{clock, syscall};

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

/// Taking the lock (`Acquire`) pairs with the `Release` in [`Lock::release`].
pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            self.lock_contended();
        }
        Guard(self)
    }

    #[cold]
    fn lock_contended(&self) {
        for _ in 0..100 {
            std::hint::spin_loop();
            if self.state.load(Relaxed) == FREE && self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok() {
                return;
            }
        }
        while self.state.swap(CONTENDED, Acquire) != FREE {
            wait(&self.state, CONTENDED, None);
        }
    }

    #[inline]
    fn release(&self) {
        if self.state.swap(FREE, Release) == CONTENDED {
            wake(&self.state, 1);
        }
    }

    /// Takes the lock without a guard, until [`Lock::resume`].
    #[inline]
    pub fn hold(&self) {
        std::mem::forget(self.lock());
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
        Guard(self)
    }
}

pub struct Guard<'a, T>(&'a Lock<T>);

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
    let limit = limit.map(clock::timespec);
    let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both pointers outlive the call.
    let _ = unsafe { syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, limit) };
}

/// Wakes up to `count` threads in [`wait`].
#[cold]
pub fn wake(word: &AtomicU32, count: i32) {
    // SAFETY: the kernel uses the address only as a key.
    let _ = unsafe { syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, count) };
}
