//! Addresses of either family. An IPv4 address goes as a mapped one.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WireIp([u8; 16]);

impl WireIp {
    pub fn to_bits(self) -> u128 {
        u128::from_be_bytes(self.0)
    }
}

impl From<IpAddr> for WireIp {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl From<WireIp> for IpAddr {
    fn from(ip: WireIp) -> Self {
        Ipv6Addr::from(ip.0).to_canonical()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WireAddress {
    ip: WireIp,
    port: U16,
}

impl From<SocketAddr> for WireAddress {
    fn from(address: SocketAddr) -> Self {
        Self { ip: address.ip().into(), port: address.port().into() }
    }
}

impl From<WireAddress> for SocketAddr {
    fn from(address: WireAddress) -> Self {
        Self::new(address.ip.into(), address.port.get())
    }
}
