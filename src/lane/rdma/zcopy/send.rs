//! The sender's half: offers, and the writes that fill the peer's targets.

#![allow(unsafe_code, reason = "lends the program's buffers to the device")]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Buffer, Purpose};
use super::tail::Tail;
use crate::device::{Device, Region, WorkRequest};
use crate::durations;
use crate::lane::rdma::{PAYLOAD_RESERVE, Rdma, Violation};
use crate::lane::{Caller, Sent, Terms};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::wire::rdma::{Capabilities, Message, OFFERS, Remote};

/// A peer that keeps to the protocol never has this many targets waiting.
const MOST_FILLS: usize = 16;

/// One offered piece of the program's memory.
struct Piece<D: Device> {
    registration: Arc<Buffer<D>>,
    start: usize,
    len: usize,
    /// How much has been promised to targets, and how much of that the peer is known to have.
    filled: usize,
    confirmed: usize,
    /// How many bytes go through the ring before it.
    ring_offset: u64,
}

/// Where the peer wants the next bytes of an offer.
#[derive(Clone, Copy)]
pub(in crate::lane::rdma) enum Destination {
    Memory(Remote),
    DirectReceive { len: u32, number: u32 },
}

/// One of the peer's receives whose buffer is its program's own.
#[derive(Clone, Copy)]
pub(in crate::lane::rdma) struct DirectReceive {
    pub number: u32,
    /// False if the peer posted it before it saw our withdrawal.
    pub gets_fill: bool,
}

/// The request for one target.
struct Fill {
    request: WorkRequest,
    /// The number of the request whose completion confirms it, and when that was posted.
    posted: Option<(u64, Instant)>,
}

pub(in crate::lane::rdma) struct Outgoing<D: Device> {
    /// Bytes that the peer's program is known to have.
    pub sent: u64,
    /// The id of the current run of offers. A run starts with an offer while none is open, and ends with their
    /// withdrawal.
    id: u32,
    pieces: VecDeque<Piece<D>>,
    fills: VecDeque<Fill>,
    pub(super) tail: Tail,
    pub direct_receives: VecDeque<DirectReceive>,
    /// A withdrawn offer for which a direct receive may yet come. The peer's read cannot return until this end has used
    /// that receive up.
    pub unanswered: Option<u32>,
    /// Confirmed bytes that the caller has yet to hear of.
    unreported: usize,
    is_open: bool,
    patience: Duration,
    /// `None` once the offers are declined.
    expiry: Option<Instant>,
    /// An offer expired with this much consumed. There is no point in another until the peer reads on.
    ignored_at: Option<u64>,
    /// Offers in a row that came to nothing, and the pause that they have earned.
    failures: u32,
    paused_until: Instant,
}

impl<D: Device> Outgoing<D> {
    pub fn new() -> Self {
        Self {
            sent: 0,
            id: 0,
            pieces: VecDeque::new(),
            fills: VecDeque::new(),
            tail: Tail::default(),
            direct_receives: VecDeque::new(),
            unanswered: None,
            unreported: 0,
            is_open: false,
            patience: Duration::ZERO,
            expiry: None,
            ignored_at: None,
            failures: 0,
            paused_until: Instant::default(),
        }
    }

    /// The offered bytes that the peer is not known to have.
    pub fn pending(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len - piece.confirmed).sum()
    }

    /// Whether every offered byte has been given to the device.
    pub(super) fn has_posted_all(&self) -> bool {
        self.pieces.back().is_none_or(|piece| piece.filled == piece.len)
            && self.fills.back().is_none_or(|fill| fill.posted.is_some())
    }

    /// The next fill. It, or the `Filled` behind it, is about to be posted as request number `then`.
    pub fn fill_request(&mut self, then: u64, now: Instant) -> Option<WorkRequest> {
        let fill = self.fills.iter_mut().find(|fill| fill.posted.is_none())?;
        fill.posted = Some((then, now));
        Some(fill.request)
    }

    fn note_failure(&mut self, now: Instant, pause: Duration) {
        self.paused_until = now + pause * ((1 << self.failures.min(7)) - 1);
        self.failures += 1;
    }
}

impl<D: Device> Rdma<D> {
    pub(super) fn may_offer(&self, len: usize, terms: Terms) -> bool {
        let outgoing = &self.zcopy.outgoing;
        let costs = &self.zcopy.costs;
        let is_possible =
            self.peer.capabilities.contains(Capabilities::TAKES_OFFERS) && self.resources.device.takes_buffers();
        if self.credits <= PAYLOAD_RESERVE || !is_possible {
            return false;
        } else if outgoing.is_open {
            return outgoing.expiry.is_some() && outgoing.pieces.len() < OFFERS && outgoing.tail.unsent.is_empty();
        }
        // While the peer is offering too, each program may be waiting for the other to read.
        (terms.caller == Caller::Asynchronous || self.zcopy.incoming.offered() == 0)
            && (terms.caller != Caller::NonBlocking || self.room() >= self.traits.low_water())
            && (terms.caller == Caller::Asynchronous || terms.is_forced || costs.repays_handshake(len))
            && outgoing.ignored_at != Some(self.peer_consumed)
            && self.resources.device.now() >= outgoing.paused_until
    }

    /// A long buffer is cut from its end, so its pieces find their registrations however much of it has been sent.
    fn first_piece(&self, len: usize) -> usize {
        let odd = len % self.options.largest_piece;
        if odd >= 2 * self.options.smallest_target { odd } else { len.min(self.options.largest_piece) }
    }

    /// # Safety
    /// The memory stays readable until the peer is known to have its bytes, or the offers have ended and no fill is left.
    pub(super) unsafe fn add_offer(&mut self, from: &Source, terms: Terms) -> usize {
        self.confirm_fills();
        let start = from.piece().start;
        let len = self.first_piece(from.piece().len());
        if len == 0 || !self.may_offer(len, terms) {
            return 0;
        }
        let backlog = self.held();
        let overflows = from.remaining() > self.traits.capacity;
        let transfers = &mut self.zcopy;
        // SAFETY: the caller keeps the memory readable while a fill is left, and the pieces are kept until every write
        // is done.
        let registered = unsafe {
            transfers.cache.register(
                &mut self.resources.device,
                &mut transfers.costs,
                start..start + len,
                Purpose::Source,
                terms.is_forced,
            )
        };
        // If the cause is a bad address, the copy finds that.
        let Ok(registration) = registered else { return 0 };
        let outgoing = &mut transfers.outgoing;
        if !std::mem::replace(&mut outgoing.is_open, true) {
            outgoing.id = outgoing.id.wrapping_add(1);
            outgoing.patience = transfers.costs.patience_for(terms.caller, backlog, len, overflows);
        }
        if outgoing.pieces.is_empty() {
            outgoing.expiry = Some(self.resources.device.now() + outgoing.patience);
        }
        let (id, ring_offset) = (outgoing.id, self.written);
        let offered = len - self.choose_tail(len, terms.caller);
        let piece = Piece { registration, start, len: offered, filled: 0, confirmed: 0, ring_offset };
        self.zcopy.outgoing.pieces.push_back(piece);
        self.send_message(Message::Offer { id, len: offered as u32 });
        // SAFETY: the tail is part of the piece that the caller lends.
        unsafe { self.place_tail(start + offered..start + len) };
        len
    }

    pub(in crate::lane::rdma) fn handle_target(&mut self, id: u32, to: Destination) -> Result<(), Violation> {
        let outgoing = &self.zcopy.outgoing;
        // Otherwise the peer sent it before it saw our withdrawal.
        let gets_fill = id == outgoing.id && outgoing.expiry.is_some();
        match to {
            Destination::Memory(buffer) if gets_fill => {
                self.add_fill(buffer.len, Some((buffer.address, buffer.key)))?;
                self.messages.push_back(Message::Filled { len: buffer.len });
            }
            Destination::Memory(_) => {}
            Destination::DirectReceive { len, number } => {
                let ahead = |number: u32| number.wrapping_sub(self.credits_spent);
                let is_in_order = outgoing.direct_receives.back().is_none_or(|last| ahead(last.number) < ahead(number));
                if !is_in_order || ahead(number) >= self.credits || self.is_iwarp() {
                    return Err(Violation::BadTarget);
                } else if gets_fill {
                    self.add_fill(len, None)?;
                }
                self.zcopy.outgoing.direct_receives.push_back(DirectReceive { number, gets_fill });
            }
        }
        Ok(())
    }

    fn add_fill(&mut self, len: u32, remote: Option<(u64, u32)>) -> Result<(), Violation> {
        let is_ring_empty = self.held() == 0;
        let outgoing = &mut self.zcopy.outgoing;
        let piece = outgoing.pieces.iter_mut().find(|piece| piece.filled < piece.len).ok_or(Violation::BadTarget)?;
        let fits = (1..=piece.len - piece.filled).contains(&(len as usize));
        if !is_ring_empty || !fits || outgoing.fills.len() == MOST_FILLS {
            return Err(Violation::BadTarget);
        }
        let start = piece.start + piece.filled;
        let local_key = piece.registration.region.keys().local;
        piece.filled += len as usize;
        let request = WorkRequest { start, len, local_key, remote, ..WorkRequest::default() };
        outgoing.fills.push_back(Fill { request, posted: None });
        outgoing.expiry = Some(self.resources.device.now() + durations::TRANSFER_LIMIT);
        outgoing.failures = 0;
        Ok(())
    }

    pub(in crate::lane::rdma) fn handle_refusal(&mut self, id: u32) {
        let outgoing = &mut self.zcopy.outgoing;
        outgoing.unanswered.take_if(|withdrawn| *withdrawn == id);
        if id == outgoing.id && outgoing.expiry.take().is_some() {
            outgoing.note_failure(self.resources.device.now(), self.zcopy.costs.patience());
        }
    }

    /// Returns whether every target so far is known to be filled.
    pub(super) fn confirm_fills(&mut self) -> bool {
        let outgoing = &mut self.zcopy.outgoing;
        while let Some(&Fill { request, posted: Some((number, since)) }) = outgoing.fills.front()
            && self.requests.is_done(number)
            && let Some(piece) = outgoing.pieces.front_mut()
        {
            let len = request.len as usize;
            let now = self.resources.device.now();
            self.zcopy.costs.note_transfer(len, now.since(since));
            outgoing.fills.pop_front();
            piece.confirmed += len;
            if piece.confirmed == piece.len {
                outgoing.pieces.pop_front();
            }
            outgoing.sent += len as u64;
            // A withdrawal has counted all that was on its way.
            outgoing.unreported += if outgoing.is_open { len } else { 0 };
            let wait = if outgoing.fills.is_empty() { outgoing.patience } else { durations::TRANSFER_LIMIT };
            outgoing.expiry = outgoing.expiry.map(|_| now + wait);
        }
        outgoing.fills.is_empty()
    }

    pub(super) fn take_confirmed(&mut self) -> Sent {
        self.confirm_fills();
        let outgoing = &mut self.zcopy.outgoing;
        Sent { zcopy: std::mem::take(&mut outgoing.unreported), bcopy: std::mem::take(&mut outgoing.tail.unreported) }
    }

    pub(super) fn expiry(&mut self) -> Option<Instant> {
        self.send_tail();
        self.confirm_fills();
        self.zcopy.outgoing.expiry.filter(|_| !self.zcopy.outgoing.pieces.is_empty())
    }

    pub(super) fn end_offers(&mut self) -> Sent {
        let sent = self.take_confirmed();
        let outgoing = &mut self.zcopy.outgoing;
        outgoing.tail.unsent = 0..0;
        let declined = outgoing.expiry.take().is_none();
        if std::mem::take(&mut outgoing.is_open) && outgoing.pieces.iter().any(|piece| piece.filled != piece.len) {
            if !declined {
                outgoing.unanswered =
                    self.peer.capabilities.contains(Capabilities::POSTS_DIRECT_RECEIVES).then_some(outgoing.id);
                outgoing.ignored_at = Some(self.peer_consumed);
                outgoing.note_failure(self.resources.device.now(), outgoing.patience);
            }
            self.send_message(Message::Withdraw);
        }
        let pieces = &mut self.zcopy.outgoing.pieces;
        pieces.iter_mut().for_each(|piece| piece.len = piece.filled);
        pieces.retain(|piece| piece.confirmed != piece.len);
        Sent { zcopy: sent.zcopy + self.zcopy.outgoing.pending(), ..sent }
    }

    /// Appends the bytes that are on their way to targets, and may not arrive. Returns how many others went by zero copy.
    pub(in crate::lane::rdma) fn recall_fills(&mut self, to: &mut Vec<u8>) -> u64 {
        self.confirm_fills();
        let mut arrived = self.zcopy.outgoing.sent;
        for &Piece { start, filled, confirmed, ring_offset, .. } in &self.zcopy.outgoing.pieces {
            // The peer has read some of a tail behind it.
            if self.peer_consumed > ring_offset {
                arrived += (filled - confirmed) as u64;
                continue;
            }
            // SAFETY: `add_offer`'s caller keeps the memory readable while a fill is left.
            to.extend_from_slice(unsafe {
                std::slice::from_raw_parts((start + confirmed) as *const u8, filled - confirmed)
            });
        }
        arrived
    }
}
