//! The client's half. It speaks only when it is spoken to.

use std::net::SocketAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use rustix::net::{self as raw, SocketType};

use super::{PATIENCE, Reservation, Step, Voice, number, with_port};
use crate::device::verbs::{CmEvent, CmId, EventChannel, Verbs};
use crate::lane::rdma::{Introduction, Unconnected};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events};
use crate::sys::private::PrivateFd;
use crate::sys::{net, random};
use crate::transport::{Order, Outcome};
use crate::wire::Reason;
use crate::wire::iwarp::{Datagram, Terms, Word};

enum Stage {
    /// A TCP socket tries the port, and sends no byte. A firewall or another service shows here, and not in a dial, which
    /// on soft iWARP would block.
    Checking(PrivateFd),
    Answered,
    Resolving(Reservation, CmId),
    Dialled {
        own: Box<Unconnected<Verbs>>,
        port: u16,
        peer: Option<Introduction>,
        is_accepted: bool,
        since: Instant,
    },
}

/// The try that a probe has begun.
struct Call {
    stage: Stage,
    terms: Terms,
    server: SocketAddr,
    until: Instant,
}

pub struct Client {
    call: Option<Call>,
    voice: Voice,
    channel: Arc<EventChannel>,
}

impl Client {
    pub fn new(order: &Order, channel: Arc<EventChannel>) -> Result<Self, Outcome> {
        Ok(Self { call: None, voice: Voice(net::bound_to(order.endpoints.local, SocketType::DGRAM)?), channel })
    }

    pub fn fds(&self) -> [Fd; 2] {
        match &self.call {
            Some(Call { stage: Stage::Checking(socket), .. }) => [self.voice.0.get(), socket.get()],
            _ => [self.voice.0.get(), self.channel.fd()],
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.call.as_ref().map(|call| call.until)
    }

    pub fn run(mut self, order: &Order) -> Step<Self> {
        self.call.take_if(|call| Instant::now() >= call.until);
        if let Some((heard, from)) = self.voice.hear(order)? {
            self.heed(order, heard, from)?;
        }
        while let Some(event) = self.channel.next() {
            let Call { stage, terms, server, until } = self.call.take().ok_or(Outcome::Retry)?;
            self.call = Some(Call { stage: handle(order, stage, event, terms, until)?, terms, server, until });
        }
        let Some(mut call) = self.call.take() else { return Ok(Continue(self)) };
        match call.stage {
            Stage::Checking(ref socket) if !poll::now(socket.get(), Events::OUT).is_empty() => {
                if raw::sockopt::socket_error(socket.get()) != Ok(Err(rustix::io::Errno::CONNREFUSED)) {
                    return Ok(Continue(self));
                }
                call.stage = Stage::Answered;
                self.voice.say(Word::Answer, call.terms, call.server)?;
            }
            // siw can miss a send that comes before its accept is over.
            Stage::Dialled { own, peer: Some(peer), is_accepted: true, since, .. } => {
                return Ok(Break(order.start_self_test(*own, peer, since)));
            }
            _ => {}
        }
        Ok(Continue(Self { call: Some(call), ..self }))
    }

    fn heed(&mut self, order: &Order, Datagram { word, terms }: Datagram, server: SocketAddr) -> Result<(), Outcome> {
        let call =
            self.call.as_mut().filter(|call| (call.server, call.terms.server_nonce) == (server, terms.server_nonce));
        match (word, call) {
            (Word::Probe, None) => {
                self.call = None;
                let socket = net::bound_to(with_port(order.endpoints.local, 0), SocketType::STREAM)?;
                // Even within one host, a refusal shows only afterwards, as the socket's error.
                let begun = raw::connect(socket.get(), &with_port(order.server(), terms.lane_port));
                (begun == Err(rustix::io::Errno::INPROGRESS)).then_some(()).ok_or(Outcome::Retry)?;
                let (terms, until) = (Terms { client_nonce: random::name_part(), ..terms }, Instant::now() + PATIENCE);
                self.call = Some(Call { stage: Stage::Checking(socket), terms, server, until });
            }
            (Word::Probe, Some(Call { stage: Stage::Answered, terms, .. })) => {
                self.voice.say(Word::Answer, *terms, server)?;
            }
            (Word::Invitation, Some(call @ Call { stage: Stage::Answered, .. })) if call.terms == terms => {
                let port = Reservation::new(order)?;
                let id = port.identifier(&self.channel)?;
                order.choose_class(&id)?;
                id.resolve_address(with_port(order.server(), terms.lane_port))?;
                call.stage = Stage::Resolving(port, id);
            }
            (Word::Invitation, call) if call.as_ref().is_none_or(|call| call.terms != terms) => {
                self.voice.say(Word::Regret, terms, server)?;
            }
            (Word::Acceptance, Some(Call { stage: Stage::Dialled { is_accepted, .. }, terms: agreed, .. })) => {
                *is_accepted |= *agreed == terms;
            }
            _ => {}
        }
        Ok(())
    }
}

fn handle(order: &Order, stage: Stage, event: CmEvent, terms: Terms, until: Instant) -> Result<Stage, Outcome> {
    match (stage, event) {
        (Stage::Resolving(port, id), CmEvent::AddressResolved) => {
            Ok(id.resolve_route().map(|()| Stage::Resolving(port, id))?)
        }
        (Stage::Resolving(Reservation { socket, address }, id), CmEvent::RouteResolved) => {
            let ((mut own, hello), port) = (order.prepare(id)?, address.port());
            own.device_mut().activate_iwarp(number(port, terms.lane_port), socket);
            // After a long stop of this process, the port may be somebody else's.
            let since = Some(Instant::now()).filter(|&now| now < until).ok_or(Outcome::Retry)?;
            own.device().id()?.connect(own.device().queue_pair(), &hello).or(Err(Outcome::Retry))?;
            Ok(Stage::Dialled { own: Box::new(own), port, peer: None, is_accepted: false, since })
        }
        (Stage::Resolving(..), CmEvent::NoRoute) => Err(Outcome::Failed(Reason::NoRdmaRoute)),
        (Stage::Dialled { own, port, peer: None, is_accepted, since }, CmEvent::Established(greeting)) => {
            let peer = order.introduction_in(&greeting).ok_or(Outcome::Retry)?;
            let peer = Some(Introduction { number: number(terms.lane_port, port), ..peer });
            Ok(Stage::Dialled { own, port, peer, is_accepted, since })
        }
        _ => Err(Outcome::Retry),
    }
}
