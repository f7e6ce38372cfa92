//! libibverbs, which the program may share with the library.

use std::ffi::c_void;

use sidelane_core::device::verbs;
use sidelane_core::sys::Errno;
use sidelane_core::sys::next::Symbol;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_fork_init() -> i32 {
    static NEXT: Symbol = Symbol::new("ibv_fork_init\0", None);
    // It may have come with a plugin, and a Python wheel gives its copy another name.
    let errno = Errno::last();
    let next = NEXT.address_anywhere();
    errno.set();
    next.map_or(libc::ENOSYS, |next| {
        verbs::outcome_of_fork_init(std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> i32>(next)())
    })
}
