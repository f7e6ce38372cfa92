//! A lane over one RC queue pair.
//!
//! A sender copies into its own ring, and writes the same bytes to the same place in the peer's, with immediate data.
//! The completion tells the receiver how much came, and the immediate data returns credit. So a small message is one
//! work request and one packet.

mod memory;
mod post;
mod setup;
mod zcopy;

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use memory::Memory;
pub use setup::{Introduction, Options, Unconnected};

use super::ring::Ring;
use super::{Kind, Lane, Traits, WakeFor, Zcopy};
use crate::device::{BATCH, Completion, Device};
use crate::lane::{ShortRead, ShortWrite};
use crate::sys::buffers::{Sink, Source};
use crate::sys::fd::Fd;
use crate::wire::rdma::{Credit, Message, Turn};
use crate::wire::{Flags, Status};

pub static KIND: Kind = Kind { name: "rdma", is_immediate: false, has_zcopy: true, pins_memory: true };

/// The depth of the send queue: every receive that the peer has, and requests that wait for a signalled one.
pub const SENDS: u32 = 256;
/// The longest read that takes the short cut.
const SHORT: usize = 4 << 10;

/// How a peer has broken the protocol.
enum Violation {
    BadMessage,
    RingOverrun,
    TooMuchCredit,
    BadOffer,
    BadTarget,
    BadFill,
}

/// The rings' offsets count only bytes that were copied. Stream offsets add those that went by zero copy.
struct Rdma<D: Device> {
    // The device drops first, so it is done with all memory before any of that goes.
    device: D,
    zcopy: zcopy::Transfers<D>,
    outgoing: Ring,
    incoming: Ring,
    memory: Memory<D>,
    peer: Introduction,
    traits: Traits,
    options: Options,

    /// How much of the ring this end fills.
    window: usize,
    written: u64,
    /// How much of `written` has been given to the device.
    posted: u64,
    peer_consumed: u64,
    arrived: u64,
    consumed: u64,
    /// How much of `consumed` the peer has been told.
    credited: u64,

    /// The peer's receives that we may still use.
    credits: u32,
    /// Our receives that are posted again, and that the peer has not been told of.
    reposted: u32,
    /// The slot of the receive that completes next. They complete in order.
    next_slot: u32,
    /// The turns of our next request and of the peer's, if the peer counts them.
    turns: Option<(Turn, Turn)>,
    requests: post::Requests,
    unanswered_writes: u32,
    short_writes: u32,
    /// Messages that wait for credit, behind the payload that was written before them.
    messages: VecDeque<Message>,

    peer_status: Status,
    fault: Flags,
    is_armed: bool,
    /// Whether the device has let go of all memory.
    is_stopped: bool,
}

impl<D: Device> Rdma<D> {
    fn held(&self) -> usize {
        (self.written - self.peer_consumed) as usize
    }

    fn room(&self) -> usize {
        self.window.saturating_sub(self.held())
    }

    fn available(&self) -> usize {
        (self.arrived - self.consumed) as usize
    }

    #[inline]
    fn poll_completions(&mut self) {
        let mut any = false;
        loop {
            let batch = self.device.poll();
            let count = batch.len();
            for completion in batch {
                if self.complete(completion).is_err() {
                    self.fault |= Flags::BROKEN;
                }
            }
            any |= count != 0;
            if count < BATCH {
                break;
            }
        }
        if any {
            self.transmit(false);
        }
    }

    fn complete(&mut self, mut completion: Completion) -> Result<(), Violation> {
        if let Completion::Written { immediate, .. } | Completion::Received { immediate, .. } = &mut completion
            && let Some((_, turn)) = &mut self.turns
        {
            let Some(bare) = turn.accept(*immediate) else {
                // It repeats an earlier request, and the peer has spent no credit on it.
                self.repost_receive();
                return Ok(());
            };
            *immediate = bare;
        }
        match completion {
            _ if self.fault.contains(Flags::BROKEN) => {}
            Completion::Sent { id } => {
                if let Some(posted) = self.requests.complete(id) {
                    self.zcopy.costs.note_round_trip(self.device.now().since(posted));
                }
            }
            Completion::Written { len, immediate } => {
                self.take_receive(immediate)?;
                if len != 0 {
                    self.unanswered_writes = 0;
                }
                if self.available() + len as usize > self.traits.capacity {
                    return Err(Violation::RingOverrun);
                }
                self.arrived += u64::from(len);
            }
            Completion::Received { len, immediate } => {
                let bytes = self.memory.message(self.next_slot);
                self.take_receive(immediate)?;
                match Message::decode(&bytes).filter(|_| len as usize == Message::LEN).ok_or(Violation::BadMessage)? {
                    Message::Status(status) => {
                        self.peer_status = Status { flags: self.peer_status.flags | status.flags, ..status }
                    }
                    Message::Offer { id, len } => self.zcopy.incoming.handle_offer(id, len)?,
                    Message::Filled { len } => self.handle_filled(len)?,
                    Message::Withdraw => self.handle_withdrawal(),
                    Message::Target { id, buffer } => self.handle_target(id, buffer)?,
                    Message::Decline { id } => self.handle_refusal(id),
                }
            }
            Completion::Unexpected => return Err(Violation::BadMessage),
            Completion::Failed => self.fault |= Flags::DOWN,
        }
        Ok(())
    }

    fn repost_receive(&mut self) {
        if self.fault.is_empty() && self.memory.post_receive(&self.device, self.next_slot).is_err() {
            self.fault |= Flags::DOWN;
        }
        self.next_slot = if self.next_slot + 1 == self.device.grant().receives { 0 } else { self.next_slot + 1 };
    }

    /// Posts the used receive again, and takes the credit that came with it.
    fn take_receive(&mut self, immediate: u32) -> Result<(), Violation> {
        self.repost_receive();
        self.reposted += 1;
        let receives = self.device.grant().receives;
        let credit = Credit::decode(immediate);
        let (peer_consumed, credits) = (self.peer_consumed + u64::from(credit.bytes), self.credits + credit.receives);
        if peer_consumed > self.posted || credits > receives || self.reposted > receives {
            return Err(Violation::TooMuchCredit);
        }
        self.peer_consumed = peer_consumed;
        self.credits = credits;
        Ok(())
    }
}

impl<D: Device> Lane for Rdma<D> {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        self.poll_completions();
        self.peer_status.flags | self.fault
    }

    fn peer_status(&self) -> Status {
        self.peer_status
    }

    fn publish(&mut self, status: Status) {
        self.send_message(Message::Status(status));
    }

    fn write(&mut self, from: &mut Source) -> usize {
        let count = from.remaining().min(self.room());
        self.zcopy.costs.time_copy(count, || self.device.now(), || self.outgoing.put(self.written, from, count));
        self.written += count as u64;
        self.transmit(false);
        count
    }

    fn write_short(&mut self, message: &[u8], unwelcome: Flags) -> ShortWrite {
        // Now and then the long way is taken, to see whether what is gathered can go.
        self.short_writes = self.short_writes.wrapping_add(1);
        let is_easy =
            self.is_gathering(message.len()) && !self.short_writes.is_multiple_of(16) && message.len() <= self.room();
        if !is_easy || (self.peer_status.flags | self.fault).intersects(unwelcome) {
            return ShortWrite::NotTried;
        }
        self.outgoing.put_slice(self.written, message);
        self.written += message.len() as u64;
        ShortWrite::Done
    }

    fn read_short(&mut self, into: &mut [MaybeUninit<u8>], unwelcome: Flags) -> ShortRead {
        if into.len() > self.available().min(SHORT) || (self.peer_status.flags | self.fault).intersects(unwelcome) {
            return ShortRead::default();
        }
        self.incoming.get_slice(self.consumed, into);
        self.consumed += into.len() as u64;
        self.transmit(false);
        ShortRead { count: into.len(), ..ShortRead::default() }
    }

    fn is_near(&self) -> bool {
        // The measure includes a wake-up, which spinning would save.
        self.zcopy.costs.round_trip() <= 4 * self.options.spin
    }

    fn limit(&mut self, limit: usize) {
        // Credit comes back in steps of the low-water mark.
        self.window = limit.clamp(2 * self.traits.low_water(), self.traits.capacity);
    }

    fn is_writable(&mut self) -> bool {
        self.room() >= self.traits.low_water()
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        (self.peer_consumed + self.zcopy.outgoing.sent, self.held())
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        self.recall_fills(to);
        self.outgoing.append_to(self.peer_consumed, to, self.held());
        self.peer_consumed + self.zcopy.outgoing.sent
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        let count = into.remaining().min(self.available());
        self.zcopy.costs.time_copy(count, || self.device.now(), || self.incoming.get(self.consumed, into, count));
        if !peek && count != 0 {
            self.consumed += count as u64;
            self.transmit(false);
        }
        count
    }

    fn unread(&mut self) -> (u64, usize) {
        (self.consumed + self.zcopy.incoming.received, self.available() + self.peer_offers().len)
    }

    fn bell(&self) -> Fd {
        self.device.bell()
    }

    fn alarm(&self) -> Option<Fd> {
        Some(self.device.alarm())
    }

    fn has_failed(&mut self) -> bool {
        self.refresh().contains(Flags::DOWN) || self.device.is_alarmed()
    }

    fn arm(&mut self, _interest: WakeFor) {
        // The queue stays armed until its event has been taken, so the channel never holds two.
        if !std::mem::replace(&mut self.is_armed, true) {
            self.device.arm();
        }
    }

    fn drain_bell(&mut self) {
        self.is_armed &= !self.device.drain_bell();
    }

    fn confirm(&mut self) -> bool {
        self.transmit(true);
        !self.is_backed_up() && self.requests.are_done()
    }

    fn is_backed_up(&self) -> bool {
        // A burst counts all along, or its bell would be watched and let go again for every batch.
        self.has_unposted() || self.is_burst_in_flight()
    }

    fn stop(&mut self) {
        self.device.stop();
        self.fault |= Flags::DOWN;
        self.poll_completions();
        self.is_stopped = true;
    }

    fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        Some(self)
    }
}
