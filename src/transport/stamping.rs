//! Which connections get the [`Stamp`]. It shows on the wire, so it goes only where a lane could need it.

use std::hash::BuildHasher;
use std::net::SocketAddr;

use rustc_hash::FxBuildHasher;

use super::rdma::may_carry_lane;
use super::shm::Folder;
use super::stamp::{Stamp, USUAL};
use crate::config::{LaneChoice, Settings};
use crate::device::verbs;
use crate::sys::fd::Fd;
use crate::sys::interface::{self, Interface};
use crate::sys::memo::Memo;
use crate::sys::netlink::Netlink;
use crate::sys::route::{self, Flow};
use crate::sys::thread::Section;
use crate::sys::{Result, net};

// A stale answer costs a lane, or a needless stamp.
static HAS_DEVICES: Memo = Memo::new();
static LEADS_TO_CONTAINERS: [Memo; 4] = [const { Memo::new() }; 4];
static LEADS_TO_CARD: [Memo; 4] = [const { Memo::new() }; 4];
static IS_WANTED: [Memo; 64] = [const { Memo::new() }; 64];

fn remembered(memos: &[Memo], key: u32, find: impl FnOnce() -> bool) -> bool {
    memos[key as usize % memos.len()].get(key, find)
}

/// Whether packets that leave by this interface can reach another namespace of this host.
fn leads_to_containers(kernel: Netlink, index: u32) -> bool {
    let is_switch = |kind: &str| matches!(kind, "bridge" | "openvswitch" | "macvlan" | "ipvlan");
    Interface::get(kernel, index).is_ok_and(|interface| interface.is_veth_like() || is_switch(&interface.kind))
}

/// The stamp for a `socket` that is about to connect to `peer`, unless it would override a hop limit.
pub fn stamp_for(socket: Fd, peer: SocketAddr, settings: &Settings) -> Option<Stamp> {
    let stamp = Stamp::towards(peer, settings);
    let is_rdma_only = settings.lane == LaneChoice::Rdma;
    if (peer.ip().is_loopback() || peer.ip().is_unspecified()) && !is_rdma_only {
        return None;
    }
    let _section = Section::enter();
    let has_folder = Folder::is_likely(settings);
    let has_devices = settings.lane != LaneChoice::Shm && HAS_DEVICES.get(0, verbs::host_has_devices);
    if !(has_folder || has_devices || is_rdma_only) || stamp.read(socket) != Some(USUAL) {
        return None;
    }
    let flow = Flow::of(socket, peer).ok()?;
    let ask = || Netlink::with(|kernel| is_wanted(kernel, flow, has_folder, has_devices, settings)) == Ok(true);
    if flow.source.port() != 0 || !flow.source.ip().is_unspecified() {
        return ask().then_some(stamp);
    }
    // The questions cost half as much as the connection, and a client mostly connects where it has just been.
    let namespace = net::option::<u64>(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).ok();
    remembered(&IS_WANTED, FxBuildHasher.hash_one((flow, namespace, has_folder)) as u32, ask).then_some(stamp)
}

fn is_wanted(kernel: Netlink, flow: Flow, has_folder: bool, has_devices: bool, settings: &Settings) -> Result<bool> {
    let route = flow.route(kernel)?;
    let source = flow.source.ip();
    let index = route.interface;
    let may_get_lane = match route.is_local {
        true => has_folder || settings.lane == LaneChoice::Rdma,
        false if has_devices && !settings.rdma_networks.is_empty() => true,
        false if has_folder && remembered(&LEADS_TO_CONTAINERS, index, || leads_to_containers(kernel, index)) => true,
        false => has_devices && remembered(&LEADS_TO_CARD, index, || may_carry_lane(kernel, index)),
    };
    // A transparent proxy must not vouch for the client whose address it has taken.
    let is_own = || source.is_unspecified() || route::owner_of(kernel, source, flow.interface).is_some();
    Ok(may_get_lane
        && is_own()
        && !route.has_hop_limit
        && (flow.destination.is_ipv4() || interface::ipv6_hop_limit(kernel, index) == Some(USUAL)))
}
