//! Within one network namespace, the client listens on an abstract unix socket, and the server dials it.

use std::net::SocketAddr;

use super::reply_socket::{self, REFUSED, ReplyReceiver, try_step};
use crate::lane::budget::shared_limit;
use crate::lane::shm::spare::Service;
use crate::rules::Role;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, net, rights};
use crate::transport::{Endpoints, Fds, LaneParams, Outcome, Rendezvous, Transport};
use crate::wire::Reason;
use crate::wire::shm::rendezvous_name;

pub struct Shm;

impl Transport for Shm {
    fn is_for(&self, peer: SocketAddr) -> Result<(), Reason> {
        if net::is_local(peer) { Ok(()) } else { Err(Reason::RemotePeer) }
    }

    fn is_quick(&self, Endpoints { local, peer, .. }: &Endpoints) -> bool {
        peer.ip().is_loopback() || peer.ip() == local.ip()
    }

    fn start(&self, params: &LaneParams) -> Result<Box<dyn Rendezvous>, Reason> {
        let (client, server) = params.endpoints.in_order();
        let name = rendezvous_name(client, server);
        let budget = shared_limit(params.settings.shared_memory);
        let service = params.endpoints.service();
        let ring_size = params.settings.ring_size;
        Ok(match params.endpoints.role {
            Role::Client => Box::new(Listener {
                name,
                budget,
                service: params.is_recurring.then_some(service),
                listener: None,
                caller: None,
            }),
            Role::Server => Box::new(Dialler { name, budget, service, ring_size, receiver: None }),
        })
    }
}

struct Dialler {
    name: String,
    budget: usize,
    service: Service,
    ring_size: usize,
    receiver: Option<ReplyReceiver>,
}

impl Dialler {
    /// Sends the ring size that it wants, with its reply socket.
    fn dial(&mut self) -> Result<Outcome> {
        let Some(receiver) = &self.receiver else {
            let control = net::dial(&self.name)?;
            self.receiver =
                Some(ReplyReceiver::send_reply_socket(control.get(), &(self.ring_size as u32).to_le_bytes())?);
            return Ok(Outcome::Waiting);
        };
        match receiver.receive_lane(self.budget, Some(self.service)) {
            Err(Errno::AGAIN) => Ok(Outcome::Waiting),
            collected => Ok(Outcome::Found(collected?.ok_or(REFUSED)?.lane)),
        }
    }
}

impl Rendezvous for Dialler {
    fn step(&mut self) -> Outcome {
        try_step(self.budget, || self.dial())
    }

    fn fds(&self) -> Fds {
        [self.receiver.as_ref().map(ReplyReceiver::fd), None, None]
    }
}

struct Listener {
    name: String,
    budget: usize,
    /// Set if the lane is to be kept afterwards.
    service: Option<Service>,
    listener: Option<PrivateFd>,
    caller: Option<PrivateFd>,
}

impl Listener {
    fn answer(&mut self) -> Result<Outcome> {
        let listener = match &self.listener {
            Some(listener) => listener,
            None => self.listener.insert(net::listen(&self.name, 1)?),
        };
        let control = match &self.caller {
            Some(caller) => caller,
            None => self.caller.insert(net::accept(listener.get())?),
        };
        let mut ring_size = [0; 4];
        let [passed] = rights::receive(control.get(), &mut ring_size)?.ok_or(REFUSED)?;
        let ring_size = u32::from_le_bytes(ring_size) as usize;
        let delivery = reply_socket::deliver(passed.get(), ring_size, self.budget, false, self.service)?;
        Ok(Outcome::Found(delivery.lane))
    }
}

impl Rendezvous for Listener {
    fn step(&mut self) -> Outcome {
        try_step(self.budget, || match self.answer() {
            Err(Errno::AGAIN) => Ok(Outcome::Waiting),
            outcome => outcome,
        })
    }

    fn fds(&self) -> Fds {
        [self.caller.as_ref().or(self.listener.as_ref()).map(PrivateFd::get), None, None]
    }
}
