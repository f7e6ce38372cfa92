//! The program's non-blocking calls, each with its result checked.

#![allow(unsafe_code, reason = "lends buffers as a call does")]

use super::host::{Host, Stage};
use super::ledger::Ledger;
use crate::lane::{Caller, ShortWrite};
use crate::stream::loans::Offer;
use crate::stream::{Attempt, Kernel, Receiver, SendTerms, Sender, Stop, Wait};
use crate::sys::buffers::{Sink, Source};
use crate::sys::poll::Events;
use crate::sys::{Errno, Result};

/// What a try has moved, and what the next must wait for.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub count: usize,
    pub wait: Option<Wait>,
}

impl Progress {
    fn moved(count: usize) -> Self {
        Self { count, wait: None }
    }

    fn waiting(wait: Wait) -> Self {
        Self { count: 0, wait: Some(wait) }
    }

    fn of_send((count, outcome): (usize, Attempt<()>)) -> Result<Self> {
        assert!(count == 0 || !matches!(outcome, Err(Stop::Error(_))), "an error hides a count");
        Self::of_receive(outcome.map(|()| 0)).map(|progress| Self { count, ..progress })
    }

    fn of_receive(outcome: Attempt<usize>) -> Result<Self> {
        match outcome {
            Ok(count) => Ok(Self::moved(count)),
            Err(Stop::Wait(wait)) => Ok(Self::waiting(wait)),
            Err(Stop::Error(error)) => Err(error),
        }
    }
}

/// A call on the kernel socket, in an operation's terms.
fn progress(result: Result<usize>, wanted: Events) -> Result<Progress> {
    if result == Err(Errno::AGAIN) { Ok(Progress::waiting(Wait::Ready(wanted))) } else { result.map(Progress::moved) }
}

/// Whether a call that does not block would give EAGAIN.
fn is_refusal(result: Result<Progress>) -> bool {
    matches!(result, Ok(Progress { count: 0, wait: Some(Wait::Ready(_)) }))
}

impl Host {
    /// One try at a send.
    ///
    /// # Safety
    /// As for [`Sender::try_send`].
    pub unsafe fn send(
        &mut self,
        ledger: &mut Ledger,
        sender: &mut Sender,
        bytes: &[u8],
        terms: SendTerms,
    ) -> Result<Progress> {
        let side = self.socket.side;
        let was_lending = sender.lent().is_some();
        let mut from = Source::new(bytes);
        let is_unseen = !was_lending
            && self.stream.is_on_tcp()
            && !self.stream.search.holds_first_bytes()
            && std::mem::take(&mut self.bypasses);
        let result = match &mut self.stage {
            Stage::Driven if is_unseen => progress(
                self.socket.send(&mut from, 0).inspect(|&sent| self.stream.accounts.sent.tcp += sent as u64),
                Events::OUT,
            ),
            Stage::Direct if !was_lending => {
                let result = self.socket.send(&mut from, 0);
                progress(result.inspect(|&sent| self.stream.count_direct(sent, 0)), Events::OUT)
            }
            _ => self.call(|stream, kernel| {
                let is_short = !was_lending && bytes.len() < terms.smallest_offer();
                let source = Source::new(bytes);
                let message = source.as_piece().filter(|_| is_short);
                let write = message.map_or(ShortWrite::NotTried, |message| stream.send_short(message));
                if write == ShortWrite::Last {
                    stream.advance(kernel);
                }
                if write != ShortWrite::NotTried {
                    return Ok(Progress::moved(bytes.len()));
                }
                // SAFETY: `bytes` stay readable while they are lent, and the next try gets their rest.
                Progress::of_send(unsafe { sender.try_send(stream, kernel, std::iter::once(from), terms) })
            }),
        };
        trace!("    send {}: {result:?}", bytes.len());
        let was_promised = self.take_promise(Events::OUT) && !is_unseen;
        if was_promised && matches!(result, Ok(Progress { count: 0, wait: Some(wait) }) if wait.is_loan()) {
            // An offer uses no room up.
            self.promised |= Events::OUT;
        }
        assert!(!is_refusal(result) || !was_promised, "a change of state took back what poll had promised");
        match result {
            Ok(Progress { count, wait }) => {
                assert!(count <= bytes.len() && (count != 0 || wait.is_some() || was_lending), "a send miscounted");
                assert!(count == 0 || !ledger.accounts[side].ended, "a send after shutdown");
                assert_eq!(wait.is_some_and(Wait::is_loan), sender.lent().is_some(), "a send hides its loan");
                ledger.note_sent(side, count, sender.lent().unwrap_or(0));
            }
            Err(error) => ledger.note_error(side, error, true),
        }
        result
    }

    /// One try at a receive.
    ///
    /// # Safety
    /// As for [`Receiver::try_receive`].
    pub unsafe fn receive(
        &mut self,
        ledger: &mut Ledger,
        receiver: &mut Receiver,
        into: &Sink,
        terms: (i32, Caller),
    ) -> Result<Progress> {
        // SAFETY: the simulator has one thread.
        let mut room = unsafe { into.alias() };
        let is_peek = terms.0 & libc::MSG_PEEK != 0;
        if self.stage == Stage::Direct {
            self.call(|stream, kernel| receiver.collect_targets(stream, kernel));
        }
        let result = match &mut self.stage {
            Stage::Direct if !receiver.has_begun() => {
                let result = self.socket.receive(&mut room, terms.0);
                progress(
                    result.inspect(|&count| self.stream.count_direct(0, if is_peek { 0 } else { count })),
                    Events::IN,
                )
            }
            _ => self.call(|stream, kernel| {
                let room = room.as_piece().filter(|_| !is_peek && !receiver.has_begun());
                match room.map_or(0, |room| stream.receive_short(room).count) {
                    // SAFETY: `into` stays lent while the receiver has begun, and the next try gets it again.
                    0 => Progress::of_receive(unsafe { receiver.try_receive(stream, kernel, into, terms) }),
                    count => Ok(Progress::moved(count)),
                }
            }),
        };
        let result = match result {
            Ok(Progress { wait: Some(Wait::Transfer(_)), .. }) if terms.1 == Caller::NonBlocking => {
                let wait = self.call(|stream, kernel| receiver.hurry(stream, kernel.now()));
                let limit = self.socket.now() + self.policy.timeouts.stall / 4;
                assert!(wait.deadline().is_some_and(|until| until <= limit), "a call that must not block waits long");
                Ok(Progress::waiting(wait))
            }
            result => result,
        };
        trace!("    receive {} {terms:?}: {result:?}", into.remaining());
        self.is_receiving = receiver.has_begun();
        let was_promised = self.take_promise(Events::IN);
        if is_refusal(result) && was_promised {
            let wait = self.call(|stream, kernel| receiver.promised_wait(stream, kernel));
            assert!(wait.is_some(), "a change of state took back what poll had promised");
        }
        match result {
            Ok(Progress { wait: Some(wait), .. }) => {
                assert_eq!(wait.is_loan(), self.is_receiving, "a receive hides its loan")
            }
            Ok(Progress { count: 0, .. }) => ledger.note_end(self.socket.side),
            Ok(Progress { count, .. }) => {
                let mut bytes = Vec::new();
                into.as_source().append_to(&mut bytes, count);
                ledger.note_received(self.socket.side, &bytes, is_peek);
            }
            Err(error) => ledger.note_error(self.socket.side, error, false),
        }
        result
    }

    /// Whether poll has reported `event` since the last call that could use it up.
    pub fn take_promise(&mut self, event: Events) -> bool {
        let was_promised = self.promised.contains(event);
        self.promised -= event;
        was_promised
    }

    pub fn poll(&mut self, ledger: &mut Ledger, wanted: Events) -> Events {
        let releases = self.releases;
        let events = match &self.stage {
            Stage::Direct => self.socket.poll(wanted),
            _ => self.call(|stream, kernel| stream.poll(kernel, wanted)),
        };
        trace!("    poll {wanted:?}: {events:?}");
        if releases == self.releases {
            assert!(events.contains(self.promised & wanted & Events::IN), "poll took back what it had promised");
            self.promised |= events;
        }
        ledger.may_hang_up |= self.shows_stray_reset || self.socket.end().is_refilled;
        let ours = ledger.accounts[self.socket.side];
        let theirs = ledger.accounts[1 - self.socket.side];
        if !ledger.could_be_reset() {
            let is_over = theirs.ended || ours.read_shut;
            assert!(!events.contains(Events::ERR), "POLLERR without a cause");
            assert!(!events.contains(Events::RDHUP) || is_over, "POLLRDHUP without a cause");
            assert!(!events.contains(Events::HUP) || (is_over && ours.ended), "POLLHUP without a cause");
        }
        events
    }

    pub fn shutdown(&mut self, ledger: &mut Ledger, how: i32) {
        let account = &mut ledger.accounts[self.socket.side];
        account.ended |= how != libc::SHUT_RD;
        account.read_shut |= how != libc::SHUT_WR;
        account.deaf |= account.ended && account.read_shut;
        let result = match self.stage {
            Stage::Direct => self.socket.shutdown(how),
            _ => self.call(|stream, kernel| stream.shutdown(kernel, how)),
        };
        trace!("    shutdown {how}: {result:?}");
        assert!(result.is_ok() || ledger.could_be_reset(), "shutdown failed without a cause");
    }

    /// Makes a call straight after a poll, with nothing arriving in between, and checks that the two agree.
    pub fn poll_then(
        &mut self,
        ledger: &mut Ledger,
        wanted: Events,
        call: impl FnOnce(&mut Self, &mut Ledger) -> Result<Progress>,
    ) -> Result<Progress> {
        let racy = std::mem::take(&mut self.socket.network.borrow_mut().racy);
        let releases = self.releases;
        let is_ready = !self.poll(ledger, wanted).is_empty();
        let has_changed_hands = releases != self.releases;
        // An offer can be declined or withdrawn, and then its bytes come a little later.
        let is_offered = self.stream.loans.has_promise(&self.stream.accounts);
        let result = call(self, ledger);
        self.socket.network.borrow_mut().racy = racy;
        match result {
            _ if has_changed_hands => {}
            _ if is_refusal(result) => assert!(!is_ready || is_offered, "poll promised what the call refused"),
            // As in the kernel, a little room takes bytes, and does not make the socket writable.
            Ok(_) if wanted == Events::OUT => {}
            _ => assert!(is_ready, "poll hid what the call gave"),
        }
        result
    }

    pub fn check_counts(&self, ledger: &Ledger) {
        let account = ledger.accounts[self.socket.side];
        let [sent, received] =
            [self.stream.accounts.sent, self.stream.accounts.received].map(|counts| counts.total() as usize);
        let unheard = if let Offer::Over(count) = self.stream.loans.offer { count } else { 0 };
        assert_eq!(sent - unheard, account.sent, "the counts do not add up");
        assert!(
            received == account.received || (self.is_receiving && received > account.received),
            "the counts do not add up"
        );
    }
}
