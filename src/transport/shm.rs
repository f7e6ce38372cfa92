//! The client listens on an abstract unix socket. The server dials it, and sends the memory file.

use std::net::SocketAddr;

use super::{Endpoints, Order, Outcome, Rendezvous, Transport};
use crate::lane::shm;
use crate::rules::Role;
use crate::sys::fd::Fd;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, memory_file, net};
use crate::wire::shm::{HEADER_LEN, rendezvous_name};
use crate::wire::{Reason, is_ring_size};

pub struct Shm;

impl Transport for Shm {
    fn is_for(&self, peer: SocketAddr) -> Result<(), Reason> {
        if net::is_local(peer) { Ok(()) } else { Err(Reason::RemotePeer) }
    }

    fn is_quick(&self, Endpoints { local, peer, .. }: &Endpoints) -> bool {
        peer.ip().is_loopback() || peer.ip() == local.ip()
    }

    fn start(&self, order: &Order) -> Result<Box<dyn Rendezvous>, Reason> {
        let (client, server) = order.endpoints.in_order();
        let name = rendezvous_name(client, server);
        let budget = order.settings.shared_memory;
        Ok(match order.endpoints.role {
            Role::Client => Box::new(Listener { name, budget, listener: None, caller: None }),
            Role::Server => Box::new(Dialler { name, budget, ring_size: order.settings.ring_size }),
        })
    }
}

/// Takes a step, unless the process has no room for the lane. Then the peer is spared making its end.
fn try_step(budget: usize, step: impl FnOnce() -> Result<Outcome, Errno>) -> Outcome {
    match if shm::has_room_for_lane(budget) { step() } else { Err(Errno::NOMEM) } {
        Ok(progress) => progress,
        Err(Errno(libc::ECONNREFUSED | libc::EADDRINUSE | libc::ECONNRESET | libc::EPIPE | libc::EAGAIN)) => {
            Outcome::Retry
        }
        Err(_) => Outcome::Failed(Reason::NoResources),
    }
}

struct Dialler {
    name: String,
    budget: usize,
    ring_size: usize,
}

impl Dialler {
    fn dial(&self) -> Result<Outcome, Errno> {
        let bell = net::dial(&self.name)?;
        let file = memory_file::sealed(HEADER_LEN + 2 * self.ring_size)?;
        net::send_descriptor(bell.get(), file.get())?;
        Ok(Outcome::Found(Box::new(shm::Shm::new(file.get(), self.ring_size, self.budget, 0, bell)?)))
    }
}

impl Rendezvous for Dialler {
    fn step(&mut self) -> Outcome {
        try_step(self.budget, || self.dial())
    }

    fn fd(&self) -> Option<Fd> {
        None
    }
}

struct Listener {
    name: String,
    budget: usize,
    listener: Option<PrivateFd>,
    caller: Option<PrivateFd>,
}

impl Listener {
    fn answer(&mut self) -> Result<Outcome, Errno> {
        let listener = match &self.listener {
            Some(listener) => listener,
            None => self.listener.insert(net::listen(&self.name, 1)?),
        };
        let caller = match self.caller.take().map_or_else(|| net::accept(listener.get()), Ok) {
            Err(Errno::AGAIN) => return Ok(Outcome::Waiting),
            caller => caller?,
        };
        let file = match net::receive_descriptor(caller.get()) {
            Err(Errno::AGAIN) => {
                self.caller = Some(caller);
                return Ok(Outcome::Waiting);
            }
            file => file?,
        };
        let sized = file.and_then(|file| {
            let ring_size = memory_file::sealed_size(file.get())?.checked_sub(HEADER_LEN)? / 2;
            is_ring_size(ring_size).then_some((file, ring_size))
        });
        Ok(match sized {
            Some((file, ring_size)) => {
                Outcome::Found(Box::new(shm::Shm::new(file.get(), ring_size, self.budget, 1, caller)?))
            }
            None => Outcome::Retry,
        })
    }
}

impl Rendezvous for Listener {
    fn step(&mut self) -> Outcome {
        try_step(self.budget, || self.answer())
    }

    fn fd(&self) -> Option<Fd> {
        self.caller.as_ref().or(self.listener.as_ref()).map(PrivateFd::get)
    }
}
