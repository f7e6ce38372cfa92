//! One try at a send: large pieces are offered for zero copy, and all else is copied.

#![allow(unsafe_code, reason = "lends the program's buffer to the lane")]

use super::loans::Offer;
use super::{Attempt, Fin, Kernel, Sending, Stop, Stream, Wait};
use crate::durations;
use crate::lane::{Caller, Terms, Zcopy};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::sys::fault;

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

    /// Whether `len` contiguous bytes may go by zero copy, as far as their size and the kind of lane go.
    #[inline]
    pub fn may_offer(self, stream: &Stream, len: usize) -> bool {
        (1..=len).contains(&self.smallest_offer()) && stream.accounts.best_lane().is_some_and(|kind| kind.has_zcopy)
    }

    /// Whether a buffer of `len` bytes would be offered now.
    pub fn would_offer(self, stream: &mut Stream, len: usize) -> bool {
        self.may_offer(stream, len)
            && usable_zcopy(stream, Offer::None).is_some_and(|zcopy| zcopy.is_worthwhile(len, self.for_lane()))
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
    /// What the present try has sent.
    sent: usize,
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

/// Zero copy, if the lane has it and can carry payload from this end now.
fn usable_zcopy(stream: &mut Stream, offer: Offer) -> Option<&mut dyn Zcopy> {
    stream.output.refresh_lane(&mut stream.session)?;
    stream.session.zcopy().filter(|_| stream.loans.offer == offer && stream.output.fin == Fin::Open)
}

fn offer_expiry(stream: &mut Stream) -> Option<Instant> {
    stream.output.refresh_lane(&mut stream.session).filter(|_| stream.loans.offer == Offer::Open)?;
    stream.session.zcopy()?.offer_expiry()
}

/// Whether a send would now be copied by the library, and not by the kernel.
fn would_copy(stream: &mut Stream) -> bool {
    match stream.output.path {
        Sending::Lane => stream.session.lane.as_mut().is_some_and(|lane| lane.unconsumed().1 < lane.traits().capacity),
        Sending::Paused => false,
        _ => !stream.is_on_tcp(),
    }
}

impl Sender {
    /// Sends what can be sent now, and gives its count. After `Ok`, the caller may go on with the rest at once. An error
    /// comes with no bytes.
    ///
    /// # Safety
    /// While [`Sender::lent`] says so, the buffers stay readable, and the next try gets what is left of them.
    #[inline]
    pub unsafe fn try_send<'a>(
        &mut self,
        stream: &mut Stream,
        kernel: &mut dyn Kernel,
        writes: impl Writes<'a>,
        terms: SendTerms,
    ) -> (usize, Attempt<()>) {
        let outcome = match writes.clone().next() {
            // SAFETY: the buffers stay readable while `lent` counts them, and it counts each piece that is offered.
            _ if self.lent().is_some() => unsafe { self.attend_offer(stream, kernel, &writes, terms) },
            None => Ok(()),
            Some(first) if !self.may_offer(stream, &first, terms) => self.copy(stream, kernel, first, terms),
            // A call that must not block waits for one piece, and leaves the rest to the next call.
            Some(_) if terms.caller == Caller::NonBlocking && self.has_offered => Err(Stop::NO_ROOM),
            // SAFETY: `first` is the start of `writes`, which stay readable while `lent` counts them.
            Some(first) => unsafe { self.offer(stream, kernel, first, &writes, terms) },
        };
        (std::mem::take(&mut self.sent), outcome)
    }

    #[inline]
    fn may_offer(&self, stream: &Stream, from: &Source, terms: SendTerms) -> bool {
        matches!(self.phase, Phase::NewPiece) && !self.is_cut_short && terms.may_offer(stream, from.piece().len())
    }

    /// Copies `from`, up to its next piece that could be offered.
    #[inline]
    fn copy(&mut self, stream: &mut Stream, kernel: &mut dyn Kernel, from: Source, terms: SendTerms) -> Attempt<()> {
        let mut next = if terms.may_offer(stream, from.remaining()) {
            from.before_large_piece(terms.smallest_offer())
        } else {
            from
        };
        let _faults = (next.piece().len() >= LARGE && would_copy(stream)).then(fault::Unblocked::begin);
        let sent = stream.send(kernel, &mut next, terms.flags);
        // A call may spin, and must not try to register its buffer at every turn.
        let is_refused = sent == Err(Stop::NO_ROOM) && terms.caller != Caller::Asynchronous;
        self.phase = if is_refused { Phase::Copying } else { Phase::NewPiece };
        self.sent += sent?;
        if next.remaining() != 0 && !next.has_faulted() { Err(Stop::NO_ROOM) } else { Ok(()) }
    }

    /// Offers the next piece of `first`, or copies it if the lane does not take it.
    ///
    /// # Safety
    /// As for [`Sender::try_send`]. `first` is the first of `writes`.
    unsafe fn offer<'a>(
        &mut self,
        stream: &mut Stream,
        kernel: &mut dyn Kernel,
        first: Source,
        writes: &impl Writes<'a>,
        terms: SendTerms,
    ) -> Attempt<()> {
        // SAFETY: `lent` counts the piece from here until the lane has let go of it.
        let offer = |zcopy: &mut dyn Zcopy| unsafe { zcopy.offer(&first, terms.for_lane()) };
        let Some(len @ 1..) = usable_zcopy(stream, Offer::None).map(offer) else {
            return self.copy(stream, kernel, first, terms);
        };
        stream.loans.offer = Offer::Open;
        stream.watch_link(kernel);
        self.phase = Phase::Offering { len, refused_at: None };
        self.has_offered = true;
        // SAFETY: `writes` stay readable while `lent` counts them.
        unsafe { self.attend_offer(stream, kernel, writes, terms) }
    }

    /// Keeps as much on offer as the lane takes, so that the link does not wait between pieces.
    ///
    /// # Safety
    /// As for [`Sender::try_send`].
    unsafe fn attend_offer<'a>(
        &mut self,
        stream: &mut Stream,
        kernel: &mut dyn Kernel,
        writes: &impl Writes<'a>,
        terms: SendTerms,
    ) -> Attempt<()> {
        let Phase::Offering { len, refused_at } = &mut self.phase else {
            return self.reclaim(stream, kernel, writes, terms);
        };
        let may_grow = terms.caller != Caller::NonBlocking && !self.is_cut_short;
        while may_grow
            && let Some(next) = writes.beyond(*len).filter(|next| terms.may_offer(stream, next.piece().len()))
            && refused_at.is_none_or(|then| offer_expiry(stream) != Some(then))
        {
            // SAFETY: `lent` counts the piece from here until the lane has let go of it.
            let offer = |zcopy: &mut dyn Zcopy| unsafe { zcopy.offer(&next, terms.for_lane()) };
            let Some(more @ 1..) = usable_zcopy(stream, Offer::Open).map(offer) else {
                *refused_at = offer_expiry(stream);
                break;
            };
            *len += more;
            *refused_at = None;
        }
        let expiry = offer_expiry(stream);
        let now = kernel.now();
        let Some(expiry) = expiry.filter(|&expiry| expiry > now && !self.is_cut_short) else {
            stream.loans.end_offer(&mut stream.session, &mut stream.accounts);
            self.phase = Phase::Reclaiming { len: *len, until: now + durations::TRANSFER_LIMIT };
            return self.reclaim(stream, kernel, writes, terms);
        };
        let sent = stream.session.zcopy().map(|zcopy| zcopy.take_sent());
        self.sent = stream.accounts.count_offered(sent.unwrap_or_default());
        *len -= self.sent;
        stream.watch_backlog(kernel);
        Err(Wait::Offer(expiry).into())
    }

    /// Takes the buffers back once the device has let go of them, and copies what the peer did not take.
    fn reclaim<'a>(
        &mut self,
        stream: &mut Stream,
        kernel: &mut dyn Kernel,
        writes: &impl Writes<'a>,
        terms: SendTerms,
    ) -> Attempt<()> {
        let Phase::Reclaiming { len, until } = self.phase else { return Ok(()) };
        let is_sound = stream.output.refresh_lane(&mut stream.session).is_some();
        if !is_sound || stream.session.lane.as_ref().is_some_and(|lane| lane.is_backed_up()) {
            stream.advance(kernel);
        }
        if stream.session.zcopy().is_some_and(|zcopy| zcopy.is_reading_offers()) {
            if kernel.now() < until {
                return Err(Wait::Transfer(Some(until)).into());
            }
            stream.handle_lane_down(kernel);
        }
        let count = if let Offer::Over(count) = std::mem::take(&mut stream.loans.offer) { count } else { 0 };
        self.sent = count;
        self.phase = Phase::NewPiece;
        if is_sound {
            // The last bytes may have gone through the ring.
            stream.watch_link(kernel);
        }
        // The receiver has seen the rest on offer, and counts on it.
        let Some(rest) = writes.beyond(count).filter(|_| count != len && !stream.ending.is_closing()) else {
            return Ok(());
        };
        match self.copy(stream, kernel, rest, terms) {
            Err(Stop::Error(error)) if count != 0 => {
                stream.tcp.keep_error(error);
                Ok(())
            }
            outcome => outcome,
        }
    }
}
