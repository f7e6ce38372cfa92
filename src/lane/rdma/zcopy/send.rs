//! The sender's half: offers, and the writes that fill the peer's targets.

#![allow(unsafe_code, reason = "lends the program's buffers to the device")]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Buffer, Purpose};
use crate::device::{Device, Region, WorkRequest};
use crate::lane::rdma::post::PAYLOAD_RESERVE;
use crate::lane::rdma::{Rdma, Violation};
use crate::lane::{Caller, TRANSFER_LIMIT, Terms};
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::sys::{Errno, Result};
use crate::wire::rdma::{Capabilities, Message, OFFERS, Remote};

/// No honest peer has this many targets waiting.
const MOST_FILLS: usize = 16;

/// One offered piece of the program's memory.
struct Piece<D: Device> {
    registration: Arc<Buffer<D>>,
    start: usize,
    len: usize,
    /// How much has been promised to targets, and how much of that the peer is known to have.
    filled: usize,
    confirmed: usize,
}

/// The write for one target.
struct Fill {
    request: WorkRequest,
    /// The number of the `Filled` that follows it, and when that was posted.
    posted: Option<(u64, Instant)>,
}

pub(in crate::lane::rdma) struct Outgoing<D: Device> {
    /// Bytes that the peer's program is known to have.
    pub sent: u64,
    /// Names the offers from one that finds none open up to their withdrawal.
    id: u32,
    pieces: VecDeque<Piece<D>>,
    fills: VecDeque<Fill>,
    /// Confirmed bytes that the caller has yet to hear of.
    untold: usize,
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
            untold: 0,
            is_open: false,
            patience: Duration::ZERO,
            expiry: None,
            ignored_at: None,
            failures: 0,
            paused_until: Instant::default(),
        }
    }

    /// The write that goes just before a `Filled`, which is about to be posted as request number `then`.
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
        let (outgoing, costs) = (&self.zcopy.outgoing, &self.zcopy.costs);
        if self.credits <= PAYLOAD_RESERVE || !self.peer.capabilities.contains(Capabilities::TAKES_OFFERS) {
            return false;
        } else if outgoing.is_open {
            return outgoing.expiry.is_some() && outgoing.pieces.len() < OFFERS;
        }
        // While the peer is offering too, each program may be waiting for the other to read.
        (terms.caller == Caller::Asynchronous || self.zcopy.incoming.offered() == 0)
            && (terms.caller != Caller::NonBlocking || self.room() >= self.traits.low_water())
            && (terms.caller == Caller::Asynchronous || terms.is_forced || costs.repays_handshake(len))
            && outgoing.ignored_at != Some(self.peer_consumed)
            && self.device.now() >= outgoing.paused_until
    }

    /// # Safety
    /// The memory stays readable until the peer is known to have its bytes, or the offers have ended and no fill is left.
    pub(super) unsafe fn add_offer(&mut self, from: &Source, terms: Terms) -> Result<usize> {
        self.confirm_fills();
        let (start, len) = (from.piece().start, from.piece().len().min(self.options.largest_piece));
        if len == 0 || !self.may_offer(len, terms) {
            return Ok(0);
        }
        let (backlog, transfers) = (self.held(), &mut self.zcopy);
        // SAFETY: the caller's promise; the pieces are kept until every write is done.
        let registration = match unsafe {
            transfers.cache.register(
                &mut self.device,
                &mut transfers.costs,
                start..start + len,
                Purpose::Source,
                terms.is_forced,
            )
        } {
            Ok(registration) => registration,
            Err(Errno::FAULT) if !from.is_mapped() => return Err(Errno::FAULT),
            Err(_) => return Ok(0),
        };
        let outgoing = &mut transfers.outgoing;
        if !std::mem::replace(&mut outgoing.is_open, true) {
            outgoing.id = outgoing.id.wrapping_add(1);
            outgoing.patience = match terms.caller {
                Caller::NonBlocking => transfers.costs.brief_patience(backlog),
                Caller::Blocking | Caller::Asynchronous => transfers.costs.patience(),
            };
        }
        if outgoing.pieces.is_empty() {
            outgoing.expiry = Some(self.device.now() + outgoing.patience);
        }
        outgoing.pieces.push_back(Piece { registration, start, len, filled: 0, confirmed: 0 });
        let id = outgoing.id;
        self.send_message(Message::Offer { id, len: len as u32 });
        Ok(len)
    }

    pub(in crate::lane::rdma) fn handle_target(&mut self, id: u32, buffer: Remote) -> Result<(), Violation> {
        let (drained, outgoing) = (self.held() == 0, &mut self.zcopy.outgoing);
        // Otherwise it has crossed our withdrawal.
        if id == outgoing.id && outgoing.expiry.is_some() {
            let piece =
                outgoing.pieces.iter_mut().find(|piece| piece.filled < piece.len).ok_or(Violation::BadTarget)?;
            let fits = (1..=piece.len - piece.filled).contains(&(buffer.len as usize));
            if !drained || !fits || outgoing.fills.len() == MOST_FILLS {
                return Err(Violation::BadTarget);
            }
            let request = WorkRequest {
                start: piece.start + piece.filled,
                len: buffer.len,
                local_key: piece.registration.region.keys().local,
                remote: Some((buffer.address, buffer.key)),
                ..WorkRequest::default()
            };
            piece.filled += buffer.len as usize;
            outgoing.fills.push_back(Fill { request, posted: None });
            outgoing.expiry = Some(self.device.now() + TRANSFER_LIMIT);
            outgoing.failures = 0;
            self.messages.push_back(Message::Filled { len: buffer.len });
        }
        Ok(())
    }

    pub(in crate::lane::rdma) fn handle_refusal(&mut self, id: u32) {
        let outgoing = &mut self.zcopy.outgoing;
        if id == outgoing.id && outgoing.expiry.take().is_some() {
            outgoing.note_failure(self.device.now(), self.zcopy.costs.patience());
        }
    }

    /// Returns whether every target so far is known to be filled.
    pub(super) fn confirm_fills(&mut self) -> bool {
        let outgoing = &mut self.zcopy.outgoing;
        while let Some(&Fill { request, posted: Some((number, since)) }) = outgoing.fills.front()
            && self.requests.is_done(number)
            && let Some(piece) = outgoing.pieces.front_mut()
        {
            let (len, now) = (request.len as usize, self.device.now());
            self.zcopy.costs.note_transfer(len, now.since(since));
            outgoing.fills.pop_front();
            piece.confirmed += len;
            if piece.confirmed == piece.len {
                outgoing.pieces.pop_front();
            }
            outgoing.sent += len as u64;
            // A withdrawal has counted all that was on its way.
            outgoing.untold += if outgoing.is_open { len } else { 0 };
            let wait = if outgoing.fills.is_empty() { outgoing.patience } else { TRANSFER_LIMIT };
            outgoing.expiry = outgoing.expiry.map(|_| now + wait);
        }
        outgoing.fills.is_empty()
    }

    pub(super) fn take_confirmed(&mut self) -> usize {
        self.confirm_fills();
        std::mem::take(&mut self.zcopy.outgoing.untold)
    }

    pub(super) fn expiry(&mut self) -> Option<Instant> {
        self.confirm_fills();
        self.zcopy.outgoing.expiry.filter(|_| !self.zcopy.outgoing.pieces.is_empty())
    }

    pub(super) fn end_offers(&mut self) -> usize {
        let confirmed = self.take_confirmed();
        let outgoing = &mut self.zcopy.outgoing;
        let declined = outgoing.expiry.take().is_none();
        if std::mem::take(&mut outgoing.is_open) && outgoing.pieces.iter().any(|piece| piece.filled != piece.len) {
            if !declined {
                outgoing.ignored_at = Some(self.peer_consumed);
                outgoing.note_failure(self.device.now(), outgoing.patience);
            }
            self.send_message(Message::Withdraw);
        }
        let pieces = &mut self.zcopy.outgoing.pieces;
        pieces.iter_mut().for_each(|piece| piece.len = piece.filled);
        pieces.retain(|piece| piece.confirmed != piece.len);
        confirmed + pieces.iter().map(|piece| piece.len - piece.confirmed).sum::<usize>()
    }

    /// Appends the bytes that are on their way to targets, and may not arrive.
    pub(in crate::lane::rdma) fn recall_fills(&mut self, to: &mut Vec<u8>) {
        self.confirm_fills();
        for &Piece { start, filled, confirmed, .. } in &self.zcopy.outgoing.pieces {
            // SAFETY: `add_offer`'s caller keeps the memory readable while a fill is left.
            to.extend_from_slice(unsafe {
                std::slice::from_raw_parts((start + confirmed) as *const u8, filled - confirmed)
            });
        }
    }
}
