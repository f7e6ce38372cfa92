//! The program's own buffers, lent to the lane for zero copy: a sender's offers, and an asynchronous reader's targets.

use super::{Fin, Kernel, Receiving, Sending, Stream};
use crate::lane::{Terms, Zcopy};
use crate::sys::Result;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Offer {
    None,
    Open,
    /// It has ended with this many bytes sent, and its owner has yet to hear.
    Over(usize),
}

impl Stream {
    fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        self.lane.as_mut()?.zcopy()
    }

    /// Zero copy, if the lane has it and can carry payload from this end now.
    fn sending_zcopy(&mut self, offer: Offer) -> Option<&mut dyn Zcopy> {
        self.on_fast_path().filter(|_| self.offer == offer && self.fin == Fin::Open)?;
        self.zcopy()
    }

    /// Whether a buffer of `len` bytes would be offered now.
    pub fn would_offer(&mut self, len: usize, terms: Terms) -> bool {
        self.sending_zcopy(Offer::None).is_some_and(|zcopy| zcopy.is_worthwhile(len, terms))
    }

    /// Offers the next piece of `from`, and returns its length. After any but zero, the caller owns the open offer.
    ///
    /// # Safety
    /// The piece stays readable until [`Stream::take_sent`] has counted it, or until [`Stream::withdraw`].
    pub unsafe fn offer(&mut self, kernel: &mut dyn Kernel, from: &Source, terms: Terms) -> Result<usize> {
        // SAFETY: the caller's promise; `end_offer` withdraws no later than `withdraw`.
        let len = self.sending_zcopy(Offer::None).map_or(Ok(0), |zcopy| unsafe { zcopy.offer(from, terms) })?;
        if len != 0 {
            self.offer = Offer::Open;
            self.start_watch(kernel);
        }
        Ok(len)
    }

    /// Adds a piece to the caller's open offer, so that the link does not wait between the two.
    ///
    /// # Safety
    /// As for [`Stream::offer`].
    pub unsafe fn extend_offer(&mut self, from: &Source, terms: Terms) -> usize {
        // SAFETY: the caller's promise.
        self.sending_zcopy(Offer::Open).and_then(|zcopy| unsafe { zcopy.offer(from, terms) }.ok()).unwrap_or(0)
    }

    /// How long the open offer is worth waiting for, or `None` once it has run its course.
    pub fn offer_expiry(&mut self) -> Option<Instant> {
        self.on_fast_path().filter(|_| self.offer == Offer::Open)?;
        self.zcopy()?.offer_expiry()
    }

    /// How many more bytes of the open offer the peer has.
    pub fn take_sent(&mut self) -> usize {
        let sent = self.sending_zcopy(Offer::Open).map_or(0, |zcopy| zcopy.take_sent());
        self.sent.zcopy += sent as u64;
        sent
    }

    /// Ends the offer, and returns how many more of its bytes count as sent.
    pub fn withdraw(&mut self, kernel: &mut dyn Kernel) -> usize {
        self.end_offer();
        let offer = std::mem::replace(&mut self.offer, Offer::None);
        self.revise();
        if self.on_fast_path().is_none() || self.lane.as_ref().is_some_and(|lane| lane.is_backed_up()) {
            self.advance(kernel);
        }
        if let Offer::Over(sent) = offer { sent } else { 0 }
    }

    pub(super) fn end_offer(&mut self) {
        if self.offer == Offer::Open {
            let sent = self.zcopy().map_or(0, |zcopy| zcopy.withdraw());
            self.sent.zcopy += sent as u64;
            self.offer = Offer::Over(sent);
            self.revise();
        }
    }

    /// Opens the next piece of `into` to the peer's offer. Nothing else may be received until it is collected.
    ///
    /// # Safety
    /// The piece stays writable until [`Stream::collect_target`] has given its count.
    pub unsafe fn open_target(&mut self, into: &Sink) -> bool {
        let zcopy = self.on_fast_path().filter(|_| self.closed_targets.is_empty()).and_then(|_| self.zcopy());
        // SAFETY: the caller's promise; a lane that is dropped has no access any more.
        let is_open = zcopy.is_some_and(|zcopy| unsafe { zcopy.open_target(into) });
        self.open_targets += usize::from(is_open);
        is_open
    }

    /// The bytes that the oldest target got, once that is settled. None at all means that the offer was withdrawn.
    pub fn collect_target(&mut self, kernel: &mut dyn Kernel) -> Option<usize> {
        if self.open_targets != 0 && self.on_fast_path().is_none() {
            self.advance(kernel);
        }
        self.gather_targets();
        self.closed_targets.pop_front()
    }

    /// Waits until every target can be collected.
    pub fn close_targets(&mut self) {
        if let Some(zcopy) = self.zcopy() {
            zcopy.close_targets();
        }
        self.revise();
    }

    fn gather_targets(&mut self) {
        while self.open_targets != 0
            && let Some(count) = self.zcopy().map_or(Some(0), |zcopy| zcopy.collect_target())
        {
            self.open_targets -= 1;
            self.received.zcopy += count as u64;
            self.closed_targets.push_back(count);
        }
    }

    /// How many of the unread bytes are only on offer. Their sender may yet take them back.
    pub fn offered(&mut self) -> usize {
        let is_on_lane = self.receiving == Receiving::Lane;
        self.zcopy().filter(|_| is_on_lane).map_or(0, |zcopy| zcopy.peer_offers().len)
    }

    /// If the next bytes of the stream are on offer, asks for them through the ring.
    pub fn decline_offer(&mut self) {
        let is_on_lane = self.receiving == Receiving::Lane;
        if let Some(zcopy) = self.zcopy().filter(|zcopy| is_on_lane && zcopy.is_offered()) {
            zcopy.take(&mut Sink::discard(0), true);
            self.revise();
        }
    }

    /// Whether a receive has found nothing since an offer came to nothing. It tells once.
    pub fn take_promise(&mut self) -> bool {
        self.promised_after.take() == Some(self.received.total())
            || self.zcopy().is_some_and(|zcopy| zcopy.take_promise())
    }

    /// How many buffers its lanes have found registered already, and how many they have not.
    pub fn cache_counts(&mut self) -> (u64, u64) {
        let (hits, misses) = self.zcopy().map_or((0, 0), |zcopy| zcopy.cache_counts());
        (self.past_cache_counts.0 + hits, self.past_cache_counts.1 + misses)
    }

    /// Keeps what the program is owed from a lane that is about to go.
    pub(super) fn settle_zcopy(&mut self) {
        self.gather_targets();
        self.past_cache_counts = self.cache_counts();
        self.edges.arrivals += self.zcopy().map_or(0, |zcopy| zcopy.peer_offers().count);
    }

    /// Whether a send would now be copied by the library, and not by the kernel.
    pub fn is_writable_by_copy(&mut self) -> bool {
        match self.sending {
            Sending::Lane => self.lane.as_mut().is_some_and(|lane| lane.unconsumed().1 < lane.traits().capacity),
            sending => sending != Sending::Tcp,
        }
    }
}
