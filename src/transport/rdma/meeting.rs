//! One try at an rdma lane, step by step.
//!
//! Most clients have no Sidelane, and a queue pair is dear. So unless the peer has lately answered, the server first
//! knocks: it dials with no queue pair, and reads from the rejection whether anyone listens.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::device::Device;
use crate::device::verbs::{self, CmEvent, CmId, EventChannel, Greeting, Port, Verbs};
use crate::lane::rdma::{Allowance, Introduction, Options, Parts, Shape, Unconnected};
use crate::rules::Role;
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::transport::{Endpoints, Order, Outcome, Rendezvous};
use crate::wire::Reason;
use crate::wire::rdma::Hello;

/// The number that multicast uses, and so no connected queue pair.
const NO_QUEUE_PAIR: u32 = 0xff_ffff;

enum Stage {
    New,
    Listening(CmId),
    Accepted { own: Unconnected<Verbs>, peer: Introduction, since: Instant },
    Resolving { id: CmId, knocks: bool },
    Knocking { _id: CmId },
    Dialled { own: Unconnected<Verbs>, port: Port, since: Instant },
}

pub(super) struct Meeting {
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

/// Both ends come to the same figure. If the peer gives none, both keep rdma_cm's.
fn common_mtu(own: Port, peers: u8) -> Option<u8> {
    (peers != 0).then(|| own.mtu.min(peers))
}

impl Meeting {
    pub fn new(order: Order) -> Self {
        Self { order, stage: Stage::New, channel: None }
    }

    fn begin(&mut self, knocks: bool) -> Step {
        let Endpoints { role, mut local, peer } = self.order.endpoints;
        if role == Role::Server {
            local.set_port(0);
        }
        let channel = self.channel.take().map_or_else(EventChannel::new, Ok)?;
        let id = verbs::bind(self.channel.insert(channel), local)?.ok_or(Outcome::Failed(Reason::NoRdmaRoute))?;
        if role == Role::Client {
            return Ok(id.listen().map(|()| Stage::Listening(id))?);
        } else if !knocks {
            self.choose_class(&id)?;
        }
        Ok(id.resolve_address(peer).map(|()| Stage::Resolving { id, knocks })?)
    }

    /// The program's own IP_TOS could take a RoCE card's packets out of their lossless class.
    fn choose_class(&self, id: &CmId) -> Result<(), Errno> {
        let Order { type_of_service, settings, stock, .. } = &self.order;
        if *type_of_service != 0 {
            let (device, port) = id.open_device()?;
            stock.keep_open(&device);
            if settings.tos.is_some() || !port.needs_own_class {
                id.set_type_of_service(*type_of_service);
            }
        }
        Ok(())
    }

    fn server(&self) -> SocketAddr {
        self.order.endpoints.in_order().1
    }

    /// Gives a spare or new parts, ready for `id`.
    fn find_parts(&self, id: &CmId, allowance: Allowance) -> Result<(Parts<Verbs>, Port), Errno> {
        let (Order { link, stock, settings, .. }, (device, port)) = (&self.order, id.open_device()?);
        stock.keep_open(&device);
        if let Some(mut spare) = stock.take(link, &device) {
            spare.device.initialise(id)?;
            spare.wipe();
            return Ok((spare, port));
        }
        let mut shape = Shape::next(settings.ring_size, allowance);
        if !shape.is_full(settings.ring_size) && stock.free_spares() {
            shape = Shape::next(settings.ring_size, allowance);
        }
        shape.fits(allowance).then_some(()).ok_or(Errno::NOMEM)?;
        let mut parts = Parts::new(Verbs::new(device, shape.queues)?, shape, allowance.bytes)?;
        parts.device.initialise(id)?;
        Ok((parts, port))
    }

    fn prepare(&self, id: CmId) -> Result<(Unconnected<Verbs>, Port, [u8; Hello::LEN]), Errno> {
        let Order { link, stock, settings, .. } = &self.order;
        let allowance = Allowance::new(settings.locked_memory);
        let (mut parts, port) = match self.find_parts(&id, allowance) {
            // What is kept may hold the memory that is lacking, or be of no use since a change that the hooks have missed.
            Err(Errno::NOMEM | Errno::MFILE) if stock.free_spares() => self.find_parts(&id, allowance),
            Err(error) if ![Errno::NOMEM, Errno::MFILE].contains(&error) && stock.clear() => {
                self.find_parts(&id, allowance)
            }
            found => found,
        }?;
        parts.device.attach(id)?;
        let options = Options {
            locked_memory: allowance.bytes,
            spin: settings.spin,
            is_threshold_fixed: settings.zcopy_threshold.is_some(),
            smallest_target: 32 << 10,
            largest_piece: (allowance.bytes / 4).clamp(16 << 10, 2 << 20),
        };
        let own = Unconnected::new(stock.lend(parts, link.clone()), options)?;
        let Introduction { ring, capabilities, .. } = own.introduction();
        Ok((own, port, Hello { server_port: self.server().port(), ring, capabilities, mtu: port.mtu }.encode()))
    }

    /// With the peer's MTU. `None` unless the greeting is from Sidelane, and is about this connection.
    fn introduction_in(&self, greeting: &Greeting) -> Option<(Introduction, u8)> {
        let Hello { server_port, ring, capabilities, mtu } = Hello::decode(greeting.data.first_chunk()?)?;
        let introduction = Introduction { ring, queue_pair: greeting.queue_pair, capabilities };
        (server_port == self.server().port()).then_some((introduction, mtu))
    }

    fn conclude(&self, own: Unconnected<Verbs>, peer: Introduction, since: Instant) -> Step {
        self.order.link.note_answer();
        own.device().note_connection();
        Err(Outcome::Found(own.connect(peer, self.order.link.clone(), Instant::now().since(since))))
    }

    fn answer(&self, listener: CmId, id: CmId, greeting: &Greeting) -> Step {
        let is_from_peer = id.peer().is_some_and(|caller| caller.ip() == self.server().ip());
        // A knock is rejected here too.
        let Some((peer, mtu)) = self.introduction_in(greeting).filter(|_| is_from_peer) else {
            return Ok(Stage::Listening(listener));
        };
        self.choose_class(&id)?;
        let (own, port, hello) = self.prepare(id)?;
        let since = Instant::now();
        own.device().activate(common_mtu(port, mtu))?;
        own.device().id()?.accept(own.device().number(), &hello)?;
        Ok(Stage::Accepted { own, peer, since })
    }

    fn handle(&mut self, stage: Stage, event: CmEvent) -> Step {
        match (stage, event) {
            (Stage::Listening(listener), CmEvent::Request(id, greeting)) => self.answer(listener, id, &greeting),
            (Stage::Accepted { own, peer, since }, CmEvent::Established) => self.conclude(own, peer, since),
            (Stage::Resolving { id, knocks }, CmEvent::AddressResolved) => {
                Ok(id.resolve_route().map(|()| Stage::Resolving { id, knocks })?)
            }
            (Stage::Resolving { id, knocks: true }, CmEvent::RouteResolved) => {
                Ok(id.connect(NO_QUEUE_PAIR, &[0]).map(|()| Stage::Knocking { _id: id })?)
            }
            (Stage::Resolving { id, knocks: false }, CmEvent::RouteResolved) => {
                let (own, port, hello) = self.prepare(id)?;
                let since = Instant::now();
                own.device().id()?.connect(own.device().number(), &hello)?;
                Ok(Stage::Dialled { own, port, since })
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
            (Stage::Dialled { own, port, since }, CmEvent::Response(greeting)) => {
                let (peer, mtu) = self.introduction_in(&greeting).ok_or(Outcome::Retry)?;
                own.device().activate(common_mtu(port, mtu))?;
                own.device().id()?.establish()?;
                self.conclude(own, peer, since)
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

    fn fds(&self) -> [Option<Fd>; 2] {
        [self.channel.as_ref().map(|channel| channel.fd()), None]
    }
}
