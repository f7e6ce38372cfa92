//! AF_INET_SDP and AF_INET6_SDP. Linux gives their numbers to families that have no stream sockets.

#![allow(unsafe_code, reason = "reads the program's addresses")]

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, SOL_SOCKET, sockaddr, socklen_t};
use rustix::net::SocketType;

use crate::connection::table;
use crate::sys::address::Address;
use crate::sys::fd::Fd;
use crate::sys::{Result, net};

pub const AF_INET_SDP: i32 = 27;
pub const AF_INET6_SDP: i32 = 28;

/// The IP family that an SDP family stands for. Any other is left as it is.
pub fn to_ip(family: i32) -> i32 {
    match family {
        AF_INET_SDP => AF_INET,
        AF_INET6_SDP => AF_INET6,
        other => other,
    }
}

/// A copy of an address in an SDP family, in its IP family.
///
/// # Safety
/// `address` is null, or readable for `len` bytes.
pub unsafe fn translate(address: *const sockaddr, len: socklen_t) -> Option<Address> {
    // SAFETY: `address` is not null, so it is readable for `len` bytes.
    let mut copy = (!address.is_null()).then(|| unsafe { Address::read(address, len) })?;
    let family = to_ip(copy.family());
    (family != copy.family()).then(|| {
        copy.set_family(family);
        copy
    })
}

/// getaddrinfo. The results are in the family that was asked for, so that `socket` gets it.
///
/// # Safety
/// `hints` is null or readable, and `real` stores a list in `found` if it gives 0.
pub unsafe fn look_up(
    hints: *const libc::addrinfo,
    found: *mut *mut libc::addrinfo,
    real: impl FnOnce(*const libc::addrinfo) -> i32,
) -> i32 {
    // SAFETY: `hints` is read only if it is not null, and the list in `found` only after `real` has given 0.
    unsafe {
        let Some(hints) = hints.as_ref().filter(|hints| to_ip(hints.ai_family) != hints.ai_family) else {
            return real(hints);
        };
        let status = real(&libc::addrinfo { ai_family: to_ip(hints.ai_family), ..*hints });
        let mut next = if status == 0 { *found } else { std::ptr::null_mut() };
        while let Some(entry) = next.as_mut() {
            if entry.ai_socktype == libc::SOCK_STREAM {
                entry.ai_family = hints.ai_family;
            }
            next = entry.ai_next;
        }
        status
    }
}

/// The address that the kernel needs, for one that is given to an SDP socket.
///
/// Programs such as qperf use AF_INET_SDP for both IP versions, so a socket that is not bound yet takes the version of
/// its first address.
pub(super) fn adapt(fd: Fd, mut address: Address) -> Result<Address> {
    address.set_family(to_ip(address.family()));
    let differs = address.to_ip().is_some() && net::option(fd, SOL_SOCKET, libc::SO_DOMAIN) != Ok(address.family());
    let is_unbound = || net::local_address(fd).is_some_and(|local| local.port() == 0);
    if let Some(locked) = table::lock(fd).filter(|locked| differs && locked.state.is_fresh() && is_unbound()) {
        let other = net::socket(address.family(), SocketType::STREAM)?;
        copy_options(fd, other.get());
        locked.update(|connection| connection.replace_socket(other.get()));
    }
    Ok(address)
}

fn copy_options(from: Fd, to: Fd) {
    use libc::{SO_KEEPALIVE, SO_RCVBUF, SO_RCVLOWAT, SO_REUSEADDR, SO_REUSEPORT, SO_SNDBUF};
    let _ = rustix::fs::fcntl_getfl(from).and_then(|flags| rustix::fs::fcntl_setfl(to, flags));
    let integers =
        [SO_REUSEADDR, SO_REUSEPORT, SO_KEEPALIVE, SO_RCVLOWAT, SO_SNDBUF, SO_RCVBUF].map(|name| (SOL_SOCKET, name));
    for (level, name) in integers.into_iter().chain([(IPPROTO_TCP, libc::TCP_NODELAY)]) {
        // Setting a buffer's size ends its tuning, and the kernel doubles what it is given.
        if let Some(value) =
            net::option::<i32>(from, level, name).ok().filter(|&value| net::option(to, level, name) != Ok(value))
        {
            let is_size = level == SOL_SOCKET && matches!(name, SO_SNDBUF | SO_RCVBUF);
            let _ = net::set_option(to, level, name, if is_size { value / 2 } else { value });
        }
    }
    for name in [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO] {
        let _ = net::option::<libc::timeval>(from, SOL_SOCKET, name)
            .and_then(|limit| net::set_option(to, SOL_SOCKET, name, limit));
    }
    let linger = net::option::<libc::linger>(from, SOL_SOCKET, libc::SO_LINGER);
    let _ = linger.and_then(|linger| net::set_option(to, SOL_SOCKET, libc::SO_LINGER, linger));
}
