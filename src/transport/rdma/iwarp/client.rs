//! The client's half. It sends datagrams only in reply to the server's.

use std::net::SocketAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use rustix::net::{self as raw, SocketType};

use super::{ControlSocket, Reservation, Step, number, receive, send, with_port};
use crate::device::verbs::{CmEvent, CmId, EventChannel, Verbs};
use crate::durations;
use crate::lane::rdma::{Introduction, Unconnected};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events};
use crate::sys::private::PrivateFd;
use crate::sys::{net, random};
use crate::transport::{LaneParams, Outcome};
use crate::wire::Reason;
use crate::wire::iwarp::{Datagram, Kind, Session};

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
struct Attempt {
    stage: Stage,
    session: Session,
    server: SocketAddr,
    until: Instant,
}

pub struct Client {
    attempt: Option<Attempt>,
    control: ControlSocket,
    channel: Arc<EventChannel>,
}

impl Client {
    pub fn new(params: &LaneParams, channel: Arc<EventChannel>) -> Result<Self, Outcome> {
        Ok(Self { attempt: None, control: ControlSocket::at(params.endpoints.local)?, channel })
    }

    pub fn fds(&self) -> [Fd; 2] {
        match &self.attempt {
            Some(Attempt { stage: Stage::Checking(socket), .. }) => [self.control.fd(), socket.get()],
            _ => [self.control.fd(), self.channel.fd()],
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.attempt.as_ref().map(|attempt| attempt.until)
    }

    pub fn run(mut self, params: &LaneParams) -> Step<Self> {
        self.attempt.take_if(|attempt| Instant::now() >= attempt.until);
        if let Some((received, from)) = receive(&self.control, params)? {
            self.handle_datagram(params, received, from)?;
        }
        while let Some(event) = self.channel.next() {
            let Attempt { stage, session, server, until } = self.attempt.take().ok_or(Outcome::Retry)?;
            self.attempt =
                Some(Attempt { stage: handle(params, stage, event, session, until)?, session, server, until });
        }
        let Some(mut attempt) = self.attempt.take() else { return Ok(Continue(self)) };
        match attempt.stage {
            Stage::Checking(ref socket) if !poll::now(socket.get(), Events::OUT).is_empty() => {
                if raw::sockopt::socket_error(socket.get()) != Ok(Err(rustix::io::Errno::CONNREFUSED)) {
                    return Ok(Continue(self));
                }
                attempt.stage = Stage::Answered;
                send(&self.control, Kind::Answer, attempt.session, attempt.server)?;
            }
            // siw can miss a send that comes before its accept is over.
            Stage::Dialled { own, peer: Some(peer), is_accepted: true, since, .. } => {
                return Ok(Break(params.start_self_test(*own, peer, since)));
            }
            _ => {}
        }
        Ok(Continue(Self { attempt: Some(attempt), ..self }))
    }

    fn handle_datagram(
        &mut self,
        params: &LaneParams,
        Datagram { kind, session }: Datagram,
        server: SocketAddr,
    ) -> Result<(), Outcome> {
        let attempt = self
            .attempt
            .as_mut()
            .filter(|attempt| (attempt.server, attempt.session.server_nonce) == (server, session.server_nonce));
        match (kind, attempt) {
            (Kind::Probe, None) => {
                self.attempt = None;
                let socket = net::bound_to(with_port(params.endpoints.local, 0), SocketType::STREAM)?;
                // Even within one host, a refusal shows only afterwards, as the socket's error.
                let begun = raw::connect(socket.get(), &with_port(params.server(), session.lane_port));
                (begun == Err(rustix::io::Errno::INPROGRESS)).then_some(()).ok_or(Outcome::Retry)?;
                let session = Session { client_nonce: random::name_part(), ..session };
                let until = Instant::now() + durations::IWARP_STEP_WAIT;
                self.attempt = Some(Attempt { stage: Stage::Checking(socket), session, server, until });
            }
            (Kind::Probe, Some(Attempt { stage: Stage::Answered, session, .. })) => {
                send(&self.control, Kind::Answer, *session, server)?;
            }
            (Kind::Listening, Some(attempt @ Attempt { stage: Stage::Answered, .. })) if attempt.session == session => {
                let port = Reservation::new(params)?;
                let id = port.identifier(&self.channel)?;
                params.choose_class(&id)?;
                id.resolve_address(with_port(params.server(), session.lane_port))?;
                attempt.stage = Stage::Resolving(port, id);
            }
            (Kind::Listening, attempt) if attempt.as_ref().is_none_or(|attempt| attempt.session != session) => {
                send(&self.control, Kind::Abort, session, server)?;
            }
            (Kind::Accepted, Some(Attempt { stage: Stage::Dialled { is_accepted, .. }, session: agreed, .. })) => {
                *is_accepted |= *agreed == session;
            }
            _ => {}
        }
        Ok(())
    }
}

fn handle(
    params: &LaneParams,
    stage: Stage,
    event: CmEvent,
    session: Session,
    until: Instant,
) -> Result<Stage, Outcome> {
    match (stage, event) {
        (Stage::Resolving(port, id), CmEvent::AddressResolved) => {
            Ok(id.resolve_route().map(|()| Stage::Resolving(port, id))?)
        }
        (Stage::Resolving(Reservation { socket, address }, id), CmEvent::RouteResolved) => {
            let (mut own, hello) = params.prepare(id)?;
            let port = address.port();
            own.device_mut().activate_iwarp(number(port, session.lane_port), socket);
            // After a long stop of this process, the port may be somebody else's.
            let since = Some(Instant::now()).filter(|&now| now < until).ok_or(Outcome::Retry)?;
            own.device().connect(&hello).or(Err(Outcome::Retry))?;
            Ok(Stage::Dialled { own: Box::new(own), port, peer: None, is_accepted: false, since })
        }
        (Stage::Resolving(..), CmEvent::NoRoute) => Err(Outcome::Failed(Reason::NoRdmaRoute)),
        (Stage::Dialled { own, port, peer: None, is_accepted, since }, CmEvent::Established(connect_data)) => {
            let peer = params.introduction_in(&connect_data).ok_or(Outcome::Retry)?;
            let peer = Some(Introduction { number: number(session.lane_port, port), ..peer });
            Ok(Stage::Dialled { own, port, peer, is_accepted, since })
        }
        _ => Err(Outcome::Retry),
    }
}
