//! The client listens with rdma_cm on its TCP socket's own address and port, and the server dials that.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use once_cell::race::OnceBool;

use super::{Rdma, Unconnected};
use crate::lane::{Endpoints, Progress, Rendezvous};
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::verbs::{self, CmEvent, CmId, EventChannel, Greeting};
use crate::sys::{Errno, net};
use crate::wire::Reason;
use crate::wire::rdma::{Hello, Remote};

#[derive(Clone, Copy)]
pub struct Options {
    pub ring_size: usize,
    /// The most that all of the process's lanes may pin.
    pub locked_memory: usize,
    pub tos: u8,
    pub spin: std::time::Duration,
    /// Whether the user has set the zcopy threshold, so that measured costs do not count.
    pub is_threshold_fixed: bool,
}

pub fn start(endpoints: &Endpoints, options: Options) -> Box<dyn Rendezvous> {
    Box::new(Meeting { endpoints: *endpoints, options, stage: Stage::New, channel: None })
}

fn check_host() -> Result<(), Reason> {
    match verbs::load() {
        false => Err(Reason::NoRdmaLibrary),
        true if !verbs::has_devices() => Err(Reason::NoRdmaDevice),
        true => Ok(()),
    }
}

/// Loads all that a lane will need. librdmacm's first call loads the devices' providers.
pub fn load_libraries() {
    static DONE: OnceBool = OnceBool::new();
    DONE.get_or_init(|| check_host().is_ok() && EventChannel::new().is_ok());
}

/// Whether the route to `peer` starts at an address that an RDMA device has.
pub fn could_reach(peer: SocketAddr) -> Result<(), Reason> {
    check_host()?;
    let mut source =
        net::source_address(peer).filter(|source| !source.ip().is_loopback()).ok_or(Reason::NoRdmaRoute)?;
    source.set_port(0);
    let is_bound = EventChannel::new().and_then(|channel| CmId::new(&channel)?.bind(source));
    if is_bound == Ok(true) { Ok(()) } else { Err(Reason::NoRdmaRoute) }
}

enum Stage {
    New,
    Listening(CmId),
    Accepted { own: Unconnected, id: CmId, peer_ring: Remote, peer_number: u32, since: Instant },
    Resolving(CmId),
    Dialled { own: Unconnected, id: CmId, since: Instant },
}

struct Meeting {
    endpoints: Endpoints,
    options: Options,
    stage: Stage,
    channel: Option<Arc<EventChannel>>,
}

/// Ends a meeting, one way or the other.
type Step = Result<Stage, Progress>;

impl From<Errno> for Progress {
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
        check_host().map_err(Progress::Failed)?;
        let id = CmId::new(self.channel.insert(EventChannel::new()?))?;
        id.tune(self.options.tos);
        let Endpoints { role, mut local, peer } = self.endpoints;
        if role == Role::Server {
            local.set_port(0);
        }
        if peer.ip().is_loopback() || !id.bind(local)? {
            return Err(Progress::Failed(Reason::NoRdmaRoute));
        }
        match role {
            Role::Client => Ok(id.listen().map(|()| Stage::Listening(id))?),
            Role::Server => Ok(id.resolve_address(peer).map(|()| Stage::Resolving(id))?),
        }
    }

    fn server(&self) -> SocketAddr {
        self.endpoints.in_order().1
    }

    fn prepare(&self, id: &CmId) -> Result<(Unconnected, [u8; Hello::LEN]), Errno> {
        let own = Unconnected::new(id, self.options.ring_size, self.options.locked_memory)?;
        let hello = Hello { server_port: self.server().port(), ring: own.memory.remote() };
        Ok((own, hello.encode()))
    }

    /// The peer's ring, if the greeting is from Sidelane and is about this connection.
    fn ring_in(&self, greeting: &Greeting) -> Option<Remote> {
        let hello = Hello::decode(greeting.data.first_chunk()?)?;
        (hello.server_port == self.server().port()).then_some(hello.ring)
    }

    fn handle(&self, stage: Stage, event: CmEvent) -> Step {
        let found = |id, own, peer_ring, peer_number, since: Instant| {
            Err(Progress::Found(Box::new(Rdma::new(
                id,
                own,
                peer_ring,
                peer_number,
                Instant::now().since(since),
                self.options,
            ))))
        };
        match (stage, event) {
            (Stage::Listening(listener), CmEvent::Request(id, greeting)) => {
                let from_peer = id.peer().is_some_and(|caller| caller.ip() == self.server().ip());
                let Some(peer_ring) = self.ring_in(&greeting).filter(|_| from_peer) else {
                    return Ok(Stage::Listening(listener));
                };
                let since = Instant::now();
                id.tune(self.options.tos);
                let (own, hello) = self.prepare(&id)?;
                own.pair.activate(&id)?;
                id.accept(own.pair.number(), &hello)?;
                Ok(Stage::Accepted { own, id, peer_ring, peer_number: greeting.queue_pair, since })
            }
            (Stage::Accepted { own, id, peer_ring, peer_number, since }, CmEvent::Established) => {
                found(id, own, peer_ring, peer_number, since)
            }
            (Stage::Resolving(id), CmEvent::AddressResolved) => {
                Ok(id.resolve_route().map(|()| Stage::Resolving(id))?)
            }
            (Stage::Resolving(id), CmEvent::RouteResolved) => {
                let (own, hello) = self.prepare(&id)?;
                let since = Instant::now();
                id.connect(own.pair.number(), &hello)?;
                Ok(Stage::Dialled { own, id, since })
            }
            (Stage::Resolving(_), CmEvent::NoRoute) => Err(Progress::Failed(Reason::NoRdmaRoute)),
            (Stage::Dialled { own, id, since }, CmEvent::Response(greeting)) => {
                let peer_ring = self.ring_in(&greeting).ok_or(Progress::Retry)?;
                own.pair.activate(&id)?;
                id.establish()?;
                found(id, own, peer_ring, greeting.queue_pair, since)
            }
            _ => Err(Progress::Retry),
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
    fn step(&mut self) -> Progress {
        match self.run() {
            Ok(stage) => {
                self.stage = stage;
                Progress::Waiting
            }
            Err(end) => end,
        }
    }

    fn fd(&self) -> Option<RawFd> {
        self.channel.as_ref().map(|channel| channel.fd())
    }
}
