//! Between network namespaces, the ends meet in a folder that both can reach.
//!
//! An entry there only suggests a peer. The server knocks at each that has its client's port, gets a lane, and then makes
//! a [`callback`]. It takes the lane only if the handshake had a stamp, and the voucher that comes by the callback is for
//! this very lane. The client cannot call back, since DNAT hides its server. So it is sure only once the server's seal has
//! come, and seals second.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::callback;
use super::drop_box::{self, Collector, Delivery, REFUSED, is_peers_doing, try_step};
use super::entries::{self, Entry};
use crate::config::{LaneChoice, Settings};
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::memo::Memo;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, net, rights};
use crate::transport::{Endpoints, Holder, Order, Outcome, Rendezvous, Transport};
use crate::wire::Reason;
use crate::wire::folder::{ENTRIES_PER_PORT, Knock, VOUCHER_TAKEN, Voucher, entry_name};

pub struct Folder;

impl Folder {
    /// The folder, if the process may use one and it is there.
    pub fn find(settings: &Settings) -> Option<&Path> {
        settings.shared_dir.path().filter(|path| settings.lane != LaneChoice::Rdma && path.is_dir())
    }

    /// Whether there was one within the last second. It is cheap enough to ask at each connect.
    pub fn is_likely(settings: &Settings) -> bool {
        static WAS_FOUND: Memo = Memo::new();
        WAS_FOUND.get(0, || Self::find(settings).is_some())
    }

    /// Whether the client of this server's connection may be waiting in the folder.
    pub fn may_have_client(order: &Order) -> bool {
        let Endpoints { role, peer, .. } = order.endpoints;
        role == Role::Server && Self::find(&order.settings).is_some_and(|path| entries::exist_for(path, peer.port()))
    }
}

impl Transport for Folder {
    fn is_for(&self, _: SocketAddr) -> Result<(), Reason> {
        Ok(())
    }

    fn start(&self, order: &Order) -> Result<Box<dyn Rendezvous>, Reason> {
        let folder = order.settings.shared_dir.path().ok_or(Reason::SharedDir)?.into();
        let (endpoints, budget) = (order.endpoints, order.settings.shared_memory);
        let place = Place { folder, endpoints, budget, holder: order.holder.clone(), trouble: None };
        Ok(match endpoints.role {
            Role::Client => Box::new(Client { place, entry: None, visit: None }),
            Role::Server => Box::new(Server { place, ring_size: order.settings.ring_size, next: 0, call: None }),
        })
    }
}

struct Place {
    folder: PathBuf,
    endpoints: Endpoints,
    budget: usize,
    holder: Option<Arc<dyn Holder>>,
    trouble: Option<Reason>,
}

impl Place {
    /// Tells the other end too, as a byte that no voucher and no lane has.
    fn refuse<T>(&mut self, line: Fd, reason: Reason) -> Result<T> {
        let _ = net::send(line, &[reason as u8]);
        self.trouble = Some(reason);
        Err(REFUSED)
    }

    /// The other end has sent `byte` where it could have gone on.
    fn note_refusal<T>(&mut self, byte: u8) -> Result<T> {
        let reason = Reason::from_code(byte)
            .filter(|reason| matches!(reason, Reason::Nat | Reason::NoCallback | Reason::Unstamped));
        self.trouble = reason.or(self.trouble);
        Err(REFUSED)
    }
}

fn voucher_for(delivery: &Delivery) -> Voucher {
    Voucher { drop_box: delivery.drop_box.into(), bell: delivery.bell.into() }
}

struct Server {
    place: Place,
    ring_size: usize,
    /// The number of the entry to try next.
    next: u8,
    call: Option<Call>,
}

enum Call {
    Knocked { line: PrivateFd, collector: Collector },
    CalledBack { delivery: Delivery, callback: PrivateFd, until: Instant },
}

impl Server {
    fn knock(&self, number: u8) -> Result<Call> {
        let client = self.place.endpoints.peer;
        let line = entries::dial(&self.place.folder.join(entry_name(client.port(), number))).or(Err(REFUSED))?;
        let knock = Knock { ring_size: (self.ring_size as u32).into(), client: client.into() };
        Ok(Call::Knocked { collector: Collector::send_box(line.get(), knock.as_bytes())?, line })
    }

    /// Gives EAGAIN while the call goes on.
    fn go_on(&mut self) -> Result<Delivery> {
        if let Some(Call::Knocked { line, collector }) = &self.call {
            let Some(delivery) = collector.collect(self.place.budget)? else {
                let mut byte = [0];
                let _ = net::receive(line.get(), &mut byte);
                return self.place.note_refusal(byte[0]);
            };
            // Whoever can answer on loopback is in this namespace, and could take the abstract name as well.
            let peer = self.place.endpoints.peer;
            if !peer.ip().is_loopback() && !self.place.holder.as_ref().is_some_and(|holder| holder.is_stamped()) {
                return self.place.refuse(delivery.lane.bell(), Reason::Unstamped);
            }
            let Ok(callback) = callback::call(self.place.endpoints.local, self.place.endpoints.peer) else {
                return self.place.refuse(delivery.lane.bell(), Reason::NoCallback);
            };
            self.call = Some(Call::CalledBack { delivery, callback, until: Instant::now() + callback::PATIENCE });
        }
        let mut voucher = Voucher::default();
        let Some(Call::CalledBack { delivery, callback, until }) = &self.call else { return Err(REFUSED) };
        match net::receive(callback.get(), voucher.as_mut_bytes()) {
            Err(Errno::AGAIN) if Instant::now() < *until => return Err(Errno::AGAIN),
            Ok(_) if voucher == voucher_for(delivery) => net::send(delivery.lane.bell(), &[VOUCHER_TAKEN])?,
            // The entry is that of another client with the same address, or of nobody's.
            Ok(_) | Err(REFUSED) => return Err(REFUSED),
            Err(_) => return self.place.refuse(delivery.lane.bell(), Reason::NoCallback),
        };
        let Some(Call::CalledBack { delivery, .. }) = self.call.take() else { return Err(REFUSED) };
        Ok(delivery)
    }

    fn try_entries(&mut self) -> Result<Outcome> {
        loop {
            match self.go_on() {
                Ok(delivery) => return Ok(Outcome::Found(delivery.lane)),
                Err(Errno::AGAIN) => return Ok(Outcome::Waiting),
                Err(error) if !is_peers_doing(error) || self.next == ENTRIES_PER_PORT => return Err(error),
                Err(_) => {}
            }
            self.call = match self.knock(self.next) {
                Err(error) if !is_peers_doing(error) => return Err(error),
                call => call.ok(),
            };
            self.next += 1;
        }
    }
}

impl Rendezvous for Server {
    fn step(&mut self) -> Outcome {
        try_step(self.place.budget, || self.try_entries())
    }

    fn fds(&self) -> [Option<Fd>; 2] {
        let awaited = self.call.as_ref().map(|call| match call {
            Call::Knocked { collector, .. } => collector.fd(),
            Call::CalledBack { callback, .. } => callback.get(),
        });
        [awaited, None]
    }

    fn deadline(&self) -> Option<Instant> {
        if let Some(Call::CalledBack { until, .. }) = self.call { Some(until) } else { None }
    }

    fn trouble(&self) -> Option<Reason> {
        self.place.trouble
    }
}

struct Client {
    place: Place,
    entry: Option<Entry>,
    visit: Option<Visit>,
}

/// A server that has come to the entry.
enum Visit {
    Accepted(PrivateFd),
    Served { delivery: Delivery, port: PrivateFd },
}

impl Client {
    fn serve(&mut self, line: Fd) -> Result<Visit> {
        let (mut knock, local) = (Knock::default(), self.place.endpoints.local);
        let [passed] = rights::receive(line, knock.as_mut_bytes())?.ok_or(REFUSED)?;
        if knock.client != local.into() {
            return self.place.refuse(line, Reason::Nat);
        }
        let Ok(port) = callback::open_port(local) else {
            return self.place.refuse(line, Reason::NoCallback);
        };
        let delivery = drop_box::deliver(passed.get(), knock.ring_size.get() as usize, self.place.budget, true)?;
        Ok(Visit::Served { delivery, port })
    }

    /// Gives EAGAIN while the visit goes on, or none has begun.
    fn go_on(&mut self, entry: Fd) -> Result<Delivery> {
        if self.visit.is_none() {
            self.visit = Some(Visit::Accepted(net::accept(entry)?));
        }
        if let Some(Visit::Accepted(line)) = &self.visit {
            self.visit = Some(self.serve(line.get())?);
        }
        let Some(Visit::Served { delivery, port }) = &self.visit else { return Err(REFUSED) };
        let _ = callback::answer(port.get(), voucher_for(delivery).as_bytes());
        let mut byte = [0];
        net::receive(delivery.lane.bell(), &mut byte)?;
        match self.visit.take() {
            Some(Visit::Served { delivery, .. }) if byte == [VOUCHER_TAKEN] => Ok(delivery),
            _ => self.place.note_refusal(byte[0]),
        }
    }

    fn receive_visitors(&mut self) -> Result<Outcome> {
        let entry = match &self.entry {
            Some(entry) => entry.fd(),
            None => match Entry::new(&self.place.folder, self.place.endpoints.local.port()) {
                Ok(entry) => self.entry.insert(entry).fd(),
                Err(error) if is_peers_doing(error) || error == Errno::MFILE => return Err(error),
                Err(_) => return Ok(Outcome::Failed(Reason::SharedDir)),
            },
        };
        match self.go_on(entry) {
            Ok(delivery) => return Ok(Outcome::Found(delivery.lane)),
            Err(Errno::AGAIN) => {}
            Err(error) if is_peers_doing(error) => self.visit = None,
            Err(error) => return Err(error),
        }
        Ok(Outcome::Waiting)
    }
}

impl Rendezvous for Client {
    fn step(&mut self) -> Outcome {
        try_step(self.place.budget, || self.receive_visitors())
    }

    fn fds(&self) -> [Option<Fd>; 2] {
        match &self.visit {
            None => [self.entry.as_ref().map(Entry::fd), None],
            Some(Visit::Accepted(line)) => [Some(line.get()), None],
            Some(Visit::Served { delivery, port }) => [Some(delivery.lane.bell()), Some(port.get())],
        }
    }

    fn trouble(&self) -> Option<Reason> {
        self.place.trouble
    }
}
