//! Keeps the link busy between the large writes of a stream, by sending the tail of each through the ring.
//!
//! ```text
//! link    Offer, first part of the tail      fill, Placed, rest of the tail      Offer, ...
//! ```
//!
//! The first part is written to the peer's ring during the handshake, with no immediate data. It counts only once
//! `Placed` has followed the last fill, so a withdrawal leaves no gap in the stream. The rest is on the wire while the
//! call returns and the next one makes its offer.

#![allow(unsafe_code, reason = "copies from the program's lent buffer")]

use std::ops::Range;

use crate::device::Device;
use crate::lane::Caller;
use crate::lane::rdma::{Rdma, STEP};
use crate::sys::buffers::Source;
use crate::wire::rdma::Message;

/// A piece has a tail from this many of the smallest targets up, which is 512 KiB.
const SMALLEST_PIECE: usize = 16;

#[derive(Default)]
pub(super) struct Tail {
    /// The part of the program's memory that has yet to be sent. It follows all offered bytes.
    pub unsent: Range<usize>,
    /// How much of that is in the peer's ring already.
    placed: usize,
    /// The last request that has placed any.
    pub last_request: u64,
    /// Sent bytes that the caller has yet to hear of.
    pub unreported: usize,
    /// How much the peer had sent at the last offer.
    heard: Option<u64>,
}

impl<D: Device> Rdma<D> {
    /// How many bytes of a piece of `len` to keep out of its offer.
    pub(super) fn choose_tail(&mut self, len: usize, caller: Caller) -> usize {
        let heard = Some(self.arrived + self.zcopy.incoming.received);
        // Where the peer answers each write, the reader's copy would only delay the answer.
        let is_stream = std::mem::replace(&mut self.zcopy.outgoing.tail.heard, heard) == heard;
        // The rest of the ring takes the next tail's first part, while the peer reads this one.
        let tail = (len / 6).min(self.window / 8 * 5);
        let is_useful = is_stream
            // A registration takes far longer than a tail can cover.
            && self.zcopy.cache.has_just_hit()
            && len >= SMALLEST_PIECE * self.options.smallest_target
            && caller != Caller::Asynchronous
            && !self.options.is_threshold_fixed
            && !self.resources.device.grant().is_software
            && !self.is_iwarp()
            && self.zcopy.costs.try_copying(tail);
        if is_useful { tail } else { 0 }
    }

    /// Copies the first `len` bytes of the tail that are not placed, to their place in this end's ring.
    fn copy_tail(&mut self, len: usize) -> bool {
        let tail = &self.zcopy.outgoing.tail;
        let start = std::ptr::with_exposed_provenance_mut(tail.unsent.start + tail.placed);
        // SAFETY: the piece is lent until the offers end, and that empties the tail.
        let mut from = unsafe { Source::from_raw(start, len) };
        let offset = self.written + tail.placed as u64;
        self.zcopy.costs.time_copy(len, || self.resources.device.now(), || self.outgoing.put(offset, &mut from, len))
    }

    /// # Safety
    /// The memory stays readable until the offers end, or it is reported as sent.
    pub(super) unsafe fn place_tail(&mut self, tail: Range<usize>) {
        let first_part = (tail.len() / 5 * 3).min(self.room());
        self.zcopy.outgoing.tail.unsent = tail;
        let mut placed = 0;
        loop {
            self.zcopy.outgoing.tail.placed = placed;
            let offset = self.written + placed as u64;
            // The link may be idle already, so the first steps are short.
            let step = (placed + STEP / 4).min(STEP);
            let (_, len) = self.outgoing.span(offset, step.min(first_part - placed));
            if len == 0 || !self.copy_tail(len) {
                return;
            }
            placed += len;
            let Some(request) = self.post_unannounced(offset, len) else { return };
            self.zcopy.outgoing.tail.last_request = request;
        }
    }

    /// Sends what it can of the tail, once all bytes before it are on their way.
    pub(super) fn send_tail(&mut self) {
        let outgoing = &mut self.zcopy.outgoing;
        if outgoing.tail.unsent.is_empty() || !outgoing.has_posted_all() {
            return;
        }
        let placed = std::mem::take(&mut outgoing.tail.placed);
        if placed != 0 {
            self.posted += placed as u64;
            self.pass_tail(placed);
            self.send_message(Message::Placed { len: placed as u32 });
        }
        // The peer copies one write while the other travels. More would leave no credit for the next offer.
        let rest = self.zcopy.outgoing.tail.unsent.len().min(self.room());
        let (_, before_wrap) = self.outgoing.span(self.written, rest);
        let first = if before_wrap == rest { rest / 2 } else { before_wrap };
        for len in [first, rest - first] {
            if !self.copy_tail(len) {
                return;
            }
            self.pass_tail(len);
            self.transmit(false);
        }
    }

    fn pass_tail(&mut self, count: usize) {
        let tail = &mut self.zcopy.outgoing.tail;
        tail.unsent.start += count;
        tail.unreported += count;
        self.written += count as u64;
    }
}
