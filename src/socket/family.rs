//! AF_INET_SDP and AF_INET6_SDP. Linux gives their numbers to families that have no stream sockets.

use libc::{AF_INET, AF_INET6, sockaddr, socklen_t};

use crate::sys::address::Address;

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
    // SAFETY: the caller's promise.
    let mut copy = (!address.is_null()).then(|| unsafe { Address::read(address, len) })?;
    let family = to_ip(copy.family());
    (family != copy.family()).then(|| {
        copy.set_family(family);
        copy
    })
}
