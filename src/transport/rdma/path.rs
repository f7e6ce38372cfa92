//! Whether an rdma lane would take the same way as its TCP connection, and lose no protection there.
//!
//! A card sends straight from the interface that has the local address, past IPsec, tunnels and policy rules. Listing
//! IPsec's policies takes a privilege, so its sign is the room that it takes in each packet. Any doubt means TCP.

use std::net::SocketAddr;

use crate::device::verbs;
use crate::rules::Role;
use crate::sys::fd::Fd;
use crate::sys::interface::Interface;
use crate::sys::netlink::Netlink;
use crate::sys::route::{self, Flow};
use crate::sys::{Result, net};

/// The least that the IP and TCP headers take.
const HEADERS: u32 = 40;

/// What a connected socket says of its way.
pub struct TcpPath {
    pub(super) flow: Flow,
    /// With IPsec's headers taken off. `None` if the kernel has yet to route the socket by its mark.
    mtu: Option<u32>,
    /// Under an IPsec tunnel, it follows the MTU of the tunnel's interface.
    advertised_mss: u32,
    /// The interface by which the handshake came in, if the socket was accepted.
    ingress: Option<u32>,
    has_source_route: bool,
}

/// Why a lane might weaken the path, for people.
pub(super) enum Doubt {
    /// The way leads through an interface that changes packets.
    Tunnel(String),
    Other(String),
}

impl TcpPath {
    pub fn of(socket: Fd, peer: SocketAddr, role: Role) -> Result<Self> {
        let flow = Flow::of(socket, peer)?;
        let (level, mtu, source_route) = match peer {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_MTU, libc::IP_OPTIONS),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_MTU, libc::IPV6_RTHDR),
        };
        let info = net::option::<libc::tcp_info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO).ok();
        // Some options make the socket forget its route until it next sends. Only a mark can then lead it into IPsec.
        let last_mtu = info.map(|info| info.tcpi_pmtu).filter(|_| !flow.has_mark());
        Ok(Self {
            flow,
            mtu: net::option::<i32>(socket, level, mtu).ok().map(|mtu| mtu as u32).or(last_mtu),
            advertised_mss: info.map_or(0, |info| info.tcpi_advmss),
            ingress: (role == Role::Server).then(|| net::handshake_interface(socket, peer)).flatten(),
            has_source_route: net::option::<u64>(socket, level, source_route).is_ok_and(|start| start != 0),
        })
    }

    pub(super) fn doubt(&self, kernel: Netlink) -> Result<Option<Doubt>> {
        let (Self { flow, .. }, route) = (self, self.flow.route(kernel)?);
        let (local, peer) = (flow.source.ip(), flow.destination.ip());
        if route.is_local {
            let is_own = route::owner_of(kernel, peer, flow.interface).is_some();
            return Ok((!is_own).then(|| Doubt::Other(format!("policy routing keeps packets for {peer} on this host"))));
        }
        let stack = match stack(kernel, route.interface)? {
            Ok(stack) => stack,
            Err(tunnel) => return Ok(Some(Doubt::Tunnel(tunnel))),
        };
        let Interface { index, name, mtu, master, .. } = &stack[0];
        let is_rdmas_route = || {
            let bare = Flow::bare(local, peer, *index).route(kernel);
            bare.is_ok_and(|bare| {
                !bare.has_encapsulation && (bare.table == route.table || bare.gateway == route.gateway)
            })
        };
        let detail = if route.has_encapsulation || self.has_source_route {
            return Ok(Some(Doubt::Tunnel(format!("the route to {peer} encapsulates packets, or names their hops"))));
        } else if route::owner_of(kernel, local, *index) != Some(*index) {
            format!("TCP leaves by {name}, and another interface has {local}")
        } else if !is_rdmas_route() {
            format!("policy routing gives TCP another gateway on {name}")
        } else if let Some(other) = self.ingress.filter(|ingress| ingress != index && Some(*ingress) != *master) {
            format!("TCP comes in by {}, and not by {name}", Interface::get(kernel, other)?.name)
        } else if self.mtu != Some(*mtu) || self.advertised_mss + HEADERS > *mtu {
            match self.mtu.filter(|own| own != mtu) {
                Some(own) => format!("TCP's MTU is {own} and {name}'s is {mtu}, as under IPsec"),
                None => format!("TCP's packets are not sized for {name}, as under IPsec"),
            }
        } else {
            return Ok(None);
        };
        Ok(Some(Doubt::Other(detail)))
    }
}

/// An interface, and then all that its packets may pass. An error names one that is not known to leave them as they are.
fn stack(kernel: Netlink, index: u32) -> Result<Result<Vec<Interface>, String>> {
    let mut stack = vec![Interface::get(kernel, index)?];
    let mut next = 0;
    while let Some(interface @ Interface { name, kind, hardware, parent, .. }) = stack.get(next) {
        let lower = match (&**kind, *parent) {
            ("", _) if matches!(*hardware, libc::ARPHRD_ETHER | libc::ARPHRD_INFINIBAND) => Vec::new(),
            ("ipoib" | "veth" | "netkit" | "dummy", _) => Vec::new(),
            ("bond" | "team" | "bridge", _) => interface.members(kernel)?,
            ("vlan" | "macvlan" | "ipvlan", Some(parent)) => vec![Interface::get(kernel, parent)?],
            // A software device that is made on it sends through the same interfaces as TCP.
            ("macvlan", None) if verbs::has_port_on(interface) => Vec::new(),
            ("vlan" | "macvlan" | "ipvlan", None) => {
                return Ok(Err(format!(
                    "{name} is stacked on an interface of another namespace, which cannot be seen"
                )));
            }
            _ => return Ok(Err(format!("TCP goes through {name}, of the kind '{kind}'"))),
        };
        stack.extend(lower);
        next += 1;
    }
    Ok(Ok(stack))
}

/// Whether a connection that leaves by this interface could have an rdma lane. It loads no library.
pub(in crate::transport) fn may_carry_lane(kernel: Netlink, index: u32) -> bool {
    matches!(stack(kernel, index), Ok(Ok(stack)) if stack.iter().any(verbs::has_port_on))
}
