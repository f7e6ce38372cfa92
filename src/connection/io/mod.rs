//! A stream with its kernel socket and the program's options, and the operations on them. None blocks or sleeps: one
//! that cannot go on says what to wait for.
//!
//! Blocking calls, asynchronous requests, splice and sendfile all come through here.

#![allow(unsafe_code, reason = "lends the program's buffers")]

mod requests;

use libc::{IPPROTO_TCP, TCP_NOTSENT_LOWAT};
pub use requests::Request;
use requests::Requests;

use super::Options;
use super::tapped::Tapped;
use super::tcp::Tcp;
use crate::durations;
use crate::lane::{Caller, Lane, ShortRead, ShortWrite};
use crate::observe::tap;
use crate::stream::{
    Attempt, Backlog, Needs, Policy, Receiver, SendTerms, Sender, Stop, Stream, Successor, Tracked, Wait, Writes,
};
use crate::sys::aio::Receipt;
use crate::sys::buffers::{Sink, Source};
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::poll::Events;
use crate::sys::rate::Throttle;
use crate::sys::{Errno, net};
use crate::transport::Endpoints;
use crate::wire::Reason;

/// One look in this many reads the clock. It takes more than that to turn an epoll member cold.
const LOOKS: u8 = 64;

pub struct Io {
    pub stream: Tracked,
    pub tcp: Tcp,
    pub options: Options,
    pub requests: Requests,
    tapped: Tapped,
    /// How often the program has polled or got EAGAIN, and when it may next do the background thread's work.
    looks: u8,
    overdue_work: Throttle,
    /// Whether epoll must look at the socket again, though no bell will ring.
    pub(super) needs_look: bool,
}

/// The stream as a whole.
impl Io {
    pub(super) fn new(fd: Fd, options: Options, stream: Stream) -> Self {
        Self {
            stream: Tracked::new(stream),
            tcp: Tcp::new(fd),
            options,
            requests: Requests::default(),
            tapped: Tapped::default(),
            looks: 0,
            overdue_work: Throttle::new(),
            needs_look: false,
        }
    }

    /// Puts a new stream in place of one that has had no lane.
    pub(super) fn begin(&mut self, stream: Stream, endpoints: Option<Endpoints>) {
        *self.stream = stream;
        self.tapped.endpoints = endpoints;
        self.apply_send_limit();
    }

    /// The parent's stream is left as it is, since its lane is not mapped here.
    pub(super) fn reset_in_child(&mut self, policy: Policy) {
        let fresh = self.stream.for_child(policy);
        std::mem::forget(std::mem::replace(&mut *self.stream, fresh));
        self.apply_send_limit();
        self.tcp.reset_in_child();
        self.requests = Requests::default();
    }

    /// Any descriptor of the socket.
    #[inline]
    pub fn fd(&self) -> Fd {
        self.tcp.fd()
    }

    /// The program is using the socket. If first bytes wait for a lane, the search starts now.
    #[inline]
    pub fn engage(&mut self) {
        if self.stream.search.holds_first_bytes() {
            self.stream.engage(&mut self.tcp);
        }
    }

    /// Whether an eager stream holds its first bytes for a peer that has yet to answer.
    pub(super) fn awaits_eager_answer(&self) -> bool {
        self.stream.search.is_seeking_eagerly() && self.stream.output.is_holding()
    }

    /// Does all that the stream can do without waiting.
    #[cold]
    pub fn advance(&mut self) {
        self.stream.advance(&mut self.tcp);
    }

    pub fn end_search(&mut self, result: Result<Box<dyn Lane>, Reason>) {
        self.stream.handle_search_result(&mut self.tcp, result);
    }

    pub(super) fn hand_back(&mut self, reason: Reason) {
        self.stream.hand_back(&mut self.tcp, reason);
    }

    /// Lets the lane go now, as if it had failed. The stream goes on by TCP.
    pub fn drop_lane(&mut self) {
        self.stream.handle_lane_down(&mut self.tcp);
    }

    /// Hands back. Returns whether the kernel socket has all that the library owes it.
    pub fn try_release(&mut self, successor: Successor, reason: Reason) -> bool {
        self.stream.release(&mut self.tcp, successor, reason);
        self.stream.is_settled()
    }

    /// Stays on TCP for good. The program goes on using the socket through the hooks.
    pub fn pin(&mut self, reason: Reason) {
        let Stream { search, accounts, .. } = &mut *self.stream;
        search.pin(reason, accounts);
    }

    /// Lets the lane hold no more than the program's options allow.
    pub fn apply_send_limit(&mut self) {
        let Stream { output, session, .. } = &mut *self.stream;
        output.set_limit(session, self.options.send_limit());
    }

    /// Takes over an SO_RCVLOWAT that the program has set, perhaps unseen.
    pub fn reread_low_water(&mut self) {
        if self.options.reread_low_water(self.fd()) {
            self.stream.accounts.note_wake();
        }
    }

    /// Does all that the asynchronous requests can do now, and returns what to watch for them.
    pub(super) fn serve_requests(&mut self) -> Needs {
        let mut requests = std::mem::take(&mut self.requests);
        let needs = requests.serve(self);
        self.requests = requests;
        needs
    }

    /// Ends the requests that `is_meant` picks, with what they have moved so far. One whose buffer is lent to the lane
    /// ends when it has that back.
    pub fn abandon_requests(&mut self, is_meant: impl Fn(&Receipt) -> bool) {
        self.requests.abandon(is_meant);
        self.serve_requests();
        self.requests.recheck();
    }

    /// Gets the program's buffers back at once, at the cost of the lane.
    pub(super) fn recall_loans(&mut self) {
        if self.stream.loans.are_open() {
            self.drop_lane();
            self.serve_requests();
        }
    }
}

/// Sends and receives.
impl Io {
    /// Whether nothing but the stream has a say in a transfer.
    #[inline]
    fn is_simple(&self) -> bool {
        self.requests.is_empty() && self.options.low_water() <= 1 && !tap::is_on()
    }

    /// Sends all of a short message in the fewest steps, or does nothing. A stream with a lane is this process's.
    #[inline]
    pub fn send_short(&mut self, from: &Source) -> ShortWrite {
        let message = from.as_piece().filter(|_| self.is_simple());
        message.map_or(ShortWrite::NotTried, |message| self.stream.send_short(message))
    }

    /// Receives a few bytes in the fewest steps, or none. It leaves the cursor where it is.
    #[inline(always)]
    pub fn receive_short(&mut self, into: &mut Sink) -> ShortRead {
        into.as_piece().filter(|_| self.is_simple()).map(|room| self.stream.receive_short(room)).unwrap_or_default()
    }

    /// Whether a receive would surely have to wait, and could then take the short cut.
    #[inline]
    pub(super) fn is_silent(&mut self) -> bool {
        self.is_simple() && self.stream.is_silent()
    }

    /// One try at a send. Asynchronous requests come first, as they were made first.
    ///
    /// # Safety
    /// As for [`Sender::try_send`].
    #[inline]
    pub unsafe fn try_send<'a>(
        &mut self,
        sender: &mut Sender,
        writes: impl Writes<'a>,
        terms: SendTerms,
    ) -> (usize, Attempt<()>) {
        if sender.lent().is_none() && self.requests.events().contains(Events::OUT) {
            return (0, Err(Stop::NO_ROOM));
        }
        // SAFETY: the buffers stay readable for as long as the sender says that they are lent.
        let (count, outcome) = unsafe { sender.try_send(&mut self.stream, &mut self.tcp, writes.clone(), terms) };
        if tap::is_on() {
            self.tapped.record_sent(writes, count);
        }
        // An edge-triggered waiter is now owed an event, and has armed no bell for it.
        self.needs_look |= outcome == Err(Stop::NO_ROOM);
        (count, outcome)
    }

    /// One try at a receive. No bytes is the end of the stream.
    ///
    /// # Safety
    /// As for [`Receiver::try_receive`].
    #[inline]
    pub unsafe fn try_receive(&mut self, receiver: &mut Receiver, into: &Sink, terms: (i32, Caller)) -> Attempt<usize> {
        if !receiver.has_begun() && self.requests.events().contains(Events::IN) {
            return Err(Stop::NO_DATA);
        }
        // SAFETY: the buffers stay lent, and untouched by others, for as long as the receiver has begun.
        let count = unsafe { receiver.try_receive(&mut self.stream, &mut self.tcp, into, terms) }?;
        if tap::is_on() && terms.0 & libc::MSG_PEEK == 0 {
            self.tapped.record(false, into.as_source(), count);
        }
        Ok(count)
    }

    /// What a call that must not block gives when it has found nothing: EAGAIN, unless poll has promised it bytes.
    pub fn give_up_receiving(&mut self, receiver: &Receiver) -> Stop {
        let is_first = !self.requests.events().contains(Events::IN);
        let wait = match self.stream.input.hides_leftover() {
            _ if !is_first => None,
            true => self.stream.await_repeat(&mut self.tcp),
            false => receiver.promised_wait(&self.stream, &mut self.tcp),
        };
        wait.map_or(Stop::Error(Errno::AGAIN), Stop::Wait)
    }

    /// Whether a blocking send of `len` contiguous bytes would be offered now.
    pub fn would_offer(&mut self, len: usize) -> bool {
        let terms = self.options.send_terms(0, Caller::Blocking);
        !self.requests.events().contains(Events::OUT) && terms.would_offer(&mut self.stream, len)
    }

    /// Takes back an error that a call could not report, since it had moved bytes already.
    pub fn keep_error(&mut self, error: Errno) {
        self.stream.tcp.keep_error(error);
    }

    /// SO_ERROR, or `None` where the kernel's is right.
    pub fn take_socket_error(&mut self) -> Option<Errno> {
        if !self.stream.is_on_tcp() {
            self.advance();
        }
        match self.stream.tcp.take_error() {
            // While the library reads the kernel socket, that socket's errors are for the library.
            None if !self.stream.is_off_lane() && !self.stream.delegated().contains(Events::IN) => Some(Errno(0)),
            error => error,
        }
    }

    /// Counts the outcome of a send of `len` bytes that went straight to the kernel.
    pub fn count_direct_send(&mut self, sent: Result<usize, Errno>, len: usize) {
        self.stream.count_direct(sent.unwrap_or(0), 0);
        if sent != Ok(len) {
            self.note_refusal();
        }
    }

    /// The program has found the socket full, so an edge-triggered waiter is owed an event.
    pub fn note_refusal(&mut self) {
        self.stream.accounts.note_refusal();
        self.needs_look = true;
    }
}

/// Sends that fit the room, for splice and sendfile. Bytes that splice has taken out of a pipe cannot be given back.
impl Io {
    /// What [`Io::send_into_room`] takes, if the lock is kept until then. Zero if the socket is not writable.
    pub fn sure_room(&mut self) -> usize {
        if !self.poll(Events::OUT).contains(Events::OUT) {
            return 0;
        }
        let Stream { output, session, loans, .. } = &mut *self.stream;
        match output.sure_room(session, loans) {
            0 => self.tcp.room().max(1),
            room => room,
        }
    }

    /// What is free in the ring, if sends go there.
    pub fn room_on_lane(&mut self) -> Option<usize> {
        let Stream { output, session, .. } = &mut *self.stream;
        output.room_on_lane(session)
    }

    /// See [`Stream::send_from_pipe`].
    pub fn send_from_pipe(&mut self, pipe: Fd, len: usize) -> usize {
        let is_direct = self.is_simple() && !self.stream.session.needs_markers();
        if is_direct { self.stream.send_from_pipe(&mut self.tcp, pipe, len) } else { 0 }
    }

    /// See [`Stream::peek_into_pipe`].
    pub fn peek_into_pipe(&mut self, pipe: Fd, len: usize) -> usize {
        if self.is_simple() { self.stream.peek_into_pipe(pipe, len) } else { 0 }
    }

    /// Copies `bytes` into the stream. It falls short of the sure room only if memory is short.
    pub fn send_into_room(&mut self, bytes: &[u8]) -> Result<usize, Errno> {
        let sent = self.copy(bytes)?;
        if sent == bytes.len() || !self.stream.delegated().contains(Events::OUT) {
            return Ok(sent);
        }
        // The limit on unsent bytes may come from a sysctl, so the room could not allow for it.
        let limit: i32 = net::option(self.fd(), IPPROTO_TCP, TCP_NOTSENT_LOWAT)?;
        let _ = net::set_option(self.fd(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, i32::MAX);
        let more = self.copy(&bytes[sent..]);
        let _ = net::set_option(self.fd(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, limit);
        Ok(sent + more?)
    }

    fn copy(&mut self, bytes: &[u8]) -> Result<usize, Errno> {
        let mut sender = Sender::default();
        sender.cut_short();
        let terms = self.options.send_terms(0, Caller::NonBlocking);
        // SAFETY: a sender that is cut short lends nothing.
        match unsafe { self.try_send(&mut sender, std::iter::once(Source::new(bytes)), terms) } {
            (_, Err(Stop::Error(error))) => Err(error),
            (count, _) => Ok(count),
        }
    }
}

/// Questions of the program's.
impl Io {
    /// The events among `wanted` that the program would see now, with an error or a hang-up.
    #[inline]
    pub fn poll(&mut self, wanted: Events) -> Events {
        self.note_look();
        let is_simple = self.options.low_water() <= 1 && self.requests.is_empty();
        if is_simple { self.stream.poll(&mut self.tcp, wanted) } else { self.poll_with_conditions(wanted) }
    }

    #[cold]
    fn poll_with_conditions(&mut self, wanted: Events) -> Events {
        let events = self.stream.poll(&mut self.tcp, wanted | Events::RDHUP) - self.requests.events();
        let unread = self.stream.unread(&mut self.tcp).total(|| net::unread(self.fd()));
        let is_low = !events.contains(Events::RDHUP) && unread < self.options.low_water();
        (events & (wanted | Events::UNASKED)) - Events::READABLE.when(is_low)
    }

    /// The program has polled the connection, or is about to get EAGAIN.
    #[inline]
    pub fn note_look(&mut self) {
        self.looks = self.looks.wrapping_add(1);
        if self.looks.is_multiple_of(LOOKS) {
            self.do_overdue_work();
        }
    }

    /// A caller that never sleeps does the background thread's work for its own connection. That thread may never get a
    /// core, as beside a pinned real-time thread.
    #[cold]
    fn do_overdue_work(&mut self) {
        if !self.stream.is_on_tcp() {
            self.overdue_work
                .run(durations::BUSY_CALLER_INTERVAL, 0, || self.stream.handle_overdue(&mut self.tcp, Instant::now()));
            // epoll does not look at a cold member, and no bell rings for a deadline.
            self.needs_look |= self.stream.is_held_up();
        }
    }

    /// One try at FIONREAD. That must not count an offer, which can be taken back, and programs take zero after poll for
    /// the end of the stream. So if an offer is all that there is, this asks for a copy of its first bytes.
    pub fn try_count_unread(&mut self, receiver: &mut Receiver) -> Result<Backlog, Wait> {
        self.note_look();
        if self.stream.accounts.best_lane().is_some_and(|kind| kind.has_zcopy) {
            let is_readable = |this: &mut Self| !this.stream.poll(&mut this.tcp, Events::READABLE).is_empty();
            if is_readable(self) && !self.requests.events().contains(Events::IN) {
                receiver.decline_offer(&mut self.stream, &mut self.tcp);
            }
            if !is_readable(self)
                && let Stop::Wait(wait) = self.give_up_receiving(receiver)
            {
                return Err(wait);
            }
        }
        let unread = self.stream.unread(&mut self.tcp);
        Ok(Backlog { in_library: unread.in_library - self.stream.offered(), ..unread })
    }

    /// What SIOCOUTQ counts.
    pub fn send_queue(&mut self) -> Backlog {
        let Stream { output, session, tcp, .. } = &mut *self.stream;
        output.send_queue(session, tcp)
    }

    /// What SIOCINQ and SIOCOUTQ would tell the program. Only a stream that `is_active` is asked.
    pub fn queues(&mut self, is_active: bool) -> (usize, usize) {
        let unread = if is_active { self.stream.unread(&mut self.tcp) } else { Backlog::IN_KERNEL };
        let unsent = if is_active { self.send_queue() } else { Backlog::IN_KERNEL };
        (unread.total(|| net::unread(self.fd())), unsent.total(|| net::unacknowledged(self.fd())))
    }

    /// What TCP_INQ adds to a recvmsg, if it is on. As in the kernel, an end that is yet to be read counts as one byte.
    pub fn unread_to_tell(&mut self, is_active: bool) -> Option<i32> {
        self.options.tells_unread.then(|| {
            let has_ended = is_active && self.poll(Events::RDHUP).contains(Events::RDHUP);
            self.queues(is_active).0.max(has_ended.into()) as i32
        })
    }
}
