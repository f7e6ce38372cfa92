//! Large writes, straight from the sender's buffers to the receiver's.
//!
//! ```text
//! sender    Offer, Offer ->            RDMA write, Filled ->   ...   Withdraw, if any is left
//! receiver                  <- Target                 <- Target
//! ```
//!
//! The sender writes, so its memory is never open to the peer, and it can withdraw without asking. The receiver opens
//! a buffer through a memory window, which is void again before the program hears of the bytes.

mod cache;
mod costs;
mod receive;
mod send;

use std::sync::Arc;
use std::time::Duration;

use super::Rdma;
use crate::device::Device;
use crate::lane::{Lane, PeerOffers, Terms, WakeFor, Zcopy};
use crate::link::Link;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::{Result, poll};

pub(super) use cache::buffer_budget;

/// A transfer that has begun and takes this long means that the peer is stopped, or the link is dead.
const TRANSFER_LIMIT: Duration = Duration::from_secs(2);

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

impl<D: Device> Rdma<D> {
    /// Sleeps until `done`, which depends on the device or on a peer at work. Otherwise the lane stops.
    fn finish(&mut self, done: impl Fn(&mut Self) -> bool) {
        let (start, spin) = (Instant::now(), if self.is_near() { self.options.spin } else { Duration::ZERO });
        loop {
            let may_spin = Instant::now().since(start) < spin;
            if !may_spin {
                self.arm(WakeFor::default());
            }
            self.poll_completions();
            if done(self) {
                return;
            }
            if may_spin {
                continue;
            }
            let mut entries = [self.bell(), self.device.alarm()].map(|fd| poll::entry(fd, libc::POLLIN));
            let left = (start + TRANSFER_LIMIT).remaining();
            if !self.fault.is_empty() || poll::wait(&mut entries, Some(left)) == Ok(0) || entries[1].revents != 0 {
                return self.stop();
            }
            self.drain_bell();
        }
    }
}

impl<D: Device> Zcopy for Rdma<D> {
    fn is_worthwhile(&self, len: usize, terms: Terms) -> bool {
        self.may_offer(len, terms)
    }

    unsafe fn offer(&mut self, from: &Source, terms: Terms) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.add_offer(from, terms) }
    }

    fn offer_expiry(&mut self) -> Option<Instant> {
        self.expiry()
    }

    fn take_sent(&mut self) -> usize {
        self.take_confirmed()
    }

    fn withdraw(&mut self) -> usize {
        self.end_offers()
    }

    fn peer_offers(&self) -> PeerOffers {
        let incoming = &self.zcopy.incoming;
        PeerOffers { count: incoming.offers_seen, len: if self.fault.is_empty() { incoming.offered() } else { 0 } }
    }

    fn is_offered(&self) -> bool {
        self.can_open_target() && !self.zcopy.incoming.has_targets()
    }

    fn take(&mut self, into: &mut Sink, peek: bool) -> usize {
        // SAFETY: the targets are closed before this returns.
        if peek || !unsafe { self.add_targets(into) } {
            self.decline();
        }
        if !self.zcopy.incoming.has_targets() {
            return 0;
        }
        self.close_targets();
        let count = std::iter::from_fn(|| self.collect()).sum();
        into.advance(count);
        count
    }

    fn take_promise(&mut self) -> bool {
        let incoming = &mut self.zcopy.incoming;
        incoming.copy_due_after.take() == Some(self.arrived) || (!self.fault.is_empty() && incoming.drop_offers())
    }

    unsafe fn open_target(&mut self, into: &Sink) -> bool {
        // SAFETY: the caller's promise.
        self.can_open_target() && unsafe { self.add_overlapping_target(into) }
    }

    fn collect_target(&mut self) -> Option<usize> {
        self.collect()
    }

    fn close_targets(&mut self) {
        self.finish(Self::are_targets_closed);
    }

    fn cache_counts(&self) -> (u64, u64) {
        (self.zcopy.cache.hits, self.zcopy.cache.misses)
    }
}
