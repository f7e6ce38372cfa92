//! Making connections, and their options.

use std::ffi::c_void;

use libc::{sockaddr, socklen_t};
use sidelane_core::process;
use sidelane_core::socket::{self, concerns};
use sidelane_core::sys::fd::Fd;

hooks! {
    fn socket(domain: i32, kind: i32, protocol: i32) -> i32 => |_| {
        process::init();
        socket::socket(domain, kind, protocol, |domain| call_next!(socket(domain => i32, kind => i32, protocol => i32) -> i32))
    };
    fn bind(fd: Fd, address: *const sockaddr, len: socklen_t) -> i32, if concerns(fd) => |_| {
        let real = |address, len| call_next!(bind(fd => Fd, address => *const sockaddr, len => socklen_t) -> i32);
        socket::bind(fd, address, len, real)
    };
    fn connect | __connect(fd: Fd, address: *const sockaddr, len: socklen_t) -> i32, if concerns(fd) => |_| {
        let real = |address, len| call_next!(connect(fd => Fd, address => *const sockaddr, len => socklen_t) -> i32);
        socket::connect(fd, address, len, real)
    };
    fn listen(fd: Fd, backlog: i32) -> i32, if concerns(fd) => |real| socket::listen(fd, real);
    fn accept(fd: Fd, address: *mut sockaddr, len: *mut socklen_t) -> i32 => |real| {
        process::init();
        socket::accept(fd, 0, real)
    };
    fn accept4(fd: Fd, address: *mut sockaddr, len: *mut socklen_t, flags: i32) -> i32 => |real| {
        process::init();
        socket::accept(fd, flags, real)
    };
    fn shutdown(fd: Fd, how: i32) -> i32, if concerns(fd) => |real| socket::shutdown(fd, how, real);
    fn setsockopt(fd: Fd, level: i32, name: i32, value: *const c_void, len: socklen_t) -> i32, if concerns(fd)
        => |real| socket::set_option(fd, (level, name), value, len, real);
    fn getsockopt(fd: Fd, level: i32, name: i32, value: *mut c_void, len: *mut socklen_t) -> i32, if concerns(fd)
        => |real| socket::get_option(fd, (level, name), value, len, real);
}
