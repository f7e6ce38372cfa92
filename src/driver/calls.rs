//! The stream's calls, with what only the connection knows: its options, and who waits for it.

use libc::{POLLERR, POLLHUP, POLLIN, POLLRDHUP, POLLRDNORM, pollfd};

use super::{Connection, Stage};
use crate::lane::{Caller, Terms};
use crate::observe::tap;
use crate::sys::buffers::{Sink, Source};
use crate::sys::{Errno, Result, fd, net, poll};
use crate::wire::Reason;

const READABLE: i16 = POLLIN | POLLRDNORM;
const WRITABLE: i16 = libc::POLLOUT | libc::POLLWRNORM;
/// From this size up a buffer may go by zero copy, and a bad address is worth a system call to find.
const LARGE: usize = 64 << 10;
/// A larger SO_RCVLOWAT could wait for more than the smallest ring holds.
pub const LARGEST_LOW_WATER: usize = 8 << 10;

impl Connection {
    #[inline]
    pub fn engage(&mut self) {
        self.stream.engage(&mut self.tcp);
    }

    /// Asynchronous requests come first, as they were made first.
    #[inline]
    fn behind_requests(&self) -> i16 {
        let when = |pending: bool, events: i16| if pending { events } else { 0 };
        self.requests
            .as_ref()
            .map_or(0, |requests| when(requests.has_reads(), READABLE) | when(requests.has_writes(), WRITABLE))
    }

    /// Whether nothing but the stream has a say in a transfer.
    #[inline]
    fn is_simple(&self) -> bool {
        self.stage == Stage::Connected && self.requests.is_none() && self.low_water <= 1 && !tap::is_on()
    }

    /// Sends all of a short message in the fewest steps, or does nothing. A stream with a lane is this process's.
    #[inline]
    pub fn send_short(&mut self, from: &Source) -> bool {
        self.is_simple() && from.as_slice().is_some_and(|message| self.stream.send_short(message))
    }

    /// As [`Connection::send_short`], for a few bytes that have arrived. It leaves the cursor where it is.
    #[inline]
    pub fn receive_short(&mut self, into: &mut Sink) -> usize {
        into.as_slice().filter(|_| self.is_simple()).map_or(0, |room| self.stream.receive_short(room))
    }

    #[inline]
    pub fn send(&mut self, from: &mut Source, flags: i32) -> Result<usize> {
        if self.behind_requests() & WRITABLE != 0 { Err(Errno::AGAIN) } else { self.send_now(from, flags) }
    }

    #[inline]
    pub(super) fn send_now(&mut self, from: &mut Source, flags: i32) -> Result<usize> {
        if from.piece().len() >= LARGE && self.stream.is_writable_by_copy() && !from.is_mapped() {
            return Err(Errno::FAULT);
        }
        let sent =
            if tap::is_on() { self.send_tapped(from, flags) } else { self.stream.send(&mut self.tcp, from, flags) };
        if from.remaining() != 0 {
            // An edge-triggered waiter is now owed an event, and has armed no bell for it.
            self.heat_interests();
        }
        sent
    }

    #[inline]
    pub fn receive(&mut self, into: &mut Sink, flags: i32) -> Result<usize> {
        if self.behind_requests() & READABLE != 0 { Err(Errno::AGAIN) } else { self.receive_now(into, flags) }
    }

    #[inline]
    pub(super) fn receive_now(&mut self, into: &mut Sink, flags: i32) -> Result<usize> {
        if into.piece().len() >= LARGE
            && self.stream.is_live()
            && self.stream.unread(&mut self.tcp).0 >= LARGE
            && !into.is_mapped()
        {
            return Err(Errno::FAULT);
        }
        if tap::is_on() { self.receive_tapped(into, flags) } else { self.stream.receive(&mut self.tcp, into, flags) }
    }

    /// Counts the outcome of a send of `len` bytes that went straight to the kernel.
    pub fn count_direct_send(&mut self, sent: Result<usize>, len: usize) {
        self.stream.count_direct_send(sent.unwrap_or(0));
        if sent != Ok(len) {
            self.note_refusal();
        }
    }

    /// Whether a receive that has just found nothing was due bytes that had been on offer. It tells once.
    pub fn take_promise(&mut self) -> bool {
        self.behind_requests() & READABLE == 0 && self.stream.take_promise()
    }

    /// Asks for a copy of the next bytes if they are on offer. Returns whether the socket is readable without them.
    pub fn is_readable_without_offer(&mut self) -> bool {
        let is_readable = |this: &mut Self| this.stream.poll(&mut this.tcp, READABLE) != 0;
        if is_readable(self) && self.behind_requests() & READABLE == 0 {
            self.stream.decline_offer();
        }
        is_readable(self)
    }

    /// The smallest piece that may go by zero copy. Zero means that none does.
    #[inline]
    pub fn smallest_offer(&self) -> usize {
        self.zcopy_threshold.unwrap_or(LARGE)
    }

    /// Whether `len` contiguous bytes may go by zero copy.
    #[inline]
    pub fn may_offer(&self, len: usize) -> bool {
        (1..=len).contains(&self.smallest_offer())
            && self.stream.best_lane().is_some_and(|kind| kind.has_zcopy)
            && self.behind_requests() & WRITABLE == 0
    }

    pub fn terms(&self, caller: Caller) -> Terms {
        Terms { caller, is_forced: self.zcopy_threshold.is_some() }
    }

    /// How many buffers were found registered already, and how many were not.
    pub fn cache_counts(&mut self) -> (u64, u64) {
        self.stream.cache_counts()
    }

    #[inline]
    pub fn poll(&mut self, wanted: i16) -> i16 {
        let is_simple = self.low_water <= 1 && self.requests.is_none();
        if is_simple { self.stream.poll(&mut self.tcp, wanted) } else { self.poll_with_conditions(wanted) }
    }

    #[cold]
    fn poll_with_conditions(&mut self, wanted: i16) -> i16 {
        let events = self.stream.poll(&mut self.tcp, wanted | POLLRDHUP) & !self.behind_requests();
        let (ours, kernel_counts) = self.stream.unread(&mut self.tcp);
        let in_kernel = if kernel_counts { fd::query(self.tcp.fd, libc::FIONREAD).unwrap_or(0) } else { 0 };
        let is_low = events & POLLRDHUP == 0 && ours + (in_kernel as usize) < self.low_water;
        events & (wanted | POLLERR | POLLHUP) & if is_low { !READABLE } else { !0 }
    }

    /// The kernel's SO_RCVLOWAT has been set to `bytes`, by the program or by inheritance.
    pub fn note_low_water(&mut self, bytes: usize) {
        (self.low_water, self.kernel_low_water) = (bytes, bytes);
        self.stream.note_wake();
    }

    /// Takes over an SO_RCVLOWAT that has been set unseen.
    pub(super) fn reread_low_water(&mut self) {
        match net::option::<i32>(self.tcp.fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT) {
            Ok(bytes) if bytes as usize != self.kernel_low_water => self.note_low_water(bytes as usize),
            _ => {}
        }
    }

    /// The program's poll has found the socket full, so an edge-triggered waiter is owed an event.
    pub fn note_refusal(&mut self) {
        self.stream.note_refusal();
        self.heat_interests();
    }

    pub(super) fn follow_low_water(&mut self) {
        let wanted = if self.stream.delegated() & POLLIN != 0 { self.low_water } else { 1 };
        if std::mem::replace(&mut self.kernel_low_water, wanted) != wanted {
            let _ = net::set_option(self.tcp.fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, wanted as i32);
        }
    }

    /// Arranges for the calling thread to be woken for `events`, or any change. It must look once more before it sleeps.
    pub fn prepare_sleep(&mut self, events: i16) {
        if self.bell_has_rung {
            self.answer_bell();
        }
        if !self.is_direct()
            && !self.sleepers.add_current()
            && self.stream.is_plain()
            && !self.stream.lacks_required_lane()
        {
            self.stream.pin(Reason::NoResources);
        }
        self.stream.arm(events);
    }

    /// What such a thread sleeps on, beside its waker: the bell, and the kernel socket. Either may be absent.
    pub fn sources(&self, events: i16) -> [pollfd; 2] {
        let delegated = self.stream.delegated();
        let tcp =
            poll::entry(if delegated == 0 { -1 } else { self.tcp.fd }, delegated & events & !self.behind_requests());
        [poll::entry(self.stream.bell().unwrap_or(-1), POLLIN), tcp]
    }

    /// Does the background thread's work, if there is none. Returns whether that is so.
    pub fn serve_itself(&mut self) -> bool {
        let is_unserved = self.watched.has_failed && self.is_ours() && !self.stream.is_clear();
        if is_unserved {
            self.stream.advance(&mut self.tcp);
        }
        is_unserved
    }
}
