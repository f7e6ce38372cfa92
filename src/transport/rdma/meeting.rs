//! One try at an rdma lane, step by step.
//!
//! Most clients have no Sidelane, and a queue pair is dear. So unless the peer has lately answered, the server first
//! knocks: it dials with no queue pair, and reads from the rejection whether anyone listens.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::iwarp::Negotiation;
use crate::device::Device;
use crate::device::verbs::{self, CmEvent, CmId, EventChannel, Greeting, Verbs};
use crate::lane::rdma::{Introduction, Proof, Unconnected};
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::transport::{Endpoints, Order, Outcome, Rendezvous};
use crate::wire::Reason;

/// The number that multicast uses, and so no connected queue pair.
const NO_QUEUE_PAIR: u32 = 0xff_ffff;

enum Stage {
    New,
    Listening(CmId),
    Accepted { own: Unconnected<Verbs>, peer: Introduction, since: Instant },
    Resolving { id: CmId, knocks: bool },
    Knocking { _id: CmId },
    Dialled { own: Unconnected<Verbs>, since: Instant },
    Iwarp(Box<Negotiation>),
    Proving(Box<Proof<Verbs>>),
}

pub(super) struct Meeting {
    order: Order,
    stage: Stage,
    channel: Option<Arc<EventChannel>>,
}

/// The next stage, or the end of the meeting, one way or the other.
type Step = Result<Stage, Outcome>;

impl Meeting {
    pub fn new(order: Order) -> Self {
        Self { order, stage: Stage::New, channel: None }
    }

    fn begin(&mut self, knocks: bool) -> Step {
        let Endpoints { role, mut local, peer } = self.order.endpoints;
        if Instant::now() < self.order.link.rests_until() && !self.order.is_required {
            return Err(Outcome::Failed(Reason::LinkDown));
        }
        if role == Role::Server {
            local.set_port(0);
        }
        let channel = self.channel.take().map_or_else(EventChannel::new, Ok)?;
        let id = verbs::bind(self.channel.insert(channel), local)?.ok_or(Outcome::Failed(Reason::NoRdmaRoute))?;
        if id.is_iwarp() {
            let channel = id.channel().clone();
            drop(id);
            return Ok(Stage::Iwarp(Box::new(Negotiation::begin(&self.order, channel)?)));
        } else if role == Role::Client {
            return Ok(id.listen().map(|()| Stage::Listening(id))?);
        } else if !knocks {
            self.order.choose_class(&id)?;
        }
        Ok(id.resolve_address(peer).map(|()| Stage::Resolving { id, knocks })?)
    }

    fn answer(&self, listener: CmId, id: CmId, greeting: &Greeting) -> Step {
        let is_from_peer = id.peer().is_some_and(|caller| caller.ip() == self.order.server().ip());
        // A knock is rejected here too.
        let Some(peer) = self.order.introduction_in(greeting).filter(|_| is_from_peer) else {
            return Ok(Stage::Listening(listener));
        };
        self.order.choose_class(&id)?;
        let (own, hello) = self.order.prepare(id)?;
        let since = Instant::now();
        own.device().activate(own.common_mtu(peer))?;
        own.device().id()?.accept(own.device().queue_pair(), &hello)?;
        Ok(Stage::Accepted { own, peer, since })
    }

    fn handle(&mut self, stage: Stage, event: CmEvent) -> Step {
        match (stage, event) {
            (Stage::Listening(listener), CmEvent::Request(id, greeting)) => self.answer(listener, id, &greeting),
            (Stage::Accepted { own, peer, since }, CmEvent::Established(_)) => {
                Ok(Stage::Proving(self.order.prove(own, peer, since)))
            }
            (Stage::Resolving { id, knocks }, CmEvent::AddressResolved) => {
                Ok(id.resolve_route().map(|()| Stage::Resolving { id, knocks })?)
            }
            (Stage::Resolving { id, knocks: true }, CmEvent::RouteResolved) => {
                Ok(id.connect(NO_QUEUE_PAIR, &[0]).map(|()| Stage::Knocking { _id: id })?)
            }
            (Stage::Resolving { id, knocks: false }, CmEvent::RouteResolved) => {
                let (own, hello) = self.order.prepare(id)?;
                let since = Instant::now();
                own.device().id()?.connect(own.device().queue_pair(), &hello)?;
                Ok(Stage::Dialled { own, since })
            }
            (Stage::Resolving { .. }, CmEvent::NoRoute) => Err(Outcome::Failed(Reason::NoRdmaRoute)),
            (Stage::Knocking { .. } | Stage::Dialled { .. }, CmEvent::NoListener) => {
                self.order.link.note_refusal();
                Err(Outcome::Retry)
            }
            (knocking @ Stage::Knocking { .. }, CmEvent::Rejected | CmEvent::Stale) => {
                drop(knocking);
                self.begin(false)
            }
            (Stage::Dialled { own, since }, CmEvent::Response(greeting)) => {
                let peer = self.order.introduction_in(&greeting).ok_or(Outcome::Retry)?;
                own.device().activate(own.common_mtu(peer))?;
                own.device().id()?.establish()?;
                Ok(Stage::Proving(self.order.prove(own, peer, since)))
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
            Stage::New => self.begin(!self.order.link.is_answering())?,
            stage => stage,
        };
        if let Stage::Iwarp(negotiation) = stage {
            stage = match negotiation.run(&self.order)? {
                ControlFlow::Continue(going) => return Ok(Stage::Iwarp(Box::new(going))),
                ControlFlow::Break(proof) => Stage::Proving(proof),
            };
        }
        loop {
            if let Stage::Proving(mut proof) = stage {
                // A flaw explains why the peer has hung up, so it is looked for first.
                match proof.step() {
                    Ok(true) => return Err(Outcome::Found(proof.into_lane())),
                    Ok(false) => stage = Stage::Proving(proof),
                    Err(flaw) => return Err(self.order.refuse(Reason::LinkDown, format!("a new lane's test: {flaw}"))),
                }
            }
            let Some(event) = self.channel.as_ref().and_then(EventChannel::next) else { return Ok(stage) };
            stage = self.handle(stage, event)?;
        }
    }
}

impl Rendezvous for Meeting {
    fn step(&mut self) -> Outcome {
        match self.run() {
            Ok(stage) => {
                self.stage = stage;
                Outcome::Waiting
            }
            Err(end) => end,
        }
    }

    fn fds(&self) -> [Option<Fd>; 2] {
        match &self.stage {
            Stage::Iwarp(negotiation) => negotiation.fds(),
            Stage::Proving(proof) => [Some(proof.device().alarm()), Some(proof.device().bell())],
            _ => [self.channel.as_ref().map(|channel| channel.fd()), None],
        }
    }

    fn deadline(&self) -> Option<Instant> {
        if let Stage::Iwarp(negotiation) = &self.stage { negotiation.deadline() } else { None }
    }
}
