//! The server's half. It repeats its last datagram until the client has acted on it.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use super::{ControlSocket, Reservation, Step, number, receive, send};
use crate::device::Device;
use crate::device::verbs::{CmEvent, CmId, ConnectData, EventChannel, Verbs};
use crate::durations;
use crate::lane::rdma::{Introduction, Unconnected};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::{Errno, random};
use crate::transport::{LaneParams, Outcome};
use crate::wire::iwarp::{Datagram, Kind, Session};

enum Stage {
    Probing(Reservation),
    Listening(Reservation, CmId),
    Accepted { own: Box<Unconnected<Verbs>>, peer: Introduction, since: Instant, is_established: bool },
}

pub struct Server {
    stage: Stage,
    control: ControlSocket,
    channel: Arc<EventChannel>,
    session: Session,
    /// When the stage began, when its datagram is sent next, and the pause after that.
    since: Instant,
    due: Instant,
    pause: Duration,
}

impl Server {
    pub fn new(params: &LaneParams, channel: Arc<EventChannel>) -> Result<Self, Outcome> {
        let port = Reservation::new(params)?;
        let now = Instant::now();
        let control = ControlSocket::towards(port.address, params.endpoints.peer)?;
        let server_port = params.server().port();
        let lane_port = port.address.port();
        let session = Session { server_port, lane_port, server_nonce: random::name_part(), client_nonce: 0 };
        Ok(Self {
            stage: Stage::Probing(port),
            control,
            channel,
            session,
            since: now,
            due: now,
            pause: durations::FIRST_PROBE_PAUSE,
        })
    }

    pub fn fds(&self) -> [Fd; 2] {
        match &self.stage {
            Stage::Accepted { own, .. } => [self.channel.fd(), own.device().bell()],
            _ => [self.channel.fd(), self.control.fd()],
        }
    }

    pub fn steps(&self) -> u32 {
        match self.stage {
            Stage::Probing(_) => 0,
            Stage::Listening(..) => 1,
            Stage::Accepted { .. } => 2,
        }
    }

    pub fn deadline(&self) -> Instant {
        self.due.min(self.since + durations::IWARP_STEP_WAIT)
    }

    pub fn run(mut self, params: &LaneParams) -> Step<Self> {
        let refused = |_| {
            params.link.note_refusal();
            Outcome::Retry
        };
        if !matches!(self.stage, Stage::Accepted { .. })
            && let Some((received, _)) = receive(&self.control, params).map_err(refused)?
        {
            self = self.handle_datagram(received)?;
        }
        while let Some(event) = self.channel.next() {
            self = self.handle(params, event)?;
        }
        // The end that has dialled must send first.
        if let Stage::Accepted { own, is_established: true, .. } = &self.stage
            && own.device().take_bell_event()
            && let Stage::Accepted { own, peer, since, .. } = self.stage
        {
            return Ok(Break(params.start_self_test(*own, peer, since)));
        }
        self.send_if_due(params).map_err(refused)?;
        Ok(Continue(self))
    }

    fn handle_datagram(self, Datagram { kind, session }: Datagram) -> Result<Self, Outcome> {
        match (kind, self.stage) {
            (Kind::Answer, Stage::Probing(port)) if self.session == (Session { client_nonce: 0, ..session }) => {
                let listener = port.identifier(&self.channel)?;
                listener.listen()?;
                Ok(Self { stage: Stage::Listening(port, listener), session, ..self }.restarted())
            }
            (Kind::Abort, _) if self.session == session => Err(Outcome::Retry),
            (_, stage) => Ok(Self { stage, ..self }),
        }
    }

    fn restarted(self) -> Self {
        Self { since: Instant::now(), due: Instant::default(), pause: 4 * durations::FIRST_PROBE_PAUSE, ..self }
    }

    fn send_if_due(&mut self, params: &LaneParams) -> Result<(), Errno> {
        let now = Instant::now();
        if now >= self.since + durations::IWARP_STEP_WAIT {
            return Err(Errno(libc::ETIMEDOUT));
        } else if now >= self.due {
            self.due = now + self.pause;
            self.pause *= 4;
            match self.stage {
                Stage::Probing(_) => send(&self.control, Kind::Probe, self.session, params.endpoints.peer)?,
                Stage::Listening(..) => send(&self.control, Kind::Listening, self.session, params.endpoints.peer)?,
                // A client that has received it closes its port, so an error here means nothing.
                Stage::Accepted { .. } => _ = send(&self.control, Kind::Accepted, self.session, params.endpoints.peer),
            }
        }
        Ok(())
    }

    fn handle(mut self, params: &LaneParams, event: CmEvent) -> Result<Self, Outcome> {
        match (&mut self.stage, event) {
            (Stage::Listening(..), CmEvent::Request(id, connect_data)) => self.answer(params, id, &connect_data),
            (Stage::Accepted { is_established, .. }, CmEvent::Established(_)) => {
                *is_established = true;
                Ok(self)
            }
            _ => Err(Outcome::Retry),
        }
    }

    fn answer(self, params: &LaneParams, id: CmId, connect_data: &ConnectData) -> Result<Self, Outcome> {
        let caller = id.peer().filter(|caller| caller.ip() == params.endpoints.peer.ip());
        let Some((caller, peer)) = caller.zip(params.introduction_in(connect_data)) else { return Ok(self) };
        let Stage::Listening(port, listener) = self.stage else { return Err(Outcome::Retry) };
        params.choose_class(&id)?;
        let (mut own, hello) = params.prepare(id)?;
        own.device_mut().activate_iwarp(number(self.session.lane_port, caller.port()), port.socket);
        own.device().arm();
        let since = Instant::now();
        own.device().accept(&hello)?;
        // The listener shares the lane's event channel, so its events would be taken for the lane's.
        drop(listener);
        let peer = Introduction { number: number(caller.port(), self.session.lane_port), ..peer };
        Ok(Self { stage: Stage::Accepted { own: Box::new(own), peer, since, is_established: false }, ..self }
            .restarted())
    }
}
