//! The operations on a connection's stream. None blocks or sleeps: one that cannot go on says what to wait for.
//!
//! Blocking calls, asynchronous requests and sendfile all come through here.

#![allow(unsafe_code, reason = "lends the program's buffers")]

use std::ops::ControlFlow;
use std::ops::ControlFlow::{Break, Continue};

use super::Connection;
use crate::lane::{Caller, ShortRead, ShortWrite};
use crate::observe::tap;
use crate::stream::{Backlog, Progress, Receiver, SendTerms, Sender, Wait, Writes};
use crate::sys::buffers::{Sink, Source};
use crate::sys::poll::Events;
use crate::sys::{Errno, Result, net};

impl Connection {
    /// The program is using the socket. If first bytes wait for a lane, the search starts now.
    #[inline]
    pub fn engage(&mut self) {
        self.stream.engage(&mut self.tcp);
    }

    /// The events that calls must do without. Asynchronous requests come first, as they were made first.
    #[inline]
    pub(super) fn behind_requests(&self) -> Events {
        self.requests.as_ref().map_or(Events::empty(), |requests| requests.events())
    }

    /// Whether nothing but the stream has a say in a transfer.
    #[inline]
    fn is_simple(&self) -> bool {
        self.is_managed() && self.requests.is_none() && self.options.low_water() <= 1 && !tap::is_on()
    }

    /// Sends all of a short message in the fewest steps, or does nothing. A stream with a lane is this process's.
    #[inline]
    pub(super) fn send_short(&mut self, from: &Source) -> ShortWrite {
        let message = from.as_piece().filter(|_| self.is_simple());
        message.map_or(ShortWrite::NotTried, |message| self.stream.send_short(message))
    }

    /// Does all that the stream can do without waiting.
    #[cold]
    pub fn advance(&mut self) {
        self.stream.advance(&mut self.tcp);
    }

    /// Receives a few bytes in the fewest steps, or none. It leaves the cursor where it is.
    #[inline]
    pub fn receive_short(&mut self, into: &mut Sink) -> ShortRead {
        into.as_piece().filter(|_| self.is_simple()).map(|room| self.stream.receive_short(room)).unwrap_or_default()
    }

    /// Whether a receive would surely have to wait, and could then take the short cut.
    #[inline]
    pub(super) fn is_silent(&mut self) -> bool {
        self.is_simple() && self.stream.is_silent()
    }

    /// One try at a call's send.
    ///
    /// # Safety
    /// As for [`Stream::try_send`].
    #[inline]
    pub unsafe fn try_send(
        &mut self,
        sender: &mut Sender,
        from: &Source,
        flags: i32,
        caller: Caller,
    ) -> Result<Progress> {
        if sender.lent().is_none() && self.behind_requests().contains(Events::OUT) {
            return Ok(Progress::waiting(Wait::Ready(Events::OUT)));
        }
        // After a close, all that is left to do is to take a loan back.
        let writes = self.is_connected().then(|| from.clone()).into_iter();
        // SAFETY: the caller's promise.
        unsafe { self.send_writes(sender, writes, self.options.send_terms(flags, caller)) }
    }

    /// # Safety
    /// As for [`Stream::try_send`].
    #[inline]
    pub(super) unsafe fn send_writes<'a>(
        &mut self,
        sender: &mut Sender,
        writes: impl Writes<'a>,
        terms: SendTerms,
    ) -> Result<Progress> {
        // SAFETY: the caller's promise.
        let progress = unsafe { self.stream.try_send(&mut self.tcp, sender, writes.clone(), terms) }?;
        if tap::is_on() {
            self.tap_sent(writes, progress.count);
        }
        if let Some(Wait::Ready(_)) = progress.wait {
            // An edge-triggered waiter is now owed an event, and has armed no bell for it.
            self.heat_registrations();
        }
        Ok(progress)
    }

    /// One try at a receive. No bytes and no wait is the end of the stream.
    ///
    /// # Safety
    /// As for [`Stream::try_receive`].
    #[inline]
    pub unsafe fn try_receive(
        &mut self,
        receiver: &mut Receiver,
        into: &Sink,
        flags: i32,
        caller: Caller,
    ) -> Result<Progress> {
        if !receiver.has_begun() && self.behind_requests().contains(Events::IN) {
            return Ok(Progress::waiting(Wait::Ready(Events::IN)));
        }
        // SAFETY: the caller's promise.
        let progress = unsafe { self.stream.try_receive(&mut self.tcp, receiver, into, (flags, caller)) }?;
        if tap::is_on() && flags & libc::MSG_PEEK == 0 {
            self.tap_received(into.as_source(), progress.count);
        }
        Ok(progress)
    }

    /// What a call that has found nothing must wait for before it may give EAGAIN, if anything.
    pub fn promised_wait(&mut self, receiver: &Receiver) -> Option<Wait> {
        let is_first = !self.behind_requests().contains(Events::IN);
        is_first.then(|| self.stream.promised_wait(&mut self.tcp, receiver)).flatten()
    }

    /// See [`Stream::hurry`].
    pub fn hurry(&mut self, receiver: &mut Receiver) -> Wait {
        self.stream.hurry(&mut self.tcp, receiver)
    }

    /// Whether `len` contiguous bytes may go by zero copy, as far as their size and the kind of lane go.
    #[inline]
    pub fn may_offer(&self, len: usize) -> bool {
        self.stream.may_offer(len, self.options.send_terms(0, Caller::Blocking))
    }

    /// Whether a blocking send of `len` contiguous bytes would be offered now.
    pub fn would_offer(&mut self, len: usize) -> bool {
        let terms = self.options.send_terms(0, Caller::Blocking);
        self.is_ours() && !self.behind_requests().contains(Events::OUT) && self.stream.would_offer(len, terms)
    }

    pub fn shutdown(&mut self, how: i32) -> Result<()> {
        self.stream.shutdown(&mut self.tcp, how)
    }

    /// See [`Stream::await_reader`]. Across a network that wait is left to the background thread, unless other holders
    /// must have the socket as soon as this process has let go of it.
    pub fn await_reader(&mut self) -> Option<Wait> {
        let is_callers_wait = self.is_shared() || (self.stream.is_live() && !self.stream.needs_markers());
        is_callers_wait.then(|| self.stream.await_reader(&mut self.tcp))?
    }

    /// Takes back an error that a call could not report, since it had moved bytes already.
    pub fn keep_error(&mut self, error: Errno) {
        self.stream.keep_error(error);
    }

    /// Counts the outcome of a send of `len` bytes that went straight to the kernel.
    pub fn count_direct_send(&mut self, sent: Result<usize>, len: usize) {
        self.stream.count_direct_send(sent.unwrap_or(0));
        if sent != Ok(len) {
            self.note_refusal();
        }
    }

    pub fn count_direct_receive(&mut self, count: usize) {
        self.stream.count_direct_receive(count);
    }

    /// The program has made a call that wakes all waiters.
    pub fn note_wake(&mut self) {
        self.stream.note_wake();
    }

    /// The program has found the socket full, so an edge-triggered waiter is owed an event.
    pub fn note_refusal(&mut self) {
        self.stream.note_refusal();
        self.heat_registrations();
    }

    /// The events among `wanted` that the program would see now, with an error or a hang-up.
    #[inline]
    pub fn poll(&mut self, wanted: Events) -> Events {
        self.note_look();
        let is_simple = self.options.low_water() <= 1 && self.requests.is_none();
        if is_simple { self.stream.poll(&mut self.tcp, wanted) } else { self.poll_with_conditions(wanted) }
    }

    #[cold]
    fn poll_with_conditions(&mut self, wanted: Events) -> Events {
        let events = self.stream.poll(&mut self.tcp, wanted | Events::RDHUP) - self.behind_requests();
        let unread = self.stream.unread(&mut self.tcp).total(|| net::unread(self.tcp.fd()));
        let is_low = !events.contains(Events::RDHUP) && unread < self.options.low_water();
        (events & (wanted | Events::UNASKED)) - Events::READABLE.when(is_low)
    }

    /// One try at FIONREAD. That must not count an offer, which can be taken back, and programs take zero after poll for
    /// the end of the stream. So if an offer is all that there is, this asks for a copy of its first bytes.
    pub fn try_count_unread(&mut self, receiver: &mut Receiver) -> ControlFlow<Backlog, Wait> {
        self.note_look();
        if self.stream.best_lane().is_some_and(|kind| kind.has_zcopy) {
            let is_readable = |this: &mut Self| !this.stream.poll(&mut this.tcp, Events::READABLE).is_empty();
            if is_readable(self) && !self.behind_requests().contains(Events::IN) {
                self.stream.decline_offer(&mut self.tcp, receiver);
            }
            if !is_readable(self)
                && let Some(wait) = self.promised_wait(receiver)
            {
                return Continue(wait);
            }
        }
        let unread = self.stream.unread(&mut self.tcp);
        Break(Backlog { in_library: unread.in_library - self.stream.offered(), ..unread })
    }

    /// SIOCOUTQ. A program may wait for it to fall, so a full ring counts as one that the program has found so.
    pub fn count_unsent(&mut self) -> Backlog {
        self.poll(Events::OUT);
        self.stream.send_queue()
    }

    /// What SIOCINQ and SIOCOUTQ would tell the program.
    pub fn queues(&mut self) -> (usize, usize) {
        let (unread, unsent) = match self.is_managed() && self.is_ours() {
            true => (self.stream.unread(&mut self.tcp), self.stream.send_queue()),
            false => (Backlog::IN_KERNEL, Backlog::IN_KERNEL),
        };
        (unread.total(|| net::unread(self.tcp.fd())), unsent.total(|| net::unacknowledged(self.tcp.fd())))
    }
}
