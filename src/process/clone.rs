//! clone, which runs no fork handler.

#![allow(unsafe_code, reason = "runs the program's function in a new process")]

use std::ffi::c_void;

use libc::{CLONE_FILES, CLONE_NEWNET, CLONE_NEWPID, CLONE_SETTLS, CLONE_THREAD, CLONE_VFORK, CLONE_VM};

use super::{bare, fork, spawn};
use crate::socket::{escape, gifts, quiesce};
use crate::sys::thread::Thread;
use crate::sys::{next, own_thread, syscall};
use crate::wire::Reason;
use crate::{service, socket};

pub type Start = unsafe extern "C" fn(*mut c_void) -> i32;

/// Gets the connections ready for a new task. Returns whether that is a fork, whose handlers must run.
///
/// Inlined, this could touch thread-local storage before the test for a caller that has none.
#[inline(never)]
fn prepare(flags: i32) -> bool {
    if Thread::current().is_inside() {
        return false;
    }
    // The task may have no thread-local storage, and the loader needs that.
    next::look_up_all();
    if flags & (CLONE_VM | CLONE_THREAD) == CLONE_VM {
        gifts::escape_inherited();
    } else if flags & CLONE_VM == 0
        && flags & (CLONE_FILES | CLONE_SETTLS | CLONE_VFORK | CLONE_NEWPID | CLONE_NEWNET) != 0
        && quiesce::is_at_work()
    {
        // Such a child could not ask its parent for a stream.
        escape::escape_open(Reason::Shared);
    }
    flags & (CLONE_VM | CLONE_FILES | CLONE_SETTLS) == 0
}

/// Makes a clone that is no fork. Inlined, this could touch thread-local storage too early, as [`prepare`] could.
#[inline(never)]
fn unfollowed<T>(clone: impl FnOnce() -> T) -> T {
    let _limit = spawn::keep_limit();
    clone()
}

/// The clone and clone3 system calls, by which the child returns too.
pub fn by_system_call(flags: i32, has_stack: bool, clone: impl FnOnce() -> isize) -> isize {
    match prepare(flags) {
        true if !has_stack => fork::around(clone),
        // Parent and child share memory, so both would drop the same `LimitKept`.
        _ if flags & CLONE_VM != 0 => clone(),
        _ => {
            let limit = spawn::keep_limit();
            let child = clone();
            if child == 0 {
                // Dropping it takes one of the library's locks, which no fork handler has reset in this child.
                std::mem::forget(limit);
            }
            child
        }
    }
}

/// libc's clone. `real` takes the function and the argument to use.
///
/// # Safety
/// `start` may be called with `argument` in the new task.
pub unsafe fn clone(
    start: Option<Start>,
    argument: *mut c_void,
    flags: i32,
    real: impl FnOnce(Option<Start>, *mut c_void) -> i32,
) -> i32 {
    let Some(start) = start.filter(|_| !bare::is_caller() && prepare(flags)) else {
        let is_bare = flags & (CLONE_VM | CLONE_SETTLS | CLONE_THREAD) == CLONE_VM | CLONE_SETTLS;
        let call = || if bare::is_caller() { real(start, argument) } else { unfollowed(|| real(start, argument)) };
        return if is_bare { bare::start(flags & CLONE_VFORK != 0, call) } else { call() };
    };
    let mut work = (start, argument);
    fork::around(|| real(Some(run_child), (&raw mut work).cast()) as isize) as i32
}

unsafe extern "C" fn run_child(work: *mut c_void) -> i32 {
    fork::in_child();
    // SAFETY: the child has a copy of its parent's stack, and the caller of `clone` allows `start` to be called with
    // `argument` there.
    let status = unsafe {
        let (start, argument) = *work.cast::<(Start, *mut c_void)>();
        start(argument)
    };
    // Returning would end only this thread, and leave the library's running.
    if quiesce::is_at_work() && own_thread::program_threads().is_none_or(|count| count == 1) {
        socket::close_at_exit();
        // SAFETY: exit_group takes no pointer.
        let _ = unsafe { syscall!(SYS_exit_group, status) };
    } else if quiesce::is_at_work() {
        service::note_main_exit();
    }
    status
}
