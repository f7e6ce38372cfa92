//! One try at a lane on iWARP. Its connections are TCP's, so a blind dial could reach any service.
//!
//! ```text
//! server  reserves a port   Probe ->                       listens   Listening ->           accepts   Accepted ->
//! client                    finds it closed   <- Answer                             dials                    sends first
//! ```
//!
//! These messages go by UDP. The client dials only a port that was closed a moment ago, and that the server has since
//! named.

mod client;
mod server;

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;

use rustix::net::SocketType;

use super::control::{ControlSocket, with_port};
use crate::device::verbs::{self, CmId, EventChannel, PortSpace, Verbs};
use crate::lane::rdma::SelfTest;
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, net};
use crate::transport::{Fds, LaneParams, Outcome};
use crate::wire::Reason;
use crate::wire::iwarp::{Datagram, Kind, Session};

/// The next state, or a queue pair that is connected, or the end of the try.
type Step<T> = Result<ControlFlow<Box<SelfTest<Verbs>>, T>, Outcome>;

pub(super) enum Negotiation {
    Client(client::Client),
    Server(server::Server),
}

impl Negotiation {
    pub fn begin(params: &LaneParams, channel: Arc<EventChannel>) -> Result<Self, Outcome> {
        Ok(match params.endpoints.role {
            Role::Client => Self::Client(client::Client::new(params, channel)?),
            Role::Server => Self::Server(server::Server::new(params, channel)?),
        })
    }

    pub fn run(self, params: &LaneParams) -> Step<Self> {
        Ok(match self {
            Self::Client(client) => client.run(params)?.map_continue(Self::Client),
            Self::Server(server) => server.run(params)?.map_continue(Self::Server),
        })
    }

    pub fn fds(&self) -> Fds {
        let [first, second] = match self {
            Self::Client(client) => client.fds(),
            Self::Server(server) => server.fds(),
        };
        [Some(first), Some(second), None]
    }

    /// How far a server has come.
    pub fn steps(&self) -> u32 {
        if let Self::Server(server) = self { server.steps() } else { 0 }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Client(client) => client.deadline(),
            Self::Server(server) => Some(server.deadline()),
        }
    }
}

/// iWARP does not report the peer's queue pair number, so an end is known by both ports of the iWARP connection.
fn number(own_port: u16, peers_port: u16) -> u32 {
    u32::from(own_port) << 16 | u32::from(peers_port)
}

/// A free TCP port. rdma_cm would choose one without asking TCP.
struct Reservation {
    socket: PrivateFd,
    address: SocketAddr,
}

impl Reservation {
    fn new(params: &LaneParams) -> Result<Self, Outcome> {
        let local = params.endpoints.local;
        let socket = net::bound_to(with_port(local, 0), SocketType::STREAM)?;
        let port = net::local_address(socket.get()).ok_or(Outcome::Retry)?.port();
        Ok(Self { socket, address: with_port(local, port) })
    }

    /// An identifier on this port. A software device binds a TCP socket of its own there.
    fn identifier(&self, channel: &Arc<EventChannel>) -> Result<CmId, Outcome> {
        net::set_option(self.socket.get(), libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
        verbs::bind(channel, self.address, PortSpace::Tcp)?
            .filter(CmId::is_iwarp)
            .ok_or(Outcome::Failed(Reason::NoRdmaRoute))
    }
}

/// Sends one of the rendezvous' datagrams.
fn send(control: &ControlSocket, kind: Kind, session: Session, to: SocketAddr) -> Result<(), Errno> {
    control.send(&Datagram { kind, session }.encode(), to)
}

/// The next datagram about `params`'s connection, with its sender.
fn receive(control: &ControlSocket, params: &LaneParams) -> Result<Option<(Datagram, SocketAddr)>, Errno> {
    let expected = (params.endpoints.peer.ip(), params.server().port());
    control.receive(|bytes, from| Datagram::decode(bytes).filter(|it| (from.ip(), it.session.server_port) == expected))
}
