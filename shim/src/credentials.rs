//! Changes of credentials, namespaces and permitted system calls.

use std::ffi::{c_char, c_void};

use libc::gid_t;
use sidelane_core::process;
use sidelane_core::sys::fd::Fd;

hooks! {
    fn setuid | seteuid | setgid | setegid(id: u32) -> i32 => |real| process::change_credentials(real);
    fn setreuid | setregid(real_id: u32, effective_id: u32) -> i32 => |real| process::change_credentials(real);
    fn setresuid | setresgid(real_id: u32, effective_id: u32, saved_id: u32) -> i32 => |real| process::change_credentials(real);
    fn setfsuid | setfsgid(id: u32) -> i32 => |real| process::change_credentials(real);
    fn setgroups(count: usize, groups: *const gid_t) -> i32 => |real| process::change_credentials(real);
    fn initgroups(user: *const c_char, group: gid_t) -> i32 => |real| process::change_credentials(real);
    fn capset(header: *mut c_void, sets: *const c_void) -> i32 => |real| process::change_credentials(real);
    fn unshare(flags: i32) -> i32 => |real| process::change_credentials(real);
    fn setns(fd: Fd, kind: i32) -> i32 => |real| process::enter_namespace(kind, real);
    fn chroot(path: *const c_char) -> i32 => |real| process::change_root(real);
    fn pivot_root(path: *const c_char, old: *const c_char) -> i32 => |real| process::change_root(real);
    fn prctl(option: i32, a: usize, b: usize, c: usize, d: usize) -> i32 => |real| process::control(option, a, b, real);
}
