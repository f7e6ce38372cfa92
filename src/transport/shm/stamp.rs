//! How a server knows that a client has the library, with no byte on their connection.
//!
//! Others may be able to answer a [callback](super::callback), as on a gateway that does source NAT. But only the client
//! decides how its own packets look. It gives them a time to live that no system starts with. Linux keeps that of the
//! handshake's last packet in the accepted socket, in the place of the one for multicast.

use std::net::SocketAddr;

use libc::{IP_MULTICAST_TTL, IP_TTL, IPPROTO_IP, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, IPV6_UNICAST_HOPS};

use crate::sys::fd::Fd;
use crate::sys::net;

/// A packet that has started with 255 would need 79 hops to get down to it.
const STAMP: i32 = 176;
/// Each namespace that routes the packet takes one off.
const MOST_HOPS: i32 = 7;
/// Linux's own. Any other is somebody's choice, and stands.
const USUAL: i32 = 64;

/// The level and name of the option that has been changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(pub i32, pub i32);

impl Stamp {
    /// `socket` is about to connect to `peer`.
    pub fn put(socket: Fd, peer: SocketAddr) -> Option<Self> {
        let (level, name) = if peer.is_ipv4() { (IPPROTO_IP, IP_TTL) } else { (IPPROTO_IPV6, IPV6_UNICAST_HOPS) };
        (net::option(socket, level, name) == Ok(USUAL) && net::set_option(socket, level, name, STAMP).is_ok())
            .then_some(Self(level, name))
    }

    /// A forked relative may have set a value of its own since.
    pub fn remove(self, socket: Fd) {
        if net::option(socket, self.0, self.1) == Ok(STAMP) {
            let _ = net::set_option(socket, self.0, self.1, USUAL);
        }
    }
}

/// Whether the handshake of the accepted `socket` had a stamp.
pub(super) fn has_come(socket: Fd, peer: SocketAddr) -> bool {
    let (level, name) =
        if peer.is_ipv4() { (IPPROTO_IP, IP_MULTICAST_TTL) } else { (IPPROTO_IPV6, IPV6_MULTICAST_HOPS) };
    net::option(socket, level, name).is_ok_and(|left: i32| (STAMP - MOST_HOPS..=STAMP).contains(&left))
}
