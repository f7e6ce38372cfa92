//! What sysfs says of the host's RDMA devices. It loads no library, so a connect can afford to ask.

use std::net::Ipv6Addr;
use std::path::Path;

use super::library::{SYSFS, lists_devices};
use crate::sys::files;
use crate::sys::interface::Interface;

pub fn host_has_devices() -> bool {
    lists_devices(Path::new(SYSFS))
}

/// Whether the interface is a port of an RDMA device. A port's first GID is made from the MAC address. The interface
/// name that sysfs gives for it is not enough, since names repeat between namespaces, and not every iWARP driver gives
/// it.
pub fn has_port_on(interface: &Interface) -> bool {
    let &[a, b, c, d, e, f] = &interface.address[..] else { return interface.hardware == libc::ARPHRD_INFINIBAND };
    let roce = Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    let iwarp = Ipv6Addr::from([a, b, c, d, e, f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let devices = files::entries(Path::new(SYSFS).join("class/infiniband"), usize::MAX);
    let mut ports = devices.iter().flat_map(|device| files::entries(device.join("ports"), usize::MAX));
    ports.any(|port| {
        let is_named = || ["", &interface.name].contains(&files::text(port.join("gid_attrs/ndevs/0")).trim());
        let gid = files::text(port.join("gids/0"));
        gid.trim().parse().is_ok_and(|gid: Ipv6Addr| [roce, iwarp].contains(&gid)) && is_named()
    })
}
