//! The client listens with rdma_cm on its TCP socket's own address and port, and the server dials that. Both use
//! the port space `RDMA_PS_IB`, where other services have `RDMA_PS_TCP`. iWARP shares its ports with TCP, and has a
//! rendezvous of its own.

mod iwarp;
mod path;
mod pool;
mod rendezvous;
mod setup;

use std::net::SocketAddr;

use path::Risk;
pub use path::TcpPath;
pub(super) use path::may_carry_lane;
pub use pool::QueuePairPool;
use rendezvous::RdmaRendezvous;

use super::{LaneParams, Rendezvous, Transport};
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

impl Transport for Rdma {
    fn is_for(&self, _: SocketAddr) -> Result<(), Reason> {
        Ok(())
    }

    /// Whether the route to `peer` starts at an address that an RDMA device has.
    fn could_reach(&self, peer: SocketAddr) -> Result<(), Reason> {
        check_host()?;
        check_address(net::source_address(peer).ok_or(Reason::NoRdmaRoute)?)
    }

    fn admit(&self, params: &LaneParams) -> Result<(), Reason> {
        if !params.pool.has_open_device() {
            check_host()?;
        }
        let Some(holder) = &params.socket else { return Ok(()) };
        let path = holder.path().or(Err(Reason::NoRdmaRoute))?;
        Self::judge(&path).map_err(|Refusal { reason, detail }| match detail {
            Some(detail) => params.explained(reason, detail),
            None => reason,
        })?;
        // Only the stamp shows that no proxy is in between. Without it nothing is sent, so the host of a client that
        // lacks the library gets no packet.
        if holder.is_stamped() {
            return Ok(());
        }
        check_address(params.endpoints.local)?;
        Err(match params.endpoints.role {
            Role::Client => Reason::Unstamped,
            Role::Server => {
                let detail = "the handshake had no stamp, as from a plain client or through a proxy";
                params.explained(Reason::NoAnswer, detail.to_owned())
            }
        })
    }

    fn load(&self) {
        verbs::load();
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn start(&self, params: &LaneParams) -> Result<Box<dyn Rendezvous>, Reason> {
        verbs::load().then(|| Box::new(RdmaRendezvous::new(params.clone())) as _).ok_or(Reason::NoRdmaLibrary)
    }

    fn tidy(&self) {
        verbs::monitor::stop_if_unused();
    }
}
