//! The beginning and the end of processes and threads. fork and exit have handlers, and need no hook.

use std::ffi::c_void;

use sidelane_core::process::{self, cancel, clone as cloning, fork};
use sidelane_core::sys::Errno;
use sidelane_core::{next, socket, symbol};

/// Two machine words, which a function returns in registers.
#[repr(C)]
struct Words(usize, usize);

extern "C" fn before_vfork(caller: usize) -> Words {
    Words(symbol!(vfork) as usize, process::vfork::prepare(caller).into())
}

extern "C" fn after_vfork(child: i32) -> Words {
    Words(child as usize, process::vfork::finish(child == 0))
}

returning_twice!(vfork => before_vfork, after_vfork);
returning_twice!(__vfork => before_vfork, after_vfork);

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

type Pointer = *mut c_void;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clone(
    start: Option<cloning::Start>,
    stack: Pointer,
    flags: i32,
    argument: Pointer,
    parent_id: Pointer,
    storage: Pointer,
    child_id: Pointer,
) -> i32 {
    let real = next!(clone(Option<cloning::Start>, Pointer, i32, Pointer, Pointer, Pointer, Pointer) -> i32);
    cloning::clone(start, argument, flags, |start, argument| {
        real(start, stack, flags, argument, parent_id, storage, child_id)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn __clone(
    start: Option<cloning::Start>,
    stack: Pointer,
    flags: i32,
    argument: Pointer,
    parent_id: Pointer,
    storage: Pointer,
    child_id: Pointer,
) -> i32 {
    clone(start, stack, flags, argument, parent_id, storage, child_id)
}

extern "C" fn before_atfork(prepare: Pointer, in_parent: Pointer, in_child: Pointer) -> *mut c_void {
    process::before_fork_handlers([prepare, in_parent, in_child]);
    symbol!(__register_atfork)
}

detour!(__register_atfork => before_atfork);

macro_rules! registrars {
    ($($name:ident by $first:ident),*) => {$(
        extern "C" fn $first() -> *mut c_void {
            process::register_exit_handlers();
            symbol!($name)
        }
        detour!($name => $first);
    )*};
}
registrars!(__cxa_atexit by before_atexit, on_exit by before_on_exit, __cxa_at_quick_exit by before_at_quick_exit);

/// The constructor calls this too, since a task with no thread-local storage could not look the function up.
pub fn next_exit() -> unsafe extern "C-unwind" fn(i32) -> ! {
    // SAFETY: the pointer's type matches `_exit`'s prototype.
    unsafe { next!(_exit(i32) -> !) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _exit(status: i32) -> ! {
    socket::close_at_exit();
    next_exit()(status)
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
    fn daemon(keeps_folder: i32, keeps_descriptors: i32) -> i32, if fork::has_managed_connections()
        => |_| fork::become_daemon(keeps_folder != 0, keeps_descriptors != 0);
}
