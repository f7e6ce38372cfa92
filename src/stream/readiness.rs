//! What poll says of a stream.

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, POLLRDBAND, POLLRDHUP, POLLRDNORM, POLLWRBAND, POLLWRNORM};

use super::offer::Offer;
use super::{Fin, Kernel, Receiving, Sending, Stream};
use crate::lane::Interest;
use crate::wire::Flags;

const READABLE: i16 = POLLIN | POLLRDNORM;
const WRITABLE: i16 = POLLOUT | POLLWRNORM;
const INPUT: i16 = READABLE | POLLPRI | POLLRDBAND | POLLRDHUP;
const OUTPUT: i16 = WRITABLE | POLLWRBAND;

/// Counters that move whenever the kernel would wake an edge-triggered waiter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edges {
    /// Grows when bytes, or their end, arrive on the lane.
    pub arrivals: u64,
    /// How often the socket was found to be full. Each is an edge once it is writable again.
    pub refusals: u32,
    /// Anything else: an end of stream, an error, a change of path.
    pub changes: u32,
}

impl Stream {
    /// The events for which the kernel socket speaks for the stream.
    pub fn delegated(&self) -> i16 {
        let input = self.receiving == Receiving::Tcp;
        let output = self.sending == Sending::Tcp && self.spool.is_empty() && !self.hides_reset;
        (if input { INPUT } else { 0 }) | (if output { OUTPUT } else { 0 })
    }

    /// The events among `wanted` that the program would see now, with POLLERR and POLLHUP.
    #[inline]
    pub fn poll(&mut self, kernel: &mut dyn Kernel, wanted: i16) -> i16 {
        let events = match self.on_fast_path() {
            Some(peer) => self.poll_lane_input(wanted, peer) | self.poll_output(kernel, wanted),
            None => self.poll_otherwise(kernel, wanted),
        };
        let both_shut = events & POLLRDHUP != 0 && self.fin != Fin::Open;
        (events | if both_shut { POLLHUP } else { 0 }) & (wanted | POLLERR | POLLHUP)
    }

    #[inline]
    fn poll_lane_input(&mut self, wanted: i16, peer: Flags) -> i16 {
        if peer.contains(Flags::ENDED) || self.is_read_shut() {
            READABLE | POLLRDHUP
        } else if wanted & READABLE != 0 && self.lane.as_mut().is_some_and(|lane| lane.unread().1 != 0) {
            READABLE
        } else {
            0
        }
    }

    #[inline]
    fn poll_output(&mut self, kernel: &mut dyn Kernel, wanted: i16) -> i16 {
        let writable = match self.sending {
            _ if wanted & WRITABLE == 0 => return 0,
            _ if self.fin != Fin::Open => true,
            Sending::Lane => self.offer == Offer::None && self.lane.as_mut().is_some_and(|lane| lane.is_writable()),
            Sending::Holding | Sending::Sealed => self.spool_room() >= self.policy.ring_size.min(self.send_limit) / 4,
            Sending::Tcp => self.hides_reset,
        };
        if writable {
            return WRITABLE;
        }
        if self.delegated() & WRITABLE == 0 {
            self.note_refusal();
        }
        if self.is_live() {
            self.watch.refused = true;
            self.start_watch(kernel);
        }
        0
    }

    fn poll_otherwise(&mut self, kernel: &mut dyn Kernel, wanted: i16) -> i16 {
        self.catch_up(kernel);
        let delegated = self.delegated();
        let from_kernel = if delegated == 0 { 0 } else { kernel.poll(delegated & (wanted | POLLRDHUP)) };
        // While a record may come, a reset says nothing until it has been read in its turn.
        let from_kernel = if self.reads_records() { from_kernel & delegated } else { from_kernel };
        let input = match self.receiving {
            Receiving::Lane => self.poll_lane_input(wanted, self.peer_flags()),
            Receiving::Ended => READABLE | POLLRDHUP,
            _ if self.is_read_shut() => READABLE | POLLRDHUP,
            _ => 0,
        };
        let leftover = if self.has_leftover() { READABLE } else { 0 };
        let error = if self.error.is_some() { POLLERR } else { 0 };
        from_kernel | input | leftover | error | self.poll_output(kernel, wanted)
    }

    /// Asks for the bell when any of `wanted` may have come about. Poll again before sleeping.
    pub fn arm(&mut self, wanted: i16) {
        if let Some(lane) = &mut self.lane {
            lane.arm(Interest { data: wanted & READABLE != 0, room: wanted & WRITABLE != 0 });
        }
    }

    /// Call this before [`Stream::poll`], so that no edge falls between the two.
    pub fn edges(&mut self) -> Edges {
        let Some(lane) = self.lane.as_mut().filter(|_| self.receiving == Receiving::Lane) else { return self.edges };
        let ended = lane.refresh().contains(Flags::ENDED);
        Edges { arrivals: lane.arrivals() + u64::from(ended), ..self.edges }
    }

    #[inline]
    pub(super) fn note_refusal(&mut self) {
        self.edges.refusals = self.edges.refusals.wrapping_add(1);
    }
}
