//! Tests a new queue pair, so that a faulty card or path is found before any payload depends on it.
//!
//! Each end sends one of each kind of request, all at once, and checks the peer's. It is done once those were right and
//! its own have arrived. There is no message for success: an end whose test fails hangs up, and no payload is sent
//! before the peer's status has come.
//!
//! The self-test has receives of its own, in front of the lane's. Its other memory is the two rings, which are not in use yet.

#![allow(unsafe_code, reason = "the device reads and writes the rings")]

use std::sync::Arc;
use std::time::Duration;

use zerocopy::FromBytes;

use super::iwarp;
use super::receives::supports_direct_receives;
use super::resources::{PooledResources, Resources};
use super::setup::{Introduction, Options, Unconnected};
use crate::device::{Completion, Device, Grant, WorkRequest};
use crate::lane::Lane;
use crate::lane::ring::Ring;
use crate::link::Link;
use crate::sys;
use crate::sys::clock::Instant;
use crate::wire::iwarp::Envelope;
use crate::wire::rdma::{Capabilities, Immediate, Message, SELF_TEST_RECEIVES, Sequence};

const LARGEST_MTU: usize = 4096;
/// The length of the requests that stand for zero copy. No device takes it inline.
const FILL: usize = 256;
const SHORT_WRITE: usize = 8;
const LAST_MESSAGE: Message = Message::Filled { len: FILL as u32 };

// Offsets in the rings. All fit in the smallest ring. The outgoing one starts with the pattern, and the writes copy
// that.
const PATTERN_LEN: usize = LARGEST_MTU + 512;
const FILL_AT: usize = PATTERN_LEN - FILL;
const RECEIVES_AT: usize = PATTERN_LEN;
const MESSAGE_AT: usize = RECEIVES_AT + SELF_TEST_RECEIVES as usize * FILL;

/// The id of the last request. The others have none.
const LAST: u64 = 1;
/// The id of a window's invalidation, which comes before all transfers.
const INVALIDATION: u64 = 2;

/// What has gone wrong, as the reason's detail shows it.
pub type Failure = &'static str;

static PATTERN: [u8; PATTERN_LEN] = {
    let mut bytes = [0; PATTERN_LEN];
    let mut at = 0;
    while at < PATTERN_LEN {
        bytes[at] = (at % 251) as u8 + 1;
        at += 1;
    }
    bytes
};

fn read(ring: &Ring, at: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ring.append_to(at as u64, &mut bytes, len);
    bytes
}

fn check(bytes: &[u8], offset: usize, failure: Failure) -> Result<(), Failure> {
    PATTERN[offset..].starts_with(bytes).then_some(()).ok_or(failure)
}

/// How many of the peer's requests use up a receive. Its fill does only if that is a direct receive.
fn arrivals(grant: Grant) -> u32 {
    SELF_TEST_RECEIVES - u32::from(!supports_direct_receives(grant))
}

impl<D: Device> Unconnected<D> {
    /// For a lane that a [`SelfTest`] makes. The receive queue must be empty.
    pub fn for_self_test(resources: PooledResources<D>, options: Options) -> sys::Result<Self> {
        post_receives(&resources)?;
        Self::new(resources, options)
    }
}

fn post_receives<D: Device>(Resources { device, memory }: &Resources<D>) -> sys::Result<()> {
    // SAFETY: the ring is gone before the memory.
    let (outgoing, _) = unsafe { memory.rings(memory.ring_size()) };
    outgoing.put_slice(0, &PATTERN);
    // The last connection's self-test has left the expected bytes here, which would let this one pass wrongly.
    outgoing.put_slice(RECEIVES_AT as u64, &[0; MESSAGE_AT - RECEIVES_AT]);
    outgoing.put_slice(MESSAGE_AT as u64, &LAST_MESSAGE.encode());
    let starts = (0..arrivals(device.grant()) as usize).map(|index| outgoing.at(RECEIVES_AT + index * FILL) as usize);
    // SAFETY: the ring is registered, and outlives the device. The lane fills it only once these have completed.
    unsafe { device.post_receives(starts.map(|start| (start..start + FILL, memory.local_key()))) }
}

/// The fields drop in this order.
pub struct SelfTest<D: Device> {
    window: Option<D::Window>,
    outgoing: Ring,
    incoming: Ring,
    own: Unconnected<D>,
    peer: Introduction,
    link: Arc<Link>,
    own_sequence: Sequence,
    peer_sequence: Sequence,
    /// The bytes that this end has written to the peer's ring, and the peer to ours.
    written: usize,
    arrived: usize,
    arrivals: u32,
    is_delivered: bool,
    is_armed: bool,
    /// What the peer's lane has sent, if its self-test was over first.
    early: Vec<Completion>,
    since: Instant,
    /// How long connecting has taken.
    setup: Duration,
}

impl<D: Device> SelfTest<D> {
    /// `own` is from [`Unconnected::for_self_test`], and began to connect at `since`.
    pub fn new(own: Unconnected<D>, peer: Introduction, link: Arc<Link>, since: Instant) -> Self {
        // SAFETY: the self-test holds both the rings and their memory.
        let (outgoing, incoming) = unsafe { own.resources.memory.rings(own.resources.memory.ring_size()) };
        Self {
            window: None,
            outgoing,
            incoming,
            setup: own.device().now().since(since),
            own,
            peer,
            link,
            own_sequence: Sequence::default(),
            peer_sequence: Sequence::default(),
            written: 0,
            arrived: 0,
            arrivals: 0,
            is_delivered: false,
            is_armed: false,
            early: Vec::new(),
            since,
        }
    }

    pub fn device(&self) -> &D {
        self.own.device()
    }

    /// Returns whether the test has passed. If not, call it again when the device's bell rings.
    pub fn step(&mut self) -> Result<bool, Failure> {
        self.advance().inspect_err(|_| self.link.note_failure(self.since, self.device().now()))
    }

    pub fn into_lane(mut self) -> Box<dyn Lane> {
        // Otherwise a peer could claim a write that it has not made, and the program would read the pattern.
        self.incoming.put_slice(0, &[0; PATTERN_LEN]);
        let mut lane = self.own.into_rdma(self.peer, self.link, self.setup);
        (lane.own_sequence, lane.peer_sequence, lane.is_armed) = (self.own_sequence, self.peer_sequence, self.is_armed);
        lane.zcopy.incoming.spare_windows.extend(self.window.take());
        self.early.into_iter().for_each(|completion| lane.take_completion(completion));
        Box::new(lane)
    }

    fn has_all(&self) -> bool {
        self.arrivals == arrivals(self.device().grant())
    }

    fn advance(&mut self) -> Result<bool, Failure> {
        if self.written == 0 {
            self.try_window()?;
            self.send_all()?;
        }
        self.is_armed = self.is_armed && !self.device().take_bell_event();
        loop {
            let batch = self.device().poll();
            let is_idle = batch.len() == 0;
            for completion in batch {
                if !self.complete(completion)? {
                    return Ok(false);
                }
            }
            if self.has_all() && self.is_delivered {
                return Ok(true);
            } else if is_idle && std::mem::replace(&mut self.is_armed, true) {
                return Ok(false);
            } else if is_idle {
                self.device().arm();
            }
        }
    }

    /// Gives the request immediate data, which holds its length.
    fn announced(&mut self, request: WorkRequest) -> WorkRequest {
        let immediate = Immediate { bytes: request.len, is_send: request.remote.is_none(), receives: 0 };
        WorkRequest { immediate: Some(self.own_sequence.tag(immediate)), ..request }
    }

    fn request(&self, at: usize, len: usize, remote: Option<(u64, u32)>) -> WorkRequest {
        let start = self.outgoing.at(at) as usize;
        let local_key = self.own.resources.memory.local_key();
        WorkRequest { start, len: len as u32, local_key, remote, ..WorkRequest::default() }
    }

    fn write_at(&self, at: usize, len: usize) -> WorkRequest {
        self.request(at, len, Some((self.peer.ring.address.wrapping_add(at as u64), self.peer.ring.key)))
    }

    fn next_write(&mut self, len: usize) -> WorkRequest {
        self.written += len;
        self.announced(self.write_at(self.written - len, len))
    }

    fn post<const N: usize>(&self, requests: [WorkRequest; N]) -> Result<(), Failure> {
        const { assert!(N <= iwarp::BATCH) };
        // SAFETY: all lie in the outgoing ring, which is registered and is not changed before they complete.
        unsafe { iwarp::post(&self.own.resources, self.peer.ring, &requests) }.or(Err("the device refused a request"))
    }

    /// It comes first, since Soft-RoCE fails a bind that it meets again while it repeats lost requests.
    fn try_window(&mut self) -> Result<(), Failure> {
        let Resources { device, memory } = &*self.own.resources;
        self.window = (!supports_direct_receives(device.grant())).then(|| device.new_window()).flatten();
        let Some(window) = &mut self.window else { return Ok(()) };
        let start = self.outgoing.at(FILL_AT) as usize;
        // SAFETY: the window goes before the memory, and is void again before any request reaches the peer.
        let key = unsafe { device.bind(0, window, memory.local(), start..start + FILL) };
        key.and_then(|key| device.invalidate(INVALIDATION, key)).or(Err("the device refused a memory window"))
    }

    fn send_all(&mut self) -> Result<(), Failure> {
        let Grant { inline, fabric, .. } = self.device().grant();
        // With its address and its immediate data, it makes the largest packet that a lane can send.
        let full_packet = (128 << self.own.common_mtu(self.peer)).min(LARGEST_MTU);
        // iWARP sends a short write inside its envelope, which is inline.
        let short = if fabric.is_iwarp() { SHORT_WRITE } else { SHORT_WRITE.max(inline as usize) };
        // The empty writes follow others in one chain, where a provider may wrongly report the previous request's
        // length for them.
        let [short, long, empty] = [short, full_packet, 0].map(|len| self.next_write(len));
        self.post([short, long, empty, self.write_at(self.written, 0)])?;
        if self.peer.capabilities.contains(Capabilities::POSTS_DIRECT_RECEIVES) {
            let fill = self.announced(self.request(0, FILL, None));
            self.post([fill])?;
        }
        let message = self.announced(self.request(MESSAGE_AT, Message::LEN, None));
        self.post([self.write_at(FILL_AT, FILL), WorkRequest { id: LAST, is_signalled: true, ..message }])
    }

    /// Returns false if the peer has hung up, which its alarm will say too.
    fn complete(&mut self, completion: Completion) -> Result<bool, Failure> {
        match completion {
            Completion::Sent { id } => self.is_delivered |= id == LAST,
            Completion::Arrived { .. } if self.has_all() => self.early.push(completion),
            Completion::Arrived { len, immediate } => self.handle_arrival(len, immediate)?,
            Completion::Failed if self.device().grant().fabric.is_iwarp() => return Ok(false),
            Completion::Failed => {
                return Err("a request failed, as when the path drops large packets");
            }
        }
        Ok(true)
    }

    fn handle_arrival(&mut self, len: u32, immediate: Option<u32>) -> Result<(), Failure> {
        const WRONG_COMPLETION: Failure = "a completion had the wrong length or immediate data";
        let received = read(&self.outgoing, RECEIVES_AT + self.arrivals as usize * FILL, FILL);
        self.arrivals += 1;
        let (envelope, _) = Envelope::read_from_prefix(&received).expect("a receive is longer than an envelope");
        let ((len, enclosed), bits) = match (immediate, self.device().grant().fabric.is_iwarp()) {
            (Some(bits), false) => ((len, &[][..]), bits),
            (None, true) => (envelope.open().ok_or(WRONG_COMPLETION)?, envelope.immediate.get()),
            _ => return Err(WRONG_COMPLETION),
        };
        let immediate = self.peer_sequence.accept(bits).filter(|it| it.bytes == len).ok_or(WRONG_COMPLETION)?;
        let len = len as usize;
        let body = if enclosed.is_empty() { &received[..] } else { enclosed };
        match (self.has_all(), immediate.is_send) {
            (false, true) if len == FILL => check(body, 0, "a send arrived with wrong bytes"),
            (false, false) if self.arrived + len <= FILL_AT => {
                let at = self.arrived;
                self.arrived += len;
                self.incoming.put_slice(at as u64, enclosed);
                check(&read(&self.incoming, at, len), at, "a write arrived with wrong bytes")
            }
            (true, true) if body.get(..len) == Some(&LAST_MESSAGE.encode()) => {
                let fill = read(&self.incoming, FILL_AT, FILL);
                check(&fill, FILL_AT, "a write with no immediate data arrived with wrong bytes")
            }
            _ => Err("a message arrived with wrong bytes"),
        }
    }
}
