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

use rustix::net::{self as raw, RecvFlags, SendFlags, SocketType};

use crate::device::verbs::{self, CmId, EventChannel, PortSpace, Verbs};
use crate::lane::rdma::SelfTest;
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, net};
use crate::transport::{LaneParams, Outcome};
use crate::wire::Reason;
use crate::wire::iwarp::{Datagram, Kind, Session};

/// The most datagrams that one step takes, so that a flood cannot hold up other searches.
const MOST_DATAGRAMS: usize = 16;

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

    pub fn fds(&self) -> [Option<Fd>; 2] {
        match self {
            Self::Client(client) => client.fds().map(Some),
            Self::Server(server) => server.fds().map(Some),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Client(client) => client.deadline(),
            Self::Server(server) => Some(server.deadline()),
        }
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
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

/// The UDP socket of one end.
struct ControlSocket(PrivateFd);

impl ControlSocket {
    fn send(&self, kind: Kind, session: Session, to: SocketAddr) -> Result<(), Errno> {
        raw::sendto(self.0.get(), &Datagram { kind, session }.encode(), SendFlags::DONTWAIT, &to)?;
        Ok(())
    }

    /// The next datagram about `params`'s connection, with its sender.
    fn receive(&self, params: &LaneParams) -> Result<Option<(Datagram, SocketAddr)>, Errno> {
        for _ in 0..MOST_DATAGRAMS {
            let mut bytes = [0; Datagram::LEN + 1];
            let (len, _, from) = match raw::recvfrom(self.0.get(), &mut bytes[..], RecvFlags::DONTWAIT) {
                Err(rustix::io::Errno::AGAIN) => break,
                received => received?,
            };
            let from = from.and_then(|from| SocketAddr::try_from(from).ok());
            if let Some((datagram, from)) = Datagram::decode(&bytes[..len]).zip(from)
                && (from.ip(), datagram.session.server_port) == (params.endpoints.peer.ip(), params.server().port())
            {
                return Ok(Some((datagram, from)));
            }
        }
        Ok(None)
    }
}
