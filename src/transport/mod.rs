//! The ways in which two ends can find each other and make a lane. They are tried in order, and the shared
//! folder beside whichever is chosen.

mod caller;
mod rdma;
mod shm;
mod stamp;
mod stamping;

use std::net::SocketAddr;
use std::sync::Arc;

pub use rdma::{QueuePairPool, Rdma, Refusal, TcpPath};
pub use shm::{Folder, Shm, await_removal, forget_in_child};
pub use stamp::{Stamp, Stamped};
pub use stamping::stamp_for;

use crate::config::{LaneChoice, Settings};
use crate::device::verbs;
use crate::lane::Lane;
use crate::lane::shm::spare::Service;
use crate::link::{Link, LinkUse, Links};
use crate::rules::Role;
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::wire::Reason;

/// The TCP connection that a lane is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoints {
    pub role: Role,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Endpoints {
    pub fn service(&self) -> Service {
        let (client, server) = self.in_order();
        (client.ip(), server)
    }

    /// The client's address, then the server's.
    pub fn in_order(&self) -> (SocketAddr, SocketAddr) {
        match self.role {
            Role::Client => (self.local, self.peer),
            Role::Server => (self.peer, self.local),
        }
    }
}

/// What a rendezvous needs to know to make a lane.
#[derive(Clone)]
pub struct LaneParams {
    pub endpoints: Endpoints,
    pub settings: Settings,
    pub type_of_service: u8,
    /// Whether the connection fails without a lane.
    pub is_required: bool,
    /// Whether more connections to the same port are likely to want lanes.
    pub is_recurring: bool,
    /// The NUMA node of the thread that has last used the connection.
    pub node: Option<u32>,
    /// The link between the endpoints, and all that the process knows.
    pub link: Arc<Link>,
    pub links: Arc<Links>,
    /// Set if the endpoints are those of a path in `rdma-networks`.
    pub network_use: Option<Arc<LinkUse>>,
    pub pool: Arc<QueuePairPool>,
    pub socket: Option<Arc<dyn TcpSocket>>,
}

impl LaneParams {
    /// For a lane that belongs to no connection, and has nothing in common with any other.
    pub fn new(endpoints: Endpoints, settings: Settings) -> Self {
        Self {
            endpoints,
            settings,
            type_of_service: 0,
            is_required: false,
            is_recurring: false,
            node: None,
            link: Arc::default(),
            links: Arc::default(),
            network_use: None,
            pool: Arc::default(),
            socket: None,
        }
    }

    /// Gives the connection a detail for `reason`, and returns that reason.
    fn explained(&self, reason: Reason, detail: String) -> Reason {
        if let Some(socket) = &self.socket {
            socket.explain(reason, detail);
        }
        reason
    }
}

/// What a rendezvous can ask of the connection and its TCP socket.
pub trait TcpSocket: Send + Sync {
    /// The [`Stamp`] that the client has given the handshake.
    fn stamp(&self) -> Option<Stamped>;
    /// Reads the socket's path. The resulting lane is accepted only if the program has not changed the path since.
    fn path(&self) -> Result<TcpPath, Errno>;
    /// Gives the detail for a reason that the search is about to end with.
    fn explain(&self, reason: Reason, detail: String);
    /// Names the device of the rdma lane that the search is about to end with.
    fn name_device(&self, name: String);
}

pub trait Transport: Sync {
    /// Whether a peer at this address is one for this transport. If not, the next is asked.
    fn is_for(&self, peer: SocketAddr) -> Result<(), Reason>;
    /// Whether this host has what a lane to `peer` needs. It sends nothing, and says nothing of the other end.
    fn could_reach(&self, _peer: SocketAddr, _settings: &Settings) -> Result<(), Reason> {
        Ok(())
    }
    /// Loads whatever a rendezvous would have to ask the dynamic loader for.
    fn load(&self) {}
    /// Whether it makes a lane between these addresses with no round trip on a network. It makes no system call.
    fn is_quick(&self, _endpoints: &Endpoints) -> bool {
        false
    }
    /// Whether a step of its rendezvous can take milliseconds.
    fn is_slow(&self) -> bool {
        false
    }
    /// Whether this connection may have one of its lanes. It is asked once in a search, before anything is sent.
    fn admit(&self, _order: &LaneParams) -> Result<(), Reason> {
        Ok(())
    }
    fn start(&self, params: &LaneParams) -> Result<Box<dyn Rendezvous>, Reason>;
    /// Frees what only its lanes needed, if they are all gone. It may block, so no connection may be locked.
    fn tidy(&self) {}
}

/// The descriptors that a rendezvous waits on.
pub type Fds = [Option<Fd>; 3];

/// One try at finding the other end. The client listens, and the server dials.
pub trait Rendezvous: Send {
    fn step(&mut self) -> Outcome;
    fn fds(&self) -> Fds;
    /// When to step again, though none of them is readable.
    fn deadline(&self) -> Option<Instant> {
        None
    }
    /// What has stood in the way so far, if that is more specific than `NoAnswer`.
    fn trouble(&self) -> Option<Reason> {
        None
    }
}

/// Where a rendezvous stands.
pub enum Outcome {
    /// Step again when one of its descriptors is readable.
    Waiting,
    /// Nobody is there yet. Start a new one after a pause.
    Retry,
    Found(Box<dyn Lane>),
    Failed(Reason),
}

fn allowed(choice: LaneChoice) -> &'static [&'static dyn Transport] {
    match choice {
        LaneChoice::Auto | LaneChoice::Off => &[&Shm, &Rdma],
        LaneChoice::Shm => &[&Shm],
        LaneChoice::Rdma => &[&Rdma],
    }
}

/// The first transport that is for this peer, or why the last is not.
pub fn choose(choice: LaneChoice, peer: SocketAddr) -> Result<&'static dyn Transport, Reason> {
    let mut refusal = Reason::RemotePeer;
    for &transport in allowed(choice) {
        match transport.is_for(peer) {
            Ok(()) => return Ok(transport),
            Err(reason) => refusal = reason,
        }
    }
    Err(refusal)
}

/// [`Transport::load`], for the one that is for this peer.
pub fn load(choice: LaneChoice, peer: SocketAddr) {
    if !verbs::is_load_settled()
        && let Ok(transport) = choose(choice, peer)
    {
        transport.load();
    }
}

pub fn is_quick(choice: LaneChoice, endpoints: &Endpoints) -> bool {
    allowed(choice).iter().any(|transport| transport.is_quick(endpoints))
}

/// [`Transport::tidy`], for all of them.
pub fn tidy() {
    allowed(LaneChoice::Auto).iter().for_each(|transport| transport.tidy());
}
