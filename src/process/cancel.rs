//! Asynchronous cancellation, which iperf3 and others ask for. It could end a thread at any instruction, and so under one
//! of the library's locks. Inside a hook it is put off until the call waits or returns.

#![allow(unsafe_code, reason = "calls libc's own pthread_setcanceltype")]

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::next;

const DEFERRED: i32 = 0;

/// Whether any thread has asked for it. Only that thread's own view matters, so this guards no other memory.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The type that the thread had when it entered the hook that is running.
    static ASKED: Cell<i32> = const { Cell::new(DEFERRED) };
}

#[inline(always)]
pub fn may_be_asynchronous() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// pthread_setcanceltype.
///
/// # Safety
/// `old` is null or writable.
#[inline(always)]
pub unsafe fn set_type(kind: i32, old: *mut i32) -> i32 {
    if kind != DEFERRED && !may_be_asynchronous() {
        IS_IN_USE.store(true, Relaxed);
    }
    // SAFETY: the pointer's type matches the prototype, and the caller gives an `old` that is null or writable.
    unsafe { next!(pthread_setcanceltype(i32, *mut i32) -> i32)(kind, old) }
}

/// Runs `work` with cancellation deferred. Until then the unwinder may find any instruction here, and Rust aborts if
/// that frame has clean-up to do. `Copy` ensures that it has none.
#[inline(always)]
pub fn deferred<T: Copy>(work: impl Copy + FnOnce() -> T) -> T {
    let mut old = DEFERRED;
    // SAFETY: `old` is writable.
    unsafe { set_type(DEFERRED, &mut old) };
    let outer = ASKED.replace(old);
    let result = work();
    ASKED.set(outer);
    // SAFETY: `old` is a local variable, and so is writable.
    unsafe { set_type(old, &mut old) };
    result
}

/// Inside [`deferred`], makes a libc call that may block and is no cancellation point, with the program's own type.
/// As there, this frame must have no clean-up to do.
#[inline(never)]
pub fn as_asked<T: Copy>(call: impl Copy + FnOnce() -> T) -> T {
    let mut old = DEFERRED;
    // SAFETY: `old` is writable.
    unsafe { set_type(ASKED.get(), &mut old) };
    let result = call();
    // SAFETY: `old` is a local variable, and so is writable.
    unsafe { set_type(old, &mut old) };
    result
}
