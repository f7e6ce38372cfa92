//! The fork handlers. They take every lock, so that the child gets each structure in a whole state.

use std::cell::Cell;

use crate::device::verbs::{self, LIBRARY};
use crate::driver::interest::Set;
use crate::driver::service::{self, SERVICE};
use crate::driver::share::{self, Seating};
use crate::driver::{self, Handle, setup};
use crate::lane::rdma;
use crate::sys::aio::OUTBOX;
use crate::sys::allocator::HEAP;
use crate::sys::private::OPEN;
use crate::sys::thread::{Section, Thread};
use crate::sys::{loan, own_thread};

thread_local! {
    /// Whether this thread's fork holds the locks. A crash handler that forks from inside the library cannot.
    static HOLDS: Cell<bool> = const { Cell::new(false) };
}

pub extern "C" fn prepare() {
    if Thread::current().is_inside() || setup::is_stray_child() {
        return HOLDS.set(false);
    }
    std::mem::forget(Section::enter());
    HOLDS.set(true);
    driver::hold_all();
    let mut count = 0;
    // SAFETY: the locks are held until `in_parent` or `in_child`.
    unsafe {
        driver::each_held(|connection| count += usize::from(connection.needs_seat()));
        if count != 0 {
            service::prepare_fork();
        }
        let mut seating = Seating::new(count);
        driver::each_held(|connection| connection.prepare_fork(&mut seating));
    }
    Set::hold_all();
    OUTBOX.hold();
    SERVICE.hold();
    LIBRARY.hold();
    OPEN.hold();
    HEAP.hold();
}

pub extern "C" fn in_parent() {
    if HOLDS.take() {
        let _section = Section::resume();
        // SAFETY: `prepare` holds them all.
        unsafe {
            drop((HEAP.resume(), OPEN.resume(), LIBRARY.resume(), SERVICE.resume(), OUTBOX.resume()));
            Set::release_all(false);
            driver::release_all();
        }
    }
}

pub extern "C" fn in_child() {
    if !HOLDS.take() {
        return;
    }
    let _section = Section::resume();
    setup::note_pid();
    own_thread::forget_all();
    loan::forget_all();
    // SAFETY: `prepare` holds them all.
    unsafe {
        drop((HEAP.resume(), OPEN.resume(), LIBRARY.resume()));
        share::close_private_descriptors();
        verbs::forget_contexts();
        rdma::forget_pinned();
        verbs::monitor::forget_in_child();
        OUTBOX.resume().reset_in_child();
        SERVICE.resume().reset_in_child();
        Set::release_all(true);
        driver::each_held(|connection| connection.reset_in_child());
        driver::release_all();
    }
}

/// Runs a kind of fork that calls no handlers by itself.
pub fn around(fork: impl FnOnce() -> isize) -> isize {
    prepare();
    let child = fork();
    if child == 0 {
        in_child()
    } else {
        in_parent()
    }
    child
}

/// Whether vfork must become fork: a child that shares memory could not let a connection escape.
pub fn must_copy() -> bool {
    let is_followed = |handle: Handle| handle.is_followed();
    !Thread::current().is_inside() && !driver::is_unused() && driver::all().into_iter().any(is_followed)
}
