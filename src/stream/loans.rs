//! The program's own buffers, lent to the lane for zero copy: a sender's offers, and a receiver's targets.
//!
//! A loan outlives its lane, and a change of owner, until the call that made it has collected its count.

use std::collections::VecDeque;

use super::{Accounts, Session};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Offer {
    #[default]
    None,
    Open,
    /// It has ended with this many bytes sent, and its call has yet to hear.
    Over(usize),
}

#[derive(Default)]
pub struct Loans {
    pub(super) offer: Offer,
    /// Targets that the lane still has, and the counts of those before them.
    pub(super) open_targets: usize,
    pub(super) closed_targets: VecDeque<usize>,
    /// The count of received bytes at which poll has said readable for an offer alone.
    pub(super) promised_after: Option<u64>,
    /// The registration caches' hits and misses on earlier lanes.
    past_cache_counts: (u64, u64),
}

impl Loans {
    /// Whether some call has yet to collect a loan.
    pub fn are_open(&self) -> bool {
        self.offer != Offer::None || self.has_targets()
    }

    pub(super) fn has_targets(&self) -> bool {
        self.open_targets != 0 || !self.closed_targets.is_empty()
    }

    /// Whether poll has said readable for an offer, and no read has followed. The offer may have come to nothing since,
    /// but the socket stays readable: the sender copies the bytes next.
    #[inline]
    pub(super) fn has_promise(&self, accounts: &Accounts) -> bool {
        self.promised_after.is_some_and(|after| after == accounts.received.total())
    }

    pub(super) fn end_offer(&mut self, session: &mut Session, accounts: &mut Accounts) {
        if self.offer == Offer::Open {
            let sent = session.zcopy().map(|zcopy| zcopy.withdraw());
            self.offer = Offer::Over(accounts.count_offered(sent.unwrap_or_default()));
        }
    }

    /// Takes over the counts of the targets that the lane is done with.
    pub(super) fn gather_targets(&mut self, session: &mut Session, accounts: &mut Accounts) {
        while self.open_targets != 0
            && let Some(count) = session.zcopy().map_or(Some(0), |zcopy| zcopy.collect_target())
        {
            self.open_targets -= 1;
            accounts.received.zcopy += count as u64;
            self.closed_targets.push_back(count);
        }
    }

    /// How many buffers the stream's lanes have found registered already, and how many they have not.
    pub fn cache_counts(&self, session: &mut Session) -> (u64, u64) {
        let (hits, misses) = session.zcopy().map_or((0, 0), |zcopy| zcopy.cache_counts());
        (self.past_cache_counts.0 + hits, self.past_cache_counts.1 + misses)
    }

    /// Keeps what the program is owed from a lane that has been stopped.
    pub(super) fn settle(&mut self, session: &mut Session, accounts: &mut Accounts) {
        self.gather_targets(session, accounts);
        self.past_cache_counts = self.cache_counts(session);
        accounts.edges.arrivals += session.zcopy().map_or(0, |zcopy| zcopy.peer_offers().count);
    }
}
