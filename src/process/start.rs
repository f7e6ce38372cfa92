//! What the library does once, as the process starts.

#![allow(unsafe_code, reason = "registers handlers with libc")]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::fork::{self, has_managed_connections};
use crate::{next, setup, socket};

/// Registers the fork and exit handlers. The constructor calls it, and so do hooks that may run before that.
#[inline]
pub fn init() {
    /// It guards no memory: what the handlers use has locks of its own.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Relaxed) && !DONE.swap(true, Relaxed) {
        register();
    }
}

/// Whether they are registered. It guards no other memory.
static HAS_FORK_HANDLERS: AtomicBool = AtomicBool::new(false);

/// The program is about to register these fork handlers, which may use sockets. Ours must come first, so that they hold
/// the library's locks only inside the others. An allocator's are the exception.
pub fn before_fork_handlers(handlers: [*mut c_void; 3]) {
    let is_allocators = |handler: *mut c_void| home_of(handler) == home_of(libc::malloc as *const c_void);
    if !HAS_FORK_HANDLERS.load(Relaxed) && !handlers.into_iter().any(is_allocators) {
        register_fork_handlers();
    }
}

/// Where the object with this address starts. A sanitizer that is still starting cannot take a call of dl_iterate_phdr.
fn home_of(address: *const c_void) -> Option<*mut c_void> {
    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: dladdr fills the structure in if it succeeds.
    unsafe { (libc::dladdr(address, found.as_mut_ptr()) != 0).then(|| found.assume_init().dli_fbase) }
}

/// It needs nothing of libc's start-up.
fn register_fork_handlers() {
    if !HAS_FORK_HANDLERS.swap(true, Relaxed) {
        // An allocator or a sanitizer starts at its first use, and registers its fork handlers then. Ours must come
        // later, and so run earlier: they wait for threads that may be inside malloc.
        // pthread_atfork would tie them to this library, and exit would remove them with its destructors. A fork that is
        // under way by then would keep every lock.
        type Handler = extern "C" fn();
        // SAFETY: the block is freed once, and the handlers live as long as the process.
        unsafe {
            libc::free(std::hint::black_box(libc::malloc(1)));
            let register = next!(__register_atfork(Handler, Handler, Handler, *mut c_void) -> i32);
            register(fork::prepare_in_libc, fork::in_parent, fork::in_child_of_libc, null_mut());
        }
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

/// Call this before any other exit handler is registered, so that ours run last. It needs nothing of libc's start-up.
pub fn register_exit_handlers() {
    /// Whether they are registered. It guards no other memory.
    static DONE: AtomicBool = AtomicBool::new(false);
    type Handler = extern "C" fn(*mut c_void);
    unsafe extern "C" {
        safe fn fcloseall() -> i32;
    }
    extern "C" fn at_quick_exit(_: *mut c_void) {
        socket::close_at_exit();
    }
    extern "C" fn at_exit(_: *mut c_void) {
        if has_managed_connections() {
            // A stream with its own write function may send. This is exit's own last flush, which closes nothing and,
            // unlike fflush, does not wait for a thread that is blocked in a read.
            fcloseall();
        }
        socket::close_at_exit();
    }
    if !DONE.load(Relaxed) && !DONE.swap(true, Relaxed) {
        // SAFETY: the handlers live as long as the process. Handlers that are registered for no library run after all
        // destructors. The calls skip any earlier library's hooks, since a sanitizer that is still starting may be the
        // caller.
        unsafe {
            next!(__cxa_atexit(Handler, *mut c_void, *mut c_void) -> i32)(at_exit, null_mut(), null_mut());
            next!(__cxa_at_quick_exit(Handler, *mut c_void) -> i32)(at_quick_exit, null_mut());
        }
    }
}

#[cold]
fn register() {
    // This also starts a sanitizer, which must come before any use of thread-local storage.
    register_fork_handlers();
    setup::remember_launch();
    crate::sys::action::look_up();
    if is_second_copy() {
        return setup::note_confinement();
    }
    register_exit_handlers();
}
