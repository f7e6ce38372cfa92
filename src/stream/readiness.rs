//! What poll says of a stream.

use super::loans::Offer;
use super::{Fin, Kernel, Receiving, Sending, Stream};
use crate::lane::WakeFor;
use crate::sys::poll::Events;
use crate::wire::Flags;

/// Bytes that wait in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    pub in_library: usize,
    /// Whether the bytes in the kernel socket are the program's too.
    pub includes_kernel: bool,
}

impl Backlog {
    /// The kernel alone has them.
    pub const IN_KERNEL: Self = Self { in_library: 0, includes_kernel: true };

    pub fn total(self, in_kernel: impl FnOnce() -> usize) -> usize {
        self.in_library + if self.includes_kernel { in_kernel() } else { 0 }
    }
}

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

const AT_END: Events = Events::READABLE.union(Events::RDHUP);

impl Stream {
    /// The events for which the kernel socket speaks for the stream.
    pub fn delegated(&self) -> Events {
        let input = self.receiving == Receiving::Tcp;
        let output = self.sending == Sending::Tcp && self.spool.is_empty();
        Events::INPUT.when(input) | Events::OUTPUT.when(output)
    }

    /// The events among `wanted` that the program would see now, with POLLERR and POLLHUP.
    #[inline]
    pub fn poll(&mut self, kernel: &mut dyn Kernel, wanted: Events) -> Events {
        let events = match self.refresh_live_lane() {
            Some(peer) if self.receiving == Receiving::Lane && !peer.contains(Flags::HALF_CLOSED) => {
                self.poll_lane_input(wanted) | self.poll_output(kernel, wanted)
            }
            _ => self.poll_otherwise(kernel, wanted),
        };
        let is_shut_both_ways = events.contains(Events::RDHUP) && self.fin != Fin::Open;
        (events | Events::HUP.when(is_shut_both_ways)) & (wanted | Events::UNASKED)
    }

    #[inline]
    fn poll_lane_input(&mut self, wanted: Events) -> Events {
        if self.is_read_shut() {
            return AT_END;
        }
        if !wanted.intersects(Events::READABLE) {
            return Events::empty();
        }
        let unread = self.lane.as_mut().map_or(0, |lane| lane.unread().1);
        if unread != 0 && unread == self.offered() && !self.has_leftover() {
            self.loans.promised_after = Some(self.totals.received.total());
        }
        Events::READABLE.when(unread != 0 || self.has_promise())
    }

    /// Whether the library itself would take a send of some size.
    #[inline]
    pub(super) fn has_own_room(&mut self) -> bool {
        match self.sending {
            Sending::Lane => {
                self.loans.offer == Offer::None && self.lane.as_mut().is_some_and(|lane| lane.is_writable())
            }
            Sending::Paused => false,
            Sending::Holding => self.spool.owes_room || self.spool.room() >= self.promised_room(),
            Sending::Parting(_) if self.room_while_parting() >= self.promised_room() => true,
            Sending::Tcp | Sending::Parting(_) => self.spool.owes_room,
        }
    }

    /// What a socket that is writable takes at least.
    pub(super) fn promised_room(&self) -> usize {
        self.policy.ring_size.min(self.spool.send_limit) / 4
    }

    #[inline]
    fn poll_output(&mut self, kernel: &mut dyn Kernel, wanted: Events) -> Events {
        if !wanted.intersects(Events::WRITABLE) {
            return Events::empty();
        } else if self.fin != Fin::Open || self.has_own_room() {
            return Events::WRITABLE;
        }
        if self.sending == Sending::Lane {
            self.note_full_ring(kernel);
        }
        Events::empty()
    }

    fn poll_otherwise(&mut self, kernel: &mut dyn Kernel, wanted: Events) -> Events {
        self.catch_up(kernel);
        let delegated = self.delegated();
        let from_kernel =
            if delegated.is_empty() { delegated } else { kernel.poll(delegated & (wanted | Events::RDHUP)) };
        if from_kernel.intersects(Events::UNASKED) && self.sending == Sending::Lane {
            // The peer may have died before its own switch was over.
            self.handle_hang_up(kernel);
        }
        // While a record may come, a reset says nothing until it has been read in its turn.
        let from_kernel = if self.reads_records() { from_kernel & delegated } else { from_kernel };
        let from_kernel = from_kernel - Events::ERR.when(self.errors.unread_seal.is_some());
        let input = match self.receiving {
            Receiving::Lane => self.poll_lane_input(wanted),
            _ => AT_END.when(self.is_read_shut()),
        };
        let has_bytes = self.has_leftover() || self.has_promise();
        let own = Events::READABLE.when(has_bytes) | Events::ERR.when(self.errors.pending.is_some());
        from_kernel | input | own | self.poll_output(kernel, wanted)
    }

    /// Asks for the bell when any of `wanted` may have come about. Poll again before sleeping.
    pub fn arm(&mut self, wanted: Events) {
        if let Some(lane) = &mut self.lane {
            lane.arm(WakeFor { data: wanted.intersects(Events::READABLE), room: wanted.intersects(Events::WRITABLE) });
        }
    }

    /// What has arrived and is not read yet, with the bytes that are only on offer.
    pub fn unread(&mut self, kernel: &mut dyn Kernel) -> Backlog {
        if !self.is_reading_lane() {
            self.catch_up(kernel);
        }
        let on_lane =
            self.lane.as_mut().filter(|_| self.receiving == Receiving::Lane).map_or(0, |lane| lane.unread().1);
        let leftover = if self.has_leftover() { self.leftover.len() } else { 0 };
        Backlog { in_library: on_lane + leftover, includes_kernel: self.receiving == Receiving::Tcp }
    }

    /// The accepted bytes that neither the peer nor its ring has.
    pub fn unsent(&self) -> Backlog {
        Backlog {
            in_library: self.spool.bytes.len(),
            includes_kernel: matches!(self.sending, Sending::Tcp | Sending::Paused | Sending::Holding),
        }
    }

    /// What SIOCOUTQ counts. Bytes in the peer's ring count as acknowledged while the socket is writable. Once it is not,
    /// half of the ring stands for the peer's receive buffer, and the rest for the send queue.
    pub fn send_queue(&mut self) -> Backlog {
        let (unsent, limit) = (self.unsent(), self.spool.send_limit);
        let lane = self.lane.as_mut().filter(|_| self.sending == Sending::Lane);
        let queued = lane.map_or(0, |lane| match lane.is_writable() {
            true => 0,
            false => lane.unconsumed().1.saturating_sub(lane.traits().capacity.min(limit) / 2),
        });
        // A seal or a marker is none of the program's bytes.
        let record_end = self.spool.record_end.filter(|&end| end >= self.tcp.written);
        let unsent_record = record_end.map_or(0, |end| (end - self.tcp.written) as usize);
        Backlog {
            in_library: unsent.in_library.saturating_sub(unsent_record) + queued,
            includes_kernel: unsent.includes_kernel && record_end.is_none(),
        }
    }

    /// How many bytes lanes have taken from this end, and brought to it.
    pub fn lane_progress(&mut self) -> (u64, u64) {
        let unread = self.lane.as_mut().map_or(0, |lane| lane.unread().1);
        (self.totals.sent.on_lane(), self.totals.received.on_lane() + unread as u64)
    }

    /// Call this after [`Stream::poll`], which brings the stream up to date.
    pub fn edges(&mut self, kernel: &mut dyn Kernel) -> Edges {
        let in_library =
            self.totals.received.total() + if self.has_leftover() { self.leftover.len() as u64 } else { 0 };
        let beyond = match (self.receiving, &mut self.lane) {
            // The difference holds even if reads have passed the hooks by.
            (Receiving::Tcp, _) => kernel.arrived().saturating_sub(self.tcp.read),
            (Receiving::Lane, Some(lane)) => {
                let offers = lane.zcopy().map(|zcopy| zcopy.peer_offers()).unwrap_or_default();
                (lane.unread().1 - offers.len) as u64 + offers.count
            }
            _ => 0,
        };
        // Any send that has passed the hooks by may have been refused.
        let written = if self.is_kernel_only() { kernel.written() } else { None };
        let unseen = written.map_or(0, |written| written.wrapping_sub(self.tcp.written) as u32);
        let Edges { arrivals, refusals, wakes } = self.totals.edges;
        Edges { arrivals: arrivals + in_library + beyond, refusals: refusals.wrapping_add(unseen), wakes }
    }

    /// The program has been told that the socket is full.
    #[inline]
    pub fn note_refusal(&mut self) {
        self.totals.edges.refusals = self.totals.edges.refusals.wrapping_add(1);
    }

    /// The program has made a call that wakes all waiters.
    pub fn note_wake(&mut self) {
        self.totals.edges.wakes = self.totals.edges.wakes.wrapping_add(1);
        self.revise();
    }
}
