//! The calls that give an address new pages, and of which userfaultfd says nothing.

use std::ffi::c_void;

use sidelane_core::device::verbs::monitor::void_all;

/// From Linux 6.13.
pub const MADV_GUARD_INSTALL: i32 = 102;

hooks! {
    fn madvise(address: *mut c_void, len: usize, advice: i32) -> i32, if advice == MADV_GUARD_INSTALL
        => |real| void_all(real);
    fn shmat(id: i32, address: *const c_void, flags: i32) -> isize, if flags & libc::SHM_REMAP != 0
        => |real| void_all(real);
}
