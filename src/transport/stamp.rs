//! How a server knows that its TCP peer is a client with the library, with no byte on their connection.
//!
//! A proxy can keep the client's address and port, and others can answer there. But only the client decides how its own
//! packets look. It gives them a time to live that no system starts with. Linux keeps that of the handshake's last
//! packet in the accepted socket, in the field for the multicast time to live.

use std::net::SocketAddr;

use libc::{IP_MULTICAST_TTL, IP_TTL, IPPROTO_IP, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, IPV6_UNICAST_HOPS};

use crate::config::Settings;
use crate::sys::fd::Fd;
use crate::sys::net;

/// Each router takes one off, and so does each namespace that routes the packet.
const MOST_HOPS: i32 = 15;
/// Linux's default time to live. Any other value is somebody's choice, and is left alone.
pub(super) const USUAL: i32 = 64;
/// The option's value that leaves the choice to the route and the system.
const UNSET: i32 = -1;

/// What a stamp says, with its time to live. A packet that has started with 255 would need 79 hops to get down to one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stamped {
    Library = 176,
    /// The client has the setting `rdma-networks` too.
    Networks = 160,
}

impl Stamped {
    pub fn by(settings: &Settings) -> Self {
        if settings.rdma_networks.is_empty() { Self::Library } else { Self::Networks }
    }

    /// What the handshake of the accepted `socket` had.
    pub fn on(socket: Fd, peer: SocketAddr) -> Option<Self> {
        let (level, name) =
            if peer.is_ipv4() { (IPPROTO_IP, IP_MULTICAST_TTL) } else { (IPPROTO_IPV6, IPV6_MULTICAST_HOPS) };
        let left: i32 = net::option(socket, level, name).ok()?;
        [Self::Library, Self::Networks].into_iter().find(|&stamp| (0..=MOST_HOPS).contains(&(stamp as i32 - left)))
    }
}

#[derive(Clone, Copy)]
pub struct Stamp {
    /// The level and name of the option that is changed.
    pub option: (i32, i32),
    value: Stamped,
}

impl Stamp {
    pub(super) fn towards(peer: SocketAddr, settings: &Settings) -> Self {
        let option = if peer.is_ipv4() { (IPPROTO_IP, IP_TTL) } else { (IPPROTO_IPV6, IPV6_UNICAST_HOPS) };
        Self { option, value: Stamped::by(settings) }
    }

    /// The socket's time to live.
    pub(super) fn read(self, socket: Fd) -> Option<i32> {
        net::option(socket, self.option.0, self.option.1).ok()
    }

    pub fn put(self, socket: Fd) -> Option<Self> {
        net::set_option(socket, self.option.0, self.option.1, self.value as i32).ok().map(|()| self)
    }

    /// A forked relative may have set a value of its own since.
    pub fn remove(self, socket: Fd) {
        if self.read(socket) == Some(self.value as i32) {
            let _ = net::set_option(socket, self.option.0, self.option.1, UNSET);
        }
    }
}
