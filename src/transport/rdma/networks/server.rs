//! The server's half. It repeats its last datagram until the client has answered.

use std::net::SocketAddr;
use std::time::Duration;

use super::paths::{self, OwnAddress};
use super::{Turn, explain_lack_of_path, on_path};
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::random;
use crate::transport::rdma::control::{ControlSocket, with_port};
use crate::transport::rdma::rendezvous::RdmaRendezvous;
use crate::transport::{Fds, LaneParams, Outcome, Rendezvous};
use crate::wire::Reason;
use crate::wire::networks::{Datagram, Kind, Path, control_port};

enum Stage {
    Probing,
    /// The rendezvous exists from the choice on, so that the next connection's choice counts its lane.
    Choosing(Try),
    Dialling(Try),
}

struct Try {
    path: Path,
    rendezvous: RdmaRendezvous,
    /// Whether another path is worth turning to. If not, this one gets all the time that it needs.
    has_alternative: bool,
}

pub struct Server {
    stage: Stage,
    control: ControlSocket,
    client: SocketAddr,
    own: Vec<OwnAddress>,
    request: Datagram,
    /// When the request is sent next, and the pause after that.
    due: Instant,
    pause: Duration,
    /// When the client, or the path, has been silent for too long.
    until: Instant,
}

impl Server {
    pub fn new(params: &LaneParams) -> Result<Self, Outcome> {
        let (client, server) = params.endpoints.in_order();
        let own = paths::own_addresses(&params.settings)?;
        let paths = own.iter().map(|own| Path::new(own.ip, own.ip));
        let request =
            Datagram { kind: Kind::Probe, nonce: random::name_part(), client, server, paths: paths.collect() };
        let client = with_port(client, control_port(client.port()));
        let control = ControlSocket::towards(server, client)?;
        let now = Instant::now();
        let until = now + durations::PATH_ANSWER_WAIT;
        Ok(Self {
            stage: Stage::Probing,
            control,
            client,
            own,
            request,
            due: now,
            pause: durations::FIRST_PROBE_PAUSE,
            until,
        })
    }

    pub fn fds(&self) -> Fds {
        match &self.stage {
            Stage::Dialling(chosen) => chosen.rendezvous.fds(),
            _ => [Some(self.control.fd()), None, None],
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Dialling(chosen) => {
                Instant::earliest([chosen.rendezvous.deadline(), chosen.has_alternative.then_some(self.until)])
            }
            _ => Some(self.due.min(self.until)),
        }
    }

    pub fn step(&mut self, params: &LaneParams) -> Result<(), Turn> {
        if !matches!(self.stage, Stage::Dialling(_)) {
            self.exchange(params)?;
        }
        let Stage::Dialling(Try { path, rendezvous, has_alternative }) = &mut self.stage else { return Ok(()) };
        let steps = rendezvous.steps();
        let failure = match rendezvous.step() {
            Outcome::Waiting if rendezvous.steps() != steps => {
                self.until = Instant::now() + durations::PATH_ANSWER_WAIT;
                return Ok(());
            }
            Outcome::Waiting if !*has_alternative || Instant::now() < self.until => return Ok(()),
            Outcome::Waiting => Outcome::Retry,
            Outcome::Retry if rendezvous.is_unanswered() => Outcome::Retry,
            Outcome::Failed(Reason::NoRdmaRoute | Reason::LinkDown) if *has_alternative => Outcome::Retry,
            // The address may be back for the next search.
            Outcome::Failed(Reason::NoRdmaRoute) => Outcome::Failed(Reason::LinkDown),
            outcome => return Err(outcome.into()),
        };
        paths::link(params, *path).note_doubt(Instant::now());
        params.explained(Reason::NoAnswer, format!("{} has not answered by RDMA", path.client));
        Err(failure.into())
    }

    fn exchange(&mut self, params: &LaneParams) -> Result<(), Turn> {
        let refused = |_| {
            params.link.note_refusal();
            Outcome::Retry
        };
        let nonce = self.request.nonce;
        let decode = |bytes: &[u8], _| Datagram::decode(bytes).filter(|reply| reply.nonce == nonce);
        if let Some((reply, _)) = self.control.receive(decode).map_err(refused)? {
            params.link.note_answer();
            self.stage = match (reply.kind, std::mem::replace(&mut self.stage, Stage::Probing)) {
                (Kind::Refusal, _) => return Err(Turn::ToOwnAddresses(Outcome::Failed(Reason::Nat))),
                (Kind::Offer, Stage::Probing) => Stage::Choosing(self.choose(params, &reply.paths)?),
                (Kind::Ready, Stage::Choosing(chosen)) => Stage::Dialling(chosen),
                (_, stage) => stage,
            };
            self.until = Instant::now() + durations::PATH_ANSWER_WAIT;
        }
        let now = Instant::now();
        match &self.stage {
            Stage::Dialling(_) => {}
            Stage::Probing if now >= self.until => {
                params.explained(
                    Reason::NoAnswer,
                    format!("the client has not answered on UDP port {}", self.client.port()),
                );
                return Err(Turn::ToOwnAddresses(Outcome::Retry));
            }
            Stage::Choosing(chosen) if now >= self.until => {
                paths::link(params, chosen.path).note_doubt(now);
                return Err(Outcome::Retry.into());
            }
            _ if now >= self.due => {
                self.due = now + self.pause;
                self.pause *= 2;
                self.control.send(&self.request.encode(), self.client).map_err(refused)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn choose(&mut self, params: &LaneParams, offered: &[Path]) -> Result<Try, Turn> {
        let usable: Vec<_> = offered.iter().filter_map(|&path| paths::judge(params, &self.own, path)).collect();
        if usable.is_empty() {
            return Err(Turn::ToOwnAddresses(Outcome::Failed(explain_lack_of_path(params, !self.own.is_empty()))));
        }
        let path = paths::best(&usable, self.request.nonce >> u16::BITS).ok_or(Outcome::Failed(Reason::LinkDown))?;
        let has_alternative = usable.iter().any(|other| *other != path && !other.is_resting);
        self.request.kind = Kind::Choice;
        self.request.paths = vec![path];
        self.due = Instant::default();
        self.pause = durations::FIRST_PROBE_PAUSE;
        Ok(Try { path, rendezvous: on_path(params, &self.request, path), has_alternative })
    }
}
