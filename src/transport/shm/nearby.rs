//! Within one network namespace, the client listens on an abstract unix socket, and the server dials it.

use std::net::SocketAddr;

use super::drop_box::{self, Collector, REFUSED, try_step};
use crate::lane::shm::{self, Ends};
use crate::rules::Role;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events};
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, net, process, rights};
use crate::transport::{Endpoints, Order, Outcome, Rendezvous, Transport};
use crate::wire::Reason;
use crate::wire::shm::{DROP_BOX_FOLLOWS, rendezvous_name};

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
            Role::Server => Box::new(Dialler { name, budget, ring_size: order.settings.ring_size, call: None }),
        })
    }
}

/// The lane with a peer that knows no drop box.
fn lane_between_users(file: Fd, ring_size: usize, budget: usize, side: usize, line: PrivateFd) -> Result<Outcome> {
    let peer: libc::ucred = net::option(line.get(), libc::SOL_SOCKET, libc::SO_PEERCRED)?;
    let ends =
        Ends { side, identity: process::effective_uid().into(), peer_identity: peer.uid.into(), seals_second: false };
    Ok(Outcome::Found(Box::new(shm::Shm::new(file, ring_size, budget, ends, line)?)))
}

struct Dialler {
    name: String,
    budget: usize,
    ring_size: usize,
    call: Option<Call>,
}

struct Call {
    line: PrivateFd,
    file: PrivateFd,
    collector: Collector,
}

impl Dialler {
    fn dial(&mut self) -> Result<Outcome> {
        let Some(call) = self.call.take() else {
            let (line, file) = (net::dial(&self.name)?, drop_box::memory_for(self.ring_size)?);
            rights::send(line.get(), &[DROP_BOX_FOLLOWS], [file.get()])?;
            self.call = Some(Call { collector: Collector::send_box(line.get(), &[0])?, line, file });
            return Ok(Outcome::Waiting);
        };
        match call.collector.collect(self.budget) {
            Err(Errno::AGAIN) => {
                self.call = Some(call);
                Ok(Outcome::Waiting)
            }
            Err(error) => Err(error),
            Ok(Some(delivery)) => Ok(Outcome::Found(delivery.lane)),
            Ok(None) if !poll::now(call.line.get(), Events::RDHUP).is_empty() => Err(REFUSED),
            // The listener has taken the box for a ring of its bell.
            Ok(None) => lane_between_users(call.file.get(), self.ring_size, self.budget, 0, call.line),
        }
    }
}

impl Rendezvous for Dialler {
    fn step(&mut self) -> Outcome {
        try_step(self.budget, || self.dial())
    }

    fn fds(&self) -> [Option<Fd>; 2] {
        [self.call.as_ref().map(|call| call.collector.fd()), None]
    }
}

struct Listener {
    name: String,
    budget: usize,
    listener: Option<PrivateFd>,
    /// With the ring size that it wants, once that is known.
    caller: Option<(PrivateFd, Option<usize>)>,
}

impl Listener {
    fn answer(&mut self) -> Result<Outcome> {
        let listener = match &self.listener {
            Some(listener) => listener,
            None => self.listener.insert(net::listen(&self.name, 1)?),
        };
        let (line, ring_size) = match &mut self.caller {
            Some(caller) => caller,
            None => self.caller.insert((net::accept(listener.get())?, None)),
        };
        loop {
            let mut byte = [0];
            let [passed] = rights::receive(line.get(), &mut byte)?.ok_or(REFUSED)?;
            if let Some(ring_size) = *ring_size {
                let delivery = drop_box::deliver(passed.get(), ring_size, self.budget, false);
                // The line ends before the box, or the dialler would take this end for one that knows no box.
                self.caller = None;
                return Ok(Outcome::Found(delivery?.lane));
            }
            let size = *ring_size.insert(drop_box::ring_size_of(passed.get())?);
            if byte != [DROP_BOX_FOLLOWS] {
                let (line, _) = self.caller.take().ok_or(REFUSED)?;
                return lane_between_users(passed.get(), size, self.budget, 1, line);
            }
        }
    }
}

impl Rendezvous for Listener {
    fn step(&mut self) -> Outcome {
        try_step(self.budget, || match self.answer() {
            Err(Errno::AGAIN) => Ok(Outcome::Waiting),
            outcome => outcome,
        })
    }

    fn fds(&self) -> [Option<Fd>; 2] {
        [self.caller.as_ref().map(|caller| &caller.0).or(self.listener.as_ref()).map(PrivateFd::get), None]
    }
}
