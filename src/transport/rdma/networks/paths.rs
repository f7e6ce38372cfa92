//! The paths that the named networks have between two hosts, and which of them a new lane takes.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::config::Settings;
use crate::device::verbs::{self, EventChannel, PortSpace};
use crate::link::Link;
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::netlink::Netlink;
use crate::sys::{Errno, Result, interface};
use crate::transport::LaneParams;
use crate::wire::WireIp;
use crate::wire::networks::{MOST_ADDRESSES, Path};

#[derive(Clone, Copy)]
pub struct OwnAddress {
    pub ip: IpAddr,
    /// Its device's NUMA node.
    node: Option<u32>,
}

/// This host's addresses in the networks that an RDMA device has.
pub fn own_addresses(settings: &Settings) -> Result<Vec<OwnAddress>> {
    let channel = EventChannel::new()?;
    let mut found = Vec::new();
    for ip in Netlink::with(interface::addresses)? {
        if found.len() < MOST_ADDRESSES && settings.rdma_networks.join(ip, ip) {
            match verbs::bind(&channel, SocketAddr::new(ip, 0), PortSpace::Ib) {
                Err(error @ (Errno::MFILE | Errno::NOMEM)) => return Err(error),
                bound => found.extend(bound.ok().flatten().map(|id| OwnAddress { ip, node: id.numa_node() })),
            }
        }
    }
    Ok(found)
}

/// Pairs each address of either end with the most similar of the other's that `may_join` it. So every port is used, and
/// no path leads from one rail to another where a wide subnet names them all.
pub(super) fn between(servers: &[IpAddr], clients: &[IpAddr], may_join: impl Fn(IpAddr, IpAddr) -> bool) -> Vec<Path> {
    let nearest = |own: IpAddr, others: &[IpAddr]| {
        let distance = |other: &IpAddr| WireIp::from(own).to_bits() ^ WireIp::from(*other).to_bits();
        others.iter().copied().filter(|&other| may_join(own, other)).min_by_key(distance)
    };
    let of_servers = servers.iter().filter_map(|&server| Some((server, nearest(server, clients)?)));
    let of_clients = clients.iter().filter_map(|&client| Some((nearest(client, servers)?, client)));
    let mut pairs: Vec<_> = of_servers.chain(of_clients).collect();
    pairs.sort();
    pairs.dedup();
    pairs.into_iter().map(|(server, client)| Path::new(server, client)).collect()
}

/// This end's address, and the peer's.
fn ends(role: Role, path: Path) -> (IpAddr, IpAddr) {
    if role == Role::Client { (path.client, path.server) } else { (path.server, path.client) }
}

pub(super) fn link(params: &LaneParams, path: Path) -> Arc<Link> {
    let (local, peer) = ends(params.endpoints.role, path);
    params.links.between(local, peer)
}

/// Adds what this end knows of a path. Gives `None` for one that it must not take.
pub(super) fn judge(params: &LaneParams, own: &[OwnAddress], mut path: Path) -> Option<Path> {
    let (local, peer) = ends(params.endpoints.role, path);
    let address = own.iter().find(|it| it.ip == local && params.settings.rdma_networks.join(local, peer))?;
    let link = link(params, path);
    let now = Instant::now();
    let is_far = address.node.zip(params.node).is_some_and(|(device, thread)| device != thread);
    let sound_for = link.doubt_age(now).and_then(|age| age.as_millis().try_into().ok());
    path.is_resting |= now < link.rests_until() && !params.is_required;
    path.sound_for = path.sound_for.min(sound_for.unwrap_or(u16::MAX));
    path.far_ends = path.far_ends.saturating_add(is_far.into());
    path.lanes = path.lanes.saturating_add(link.uses().try_into().unwrap_or(u16::MAX));
    Some(path)
}

/// A sound path comes first, then a near one, and then the one with the fewest lanes. `chance` decides between equals,
/// since other processes choose too.
pub(super) fn best(paths: &[Path], chance: u64) -> Option<Path> {
    let first = chance.checked_rem(paths.len() as u64)? as usize;
    let usable = paths[first..].iter().chain(&paths[..first]).filter(|path| !path.is_resting);
    usable.min_by_key(|path| (Reverse(path.sound_for), path.far_ends, path.lanes)).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ips(text: &str) -> Vec<IpAddr> {
        text.split(' ').map(|ip| ip.parse().unwrap()).collect()
    }

    fn pairs(servers: &str, clients: &str) -> Vec<String> {
        let paths = between(&ips(servers), &ips(clients), |one, other| one.is_ipv4() == other.is_ipv4());
        paths.iter().map(|path| format!("{} {}", path.server, path.client)).collect()
    }

    #[test]
    fn rails_stay_apart_and_every_port_has_a_path() {
        assert_eq!(pairs("10.1.0.1 10.2.0.1", "10.2.0.9 10.1.0.9"), ["10.1.0.1 10.1.0.9", "10.2.0.1 10.2.0.9"]);
        assert_eq!(pairs("10.1.0.1", "10.1.0.8 10.1.0.9 fd00::9"), ["10.1.0.1 10.1.0.8", "10.1.0.1 10.1.0.9"]);
    }

    /// The places of the paths that some chance picks.
    fn picks(paths: &[Path]) -> Vec<u8> {
        let paths: Vec<_> = (0..).zip(paths).map(|(place, &path)| Path { server: [place; 4].into(), ..path }).collect();
        let is_picked = |path: &Path| (0..paths.len()).any(|chance| best(&paths, chance as u64) == Some(*path));
        (0..).zip(&paths).filter(|(_, path)| is_picked(path)).map(|(place, _)| place).collect()
    }

    #[test]
    fn a_sound_path_comes_before_a_near_one_and_that_before_an_idle_one() {
        let idle = Path::new([0; 4].into(), [0; 4].into());
        let busy = Path { lanes: 9, ..idle };
        let failed = |sound_for| Path { sound_for, ..idle };
        assert_eq!(picks(&[busy, idle, idle]), [1, 2]);
        assert_eq!(picks(&[Path { far_ends: 1, ..idle }, busy]), [1]);
        assert_eq!(picks(&[Path { far_ends: 2, ..busy }, failed(900)]), [0]);
        assert_eq!(picks(&[failed(10), failed(900), Path { is_resting: true, ..idle }]), [1]);
        assert_eq!((picks(&[Path { is_resting: true, ..idle }]), best(&[], 7)), (vec![], None));
    }
}
