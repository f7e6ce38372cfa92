//! Network interfaces, and what they are made of.

use std::net::IpAddr;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::netlink::{Attributes, Netlink, Request};
use super::{Errno, Result, files, route};

/// `struct ifinfomsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    family: u16,
    hardware: u16,
    index: u32,
    flags: [u32; 2],
}

/// From linux/rtnetlink.h. A driver may ask its firmware for the statistics.
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

pub struct Interface {
    pub index: u32,
    pub name: String,
    /// As `ip link add` names it. A physical one has none.
    pub kind: String,
    /// One of the `ARPHRD_*` values.
    pub hardware: u16,
    pub address: Vec<u8>,
    pub mtu: u32,
    /// The bond, bridge or VRF that it belongs to.
    pub master: Option<u32>,
    /// The interface that it is stacked on, if that is in this network namespace.
    pub parent: Option<u32>,
}

impl Interface {
    fn ask(kernel: Netlink, flags: i32, index: u32, master: u32) -> Result<Vec<Self>> {
        let request = Request::new(libc::RTM_GETLINK, flags, Head { index, ..Head::new_zeroed() }.as_bytes())
            .with(libc::IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS.as_bytes())
            .with(libc::IFLA_MASTER, master.as_bytes());
        kernel.ask(request, |head: Head, found: Attributes| Self {
            index: head.index,
            name: found.text(libc::IFLA_IFNAME),
            kind: found.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND),
            hardware: head.hardware,
            address: found.get(libc::IFLA_ADDRESS).unwrap_or_default().into(),
            mtu: found.number(libc::IFLA_MTU).unwrap_or(0),
            master: found.number(libc::IFLA_MASTER),
            parent: found.number(libc::IFLA_LINK).filter(|_| found.get(libc::IFLA_LINK_NETNSID).is_none()),
        })
    }

    pub fn get(kernel: Netlink, index: u32) -> Result<Self> {
        Self::ask(kernel, 0, index, 0)?.pop().ok_or(Errno(libc::ENODEV))
    }

    /// Those that have this one as their master.
    pub fn members(&self, kernel: Netlink) -> Result<Vec<Self>> {
        Self::ask(kernel, libc::NLM_F_DUMP, 0, self.index)
    }

    /// Whether it is one end of a virtual cable, as a container's is.
    pub fn is_veth_like(&self) -> bool {
        matches!(&*self.kind, "veth" | "netkit")
    }
}

/// All addresses of this network namespace.
pub fn addresses(kernel: Netlink) -> Result<Vec<IpAddr>> {
    /// `struct ifaddrmsg`.
    type Head = [u8; 8];
    // Only IPv4 and a link with a fixed peer have the first. The second is then that peer's.
    let parse =
        |_: Head, found: Attributes| found.get(libc::IFA_LOCAL).or(found.get(libc::IFA_ADDRESS)).and_then(route::ip_of);
    let request = Request::new(libc::RTM_GETADDR, libc::NLM_F_DUMP, &Head::default());
    Ok(kernel.ask(request, parse)?.into_iter().flatten().collect())
}

/// Whether the interface that has `ip` is a container's.
pub fn is_containers(ip: IpAddr) -> bool {
    let owner = |kernel| Interface::get(kernel, route::owner_of(kernel, ip, 0).ok_or(Errno(libc::ENODEV))?);
    Netlink::with(owner).is_ok_and(|interface| interface.is_veth_like())
}

/// What an interface gives IPv6 packets whose route sets none.
pub fn ipv6_hop_limit(kernel: Netlink, index: u32) -> Option<i32> {
    let name = rustix::net::netdevice::index_to_name(kernel.socket(), index).ok()?;
    files::text(format!("/proc/sys/net/ipv6/conf/{name}/hop_limit")).trim().parse().ok()
}
