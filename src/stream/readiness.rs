//! What poll says of a stream.

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, POLLRDBAND, POLLRDHUP, POLLRDNORM, POLLWRBAND, POLLWRNORM};

use super::offer::Offer;
use super::{Fin, Kernel, Receiving, Sending, Stream};
use crate::lane::WakeFor;
use crate::wire::Flags;

const READABLE: i16 = POLLIN | POLLRDNORM;
const WRITABLE: i16 = POLLOUT | POLLWRNORM;
const INPUT: i16 = READABLE | POLLPRI | POLLRDBAND | POLLRDHUP;
const OUTPUT: i16 = WRITABLE | POLLWRBAND;

/// Counters that move whenever the kernel would wake an edge-triggered waiter. A change of path moves none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edges {
    /// Grows with each byte that arrives, with each offer, and with the end of the stream.
    pub arrivals: u64,
    /// How often the program has found the socket full. Each is an edge once it is writable again.
    pub refusals: u32,
    /// How often a call of the program's own has woken all waiters, as shutdown does.
    pub wakes: u32,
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

    /// Whether the library itself would take a send of some size.
    #[inline]
    pub(super) fn has_own_room(&mut self) -> bool {
        match self.sending {
            Sending::Lane => self.offer == Offer::None && self.lane.as_mut().is_some_and(|lane| lane.is_writable()),
            Sending::Holding | Sending::Sealed => self.owes_room || self.spool_room() >= self.promised_room(),
            Sending::Tcp => self.owes_room || self.hides_reset,
        }
    }

    /// What a socket that is writable takes at least.
    pub(super) fn promised_room(&self) -> usize {
        self.policy.ring_size.min(self.send_limit) / 4
    }

    #[inline]
    fn poll_output(&mut self, kernel: &mut dyn Kernel, wanted: i16) -> i16 {
        if wanted & WRITABLE == 0 {
            return 0;
        } else if self.fin != Fin::Open || self.has_own_room() {
            return WRITABLE;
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
            _ if self.is_read_shut() || self.awaits_only_repeats() => READABLE | POLLRDHUP,
            _ => 0,
        };
        let leftover = if self.has_leftover() { READABLE } else { 0 };
        let error = if self.error.is_some() { POLLERR } else { 0 };
        from_kernel | input | leftover | error | self.poll_output(kernel, wanted)
    }

    /// Asks for the bell when any of `wanted` may have come about. Poll again before sleeping.
    pub fn arm(&mut self, wanted: i16) {
        if let Some(lane) = &mut self.lane {
            lane.arm(WakeFor { data: wanted & READABLE != 0, room: wanted & WRITABLE != 0 });
        }
    }

    /// Call this after [`Stream::poll`], which brings the stream up to date.
    pub fn edges(&mut self, kernel: &mut dyn Kernel) -> Edges {
        let in_library = self.received.total() + if self.has_leftover() { self.leftover.len() as u64 } else { 0 };
        let beyond = match (self.receiving, &mut self.lane) {
            // The difference holds even if reads have passed the hooks by.
            (Receiving::Tcp, _) => kernel.arrived().saturating_sub(self.tcp_read),
            (Receiving::Expecting, _) => 0,
            (Receiving::Lane, Some(lane)) => {
                let has_ended = lane.refresh().contains(Flags::ENDED);
                let offers = lane.zcopy().map(|zcopy| zcopy.peer_offers()).unwrap_or_default();
                (lane.unread().1 - offers.len) as u64 + offers.count + u64::from(has_ended)
            }
            (Receiving::Lane | Receiving::Skipping(_), _) => self.peer_flags().contains(Flags::ENDED).into(),
            (Receiving::Ended, _) => 1,
        };
        // Any send that has passed the hooks by may have been refused.
        let written = if self.is_kernel_only() { kernel.written() } else { None };
        let unseen = written.map_or(0, |written| written.wrapping_sub(self.tcp_written) as u32);
        let Edges { arrivals, refusals, wakes } = self.edges;
        Edges { arrivals: arrivals + in_library + beyond, refusals: refusals.wrapping_add(unseen), wakes }
    }

    /// The program has been told that the socket is full.
    #[inline]
    pub fn note_refusal(&mut self) {
        self.edges.refusals = self.edges.refusals.wrapping_add(1);
    }

    /// The program has made a call that wakes all waiters.
    pub fn note_wake(&mut self) {
        self.edges.wakes = self.edges.wakes.wrapping_add(1);
        self.revise();
    }
}
