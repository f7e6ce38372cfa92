//! How a server knows that its TCP peer is a client with the library, with no byte on their connection.
//!
//! A proxy can keep the client's address and port, and others can answer there. But only the client decides how its own
//! packets look. It gives them a time to live that no system starts with. Linux keeps that of the handshake's last
//! packet in the accepted socket, in the field for the multicast time to live.

use std::net::SocketAddr;

use libc::{IP_MULTICAST_TTL, IP_TTL, IPPROTO_IP, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, IPV6_UNICAST_HOPS};

use crate::sys::fd::Fd;
use crate::sys::net;

/// A packet that has started with 255 would need 79 hops to get down to it.
const STAMP: i32 = 176;
/// Each router takes one off, and so does each namespace that routes the packet.
const MOST_HOPS: i32 = 15;
/// Linux's default time to live. Any other value is somebody's choice, and is left alone.
pub(super) const USUAL: i32 = 64;
/// The option's value that leaves the choice to the route and the system.
const UNSET: i32 = -1;

/// The level and name of the option that is changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(pub i32, pub i32);

impl Stamp {
    pub(super) fn towards(peer: SocketAddr) -> Self {
        if peer.is_ipv4() { Self(IPPROTO_IP, IP_TTL) } else { Self(IPPROTO_IPV6, IPV6_UNICAST_HOPS) }
    }

    pub fn put(self, socket: Fd) -> Option<Self> {
        net::set_option(socket, self.0, self.1, STAMP).ok().map(|()| self)
    }

    /// A forked relative may have set a value of its own since.
    pub fn remove(self, socket: Fd) {
        if net::option(socket, self.0, self.1) == Ok(STAMP) {
            let _ = net::set_option(socket, self.0, self.1, UNSET);
        }
    }

    /// Whether the handshake of the accepted `socket` had a stamp.
    pub fn has_come(socket: Fd, peer: SocketAddr) -> bool {
        let (level, name) =
            if peer.is_ipv4() { (IPPROTO_IP, IP_MULTICAST_TTL) } else { (IPPROTO_IPV6, IPV6_MULTICAST_HOPS) };
        net::option(socket, level, name).is_ok_and(|left: i32| (STAMP - MOST_HOPS..=STAMP).contains(&left))
    }
}
