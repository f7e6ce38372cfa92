//! A lane over one RC queue pair.
//!
//! A sender copies into its own ring, and writes the same bytes to the same place in the peer's, with immediate data.
//! The completion tells the receiver how much came, and the immediate data returns credit. So a small message is one
//! work request and one packet.

mod memory;
mod post;
mod rendezvous;
mod zcopy;

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::time::Duration;

use memory::Memory;

use super::ring::Ring;
use super::{Interest, Kind, Lane, Traits, Zcopy};
use crate::sys::Result;
use crate::sys::buffers::{Sink, Source};
use crate::sys::verbs::{CmId, Completion, QueuePair};
use crate::wire::rdma::{Credit, Message, RECEIVES, Remote};
use crate::wire::{Flags, Status};

pub(crate) use memory::forget_pinned;
pub use rendezvous::{Options, could_reach, load_libraries, start};

/// The depth of the send queue: every receive that the peer has, and requests that wait for a signalled one.
const SENDS: u32 = 256;
/// The longest read that takes the short cut.
const SHORT: usize = 4 << 10;

/// A queue pair and its memory, before it has a peer. The fields drop in this order.
struct Unconnected {
    pair: QueuePair,
    memory: Memory,
}

impl Unconnected {
    fn new(id: &CmId, ring_size: usize, budget: usize) -> Result<Self> {
        let domain = id.domain()?;
        let memory = Memory::new(&domain, ring_size, budget)?;
        let unconnected = Self { pair: QueuePair::new(&domain, SENDS, RECEIVES)?, memory };
        unconnected.pair.initialise(id)?;
        (0..RECEIVES).try_for_each(|slot| unconnected.memory.post_receive(&unconnected.pair, slot))?;
        Ok(unconnected)
    }
}

/// The rings' offsets count only bytes that were copied. Stream offsets add those that went by zero copy.
struct Rdma {
    // The queue pair drops first, so the device is done with all memory before any of it goes.
    pair: QueuePair,
    zcopy: zcopy::Transfers,
    outgoing: Ring,
    incoming: Ring,
    memory: Memory,
    id: CmId,
    peer_ring: Remote,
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
    /// Receives complete in order, so this counts out their slots.
    receives: u32,
    requests: post::Requests,
    unanswered_writes: u32,
    short_writes: u32,
    /// Messages that wait for credit, behind the payload that was written before them.
    messages: VecDeque<Message>,

    peer: Status,
    fault: Flags,
    armed: bool,
    /// Whether the device has let go of all memory.
    is_stopped: bool,
}

impl Rdma {
    fn new(id: CmId, own: Unconnected, peer_ring: Remote, peer_number: u32, setup: Duration, options: Options) -> Self {
        let Unconnected { pair, memory } = own;
        let capacity = memory.ring_size().min(peer_ring.len as usize);
        // SAFETY: the memory lives beside the rings.
        let (outgoing, incoming) = unsafe { memory.rings(capacity) };
        let traits =
            Traits { kind: Kind::Rdma, capacity, identity: pair.number().into(), peer_identity: peer_number.into() };
        Self {
            pair,
            zcopy: zcopy::Transfers::new(setup, options.locked_memory),
            options,
            is_stopped: false,
            outgoing,
            incoming,
            memory,
            id,
            peer_ring,
            traits,
            window: capacity,
            written: 0,
            posted: 0,
            peer_consumed: 0,
            arrived: 0,
            consumed: 0,
            credited: 0,
            credits: RECEIVES,
            reposted: 0,
            receives: 0,
            requests: post::Requests::default(),
            unanswered_writes: 0,
            short_writes: 0,
            messages: VecDeque::with_capacity(4),
            peer: Status::default(),
            fault: Flags::empty(),
            armed: false,
        }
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
            let batch = self.pair.poll();
            let count = batch.len();
            for completion in batch {
                if self.complete(completion).is_none() {
                    self.fault |= Flags::BROKEN;
                }
            }
            any |= count != 0;
            if count < QueuePair::BATCH {
                break;
            }
        }
        if any {
            self.transmit(false);
        }
    }

    /// `None` if the peer has broken the protocol.
    fn complete(&mut self, completion: Completion) -> Option<()> {
        match completion {
            _ if self.fault.contains(Flags::BROKEN) => {}
            Completion::Sent { id } => {
                self.requests.complete(id).into_iter().for_each(|time| self.zcopy.costs.note_round_trip(time))
            }
            Completion::Written { len, immediate } => {
                self.take_receive(immediate)?;
                if len != 0 {
                    self.unanswered_writes = 0;
                }
                (self.available() + len as usize <= self.traits.capacity).then(|| self.arrived += u64::from(len))?;
            }
            Completion::Received { len, immediate } => {
                let bytes = self.memory.message(self.receives % RECEIVES);
                self.take_receive(immediate)?;
                match Message::decode(&bytes).filter(|_| len as usize == Message::LEN)? {
                    Message::Status(status) => self.peer = Status { flags: self.peer.flags | status.flags, ..status },
                    message => self.handle_zcopy(message)?,
                }
            }
            Completion::Unexpected => return None,
            Completion::Failed => self.fault |= Flags::DOWN,
        }
        Some(())
    }

    /// Posts the used receive again, and takes the credit that came with it.
    fn take_receive(&mut self, immediate: u32) -> Option<()> {
        if self.fault.is_empty() && self.memory.post_receive(&self.pair, self.receives % RECEIVES).is_err() {
            self.fault |= Flags::DOWN;
        }
        self.receives = self.receives.wrapping_add(1);
        self.reposted += 1;
        let credit = Credit::decode(immediate);
        let (peer_consumed, credits) = (self.peer_consumed + u64::from(credit.bytes), self.credits + credit.receives);
        (peer_consumed <= self.posted && credits <= RECEIVES && self.reposted <= RECEIVES)
            .then(|| (self.peer_consumed, self.credits) = (peer_consumed, credits))
    }
}

impl Lane for Rdma {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        self.poll_completions();
        self.peer.flags | self.fault
    }

    fn peer_status(&self) -> Status {
        self.peer
    }

    fn publish(&mut self, status: Status) {
        self.send_message(Message::Status(status));
    }

    fn write(&mut self, from: &mut Source) -> usize {
        let count = from.remaining().min(self.room());
        self.zcopy.costs.time_copy(count, || self.outgoing.put(self.written, from, count));
        self.written += count as u64;
        self.transmit(false);
        count
    }

    fn write_short(&mut self, message: &[u8], unwelcome: Flags) -> bool {
        // Now and then the long way is taken, to see whether what is gathered can go.
        self.short_writes = self.short_writes.wrapping_add(1);
        let is_easy =
            self.is_gathering(message.len()) && !self.short_writes.is_multiple_of(16) && message.len() <= self.room();
        if !is_easy || (self.peer.flags | self.fault).intersects(unwelcome) {
            return false;
        }
        self.outgoing.put_slice(self.written, message);
        self.written += message.len() as u64;
        true
    }

    fn read_short(&mut self, into: &mut [MaybeUninit<u8>], unwelcome: Flags) -> usize {
        if into.len() > self.available().min(SHORT) || (self.peer.flags | self.fault).intersects(unwelcome) {
            return 0;
        }
        self.incoming.get_slice(self.consumed, into);
        self.consumed += into.len() as u64;
        self.transmit(false);
        into.len()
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
        (self.peer_consumed + self.zcopy.outgoing.sent, self.held() + self.zcopy.outgoing.doubtful.len())
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        to.append(&mut self.zcopy.outgoing.doubtful);
        self.outgoing.append_to(self.peer_consumed, to, self.held());
        self.peer_consumed + self.zcopy.outgoing.sent
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        let count = into.remaining().min(self.available());
        self.zcopy.costs.time_copy(count, || self.incoming.get(self.consumed, into, count));
        if !peek && count != 0 {
            self.consumed += count as u64;
            self.transmit(false);
        }
        count
    }

    fn unread(&mut self) -> (u64, usize) {
        (self.consumed + self.zcopy.incoming.received, self.available() + self.peer_offers().len)
    }

    fn bell(&self) -> RawFd {
        self.pair.bell()
    }

    fn alarm(&self) -> Option<RawFd> {
        // Once connected, every rdma_cm event is bad news.
        Some(self.id.channel().fd())
    }

    fn arm(&mut self, _interest: Interest) {
        // The queue stays armed until its event has been taken, so the channel never holds two.
        if !std::mem::replace(&mut self.armed, true) {
            self.pair.arm();
        }
    }

    fn drain_bell(&mut self) {
        self.armed &= !self.pair.drain_bell();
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
        self.pair.stop();
        self.fault |= Flags::DOWN;
        self.poll_completions();
        self.is_stopped = true;
    }

    fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        Some(self)
    }
}
