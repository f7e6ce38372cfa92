//! A thread of a model program. It blocks as a real one does, so a wake-up that never comes is a deadlock.

#![allow(unsafe_code, reason = "lends buffers as a call does")]

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::calls::Progress;
use super::host::{Host, Stage};
use super::ledger::Ledger;
use super::random::Random;
use crate::lane::Caller;
use crate::stream::{Kernel, Receiver, SendTerms, Sender, Wait};
use crate::sys::buffers::Sink;
use crate::sys::clock::Instant;
use crate::sys::poll::Events;

const ZCOPY_THRESHOLD: usize = 48;
const BUFFER_LEN: usize = 4096;
/// What a buffer holds between calls. The device must neither send this nor change it.
const IDLE: u8 = 0xa5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send(usize),
    /// That many bytes, unless the stream ends first.
    Receive(usize),
    Sleep(Duration),
    Shutdown(i32),
    /// Waits in poll for bytes, and reads nothing.
    AwaitBytes,
    /// Waits in poll for the peer's end of stream, and reads nothing.
    AwaitHangUp,
    /// Sets SO_LINGER to zero.
    Abort,
    /// Checks that the stream is on its lane.
    ExpectLane,
}

pub const RECEIVE_ALL: Op = Op::Receive(usize::MAX);

#[derive(Clone, Copy, Debug)]
struct Sleep {
    wanted: Events,
    /// The events that the thread waits for on the kernel socket.
    delegated: Events,
    wakes: u32,
}

/// The latest send. It lasts as long as its buffer is lent.
#[derive(Default)]
struct SendCall {
    sender: Sender,
    terms: SendTerms,
    rest: Range<usize>,
}

/// As [`SendCall`]. Its buffer is in two pieces, of which the first may be empty.
#[derive(Default)]
struct ReceiveCall {
    receiver: Receiver,
    terms: (i32, Caller),
    lens: [usize; 2],
}

pub struct Thread {
    script: VecDeque<Op>,
    wait: Option<Sleep>,
    pub until: Option<Instant>,
    /// It stays in place, so that its registration can be used again.
    buffer: Box<[u8; BUFFER_LEN]>,
    send: SendCall,
    receive: ReceiveCall,
}

impl Thread {
    pub fn new(script: &[Op]) -> Self {
        Self {
            script: script.iter().copied().collect(),
            wait: None,
            until: None,
            buffer: Box::new([IDLE; BUFFER_LEN]),
            send: SendCall::default(),
            receive: ReceiveCall::default(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.script.is_empty() && self.until.is_none()
    }

    pub fn shuts(&self) -> bool {
        matches!(self.script.front(), Some(Op::Shutdown(_)))
    }

    /// The events that it sleeps for, if nothing else will wake it.
    pub fn awaited(&self) -> Option<Events> {
        self.wait.filter(|_| self.until.is_none()).map(|wait| wait.wanted)
    }

    pub fn can_run(&self, host: &Host, now: Instant) -> bool {
        let is_woken = |wait: Sleep| {
            wait.wakes != host.wakes
                || host.with_port(|port| port.bell.level) == Some(true)
                || (!wait.delegated.is_empty() && !host.socket.events(wait.delegated).is_empty())
        };
        match self.until {
            Some(until) => until <= now || self.wait.is_some_and(is_woken),
            None => !self.script.is_empty() && self.wait.is_none_or(is_woken),
        }
    }

    pub fn step(&mut self, host: &mut Host, ledger: &mut Ledger, random: &mut Random) {
        self.until = None;
        if self.wait.take().is_some() && host.with_port(|port| port.bell.level) == Some(true) {
            return host.answer_bell();
        }
        let Some(&op) = self.script.front() else { return };
        trace!("    {op:?}");
        let rest = match op {
            Op::Send(count) => Some(self.send(host, ledger, random, count))
                .filter(|&left| left != 0 || self.send.sender.lent().is_some())
                .map(Op::Send),
            Op::Receive(count) => {
                Some(self.receive(host, ledger, random, count)).filter(|&left| left != 0).map(Op::Receive)
            }
            Op::AwaitBytes => (!self.block(host, ledger, Events::IN)).then_some(op),
            Op::AwaitHangUp => (!self.block(host, ledger, Events::RDHUP)).then_some(op),
            _ => {
                self.perform(host, ledger, op);
                None
            }
        };
        self.script.pop_front();
        rest.into_iter().for_each(|rest| self.script.push_front(rest));
    }

    fn perform(&mut self, host: &mut Host, ledger: &mut Ledger, op: Op) {
        match op {
            Op::Sleep(span) => self.until = Some(host.socket.now() + span),
            Op::Shutdown(how) => host.shutdown(ledger, how),
            Op::Abort => {
                host.socket.end().program_aborts = true;
                ledger.may_reset = true;
            }
            _ => assert!(host.stream.is_live(), "not on the lane"),
        }
    }

    /// Goes to sleep, unless a last look finds one of `wanted`.
    fn block(&mut self, host: &mut Host, ledger: &mut Ledger, wanted: Events) -> bool {
        host.call(|stream, _| stream.arm(wanted));
        let releases = host.releases;
        let is_ready = !host.poll(ledger, wanted).is_empty();
        let delegated = if host.stage == Stage::Direct { wanted } else { host.stream.delegated() & wanted };
        self.wait = (!is_ready && releases == host.releases).then_some(Sleep { wanted, delegated, wakes: host.wakes });
        is_ready
    }

    /// Waits as a try has said. The bell was armed before that try if the buffer `was_lent`.
    fn wait_for(&mut self, host: &mut Host, ledger: &mut Ledger, wait: Option<Wait>, was_lent: bool) {
        match wait {
            Some(Wait::Ready(wanted)) => _ = self.block(host, ledger, wanted),
            Some(loan) if was_lent => {
                self.until = loan.deadline();
                self.wait = Some(Sleep { wanted: Events::empty(), delegated: Events::empty(), wakes: host.wakes });
            }
            _ => {}
        }
    }

    /// Takes the buffer for a new call.
    fn claim_buffer(&self) {
        assert!(self.buffer[..] == [IDLE; BUFFER_LEN], "a buffer changed after its call had returned");
    }

    /// Returns how many bytes are still to be sent.
    fn send(&mut self, host: &mut Host, ledger: &mut Ledger, random: &mut Random, count: usize) -> usize {
        let was_lent = self.send.sender.lent().is_some();
        if was_lent {
            host.call(|stream, _| stream.arm(Events::empty()));
            if random.one_in(32) {
                self.send.sender.cut_short();
            }
        } else {
            let len = if random.one_in(2) { count } else { random.size(count) };
            self.claim_buffer();
            self.buffer[..len].copy_from_slice(&ledger.next_bytes(host.socket.side, len));
            let caller = random.pick(&[Caller::Blocking, Caller::NonBlocking, Caller::Asynchronous]);
            let zcopy_threshold = Some(random.pick(&[ZCOPY_THRESHOLD, usize::MAX]));
            self.send = SendCall {
                sender: Sender::default(),
                terms: SendTerms { flags: 0, caller, zcopy_threshold },
                rest: 0..len,
            };
        }
        let SendCall { sender, terms, rest } = &mut self.send;
        let buffer = &self.buffer;
        // SAFETY: the buffer stays as it is until the loan is over.
        let mut send =
            |host: &mut Host, ledger: &mut Ledger| unsafe { host.send(ledger, sender, &buffer[rest.clone()], *terms) };
        let result =
            if !was_lent && random.one_in(3) { host.poll_then(ledger, Events::OUT, send) } else { send(host, ledger) };
        if self.send.sender.lent().is_none() {
            self.buffer.fill(IDLE);
        }
        let Ok(Progress { count: sent, wait }) = result else { return 0 };
        self.send.rest.start += sent;
        self.wait_for(host, ledger, wait.filter(|wait| sent == 0 || wait.is_loan()), was_lent);
        count - sent
    }

    /// Returns how many bytes are still to be received.
    fn receive(&mut self, host: &mut Host, ledger: &mut Ledger, random: &mut Random, count: usize) -> usize {
        let was_lent = self.receive.receiver.has_begun();
        if was_lent {
            host.call(|stream, _| stream.arm(Events::empty()));
        } else {
            let most = count.min(1024);
            let len = if random.one_in(2) { most } else { random.size(most) };
            let header = if random.one_in(4) { random.size(len.min(16)) } else { 0 };
            let terms =
                random.pick(&[(libc::MSG_PEEK, Caller::Blocking), (0, Caller::Asynchronous), (0, Caller::NonBlocking)]);
            let terms = if random.one_in(4) { terms } else { (0, Caller::Blocking) };
            self.claim_buffer();
            self.receive = ReceiveCall { receiver: Receiver::default(), terms, lens: [header, len - header] };
        }
        let ReceiveCall { receiver, terms, lens } = &mut self.receive;
        let start = self.buffer.as_mut_ptr();
        let parts = [0, 1].map(|part| libc::iovec {
            iov_base: start.wrapping_add(part * BUFFER_LEN / 2).cast(),
            iov_len: lens[part],
        });
        // SAFETY: both parts lie in the buffer, which is left alone until the loan is over.
        let mut receive = |host: &mut Host, ledger: &mut Ledger| unsafe {
            host.receive(ledger, receiver, &Sink::from_parts(&parts)?, *terms)
        };
        let result = if !was_lent && random.one_in(3) {
            host.poll_then(ledger, Events::IN, receive)
        } else {
            receive(host, ledger)
        };
        if !self.receive.receiver.has_begun() {
            self.buffer.fill(IDLE);
        }
        match result {
            Ok(Progress { wait: wait @ Some(_), .. }) => {
                self.wait_for(host, ledger, wait, was_lent);
                count
            }
            Ok(Progress { count: 1.., .. }) if self.receive.terms.0 & libc::MSG_PEEK != 0 => count,
            Ok(Progress { count: received @ 1.., .. }) => count - received,
            Ok(_) | Err(_) => 0,
        }
    }
}
