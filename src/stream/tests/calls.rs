//! The program's non-blocking calls, each with its result checked.

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP};

use super::host::{Host, Stage};
use super::ledger::Ledger;
use crate::stream::Kernel;
use crate::stream::offer::Offer;
use crate::sys::buffers::{Sink, Source};
use crate::sys::{Errno, Result};

impl Host {
    pub fn send(&mut self, ledger: &mut Ledger, count: usize) -> Result<usize> {
        let side = self.socket.side;
        let bytes = ledger.next_bytes(side, count);
        let mut from = Source::new(&bytes);
        let is_unseen = self.stream.is_plain() && !self.stream.is_too_early() && std::mem::take(&mut self.bypasses);
        let result = match &mut self.stage {
            Stage::Driven if is_unseen => {
                self.socket.send(&mut from, 0).inspect(|&sent| self.stream.sent.tcp += sent as u64)
            }
            Stage::Direct(handover) => {
                let result = handover.error.take().map_or_else(|| self.socket.send(&mut from, 0), Err);
                result.inspect(|&sent| self.stream.count_direct_send(sent))
            }
            _ => self.call(|stream, kernel| stream.send(kernel, &mut from, 0)),
        };
        trace!("    send {count}: {result:?}");
        let was_promised = self.take_promise(POLLOUT) && !is_unseen && self.stream.offer == Offer::None;
        assert!(result != Err(Errno::AGAIN) || !was_promised, "a change of state took back what poll had promised");
        match result {
            Ok(sent) => {
                assert!(sent != 0 && sent + from.remaining() == count, "a send miscounted");
                assert!(!ledger.accounts[side].ended, "a send after shutdown");
                ledger.note_sent(side, sent);
            }
            Err(Errno::AGAIN) => {}
            Err(error) => ledger.note_error(side, error, true),
        }
        result
    }

    pub fn receive(&mut self, ledger: &mut Ledger, count: usize, peek: bool) -> Result<usize> {
        let (mut bytes, flags) = (vec![0; count], if peek { libc::MSG_PEEK } else { 0 });
        let mut into = Sink::new(&mut bytes);
        let result = match &mut self.stage {
            Stage::Direct(handover) => {
                let result = match into.fill(&handover.leftover) {
                    // The stand-in socket gives a reset to a reader, and EPIPE only to a writer.
                    0 if handover.ended => handover.error.take_if(|error| *error != Errno::PIPE).map_or(Ok(0), Err),
                    0 => match self.socket.receive(&mut into, flags) {
                        Ok(0) => handover.error.take().map_or(Ok(0), Err),
                        other => other,
                    },
                    count if peek => Ok(count),
                    count => Ok(handover.leftover.drain(..count).len()),
                };
                result.inspect(|&received| self.stream.count_direct_receive(if peek { 0 } else { received }))
            }
            _ => self.call(|stream, kernel| stream.receive(kernel, &mut into, flags)),
        };
        trace!("    receive {count}{}: {result:?}", if peek { " (peek)" } else { "" });
        let was_promised = self.take_promise(POLLIN);
        assert!(result != Err(Errno::AGAIN) || !was_promised, "a change of state took back what poll had promised");
        match result {
            Ok(0) => ledger.note_end(self.socket.side),
            Ok(received) => ledger.note_received(self.socket.side, &bytes[..received], peek),
            Err(Errno::AGAIN) => {}
            Err(error) => ledger.note_error(self.socket.side, error, false),
        }
        result
    }

    /// Whether poll has reported `event` since the last call that could use it up.
    pub fn take_promise(&mut self, event: i16) -> bool {
        let was_promised = self.promised & event != 0;
        self.promised &= !event;
        was_promised
    }

    /// An offer can be declined or withdrawn, and then its bytes come a little later.
    fn has_offer(&mut self) -> bool {
        self.stream.lane.as_mut().and_then(|lane| lane.zcopy()).is_some_and(|lane| lane.is_offered())
    }

    pub fn poll(&mut self, ledger: &mut Ledger, wanted: i16) -> i16 {
        let releases = self.releases;
        let events = match &self.stage {
            Stage::Direct(handover) => {
                let input = if handover.ended { wanted & (POLLIN | POLLRDHUP) } else { 0 };
                self.socket.poll(wanted) | input
            }
            _ => self.call(|stream, kernel| stream.poll(kernel, wanted)),
        };
        trace!("    poll {wanted:#x}: {events:#x}");
        if releases == self.releases && !self.has_offer() {
            self.promised |= events;
        }
        ledger.may_hang_up |= self.shows_stray_reset;
        let (ours, theirs) = (ledger.accounts[self.socket.side], ledger.accounts[1 - self.socket.side]);
        if !ledger.could_be_reset() {
            let is_over = theirs.ended || ours.read_shut;
            assert!(events & POLLERR == 0, "POLLERR without a cause");
            assert!(events & POLLRDHUP == 0 || is_over, "POLLRDHUP without a cause");
            assert!(events & POLLHUP == 0 || (is_over && ours.ended), "POLLHUP without a cause");
        }
        events
    }

    pub fn shutdown(&mut self, ledger: &mut Ledger, how: i32) {
        let account = &mut ledger.accounts[self.socket.side];
        account.ended |= how != libc::SHUT_RD;
        account.read_shut |= how != libc::SHUT_WR;
        account.deaf |= account.ended && account.read_shut;
        let result = match self.stage {
            Stage::Direct(_) => self.socket.shutdown(how),
            _ => self.call(|stream, kernel| stream.shutdown(kernel, how)),
        };
        trace!("    shutdown {how}: {result:?}");
        assert!(result.is_ok() || ledger.could_be_reset(), "shutdown failed without a cause");
    }

    /// Makes a call straight after a poll, with nothing arriving in between, and checks that the two agree.
    pub fn poll_then(
        &mut self,
        ledger: &mut Ledger,
        wanted: i16,
        call: impl FnOnce(&mut Self, &mut Ledger) -> Result<usize>,
    ) -> Result<usize> {
        let racy = std::mem::take(&mut self.socket.network.borrow_mut().racy);
        let releases = self.releases;
        let is_ready = self.poll(ledger, wanted) != 0;
        let has_changed_hands = releases != self.releases;
        let is_offered = self.has_offer();
        let result = call(self, ledger);
        self.socket.network.borrow_mut().racy = racy;
        match result {
            _ if has_changed_hands => {}
            Err(Errno::AGAIN) => assert!(!is_ready || is_offered, "poll promised what the call refused"),
            // As in the kernel, a little room takes bytes, and does not make the socket writable.
            Ok(_) if wanted == POLLOUT => {}
            _ => assert!(is_ready, "poll hid what the call gave"),
        }
        result
    }

    pub fn check_counts(&self, ledger: &Ledger) {
        let (account, (sent, received)) = (ledger.accounts[self.socket.side], self.stream.counts());
        let [sent, received] = [sent, received].map(|counts| counts.total() as usize);
        let unheard = if let Offer::Over(count) = self.stream.offer { count } else { 0 };
        assert_eq!((sent - unheard, received), (account.sent, account.received), "the counts do not add up");
    }
}
