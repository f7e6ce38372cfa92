//! Decides what to post, and spends credit on it.
//!
//! Every message uses up one of the peer's receives. Payload leaves a reserve, so that a close needs nothing from the
//! peer. Messages leave the last few, so that credit can always be returned. Payload that finds no credit stays in the
//! ring, and goes as one write when some comes. Where requests are expensive, a small write in a burst also waits there
//! while the one before it is in flight.

#![allow(unsafe_code, reason = "the device reads the memory that is posted")]

use super::iwarp::BATCH;
use super::zcopy::DirectReceive;
use super::{PAYLOAD_RESERVE, Rdma, SHORT, iwarp};
use crate::device::{Device, LONGEST_CHAIN, WorkRequest};
use crate::sys::Result;
use crate::sys::clock::Instant;
use crate::wire::Flags;
use crate::wire::rdma::{Immediate, Message};

const MESSAGE_RESERVE: u32 = 2;
/// One request in this many asks for a completion, which frees its entry in the send queue and those before it.
const SIGNAL_INTERVAL: u64 = 32;
const KEPT_FOR_WINDOWS: u64 = 28;
/// This many writes with no payload from the peer in between make a burst.
const BURST: u32 = 4;
/// Once a burst has gathered this many bytes, they are posted whatever is in flight.
const GATHERED: u64 = 64 << 10;
/// A peer that keeps to the protocol never leaves this many messages waiting.
const MOST_MESSAGES: usize = 64;

/// Counts work requests. A request's id is its number, from 1.
#[derive(Default)]
pub(super) struct Requests {
    posted: u64,
    signalled: u64,
    completed: u64,
    /// The latest write of a burst, behind which small ones gather.
    burst: u64,
    /// How many were messages.
    messages: u64,
    /// The latest signalled request, and when it was posted. Its completion bounds the round trip.
    timed: Option<(u64, Instant)>,
}

impl Requests {
    /// Gives the time at which it was posted, if this request tells the round trip.
    pub fn complete(&mut self, id: u64) -> Option<Instant> {
        self.completed = id;
        self.timed.take_if(|timed| timed.0 <= id).map(|timed| timed.1)
    }

    pub fn is_done(&self, id: u64) -> bool {
        id <= self.completed
    }

    pub fn are_done(&self) -> bool {
        self.completed == self.posted
    }

    /// The free entries in the send queue, less those that are kept for binding and invalidating windows.
    fn room(&self, depth: u32) -> usize {
        u64::from(depth).saturating_sub(self.posted - self.completed + KEPT_FOR_WINDOWS) as usize
    }

    fn have_room(&self, depth: u32) -> bool {
        self.room(depth) >= BATCH
    }

    fn number(&mut self, request: WorkRequest, signalled: bool) -> WorkRequest {
        self.posted += 1;
        let signalled = signalled || self.posted - self.signalled >= SIGNAL_INTERVAL;
        if signalled {
            self.signalled = self.posted;
        }
        WorkRequest { id: self.posted, is_signalled: signalled, ..request }
    }
}

impl<D: Device> Rdma<D> {
    pub(super) fn send_message(&mut self, message: Message) {
        if self.messages.len() == MOST_MESSAGES {
            self.fault |= Flags::DOWN;
        } else {
            self.messages.push_back(message);
            self.transmit(false);
        }
    }

    /// Posts a request that sends nothing, and returns its number.
    pub(super) fn post_local(&mut self, post: impl FnOnce(&D, u64) -> Result<()>, signalled: bool) -> u64 {
        let has_room = self.requests.posted - self.requests.completed < self.resources.device.grant().sends.into();
        let requests = &mut self.requests;
        requests.posted += 1;
        if signalled {
            requests.signalled = requests.posted;
        }
        if !(self.fault.is_empty() && has_room && post(&self.resources.device, requests.posted).is_ok()) {
            self.fault |= Flags::DOWN;
        }
        requests.posted
    }

    /// Posts all that credit allows. With `confirm`, a completion will come for everything that is posted.
    #[inline]
    pub(super) fn transmit(&mut self, confirm: bool) {
        if confirm || self.has_unposted() || self.owes_credit() {
            while self.fault.is_empty()
                && self.requests.have_room(self.resources.device.grant().sends)
                && self.post_batch(confirm)
            {}
        }
    }

    pub(super) fn has_unposted(&self) -> bool {
        self.posted != self.written || !self.messages.is_empty() || !self.zcopy.outgoing.direct_receives.is_empty()
    }

    /// Whether a message would be the next request, and need not wait.
    pub(super) fn would_send_at_once(&self) -> bool {
        !self.has_unposted()
            && self.credits > MESSAGE_RESERVE
            && self.requests.have_room(self.resources.device.grant().sends)
    }

    /// Whether `len` bytes are the first write since the peer's last payload, and would be posted at once. The peer's
    /// status is then recent.
    #[inline]
    pub(super) fn is_prompt_answer(&self, len: usize) -> bool {
        let has_credit = self.credits > PAYLOAD_RESERVE + 1;
        (1..=SHORT).contains(&len) && self.unanswered_writes == 0 && has_credit && self.would_send_at_once()
    }

    /// Whether a small write would now wait for a completion.
    pub(super) fn is_burst_in_flight(&self) -> bool {
        self.unanswered_writes >= BURST && !self.requests.is_done(self.requests.burst) && self.fault.is_empty()
    }

    /// Whether payload is waiting to be posted, and `len` more bytes may wait with it.
    pub(super) fn is_gathering(&self, len: usize) -> bool {
        self.posted != self.written && self.written - self.posted + (len as u64) < GATHERED
    }

    fn owes_credit(&self) -> bool {
        // The smallest window is twice the low-water mark. So the peer stays writable while up to that much is owed,
        // and the credit can wait for a reply to carry it.
        let is_awaited = self.peer_status.flags.contains(Flags::ENDING) && self.consumed == self.arrived;
        let bytes = (self.consumed - self.credited) as usize > if is_awaited { 0 } else { self.traits.low_water() };
        // Receives are returned on a message of their own only in batches.
        (bytes && self.credits > MESSAGE_RESERVE) || (self.receives.has_batch() && self.credits > 0)
    }

    /// Spends one credit on the request, and gives it the immediate data that returns the credit which this end owes.
    fn spend_credit(&mut self, request: WorkRequest) -> WorkRequest {
        self.credits -= 1;
        self.credits_spent = self.credits_spent.wrapping_add(1);
        let bytes = (self.consumed - std::mem::replace(&mut self.credited, self.consumed)) as u32;
        let receives = self.receives.unreported.min(Immediate::MOST_RECEIVES);
        self.receives.unreported -= receives;
        let immediate = Immediate { bytes, is_send: request.remote.is_none(), receives };
        WorkRequest { immediate: Some(self.own_sequence.tag(immediate)), ..request }
    }

    fn write_to_ring(&mut self, count: usize) -> WorkRequest {
        let write = self.ring_write(self.posted, count);
        self.posted += u64::from(write.len);
        write
    }

    /// Writes bytes that do not wrap to the peer's ring, and tells it nothing. Returns the request's number.
    pub(super) fn post_unannounced(&mut self, offset: u64, len: usize) -> Option<u64> {
        if !self.fault.is_empty() || !self.requests.have_room(self.resources.device.grant().sends) {
            return None;
        }
        let write = self.requests.number(self.ring_write(offset, len), true);
        // SAFETY: the ring is registered for as long as the queue pair exists.
        if unsafe { self.resources.device.post(&[write]) }.is_err() {
            self.fault |= Flags::DOWN;
        }
        Some(write.id)
    }

    /// A write of up to `count` bytes, as far as the ring's end.
    fn ring_write(&self, offset: u64, count: usize) -> WorkRequest {
        let (index, len) = self.outgoing.span(offset, count);
        WorkRequest {
            start: self.outgoing.at(index) as usize,
            len: len as u32,
            local_key: self.resources.memory.local_key(),
            remote: Some((self.peer.ring.address.wrapping_add(index as u64), self.peer.ring.key)),
            ..WorkRequest::default()
        }
    }

    /// Rings one doorbell on the way to a direct receive: empty writes use up the receives before it, and then its fill goes.
    fn post_towards(&mut self, direct_receive: DirectReceive) {
        let mut batch = [WorkRequest::default(); LONGEST_CHAIN];
        let ahead = direct_receive.number.wrapping_sub(self.credits_spent) as usize;
        let count = LONGEST_CHAIN.min(self.requests.room(self.resources.device.grant().sends)).min(ahead + 1);
        for (index, slot) in batch[..count].iter_mut().enumerate() {
            let mut fill = None;
            if index == ahead
                && self
                    .zcopy
                    .outgoing
                    .direct_receives
                    .pop_front()
                    .is_some_and(|direct_receive| direct_receive.gets_fill)
            {
                fill = self.zcopy.outgoing.fill_request(self.requests.posted + 1, self.resources.device.now());
            }
            let request = fill.unwrap_or_else(|| self.write_to_ring(0));
            let request = self.spend_credit(request);
            *slot = self.requests.number(request, fill.is_some());
        }
        // SAFETY: an offer is withdrawn only once its fills are done.
        if unsafe { self.resources.device.post(&batch[..count]) }.is_err() {
            self.fault |= Flags::DOWN;
        }
    }

    /// Rings one doorbell for payload, a message, or credit. Returns whether there may be more to post.
    fn post_batch(&mut self, confirm: bool) -> bool {
        if let Some(&direct_receive) = self.zcopy.outgoing.direct_receives.front() {
            self.post_towards(direct_receive);
            return true;
        }
        let mut batch = [WorkRequest::default(); BATCH];
        let mut count = 0;
        let mut add = |lane: &mut Self, request, signalled| {
            batch[count] = lane.requests.number(request, signalled);
            count += 1;
        };
        let reserve = if self.messages.is_empty() { PAYLOAD_RESERVE } else { MESSAGE_RESERVE };
        let is_burst = self.unanswered_writes >= BURST && self.written - self.posted < GATHERED && !self.is_quick();
        let gathers = is_burst && self.is_burst_in_flight() && !confirm && self.messages.is_empty();
        while self.posted != self.written && self.credits > reserve && !gathers {
            let write = self.write_to_ring((self.written - self.posted) as usize);
            let write = self.spend_credit(write);
            self.unanswered_writes = self.unanswered_writes.saturating_add(1);
            let is_sample = self.requests.timed.is_none() && !self.zcopy.costs.is_round_trip_known();
            add(self, write, is_burst || is_sample);
            if is_burst {
                self.requests.burst = self.requests.posted;
            }
        }
        let may_send = self.posted == self.written && self.credits > MESSAGE_RESERVE;
        let message = if may_send { self.messages.pop_front() } else { None };
        let bytes = message.map(Message::encode);
        if let Some(bytes) = &bytes {
            if let Some(Message::Filled { .. }) = message {
                let fill = self.zcopy.outgoing.fill_request(self.requests.posted + 2, self.resources.device.now());
                if let Some(fill) = fill {
                    add(self, fill, false);
                }
            }
            self.requests.messages += 1;
            let is_inline = self.resources.device.grant().inline as usize >= Message::LEN;
            let start = if is_inline {
                bytes.as_ptr() as usize
            } else {
                self.resources.memory.stage(self.requests.messages, *bytes)
            };
            let send = WorkRequest {
                start,
                len: Message::LEN as u32,
                local_key: self.resources.memory.local_key(),
                ..WorkRequest::default()
            };
            let send = self.spend_credit(send);
            let awaited = matches!(message, Some(Message::Filled { .. } | Message::Status(_)));
            add(self, send, awaited);
        } else if self.owes_credit() {
            let nothing = self.write_to_ring(0);
            let credit = self.spend_credit(nothing);
            add(self, credit, confirm);
        } else if confirm && self.requests.signalled != self.requests.posted {
            // A write of no bytes and no immediate data needs no credit, and the peer's program never hears of it.
            let nothing = self.write_to_ring(0);
            add(self, nothing, true);
        }
        if let Some(last) = batch[..count].last().filter(|last| last.is_signalled) {
            self.requests.timed = Some((last.id, self.resources.device.now()));
        }
        // SAFETY: the ring is registered for as long as the queue pair exists, an offer is withdrawn only once its
        // writes are done, and a message is inline or in a slot.
        if count != 0 && unsafe { iwarp::post(&self.resources, self.peer.ring, &batch[..count]) }.is_err() {
            self.fault |= Flags::DOWN;
        }
        message.is_some()
    }
}
