//! Tasks that share the process's memory and bring their own thread pointer, as one in Chromium's sandbox does.
//!
//! That pointer may lead to uninitialised memory, so that touching thread-local storage or `errno` would crash. Every
//! hook therefore passes their calls on unseen.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::setup;
use crate::sys::process;

/// How many may be running. A task is counted before it starts, and clone orders that.
static COUNT: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
pub fn may_exist() -> bool {
    COUNT.load(Relaxed) != 0
}

/// It calls no function, so that a hook which passes a call on needs no stack frame.
#[inline(always)]
pub fn is_caller() -> bool {
    may_exist() && (setup::is_confined() || setup::pid() != process::id())
}

/// Runs the clone that makes such a task. Its end is known only if the call `waits` for it, so otherwise it stays
/// counted.
pub(super) fn start(waits: bool, clone: impl FnOnce() -> i32) -> i32 {
    COUNT.fetch_add(1, Relaxed);
    let task = clone();
    if waits || task < 0 {
        COUNT.fetch_sub(1, Relaxed);
    }
    task
}

pub(super) fn forget_in_child() {
    COUNT.store(0, Relaxed);
}
