//! The network interface behind a local address.

#![allow(unsafe_code, reason = "asks libc for the interfaces, and the kernel for their drivers")]

use std::net::IpAddr;

use rustix::net::SocketType;

use super::address::Address;
use super::transient::TransientNumbers;
use super::{net, syscall};

/// Whether the interface that has `ip` is one end of a virtual cable, as a container's is.
pub fn is_containers(ip: IpAddr) -> bool {
    name_of(ip)
        .and_then(driver_of)
        .is_some_and(|driver| driver.starts_with(b"veth\0") || driver.starts_with(b"netkit\0"))
}

fn name_of(ip: IpAddr) -> Option<[libc::c_char; libc::IFNAMSIZ]> {
    let (_numbers, mut first, mut name) = (TransientNumbers::begin(), std::ptr::null_mut(), [0; libc::IFNAMSIZ]);
    let (family, len) = match ip {
        IpAddr::V4(_) => (libc::AF_INET, size_of::<libc::sockaddr_in>()),
        IpAddr::V6(_) => (libc::AF_INET6, size_of::<libc::sockaddr_in6>()),
    };
    // SAFETY: the list lives until it is freed. An address is as long as its family asks, and a name ends in a NUL.
    unsafe {
        (libc::getifaddrs(&mut first) == 0).then_some(())?;
        let has_ip = |entry: &&libc::ifaddrs| {
            entry.ifa_addr.as_ref().is_some_and(|address| i32::from(address.sa_family) == family)
                && Address::read(entry.ifa_addr, len as _).to_ip().is_some_and(|address| address.ip() == ip)
        };
        let found = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()).find(has_ip);
        let found = found.map(|entry| libc::strncpy(name.as_mut_ptr(), entry.ifa_name, name.len() - 1));
        libc::freeifaddrs(first);
        found.map(|_| name)
    }
}

fn driver_of(name: [libc::c_char; libc::IFNAMSIZ]) -> Option<[u8; 32]> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    /// `struct ethtool_drvinfo`.
    #[repr(C)]
    struct DriverInfo {
        command: u32,
        driver: [u8; 32],
        _rest: [u8; 160],
    }
    let mut info = DriverInfo { command: ETHTOOL_GDRVINFO, driver: [0; 32], _rest: [0; 160] };
    let mut request =
        libc::ifreq { ifr_name: name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut info).cast() } };
    let socket = net::socket(libc::AF_INET, SocketType::DGRAM).ok()?;
    // SAFETY: the request, and the structure that it points to, are writable.
    unsafe { syscall!(SYS_ioctl, socket.get().0, libc::SIOCETHTOOL, &raw mut request) }.ok().map(|_| info.driver)
}
