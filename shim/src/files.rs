//! Calls that open other descriptors. They are hooked only so that none fails for want of a number that we hold.

use std::ffi::{c_char, c_void};

use libc::{DIR, FILE, mode_t};
use sidelane_core::socket::with_room;
use sidelane_core::sys::fd::Fd;

hooks! {
    fn open | open64(path: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| with_room(real);
    fn __open_2 | __open64_2(path: *const c_char, flags: i32) -> i32 => |real| with_room(real);
    fn openat | openat64(folder: i32, path: *const c_char, flags: i32, mode: mode_t) -> i32 => |real| with_room(real);
    fn __openat_2 | __openat64_2(folder: i32, path: *const c_char, flags: i32) -> i32 => |real| with_room(real);
    fn creat | creat64(path: *const c_char, mode: mode_t) -> i32 => |real| with_room(real);
    fn fopen | fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE => |real| with_room(real);
    fn opendir(path: *const c_char) -> *mut DIR => |real| with_room(real);
    fn pipe(ends: *mut i32) -> i32 => |real| with_room(real);
    fn pipe2(ends: *mut i32, flags: i32) -> i32 => |real| with_room(real);
    fn socketpair(domain: i32, kind: i32, protocol: i32, ends: *mut i32) -> i32 => |real| with_room(real);
    fn eventfd(count: u32, flags: i32) -> i32 => |real| with_room(real);
    fn timerfd_create(clock: i32, flags: i32) -> i32 => |real| with_room(real);
    fn signalfd(fd: Fd, signals: *const c_void, flags: i32) -> i32 => |real| with_room(real);
    fn memfd_create(name: *const c_char, flags: u32) -> i32 => |real| with_room(real);
}
