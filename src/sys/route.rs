//! The route that the kernel gives a flow, after all policy rules.

use std::net::{IpAddr, SocketAddr};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::fd::Fd;
use super::netlink::{Attributes, Netlink, Request};
use super::{Errno, Result, net};

// From linux/rtnetlink.h; libc lacks them.
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_HOPLIMIT: u16 = 10;
// From linux/fib_rules.h.
const FRA_FWMARK: u16 = 10;
const FRA_FWMASK: u16 = 16;

/// `struct rtmsg`. A rule's head has the same size, and starts alike.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    family: u8,
    prefix_lens: [u8; 2],
    type_of_service: u8,
    table_protocol_and_scope: [u8; 3],
    kind: u8,
    flags: u32,
}

/// All that a policy rule can select by. A zero stands for none.
#[derive(Clone, Copy, Hash)]
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The interface that it is bound to.
    pub interface: u32,
    protocol: u8,
    mark: u32,
    user: u32,
    type_of_service: u8,
}

pub struct Route {
    /// Whether it ends in this network namespace.
    pub is_local: bool,
    pub interface: u32,
    pub gateway: Option<Vec<u8>>,
    /// Whether the route itself wraps packets, as for SRv6 or MPLS.
    pub has_encapsulation: bool,
    pub has_hop_limit: bool,
    /// The address that a flow with none would get.
    source: Option<IpAddr>,
    /// The list of next hops, if the table's own entry was asked for and has several.
    next_hops: Vec<u8>,
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub(super) fn ip_of(octets: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(octets).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

impl Flow {
    /// As rdma_cm asks for a route: by nothing but the addresses and the interface.
    pub fn bare(source: IpAddr, destination: IpAddr, interface: u32) -> Self {
        let source = (source, 0).into();
        let destination = (destination, 0).into();
        Self { source, destination, interface, protocol: 0, mark: 0, user: 0, type_of_service: 0 }
    }

    /// That of a TCP connection from `socket`, which may be yet to connect.
    pub fn of(socket: Fd, peer: SocketAddr) -> Result<Self> {
        let name: [u8; libc::IFNAMSIZ] = net::option(socket, libc::SOL_SOCKET, libc::SO_BINDTODEVICE)?;
        let interface = match (std::str::from_utf8(&name).or(Err(Errno::INVAL))?.trim_end_matches('\0'), peer) {
            ("", SocketAddr::V6(peer)) => peer.scope_id(),
            ("", _) => 0,
            (name, _) => rustix::net::netdevice::name_to_index(socket, name)?,
        };
        Ok(Self {
            source: net::local_address(socket).ok_or(Errno::INVAL)?,
            destination: peer,
            interface,
            protocol: libc::IPPROTO_TCP as u8,
            mark: net::option::<i32>(socket, libc::SOL_SOCKET, libc::SO_MARK)? as u32,
            user: rustix::fs::fstat(socket)?.st_uid,
            type_of_service: net::type_of_service(socket, peer),
        })
    }

    pub fn has_mark(&self) -> bool {
        self.mark != 0
    }

    /// This flow with each mark that a policy rule selects, and with one that it does not.
    pub fn with_other_marks(self, kernel: Netlink) -> Result<impl Iterator<Item = Self>> {
        let head = Head { family: self.family(), ..Head::new_zeroed() };
        let parse = |_: Head, found: Attributes| {
            let mark = found.number(FRA_FWMARK).unwrap_or(0);
            found.number(FRA_FWMASK).map(|mask| [mark, mark ^ mask])
        };
        let rules = kernel.ask(Request::new(libc::RTM_GETRULE, libc::NLM_F_DUMP, head.as_bytes()), parse)?;
        Ok(rules.into_iter().flatten().flatten().map(move |mark| Self { mark, ..self }))
    }

    /// Whether its route has several gateways that are as good as each other, and this is one.
    pub fn may_take(self, kernel: Netlink, gateway: &[u8]) -> bool {
        let entry = self.look_up(kernel, libc::RTM_F_FIB_MATCH);
        entry.is_ok_and(|entry| entry.next_hops.windows(gateway.len().max(1)).any(|bytes| bytes == gateway))
    }

    fn family(&self) -> u8 {
        (if self.destination.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
    }

    /// As connect does, it asks again once the first route has given the flow its source.
    pub fn route(self, kernel: Netlink) -> Result<Route> {
        let route = self.look_up(kernel, libc::RTM_F_LOOKUP_TABLE)?;
        match route.source.filter(|ip| self.source.ip().is_unspecified() && !ip.is_unspecified()) {
            Some(ip) => Self { source: (ip, self.source.port()).into(), ..self }.route(kernel),
            None => Ok(route),
        }
    }

    fn look_up(self, kernel: Netlink, flags: u32) -> Result<Route> {
        let Self { source, destination, interface, protocol, mark, user, type_of_service } = self;
        let head = Head { family: self.family(), type_of_service, flags, ..Head::new_zeroed() };
        let mut request = Request::new(libc::RTM_GETROUTE, 0, head.as_bytes())
            .with(libc::RTA_DST, &octets(destination.ip()))
            .with(RTA_SPORT, &source.port().to_be_bytes())
            .with(RTA_DPORT, &destination.port().to_be_bytes())
            .with(libc::RTA_OIF, interface.as_bytes())
            .with(libc::RTA_MARK, mark.as_bytes())
            .with(libc::RTA_UID, user.as_bytes());
        if !source.ip().is_unspecified() {
            request = request.with(libc::RTA_SRC, &octets(source.ip()));
        }
        if protocol != 0 {
            request = request.with(RTA_IP_PROTO, &[protocol]);
        }
        let parse = |head: Head, found: Attributes| Route {
            is_local: head.kind == libc::RTN_LOCAL,
            interface: found.number(libc::RTA_OIF).unwrap_or(0),
            gateway: found.get(libc::RTA_GATEWAY).or_else(|| found.get(libc::RTA_VIA)).map(Vec::from),
            has_encapsulation: found.get(libc::RTA_ENCAP_TYPE).is_some(),
            has_hop_limit: found.nested(libc::RTA_METRICS).get(RTAX_HOPLIMIT).is_some(),
            source: found.get(libc::RTA_PREFSRC).and_then(ip_of),
            next_hops: found.get(libc::RTA_MULTIPATH).unwrap_or_default().into(),
        };
        kernel.ask(request, parse)?.pop().ok_or(Errno(libc::ENETUNREACH))
    }
}

/// The interface that has the local address `ip`. Several may, and then `preferred` counts unless it is zero.
pub fn owner_of(kernel: Netlink, ip: IpAddr, preferred: u32) -> Option<u32> {
    let flow = Flow::bare(std::net::Ipv4Addr::UNSPECIFIED.into(), ip, preferred);
    flow.look_up(kernel, libc::RTM_F_FIB_MATCH).ok().filter(|route| route.is_local).map(|route| route.interface)
}
