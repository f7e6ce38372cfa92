//! The server's half. It repeats its last word until the client has acted on it.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{self as raw, SocketType};

use super::{PATIENCE, Reservation, Step, Voice, number, with_port};
use crate::device::Device;
use crate::device::verbs::{CmEvent, CmId, EventChannel, Greeting, Verbs};
use crate::lane::rdma::{Introduction, Unconnected};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::{Errno, net, random};
use crate::transport::{Order, Outcome};
use crate::wire::iwarp::{Datagram, Terms, Word};

/// Before the client listens, its host refuses only the first few probes, and then stays silent. So the pauses grow fourfold.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

enum Stage {
    Probing(Reservation),
    Listening(Reservation, CmId),
    Accepted { own: Box<Unconnected<Verbs>>, peer: Introduction, since: Instant, is_established: bool },
}

pub struct Server {
    stage: Stage,
    voice: Voice,
    channel: Arc<EventChannel>,
    terms: Terms,
    /// When the stage began, when its word is said next, and the pause after that.
    since: Instant,
    due: Instant,
    pause: Duration,
}

impl Server {
    pub fn new(order: &Order, channel: Arc<EventChannel>) -> Result<Self, Outcome> {
        let (port, now) = (Reservation::new(order)?, Instant::now());
        let voice = Voice(net::bound_to(with_port(port.address, 0), SocketType::DGRAM)?);
        // Only a connected socket hears of a refusal.
        raw::connect(voice.0.get(), &order.endpoints.peer).map_err(Errno::from)?;
        let (server_port, lane_port) = (order.server().port(), port.address.port());
        let terms = Terms { server_port, lane_port, server_nonce: random::name_part(), client_nonce: 0 };
        Ok(Self { stage: Stage::Probing(port), voice, channel, terms, since: now, due: now, pause: FIRST_PAUSE })
    }

    pub fn fds(&self) -> [Fd; 2] {
        match &self.stage {
            Stage::Accepted { own, .. } => [self.channel.fd(), own.device().bell()],
            _ => [self.channel.fd(), self.voice.0.get()],
        }
    }

    pub fn deadline(&self) -> Instant {
        self.due.min(self.since + PATIENCE)
    }

    pub fn run(mut self, order: &Order) -> Step<Self> {
        let refused = |_| {
            order.link.note_refusal();
            Outcome::Retry
        };
        if !matches!(self.stage, Stage::Accepted { .. })
            && let Some((heard, _)) = self.voice.hear(order).map_err(refused)?
        {
            self = self.heed(heard)?;
        }
        while let Some(event) = self.channel.next() {
            self = self.handle(order, event)?;
        }
        // The end that has dialled must send first.
        if let Stage::Accepted { own, is_established: true, .. } = &self.stage
            && own.device().take_bell_event()
            && let Stage::Accepted { own, peer, since, .. } = self.stage
        {
            return Ok(Break(order.start_self_test(*own, peer, since)));
        }
        self.speak(order).map_err(refused)?;
        Ok(Continue(self))
    }

    fn heed(self, Datagram { word, terms }: Datagram) -> Result<Self, Outcome> {
        match (word, self.stage) {
            (Word::Answer, Stage::Probing(port)) if self.terms == (Terms { client_nonce: 0, ..terms }) => {
                let listener = port.identifier(&self.channel)?;
                listener.listen()?;
                Ok(Self { stage: Stage::Listening(port, listener), terms, ..self }.restarted())
            }
            (Word::Regret, _) if self.terms == terms => Err(Outcome::Retry),
            (_, stage) => Ok(Self { stage, ..self }),
        }
    }

    fn restarted(self) -> Self {
        Self { since: Instant::now(), due: Instant::default(), pause: 4 * FIRST_PAUSE, ..self }
    }

    fn speak(&mut self, order: &Order) -> Result<(), Errno> {
        let now = Instant::now();
        if now >= self.since + PATIENCE {
            return Err(Errno(libc::ETIMEDOUT));
        } else if now >= self.due {
            self.due = now + self.pause;
            self.pause *= 4;
            match self.stage {
                Stage::Probing(_) => self.voice.say(Word::Probe, self.terms, order.endpoints.peer)?,
                Stage::Listening(..) => self.voice.say(Word::Invitation, self.terms, order.endpoints.peer)?,
                // A client that has heard it has closed its port.
                Stage::Accepted { .. } => _ = self.voice.say(Word::Acceptance, self.terms, order.endpoints.peer),
            }
        }
        Ok(())
    }

    fn handle(mut self, order: &Order, event: CmEvent) -> Result<Self, Outcome> {
        match (&mut self.stage, event) {
            (Stage::Listening(..), CmEvent::Request(id, greeting)) => self.answer(order, id, &greeting),
            (Stage::Accepted { is_established, .. }, CmEvent::Established(_)) => {
                *is_established = true;
                Ok(self)
            }
            _ => Err(Outcome::Retry),
        }
    }

    fn answer(self, order: &Order, id: CmId, greeting: &Greeting) -> Result<Self, Outcome> {
        let caller = id.peer().filter(|caller| caller.ip() == order.endpoints.peer.ip());
        let Some((caller, peer)) = caller.zip(order.introduction_in(greeting)) else { return Ok(self) };
        let Stage::Listening(port, listener) = self.stage else { return Err(Outcome::Retry) };
        order.choose_class(&id)?;
        let (mut own, hello) = order.prepare(id)?;
        own.device_mut().activate_iwarp(number(self.terms.lane_port, caller.port()), port.socket);
        own.device().arm();
        let since = Instant::now();
        own.device().id()?.accept(own.device().queue_pair(), &hello)?;
        // Its events would be taken for the lane's.
        drop(listener);
        let peer = Introduction { number: number(caller.port(), self.terms.lane_port), ..peer };
        Ok(Self { stage: Stage::Accepted { own: Box::new(own), peer, since, is_established: false }, ..self }
            .restarted())
    }
}
