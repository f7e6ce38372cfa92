//! A lane over one RC queue pair.
//!
//! A sender copies into its own ring, and writes the same bytes to the same place in the peer's, with immediate data.
//! The completion tells the receiver how much came, and the immediate data returns credit. So a small message is one
//! work request and one packet. [`iwarp`] translates these requests for a device that has no immediate data.
//!
//! Soft-RoCE can carry a request out twice, when a host stalls for two time-outs in a row. So the immediate data also
//! holds the request's number, and the receiver drops a repeat.

mod iwarp;
mod memory;
mod post;
mod receives;
mod resources;
mod self_test;
mod setup;
mod size;
mod zcopy;

use std::collections::VecDeque;
use std::time::Duration;

pub use receives::ROOM_FOR_DIRECT_RECEIVES;
pub use resources::{PooledResources, Resources};
pub use self_test::{Failure, SelfTest};
pub use setup::{Introduction, Options, Unconnected};
pub use size::{Allowance, LaneSize};
use zcopy::Destination;

use super::ring::Ring;
use super::{Kind, Lane, Traits, WakeFor, Zcopy};
use crate::device::{BATCH, Completion, Device, Fabric};
use crate::durations;
use crate::lane::{ShortRead, ShortWrite};
use crate::sys::buffers::{Piece, Readable, Sink, Source, Writable};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::wire::rdma::{Message, Sequence};
use crate::wire::{Flags, Status};

pub fn kind(fabric: Fabric) -> &'static Kind {
    const fn on(fabric: Fabric, name: &'static str) -> Kind {
        let fails_silently = fabric.is_iwarp();
        Kind {
            name: "rdma",
            fabric: Some(name),
            fails_silently,
            is_immediate: false,
            has_zcopy: true,
            pins_memory: true,
        }
    }
    match fabric {
        Fabric::InfiniBand => const { &on(Fabric::InfiniBand, "InfiniBand") },
        Fabric::Roce => const { &on(Fabric::Roce, "RoCE") },
        Fabric::Iwarp => const { &on(Fabric::Iwarp, "iWARP") },
    }
}

/// On a quick link, a long copy goes in steps of this size, so that both ends' copies and the wire work at once.
const STEP: usize = 32 << 10;
/// The longest read or write that takes the short cut.
const SHORT: usize = 4 << 10;
/// Credits that payload may not use, so that messages can still be sent.
const PAYLOAD_RESERVE: u32 = 16;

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
    // The program's buffers are given up before the resources can serve another lane.
    zcopy: zcopy::Transfers<D>,
    outgoing: Ring,
    incoming: Ring,
    resources: PooledResources<D>,
    peer: Introduction,
    traits: Traits,
    options: Options,
    /// When it was made.
    since: Instant,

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
    /// The number of the peer's receive that our next request uses.
    credits_spent: u32,
    receives: receives::Receives,
    /// The sequence numbers of our next request and of the peer's.
    own_sequence: Sequence,
    peer_sequence: Sequence,
    requests: post::Requests,
    unanswered_writes: u32,
    short_writes: u32,
    /// Whether [`Lane::write`] has been called since [`Lane::confirm`], which means that the stream will call `confirm`
    /// again.
    is_checked: bool,
    /// Messages that wait for credit, behind the payload that was written before them.
    messages: VecDeque<Message>,

    /// Since when [`Lane::confirm`] has waited with no completion. Only for iWARP, whose devices have no time-out.
    silent_since: Option<Instant>,

    peer_status: Status,
    fault: Flags,
    is_armed: bool,
    /// Whether the device has let go of all memory.
    is_stopped: bool,
}

impl<D: Device> Drop for Rdma<D> {
    fn drop(&mut self) {
        // The device lets go of all memory before any of that goes.
        if !self.is_stopped {
            self.resources.device.stop();
        }
    }
}

impl<D: Device> Rdma<D> {
    /// Whether a request is cheap and soon answered, as on a card in the same building.
    #[inline]
    fn is_quick(&self) -> bool {
        !self.resources.device.grant().is_software && self.zcopy.costs.is_within(durations::QUICK_ROUND_TRIP)
    }

    /// How many of `count` bytes to copy before the peer hears of them.
    #[inline]
    fn step(&self, count: usize) -> usize {
        let step = STEP.min(self.traits.low_water());
        if count > step && self.is_quick() { step } else { count }
    }

    #[must_use]
    fn append(&mut self, message: Piece<Readable>) -> bool {
        let is_put = self.outgoing.put_piece(self.written, message);
        self.written += if is_put { message.size() as u64 } else { 0 };
        is_put
    }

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
            let batch = self.resources.device.poll();
            let count = batch.len();
            batch.for_each(|completion| self.take_completion(completion));
            any |= count != 0;
            if count < BATCH {
                break;
            }
        }
        if any {
            self.transmit(false);
        }
    }

    #[inline]
    fn take_completion(&mut self, completion: Completion) {
        if self.complete(completion).is_err() {
            self.fault |= Flags::BROKEN;
        }
    }

    /// The path has lost or refused a request.
    #[cold]
    fn fail_path(&mut self) {
        if self.fault.is_empty() {
            self.zcopy.costs.link().note_failure(self.since, self.resources.device.now());
        }
        self.fault |= Flags::DOWN;
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Violation> {
        match completion {
            _ if self.fault.contains(Flags::BROKEN) => {}
            Completion::Sent { id: iwarp::UNCONFIRMED } => {}
            Completion::Sent { id } => {
                self.silent_since = None;
                if let Some(posted) = self.requests.complete(id) {
                    self.zcopy.costs.note_round_trip(self.resources.device.now().since(posted));
                }
            }
            Completion::Arrived { len, immediate } => {
                let (len, bits) = match (immediate, self.is_iwarp()) {
                    (Some(bits), false) => (len, bits),
                    (None, true) => self.open_envelope()?,
                    _ => return Err(Violation::BadMessage),
                };
                self.handle_arrival(len, bits)?;
            }
            Completion::Failed if self.is_iwarp() => self.fault |= Flags::DOWN,
            Completion::Failed => self.fail_path(),
        }
        Ok(())
    }

    /// `bits` are the request's immediate data.
    fn handle_arrival(&mut self, len: u32, bits: u32) -> Result<(), Violation> {
        let Some(immediate) = self.peer_sequence.accept(bits) else {
            self.replace_slot();
            return self.zcopy.incoming.next_direct_receive().map_or(Ok(()), |_| Err(Violation::BadFill));
        };
        let is_direct = self.zcopy.incoming.next_direct_receive() == Some(self.receives.completed);
        if !immediate.is_send {
            if len != 0 {
                self.unanswered_writes = 0;
                self.note_ring_write();
            }
            self.take_receive(immediate, is_direct)?;
            if is_direct {
                self.handle_unfilled_direct_receive();
            }
            self.handle_payload(len)
        } else if is_direct {
            self.take_receive(immediate, true)?;
            self.handle_filled(len, true)
        } else {
            let bytes = self.resources.memory.message(self.receives.next_slot);
            self.take_receive(immediate, false)?;
            let message = Message::decode(&bytes).filter(|_| len as usize == Message::LEN);
            self.handle_message(message.ok_or(Violation::BadMessage)?)
        }
    }

    #[inline]
    fn handle_payload(&mut self, len: u32) -> Result<(), Violation> {
        if self.available() + len as usize > self.traits.capacity {
            return Err(Violation::RingOverrun);
        }
        self.arrived += u64::from(len);
        Ok(())
    }

    fn handle_message(&mut self, message: Message) -> Result<(), Violation> {
        match message {
            Message::Status(status) => {
                self.peer_status = Status { flags: self.peer_status.flags | status.flags, ..status }
            }
            Message::Offer { id, len } => self.zcopy.incoming.handle_offer(id, len)?,
            Message::Filled { len } => self.handle_filled(len, false)?,
            Message::Placed { len } => self.handle_payload(len)?,
            Message::Withdraw => self.handle_withdrawal(),
            Message::Target { id, buffer } => self.handle_target(id, Destination::Memory(buffer))?,
            Message::DirectReceive { id, len, number } => {
                self.handle_target(id, Destination::DirectReceive { len, number })?
            }
            Message::Decline { id } => self.handle_refusal(id),
        }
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
        self.is_checked = true;
        let mut left = count;
        loop {
            let step = self.step(left);
            let put = || self.outgoing.put(self.written, from, step);
            if !self.zcopy.costs.time_copy(step, || self.resources.device.now(), put) {
                return count - left;
            }
            self.written += step as u64;
            self.transmit(false);
            left -= step;
            if left == 0 {
                return count;
            }
        }
    }

    fn write_short(&mut self, message: Piece<Readable>, unwelcome: Flags) -> ShortWrite {
        if message.size() > self.room() || (self.peer_status.flags | self.fault).intersects(unwelcome) {
            return ShortWrite::NotTried;
        } else if self.is_checked && self.is_prompt_answer(message.size()) {
            if !self.append(message) {
                return ShortWrite::NotTried;
            }
            // Completions are polled after the post, while the message is on the wire.
            self.transmit(false);
            return if self.refresh().intersects(unwelcome) { ShortWrite::Last } else { ShortWrite::Done };
        }
        // Every 16th write takes the full path, which posts the gathered bytes if it can.
        self.short_writes = self.short_writes.wrapping_add(1);
        if !self.is_gathering(message.size()) || self.short_writes.is_multiple_of(16) || !self.append(message) {
            return ShortWrite::NotTried;
        }
        ShortWrite::Done
    }

    fn read_short(&mut self, into: Piece<Writable>, unwelcome: Flags) -> ShortRead {
        if self.available() < into.size() {
            self.poll_completions();
        }
        let count = into.size().min(self.available());
        if !(1..=SHORT).contains(&count)
            || (self.peer_status.flags | self.fault).intersects(unwelcome)
            || !self.incoming.get_piece(self.consumed, into, count)
        {
            return ShortRead::default();
        }
        self.consumed += count as u64;
        self.transmit(false);
        ShortRead { count, ..ShortRead::default() }
    }

    fn expected_wait(&self) -> Option<Duration> {
        let transfers = &self.zcopy;
        let spin = self.options.spin;
        let backlog = self.held() + transfers.outgoing.pending() + transfers.incoming.pending();
        // The measure may include a wake-up, which spinning would save.
        let is_near = transfers.costs.is_within(4 * spin);
        is_near.then(|| Some(transfers.costs.answer_time(backlog)).filter(|&time| time <= 8 * spin).unwrap_or_default())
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

    fn recallable(&mut self) -> usize {
        self.held() + self.zcopy.outgoing.pending()
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        let arrived = self.recall_fills(to);
        self.outgoing.append_to(self.peer_consumed, to, self.held());
        self.peer_consumed + arrived
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        let count = into.remaining().min(self.available());
        let mut left = count;
        while left != 0 {
            let step = if peek { left } else { self.step(left) };
            let get = || self.incoming.get(self.consumed, into, step);
            if !self.zcopy.costs.time_copy(step, || self.resources.device.now(), get) {
                break;
            }
            left -= step;
            if !peek {
                self.consumed += step as u64;
                self.transmit(false);
            }
        }
        count - left
    }

    fn unread(&mut self) -> (u64, usize) {
        (self.consumed + self.zcopy.incoming.received, self.available() + self.peer_offers().len)
    }

    fn bell(&self) -> Fd {
        self.resources.device.bell()
    }

    fn alarm(&self) -> Option<Fd> {
        Some(self.resources.device.alarm())
    }

    fn has_failed(&mut self) -> bool {
        self.refresh().contains(Flags::DOWN) || self.resources.device.is_alarmed()
    }

    fn arm(&mut self, _interest: WakeFor) {
        // The queue stays armed until its event has been taken, so the channel never holds two.
        if !std::mem::replace(&mut self.is_armed, true) {
            self.resources.device.arm();
        }
    }

    fn clear_bell(&mut self) {
        if self.resources.device.take_bell_event() {
            self.is_armed = false;
        } else if self.resources.device.is_alarmed() {
            self.fault |= Flags::DOWN;
        }
    }

    fn confirm(&mut self) -> bool {
        self.is_checked = false;
        self.transmit(true);
        if self.is_iwarp() {
            self.time_silence();
        }
        !self.has_unposted() && self.requests.are_done()
    }

    fn handle_timeout(&mut self) {
        self.end_long_silence();
    }

    fn awaits_answer(&self) -> bool {
        self.silent_since.is_some()
    }

    fn is_backed_up(&self) -> bool {
        // A burst counts for its whole length. Otherwise the bell would be watched and unwatched again for every batch.
        self.has_unposted() || self.is_burst_in_flight() || self.zcopy.outgoing.unanswered.is_some()
    }

    fn stop(&mut self) {
        self.resources.device.stop();
        self.fault |= Flags::DOWN;
        self.poll_completions();
        self.is_stopped = true;
    }

    fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        Some(self)
    }
}
