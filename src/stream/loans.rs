//! The program's own buffers, lent to the lane for zero copy: a sender's offers, and a receiver's targets.
//!
//! A loan outlives its lane, and a change of owner, until the call that made it has collected its count.

use std::collections::VecDeque;

use super::{Receiving, Stream};
use crate::lane::Zcopy;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Offer {
    #[default]
    None,
    Open,
    /// It has ended with this many bytes sent, and its call has yet to hear.
    Over(usize),
}

#[derive(Default)]
pub(super) struct Loans {
    pub offer: Offer,
    /// Targets that the lane still has, and the counts of those before them.
    pub open_targets: usize,
    pub closed_targets: VecDeque<usize>,
    /// The count of received bytes at which poll has said readable for an offer alone.
    pub promised_after: Option<u64>,
    /// The registration caches' hits and misses on earlier lanes.
    past_cache_counts: (u64, u64),
}

impl Loans {
    pub fn has_targets(&self) -> bool {
        self.open_targets != 0 || !self.closed_targets.is_empty()
    }
}

impl Stream {
    pub(super) fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        self.lane.as_mut()?.zcopy()
    }

    /// Whether some call has yet to collect a loan.
    pub fn has_loans(&self) -> bool {
        self.loans.offer != Offer::None || self.loans.has_targets()
    }

    /// Whether poll has said readable for an offer, and no read has followed. The offer may have come to nothing since,
    /// but poll stands by its word: the sender copies the bytes next.
    #[inline]
    pub(super) fn has_promise(&self) -> bool {
        self.loans.promised_after.is_some_and(|after| after == self.totals.received.total())
    }

    pub(super) fn end_offer(&mut self) {
        if self.loans.offer == Offer::Open {
            let sent = self.zcopy().map_or(0, |zcopy| zcopy.withdraw());
            self.totals.sent.zcopy += sent as u64;
            self.loans.offer = Offer::Over(sent);
            self.revise();
        }
    }

    /// Takes over the counts of the targets that the lane is done with.
    pub(super) fn gather_targets(&mut self) {
        while self.loans.open_targets != 0
            && let Some(count) = self.zcopy().map_or(Some(0), |zcopy| zcopy.collect_target())
        {
            self.loans.open_targets -= 1;
            self.totals.received.zcopy += count as u64;
            self.loans.closed_targets.push_back(count);
        }
    }

    /// How many of the unread bytes are only on offer. Their sender may yet take them back.
    pub fn offered(&mut self) -> usize {
        let is_on_lane = self.receiving == Receiving::Lane;
        self.zcopy().filter(|_| is_on_lane).map_or(0, |zcopy| zcopy.peer_offers().len)
    }

    /// How many buffers its lanes have found registered already, and how many they have not.
    pub fn cache_counts(&mut self) -> (u64, u64) {
        let (hits, misses) = self.zcopy().map_or((0, 0), |zcopy| zcopy.cache_counts());
        (self.loans.past_cache_counts.0 + hits, self.loans.past_cache_counts.1 + misses)
    }

    /// Keeps what the program is owed from a lane that is about to go.
    pub(super) fn settle_zcopy(&mut self) {
        self.gather_targets();
        self.loans.past_cache_counts = self.cache_counts();
        self.totals.edges.arrivals += self.zcopy().map_or(0, |zcopy| zcopy.peer_offers().count);
    }
}
