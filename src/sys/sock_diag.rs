//! The TCP connections of this network namespace, whichever process has them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Result;
use super::netlink::{Netlink, Request};

// From linux/sock_diag.h and net/tcp_states.h; libc lacks them.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u32 = 1;
const TCP_FIN_WAIT1: u32 = 4;

/// `struct inet_diag_sockid`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Id {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface_and_cookie: [u32; 3],
}

/// `struct inet_diag_req_v2`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    family: u8,
    protocol: u8,
    unused: [u8; 2],
    states: u32,
    id: Id,
}

/// The start of `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    _state_and_timer: [u8; 3],
    id: Id,
}

impl Answer {
    /// The local address, and the peer's.
    fn ends(&self) -> [SocketAddr; 2] {
        [0, 1].map(|end| {
            let bytes @ [a, b, c, d, ..] = self.id.addresses[end];
            let ip: IpAddr = match i32::from(self.family) {
                libc::AF_INET => Ipv4Addr::new(a, b, c, d).into(),
                _ => Ipv6Addr::from(bytes).to_canonical(),
            };
            SocketAddr::new(ip, self.id.ports[end].get())
        })
    }
}

/// The peers of all connections from `local` that are still open at their other end. The kernel walks its whole table.
pub fn peers_of(local: SocketAddr) -> Result<Vec<SocketAddr>> {
    let families = if local.is_ipv4() { &[libc::AF_INET, libc::AF_INET6][..] } else { &[libc::AF_INET6] };
    Netlink::with_protocol(Some(rustix::net::netlink::SOCK_DIAG), |kernel| {
        let mut peers = Vec::new();
        for &family in families {
            let question = Question {
                family: family as u8,
                protocol: libc::IPPROTO_TCP as u8,
                unused: [0; 2],
                states: 1 << TCP_ESTABLISHED | 1 << TCP_FIN_WAIT1,
                id: Id { ports: [local.port().into(), U16::ZERO], ..Id::new_zeroed() },
            };
            let request = Request::new(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, question.as_bytes());
            let found = kernel.ask(request, |answer: Answer, _| answer.ends())?;
            peers.extend(found.into_iter().filter(|[own, _]| own.ip() == local.ip()).map(|[_, peer]| peer));
        }
        Ok(peers)
    })
}
