//! A lane that behaves as rdma does: packets take time and can be lost, and every one costs a credit.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use super::{Cable, Medium, Signal, Wire, zcopy};
use crate::lane::{Lane, Traits, WakeFor, Zcopy};
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::wire::{Flags, Status};

// The real lane's scheme, with so few receives that short runs use them up.
const RECEIVES: u32 = 14;
pub(super) const PAYLOAD_RESERVE: u32 = 8;
const MESSAGE_RESERVE: u32 = 2;
const RETURN_BATCH: u32 = 4;
const RETRY_LIMIT: Duration = Duration::from_millis(500);

pub(super) enum Body {
    Payload(usize),
    Status(Status),
    Zcopy(zcopy::Message),
}

struct Packet {
    body: Body,
    bytes: usize,
    receives: u32,
}

enum Completion {
    Sent(u64),
    Received(Packet),
    Failed,
}

#[derive(Default)]
pub(super) struct Queues {
    posted: usize,
    pub peer_consumed: usize,
    pub arrived: usize,
    credited: usize,
    pub credits_spent: u32,
    reposted: u32,
    pub messages: VecDeque<Body>,
    /// Requests on their way, and whether each is signalled. One that only asks for a completion has no packet.
    flight: VecDeque<(Option<Packet>, bool)>,
    /// The last request that was posted, signalled, delivered and completed, each counted from 1.
    requests: u64,
    signalled: u64,
    delivered: u64,
    completed: u64,
    /// A signalled request that was delivered, and whose acknowledgement is on its way.
    unacknowledged: Option<u64>,
    completions: VecDeque<Completion>,
    fails_at: Option<Instant>,
    peer: Status,
    armed: bool,
    stopped: bool,
}

impl Queues {
    pub fn credits(&self) -> u32 {
        RECEIVES - self.credits_spent
    }

    fn post(&mut self, packet: Option<Packet>, signalled: bool) {
        self.requests += 1;
        if signalled {
            self.signalled = self.requests;
        }
        self.flight.push_back((packet, signalled));
    }
}

/// Something that the network can do next, for one side.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    Deliver(usize),
    Acknowledge(usize),
    Disconnect(usize),
    TimeOut(usize),
}

impl Wire {
    /// Sets the clock, lists what can happen now, and returns when that may change by itself.
    pub fn moves(&mut self, now: Instant, mut list: impl FnMut(Move)) -> Option<Instant> {
        self.now = now;
        for side in (0..2).filter(|_| self.kind == Medium::Rdma) {
            let (can_deliver, peer_dropped) = (self.can_deliver(side), self.ports[1 - side].dropped);
            let port = &mut self.ports[side];
            let queues = &mut port.queues;
            let can_acknowledge = queues.unacknowledged.is_some() && !self.cut && !queues.stopped;
            let is_waiting = !queues.stopped && (!queues.flight.is_empty() || queues.unacknowledged.is_some());
            let is_stuck = is_waiting && !can_deliver && !can_acknowledge;
            queues.fails_at = is_stuck.then(|| queues.fails_at.unwrap_or(now + RETRY_LIMIT));
            let moves = [
                (can_deliver, Move::Deliver(side)),
                (can_acknowledge, Move::Acknowledge(side)),
                (peer_dropped && !port.dropped && !port.alarm.level && !self.cut, Move::Disconnect(side)),
                (queues.fails_at.is_some_and(|time| time <= now), Move::TimeOut(side)),
            ];
            moves.into_iter().filter(|possible| possible.0).for_each(|possible| list(possible.1));
        }
        Instant::earliest(self.ports[0].queues.fails_at, self.ports[1].queues.fails_at)
    }

    pub fn make(&mut self, chosen: Move) {
        match chosen {
            Move::Deliver(side) => {
                let queues = &mut self.ports[side].queues;
                let (packet, signalled) = queues.flight.pop_front().expect("a request is on its way");
                queues.delivered += 1;
                if signalled {
                    queues.unacknowledged = Some(queues.delivered);
                }
                if let Some(packet) = packet {
                    self.complete(1 - side, Completion::Received(packet));
                }
            }
            Move::Acknowledge(side) => {
                if let Some(request) = self.ports[side].queues.unacknowledged.take() {
                    self.complete(side, Completion::Sent(request));
                }
            }
            Move::Disconnect(side) => self.ports[side].alarm = Signal::RAISED,
            Move::TimeOut(side) => {
                self.ports[side].queues.stopped = true;
                self.complete(side, Completion::Failed);
            }
        }
    }

    pub(super) fn can_deliver(&self, side: usize) -> bool {
        !self.cut && !self.ports[side].queues.flight.is_empty() && self.ports.iter().all(|port| !port.queues.stopped)
    }

    fn complete(&mut self, side: usize, completion: Completion) {
        let port = &mut self.ports[side];
        port.queues.completions.push_back(completion);
        if port.queues.armed && !port.bell.level {
            port.bell = Signal::RAISED;
        }
    }

    pub(super) fn poll_completions(&mut self, side: usize) {
        let any = !self.ports[side].queues.completions.is_empty();
        while let Some(completion) = self.ports[side].queues.completions.pop_front() {
            let port = &mut self.ports[side];
            let queues = &mut port.queues;
            match completion {
                Completion::Sent(request) => queues.completed = request,
                Completion::Failed => port.fault |= Flags::DOWN,
                Completion::Received(packet) => {
                    queues.reposted += 1;
                    queues.peer_consumed += packet.bytes;
                    queues.credits_spent -= packet.receives;
                    match packet.body {
                        Body::Payload(count) => queues.arrived += count,
                        Body::Status(status) => queues.peer = status,
                        Body::Zcopy(message) => self.handle_zcopy(side, message),
                    }
                }
            }
        }
        if any {
            self.transmit(side, false);
        }
    }

    pub(super) fn send_message(&mut self, side: usize, body: Body) {
        self.ports[side].queues.messages.push_back(body);
        self.transmit(side, false);
    }

    fn transmit(&mut self, side: usize, confirm: bool) {
        let port = &mut self.ports[side];
        let queues = &mut port.queues;
        while port.fault.is_empty() {
            let (credits, unposted) = (queues.credits(), port.written.len() - queues.posted);
            let reserve = if queues.messages.is_empty() { PAYLOAD_RESERVE } else { MESSAGE_RESERVE };
            let owes_bytes = port.consumed - queues.credited >= self.capacity / 4 && credits > MESSAGE_RESERVE;
            let (body, signalled) = if unposted != 0 && credits > reserve {
                queues.posted += unposted;
                (Body::Payload(unposted), false)
            } else if unposted == 0
                && credits > MESSAGE_RESERVE
                && let Some(body) = queues.messages.pop_front()
            {
                let awaited = matches!(body, Body::Status(_) | Body::Zcopy(zcopy::Message::Filled(_)));
                (body, awaited)
            } else if owes_bytes || (queues.reposted >= RETURN_BATCH && credits > 0) {
                (Body::Payload(0), confirm)
            } else {
                if confirm && queues.signalled != queues.requests {
                    queues.post(None, true);
                    port.empty_requests += 1;
                }
                return;
            };
            queues.credits_spent += 1;
            let bytes = port.consumed - std::mem::replace(&mut queues.credited, port.consumed);
            let receives = std::mem::take(&mut queues.reposted);
            queues.post(Some(Packet { body, bytes, receives }), signalled);
        }
    }

    pub(super) fn held(&self, side: usize) -> &[u8] {
        &self.ports[side].written[self.ports[side].queues.peer_consumed..]
    }

    pub(super) fn available(&self, side: usize) -> &[u8] {
        &self.ports[1 - side].written[self.ports[side].consumed..self.ports[side].queues.arrived]
    }

    fn is_backed_up(&self, side: usize) -> bool {
        let port = &self.ports[side];
        port.queues.posted != port.written.len() || !port.queues.messages.is_empty()
    }

    pub(super) fn confirm(&mut self, side: usize) -> bool {
        self.transmit(side, true);
        let queues = &self.ports[side].queues;
        !self.is_backed_up(side) && queues.completed == queues.requests
    }

    pub(super) fn arm(&mut self, side: usize) {
        self.ports[side].queues.armed = true;
    }

    pub(super) fn drain_bell(&mut self, side: usize) {
        let port = &mut self.ports[side];
        port.queues.armed &= !std::mem::take(&mut port.bell).level;
    }

    pub(super) fn stop(&mut self, side: usize) {
        self.ports[side].queues.stopped = true;
        // The receives that are flushed ring the bell.
        self.complete(side, Completion::Failed);
        self.ports[side].fault |= Flags::DOWN;
        self.poll_completions(side);
    }
}

pub(super) struct Delayed {
    pub cable: Cable,
    pub side: usize,
    pub traits: Traits,
}

impl Lane for Delayed {
    fn traits(&self) -> Traits {
        self.traits
    }

    fn refresh(&mut self) -> Flags {
        let mut wire = self.cable.wire();
        wire.poll_completions(self.side);
        wire.ports[self.side].queues.peer.flags | wire.ports[self.side].fault
    }

    fn peer_status(&self) -> Status {
        self.cable.wire().ports[self.side].queues.peer
    }

    fn publish(&mut self, status: Status) {
        self.cable.wire().send_message(self.side, Body::Status(status));
    }

    fn write(&mut self, from: &mut Source) -> usize {
        let mut wire = self.cable.wire();
        assert!(!wire.ports[self.side].transfers.is_offering(), "a write overtook an offer");
        let room = wire.capacity - wire.held(self.side).len();
        let count = from.append_to(&mut wire.ports[self.side].written, room);
        wire.transmit(self.side, false);
        count
    }

    fn is_writable(&mut self) -> bool {
        self.traits.capacity - self.cable.wire().held(self.side).len() >= self.traits.low_water()
    }

    fn unconsumed(&mut self) -> (u64, usize) {
        let wire = self.cable.wire();
        let port = &wire.ports[self.side];
        let offset = port.queues.peer_consumed + port.transfers.sent;
        (offset as u64, wire.held(self.side).len() + port.transfers.doubtful.len())
    }

    fn recall(&mut self, to: &mut Vec<u8>) -> u64 {
        let offset = self.unconsumed().0;
        let mut wire = self.cable.wire();
        to.append(&mut wire.ports[self.side].transfers.doubtful);
        to.extend_from_slice(wire.held(self.side));
        offset
    }

    fn read(&mut self, into: &mut Sink, peek: bool) -> usize {
        let mut wire = self.cable.wire();
        let count = into.fill(wire.available(self.side));
        if !peek && count != 0 {
            wire.ports[self.side].consumed += count;
            wire.transmit(self.side, false);
        }
        count
    }

    fn unread(&mut self) -> (u64, usize) {
        let wire = self.cable.wire();
        let port = &wire.ports[self.side];
        let offered = if port.fault.is_empty() { port.transfers.offered() } else { 0 };
        ((port.consumed + port.transfers.received) as u64, wire.available(self.side).len() + offered)
    }

    fn bell(&self) -> RawFd {
        -1
    }

    fn arm(&mut self, _interest: WakeFor) {
        self.cable.wire().arm(self.side);
    }

    fn drain_bell(&mut self) {
        self.cable.wire().drain_bell(self.side);
    }

    fn alarm(&self) -> Option<RawFd> {
        Some(-1)
    }

    fn confirm(&mut self) -> bool {
        self.cable.wire().confirm(self.side)
    }

    fn is_backed_up(&self) -> bool {
        self.cable.wire().is_backed_up(self.side)
    }

    fn stop(&mut self) {
        self.cable.wire().stop(self.side);
    }

    fn zcopy(&mut self) -> Option<&mut dyn Zcopy> {
        Some(self)
    }
}

impl Drop for Delayed {
    fn drop(&mut self) {
        let port = &mut self.cable.wire().ports[self.side];
        (port.dropped, port.queues.stopped) = (true, true);
    }
}
