//! A blocked sender's offer of its own buffer.

use super::{Fin, Kernel, Stream};
use crate::sys::buffers::Buffers;
use crate::sys::clock::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Offer {
    None,
    Open,
    /// It has ended with this many bytes sent, and its thread has yet to hear.
    Over(usize),
}

impl Stream {
    /// Offers the next piece of `from` for zero copy, if the lane can do that now.
    ///
    /// # Safety
    /// After `true`, the memory stays readable until [`Stream::withdraw`].
    pub unsafe fn offer(&mut self, kernel: &mut dyn Kernel, from: &Buffers) -> bool {
        let free = self.offer == Offer::None && self.fin == Fin::Open && self.on_fast_path().is_some();
        let zcopy = self.lane.as_mut().filter(|_| free).and_then(|lane| lane.zcopy());
        // SAFETY: the caller's promise; `end_offer` withdraws no later than `withdraw`.
        let opened = zcopy.is_some_and(|zcopy| unsafe { zcopy.offer(from) });
        if opened {
            self.offer = Offer::Open;
            self.start_watch(kernel);
        }
        opened
    }

    /// How long the open offer is worth waiting for, or `None` once it has run its course.
    pub fn offer_expiry(&mut self) -> Option<Instant> {
        self.on_fast_path().filter(|_| self.offer == Offer::Open)?;
        self.lane.as_mut()?.zcopy()?.offer_expiry()
    }

    /// Ends the offer, and returns how many of its bytes count as sent.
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
            let sent = self.lane.as_mut().and_then(|lane| lane.zcopy()).map_or(0, |zcopy| zcopy.withdraw());
            self.sent.zcopy += sent as u64;
            self.offer = Offer::Over(sent);
            self.revise();
        }
    }
}
