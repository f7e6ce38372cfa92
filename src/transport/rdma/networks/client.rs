//! The client's half. It sends datagrams only in reply to a server's.

use std::net::SocketAddr;

use super::paths::{self, OwnAddress};
use super::{Turn, explain_lack_of_path, on_own_addresses, on_path};
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::transport::caller::Caller;
use crate::transport::rdma::control::{ControlSocket, with_port};
use crate::transport::rdma::rendezvous::RdmaRendezvous;
use crate::transport::{Fds, LaneParams, Outcome, Rendezvous};
use crate::wire::Reason;
use crate::wire::networks::{Datagram, Kind, Path, control_port};

pub struct Client {
    control: ControlSocket,
    /// On the connection's own addresses, until a server has chosen a path.
    rendezvous: Option<RdmaRendezvous>,
    /// The nonce of the latest probe from this connection's server, and the addresses that were offered to it.
    offer: Option<(u64, Vec<OwnAddress>)>,
    /// The nonce of the choice that the rendezvous is for.
    choice: Option<u64>,
    pub trouble: Option<Reason>,
}

impl Client {
    pub fn new(params: &LaneParams) -> Result<Self, Turn> {
        let local = params.endpoints.local;
        let port = control_port(local.port());
        let control = ControlSocket::at(with_port(local, port)).map_err(|error| match error {
            Errno::MFILE | Errno::NOMEM => error.into(),
            _ => {
                params.explained(Reason::NoAnswer, format!("UDP port {port}, which rdma-networks needs, is not free"));
                Turn::ToOwnAddresses(Outcome::Retry)
            }
        })?;
        let rendezvous = on_own_addresses(params).ok();
        let detail = format!("the server may lack rdma-networks, or UDP from it to port {port} may be blocked");
        params.explained(Reason::NoAnswer, detail);
        Ok(Self { control, rendezvous, offer: None, choice: None, trouble: None })
    }

    pub fn fds(&self) -> Fds {
        let [first, second, _] = self.rendezvous.as_ref().map(Rendezvous::fds).unwrap_or_default();
        [first, second, Some(self.control.fd())]
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.rendezvous.as_ref()?.deadline()
    }

    pub fn step(&mut self, params: &LaneParams) -> Result<(), Turn> {
        let received = self.control.receive(|bytes, _| Datagram::decode(bytes))?;
        let reply = match &received {
            Some((probe @ Datagram { kind: Kind::Probe, .. }, _)) => self.answer_probe(params, probe)?,
            Some((choice @ Datagram { kind: Kind::Choice, .. }, _)) => self.follow_choice(params, choice),
            _ => None,
        };
        self.step_rendezvous()?;
        if let Some(((kind, paths), (request, server))) = reply.zip(received)
            && (kind != Kind::Ready || self.rendezvous.is_some())
        {
            self.reply(Datagram { kind, paths, ..request }, server);
        }
        Ok(())
    }

    /// The server repeats what has had no answer, and a stranger's bad address must not end the try.
    fn reply(&self, datagram: Datagram, server: SocketAddr) {
        let _ = self.control.send(&datagram.encode(), server);
    }

    fn answer_probe(&mut self, params: &LaneParams, probe: &Datagram) -> Result<Option<(Kind, Vec<Path>)>, Errno> {
        let local = params.endpoints.local;
        let caller = match (probe.client.ip(), probe.client.port()) == (local.ip(), local.port()) {
            true => Caller::at(probe.server.into(), params.endpoints),
            false => Caller::Unknown,
        };
        match caller {
            Caller::Peer => {}
            Caller::Other => return Ok(None),
            Caller::Unknown => {
                self.trouble = Some(Reason::Nat);
                return Ok(Some((Kind::Refusal, Vec::new())));
            }
        }
        let (_, own) = self.offer.insert((probe.nonce, paths::own_addresses(&params.settings)?));
        let servers: Vec<_> = probe.paths.iter().map(|path| path.server).collect();
        let clients: Vec<_> = own.iter().map(|address| address.ip).collect();
        let found = paths::between(&servers, &clients, |one, other| params.settings.rdma_networks.join(one, other));
        let offered: Vec<_> = found.into_iter().filter_map(|path| paths::judge(params, own, path)).collect();
        if offered.is_empty() {
            self.trouble = Some(explain_lack_of_path(params, !own.is_empty()));
        } else if offered.iter().all(|path| path.is_resting) {
            self.trouble = Some(Reason::LinkDown);
        } else {
            params.explained(Reason::NoAnswer, "the server has answered by UDP, and not yet by RDMA".to_owned());
        }
        Ok(Some((Kind::Offer, offered)))
    }

    fn follow_choice(&mut self, params: &LaneParams, choice: &Datagram) -> Option<(Kind, Vec<Path>)> {
        let (_, own) = self.offer.as_ref().filter(|(nonce, _)| *nonce == choice.nonce)?;
        let path = paths::judge(params, own, *choice.paths.first()?)?;
        if self.choice.replace(choice.nonce) != Some(choice.nonce) {
            // The last one may hold the very port that the next needs.
            self.rendezvous = None;
            self.rendezvous = Some(on_path(params, choice, path));
        }
        Some((Kind::Ready, vec![path]))
    }

    /// One path's failure is not the search's: the server then chooses another.
    fn step_rendezvous(&mut self) -> Result<(), Outcome> {
        match self.rendezvous.as_mut().map(Rendezvous::step) {
            None | Some(Outcome::Waiting) => return Ok(()),
            Some(Outcome::Failed(Reason::NoRdmaRoute | Reason::LinkDown)) => self.trouble = Some(Reason::LinkDown),
            Some(Outcome::Retry) if self.choice.is_some() => {}
            Some(outcome) => return Err(outcome),
        }
        self.rendezvous = None;
        Ok(())
    }
}
