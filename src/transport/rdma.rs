//! The client listens with rdma_cm on its TCP socket's own address and port, and the server dials that.

use std::net::SocketAddr;
use std::sync::Arc;

use once_cell::race::OnceBool;
use rustix::process::Resource;

use super::{Endpoints, Order, Outcome, Rendezvous, Transport};
use crate::device::Device;
use crate::device::verbs::{self, CmEvent, CmId, EventChannel, Greeting, Verbs};
use crate::lane::rdma::{Introduction, Options, SENDS, Unconnected};
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::{Errno, net, process};
use crate::wire::Reason;
use crate::wire::rdma::{Hello, RECEIVES};

pub struct Rdma;

fn check_host() -> Result<(), Reason> {
    match verbs::load() {
        false => Err(Reason::NoRdmaLibrary),
        true if !verbs::has_devices() => Err(Reason::NoRdmaDevice),
        true => Ok(()),
    }
}

impl Transport for Rdma {
    fn is_for(&self, _: SocketAddr) -> Result<(), Reason> {
        Ok(())
    }

    /// Whether the route to `peer` starts at an address that an RDMA device has.
    fn could_reach(&self, peer: SocketAddr) -> Result<(), Reason> {
        check_host()?;
        let mut source = net::source_address(peer).ok_or(Reason::NoRdmaRoute)?;
        source.set_port(0);
        let is_bound = EventChannel::new().and_then(|channel| CmId::new(&channel)?.bind(source));
        if is_bound == Ok(true) { Ok(()) } else { Err(Reason::NoRdmaRoute) }
    }

    /// librdmacm's first call loads the devices' providers.
    fn load(&self) {
        static DONE: OnceBool = OnceBool::new();
        DONE.get_or_init(|| check_host().is_ok() && EventChannel::new().is_ok());
    }

    fn start(&self, order: &Order) -> Box<dyn Rendezvous> {
        Box::new(Meeting { order: order.clone(), stage: Stage::New, channel: None })
    }

    fn tidy(&self) {
        verbs::monitor::stop_if_unused();
    }
}

enum Stage {
    New,
    Listening(CmId),
    Accepted { own: Unconnected<Verbs>, peer: Introduction, since: Instant },
    Resolving(CmId),
    Dialled { own: Unconnected<Verbs>, since: Instant },
}

struct Meeting {
    order: Order,
    stage: Stage,
    channel: Option<Arc<EventChannel>>,
}

/// The next stage, or the end of the meeting, one way or the other.
type Step = Result<Stage, Outcome>;

impl From<Errno> for Outcome {
    fn from(error: Errno) -> Self {
        match error.0 {
            libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOSPC => Self::Failed(Reason::NoResources),
            libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENETUNREACH | libc::EAFNOSUPPORT => {
                Self::Failed(Reason::NoRdmaRoute)
            }
            libc::EACCES | libc::EPERM | libc::ENOENT | libc::EOPNOTSUPP => Self::Failed(Reason::NoRdmaDevice),
            _ => Self::Retry,
        }
    }
}

impl Meeting {
    fn begin(&mut self) -> Step {
        check_host().map_err(Outcome::Failed)?;
        let id = CmId::new(self.channel.insert(EventChannel::new()?))?;
        id.tune(self.order.type_of_service);
        let Endpoints { role, mut local, peer } = self.order.endpoints;
        if role == Role::Server {
            local.set_port(0);
        }
        if !id.bind(local)? {
            return Err(Outcome::Failed(Reason::NoRdmaRoute));
        }
        match role {
            Role::Client => Ok(id.listen().map(|()| Stage::Listening(id))?),
            Role::Server => Ok(id.resolve_address(peer).map(|()| Stage::Resolving(id))?),
        }
    }

    fn server(&self) -> SocketAddr {
        self.order.endpoints.in_order().1
    }

    fn options(&self) -> Options {
        let settings = &self.order.settings;
        let locked_memory = settings.locked_memory.unwrap_or_else(|| process::limit(Resource::Memlock) as usize / 2);
        Options {
            ring_size: settings.ring_size,
            locked_memory,
            spin: settings.spin,
            is_threshold_fixed: settings.zcopy_threshold.is_some(),
            smallest_target: 32 << 10,
            largest_piece: (locked_memory / 4).clamp(16 << 10, 2 << 20),
        }
    }

    fn prepare(&self, id: CmId) -> Result<(Unconnected<Verbs>, [u8; Hello::LEN]), Errno> {
        let own = Unconnected::new(Verbs::new(id, SENDS, RECEIVES)?, self.options())?;
        let Introduction { ring, capabilities, .. } = own.introduction();
        Ok((own, Hello { server_port: self.server().port(), ring, capabilities }.encode()))
    }

    /// `None` unless the greeting is from Sidelane, and is about this connection.
    fn introduction_in(&self, greeting: &Greeting) -> Option<Introduction> {
        let Hello { server_port, ring, capabilities } = Hello::decode(greeting.data.first_chunk()?)?;
        let introduction = Introduction { ring, queue_pair: greeting.queue_pair, capabilities };
        (server_port == self.server().port()).then_some(introduction)
    }

    fn conclude(&self, own: Unconnected<Verbs>, peer: Introduction, since: Instant) -> Step {
        Err(Outcome::Found(own.connect(peer, self.order.link.clone(), Instant::now().since(since))))
    }

    fn handle(&self, stage: Stage, event: CmEvent) -> Step {
        match (stage, event) {
            (Stage::Listening(listener), CmEvent::Request(id, greeting)) => {
                let is_from_peer = id.peer().is_some_and(|caller| caller.ip() == self.server().ip());
                let Some(peer) = self.introduction_in(&greeting).filter(|_| is_from_peer) else {
                    return Ok(Stage::Listening(listener));
                };
                let since = Instant::now();
                id.tune(self.order.type_of_service);
                let (own, hello) = self.prepare(id)?;
                own.device().activate()?;
                own.device().id().accept(own.device().number(), &hello)?;
                Ok(Stage::Accepted { own, peer, since })
            }
            (Stage::Accepted { own, peer, since }, CmEvent::Established) => self.conclude(own, peer, since),
            (Stage::Resolving(id), CmEvent::AddressResolved) => {
                Ok(id.resolve_route().map(|()| Stage::Resolving(id))?)
            }
            (Stage::Resolving(id), CmEvent::RouteResolved) => {
                let (own, hello) = self.prepare(id)?;
                let since = Instant::now();
                own.device().id().connect(own.device().number(), &hello)?;
                Ok(Stage::Dialled { own, since })
            }
            (Stage::Resolving(_), CmEvent::NoRoute) => Err(Outcome::Failed(Reason::NoRdmaRoute)),
            (Stage::Dialled { own, since }, CmEvent::Response(greeting)) => {
                let peer = self.introduction_in(&greeting).ok_or(Outcome::Retry)?;
                own.device().activate()?;
                own.device().id().establish()?;
                self.conclude(own, peer, since)
            }
            _ => Err(Outcome::Retry),
        }
    }

    fn run(&mut self) -> Step {
        let mut stage = match std::mem::replace(&mut self.stage, Stage::New) {
            Stage::New => self.begin()?,
            stage => stage,
        };
        while let Some(event) = self.channel.as_ref().and_then(EventChannel::next) {
            stage = self.handle(stage, event)?;
        }
        Ok(stage)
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

    fn fd(&self) -> Option<Fd> {
        self.channel.as_ref().map(|channel| channel.fd())
    }
}
