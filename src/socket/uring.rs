//! io_uring, whose requests the hooks cannot see.

#![allow(unsafe_code, reason = "calls liburing through the loader")]

use super::escape::escape_all;
use crate::wire::Reason;

/// liburing enters the kernel by itself. If a plug-in has brought it in, it is not among the next definitions.
///
/// # Safety
/// `name` is one of liburing's functions that set a ring up, and the arguments are valid for it.
pub unsafe fn set_up_ring(name: &std::ffi::CStr, [a, b, c, d, e]: [usize; 5]) -> i32 {
    type SetUp = extern "C" fn(usize, usize, usize, usize, usize) -> i32;
    // SAFETY: the caller's promise, and the names end in a NUL.
    let result = unsafe {
        let loaded = [c"liburing.so.2", c"liburing-ffi.so.2", c"liburing.so.1"]
            .into_iter()
            .map(|library| libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))
            .filter(|library| !library.is_null());
        let mut found = [libc::RTLD_NEXT].into_iter().chain(loaded).map(|library| libc::dlsym(library, name.as_ptr()));
        let Some(function) = found.find(|function| !function.is_null()) else { return -libc::ENOSYS };
        std::mem::transmute::<*mut std::ffi::c_void, SetUp>(function)(a, b, c, d, e)
    };
    if result >= 0 {
        escape_all(Reason::IoUring);
    }
    result
}
