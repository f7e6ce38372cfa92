//! Address functions, to which a program that redefines AF_INET passes the SDP family.

use std::ffi::{c_char, c_void};

use libc::{addrinfo, hostent, sockaddr, socklen_t};
use sidelane_core::next;
use sidelane_core::socket::family::{look_up, to_ip, translate};

type Text = *const c_char;

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn getaddrinfo(
    host: Text,
    service: Text,
    hints: *const addrinfo,
    found: *mut *mut addrinfo,
) -> i32 {
    let real = next!(getaddrinfo(Text, Text, *const addrinfo, *mut *mut addrinfo) -> i32);
    look_up(hints, found, |hints| real(host, service, hints, found))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn getnameinfo(
    address: *const sockaddr,
    len: socklen_t,
    host: *mut c_char,
    host_len: socklen_t,
    service: *mut c_char,
    service_len: socklen_t,
    flags: i32,
) -> i32 {
    let real =
        next!(getnameinfo(*const sockaddr, socklen_t, *mut c_char, socklen_t, *mut c_char, socklen_t, i32) -> i32);
    let translated = translate(address, len.min(size_of::<libc::sockaddr_in6>() as socklen_t));
    real(translated.as_ref().map_or(address, |copy| copy.as_ptr()), len, host, host_len, service, service_len, flags)
}

hooks! {
    fn inet_pton(family: i32, text: Text, address: *mut c_void) -> i32, if to_ip(family) != family
        => |_| call_next!(inet_pton(to_ip(family) => i32, text => Text, address => *mut c_void) -> i32);
    fn inet_ntop(family: i32, address: *const c_void, text: *mut c_char, len: socklen_t) -> *mut c_char, if to_ip(family) != family
        => |_| call_next!(inet_ntop(to_ip(family) => i32, address => *const c_void, text => *mut c_char, len => socklen_t) -> *mut c_char);
    fn gethostbyname2(name: Text, family: i32) -> *mut hostent, if to_ip(family) != family
        => |_| call_next!(gethostbyname2(name => Text, to_ip(family) => i32) -> *mut hostent);
    fn gethostbyaddr(address: *const c_void, len: socklen_t, family: i32) -> *mut hostent, if to_ip(family) != family
        => |_| call_next!(gethostbyaddr(address => *const c_void, len => socklen_t, to_ip(family) => i32) -> *mut hostent);
}
