//! The client listens with rdma_cm on its TCP socket's own address and port, and the server dials that. Both use
//! the port space `RDMA_PS_IB`, where other services have `RDMA_PS_TCP`. iWARP shares its ports with TCP, and has a
//! rendezvous of its own. With the setting `rdma-networks`, the ends first agree on other addresses to use.

mod control;
mod iwarp;
mod networks;
mod path;
mod pool;
mod rendezvous;
mod setup;

use std::net::{IpAddr, SocketAddr};

use networks::NetworkRendezvous;
use path::Risk;
pub use path::TcpPath;
pub(super) use path::may_carry_lane;
pub use pool::QueuePairPool;
use rendezvous::RdmaRendezvous;

use super::{LaneParams, Rendezvous, Transport};
use crate::config::Settings;
use crate::device::verbs::{self, EventChannel, PortSpace};
use crate::rules::Role;
use crate::sys::netlink::Netlink;
use crate::sys::shortage::Shortage;
use crate::sys::{Errno, net};
use crate::wire::Reason;

pub struct Rdma;

fn check_host() -> Result<(), Reason> {
    match verbs::load() {
        false if !verbs::has_new_root() => Err(Reason::NoRdmaLibrary),
        true if verbs::has_devices() => Ok(()),
        _ => Err(Reason::NoRdmaDevice),
    }
}

/// Whether an RDMA device has this local address.
fn check_address(mut address: SocketAddr) -> Result<(), Reason> {
    address.set_port(0);
    let id = EventChannel::new().and_then(|channel| verbs::bind(&channel, address, PortSpace::Ib));
    id.ok().flatten().map(drop).ok_or(Reason::NoRdmaRoute)
}

/// Why a connection may have no rdma lane.
pub struct Refusal {
    pub reason: Reason,
    pub detail: Option<String>,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, detail: None }
    }
}

impl Rdma {
    /// Whether a lane would take the same way as TCP, and skip nothing there. It sends nothing.
    pub fn check_path(path: &TcpPath) -> Result<(), Refusal> {
        check_host()?;
        Self::judge(path)
    }

    /// This host's addresses in `rdma-networks` that an RDMA device has.
    pub fn addresses_in_networks(settings: &Settings) -> Vec<IpAddr> {
        let may_have_some = !settings.rdma_networks.is_empty() && check_host().is_ok();
        let found = may_have_some.then(|| networks::own_addresses(settings).ok()).flatten();
        found.into_iter().flatten().map(|address| address.ip).collect()
    }

    fn judge(path: &TcpPath) -> Result<(), Refusal> {
        let detail = match Netlink::with(|kernel| path.risk(kernel)) {
            Ok(None) => return Ok(()),
            Ok(Some(Risk::Tunnel(detail))) => detail,
            Err(Errno(libc::EMFILE | libc::ENFILE)) => {
                Shortage::Descriptors.note();
                return Err(Reason::NoResources.into());
            }
            Ok(Some(Risk::Other(detail))) => check_address(path.flow.source).map(|()| detail)?,
            Err(Errno(error)) => {
                check_address(path.flow.source)?;
                format!("netlink does not give the route: {}", std::io::Error::from_raw_os_error(error).kind())
            }
        };
        Err(Refusal { reason: Reason::ProtectedPath, detail: Some(detail) })
    }
}

/// Whether a lane between the connection's own addresses would skip nothing. It sends nothing.
fn admit_own_addresses(params: &LaneParams) -> Result<(), Refusal> {
    let Some(holder) = &params.socket else { return Ok(()) };
    Rdma::judge(&holder.path().or(Err(Reason::NoRdmaRoute))?)?;
    // Only the stamp shows that no proxy is in between. Without it nothing is sent, so the host of a client that
    // lacks the library gets no packet.
    if holder.stamp().is_some() {
        return Ok(());
    }
    check_address(params.endpoints.local)?;
    Err(match params.endpoints.role {
        Role::Client => Reason::Unstamped.into(),
        Role::Server => {
            let detail = "the handshake had no stamp, as from a plain client or through a proxy";
            Refusal { reason: Reason::NoAnswer, detail: Some(detail.to_owned()) }
        }
    })
}

impl Transport for Rdma {
    fn is_for(&self, _: SocketAddr) -> Result<(), Reason> {
        Ok(())
    }

    /// Whether an RDMA device has an address in the networks, or the one at which the route to `peer` starts.
    fn could_reach(&self, peer: SocketAddr, settings: &Settings) -> Result<(), Reason> {
        check_host()?;
        if !Self::addresses_in_networks(settings).is_empty() {
            return Ok(());
        }
        check_address(net::source_address(peer).ok_or(Reason::NoRdmaRoute)?)
    }

    fn admit(&self, params: &LaneParams) -> Result<(), Reason> {
        if !params.pool.has_open_device() {
            check_host()?;
        }
        if !params.settings.rdma_networks.is_empty() {
            // Its rendezvous asks, if it comes to the connection's own addresses.
            return Ok(());
        }
        admit_own_addresses(params).map_err(|Refusal { reason, detail }| match detail {
            Some(detail) => params.explained(reason, detail),
            None => reason,
        })
    }

    fn load(&self) {
        verbs::load();
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn start(&self, params: &LaneParams) -> Result<Box<dyn Rendezvous>, Reason> {
        match params.settings.rdma_networks.is_empty() {
            _ if !verbs::load() => Err(Reason::NoRdmaLibrary),
            true => Ok(Box::new(RdmaRendezvous::new(params.clone()))),
            false => Ok(Box::new(NetworkRendezvous::new(params.clone()))),
        }
    }

    fn tidy(&self) {
        verbs::monitor::stop_if_unused();
    }
}
