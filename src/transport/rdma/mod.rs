//! The client listens with rdma_cm on its TCP socket's own address and port, and the server dials that. iWARP shares its
//! ports with TCP, and has a rendezvous of its own.

mod iwarp;
mod meeting;
mod outfit;
mod stock;

use std::net::SocketAddr;

use meeting::Meeting;
pub use stock::Stock;

use super::{Order, Rendezvous, Transport};
use crate::device::verbs::{self, EventChannel};
use crate::sys::net;
use crate::wire::Reason;

pub struct Rdma;

fn check_host() -> Result<(), Reason> {
    match verbs::load() {
        false if !verbs::has_new_root() => Err(Reason::NoRdmaLibrary),
        true if verbs::has_devices() => Ok(()),
        _ => Err(Reason::NoRdmaDevice),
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
        let id = EventChannel::new().and_then(|channel| verbs::bind(&channel, source, verbs::PortSpace::Ib));
        id.ok().flatten().map(drop).ok_or(Reason::NoRdmaRoute)
    }

    fn load(&self) {
        verbs::load();
    }

    fn is_slow(&self) -> bool {
        true
    }

    fn start(&self, order: &Order) -> Result<Box<dyn Rendezvous>, Reason> {
        check_host().map(|()| Box::new(Meeting::new(order.clone())) as _)
    }

    fn tidy(&self) {
        verbs::monitor::stop_if_unused();
    }
}
