//! Code that is loaded later, and could pass the hooks by: by raw calls, RTLD_DEEPBIND, or `dlsym` on libc's handle.
//!
//! The last two find libc's own functions in spite of a preload. So at the first such dlopen, libc's symbol table is
//! patched to point at the hooks. Other programs pay nothing.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::fork::has_managed_connections;
use crate::device::verbs;
use crate::lane::shm::spare;
use crate::socket::escape::escape_all;
use crate::sys::thread::{Thread, without_cancellation};
use crate::sys::transient::Turn;
use crate::sys::{loader, next};
use crate::wire::Reason;
use crate::{raw_calls, setup};

/// Hooks that never call the function that they hide.
const SELF_SUFFICIENT: [&CStr; 4] = [c"execl", c"execle", c"execlp", c"_Exit"];

/// dlopen is about to be called.
pub fn before_open(file: Option<&CStr>, flags: i32) {
    /// The `Release` store pairs with the `Acquire` load, so whoever sees it set also sees the patched table.
    static DONE: AtomicBool = AtomicBool::new(false);
    let reaches_libc = flags & libc::RTLD_DEEPBIND != 0 || file.is_some_and(loader::names_libc);
    if setup::stands_aside() || Thread::current().is_inside() {
        return;
    }
    // Waits for any load of rdma-core by the library to end. A constructor that waited for it later would do so under
    // the loader's lock.
    drop(Turn::take());
    verbs::share_with_program();
    // An object without start files does not call `before_constructors`.
    if note_load()
        && flags & libc::RTLD_NOLOAD == 0
        && let Some(file) = file.filter(|file| file.to_bytes().contains(&b'/'))
        && has_managed_connections()
        && raw_calls::scan_file(file).is_some()
    {
        leave_to_raw_calls();
    }
    if !reaches_libc || DONE.load(Acquire) {
        return;
    }
    // Afterwards a look-up would find the hook itself.
    next::look_up_all();
    let names = next::all().map(next::Symbol::name).chain(SELF_SUFFICIENT).collect();
    if !loader::redirect(&names).contains(&c"send") && !setup::is_interposed() {
        escape_all(Reason::OtherLibc);
    }
    DONE.store(true, Release);
}

/// An object has been loaded, and none of its code has run yet.
pub fn before_constructors() {
    if note_load() && has_managed_connections() && setup::has_raw_calls() {
        leave_to_raw_calls();
    }
}

/// Returns whether there may be lanes, which the new code must be scanned for. The next one then comes from a search,
/// and not from a spare, since only a search scans.
fn note_load() -> bool {
    let may_have_lanes = raw_calls::note_load() && !setup::stands_aside() && !Thread::current().is_inside();
    if may_have_lanes {
        without_cancellation(spare::clear);
    }
    may_have_lanes
}

/// dlopen is no cancellation point, and a thread that ended inside it would leave the loader's lock held.
fn leave_to_raw_calls() {
    without_cancellation(|| escape_all(Reason::RawCalls));
}

/// dlmopen is about to be called. A new namespace gets a libc of its own.
pub fn before_open_in(namespace: libc::Lmid_t, file: Option<&CStr>, flags: i32) {
    if namespace == libc::LM_ID_BASE { before_open(file, flags) } else { escape_all(Reason::OtherLibc) }
}
