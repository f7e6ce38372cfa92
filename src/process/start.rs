//! What the library does once, as the process starts.

#![allow(unsafe_code, reason = "registers handlers with libc")]

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::fork;
use crate::{setup, socket};

/// Registers the fork and exit handlers. The constructor calls it, and so do hooks that may run before that.
#[inline]
pub fn init() {
    /// It guards no memory: what the handlers use has locks of its own.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Relaxed) && !DONE.swap(true, Relaxed) {
        register();
    }
}

/// Only its address matters, which the shim exports as `sidelane_instance`.
pub static INSTANCE: AtomicBool = AtomicBool::new(false);

/// Whether the library is also loaded from another path, and that copy comes first. Two would fight over each socket.
fn is_second_copy() -> bool {
    // SAFETY: the name ends in a NUL, and stands for a pointer.
    let first =
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"sidelane_instance".as_ptr()).cast::<*const AtomicBool>().as_ref() };
    first.is_some_and(|&first| !std::ptr::eq(first, &INSTANCE))
}

#[cold]
fn register() {
    unsafe extern "C" {
        fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> i32;
    }
    extern "C" fn at_exit(_: *mut c_void) {
        socket::close_at_exit();
    }
    setup::remember_launch();
    if is_second_copy() {
        return setup::note_confinement();
    }
    // SAFETY: the handlers live as long as the process, since the library is never unloaded.
    unsafe {
        // An allocator registers its fork handlers at its first use. Ours must come later, and so run earlier: they
        // wait for threads that may be inside malloc.
        libc::free(std::hint::black_box(libc::malloc(1)));
        libc::pthread_atfork(Some(fork::prepare), Some(fork::in_parent), Some(fork::in_child));
        // A handler that belongs to no library, and is registered this early, runs after all destructors.
        __cxa_atexit(at_exit, std::ptr::null_mut(), std::ptr::null_mut());
    }
}
