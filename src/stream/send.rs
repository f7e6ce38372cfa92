//! One try at a send: large pieces are offered for zero copy, and all else is copied.

#![allow(unsafe_code, reason = "lends the program's buffer to the lane")]

use super::loans::Offer;
use super::{Fin, Kernel, Progress, Sending, Stream, Wait};
use crate::durations::TRANSFER_LIMIT;
use crate::lane::{Caller, Terms, Zcopy};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result, fault};

/// From this size up a buffer goes by zero copy by default, and a copy is long enough to bear a system call.
pub const LARGE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct SendTerms {
    /// They matter only to the kernel.
    pub flags: i32,
    pub caller: Caller,
    /// The user's threshold, with which measured costs do not count. Zero turns zero copy off.
    pub zcopy_threshold: Option<usize>,
}

impl SendTerms {
    #[inline]
    pub fn smallest_offer(self) -> usize {
        self.zcopy_threshold.unwrap_or(LARGE)
    }

    fn for_lane(self) -> Terms {
        Terms { caller: self.caller, is_forced: self.zcopy_threshold.is_some() }
    }
}

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    /// The next piece may go either way.
    #[default]
    NewPiece,
    /// The next piece is copied as soon as there is room.
    Copying,
    /// The first `len` bytes are on offer. The lane last refused to take more while the offer had this expiry.
    Offering { len: usize, refused_at: Option<Instant> },
    /// They are withdrawn, and the device may still be reading some.
    Reclaiming { len: usize, until: Instant },
}

/// What one call, or one queue of asynchronous writes, keeps between its tries.
#[derive(Debug, Default)]
pub struct Sender {
    phase: Phase,
    has_offered: bool,
    is_cut_short: bool,
}

impl Sender {
    /// How many of the caller's next bytes are lent. While this is `Some`, the caller must go on trying.
    #[inline]
    pub fn lent(&self) -> Option<usize> {
        match self.phase {
            Phase::Offering { len, .. } | Phase::Reclaiming { len, .. } => Some(len),
            Phase::NewPiece | Phase::Copying => None,
        }
    }

    /// Ends the loan as soon as can be, and makes no other.
    pub fn cut_short(&mut self) {
        self.is_cut_short = true;
    }
}

/// The buffers of the writes that are waiting, in order. A call has one.
pub trait Writes<'a>: Iterator<Item = Source<'a>> + Clone {
    /// What is left of the first write that reaches beyond `count` bytes.
    fn beyond(&self, mut count: usize) -> Option<Source<'a>> {
        self.clone().find_map(|write| {
            let step = count.min(write.remaining());
            count -= step;
            (step < write.remaining()).then(|| write.after(step))
        })
    }
}

impl<'a, I: Iterator<Item = Source<'a>> + Clone> Writes<'a> for I {}

impl Stream {
    /// Sends what can be sent now. Without a wait in the result, the caller may try again at once.
    ///
    /// # Safety
    /// While [`Sender::lent`] says so, the buffers stay readable, and the next try gets what is left of them.
    #[inline]
    pub unsafe fn try_send<'a>(
        &mut self,
        kernel: &mut dyn Kernel,
        sender: &mut Sender,
        writes: impl Writes<'a>,
        terms: SendTerms,
    ) -> Result<Progress> {
        if sender.lent().is_none() {
            let Some(first) = writes.clone().next() else { return Ok(Progress::moved(0)) };
            let is_new = matches!(sender.phase, Phase::NewPiece) && !sender.is_cut_short;
            if !is_new || !self.may_offer(first.piece().len(), terms) {
                return self.copy(kernel, sender, first, terms);
            } else if terms.caller == Caller::NonBlocking && sender.has_offered {
                // A call that must not block waits for one piece, and leaves the rest to the next call.
                return Ok(Progress::waiting(Wait::Ready(Events::OUT)));
            }
            // SAFETY: the caller's promise.
            match unsafe { self.offer(kernel, &first, terms) } {
                0 => return self.copy(kernel, sender, first, terms),
                len => {
                    *sender = Sender { phase: Phase::Offering { len, refused_at: None }, has_offered: true, ..*sender }
                }
            }
        }
        // SAFETY: the caller's promise.
        match unsafe { self.attend_offer(kernel, sender, &writes, terms) } {
            Some(progress) => Ok(progress),
            None => self.reclaim(kernel, sender, &writes, terms),
        }
    }

    /// Whether `len` contiguous bytes may go by zero copy, as far as their size and the kind of lane go.
    #[inline]
    pub fn may_offer(&self, len: usize, terms: SendTerms) -> bool {
        (1..=len).contains(&terms.smallest_offer()) && self.totals.best.is_some_and(|kind| kind.has_zcopy)
    }

    /// Whether a buffer of `len` bytes would be offered now.
    pub fn would_offer(&mut self, len: usize, terms: SendTerms) -> bool {
        self.may_offer(len, terms)
            && self.sending_zcopy(Offer::None).is_some_and(|zcopy| zcopy.is_worthwhile(len, terms.for_lane()))
    }

    /// Zero copy, if the lane has it and can carry payload from this end now.
    fn sending_zcopy(&mut self, offer: Offer) -> Option<&mut dyn Zcopy> {
        self.refresh_live_lane().filter(|_| self.loans.offer == offer && self.fin == Fin::Open)?;
        self.zcopy()
    }

    /// Copies `from`, up to its next piece that could be offered.
    #[inline]
    fn copy(
        &mut self,
        kernel: &mut dyn Kernel,
        sender: &mut Sender,
        from: Source,
        terms: SendTerms,
    ) -> Result<Progress> {
        let mut next = if self.may_offer(from.remaining(), terms) {
            from.before_large_piece(terms.smallest_offer())
        } else {
            from
        };
        sender.phase = Phase::NewPiece;
        let _faults = (next.piece().len() >= LARGE && self.would_copy()).then(fault::Unblocked::begin);
        let room = Wait::Ready(Events::OUT);
        match self.send(kernel, &mut next, terms.flags) {
            Ok(count) => Ok(Progress { count, wait: (next.remaining() != 0 && !next.has_faulted()).then_some(room) }),
            Err(Errno::AGAIN) => {
                // A call may spin, and must not try to register its buffer at every turn.
                if terms.caller != Caller::Asynchronous {
                    sender.phase = Phase::Copying;
                }
                Ok(Progress::waiting(room))
            }
            Err(error) => Err(error),
        }
    }

    /// Whether a send would now be copied by the library, and not by the kernel.
    fn would_copy(&mut self) -> bool {
        match self.sending {
            Sending::Lane => self.lane.as_mut().is_some_and(|lane| lane.unconsumed().1 < lane.traits().capacity),
            Sending::Paused => false,
            _ => !self.is_plain(),
        }
    }

    /// Offers the next piece of `from`, and returns its length or zero.
    unsafe fn offer(&mut self, kernel: &mut dyn Kernel, from: &Source, terms: SendTerms) -> usize {
        let Some(zcopy) = self.sending_zcopy(Offer::None) else { return 0 };
        // SAFETY: the promise of `try_send`'s caller.
        let len = unsafe { zcopy.offer(from, terms.for_lane()) };
        if len != 0 {
            self.loans.offer = Offer::Open;
            self.start_link_check(kernel);
        }
        len
    }

    fn offer_expiry(&mut self) -> Option<Instant> {
        self.refresh_live_lane().filter(|_| self.loans.offer == Offer::Open)?;
        self.zcopy()?.offer_expiry()
    }

    /// Keeps as much on offer as the lane takes, so that the link does not wait between pieces. Gives `None` once the
    /// offer is withdrawn.
    unsafe fn attend_offer<'a>(
        &mut self,
        kernel: &mut dyn Kernel,
        sender: &mut Sender,
        writes: &impl Writes<'a>,
        terms: SendTerms,
    ) -> Option<Progress> {
        let Phase::Offering { len, refused_at } = &mut sender.phase else { return None };
        let may_grow = terms.caller != Caller::NonBlocking && !sender.is_cut_short;
        while may_grow
            && let Some(next) = writes.beyond(*len).filter(|next| self.may_offer(next.piece().len(), terms))
            && refused_at.is_none_or(|then| self.offer_expiry() != Some(then))
        {
            // SAFETY: the promise of `try_send`'s caller.
            let offer = |zcopy: &mut dyn Zcopy| unsafe { zcopy.offer(&next, terms.for_lane()) };
            let Some(more @ 1..) = self.sending_zcopy(Offer::Open).map(offer) else {
                *refused_at = self.offer_expiry();
                break;
            };
            *len += more;
            *refused_at = None;
        }
        let (expiry, now) = (self.offer_expiry(), kernel.now());
        let Some(expiry) = expiry.filter(|&expiry| expiry > now && !sender.is_cut_short) else {
            self.end_offer();
            sender.phase = Phase::Reclaiming { len: *len, until: now + TRANSFER_LIMIT };
            return None;
        };
        let count = self.zcopy().map_or(0, |zcopy| zcopy.take_sent());
        self.totals.sent.zcopy += count as u64;
        *len -= count;
        self.watch_backlog(kernel);
        Some(Progress { count, wait: Some(Wait::Offer(expiry)) })
    }

    /// Takes the buffers back once the device has let go of them, and copies what the peer did not take.
    fn reclaim<'a>(
        &mut self,
        kernel: &mut dyn Kernel,
        sender: &mut Sender,
        writes: &impl Writes<'a>,
        terms: SendTerms,
    ) -> Result<Progress> {
        let Phase::Reclaiming { len, until } = sender.phase else { return Ok(Progress::moved(0)) };
        if self.refresh_live_lane().is_none() || self.lane.as_ref().is_some_and(|lane| lane.is_backed_up()) {
            self.advance(kernel);
        }
        if self.zcopy().is_some_and(|zcopy| zcopy.is_reading_offers()) {
            if kernel.now() < until {
                return Ok(Progress::waiting(Wait::Transfer(Some(until))));
            }
            self.handle_lane_down(kernel);
        }
        let count = if let Offer::Over(count) = std::mem::take(&mut self.loans.offer) { count } else { 0 };
        sender.phase = Phase::NewPiece;
        self.revise();
        // The receiver has seen the rest on offer, and counts on it.
        let Some(rest) = writes.beyond(count).filter(|_| count != len && !self.is_closing()) else {
            return Ok(Progress::moved(count));
        };
        match self.copy(kernel, sender, rest, terms) {
            Ok(copied) => Ok(Progress { count: count + copied.count, ..copied }),
            Err(error) if count == 0 => Err(error),
            Err(error) => {
                self.keep_error(error);
                Ok(Progress::moved(count))
            }
        }
    }
}
