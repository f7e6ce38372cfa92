//! One TCP connection as Linux has it, and the clock.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;

use super::random::Random;
use crate::lane::Leftover;
use crate::stream::{Kernel, TcpOffsets, TcpState};
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};
use crate::wire::{Nonce, Record};

/// More system calls than this in one step mean an endless loop.
const MOST_CALLS: u32 = 10_000;
/// It is less than the largest ring, so that a hand-back may have to wait for room.
const LARGEST_BUFFER: usize = 256;
const EVERY_EVENT: Events = Events::all();

#[derive(Default)]
pub struct Endpoint {
    pub reluctance: u32,
    pub send_buffer: usize,
    pub receive_buffer: usize,
    pub program_aborts: bool,
    /// The events that an edge-triggered waiter has been woken for.
    pub edges: Events,
    pub written: u64,
    pub closed: bool,
    pub is_indispensable: bool,
    /// Whether it has lost its connection for a refill. The model lets it send nothing more.
    pub is_refilled: bool,
    /// Nothing that it sends arrives before this.
    pub delayed_until: Instant,
    outgoing: VecDeque<u8>,
    incoming: VecDeque<u8>,
    arrived: u64,
    /// The first bytes of a write to an empty queue, which share a segment.
    first_segment: usize,
    /// A writer is woken only after it has found the buffer full.
    wants_room: bool,
    pub abortive: bool,
    write_shut: bool,
    read_shut: bool,
    fin_due: bool,
    fin_received: bool,
    reset_due: bool,
    /// Its bytes have drawn a reset, and will never be acknowledged.
    refused: bool,
    /// It has sent or received a reset.
    dead: bool,
    error: Option<Errno>,
}

impl Endpoint {
    pub fn has_unsent(&self) -> bool {
        !self.outgoing.is_empty()
    }

    fn is_writable(&self) -> bool {
        self.outgoing.len() <= self.send_buffer * 2 / 3
    }

    /// Whether both FINs have passed, so that there is nothing left to reset.
    fn is_finished(&self) -> bool {
        self.dead || (self.write_shut && !self.fin_due && self.fin_received)
    }

    fn die(&mut self) {
        self.dead = true;
        self.write_shut = true;
        self.read_shut = true;
        self.fin_due = false;
        self.edges = EVERY_EVENT;
    }

    fn receive_reset(&mut self) {
        if !self.is_finished() {
            self.error = Some(if self.fin_received && !self.write_shut { Errno::PIPE } else { Errno::CONNRESET });
            self.outgoing.clear();
            self.die();
        }
    }
}

pub struct Network {
    pub now: Instant,
    pub ends: [Endpoint; 2],
    pub connected: bool,
    /// Whether segments can arrive between the system calls of one step.
    pub racy: bool,
    pub calls: u32,
    random: Random,
}

impl Network {
    pub fn new(random: Random) -> Self {
        Self { now: Instant::default(), ends: Default::default(), connected: true, racy: false, calls: 0, random }
    }

    /// How many of `side`'s bytes its peer has room for.
    fn deliverable(&self, side: usize) -> usize {
        let from = &self.ends[side];
        let to = &self.ends[1 - side];
        let window = if to.closed || to.dead { usize::MAX } else { to.receive_buffer - to.incoming.len() };
        if from.refused || window < from.first_segment { 0 } else { from.outgoing.len().min(window) }
    }

    pub fn has_segment(&self, side: usize) -> bool {
        let from = &self.ends[side];
        self.connected && (self.deliverable(side) != 0 || from.reset_due || (from.fin_due && from.outgoing.is_empty()))
    }

    pub fn deliver(&mut self, side: usize) {
        let most = self.deliverable(side);
        let count = if most == 0 || !self.random.one_in(3) { most } else { self.random.size(most) };
        let [from, to] = self.ends.get_disjoint_mut([side, 1 - side]).expect("the sides differ");
        if count != 0 {
            let count = count.max(std::mem::take(&mut from.first_segment).min(most));
            if to.dead || to.closed || (to.read_shut && to.write_shut) {
                from.refused = true;
                to.receive_reset();
                to.reset_due = true;
                return;
            }
            to.incoming.extend(from.outgoing.drain(..count));
            to.arrived += count as u64;
            to.edges |= Events::IN;
            if from.is_writable() && std::mem::take(&mut from.wants_room) {
                from.edges |= Events::OUT;
            }
        } else if std::mem::take(&mut from.reset_due) {
            from.outgoing.clear();
            from.first_segment = 0;
            to.receive_reset();
        } else if to.dead {
            from.fin_due = false;
            to.reset_due = true;
        } else {
            from.fin_due = false;
            to.fin_received = true;
            to.read_shut = true;
            to.edges = EVERY_EVENT;
        }
    }

    /// What is on the wire already still arrives, and the rest is lost.
    fn send_reset(&mut self, side: usize) {
        let sent = self.random.below(self.deliverable(side) + 1);
        let end = &mut self.ends[side];
        if !end.is_finished() {
            end.outgoing.truncate(if sent < end.first_segment { 0 } else { sent });
            end.reset_due = true;
        }
        end.incoming.clear();
        end.die();
    }
}

/// One end's descriptor.
#[derive(Clone)]
pub struct Socket {
    pub network: Rc<RefCell<Network>>,
    pub side: usize,
}

impl Socket {
    /// What all holders together have written and read.
    pub fn offsets(&self) -> TcpOffsets {
        let end = self.end();
        TcpOffsets { written: end.written, read: end.arrived - end.incoming.len() as u64 }
    }

    pub fn end(&self) -> RefMut<'_, Endpoint> {
        RefMut::map(self.network.borrow_mut(), |network| &mut network.ends[self.side])
    }

    /// Starts a system call.
    fn enter(&self) -> RefMut<'_, Endpoint> {
        let mut network = self.network.borrow_mut();
        let peer = 1 - self.side;
        network.calls += 1;
        assert!(network.calls < MOST_CALLS, "a call loops without end");
        let is_due = network.racy && network.has_segment(peer) && network.ends[peer].delayed_until <= network.now;
        if is_due && network.random.one_in(4) {
            network.deliver(peer);
        }
        drop(network);
        self.end()
    }

    fn is_connected(&self) -> bool {
        self.network.borrow().connected
    }

    /// As [`Kernel::poll`], for a waiter that is already asleep.
    pub fn events(&self, wanted: Events) -> Events {
        let connected = self.is_connected();
        let mut end = self.end();
        end.wants_room |= !end.is_writable();
        let events = [
            (!end.incoming.is_empty(), Events::IN),
            (end.read_shut, Events::IN | Events::RDHUP),
            (end.write_shut || (connected && end.is_writable()), Events::OUT),
            (end.read_shut && end.write_shut, Events::HUP),
            (end.error.is_some(), Events::ERR),
        ];
        events.iter().filter(|event| event.0).map(|event| event.1).collect::<Events>() & (wanted | Events::UNASKED)
    }

    pub fn close(&mut self) {
        let mut end = self.end();
        end.closed = true;
        if end.abortive || end.program_aborts || !end.incoming.is_empty() {
            drop(end);
            self.network.borrow_mut().send_reset(self.side);
        } else {
            end.fin_due |= !std::mem::replace(&mut end.write_shut, true);
        }
    }
}

impl Kernel for Socket {
    fn now(&mut self) -> Instant {
        self.network.borrow().now
    }

    fn reluctance(&mut self) -> u32 {
        self.end().reluctance
    }

    fn nonce(&mut self) -> Option<Nonce> {
        let random = &mut self.network.borrow_mut().random;
        Some((u128::from(random.next()) << 64 | u128::from(random.next() << 8)).to_le_bytes())
    }

    fn send(&mut self, from: &mut Source, _flags: i32) -> Result<usize> {
        let connected = self.is_connected();
        let mut end = self.enter();
        if let Some(error) = end.error.take().or(end.write_shut.then_some(Errno::PIPE)) {
            return Err(error);
        }
        let mut bytes = Vec::new();
        let count =
            from.append_to(&mut bytes, if connected { end.send_buffer.saturating_sub(end.outgoing.len()) } else { 0 });
        end.wants_room |= from.remaining() != 0;
        if end.outgoing.is_empty() {
            end.first_segment = count.min(Record::LEN);
        }
        end.outgoing.extend(bytes);
        end.written += count as u64;
        if count == 0 { Err(Errno::AGAIN) } else { Ok(count) }
    }

    fn receive(&mut self, into: &mut Sink, flags: i32) -> Result<usize> {
        let mut end = self.enter();
        if end.incoming.is_empty() {
            let error = if end.fin_received { None } else { end.error.take() };
            return error.or((!end.read_shut).then_some(Errno::AGAIN)).map_or(Ok(0), Err);
        }
        let count = into.fill(end.incoming.make_contiguous());
        if flags & libc::MSG_PEEK == 0 {
            end.incoming.drain(..count);
        }
        Ok(count)
    }

    fn shutdown(&mut self, how: i32) -> Result<()> {
        let mut end = self.enter();
        let was_finished = end.is_finished();
        end.read_shut |= how != libc::SHUT_WR;
        if how != libc::SHUT_RD {
            end.fin_due |= !std::mem::replace(&mut end.write_shut, true);
        }
        end.edges = EVERY_EVENT;
        if was_finished { Err(Errno(libc::ENOTCONN)) } else { Ok(()) }
    }

    fn poll(&mut self, events: Events) -> Events {
        drop(self.enter());
        self.events(events)
    }

    fn state(&mut self) -> TcpState {
        let connected = self.is_connected();
        let end = self.enter();
        match connected {
            _ if end.write_shut || end.fin_received => TcpState::Ending,
            true => TcpState::Open,
            false => TcpState::Connecting,
        }
    }

    fn arrived(&mut self) -> u64 {
        let end = self.enter();
        end.arrived + u64::from(end.fin_received)
    }

    fn unread(&mut self) -> usize {
        self.enter().incoming.len()
    }

    fn written(&mut self) -> Option<u64> {
        Some(self.enter().written)
    }

    fn unacknowledged(&mut self) -> usize {
        self.enter().outgoing.len()
    }

    fn push(&mut self) {}

    fn overfill(&mut self, from: &mut Source, _keeps_size: bool) -> Result<usize> {
        let size = self.end().send_buffer;
        self.end().send_buffer = size.max(LARGEST_BUFFER);
        let sent = self.send(from, 0);
        self.end().send_buffer = size;
        sent
    }

    fn refill(&mut self, leftover: &Leftover, is_whole: bool) {
        let mut bytes = vec![0; leftover.len()];
        leftover.peek(&mut Sink::new(&mut bytes));
        bytes.extend(&self.end().incoming);
        let is_whole = is_whole && (self.end().fin_received || self.end().error.is_none());
        self.network.borrow_mut().send_reset(self.side);
        let mut end = self.end();
        end.arrived = bytes.len() as u64;
        end.written = 0;
        end.incoming = bytes.into();
        end.fin_received = is_whole;
        end.error = (!is_whole).then_some(Errno::CONNRESET);
        end.is_refilled = true;
    }

    fn set_indispensable(&mut self, is_so: bool) {
        self.end().is_indispensable = is_so;
    }

    /// No process dies within a call here.
    fn set_owed(&mut self, _written: Option<u64>) {}

    fn set_abortive(&mut self, abortive: bool) {
        self.enter().abortive = abortive;
    }

    fn program_aborts(&mut self) -> bool {
        self.enter().program_aborts
    }

    fn clear_error(&mut self) {
        self.end().error = None;
    }

    fn reset(&mut self) {
        self.network.borrow_mut().send_reset(self.side);
        self.end().error = None;
    }
}
