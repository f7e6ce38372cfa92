//! A thread of a model program. It blocks as a real one does, so a wake-up that never comes is a deadlock.

use std::collections::VecDeque;
use std::time::Duration;

use libc::{POLLIN, POLLOUT, POLLRDHUP};

use super::host::{Host, Stage};
use super::ledger::Ledger;
use super::random::Random;
use crate::stream::Kernel;
use crate::sys::Errno;
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;

const ZCOPY_THRESHOLD: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Send(usize),
    /// That many bytes, unless the stream ends first.
    Receive(usize),
    Sleep(Duration),
    Shutdown(i32),
    /// Waits in poll for the peer's end of stream, and reads nothing.
    AwaitHangUp,
    /// Sets SO_LINGER to zero.
    Abort,
    /// Checks that the stream is on its lane.
    ExpectLane,
}

pub const RECEIVE_ALL: Op = Op::Receive(usize::MAX);

#[derive(Clone, Copy, Debug)]
struct Wait {
    wanted: i16,
    /// The events that the thread waits for on the kernel socket.
    delegated: i16,
    wakes: u32,
}

#[derive(Debug, Default)]
pub struct Thread {
    script: VecDeque<Op>,
    wait: Option<Wait>,
    pub until: Option<Instant>,
    /// The buffer that is on offer.
    offer: Option<Vec<u8>>,
    /// After an offer that was not taken, the next bytes are copied.
    must_copy: bool,
}

impl Thread {
    pub fn new(script: &[Op]) -> Self {
        Self { script: script.iter().copied().collect(), ..Self::default() }
    }

    pub fn is_done(&self) -> bool {
        self.script.is_empty() && self.until.is_none()
    }

    pub fn shuts(&self) -> bool {
        matches!(self.script.front(), Some(Op::Shutdown(_)))
    }

    /// The events that it sleeps for, if nothing else will wake it.
    pub fn awaited(&self) -> Option<i16> {
        self.wait.filter(|_| self.until.is_none()).map(|wait| wait.wanted)
    }

    pub fn can_run(&self, host: &Host, now: Instant) -> bool {
        let is_woken = |wait: Wait| {
            wait.wakes != host.wakes
                || host.with_port(|port| port.bell.level) == Some(true)
                || (wait.delegated != 0 && host.socket.events(wait.delegated) != 0)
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
            Op::Send(count) => Some(self.send(host, ledger, random, count)).filter(|&left| left != 0).map(Op::Send),
            Op::Receive(count) => {
                Some(self.receive(host, ledger, random, count)).filter(|&left| left != 0).map(Op::Receive)
            }
            Op::AwaitHangUp => (!self.block(host, ledger, POLLRDHUP)).then_some(op),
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
            Op::Abort => (host.socket.end().program_aborts, ledger.may_reset) = (true, true),
            _ => assert!(host.stream.is_live(), "not on the lane"),
        }
    }

    /// Goes to sleep, unless a last look finds one of `wanted`.
    fn block(&mut self, host: &mut Host, ledger: &mut Ledger, wanted: i16) -> bool {
        host.call(|stream, _| stream.arm(wanted));
        let releases = host.releases;
        let is_ready = host.poll(ledger, wanted) != 0;
        let delegated = if let Stage::Direct(_) = host.stage { wanted } else { host.stream.delegated() & wanted };
        self.wait = (!is_ready && releases == host.releases).then_some(Wait { wanted, delegated, wakes: host.wakes });
        is_ready
    }

    /// Returns how many bytes are still to be sent.
    fn send(&mut self, host: &mut Host, ledger: &mut Ledger, random: &mut Random, count: usize) -> usize {
        if self.offer.is_some() {
            return count - self.attend_offer(host, ledger);
        }
        let part = if random.one_in(2) { count } else { random.size(count) };
        if part >= ZCOPY_THRESHOLD && !std::mem::take(&mut self.must_copy) && host.is_driven() && random.one_in(2) {
            let bytes = ledger.next_bytes(host.socket.side, part);
            // SAFETY: the thread keeps the bytes until it has withdrawn them.
            if host.call(|stream, kernel| unsafe { stream.offer(kernel, &Source::new(&bytes), Default::default()) })
                != Ok(0)
            {
                trace!("    offer {part}");
                host.take_promise(POLLOUT);
                let account = &mut ledger.accounts[host.socket.side];
                account.offered = account.offered.max(account.sent + part);
                self.offer = Some(bytes);
                return count;
            }
        }
        let send = |host: &mut Host, ledger: &mut Ledger| host.send(ledger, part);
        match if random.one_in(3) { host.poll_then(ledger, POLLOUT, send) } else { send(host, ledger) } {
            Ok(sent) => count - sent,
            Err(Errno::AGAIN) => {
                self.block(host, ledger, POLLOUT);
                count
            }
            Err(_) => 0,
        }
    }

    /// Returns how many bytes have been sent.
    fn attend_offer(&mut self, host: &mut Host, ledger: &mut Ledger) -> usize {
        host.call(|stream, _| stream.arm(POLLOUT));
        let now = host.socket.now();
        self.until = host.call(|stream, _| stream.offer_expiry()).filter(|&expiry| expiry > now);
        if self.until.is_some() {
            self.wait = Some(Wait { wanted: POLLOUT, delegated: 0, wakes: host.wakes });
            return 0;
        }
        let sent = host.call(|stream, kernel| stream.withdraw(kernel));
        trace!("    withdraw: {sent}");
        self.must_copy = self.offer.take().is_some_and(|bytes| bytes.len() != sent);
        ledger.note_sent(host.socket.side, sent);
        sent
    }

    /// Returns how many bytes are still to be received.
    fn receive(&mut self, host: &mut Host, ledger: &mut Ledger, random: &mut Random, count: usize) -> usize {
        let most = count.min(1024);
        let (part, peek) = (if random.one_in(2) { most } else { random.size(most) }, random.one_in(8));
        let receive = |host: &mut Host, ledger: &mut Ledger| host.receive(ledger, part, peek);
        match if random.one_in(3) { host.poll_then(ledger, POLLIN, receive) } else { receive(host, ledger) } {
            Ok(1..) if peek => count,
            Ok(received @ 1..) => count - received,
            Err(Errno::AGAIN) => {
                self.block(host, ledger, POLLIN);
                count
            }
            Ok(0) | Err(_) => 0,
        }
    }
}
