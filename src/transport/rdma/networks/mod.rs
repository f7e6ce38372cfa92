//! A lane between the hosts' addresses in `rdma-networks`, whatever addresses the connection has.
//!
//! ```text
//! server  Probe ->                chooses a path   Choice ->                dials
//! client            <- Offer                                  listens   <- Ready
//! ```
//!
//! These messages go by UDP, between the connection's own addresses, and only to a client whose stamp has asked for them.
//! The usual rendezvous then runs on the path. DNAT hides the server from the client, so that seals second.
//!
//! Where only one end has the setting, or the two have no network in common, the connection's own addresses are tried.

mod client;
mod paths;
mod server;

use std::net::SocketAddr;
use std::sync::Arc;

use client::Client;
pub(super) use paths::own_addresses;
use server::Server;

use super::Refusal;
use super::rendezvous::RdmaRendezvous;
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::transport::{Endpoints, Fds, LaneParams, Outcome, Rendezvous, Stamped};
use crate::wire::Reason;
use crate::wire::networks::{Datagram, Path};

enum Stage {
    New,
    Client(Client),
    Server(Server),
    OwnAddresses(RdmaRendezvous),
}

pub(super) struct NetworkRendezvous {
    params: LaneParams,
    stage: Stage,
}

/// Why a step has not ended in more waiting.
enum Turn {
    End(Outcome),
    /// The networks give no lane. If the connection's own addresses cannot have one either, this is the outcome.
    ToOwnAddresses(Outcome),
}

impl<T: Into<Outcome>> From<T> for Turn {
    fn from(outcome: T) -> Self {
        Self::End(outcome.into())
    }
}

/// The usual rendezvous, if the connection's own addresses may have a lane.
fn on_own_addresses(params: &LaneParams) -> Result<RdmaRendezvous, Refusal> {
    super::admit_own_addresses(params)?;
    super::check_address(params.endpoints.local)?;
    Ok(RdmaRendezvous::new(params.clone()))
}

/// The usual rendezvous, on the path that `choice` is about. A part of the nonce stands for the server's port, so that
/// no other try's dial is taken for this one's.
fn on_path(params: &LaneParams, choice: &Datagram, path: Path) -> RdmaRendezvous {
    let role = params.endpoints.role;
    let client = SocketAddr::new(path.client, choice.client.port());
    let server = SocketAddr::new(path.server, choice.nonce as u16);
    let (local, peer) = if role == Role::Client { (client, server) } else { (server, client) };
    let link = paths::link(params, path);
    let network_use = Some(Arc::new(link.begin_use()));
    RdmaRendezvous::new(LaneParams { endpoints: Endpoints { role, local, peer }, link, network_use, ..params.clone() })
}

/// Gives the detail for two ends that have no path.
fn explain_lack_of_path(params: &LaneParams, has_own_address: bool) -> Reason {
    let detail = match has_own_address {
        true => "the other end has no RDMA address in a network that both name in rdma-networks",
        false => "no RDMA device has an address in rdma-networks",
    };
    params.explained(Reason::NoRdmaRoute, detail.to_owned())
}

impl NetworkRendezvous {
    pub fn new(params: LaneParams) -> Self {
        Self { params, stage: Stage::New }
    }

    fn begin(&self) -> Result<Stage, Turn> {
        let params = &self.params;
        // The datagrams would not follow a route that the socket has chosen for itself.
        let may_ask = params.socket.as_ref().is_some_and(|socket| {
            socket.path().is_ok_and(|path| !path.is_sockets_choice()) && socket.stamp() == Some(Stamped::Networks)
        });
        match params.endpoints.role {
            Role::Client if may_ask => Ok(Stage::Client(Client::new(params)?)),
            Role::Server if may_ask => Ok(Stage::Server(Server::new(params)?)),
            role => on_own_addresses(params).map(Stage::OwnAddresses).map_err(|Refusal { reason, detail }| {
                let cause = match role {
                    Role::Server => "the handshake did not ask for rdma-networks, so the client may lack that setting",
                    Role::Client => "a socket with a route or a hop limit of its own does not use rdma-networks",
                };
                Outcome::Failed(params.explained(reason, detail.unwrap_or_else(|| cause.to_owned()))).into()
            }),
        }
    }

    fn run(&mut self) -> Result<(), Turn> {
        if let Stage::New = self.stage {
            self.stage = self.begin()?;
        }
        match &mut self.stage {
            Stage::New => Ok(()),
            Stage::Client(client) => client.step(&self.params),
            Stage::Server(server) => server.step(&self.params),
            Stage::OwnAddresses(rendezvous) => Err(rendezvous.step().into()),
        }
    }
}

impl Rendezvous for NetworkRendezvous {
    fn step(&mut self) -> Outcome {
        match self.run() {
            Ok(()) => Outcome::Waiting,
            Err(Turn::End(outcome)) => outcome,
            Err(Turn::ToOwnAddresses(otherwise)) => {
                let Ok(rendezvous) = on_own_addresses(&self.params) else { return otherwise };
                self.stage = Stage::OwnAddresses(rendezvous);
                self.step()
            }
        }
    }

    fn fds(&self) -> Fds {
        match &self.stage {
            Stage::New => Fds::default(),
            Stage::Client(client) => client.fds(),
            Stage::Server(server) => server.fds(),
            Stage::OwnAddresses(rendezvous) => rendezvous.fds(),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::New => None,
            Stage::Client(client) => client.deadline(),
            Stage::Server(server) => server.deadline(),
            Stage::OwnAddresses(rendezvous) => rendezvous.deadline(),
        }
    }

    fn trouble(&self) -> Option<Reason> {
        if let Stage::Client(client) = &self.stage { client.trouble } else { None }
    }
}
