//! The limit on descriptors, which the library raises for an instant to put its own above it.

use std::ffi::c_void;

use libc::{_SC_OPEN_MAX, RLIMIT_NOFILE};
use sidelane_core::socket::quiesce::is_at_work;
use sidelane_core::sys::private::with_true_limit;

hooks! {
    fn getrlimit | getrlimit64 | setrlimit | setrlimit64(resource: u32, limit: *mut c_void)
        -> i32, if resource == RLIMIT_NOFILE && is_at_work() => |real| with_true_limit(real);
    fn prlimit | prlimit64(process: i32, resource: u32, new: *const c_void, old: *mut c_void)
        -> i32, if resource == RLIMIT_NOFILE && is_at_work() => |real| with_true_limit(real);
    fn getdtablesize() -> i32, if is_at_work() => |real| with_true_limit(real);
    fn sysconf(name: i32) -> i64, if name == _SC_OPEN_MAX && is_at_work() => |real| with_true_limit(real);
}
