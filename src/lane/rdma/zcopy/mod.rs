//! Large writes, straight from the sender's buffers to the receiver's.
//!
//! ```text
//! sender    Offer, Offer ->            RDMA write, Filled ->   ...   Withdraw, if any is left
//! receiver                  <- Target                 <- Target
//! ```
//!
//! The sender's memory is never open to the peer, and it can withdraw without asking. The receiver's is closed again
//! before the program hears of the bytes. On a card its target is a direct receive: the buffer is posted as a receive, so the
//! peer gets no key at all. Otherwise a memory window opens it, or a registration for the one call.

mod cache;
mod costs;
mod receive;
mod send;
mod tail;

use std::sync::Arc;
use std::time::Duration;

pub(super) use cache::buffer_budget;
pub(super) use send::{Destination, DirectReceive};

use super::Rdma;
use crate::device::Device;
use crate::lane::{PeerOffers, Sent, Terms, Zcopy};
use crate::link::Link;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;

pub(super) struct Transfers<D: Device> {
    // A window must go before the memory that it was bound to.
    pub incoming: receive::Incoming<D>,
    pub outgoing: send::Outgoing<D>,
    cache: cache::Cache<D>,
    pub costs: costs::Costs,
}

impl<D: Device> Transfers<D> {
    /// `setup` is how long connecting took, and `budget` what all of the process's lanes may pin.
    pub fn new(link: Arc<Link>, setup: Duration, budget: usize) -> Self {
        Self {
            incoming: receive::Incoming::new(),
            outgoing: send::Outgoing::new(),
            cache: cache::Cache::new(budget),
            costs: costs::Costs::new(link, setup),
        }
    }
}

#[allow(unsafe_code, reason = "passes on the loans of the program's buffers")]
impl<D: Device> Zcopy for Rdma<D> {
    fn is_worthwhile(&self, len: usize, terms: Terms) -> bool {
        self.may_offer(len, terms)
    }

    unsafe fn offer(&mut self, from: &Source, terms: Terms) -> usize {
        // SAFETY: the caller keeps the piece readable until it is counted as sent, or the device has let go of it.
        unsafe { self.add_offer(from, terms) }
    }

    fn offer_expiry(&mut self) -> Option<Instant> {
        self.expiry()
    }

    fn take_sent(&mut self) -> Sent {
        self.take_confirmed()
    }

    fn withdraw(&mut self) -> Sent {
        self.end_offers()
    }

    fn is_reading_offers(&mut self) -> bool {
        // Ordering is relaxed, so other bytes may go to the place of a dropped tail only once that has arrived.
        !self.confirm_fills() || !self.requests.is_done(self.zcopy.outgoing.tail.last_request)
    }

    fn peer_offers(&self) -> PeerOffers {
        let incoming = &self.zcopy.incoming;
        PeerOffers { count: incoming.offers_seen, len: if self.fault.is_empty() { incoming.offered() } else { 0 } }
    }

    fn is_offered(&self) -> bool {
        self.can_open_target() && self.zcopy.incoming.target_count() == 0
    }

    unsafe fn open_targets(&mut self, into: &Sink) -> usize {
        // SAFETY: the caller keeps each piece writable until its target is collected or the lane is dropped.
        if !unsafe { self.add_targets(into) } {
            self.decline_offers();
        }
        self.zcopy.incoming.target_count()
    }

    fn decline(&mut self) {
        self.decline_offers();
    }

    unsafe fn open_next_target(&mut self, into: &Sink) -> bool {
        // SAFETY: the caller keeps the piece writable until its target is collected or the lane is dropped.
        self.can_open_target() && unsafe { self.add_overlapping_target(into) }
    }

    fn collect_target(&mut self) -> Option<usize> {
        self.collect()
    }

    fn cache_counts(&self) -> (u64, u64) {
        (self.zcopy.cache.hits, self.zcopy.cache.misses)
    }
}
