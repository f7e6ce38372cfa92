//! The client listens on an abstract unix socket. The server dials it, and sends the memory file.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::{Endpoints, Order, Progress, Rendezvous, Transport};
use crate::lane::shm;
use crate::rules::Role;
use crate::sys::address::Address;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, memory, net};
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

    fn start(&self, order: &Order) -> Box<dyn Rendezvous> {
        let (client, server) = order.endpoints.in_order();
        let name = Address::abstract_unix(rendezvous_name(client, server).as_bytes());
        match order.endpoints.role {
            Role::Client => Box::new(Listener { name, listener: None, caller: None }),
            Role::Server => Box::new(Dialler { name, ring_size: order.settings.ring_size }),
        }
    }
}

fn conclude(outcome: Result<Progress, Errno>) -> Progress {
    match outcome {
        Ok(progress) => progress,
        Err(Errno(libc::ECONNREFUSED | libc::EADDRINUSE | libc::ECONNRESET | libc::EPIPE | libc::EAGAIN)) => {
            Progress::Retry
        }
        Err(_) => Progress::Failed(Reason::NoResources),
    }
}

struct Dialler {
    name: Address,
    ring_size: usize,
}

impl Dialler {
    fn dial(&self) -> Result<Progress, Errno> {
        let bell = net::unix_socket(libc::SOCK_STREAM)?;
        net::connect(bell.get(), &self.name)?;
        let file = memory::sealed_file(HEADER_LEN + 2 * self.ring_size)?;
        net::send_descriptor(bell.get(), file.get())?;
        Ok(Progress::Found(Box::new(shm::Shm::new(file.get(), self.ring_size, 0, bell)?)))
    }
}

impl Rendezvous for Dialler {
    fn step(&mut self) -> Progress {
        conclude(self.dial())
    }

    fn fd(&self) -> Option<RawFd> {
        None
    }
}

struct Listener {
    name: Address,
    listener: Option<PrivateFd>,
    caller: Option<PrivateFd>,
}

impl Listener {
    fn answer(&mut self) -> Result<Progress, Errno> {
        let listener = match &self.listener {
            Some(listener) => listener,
            None => {
                let listener = net::unix_socket(libc::SOCK_STREAM)?;
                net::bind(listener.get(), &self.name)?;
                net::listen(listener.get(), 1)?;
                self.listener.insert(listener)
            }
        };
        let caller = match self.caller.take().map_or_else(|| net::accept(listener.get()), Ok) {
            Err(Errno::AGAIN) => return Ok(Progress::Waiting),
            caller => caller?,
        };
        let file = match net::receive_descriptor(caller.get()) {
            Err(Errno::AGAIN) => {
                self.caller = Some(caller);
                return Ok(Progress::Waiting);
            }
            file => file?,
        };
        let sized = file.and_then(|file| {
            let ring_size = memory::sealed_size(file.get())?.checked_sub(HEADER_LEN)? / 2;
            is_ring_size(ring_size).then_some((file, ring_size))
        });
        Ok(match sized {
            Some((file, ring_size)) => Progress::Found(Box::new(shm::Shm::new(file.get(), ring_size, 1, caller)?)),
            None => Progress::Retry,
        })
    }
}

impl Rendezvous for Listener {
    fn step(&mut self) -> Progress {
        conclude(self.answer())
    }

    fn fd(&self) -> Option<RawFd> {
        self.caller.as_ref().or(self.listener.as_ref()).map(PrivateFd::get)
    }
}
