//! Whether an rdma lane would take the same way as its TCP connection, and lose no protection there.
//!
//! A card sends straight from the interface that has the local address, past IPsec, tunnels and policy rules. Listing
//! IPsec's policies takes a privilege, so IPsec is detected by the room that it takes in each packet. Any doubt means
//! TCP.

use std::net::SocketAddr;

use crate::device::verbs;
use crate::rules::Role;
use crate::sys::fd::Fd;
use crate::sys::interface::Interface;
use crate::sys::netlink::Netlink;
use crate::sys::route::{self, Flow};
use crate::sys::{Result, modules, net};

/// The least that the IP and TCP headers take.
const HEADERS: u32 = 40;

/// What a connected socket reveals about its route.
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

/// How a lane might bypass a protection of the TCP path. The text is the reason's detail.
pub(super) enum Risk {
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
        let info = net::tcp_info(socket).ok();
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

    /// Whether the socket's own options have a say in its route.
    pub(super) fn is_sockets_choice(&self) -> bool {
        let is_scoped = matches!(self.flow.destination, SocketAddr::V6(peer) if peer.scope_id() == self.flow.interface);
        self.flow.has_mark() || self.has_source_route || (self.flow.interface != 0 && !is_scoped)
    }

    pub(super) fn risk(&self, kernel: Netlink) -> Result<Option<Risk>> {
        let Self { flow, .. } = self;
        let route = self.flow.route(kernel)?;
        let local = flow.source.ip();
        let peer = flow.destination.ip();
        if route.is_local {
            let is_own = route::owner_of(kernel, peer, flow.interface).is_some();
            return Ok((!is_own).then(|| Risk::Other(format!("policy routing keeps packets for {peer} on this host"))));
        }
        let stack = match stack(kernel, route.interface)? {
            Ok(stack) => stack,
            Err(tunnel) => return Ok(Some(Risk::Tunnel(tunnel))),
        };
        let Interface { index, name, mtu, master, .. } = &stack[0];
        let is_rdmas_route = || {
            let bare = Flow::bare(local, peer, *index).route(kernel);
            bare.is_ok_and(|bare| {
                let is_as_good = || bare.gateway.as_ref().is_some_and(|gateway| flow.may_take(kernel, gateway));
                !bare.has_encapsulation && (bare.gateway == route.gateway || is_as_good())
            })
        };
        let detail = if route.has_encapsulation || self.has_source_route {
            return Ok(Some(Risk::Tunnel(format!("the route to {peer} encapsulates packets, or names their hops"))));
        } else if route::owner_of(kernel, local, *index) != Some(*index) {
            format!("TCP leaves by {name}, and another interface has {local}")
        } else if !is_rdmas_route() {
            format!("policy routing gives TCP another gateway on {name}")
        } else if let Some(other) = self.ingress.filter(|ingress| ingress != index && Some(*ingress) != *master) {
            format!("TCP comes in by {}, and not by {name}", Interface::get(kernel, other)?.name)
        } else if self.mtu != Some(*mtu) || self.advertised_mss + HEADERS > *mtu {
            match self.mtu {
                Some(own) if own != *mtu => format!("TCP's MTU is {own} and {name}'s is {mtu}, as under IPsec"),
                Some(_) => format!("TCP's packets are not sized for {name}, as under IPsec"),
                None => "the socket has sent nothing with its mark yet, which may select IPsec".to_owned(),
            }
        } else {
            return Ok(self.firewall_risk(kernel, *index)?.map(Risk::Other));
        };
        Ok(Some(Risk::Other(detail)))
    }

    /// A firewall can mark packets once they have left the socket, and the kernel then routes them anew. Its rules cannot
    /// be read, so any mark is taken to be possible.
    fn firewall_risk(&self, kernel: Netlink, interface: u32) -> Result<Option<String>> {
        if !modules::firewall_may_mark() {
            return Ok(None);
        } else if modules::has_ipsec_associations() {
            return Ok(Some("the host uses IPsec, and a firewall's mark may select that".to_owned()));
        }
        let routes = self.flow.with_other_marks(kernel)?.filter_map(|flow| flow.route(kernel).ok());
        for route in routes.filter(|route| !route.is_local) {
            if route.has_encapsulation {
                return Ok(Some("a firewall's mark may select a route that encapsulates packets".to_owned()));
            } else if route.interface != interface
                && let Err(tunnel) = stack(kernel, route.interface)?
            {
                return Ok(Some(format!("with a firewall's mark, {tunnel}")));
            }
        }
        Ok(None)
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
            _ if next == 0 => return Ok(Err(format!("TCP goes through {name}, of the kind '{kind}'"))),
            _ => {
                return Ok(Err(format!(
                    "TCP goes through {}, and below that is {name}, of the kind '{kind}'",
                    stack[0].name
                )));
            }
        };
        stack.extend(lower);
        next += 1;
    }
    Ok(Ok(stack))
}

/// Whether a connection that leaves by this interface could have an rdma lane. It loads no library.
pub(in crate::transport) fn may_carry_lane(kernel: Netlink, index: u32) -> bool {
    // A virtual machine's interface can have a card's function as its member, and still look physical.
    let has_port_below = |interface: &Interface| {
        interface.kind.is_empty()
            && interface.members(kernel).is_ok_and(|members| members.iter().any(verbs::has_port_on))
    };
    matches!(stack(kernel, index), Ok(Ok(stack)) if stack.iter().any(|it| verbs::has_port_on(it) || has_port_below(it)))
}
