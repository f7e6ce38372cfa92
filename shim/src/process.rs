//! The beginning and the end of processes and threads. fork and exit have handlers, and need no hook.

use std::ffi::c_void;

use sidelane_core::process::{self, cancel, fork};
use sidelane_core::sys::Errno;
use sidelane_core::{next, socket, symbol};

extern "C" fn choose_fork() -> *mut c_void {
    if fork::must_copy() { _Fork as *mut c_void } else { symbol!(vfork) }
}

detour!(vfork => choose_fork);
detour!(__vfork => choose_fork);

// The linker would export the bounds of the section that `look_up_all` walks.
std::arch::global_asm!(".hidden __start_sidelane_symbols, __stop_sidelane_symbols");

extern "C" fn before_pthread() -> *mut c_void {
    process::before_thread(symbol!(pthread_create))
}

extern "C" fn before_c11_thread() -> *mut c_void {
    process::before_thread(symbol!(thrd_create))
}

detour!(pthread_create => before_pthread);
detour!(thrd_create => before_c11_thread);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _Fork() -> i32 {
    // Before glibc 2.34 there is only the fork that runs the handlers by itself.
    match fork::around(|| next!(_Fork() -> i32)() as isize) {
        -1 if Errno::last() == Errno(libc::ENOSYS) => libc::fork(),
        child => child as i32,
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _exit(status: i32) -> ! {
    socket::close_at_exit();
    next!(_exit(i32) -> !)(status)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _Exit(status: i32) -> ! {
    _exit(status)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_exit(result: *mut c_void) -> ! {
    process::note_thread_exit();
    next!(pthread_exit(*mut c_void) -> !)(result)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_setcanceltype(kind: i32, old: *mut i32) -> i32 {
    cancel::set_type(kind, old)
}

hooks! {
    fn daemon(keeps_folder: i32, keeps_descriptors: i32) -> i32, if fork::must_copy()
        => |_| fork::become_daemon(keeps_folder != 0, keeps_descriptors != 0);
}
