//! Calls that start another program in a new process, with no hook on the way.

#![allow(unsafe_code, reason = "reads glibc's list of file actions")]

use crate::connection::Way;
use crate::setup;
use crate::socket::escape::escape;
use crate::socket::gifts::Gifts;
use crate::sys::fd::Fd;
use crate::sys::private::LimitKept;
use crate::sys::thread::Thread;
use crate::sys::{Result, fault};
use crate::wire::Reason;

/// The start of `posix_spawn_file_actions_t`.
#[repr(C)]
pub struct FileActions {
    _allocated: i32,
    used: i32,
    actions: *const FileAction,
}

/// `struct __spawn_action`, from glibc's posix/spawn_int.h. No function reads the list back, and this layout is as old
/// as the list.
#[repr(C, align(8))]
struct FileAction {
    tag: i32,
    _padding: i32,
    fd: Fd,
    _rest_of_union: [u32; 5],
}

const DUP2: i32 = 1;

/// Keeps the limit on descriptors as the program has set it, while a new process may inherit that.
pub(super) fn keep_limit() -> Option<LimitKept> {
    (!setup::stands_aside() && !Thread::current().is_inside()).then(LimitKept::begin)
}

/// Makes a call that starts another program, which inherits what is not closed on exec.
pub fn spawn<T>(call: impl FnOnce() -> T) -> T {
    Gifts::of_inherited(Way::Spawn);
    let _limit = keep_limit();
    fault::with_ignored_signals(call)
}

/// As [`spawn`], for a call that gives an error number if no program has started.
///
/// # Safety
/// `actions` is null, or has been made by libc's functions.
pub unsafe fn spawn_or_fail(actions: *const FileActions, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    // SAFETY: libc keeps `used` whole actions in the list, and each has a tag. The number is read only for a dup2.
    unsafe {
        let listed =
            actions.as_ref().into_iter().flat_map(|list| (0..list.used).map(|at| list.actions.offset(at as isize)));
        listed.filter(|&action| (*action).tag == DUP2).for_each(|action| escape((*action).fd, Reason::Exec));
    }
    let mut gifts = Gifts::of_inherited(Way::Spawn);
    let _limit = keep_limit();
    fault::with_ignored_signals(call).inspect(|&error| _ = (error != 0).then(|| gifts.take_back()))
}
