//! One try at an rdma lane, step by step.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::iwarp::Negotiation;
use crate::device::verbs::{self, CmEvent, CmId, ConnectData, EventChannel, PortSpace, Verbs};
use crate::device::{Device, Fabric};
use crate::lane::rdma::{Introduction, SelfTest, Unconnected};
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::transport::{Endpoints, Fds, LaneParams, Outcome, Rendezvous};
use crate::wire::Reason;

enum Stage {
    New,
    Listening(CmId),
    Accepted { own: Unconnected<Verbs>, peer: Introduction, since: Instant },
    Resolving(CmId),
    Dialled { own: Unconnected<Verbs>, since: Instant },
    Iwarp(Box<Negotiation>),
    Testing(Box<SelfTest<Verbs>>),
}

pub(super) struct RdmaRendezvous {
    params: LaneParams,
    stage: Stage,
    channel: Option<Arc<EventChannel>>,
    /// Whether it has set out to dial, and has heard nothing from the peer's host.
    is_unanswered: bool,
    steps: u32,
}

impl Drop for RdmaRendezvous {
    /// If the dial got no answer, the cached path record may be stale.
    fn drop(&mut self) {
        if self.is_unanswered {
            self.params.link.set_path(None);
        }
    }
}

/// The next stage, or the outcome that ends the rendezvous.
type Step = Result<Stage, Outcome>;

impl RdmaRendezvous {
    pub fn new(params: LaneParams) -> Self {
        Self { params, stage: Stage::New, channel: None, is_unanswered: false, steps: 0 }
    }

    pub fn is_unanswered(&self) -> bool {
        self.is_unanswered
    }

    /// It grows whenever the fabric or the peer has answered.
    pub fn steps(&self) -> u32 {
        match &self.stage {
            Stage::Iwarp(negotiation) => negotiation.steps(),
            _ => self.steps,
        }
    }

    fn begin(&mut self) -> Step {
        let Endpoints { role, mut local, peer } = self.params.endpoints;
        if Instant::now() < self.params.link.rests_until() && !self.params.is_required {
            return Err(Outcome::Failed(Reason::LinkDown));
        }
        if role == Role::Server {
            local.set_port(0);
        }
        let id = verbs::bind(self.channel.insert(EventChannel::new()?), local, PortSpace::Ib)?
            .ok_or(Outcome::Failed(Reason::NoRdmaRoute))?;
        if id.is_iwarp() {
            let channel = id.channel().clone();
            drop(id);
            return Ok(Stage::Iwarp(Box::new(Negotiation::begin(&self.params, channel)?)));
        } else if role == Role::Client {
            return Ok(id.listen().map(|()| Stage::Listening(id))?);
        }
        self.params.choose_class(&id)?;
        Ok(id.resolve_address(peer).map(|()| Stage::Resolving(id))?)
    }

    fn answer(&self, listener: CmId, id: CmId, connect_data: &ConnectData) -> Step {
        let is_from_peer = id.peer().is_some_and(|caller| caller.ip() == self.params.server().ip());
        let Some(peer) = self.params.introduction_in(connect_data).filter(|_| is_from_peer) else {
            return Ok(Stage::Listening(listener));
        };
        self.params.choose_class(&id)?;
        let (own, hello) = self.params.prepare(id)?;
        let since = Instant::now();
        own.device().activate(own.common_mtu(peer))?;
        own.device().accept(&hello)?;
        Ok(Stage::Accepted { own, peer, since })
    }

    fn handle(&mut self, stage: Stage, event: CmEvent) -> Step {
        let LaneParams { link, type_of_service, .. } = &self.params;
        self.steps += 1;
        self.is_unanswered =
            matches!((&stage, &event), (Stage::Resolving(_), _) | (Stage::Dialled { .. }, CmEvent::Ended));
        match (stage, event) {
            (Stage::Listening(listener), CmEvent::Request(id, connect_data)) => {
                self.answer(listener, id, &connect_data)
            }
            (Stage::Accepted { own, peer, since }, CmEvent::Established(_)) => {
                Ok(Stage::Testing(self.params.start_self_test(own, peer, since)))
            }
            (Stage::Resolving(id), CmEvent::AddressResolved) => {
                match link.path(*type_of_service) {
                    Some(path) => id.set_path(&path)?,
                    None => id.resolve_route()?,
                }
                Ok(Stage::Resolving(id))
            }
            (Stage::Resolving(id), CmEvent::RouteResolved) => {
                let (own, hello) = self.params.prepare(id)?;
                // On Ethernet a path costs no query.
                if own.device().grant().fabric == Fabric::InfiniBand {
                    link.set_path(own.device().id()?.path().map(|path| (*type_of_service, path)));
                }
                let since = Instant::now();
                own.device().connect(&hello)?;
                Ok(Stage::Dialled { own, since })
            }
            (Stage::Resolving(_), CmEvent::NoRoute) => Err(Outcome::Failed(Reason::NoRdmaRoute)),
            (Stage::Dialled { .. }, CmEvent::NoListener) => {
                link.note_refusal();
                Err(Outcome::Retry)
            }
            (Stage::Dialled { own, since }, CmEvent::Response(connect_data)) => {
                let peer = self.params.introduction_in(&connect_data).ok_or(Outcome::Retry)?;
                own.device().activate(own.common_mtu(peer))?;
                own.device().id()?.establish()?;
                Ok(Stage::Testing(self.params.start_self_test(own, peer, since)))
            }
            (Stage::Dialled { own, .. } | Stage::Accepted { own, .. }, CmEvent::Stale) => {
                own.device().note_staleness();
                Err(Outcome::Retry)
            }
            _ => Err(Outcome::Retry),
        }
    }

    fn run(&mut self) -> Step {
        let mut stage = match std::mem::replace(&mut self.stage, Stage::New) {
            Stage::New => self.begin()?,
            stage => stage,
        };
        if let Stage::Iwarp(negotiation) = stage {
            stage = match negotiation.run(&self.params)? {
                ControlFlow::Continue(going) => return Ok(Stage::Iwarp(Box::new(going))),
                ControlFlow::Break(self_test) => Stage::Testing(self_test),
            };
        }
        loop {
            if let Stage::Testing(mut self_test) = stage {
                // A failed self-test explains why the peer has hung up, so it is looked for first.
                match self_test.step() {
                    Ok(true) => {
                        if let Some(socket) = &self.params.socket {
                            socket.name_device(self_test.device().name());
                        }
                        return Err(Outcome::Found(self_test.into_lane()));
                    }
                    Ok(false) => stage = Stage::Testing(self_test),
                    Err(failure) => {
                        let detail = format!("a new lane's test: {failure}");
                        return Err(Outcome::Failed(self.params.explained(Reason::LinkDown, detail)));
                    }
                }
            }
            let Some(event) = self.channel.as_ref().and_then(EventChannel::next) else { return Ok(stage) };
            stage = self.handle(stage, event)?;
        }
    }
}

impl Rendezvous for RdmaRendezvous {
    fn step(&mut self) -> Outcome {
        match self.run() {
            Ok(stage) => {
                self.stage = stage;
                Outcome::Waiting
            }
            Err(end) => end,
        }
    }

    fn fds(&self) -> Fds {
        match &self.stage {
            Stage::Iwarp(negotiation) => negotiation.fds(),
            Stage::Testing(self_test) => [Some(self_test.device().alarm()), Some(self_test.device().bell()), None],
            _ => [self.channel.as_ref().map(|channel| channel.fd()), None, None],
        }
    }

    fn deadline(&self) -> Option<Instant> {
        if let Stage::Iwarp(negotiation) = &self.stage { negotiation.deadline() } else { None }
    }
}
