//! Keeps a lane's memory for the next connection between the same two processes. Making and freeing that memory costs
//! several times what the rest of a switch does.
//!
//! ```text
//! lease   in use --each end is done--> free --the client writes its port--> offered --the server has accepted that--+
//!           ^                                                                                                       |
//!           +-------------------------------- sent <--the server has sent a new bell-- taken <----------------------+
//! ```
//!
//! A client does not know which process accepts its connection, so it makes an offer to each that it has a spare with.
//! Neither end waits for the other. The offer proves nothing: the seals do that, as on a new lane.
//!
//! The client clears the header before an offer, and each connection has a bell of its own. Old payload stays in the
//! rings, where only the two processes that have exchanged it can see it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use smallvec::SmallVec;

use super::{Memory, Shm};
use crate::durations;
use crate::sys::clock::Instant;
use crate::sys::lock::{Lock, Rank};
use crate::sys::private::PrivateFd;
use crate::sys::thread::Section;
use crate::sys::{net, rights};
use crate::wire::shm::lease;

/// Each takes a descriptor, and keeps as much memory as its connections have touched.
const MOST_CHANNELS: u32 = 32;

/// A client's address, and the address and port of its server.
pub type Service = (IpAddr, SocketAddr);

// None of these guards other memory.
static CHANNELS: AtomicU32 = AtomicU32::new(0);
/// Lanes that were made before this are not kept.
static CLEARED_AT: AtomicU64 = AtomicU64::new(0);
/// When the oldest spare expires, or zero if there is none.
static NEXT_EXPIRY: AtomicU64 = AtomicU64::new(0);

pub(crate) static SPARES: Lock<Spares> = Lock::new(Rank::Spares, Spares(Vec::new()));

/// The socket by which the server sends each new bell. Only a lane that has one is kept.
pub struct Channel {
    socket: PrivateFd,
    service: Service,
    made_at: Instant,
}

impl Channel {
    pub fn is_available() -> bool {
        CHANNELS.load(Relaxed) < MOST_CHANNELS
    }

    pub fn new(socket: PrivateFd, service: Service) -> Self {
        CHANNELS.fetch_add(1, Relaxed);
        Self { socket, service, made_at: Instant::now() }
    }

    fn expiry(&self) -> Instant {
        self.made_at + durations::SPARE_LANE_LIFE
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        CHANNELS.fetch_sub(1, Relaxed);
    }
}

struct Spare {
    memory: Memory,
    channel: Channel,
}

impl Spare {
    fn lease(&self) -> &AtomicU64 {
        &self.memory.header().lease.0
    }

    fn is_for(&self, side: usize, service: Service) -> bool {
        self.memory.ends.side == side && self.channel.service == service
    }

    fn into_lane(self, bell: PrivateFd) -> Shm {
        Shm::on(self.memory, bell, Some(self.channel))
    }

    /// Puts it among the spares, unless it is too old.
    fn keep(self) {
        let channel = &self.channel;
        if channel.made_at.0 > CLEARED_AT.load(Relaxed) && Instant::now() < channel.expiry() {
            with_spares(|spares| spares.push(self));
        }
    }
}

pub(crate) struct Spares(Vec<Spare>);

impl Spares {
    /// A forked child has none of the mappings, and its copies of the descriptors are closed already.
    pub(crate) fn reset_in_child(&mut self) {
        std::mem::forget(std::mem::take(&mut self.0));
        CHANNELS.store(0, Relaxed);
        NEXT_EXPIRY.store(0, Relaxed);
    }
}

fn with_spares<T>(work: impl FnOnce(&mut Vec<Spare>) -> T) -> T {
    let _section = Section::enter();
    let spares = &mut SPARES.lock().0;
    let outcome = work(spares);
    NEXT_EXPIRY.store(spares.iter().map(|spare| spare.channel.expiry().0).min().unwrap_or(0), Relaxed);
    outcome
}

/// This end is done with a lane, and touches its memory no more until the next connection.
pub(super) fn keep(memory: Memory, channel: Channel) {
    // A leftover may still lie in a ring.
    if Arc::strong_count(&memory.mapping) == 1 {
        let done = lease::done(memory.ends.side);
        let spare = Spare { memory, channel };
        // Pairs with the load in `Offers::make`, after which the client clears the header.
        spare.lease().fetch_or(done, Release);
        spare.keep();
    }
}

/// When to call [`expire`].
pub fn next_expiry() -> Option<Instant> {
    Some(Instant(NEXT_EXPIRY.load(Relaxed))).filter(|time| time.0 != 0)
}

pub fn expire(now: Instant) {
    if next_expiry().is_some_and(|time| time <= now) {
        with_spares(|spares| spares.retain(|spare| now < spare.channel.expiry()));
    }
}

/// Frees the spares, and keeps none of the lanes that exist. Returns whether there were any spares.
pub fn clear() -> bool {
    CLEARED_AT.store(Instant::now().0, Relaxed);
    next_expiry().is_some() && with_spares(|spares| !std::mem::take(spares).is_empty())
}

/// Whether a client of this server may make an offer.
pub fn may_be_offered(service: Service) -> bool {
    next_expiry().is_some() && with_spares(|spares| spares.iter().any(|spare| spare.is_for(Shm::SERVER, service)))
}

/// Gives a server the lane that its client on this port has offered.
pub fn take_offer(service: Service, client_port: u16) -> Option<Shm> {
    let offer = lease::offer(client_port);
    // Pairs with the store in `Offers::make`: the header has been cleared.
    let take = |spare: &Spare| spare.lease().compare_exchange(offer, lease::TAKEN, AcqRel, Relaxed).is_ok();
    let spare = with_spares(|spares| {
        let place = spares.iter().position(|spare| spare.is_for(Shm::SERVER, service) && take(spare))?;
        Some(spares.remove(place))
    })?;
    let [own, bell] = net::unix_pair().ok()?;
    let own = PrivateFd::duplicate(own.get()).ok()?;
    // This fails if the client has died, and the port may then be another's.
    rights::send(spare.channel.socket.get(), &[0], [bell.get()]).ok()?;
    spare.lease().fetch_or(lease::SENT, Release);
    Some(spare.into_lane(own))
}

/// The spares that a client has offered for one connection. Dropping this withdraws them.
pub struct Offers {
    spares: SmallVec<[Spare; 1]>,
    offer: u64,
}

impl Offers {
    /// `None` if no spare is free.
    pub fn make(service: Service, port: u16) -> Option<Box<Self>> {
        next_expiry()?;
        let mut chosen: SmallVec<[Spare; 1]> = SmallVec::new();
        with_spares(|spares| {
            for place in (0..spares.len()).rev() {
                let spare = &spares[place];
                if spare.is_for(Shm::CLIENT, service)
                    && lease::is_free(spare.lease().load(Acquire))
                    && chosen.iter().all(|other| other.memory.ends.peer != spare.memory.ends.peer)
                {
                    chosen.push(spares.remove(place));
                }
            }
        });
        let offer = lease::offer(port);
        for spare in &chosen {
            spare.memory.clear_sides();
            spare.lease().store(offer, Release);
        }
        (!chosen.is_empty()).then(|| Box::new(Self { spares: chosen, offer }))
    }

    /// The lane, once the server has taken one.
    pub fn accepted(&mut self) -> Option<Shm> {
        let place = self.spares.iter().position(|spare| spare.lease().load(Acquire) & lease::SENT != 0)?;
        let spare = self.spares.remove(place);
        let [bell] = rights::receive(spare.channel.socket.get(), &mut [0]).ok()??;
        Some(spare.into_lane(PrivateFd::duplicate(bell.get()).ok()?))
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        // One that has been taken meanwhile is freed, and its server then finds the bell hung up.
        for spare in self.spares.drain(..) {
            if spare.lease().compare_exchange(self.offer, lease::FREE, Relaxed, Relaxed).is_ok() {
                spare.keep();
            }
        }
    }
}
