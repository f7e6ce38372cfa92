//! The limit on descriptors, which the library raises for an instant to put its own above it, and that on threads.

use libc::{_SC_OPEN_MAX, RLIMIT_NOFILE, RLIMIT_NPROC, rlimit};
use sidelane_core::process::limit_threads;
use sidelane_core::socket::quiesce::is_at_work;
use sidelane_core::sys::private::{with_new_limit, with_true_limit};

fn concerns(resource: u32) -> bool {
    matches!(resource, RLIMIT_NOFILE | RLIMIT_NPROC) && is_at_work()
}

/// `new` is null if the call only reads the limit.
unsafe fn with_limit<T>(resource: u32, new: *const rlimit, real: impl FnOnce() -> T) -> T {
    match resource {
        RLIMIT_NPROC => limit_threads(new.as_ref().map(|new| new.rlim_cur), real),
        _ if new.is_null() => with_true_limit(real),
        _ => with_new_limit(real),
    }
}

hooks! {
    fn getrlimit | getrlimit64(resource: u32, limit: *mut rlimit) -> i32, if resource == RLIMIT_NOFILE && is_at_work()
        => |real| with_true_limit(real);
    fn setrlimit | setrlimit64(resource: u32, new: *const rlimit) -> i32, if concerns(resource)
        => |real| with_limit(resource, new, real);
    fn prlimit | prlimit64(process: i32, resource: u32, new: *const rlimit, old: *mut rlimit) -> i32, if concerns(resource)
        => |real| with_limit(resource, new, real);
    fn getdtablesize() -> i32, if is_at_work() => |real| with_true_limit(real);
    fn sysconf | __sysconf(name: i32) -> i64, if name == _SC_OPEN_MAX && is_at_work() => |real| with_true_limit(real);
}
