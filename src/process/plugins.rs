//! Code that is loaded later, and could pass the hooks by: by raw calls, RTLD_DEEPBIND, or `dlsym` on libc's handle.
//!
//! A preload hides nothing from the last two. So when the program first shows such a wish, libc's own symbol table is
//! made to name the hooks. Other programs pay nothing.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::fork::has_managed_connections;
use crate::device::verbs;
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
    /// Storing it pairs with the load, after which the table is seen changed.
    static DONE: AtomicBool = AtomicBool::new(false);
    let reaches_libc = flags & libc::RTLD_DEEPBIND != 0 || file.is_some_and(loader::names_libc);
    if setup::stands_aside() || Thread::current().is_inside() {
        return;
    }
    // The library may be loading rdma-core in its turn. A constructor that waited for that would hold the loader up.
    drop(Turn::take());
    verbs::share_with_program();
    // An object without start files does not call `before_constructors`.
    if raw_calls::note_load()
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
    if raw_calls::note_load()
        && !setup::stands_aside()
        && !Thread::current().is_inside()
        && has_managed_connections()
        && setup::has_raw_calls()
    {
        leave_to_raw_calls();
    }
}

/// dlopen is no cancellation point, and a thread that ended inside it would leave the loader's lock held.
fn leave_to_raw_calls() {
    without_cancellation(|| escape_all(Reason::RawCalls));
}

/// dlmopen is about to be called. A new namespace gets a libc of its own.
pub fn before_open_in(namespace: libc::Lmid_t, file: Option<&CStr>, flags: i32) {
    if namespace == libc::LM_ID_BASE { before_open(file, flags) } else { escape_all(Reason::OtherLibc) }
}
